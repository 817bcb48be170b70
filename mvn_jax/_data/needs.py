"""How a model wants its data read."""

from collections.abc import Callable
from typing import NamedTuple

from mvn_jax._runtime.types import Array, Names

MOST_COLUMNS, MOST_DENSE_COLUMNS = 100_000, 10_000
_MATRICES_IN_A_FIT = 12  # of d x d float64, at the peak
_MOST_KEPT_VALUES = 2**27  # of rows that could be summarized instead


def never(_: int) -> bool:
    return False


def always(_: int) -> bool:
    return True


class Needs(NamedTuple):
    own_rows: Callable[[int], bool] = never  # of d: each row has a mean or a covariance of its own
    # From this many columns on, passes over the rows cost less than their summary. None if the
    # model wants a summary even of fewer rows than columns.
    wide: int | None = None
    is_dense: bool = True  # it works on d x d matrices
    covariates: Names = None  # columns of the data that make the design
    design: Array | None = None  # or a table of them, with a row for each of the data
    # Of whether each row keeps its place: whether padding them lets another n share programs.
    padded: Callable[[bool], bool] = always

    @property
    def leading(self) -> int:
        """How many covariates come before the columns of the data."""
        return len(self.covariates or ()) if self.design is None else self.design.shape[1]

    def keeps_rows(self, n: int, d: int) -> bool:
        if self.wide is None:
            return False
        return n <= d or d > MOST_DENSE_COLUMNS or (d >= self.wide and n * d <= _MOST_KEPT_VALUES)

    def takes_summary(self, n: int, d: int) -> bool:
        """Whether so many complete rows are reduced to their summary."""
        return not (self.own_rows(d) or self.keeps_rows(n, d))

    def check_width(self, d: int, n: int) -> None:
        most = MOST_DENSE_COLUMNS if self.is_dense else MOST_COLUMNS
        if d <= most:
            return
        cause = ""
        if self.is_dense:
            gigabytes = _MATRICES_IN_A_FIT * 8 * d * d / 1e9
            cause = (
                f": a dense covariance would need about {gigabytes:,.0f} GB of memory, though "
                f"models such as diagonal() and factor(k) take {MOST_COLUMNS:,}"
            )
        subject = f"with {n:,} rows, are the data" if n else "is the table"
        raise ValueError(
            f"the data have {d:,} columns, over the limit of {most:,}{cause}. Each row must be one "
            f"observation; {subject} transposed?"
        )
