"""The mean of a built-in model: free, or known.

The data are centred on their `anchor`, and so are the means that they are compared with.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import as_numbers
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._data.needs import Needs, always, never
from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import host_copy, namespace, where_known
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, Matrix, Names, Scalar, Vector, pytree, static
from mvn_jax._solve.local import fixed
from mvn_jax.covariance import Structure
from mvn_jax.models._base import Init
from mvn_jax.models._family import RowMap

MeanOf = Callable[[Array, Data], Float[Array, "#m d"]]  # from coefficients to the rows' means
MeanMove = Callable[[Array, Array, RowMap], Array]  # (coefficients, step, root of the covariance)


class MeanEstimates(NamedTuple):
    """A mean's part of `Estimates`."""

    named: dict[str, Array]
    mean: Callable[[], Array]
    slopes: Float[Array, "p d"] | None = None


class Mean:
    """By default one free mean for each column, whose coefficients are that mean."""

    radius: ClassVar[float] = np.inf
    is_same_for_all_columns: ClassVar[bool] = True  # its design; then least squares is its maximum
    follows_dtype: ClassVar[bool] = True  # see `Bound`
    has_closed_form: ClassVar[bool] = False  # the mean of the rows, whatever the covariance

    def needs(self) -> Needs:
        return Needs()

    def adapted(self, dataset: Dataset) -> Self:
        return self

    def prepared(self, data: Data, anchor: Vector) -> Data:
        return data

    def is_collinear(self) -> Scalar:
        return False

    def labels(self) -> Names:
        """Of the coefficients. One that is None goes by its index."""
        return None

    def size(self, d: int) -> int:
        """The number of coefficients."""
        return d

    def rows_spent(self) -> int:
        """How many coefficients each column has to itself. Each costs its residuals a row."""
        return 1

    def information(self, coefficients: Array) -> np.ndarray:
        """Ones, but zeros for the coefficients that are no parameters."""
        return np.full(coefficients.shape, self.size(1) > 0, np.int8)

    def start(self, data: Data, marginals: Marginals) -> Array:
        """The least-squares coefficients."""
        return marginals.offset

    def has_covariates_of(self, other: "Mean") -> bool:
        """Whether the coefficients of that mean can stand for those of this one."""
        return False

    def start_at(self, init: Init, data: Data, marginals: Marginals) -> Array:
        """The coefficients to start from, where the caller has given a start."""
        return self.start(data, marginals)

    @staticmethod
    def of(coefficients: Array, data: Data) -> Float[Array, "#m d"]:
        return coefficients[None]

    def move(self, covariance: Structure, data: Data) -> MeanMove:
        return Partial(_along_root)

    @staticmethod
    def explained(step: Array) -> Float[Array, "k d"]:
        """Rows whose squares a step takes out of the whitened residuals."""
        return step.reshape(-1, step.shape[-1])

    def magnitude(self) -> Callable[[Array], Vector]:
        """From coefficients to the size of the numbers that add up to each column's mean."""
        return Partial(abs)

    def residual_root(self, data: Data) -> Matrix:
        """For a summary: the root of the covariance of the least-squares residuals."""
        return data.values[1:].T

    def estimates(self, coefficients: Array, anchor: Vector) -> MeanEstimates:
        mean = anchor + coefficients
        return MeanEstimates({"mean": mean}, fixed(mean))


@pytree
class Free(Mean):
    has_level: bool = static(default=True)  # False if the data come without means: they stay zero

    has_closed_form = True

    def adapted(self, dataset: Dataset) -> Self:
        return type(self)(dataset.has_means)

    def size(self, d: int) -> int:
        return d * self.has_level

    def start_at(self, init: Init, data: Data, marginals: Marginals) -> Array:
        return init.mean if init.mean.ndim == 1 and self.has_level else marginals.offset


@pytree
class Known(Mean):
    """It is subtracted from the data, which leaves no coefficients."""

    values: Float[Array, "*n d"]
    columns: Names = static(default=None)
    index: labels.Index | None = static(default=None)

    @classmethod
    def given(cls, mean: object) -> "Known":
        numbers = as_numbers(mean, "the known mean")
        values = host_copy(numbers.values, numbers.values.dtype)
        if isinstance(values, np.ndarray):
            values = values.astype(np.float64, copy=False)
        _check_finite(values)
        index = labels.Index(numbers.index) if values.ndim == 2 else None
        return cls(values, labels.last_labels(numbers), index)

    def needs(self) -> Needs:
        return Needs(own_rows=always if self.values.ndim == 2 else never)

    def adapted(self, dataset: Dataset) -> Self:
        n, d = dataset.shape
        if self.values.shape not in [(), (d,), (n, d)]:
            raise ValueError(
                f"the known mean must have shape ({d},) or ({n or 'n'}, {d}), "
                f"not {self.values.shape}"
            )
        labels.check_same_rows(data=dataset.index, mean=self.index and self.index.labels)
        values = labels.in_order(self.values, self.columns, dataset.columns, "the known mean")
        return type(self)(values + np.zeros(d, np.float32))

    def prepared(self, data: Data, anchor: Vector) -> Data:
        mean = self.values - anchor
        return shifted(data, data.in_order(mean) if mean.ndim == 2 else mean)

    def size(self, d: int) -> int:
        return 0

    def rows_spent(self) -> int:
        return 0

    def start(self, data: Data, marginals: Marginals) -> Array:
        return marginals.offset[:0]

    @staticmethod
    def of(coefficients: Array, data: Data) -> Array:
        return np.zeros((1, data.values.shape[1]), data.values.dtype)

    def move(self, covariance: Structure, data: Data) -> MeanMove:
        return Partial(along, np.zeros((0, 0), data.values.dtype))

    @staticmethod
    def explained(step: Array) -> Array:
        return step[:0, None]

    def magnitude(self) -> Callable[[Array], Vector]:
        return fixed(np.float32(0))

    def residual_root(self, data: Data) -> Matrix:
        return linalg.triangular_root(data.values)

    def estimates(self, coefficients: Array, anchor: Vector) -> MeanEstimates:
        return MeanEstimates({}, fixed(self.values))


@where_known
def _check_finite(mean: Array) -> None:
    if not np.isfinite(mean).all():
        raise ValueError("the known mean must be finite")


@in_place
def shifted(data: Data, mean: Float[Array, "*m d"]) -> Data:
    values = (data.values - data.ones * mean).astype(data.values.dtype)
    if data.mask is not None:
        values = namespace(data, mean).where(data.mask, values, 0)
    return dataclasses.replace(data, values=values)


def _along_root(coefficients: Array, step: Array, root: RowMap) -> Array:
    return coefficients + root(step)


def along(basis: Array, coefficients: Array, step: Array, root: RowMap) -> Array:
    return coefficients + basis @ step
