"""Users' data, checked and reduced to the least that the likelihood needs."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from mvn_jax._arrays.numbers import RowIndex
from mvn_jax._data.arrange import Counts
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._data.needs import Needs
from mvn_jax._runtime.placement import Device, Home
from mvn_jax._runtime.types import Array, Names, Scalar


@dataclasses.dataclass(frozen=True, repr=False)
class Dataset:
    """What `prepare` returns. `fit`, `verify` and `standard_errors` take it as their data.

    It tells its `columns`, and on which `device` and in which `precision` it will be fitted.
    """

    data: Data
    marginals: Marginals
    needs: Needs
    n: Scalar  # the total weight
    counts: Counts
    patterns: int | None  # None if the gaps are traced
    columns: Names
    design_epsilon: Array
    place: Device  # that computes
    length: int | None = None  # the number of rows as given, where each kept its place
    index: RowIndex | None = None
    home: Home | None = None  # None for host data, and under a transformation
    sample: Chunk | None = None  # evenly spaced rows
    pieces: Callable[[], Iterator[Piece]] | None = None  # reads this process's rows again
    has_means: bool = True  # False for a matrix from a file, whose means are only taken as zero
    is_shared: bool = False  # other processes hold rows too
    finer: Callable[[], "Dataset"] | None = None  # the same in a higher precision
    fuller_data: Data | None = None  # with more rows, if `data` lacks a part of the derivative

    @property
    def shape(self) -> tuple[int | None, int]:
        return self.length, self.data.values.shape[1]

    @property
    def device(self) -> str:
        return self.place.platform

    @property
    def precision(self) -> str:
        return self.data.values.dtype.name

    def dtype(self, traced: bool) -> np.dtype:
        """Under a transformation, host rows follow the rules of JAX."""
        dtype = self.data.values.dtype
        return jax.dtypes.canonicalize_dtype(dtype) if traced else dtype

    def counted(self, counts: Counts) -> "Dataset":
        """With these counts, and with the marginals of its device rows on the host."""
        marginals = jax.device_get(self.marginals)
        marginals = marginals._replace(rows=marginals.anchor.dtype.type(counts.rows_used))
        return dataclasses.replace(self, counts=counts, marginals=marginals)

    def finest(self) -> "Dataset":
        return self if self.finer is None else self.finer().finest()

    def check_serves(self, needs: Needs) -> None:
        own, d = self.needs, self.shape[1]
        same_design = _same_design(own.design, needs.design)
        lacks_rows = needs.own_rows(d) and self.length is None
        if lacks_rows or own.covariates != needs.covariates or not same_design:
            raise ValueError(
                "these data were prepared for another mean; pass this model to prepare"
            )
        needs.check_width(d, 0)

    def __repr__(self) -> str:
        return f"<mvn_jax.Dataset: {self.shape[1]:,} columns, total weight {self.n}>"


def _same_design(one: Array | None, other: Array | None) -> bool:
    if one is other or one is None or other is None:
        return one is other
    return np.array_equal(one, other, equal_nan=True)
