"""The one rule for the first and last rows of a table: data, no data, or a question.

Evidence is counted in digits: 3 means that about one ordinary row in 1,000 looks like this.
"""

import re
from collections.abc import Sequence

import numpy as np

from mvn_jax._io.notation import Notation, is_date, is_number
from mvn_jax._io.text import Message, option

DOUBT, CERTAIN = 3, 5  # Below the first, a row is data. Between them, the user has to say.
JUDGED = 50  # Rows and columns that a row is compared with.
LABEL = DOUBT  # A label alone raises the question, and more evidence settles it.
_ROUNDER, _IN_ORDER = 2.5, 1.5  # Neither of these raises it alone.
_YEARS = np.arange(1900, 2101)
_FEW = 5  # Rows. Beside fewer, any value may look far out.
_POWERS = 10.0 ** np.arange(6, -13, -1)


def header_option(lines: range, more: int) -> Message:
    """For a header on these lines, and on so many more."""
    return option(**{"skip": lines.start} if lines.start else {}, header=len(lines) + more)


def header_question(lines: range) -> Message:
    """The two readings of the line that follows these lines of names."""
    header, data = header_option(lines, 1), header_option(lines, 0)
    return Message("Use ", header, " if it is a header, or ", data, " if it is data.")


def is_label(cell: str, column: Sequence[str], notation: Notation) -> bool:
    """Whether a word stands where the other rows have dates or numbers."""
    is_word = re.search(r"[^\W\d]|#", cell) and not (is_number(cell) or is_date(cell))
    if not is_word or notation.is_gap(cell) or cell in column:
        return False
    filled = [other for other in column if not notation.is_gap(other)]
    return sum(is_number(other) or is_date(other) for other in filled) > 0.8 * len(filled)


def names_evidence(row: list[str], below: list[list[str]], notation: Notation) -> float:
    """The evidence that a row with numbers in it names the columns."""
    columns = list(zip(*(cells[:JUDGED] for cells in below[:JUDGED]), strict=True))
    pairs = list(zip(row, columns, strict=False))
    labels = {cell for cell, column in pairs if is_label(cell, column, notation)}
    is_corner = bool(columns) and not row[0].strip() and _is_index(columns[0], notation)
    count = len(labels) + is_corner
    evidence = 0 if not count else LABEL if count == 1 else CERTAIN
    numeric = [(cell, *column) for cell, column in pairs if is_number(cell)]
    numeric = [cells for cells in numeric if any(map(is_number, cells[1:]))]
    if not numeric or any(cell.strip() and notation.is_gap(cell) for cell in row[1:]):
        return evidence
    notation = notation.with_marks_of(numeric, ";")
    values, decimals = np.transpose([list(map(notation.parse, cells)) for cells in numeric])
    is_unnamed_frame = (values[0] == np.arange(len(numeric))).all() and not decimals[0].any()
    has_index = not row[0] and len(set(columns[0])) == len(columns[0])
    if is_unnamed_frame and (is_corner or has_index or (len(numeric) > 1 and decimals[1:].all())):
        return CERTAIN
    if len(set(values[0])) < min(2, len(row)):  # A starting value or a code for gaps may repeat.
        return evidence
    return evidence + _numbers_evidence(values[0], values[1:], decimals)


def _is_index(column: Sequence[str], notation: Notation) -> bool:
    counters = ([str(first + i) for i in range(len(column))] for first in (0, 1))
    are_keys = not any(is_number(cell) or notation.is_gap(cell) for cell in column)
    return are_keys or [cell.strip() for cell in column] in counters


