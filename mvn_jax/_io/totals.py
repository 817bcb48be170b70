"""Rows of totals or means, as a spreadsheet has them below its data."""

import copy
import re
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from mvn_jax._io.evidence import CERTAIN, DOUBT, JUDGED, LABEL, is_label, summary_evidence
from mvn_jax._io.source import CellBlock, FileSource, RowError
from mvn_jax._io.text import Message, option, quoted

_LEAST_DATA, _MOST_SUMMARIES = 3, 8  # Rows. pandas describes a frame in eight.
_MOST_HELD = 1 << 20  # Rows. A spreadsheet may end in as many empty ones.
_STATISTIC = r"totals?|sum|mean|average|avg|median|count"
_OPENS = re.compile(rf"\W*(grand |overall )?({_STATISTIC})\W*(\(.*)?$", re.I)
_FOLLOWS = re.compile(
    rf"\W*({_STATISTIC}|s\.?[de]|std|stdev|var|variance|min|max|(min|max)imum|n|\d+%)(\W|$)", re.I
)


def without_totals(
    source: FileSource, columns: list[int], blocks: Iterable[CellBlock]
) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Each block's start, its numbers less any totals, and whether all of those are finite."""
    ends, held = _Ends(source, columns), deque[tuple[int, np.ndarray, bool]]()
    for block in blocks:
        values = source.numbers(block, columns)
        held.append((block.start, values, ends.add(block.start, values)))
        settled = max([block.start - _MOST_HELD, *ends.rows[-_MOST_SUMMARIES:][:1]])
        while len(held) > 1 and held[1][0] <= settled:
            yield held.popleft()
    if source.reading.rows is None:
        ends.decide()
    for start, values, finite in held:
        if start < source.end:
            yield start, values[: source.end - start], finite


def with_advice(error: RowError, columns: list[int]) -> ValueError:
    """The error, with the option that ends the table above its row and above any totals."""
    above, advice = (
        copy.copy(error.source),
        Message("If it is a header, count it in ", option(header=...)),
    )
    if error.row:
        above.reading = above.reading._replace(rows=error.row)
        ends = _Ends(above, columns)
        try:
            for block in above.blocks(columns):
                ends.add(block.start, above.numbers(block, columns))
        except RowError as earlier:
            return with_advice(earlier, columns)
        found = ends.first_summary()
        rows = ends.rows[found[0]] if found else error.row
        advice = Message("If the table ends above it, use ", option(rows=rows))
        advice = Message(advice, ", and if it begins below, ", option(skip=...))
    return ValueError(Message(error.problem, advice, ". If not: ", error.remedy))


class _Ends:
    """The first and the last rows that hold a value, and the sums and counts of all."""

    def __init__(self, source: FileSource, columns: list[int]) -> None:
        self.source, self.epsilon = source, source.epsilon(columns[:JUDGED])
        self.first = self.last = np.empty((0, len(self.epsilon)))
        self.rows: list[int] = []  # Where the last ones are.
        self.sums, self.counts = np.zeros((2, len(self.epsilon)))

    @np.errstate(all="ignore")
    def add(self, start: int, values: np.ndarray) -> bool:
        """Whether the values are finite, which their sums tell without a search."""
        sums, values = np.einsum("ij->j", values), values[:, :JUDGED]
        finite = bool(np.isfinite(sums).all())
        gaps = np.zeros_like(values[:0], bool) if finite else np.isnan(values)
        filled = range(len(values)) if finite else np.flatnonzero(~gaps.all(axis=1))
        self.sums += sums[:JUDGED] if finite else np.nansum(values, axis=0)
        self.counts += len(values) - gaps.sum(axis=0)
        self.first = self.first if start else values[:1].copy()
        self.last = np.concatenate([self.last, values[filled[-JUDGED:]]])[-JUDGED:]
        self.rows = [*self.rows, *(start + int(i) for i in filled[-JUDGED:])][-JUDGED:]
        return finite

    @np.errstate(all="ignore")
    def decide(self) -> None:
        source = self.source
        if found := self.first_summary():
            row, cells = self.rows[found[0]], map("{:g}".format, self.last[found[0]])
            shown = quoted(" ".join(source.last_rows.get(row, cells)))
            where = f"{source.label}, {source.place(row)}"
            if not found[1]:
                doubt = f"{where}: {shown} may be data, or may sum up the rows above it. Use "
                data, rest = option(rows=self.rows[-1] + 1), option(rows=row)
                raise ValueError(
                    Message(doubt, rest, " to end above it, or ", data, " if it is data.")
                )
            source.end = row
            source.notes.append(f"{where}: left out from here on, as totals or means: {shown}")
        elif len(self.rows) > _LEAST_DATA and source.reading.header is None:
            (first,), count = self.first, self.rows[-1]
            rest = self.sums - first
            if summary_evidence(first, rest, self.last[1:], count, self.epsilon)[0] >= CERTAIN:
                source.doubt_first_row("the totals of the rows below")

    @np.errstate(all="ignore")
    def first_summary(self) -> tuple[int, bool] | None:
        """Which of the last rows is the first that may be no data, and whether that is certain."""
        for i in range(max(_LEAST_DATA, len(self.rows) - _MOST_SUMMARIES), len(self.rows)):
            sums = self.sums - np.nansum(self.last[i:], axis=0)
            means = sums / (self.counts - (~np.isnan(self.last[i:])).sum(axis=0))
            opens = self._has_label(i, i, _OPENS)
            (as_sums, are_sums), (as_means, are_means) = (
                summary_evidence(self.last[i], value, self.last[:i], self.rows[i], self.epsilon)
                for value in (sums, means)
            )
            follows = all(self._has_label(k, i, _FOLLOWS) for k in range(i + 1, len(self.rows)))
            weight = max(as_sums, as_means) + LABEL * (opens and follows)
            if weight >= DOUBT:
                named = opens and (are_sums or are_means or weight >= CERTAIN)
                return i, follows and (named or (are_sums and as_sums >= CERTAIN))
        return None

    def _has_label(self, i: int, above: int, names: re.Pattern[str]) -> bool:
        """Whether a row is named as a statistic, or has a word in place of a date."""
        texts, notation = self.source.last_rows, self.source.notation
        for j, cell in enumerate(texts.get(self.rows[i], [])[:JUDGED]):
            if self.source.kinds[j] != "text" or names.match(cell):
                column = [texts[row][j] for row in self.rows[:above] if row in texts]
                if is_label(cell, column, notation) or (names.match(cell) and cell not in column):
                    return True
        return False
