"""How numbers and gaps are written, and what kind of column some cells make."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from mvn_jax._io.text import Message, option, quoted

NUMBERS = "numbers"
BLANK = "no values"  # Nothing but gaps, as far as the file has been looked at.
ROW_INDEX = "an unnamed row index"

PADDING = ' \t\u00a0"'
SPACERS = " '\u2019\u00a0\u2009\u202f"  # Between digits, these can only mark thousands.
AMBIGUOUS = "[+\u2212-]?[1-9][0-9]{0,2},[0-9]{3}"


def number_pattern(decimal: str, thousands: str = "") -> str:
    """It runs in both Python and Arrow. Groups of two digits are the Indian way."""
    sign, fraction = "[+\u2212-]?", f"([{decimal}][0-9]*)?"
    plain = f"([0-9]+{fraction}|[{decimal}][0-9]+)(e{sign}[0-9]+)?"
    groups = f"([{SPACERS}][0-9]{{3}})+"
    if thousands:
        groups += f"|([{thousands}][0-9]{{2}})*([{thousands}][0-9]{{3}})+"
    return f"{sign}({plain}|[1-9][0-9]{{0,2}}({groups}){fraction}|inf|infinity)"


_GAPS = frozenset({"", "na", "nan", "-nan", "null", "n/a", "#n/a", "<na>"})
_WITH_POINT, _WITH_COMMA = (re.compile(number_pattern(*m), re.I).fullmatch for m in (".,", ",."))
_FORMATTED = re.compile(
    rf"[(+\-\u2212$€£¥ ]*[.,]?\d[\d.,\s{SPACERS}]*(e[+\-\u2212]?\d+)?[%$€£)]?|[+-]?inf(inity)?"
)
_DATE = re.compile(r"(\d{4}|\d\d?)([-/.])\d\d?\2(\d{4}|\d\d?)\b.*|\d\d?:\d\d.*")
_MOST_EVIDENCE = 100_000  # Cells looked at for the decimal mark, however wide the table is.


def is_number(cell: str) -> bool:
    cell = cell.strip(PADDING)
    return bool(_WITH_POINT(cell) or _WITH_COMMA(cell))


@dataclass(frozen=True)
class Notation:
    gap_words: frozenset[str] = _GAPS
    gap_numbers: tuple[float, ...] = ()
    decimal: str = ""  # "." or ",", or "" where the first rows do not tell
    thousands: str = ""  # The other mark, if the decimal mark is beyond doubt.

    @classmethod
    def with_codes(cls, codes: Iterable[str | float]) -> "Notation":
        words, numbers = set(_GAPS), []
        for code in (str(code).strip(PADDING).lower() for code in codes):
            try:
                numbers.append(float(code.replace(",", ".")))
            except ValueError:
                words.add(code)
        return cls(frozenset(words), tuple(numbers))

    def with_marks_of(self, cells: Iterable[str], separator: str) -> "Notation":
        """A number shows the decimal mark if it can be read in only one way, as 1.234 cannot."""
        marked = (cell.strip(PADDING) for cell in cells if "." in cell or "," in cell)
        numbers = list(filter(is_number, islice(marked, _MOST_EVIDENCE)))
        points = [cell for cell in numbers if not _WITH_COMMA(cell)]
        commas = [cell for cell in numbers if not _WITH_POINT(cell)]
        if points and not commas:
            return replace(self, decimal=".", thousands=",")
        # Between commas, a quoted 1,5 or 10,12 may be a list, which makes no 1.234 a thousand.
        trusted = separator != "," or any(len(cell) > len("10,12") for cell in commas)
        if commas and not points and trusted:
            return replace(self, decimal=",", thousands=".")
        dotted = sum("." in cell for cell in numbers)
        return replace(self, decimal="," if len(commas) > dotted else "." if dotted else "")

    def is_gap(self, cell: str) -> bool:
        return cell.strip(PADDING).lower() in self.gap_words

    def last_digit(self, cell: str) -> float:
        """What the last printed digit of a number is worth: 0.01 in 2.50, and 100 in 1.5e3."""
        digits, _, power = cell.strip(PADDING).lower().replace("\u2212", "-").partition("e")
        fraction = re.search(f"[{self.decimal or '.,'}]([0-9]*)", digits)
        exponent = int(power) if power and is_number(cell) else 0
        return float(f"1e{exponent - (len(fraction[1]) if fraction else 0)}")

    def blank_codes(self, values: np.ndarray, stored_as: np.dtype) -> None:
        """Put NaN in place of the numeric codes. Stored as float32, -99.9 is another number."""
        for code in self.gap_numbers:
            with np.errstate(over="ignore"):
                values[values == stored_as.type(code)] = np.nan

    def kind(self, cells: Iterable[str]) -> str:
        """Whatever is mostly numbers counts as numbers, so that the rest is reported as errors."""
        cleaned = (cell.strip(PADDING).lower() for cell in cells)
        filled = [cell for cell in cleaned if cell not in self.gap_words]
        distinct = set(filled)
        if len(distinct) <= len(self.gap_numbers):
            as_codes = Notation.with_codes(distinct)
            if as_codes.gap_words == _GAPS and set(as_codes.gap_numbers) <= set(self.gap_numbers):
                return BLANK
        dates = set(filter(_DATE.fullmatch, distinct))
        numbers = set(filter(_FORMATTED.fullmatch, distinct - dates))
        # Distinct values count too: one word for "unknown" may fill most of a numeric column.
        if 2 * len(numbers) >= len(distinct) or 2 * sum(c in numbers for c in filled) >= len(
            filled
        ):
            return NUMBERS
        if distinct <= {"true", "false"}:
            return "booleans"
        return "dates" if 2 * len(dates) > len(distinct) else "text"

    def complaint(self, cell: str) -> Message:
        """Why a cell is not read as a number, and what to do about it."""
        remedy = "Save the file with one decimal mark and no thousands separators"
        if re.fullmatch(AMBIGUOUS, cell):
            cause = "is ambiguous: its comma may mark thousands or decimals"
        elif is_number(cell):
            cause = "does not have the decimal mark of the other numbers"
        elif _FORMATTED.fullmatch(cell):
            cause = "is not a plain number"
            remedy = "Save the file without thousands separators, currency or percent signs"
        else:
            cause = "is not a number"
            remedy = Message("Correct it, name it in ", option("missing"), " if it marks a gap")
        leave_out = Message(", or leave the column out with ", option("exclude"), ".")
        return Message(f"{quoted(cell)} {cause}. ", remedy, leave_out)
