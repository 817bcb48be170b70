"""How numbers and gaps are written, and what kind of column some cells make."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, islice

import numpy as np

from mvn_jax._io.text import Message, option, quoted

NUMBERS = "numbers"
BLANK = "no values"  # Nothing but gaps, as far as the file has been looked at.
ROW_INDEX = "an unnamed row index"

PADDING = ' \t\u00a0"'
SPACERS = " '\u2019\u00a0\u2009\u202f"  # Between digits, these can only mark thousands.
AMBIGUOUS = "[+\u2212-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # The mark may be for thousands or decimals.
DASHES = ("-", "--", "\u2013", "\u2014")  # On the diagonal of a printed matrix.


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


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell.strip(PADDING)))


@dataclass(frozen=True)
class Notation:
    gap_words: frozenset[str] = _GAPS
    gap_numbers: tuple[float, ...] = ()
    decimal: str = ""  # "." or ",", or "" where the first rows do not tell
    thousands: str = ""  # The other mark, if the decimal mark is beyond doubt.

    @classmethod
    def given(cls, codes: Iterable[str | float], decimal: str | None = None) -> "Notation":
        words, numbers = set(_GAPS), []
        for code in (str(code).strip(PADDING).lower() for code in codes):
            try:
                numbers.append(float(code.replace(",", ".")))
            except ValueError:
                words.add(code)
        marks = (decimal, ".,".replace(decimal, "")) if decimal else ("", "")
        return cls(frozenset(words), tuple(numbers), *marks)

    def with_marks_of(self, columns: Sequence[Sequence[str]], separator: str) -> "Notation":
        """A number shows the decimal mark if it can be read in only one way, as 1.234 cannot."""
        if self.thousands:
            return self
        cells = chain.from_iterable(columns)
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
        if len(commas) > dotted:
            return replace(self, decimal=",")
        in_doubt = len(numbers) > dotted + len(commas) or any(map(_may_be_thousands, columns))
        return replace(self, decimal="." if points or (dotted and not in_doubt) else "")

    def is_gap(self, cell: str) -> bool:
        return cell.strip(PADDING).lower() in self.gap_words

    def parse(self, cell: str) -> tuple[float, float]:
        """A cell's value and its printed decimals; NaN if it is no finite number."""
        plain = re.sub(f"[{self.thousands}{SPACERS}{PADDING}]", "", cell)
        try:
            number = Decimal(plain.replace(",", ".").replace("\u2212", "-"))
            return float(number), -int(number.as_tuple().exponent)
        except (ArithmeticError, ValueError):
            return np.nan, np.nan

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
            as_codes = Notation.given(distinct)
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

    def complaint(self, cell: str) -> tuple[str, Message]:
        """Why a cell is not read as a number, and what to do about it."""
        cause = "is not a number"
        remedy = Message("Correct it, name it in ", option(missing=[...]), " if it marks a gap")
        if is_number(cell):
            cause = "does not have the decimal mark of the other numbers"
            remedy = Message("Save the file with one decimal mark")
        elif _FORMATTED.fullmatch(cell):
            cause = "is not a plain number"
            remedy = Message(
                "Use plain digits, without thousands separators, currency or percent signs"
            )
        leave_out = Message(", or leave the column out with ", option(exclude=[...]), ".")
        return f"{quoted(cell)} {cause}.", Message(remedy, leave_out)


def _may_be_thousands(column: Sequence[str]) -> bool:
    """Whether values like 1.012 stand beside whole ones, all of them as small as 985."""
    digits = [cell.strip(PADDING + "+-\u2212") for cell in column]
    whole = [len(cell) for cell in digits if cell.isdecimal() and cell != "0"]
    return 1 < max(whole, default=0) <= 3 and any(re.fullmatch(AMBIGUOUS, c) for c in digits)