@np.errstate(all="ignore")
def _numbers_evidence(row: np.ndarray, below: np.ndarray, decimals: np.ndarray) -> float:
    """Heavy tails put rows far out, so that counts for little unless they are round or regular."""
    low, high, count = np.fmin.reduce(below), np.fmax.reduce(below), len(row)
    digit = 10.0 ** -np.fmax.reduce(decimals[1:])
    # In a series that rises, only the next rows tell what an ordinary first one is.
    chances = np.fmax(_chances(row, below, digit), _chances(row, below[:_FEW], digit))
    if count == 1 and row[0] == 0 == decimals[0, 0]:  # pandas' name for a series, or a start.
        return min(_digits(chances), DOUBT)

    # By how many widths of their columns most of the values lie outside them.
    widths = np.where(high > low, high - low, np.inf)
    outside = np.sort(np.maximum(low - row, row - high) / widths)[(count - 1) // 2]
    distance = int(outside > 1) + int(outside > 100) if len(below) >= _FEW else 0
    as_round = (decimals[1:] <= decimals[0].max()).sum(axis=0)
    is_rounder = _digits((as_round + 0.5) / (np.isfinite(below).sum(axis=0) + 1)) >= DOUBT
    evidence = distance + _ROUNDER * is_rounder
    is_whole = not decimals[0].any()
    if distance and is_whole and 0 < np.ptp(row) < np.abs(row).min() / 10:
        evidence += 1  # Wavelengths and keys lie close together, where outliers scatter.
    if count > 1 and np.isin(row, _YEARS).all():
        evidence += _digits(chances / digit * len(_YEARS) / 2)

    steps = np.diff(row)
    if count == 1 or not ((steps > 0).all() or (steps < 0).all()):
        return evidence
    run_alike = (np.diff(below) * steps > 0).all(axis=1)
    span_alike = np.abs(np.log2(np.ptp(below, axis=1) / np.ptp(row))) <= 1
    is_typical = (run_alike & span_alike).mean() >= 0.5 and not distance
    if is_typical and not is_rounder:
        return evidence
    order = _IN_ORDER + (distance > 0 and count > 5) if distance or count > 2 else 0
    evidence += max(order, _steps_evidence(row, chances, is_whole, (row > high).any()))
    may_be_a_start = (is_typical and outside <= 0) or row.tolist() == [0, 1]
    return min(evidence, DOUBT) if may_be_a_start else evidence


def _steps_evidence(row: np.ndarray, chances: np.ndarray, is_whole: bool, exceeds: bool) -> float:
    """With even steps, two values foretell the others; in 1, 2, 3 or years, one does."""
    if is_whole and (np.diff(row) == 1).all():
        if row[0] == 0:  # pandas writes these, but counts may too if they have such values.
            return _digits(chances) + (0 if len(row) == 2 else 2 if exceeds else 1)
        if row[0] in _YEARS or (row[0] == 1 and len(row) > 2):
            return _digits(chances[1:])
    is_even = np.allclose(np.diff(row), row[1] - row[0])
    return min(_digits(chances[2:]), CERTAIN - 1) if is_even else 0  # Never proof by themselves.


@np.errstate(all="ignore")
def summary_evidence(
    row: np.ndarray, statistic: np.ndarray, others: np.ndarray, count: int, epsilon: np.ndarray
) -> tuple[float, bool]:
    """The evidence that a row holds a statistic of `count` rows, and whether all cells match it."""
    size, error, largest = np.abs(row), np.abs(row - statistic), np.fmax.reduce(np.abs(others))
    half = np.isfinite(row).sum() / 2
    if not half or (error <= 0.5 + size / 100).sum() < half:
        return 0, False
    is_large = size > 1.5 * largest
    # Totals may have fewer digits than their rows. Those were rounded too, after they were added.
    resolution = _last_digit(np.vstack([others, row])).min(axis=0)
    own = _last_digit(row)
    digit = np.minimum(np.where(is_large | (size > 1000 * own), own, resolution), 1)
    addends = np.where(digit < 1, np.minimum(count * digit / 2, size / 1000), 0)
    exact = error <= digit / 2 + addends + 4 * epsilon * size + 1e-12 * largest
    # A series that doubles comes near its sums by itself.
    stands_out = is_large if exact.any() else size > 2.5 * largest
    close = exact | (stands_out & (error < size / 100))
    telling = close & (close.sum() >= half) & (row != 0) & ~(others == row).any(axis=0)
    evidence = _digits(_chances(row, others, np.maximum(resolution, 2 * error))[telling])
    # Several rows are tried, and one that is like the rest in size matches most easily.
    if not is_large[telling].any():
        evidence -= 2
    elif is_large[telling].sum() > 1:
        evidence += 1
    return max(evidence, 0), exact.sum() == 2 * half


def _chances(row: np.ndarray, others: np.ndarray, window: np.ndarray) -> np.ndarray:
    """That ordinary values fall so near these, if their columns have tails as heavy as Cauchy's."""
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    scale = (high - low) * (0.5 + 1 / len(others)) + window
    density = 1 / (np.pi * scale * (1 + ((row - (low + high) / 2) / scale) ** 2))
    return np.maximum(window * density, (others == row).mean(axis=0))


def _digits(chances: np.ndarray) -> float:
    return float(-np.log10(np.fmin(chances, 1)).sum())


def _last_digit(values: np.ndarray) -> np.ndarray:
    """What the last digit of each value is worth: 0.01 in 2.25, and 100 in 1500."""
    multiples = values[..., None] / _POWERS
    fractional = np.abs(multiples - multiples.round()) > 1e-15 * np.abs(multiples)
    return np.where(fractional, 0, _POWERS).max(axis=-1)
