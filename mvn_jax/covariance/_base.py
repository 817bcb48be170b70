"""What every covariance can do. The defaults go through its dense Cholesky factor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from mvn_jax._data.likelihood import Pooled, log_density
from mvn_jax._data.needs import MOST_DENSE_COLUMNS
from mvn_jax._kernels import batches, gaps, linalg, marginals, sums
from mvn_jax._kernels import distances as tuned
from mvn_jax._kernels.forms import Either, Form, count_of
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.widths import usual_widths
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Names, PyTree, pytree

Rows = Float[Array, "... d"]
Mask = Bool[Array, "... d"]
Terms = tuple[Float[Array, "..."], Float[Array, "..."]]
Indices = np.ndarray  # of columns
RowMap = Callable[[Array], Array]  # a linear map of each row


class Structure(Form):
    """A covariance S of shape (*batch, d, d). Its methods serve NumPy and JAX arrays alike.

    A subclass gives `dense` and `terms`, and overrides what its structure makes cheaper.
    """

    ranks: ClassVar[tuple[int, ...]]  # of its arrays, without their batch axes
    # 2 if it is held as S or its inverse, whose rounding counts with the square of the factor's.
    rounding_power: ClassVar[int] = 2
    columns: Names = None

    def dense(self) -> Float[Array, "*batch d d"]:
        raise NotImplementedError

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        """log det S and r^T S^-1 r, in the columns where `mask` is True. r is zero elsewhere."""
        if mask is None:
            return Cholesky(self.scale_tril()).terms(residuals)
        return self._padded().terms(residuals, mask)

    def distances(self, residuals: Rows) -> Float[Array, "..."]:
        return self.factored().terms(namespace(self, residuals).asarray(residuals))[1]

    def log_det(self) -> Float[Array, "*batch"]:
        return self.factored().terms(np.zeros(self.width, np.float32))[0]

    # Shapes.

    @property
    def width(self) -> int:
        return jax.tree.leaves(self)[0].shape[-self.ranks[0]]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        pairs = zip(jax.tree.leaves(self), self.ranks, strict=True)
        return jnp.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs))

    def map_batch(self, function: Callable[[Array, int], Array]) -> Self:
        """Apply `function(array, rank)` to each array."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, map(function, leaves, self.ranks))

    def checked(self) -> Self:
        """Raise unless the shapes of its arrays fit together."""
        return self

    # Passes over many rows.

    def factored(self) -> "Structure":
        """The same matrix, in the form whose `terms` are the most accurate."""
        return self

    def form(self) -> Form:
        """For complete rows."""
        return self.factored()

    def form_with_gaps(self, n: int, widths: Sequence[int] | None) -> Form:
        """For n rows with a mask. Given `widths`, it is the quick one at any conditioning."""
        check_dense_size(self.width, "a row with gaps")
        if widths is not None:
            return self.listed(widths)
        root = self.scale_tril()
        return Either(marginals.is_squarable(root), self._quick_form(n), marginals.ByFactor(root))

    def listed(self, widths: Sequence[int]) -> gaps.Listed:
        root = self.scale_tril()
        spread = constant(linalg.row_norms(root))
        root = root / spread[:, None]  # in standard units, derivatives cannot overflow
        corr, inverse = map(linalg.times_transpose, (root, linalg.invert_lower(root).T))
        return gaps.Listed.of(corr, inverse, linalg.log_det_of_root(root), spread, widths)

    def _quick_form(self, n: int) -> Form:
        traced = namespace(self) is jnp
        if traced and marginals.are_few(n, self.width):
            return self._padded()
        return self.listed(usual_widths(self.width, traced))

    def _padded(self) -> marginals.Padded:
        check_dense_size(self.width, "a row with gaps")
        invalid = 0 * constant(linalg.log_det_of_root(self.scale_tril()))
        return marginals.Padded.of(self.dense(), invalid)

    def _form_for(self, residuals: Residuals, widths: Sequence[int] | None) -> Form:
        if residuals.mask is None:
            return self.form()
        return self.form_with_gaps(residuals.rows.shape[0], widths)

    @property
    def values_per_row(self) -> int:
        return 4 * self.width

    def total(self, residuals: Residuals, widths: tuple[int, ...] | None = None) -> Array:
        """The weighted sum of the log-densities of rows (n, d)."""
        if self.batch_shape:
            return self.batch_total(residuals)
        form = self._form_for(residuals, widths)
        return sums.total(log_density, form, residuals, is_sorted=widths is not None)

    def pooled_total(self, residuals: Pooled) -> Array | None:
        return None

    def each(self, function: sums.RowFunction, residuals: Residuals) -> PyTree:
        """`function(form, residuals, mask)` for rows (n, d), of a matrix without batch axes."""
        return sums.each_row(function, self._form_for(residuals, None), residuals)

    def batch_total(self, residuals: Residuals) -> Array:
        """As `total`, for rows of any shape that the batch axes broadcast to."""
        weights, mask = residuals.weights, residuals.mask
        formed = residuals._replace(weights=None).formed()
        if weights is None:
            return log_densities(self.factored(), formed, mask).sum()
        first_look = log_densities(constant(self).factored(), constant(formed), mask)
        void = (weights.reshape(first_look.shape) == 0) & ~jnp.isfinite(first_look)

        def without_slope(array: Array, rank: int) -> Array:  # or 0 x NaN would reach it
            return jnp.where(void.reshape(*void.shape, *(1,) * rank), constant(array), array)

        per_row = self.batch_shape == void.shape
        covariance = self.map_batch(without_slope) if per_row else self
        formed = jnp.where(void[..., None], 0, formed)
        densities = log_densities(covariance.factored(), formed, mask)
        return (weights * jnp.where(void, 0, densities)).sum()

    # Algebra.

    def scale_tril(self) -> Float[Array, "*batch d d"]:
        return linalg.cholesky(self.dense())

    def diagonal(self) -> Float[Array, "*batch d"]:
        return linalg.diagonal(self.dense())

    def inverse_diagonal(self) -> Float[Array, "*batch d"]:
        return linalg.squared_norms(linalg.invert_lower(self.scale_tril()).mT)

    def times(self, rows: Rows) -> Rows:
        """S r for each row."""
        return linalg.rows_times(rows, self.dense())

    def solve(self, rows: Rows) -> Rows:
        """S^-1 r for each row."""
        inverse_root = linalg.invert_lower(self.scale_tril())
        return linalg.rows_times(linalg.rows_times(rows, inverse_root.mT), inverse_root)

    def root(self) -> RowMap:
        """z to C z, for a square C with C C^T = S. The map is a pytree."""
        return Partial(_times_root, self.scale_tril())

    def draw(self, normal: Callable[[int], Array]) -> Rows:
        """Rows of this covariance, from `normal(k)`, which gives k standard normals for each."""
        return self.root()(normal(self.width))

    # Marginal and conditional distributions.

    def take(self, kept: Indices) -> "Structure":
        """The covariance of these columns."""
        check_dense_size(self.width, "a marginal distribution")
        return Cholesky(linalg.triangular_root(self.scale_tril()[..., kept, :].mT))

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, "Structure"]:
        """The map from residuals in `seen` to those expected in `rest`, and what is left of S."""
        check_dense_size(self.width, "conditioning")
        root, count = self.take(np.concatenate([seen, rest])).scale_tril(), len(seen)

        gain = root[..., count:, :count] @ linalg.invert_lower(root[..., :count, :count])
        return Partial(_times_root, gain), Cholesky(root[..., count:, count:])

    def conditional(self, residuals: Float[Array, "n d"], mask: Mask) -> tuple[Array, Array]:
        """The expected residuals, and their variances, given each row's observed cells."""
        check_dense_size(self.width, "filling gaps")
        xp, root = namespace(self, residuals), self.scale_tril()
        if self.batch_shape:
            return marginals.ByFactor(root).conditional(residuals, mask)
        quick = self.listed(usual_widths(self.width, traced=xp is jnp, sides=1))
        form = Either(marginals.is_squarable(root), quick, marginals.ByFactor(root))
        filled, variances = sums.each_row(_conditional, form, _as_they_are(residuals, mask))
        return filled, xp.where(mask.any(axis=1, keepdims=True), variances, self.diagonal())


