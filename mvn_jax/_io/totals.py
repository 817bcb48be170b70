"""Rows of totals or means, as a spreadsheet has them below its data."""

import copy
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from mvn_jax._io.evidence import (
    CERTAIN,
    DOUBT,
    JUDGED,
    LABEL,
    header_option,
    header_question,
    is_label,
    summary_evidence,
)
from mvn_jax._io.source import BadRow, CellBlock, FileSource, RowError
from mvn_jax._io.text import Message, option, quoted

_LEAST_DATA, _MOST_SUMMARIES = 3, 8  # Rows. pandas describes a frame in eight.
_MOST_HELD = 1 << 20  # Rows. A spreadsheet may end in as many empty ones.
_STATISTIC = r"totals?|sum|mean|average|avg|median|count"
_OPENS = re.compile(rf"\W*(grand |overall )?({_STATISTIC})\W*(\(.*)?$", re.I)
_SPREAD = r"s\.?[de]|std|stdev|var(iance)?|min(imum)?|max(imum)?|n|\d+%"
_FOLLOWS = re.compile(rf"\W*({_STATISTIC}|{_SPREAD})(\W|$)", re.I)


def without_totals(
    source: FileSource, columns: list[int], blocks: Iterable[CellBlock]
) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Each block's start, its numbers less any totals, and whether all of those are finite."""
    ends, held = _Ends(source, columns), deque[tuple[int, np.ndarray, bool]]()
    for block in blocks:
        held.append((block.start, *ends.add(block)))
        settled = max([block.start - _MOST_HELD, *ends.rows[-_MOST_SUMMARIES:][:1]])
        ends.check_above(settled)
        while len(held) > 1 and held[1][0] <= settled:
            yield held.popleft()
    if source.reading.rows is None:
        ends.decide_last_rows()
    if source.reading.header is None and source.end == sys.maxsize:
        ends.check_first_row()
    ends.check_above(source.end)
    for start, values, finite in held:
        if start < source.end:
            yield start, values[: source.end - start], finite


def with_advice(error: RowError, columns: list[int]) -> ValueError:
    """The error, with the option that ends the table above its row and above any totals."""
    above, row = copy.copy(error.source), error.bad.row
    if above.header_lines is None:
        return error
    advice = Message("If it is a header, use ", header_option(above.header_lines, 1))
    if row:
        above.reading = above.reading._replace(rows=row)
        ends = _Ends(above, columns)
        for block in above.blocks(columns):
            ends.add(block)
        first, _ = ends.first_summary()
        advice = Message("If the table ends above it, use ", option(rows=first or row))
        advice = Message(advice, ", and if it begins below, ", option(skip=...))
    return ValueError(Message(error.problem, advice, ". If not: ", error.bad.remedy))


class _Ends:
    """The first and the last rows that hold a value, and the sums and counts of all."""

    def __init__(self, source: FileSource, columns: list[int]) -> None:
        self.source, self.columns, self.epsilon = source, columns, source.epsilon(columns[:JUDGED])
        self.bad: list[BadRow] = []  # A label such as "Total" is no error in a row of totals.
        self.first = self.last = np.empty((0, len(self.epsilon)))
        self.rows: list[int] = []  # Where the last ones are.
        self.sums, self.counts = np.zeros((2, len(self.epsilon)))

    @np.errstate(all="ignore")
    def add(self, block: CellBlock) -> tuple[np.ndarray, bool]:
        """Its numbers, and whether they are finite, which their sums tell without a search."""
        whole, bad = self.source.convert(block, self.columns)
        start, sums, values = block.start, np.einsum("ij->j", whole), whole[:, :JUDGED]
        self.bad += bad
        finite = bool(np.isfinite(sums).all())
        gaps = np.zeros_like(values[:0], bool) if finite else np.isnan(values)
        filled = range(len(values)) if finite else np.flatnonzero(~gaps.all(axis=1))
        self.sums += sums[:JUDGED] if finite else np.nansum(values, axis=0)
        self.counts += len(values) - gaps.sum(axis=0)
        self.first = self.first if start else values[:1].copy()
        self.last = np.concatenate([self.last, values[filled[-JUDGED:]]])[-JUDGED:]
        self.rows = [*self.rows, *(start + int(i) for i in filled[-JUDGED:])][-JUDGED:]
        return whole, finite

    def check_above(self, row: int) -> None:
        if self.bad and min(self.bad).row < row:
            raise RowError(self.source, min(self.bad))

    def decide_last_rows(self) -> None:
        """Set the end of the source, or ask."""
        source, (row, is_certain) = self.source, self.first_summary()
        if row and is_certain:
            source.end = row
            source.notes.append(f"{source.where(row)}: left out from here on, as totals or means")
        self.check_above(source.end)
        if row and not is_certain:
            values = map("{:g}".format, self.last[self.rows.index(row)])
            shown = quoted(" ".join(source.last_rows.get(row, values)))
            doubt = f"{source.where(row)}: {shown} may be data, or may sum up the rows above it."
            ending = Message(" Use ", option(rows=row), " to end above it, or ")
            data = Message(option(rows=self.rows[-1] + 1), " if it is data.")
            raise ValueError(Message(doubt, ending, data))

    @np.errstate(all="ignore")
    def check_first_row(self) -> None:
        lines = self.source.header_lines
        if lines is None or len(self.rows) <= _LEAST_DATA:
            return
        (first,), others, count = self.first, self.last[1:], self.rows[-1]
        if summary_evidence(first, self.sums - first, others, count, self.epsilon)[0] >= CERTAIN:
            doubt = f"{self.source.where(0)} may be data, or the totals of the rows below it. "
            raise ValueError(Message(doubt, header_question(lines)))

    @np.errstate(all="ignore")
    def first_summary(self) -> tuple[int | None, bool]:
        """The first of the last rows that may be no data, and whether that is certain."""
        for i in range(max(_LEAST_DATA, len(self.rows) - _MOST_SUMMARIES), len(self.rows)):
            row, above, rest = self.last[i], self.last[:i], self.last[i:]
            sums = self.sums - np.nansum(rest, axis=0)
            means = sums / (self.counts - (~np.isnan(rest)).sum(axis=0))
            as_sums, are_sums = summary_evidence(row, sums, above, self.rows[i], self.epsilon)
            as_means, are_means = summary_evidence(row, means, above, self.rows[i], self.epsilon)
            evidence, is_named = max(as_sums, as_means), self._has_label(i, i, _OPENS)
            if evidence < DOUBT and not is_named:
                continue
            ends_table = all(self._has_label(k, i, _FOLLOWS) for k in range(i + 1, len(self.rows)))
            if is_named and ends_table:
                is_certain = are_sums or are_means or LABEL + evidence >= CERTAIN
                while (
                    not is_certain and i > _LEAST_DATA and self._has_label(i - 1, i - 1, _FOLLOWS)
                ):
                    i -= 1  # The minimum, say, may come before the mean.
                return self.rows[i], is_certain
            if evidence >= DOUBT:
                return self.rows[i], ends_table and are_sums and as_sums >= CERTAIN
        return None, False

    def _has_label(self, i: int, above: int, names: re.Pattern[str]) -> bool:
        """Whether a row is named as a statistic, or has a word in place of a date."""
        texts, notation = self.source.last_rows, self.source.notation
        for j, cell in enumerate(texts.get(self.rows[i], [])[:JUDGED]):
            if self.source.kinds[j] != "text" or names.match(cell):
                column = [texts[row][j] for row in self.rows[:above] if row in texts]
                if is_label(cell, column, notation) or (names.match(cell) and cell not in column):
                    return True
        return False
