"""Which of the first rows of a text file name its columns."""

import re

from mvn_jax._io.evidence import CERTAIN, DOUBT, names_evidence
from mvn_jax._io.notation import BLANK, NUMBERS, Notation, is_number
from mvn_jax._io.separators import Row, split_rows
from mvn_jax._io.source import Reading

MOST_LEVELS = 6  # Rows of a header.


class Header:
    """Its rows are `levels`. If `is_doubtful`, the last of them might as well be data."""

    def __init__(self, rows: list[Row], width: int, reading: Reading) -> None:
        self._notation, self._width = reading.notation, width
        self._full = [row for row in rows if len(row.cells) == width]
        lower_half = self._full[len(self._full) // 2 :][-20:]
        columns = zip(*(row.cells for row in lower_half), strict=True)
        self._kinds = list(map(reading.notation.kind, columns))
        self._numeric = [j for j, kind in enumerate(self._kinds) if kind == NUMBERS]
        self.levels: list[Row] = []
        self.is_doubtful = False

        words, numbers = self._candidates(rows if reading.skip is None else rows[:1])
        if numbers:
            self._weigh(numbers)
        if self.levels or not words or (len(words.cells) == 1 and width > 2):
            return
        if len(words.cells) != width:
            self.levels = [words]
        elif any(is_number(words.cells[j]) for j in self._numeric):
            self._weigh(words)
        else:
            self._add_levels(words)

    def _candidates(self, rows: list[Row]) -> tuple[Row | None, Row | None]:
        """The row with the most words over the numbers, and a row of numbers that rivals it."""
        named = [j for j, kind in enumerate(self._kinds) if kind in (NUMBERS, BLANK)]
        named = named if self._numeric else list(range(self._width))
        best, best_rank, section, has_data = None, (0, False, 0, False), 0, False
        for i, row in enumerate(rows):
            is_full = len(row.cells) == self._width
            cells = [row.cells[j] for j in named] if is_full else row.cells
            numbers = sum(map(is_number, cells))
            words = sum(not self._notation.is_gap(cell) for cell in cells) - numbers
            are_numbers = 2 * numbers > len(self._numeric) or row.cells == ["", "0"]
            if is_full and are_numbers and numbers >= words:
                return best, row if 2 * best_rank[0] < numbers and not has_data else None
            has_data |= is_full and numbers > 0 and not words
            if self._numeric and i and row.start > rows[i - 1].stop:
                section += 1  # An empty row ends a title.
            rank = (min(words, len(named)), is_full, section, not row.cells[0].startswith("sep="))
            fits = abs(len(row.cells) - self._width) <= 1 and not (
                self._width == 1 and any(row.cells[1:])
            )
            if (
                fits
                and (words > numbers or (is_full and words == numbers > 0))
                and rank > best_rank
            ):
                best, best_rank = row, rank
        return best, None

    def _below(self, row: Row) -> list[Row]:
        return self._full[self._full.index(row) + 1 :]

    def _weigh(self, row: Row) -> None:
        below = [other.cells for other in self._below(row)]
        evidence = names_evidence(row.cells, below, self._notation)
        if evidence >= DOUBT:
            self.levels.append(row)
            self.is_doubtful = evidence < CERTAIN

    def _add_levels(self, top: Row) -> None:
        lower, names = self._below(top), list(filter(None, top.cells))
        repeats = len(set(names)) < len(names)
        count = self._count_words(top.cells, [row.cells for row in lower], repeats)
        self.levels = [top, *lower[:count]]
        if repeats and lower and not count:  # The second level may consist of numbers,
            self._weigh(lower[0])
            if self.levels[1:] and lower[1:] and not any(lower[1].cells[j] for j in self._numeric):
                self.levels.append(lower[1])  # and a third may name the index.

    def _count_words(self, top: list[str], rows: list[list[str]], repeats: bool) -> int:
        """How many rows of words below `top` cannot be data."""

        def names_index(row: list[str]) -> bool:  # Then it ends a header, as pandas writes one.
            return bool(row[0]) and not row[-1] and not any(map(is_number, row))

        last = next((i for i, row in enumerate(rows[:MOST_LEVELS]) if i and names_index(row)), -1)
        for i, row in enumerate(rows[:MOST_LEVELS]):
            if i == last:
                return i + 1
            words = {row[j] for j in self._numeric} - {""}
            if not words or any(is_number(cell) or self._notation.is_gap(cell) for cell in words):
                return i
            beside_index = i < last or not (top[0] or row[0])
            # A word for "unknown" would be the same in each column, or come again.
            differ = repeats or len(words) > 1
            are_names = differ and all(re.match(r"\W*[^\W\d]|%", word) for word in words)
            again = (later[j] in words for later in rows[i + 1 :] for j in self._numeric)
            if not (beside_index or are_names) or any(again):
                return i
        return 0


def commented_header(above: list[str], separator: str, width: int) -> list[Row]:
    """The last comment above the data, if it has a name for each column, as from numpy.savetxt."""
    for i in [i for i, line in enumerate(above) if re.match(r" *#.*\w", line)][-1:]:
        for line in above[i].lstrip("# "), above[i]:
            (row,) = split_rows([" ".join(line.split()) if separator == " " else line], separator)
            if len(row.cells) == width:
                return [Row(row.cells, i, i + 1)]
    return []


def given_header(lines: int, found: list[Row], rows: list[Row], top: int) -> list[Row]:
    """So many lines, from the header that was `found` if there is one, or else from `top`."""
    if found:
        top = found[0].start
        if lines > found[-1].stop - top:  # The names of groups above it belong to it, then.
            top = next((row.start for row in rows if row.stop == top and any(row.cells[1:])), top)
    commented = [row for row in found if row not in rows]
    return [row for row in commented + rows if top <= row.start < top + lines]


def fitted_names(top: Row, sample: list[list[str]], width: int, is_numbered: bool) -> list[str]:
    """With the cell that a header may lack at either end, and without one too many."""
    names = [re.sub(r"""^\s*(["'])(.*)\1\s*$""", r"\2", cell) for cell in top.cells]
    names[0] = re.sub(r"^# +(?=[\d.]+$)", "", names[0])
    if len(names) == width + 1 and not names[-1].strip():
        return names[:-1]
    if len(names) == width - 1 and sample:
        if not any(cells[-1].strip() for cells in sample):
            return [*names, ""]
        # R's write.table gives its row names no header cell, and nor does a printed frame.
        if is_numbered or Notation().kind(cells[0] for cells in sample) != NUMBERS:
            return ["", *names]
    return names