class Marginalizing(Structure):
    """A structure that survives leaving columns out, so that gaps need no dense matrix."""

    def form_with_gaps(self, n: int, widths: Sequence[int] | None) -> Form:
        return self


@pytree
class Cholesky(Structure):
    """S = L L^T, which keeps twice the digits of S in the directions of small variance."""

    factor: Float[Array, "*batch d d"]

    ranks: ClassVar[tuple[int, ...]] = (2,)
    rounding_power = 1

    def dense(self) -> Array:
        return linalg.formed(self.scale_tril())

    def scale_tril(self) -> Array:
        return self.factor

    def diagonal(self) -> Array:
        return linalg.squared_norms(self.scale_tril())

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        if mask is not None:
            return super().terms(residuals, mask)
        return batches.of_factors(self.factor, residuals)

    def total(self, residuals: Residuals, widths: tuple[int, ...] | None = None) -> Array:
        if not self._is_tuned_for(residuals):
            return super().total(residuals, widths)
        weights = residuals.weights
        n = count_of(residuals.rows, self.factor.dtype) if weights is None else weights.sum()
        distance = tuned.total_distance(residuals, self.factor)
        return log_density(n * self.width, n * linalg.log_det_of_root(self.factor), distance)

    def each(self, function: sums.RowFunction, residuals: Residuals) -> PyTree:
        if not self._is_tuned_for(residuals):
            return super().each(function, residuals)
        return function(_Unformed(self.factor, residuals), residuals.rows, None)

    def _is_tuned_for(self, residuals: Residuals) -> bool:
        is_plain = residuals.mask is None and residuals.used is None and not self.batch_shape
        return is_plain and namespace(self, residuals) is jnp

    def form(self) -> Form:
        return _Whitener(linalg.invert_lower(self.factor).T, linalg.log_det_of_root(self.factor))


