"""A mean that is linear in covariates."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeGuard

import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from mvn_jax._arrays import labels
from mvn_jax._arrays.labels import Index
from mvn_jax._arrays.numbers import as_numbers
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals, cross, unpadded
from mvn_jax._data.needs import Needs, always
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.moment_root import root_of_moments
from mvn_jax._runtime.modes import constant, namespace, where_known
from mvn_jax._runtime.programs import in_place, numpy_or_program
from mvn_jax._runtime.types import Array, Matrix, Names, Scalar, Vector, pytree, static
from mvn_jax._solve.local import fixed
from mvn_jax._solve.metric import RADIUS
from mvn_jax.covariance import Structure
from mvn_jax.models._base import Init
from mvn_jax.models._means import Known, Mean, MeanEstimates, MeanMove, along, shifted


@pytree
class Regression(Mean):
    """One design (n, p) for all columns. The search uses an orthonormal basis of it."""

    design: Array | None  # None if the covariates are columns of the data
    intercept: bool = static()
    names: Names = static()
    index: Index | None = static()
    # `adapted` fills these in: the covariates' averages, the root of their second moments (about
    # those averages if there is an intercept), and the least spread that is more than rounding.
    centre: Vector = None  # type: ignore[assignment]
    root: Matrix = None  # type: ignore[assignment]
    finest: Vector = None  # type: ignore[assignment]
    has_level: bool = static(default=True)

    follows_dtype = False

    def needs(self) -> Needs:
        return Needs(covariates=self.names if self.design is None else None, design=self.design)

    def adapted(self, dataset: Dataset) -> Self:
        labels.check_same_rows(data=dataset.index, design=self.index and self.index.labels)
        centre, root = constant(_orthonormalized(constant(dataset.data), centred=self.intercept))
        magnitude = rounding.magnitudes(centre, linalg.row_norms(root))
        finest = rounding.resolution(dataset.design_epsilon) * magnitude
        return dataclasses.replace(
            self,
            index=None,
            centre=centre,
            root=root,
            finest=finest,
            has_level=dataset.has_means,
        )

    def prepared(self, data: Data, anchor: Vector) -> Data:
        data = _with_basis(data, self.centre, self._basis(), intercept=self.intercept)
        return data if self.intercept else shifted(data, -anchor)

    def is_collinear(self) -> Scalar:
        return ~(rounding.amplification(self.root, self.finest) < 1) | (self.finest == 0).any()

    def labels(self) -> Names:
        return ("intercept",) * self.intercept + (self.names or (None,) * self.root.shape[-1])

    def size(self, d: int) -> int:
        count = len(self.root) + (self.intercept and self.has_level)
        return count * (d if self.is_same_for_all_columns else 1)

    def rows_spent(self) -> int:
        return len(self.root) + self.intercept if self.is_same_for_all_columns else 0

    def information(self, coefficients: Array) -> np.ndarray:
        information = np.ones(coefficients.shape, np.int8)
        information[: self.intercept] = self.has_level
        return information

    def start(self, data: Data, marginals: Marginals) -> Array:
        return _least_squares(data)

    def has_covariates_of(self, other: Mean) -> bool:
        if not isinstance(other, Regression) or type(other) is not type(self):
            return False
        return len(other.root) == len(self.root) and other.labels() == self.labels()

    def start_at(self, init: Init, data: Data, marginals: Marginals) -> Array:
        """The inverse of `estimates`."""
        if init.coefficients is None:
            return self.start(data, marginals)
        slopes = init.coefficients[self.intercept :]
        if not self.intercept:
            return self.root.T @ slopes
        level = init.coefficients[0] + self.centre @ slopes - marginals.anchor
        parts = [level[None] * self.has_level, self.root.T @ slopes]
        return namespace(parts).concatenate(parts)

    @staticmethod
    def of(coefficients: Array, data: Data) -> Array:
        return data.design @ coefficients

    def magnitude(self) -> Callable[[Array], Vector]:
        sizes = self._sizes()
        with_intercept = namespace(sizes).pad(sizes, (int(self.intercept), 0), "edge")
        return Partial(_weighted_size, with_intercept)

    def residual_root(self, data: Data) -> Matrix:
        count, xp = data.design.shape[1], namespace(data)
        joint = linalg.triangular_root(xp.concatenate([data.design, data.values], axis=1))
        return joint[count:, count:]

    def estimates(self, coefficients: Array, anchor: Vector) -> MeanEstimates:
        slopes = self._basis() @ coefficients[self.intercept :]
        if self.intercept:
            average = anchor + coefficients[0]
            intercept = average - self.centre @ slopes
            named = {"coefficients": namespace(intercept).concatenate([intercept[None], slopes])}
        else:
            average, named = self.centre @ slopes, {"coefficients": slopes}
        if self.design is None:
            return MeanEstimates(named, fixed(average), slopes)
        return MeanEstimates(named, Partial(_fitted, self.design, self.centre, average, slopes))

    def _sizes(self) -> Array:
        """Of the terms that make up each vector of the basis, before they cancel."""
        return linalg.row_norms(self.root) @ namespace(self).abs(self._basis())

    def _basis(self) -> Array:
        return linalg.invert_lower(self.root).T


@pytree
class CellRegression(Regression):
    """A design (n, d, p) with a row for each cell, and coefficients (p,) that all cells share."""

    design: Array

    radius = RADIUS
    is_same_for_all_columns = False

    def needs(self) -> Needs:
        return Needs(own_rows=always)

    def labels(self) -> Names:
        return self.names and tuple(name if isinstance(name, str) else None for name in self.names)

    def adapted(self, dataset: Dataset) -> Self:
        if self.design.shape[:2] != dataset.shape:
            raise ValueError(
                f"data of shape {dataset.shape} need a design of shape ({dataset.shape[0]}, p) or "
                f"{(*dataset.shape, 'p')}, not {self.design.shape}".replace("'", "")
            )
        data = constant(self._with_design(dataset.data))
        _check_covariates(data, len(self.design))
        _, root = _orthonormalized(data, centred=False)
        finest = rounding.resolution(np.finfo(self.design.dtype).eps) * linalg.row_norms(root)
        return dataclasses.replace(self, root=root, finest=finest)

    def prepared(self, data: Data, anchor: Vector) -> Data:
        data = _with_basis(self._with_design(data), self.centre, self._basis(), intercept=False)
        return shifted(data, -anchor)

    def move(self, covariance: Structure, data: Data) -> MeanMove:
        information = _cell_information(covariance, data)
        return Partial(along, linalg.invert_lower(linalg.cholesky(information)).T)

    explained = staticmethod(Known.explained)

    def magnitude(self) -> Callable[[Array], Vector]:
        return Partial(_weighted_size, self._sizes())

    def estimates(self, coefficients: Array, anchor: Vector) -> MeanEstimates:
        named = self._basis() @ coefficients
        return MeanEstimates({"coefficients": named}, Partial(_fitted_cells, self.design, named))

    def _with_design(self, data: Data) -> Data:
        return _observed_design(data, self.design)


class Linear:
    """A mean that is linear in covariates, for the `mean=` of any built-in model.

    `design` is one of:

    - an array or a frame (n, p): each column of the data gets its own coefficients, (p, d) in all;
    - a list of names: the same, with those columns of the data as the covariates;
    - an array (n, d, p), with covariates for each cell: all share the coefficients (p,).

    With `intercept`, a covariate of ones comes first. The design of unobserved cells may be NaN.
    Printed tables call the p covariates by their `names`, which are by default those of a frame.

    >>> import mvn_jax as mvn
    >>> model = mvn.models.diagonal(mean=Linear([[0], [0], [1], [1]], intercept=True))
    >>> mvn.fit([1, 3, 6, 8], model).params["coefficients"].round(9).tolist()
    [[2.0], [5.0]]
    """

    def __init__(
        self,
        design: ArrayLike | Sequence[str],
        intercept: bool = False,
        names: Sequence[str] | None = None,
    ) -> None:
        self.design = [design] if isinstance(design, str) else design
        self.intercept = bool(intercept)
        self.names = None if names is None else tuple([names] if isinstance(names, str) else names)
        self._checked()  # so that a bad design is refused where it is given

    def __repr__(self) -> str:
        shown = self.design if _are_names(self.design) else f"<design {np.shape(self.design)}>"
        return f"Linear({shown}, intercept={self.intercept})"

    def bound(self) -> Regression:
        """With a copy of the design as it is now, which the caller may go on to change."""
        mean = self._checked()
        if isinstance(mean.design, np.ndarray):  # a JAX array cannot be changed
            return dataclasses.replace(mean, design=np.array(mean.design))
        return mean

    def _checked(self) -> Regression:
        if _are_names(self.design):
            if self.names is not None:
                raise ValueError("these covariates are given by name already; leave out names=")
            return Regression(None, self.intercept, tuple(self.design), None)
        values, index, names, *_ = as_numbers(self.design, "the design")
        xp, values = namespace(values), values[:, None] if values.ndim == 1 else values
        if values.ndim not in (2, 3) or not values.shape[-1]:
            raise ValueError(f"the design must have shape (n, p) or (n, d, p), not {values.shape}")
        if self.names is not None and len(self.names) != values.shape[-1]:
            raise ValueError(
                f"{len(self.names)} names were given for the {values.shape[-1]} covariates of the "
                "design" + "; the intercept takes none" * self.intercept
            )
        names = self.names or (names if values.ndim == 2 else None)
        values = values if values.dtype.kind == "f" else values.astype(float)
        if values.ndim == 2:
            return Regression(values, self.intercept, names, Index(index))
        if self.intercept:
            values = xp.concatenate([xp.ones_like(values[..., :1]), values], axis=-1)
            names = ("intercept", *(names or range(values.shape[-1] - 1)))
        return CellRegression(values, False, names, None)


def _are_names(design: object) -> TypeGuard[Sequence[str]]:
    is_list = isinstance(design, list | tuple) or type(design).__name__ == "Index"
    names = list(design) if is_list and isinstance(design, Iterable) else []
    return bool(names) and all(isinstance(name, str) for name in names)


@numpy_or_program
def _orthonormalized(data: Data, *, centred: bool) -> tuple[Array | None, Array]:
    """The design's averages, and the triangular root of its second moments."""
    data = unpadded(data)
    design, shares = data.design, (data.weights / data.n)[:, None]
    if design.ndim == 3:
        return None, root_of_moments(design, shares[..., None])
    centre = cross(shares * data.ones, design)[0]
    return centre, root_of_moments(design - data.ones * centre if centred else design, shares)


