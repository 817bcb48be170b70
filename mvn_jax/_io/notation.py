"""How numbers and gaps are written, and what kind of column some cells make."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mvn_jax._io.text import quoted

NUMBERS = "numbers"
BLANK = "no values"  # Nothing but gaps so far: used, unless another file shows it to be text.
ROW_INDEX = "an unnamed row index"

PADDING = ' \t\u00a0"'
# These patterns run in both Python and Arrow.
NUMBER = r"[+-]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2},[0-9]{3}"

_GAPS = frozenset({"", "na", "nan", "-nan", "null", "n/a", "#n/a", "<na>"})
_NUMBER = re.compile(NUMBER, re.IGNORECASE)
_FORMATTED = re.compile(r"[(+\-\u2212$€£¥ ]*[.,]?\d[\d.,'\u2019\s]*(e[+\-\u2212]?\d+)?[%$€£)]?")
_DATE = re.compile(r"(\d{4}|\d\d?)([-/.])\d\d?\2(\d{4}|\d\d?)\b.*|\d\d?:\d\d.*")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip(PADDING)) is not None


@dataclass(frozen=True)
class Notation:
    gap_words: frozenset[str] = _GAPS
    gap_numbers: tuple[float, ...] = ()
    decimal: str = ""  # "." or ",", or "" where the first rows do not tell

    @classmethod
    def with_codes(cls, codes: Sequence[str]) -> "Notation":
        cleaned = [code.strip(PADDING).lower() for code in codes]
        numbers = tuple(float(code.replace(",", ".")) for code in cleaned if is_number(code))
        return cls(_GAPS | {code for code in cleaned if not is_number(code)}, numbers)

    def with_decimal_of(self, cells: Iterable[str]) -> "Notation":
        marked = [cell.strip(PADDING) for cell in cells if is_number(cell)]
        points = sum("." in cell for cell in marked)
        commas = sum("," in cell and not re.fullmatch(AMBIGUOUS, cell) for cell in marked)
        return replace(self, decimal="," if commas > points else "." if points else "")

    def is_gap(self, cell: str) -> bool:
        return cell.strip(PADDING).lower() in self.gap_words

    def blank_codes(self, values: np.ndarray, single: bool = False) -> None:
        """Put NaN in place of the numeric codes. Stored as float32, -99.9 is another number."""
        for code in self.gap_numbers:
            with np.errstate(over="ignore"):
                values[values == (np.float32(code) if single else code)] = np.nan

    def kind(self, cells: Iterable[str]) -> str:
        """Whatever is mostly numbers counts as numbers, so that the rest is reported as errors."""
        filled = [cell.strip(PADDING).lower() for cell in cells if not self.is_gap(cell)]
        if not filled:
            return BLANK
        distinct = set(filled)
        dates = set(filter(_DATE.fullmatch, distinct))
        numbers = {c for c in distinct - dates if _NUMBER.fullmatch(c) or _FORMATTED.fullmatch(c)}
        # Distinct values count too: one word for "unknown" may fill most of a numeric column.
        count = sum(cell in numbers for cell in filled)
        if 2 * len(numbers) >= len(distinct) or 2 * count >= len(filled):
            return NUMBERS
        if distinct <= {"true", "false"}:
            return "booleans"
        return "dates" if 2 * len(dates) > len(distinct) else "text"

    def complaint(self, cell: str) -> str:
        """Why a cell is not read as a number, and what to do about it."""
        if re.fullmatch(AMBIGUOUS, cell):
            cause = "is ambiguous: its comma may mark thousands or decimals"
            remedy = "Save the file with decimal points and no thousands separators"
        elif is_number(cell):
            cause = f"does not have the decimal mark of the other numbers, '{self.decimal}'"
            remedy = "Save the file with one decimal mark and no thousands separators"
        elif _FORMATTED.fullmatch(cell):
            cause = "is not a plain number"
            remedy = "Save the file without thousands separators, currency or percent signs"
        else:
            cause = "is not a number"
            remedy = "Correct it, name it in --missing if it marks a gap"
        return f"{quoted(cell)} {cause}. {remedy}, or leave the column out with --exclude."