@pytree
class CoarseCholesky(Cholesky):
    """A factor that is trusted only as far as S itself, which it or its slopes may come from."""

    rounding_power = 2

    def scale_tril(self) -> Array:
        """So that a gradient in this pytree has nothing above the diagonal."""
        return namespace(self).tril(self.factor)


@pytree
class _Whitener(Form):
    matrix: Float[Array, "d d"]
    log_det: Array

    @property
    def values_per_row(self) -> int:
        return 4 * len(self.matrix)

    def terms(self, residuals: Rows, mask: None = None) -> Terms:
        return self.log_det, linalg.squared_norms(residuals @ self.matrix)


@dataclasses.dataclass
class _Unformed:
    """Takes the rows for their residuals, which the tuned pass forms by itself."""

    factor: Any
    residuals: Residuals

    def terms(self, rows: Any, mask: None) -> Terms:
        return linalg.log_det_of_root(self.factor), tuned.distances(self.residuals, self.factor)


def check_dense_size(width: int, what: str) -> None:
    """Refuse to form a huge matrix that the caller has not asked for."""
    if width > MOST_DENSE_COLUMNS:
        raise ValueError(
            f"with this covariance, {what} needs a dense {width:,} x {width:,} matrix, and those "
            f"are limited to {MOST_DENSE_COLUMNS:,} columns"
        )


def log_densities(form: Any, residuals: Rows, mask: Mask | None) -> Float[Array, "..."]:
    log_det, distance = form.terms(residuals, mask)
    cells = residuals.shape[-1] if mask is None else mask.sum(axis=-1, dtype=distance.dtype)
    return log_density(cells, log_det, distance)


def squared_distances(form: Any, residuals: Rows, mask: Mask | None) -> Float[Array, "..."]:
    return form.terms(residuals, mask)[1]


def _conditional(form: Any, residuals: Rows, mask: Mask | None) -> tuple[Array, Array]:
    return form.conditional(residuals, mask)


def _as_they_are(residuals: Array, mask: Array) -> Residuals:
    return Residuals(residuals, np.zeros(residuals.shape[1], residuals.dtype), mask=mask)


def _times_root(root: Array, rows: Array) -> Array:
    return linalg.rows_times(rows, root.mT)


def with_batch_axis(array: Array, rank: int) -> Array:
    """For `map_batch`: a last batch axis of length one, if there are any."""
    return namespace(array).expand_dims(array, -rank - 1) if array.ndim > rank else array