@in_place
def _with_basis(data: Data, centre: Vector, basis: Array, *, intercept: bool) -> Data:
    xp, design = namespace(data, basis), data.design
    if not intercept:
        return dataclasses.replace(data, design=(design @ basis).astype(data.values.dtype))
    ones = data.ones + 0 * design[:, :1]  # in this way they lie where the rows do
    design = xp.concatenate([ones, (design - data.ones * centre) @ basis], axis=1)
    return dataclasses.replace(data, design=design.astype(data.values.dtype))


@in_place
def _observed_design(data: Data, design: Array) -> Data:
    xp, design = namespace(data, design), data.in_order(design)
    # A row of weight zero keeps what it can, as the derivative in its weight depends on that.
    kept = (data.weights != 0)[:, None, None] | xp.isfinite(design)
    if data.mask is not None:
        kept &= data.mask[..., None]
    return dataclasses.replace(data, design=xp.where(kept, design, 0).astype(data.values.dtype))


@numpy_or_program
def _is_finite(design: Array) -> Array:
    return namespace(design).isfinite(design).all()


@where_known
def _check_covariates(data: Data, n: int) -> None:
    if _is_finite(data.design):
        return
    row, column, covariate = np.argwhere(~np.isfinite(np.asarray(data.design)))[0]
    row = np.asarray(data.in_order(np.arange(n)))[row]
    raise ValueError(
        f"covariate {covariate} of the design is not finite at row index {row}, column {column}, "
        "where the data have a value. Only the design of unobserved cells may be NaN"
    )


@numpy_or_program
def _least_squares(data: Data) -> Array:
    data = unpadded(data)
    weighted = data.values * (data.weights / data.n)[:, None]
    if data.design.ndim == 2:
        return cross(data.design, weighted)
    return cross(data.design, weighted[..., None])[:, 0]


@numpy_or_program
def _cell_information(covariance: Structure, data: Data) -> Array:
    """The sum of X^T S^-1 X over the rows, with zeros in the design of their gaps."""
    data = unpadded(data)
    weighted = data.design * (data.weights / data.n)[:, None, None]
    return cross(weighted, covariance.solve(data.design.mT).mT)


def _weighted_size(sizes: Array, coefficients: Array) -> Array:
    return sizes @ namespace(coefficients).abs(coefficients)


def _fitted(design: Array, centre: Array, average: Array, slopes: Array) -> Array:
    return average[..., None, :] + (_zeroed(design) - centre[..., None, :]) @ slopes


def _fitted_cells(design: Array, coefficients: Array) -> Array:
    return (_zeroed(design) @ coefficients[..., None, :, None])[..., 0]


def _zeroed(design: Array) -> Array:
    return namespace(design).where(namespace(design).isfinite(design), design, 0)
