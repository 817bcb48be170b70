"""The one rule for the first and last rows of a table: data, no data, or a question.

Evidence is counted in digits: 3 means that about one ordinary row in 1,000 looks like this.
"""

import re
from collections.abc import Sequence

import numpy as np

from mvn_jax._io.notation import Notation, is_date, is_number

DOUBT, CERTAIN = 3, 5  # Below the first, a row is data. Between them, the user has to say.
JUDGED = 50  # Rows and columns that a row is compared with.
LABEL = DOUBT  # A label alone raises the question, and more evidence settles it.
_FEW = 5  # Rows. Beside fewer, any value may look far out.
_POWERS = 10.0 ** np.arange(6, -13, -1)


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
    evidence = LABEL + 2 * (len(labels) + is_corner - 1) if labels or is_corner else 0
    numeric = [
        (cell, *rest) for cell, rest in pairs if is_number(cell) and any(map(is_number, rest))
    ]
    has_gap = any(cell.strip() and notation.is_gap(cell) for cell in row[1:])
    if has_gap or len({cells[0] for cells in numeric}) < min(2, len(row)):
        return evidence  # Names differ, but a starting value or a code for a gap may repeat.
    notation = notation.with_marks_of(numeric, ";")
    values, decimals = np.transpose([list(map(notation.parse, cells)) for cells in numeric])
    are_fractions = len(numeric) > 1 and not decimals[0].any() and decimals[1:].all()
    if (is_corner or are_fractions) and (values[0] == np.arange(len(numeric))).all():
        return CERTAIN  # A frame without names, as pandas writes it.
    with np.errstate(all="ignore"):
        return evidence + _of_numbers(values[0], values[1:], decimals)


def _is_index(column: Sequence[str], notation: Notation) -> bool:
    counters = ([str(first + i) for i in range(len(column))] for first in (0, 1))
    are_keys = not any(is_number(cell) or notation.is_gap(cell) for cell in column)
    return are_keys or [cell.strip() for cell in column] in counters


def _of_numbers(row: np.ndarray, below: np.ndarray, decimals: np.ndarray) -> float:
    """Heavy tails put rows far out, so that counts for little unless they are round or regular."""
    low, high, count = np.fmin.reduce(below), np.fmax.reduce(below), len(row)
    digit = 10.0 ** -np.fmax.reduce(decimals[1:])
    widths = np.sort(np.maximum(low - row, row - high) / (high - low + digit))[(count - 1) // 2]
    distance = int(widths > 1) + int(widths > 100) if len(below) >= _FEW else 0
    as_round = (decimals[1:] <= decimals[0].max()).sum(axis=0) + 0.5
    rounder = _digits(as_round / (np.isfinite(below).sum(axis=0) + 1)) >= DOUBT

    chances = _chances(row, below, digit)
    are_years = ((row >= 1900) & (row <= 2100) & (row % 1 == 0)).all()
    years = _digits(100 * chances / np.minimum(digit, 1)) if are_years and count > 1 else 0
    steps, span = np.diff(row), np.ptp(row)
    in_order = count > 1 and ((steps > 0).all() or (steps < 0).all())
    alike = (np.diff(below) * steps > 0).all(axis=1)
    alike &= np.abs(np.log2(np.ptp(below, axis=1) / span)) <= 1
    order = 0.0
    if in_order and (distance or alike.mean() < 0.5):
        order = 1.5 + (distance and count > 5) if distance or count > 2 else 0
        if np.allclose(steps, steps[0]):  # Two values foretell the rest, and 0 or 1 all but one.
            free = int(row[0]) if steps[0] == 1 and row[0] in (0, count > 2) else 2
            order = max(order, _digits(chances[free:]) + (not free and count > 2))
    evidence = distance + 2.5 * rounder + years + order
    return min(evidence, DOUBT) if row.tolist() == [0, 1] else evidence  # It may be a start.


def summary_evidence(
    row: np.ndarray, statistic: np.ndarray, others: np.ndarray, count: int, epsilon: np.ndarray
) -> tuple[float, bool]:
    """The evidence that a row holds a statistic of `count` rows, and whether all cells match it."""
    size, error, largest = np.abs(row), np.abs(row - statistic), np.fmax.reduce(np.abs(others))
    half = np.isfinite(row).sum() / 2
    if not half or (error <= 0.5 + size / 100).sum() < half:
        return 0, False
    # Totals may have fewer digits than their rows. Those were rounded too, after they were added.
    resolution = _last_digit(np.vstack([others, row])).min(axis=0)
    digit = np.minimum(np.where(size > 1.5 * largest, _last_digit(row), resolution), 1)
    addends = np.where(digit < 1, np.minimum(count * digit / 2, size / 1000), 0)
    exact = error <= digit / 2 + addends + 4 * epsilon * size + 1e-12 * largest
    close = exact | ((size > (1.5 if exact.any() else 2.5) * largest) & (error < size / 100))
    telling = close & (close.sum() >= half) & (row != 0) & ~(others == row).any(axis=0)
    evidence = _digits(_chances(row, others, np.maximum(resolution, 2 * error))[telling])
    # Several rows are tried, and one that is like the rest in size matches most easily.
    large = (size > 1.5 * largest)[telling].sum()
    evidence += -2 if not large else large > 1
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
