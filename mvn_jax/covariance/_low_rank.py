"""A few common factors z and independent noise: x = F z + e.

Woodbury's identity divides by the variances of e, so it fails where one of them runs to zero, as
factor models often make it. At most k can, for k factors. So the k columns with the least noise,
the pivots, are set aside: the identity gives z from the others, and then the pivots given z.
"""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays.labels import strip_labels
from mvn_jax._data.likelihood import Pooled, log_density
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.forms import STREAMED_VALUES, Block, Form, Sums
from mvn_jax._kernels.linalg import rows_times
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Names, pytree, static
from mvn_jax.covariance._base import Indices, Mask, RowMap, Rows, Structure, Terms
from mvn_jax.covariance._diagonal import Diagonal, reciprocal_and_log


@pytree
class LowRank(Structure):
    """The covariance factor factor^T + diag(variances). A row costs O(d k).

    `factor` has shape (..., d, k) and `variances` (..., d). Up to k of those may be zero.

    >>> LowRank([[1.0], [2.0]], [1.0, 1.0]).dense().tolist()
    [[2.0, 2.0], [2.0, 5.0]]
    """

    factor: Float[Array, "*batch d k"]
    variances: Float[Array, "*batch d"]
    columns: Names = static(default=None)

    ranks = (2, 1)

    def __post_init__(self) -> None:
        strip_labels(self, factor=0, variances=-1)

    def checked(self) -> Self:
        shapes = np.shape(self.factor), np.shape(self.variances)
        if len(shapes[0]) < 2 or shapes[1][-1:] not in [(), shapes[0][-2:-1]]:
            raise ValueError(
                "LowRank takes a factor of shape (..., d, k) and variances of shape (..., d), "
                f"not {shapes[0]} and {shapes[1]}"
            )
        if shapes[1]:
            return self
        variances = namespace(self).broadcast_to(self.variances, shapes[0][-2:-1])
        return type(self)(self.factor, variances, self.columns)

    def dense(self) -> Array:
        return linalg.times_transpose(self.factor) + linalg.diagonal_matrix(self.variances)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        return self._pivoted().terms(residuals, mask)

    def form(self) -> Form:
        return self._pivoted().woodbury(None).projecting()

    def form_with_gaps(self, n: int, widths: Sequence[int] | None) -> Form:
        return self._pivoted()

    def pooled_total(self, residuals: Pooled) -> Array | None:
        if self.batch_shape:
            return None
        form, data = self._pivoted().woodbury(None), residuals.data
        projected = residuals.times(form.precisions[:, None] * self.factor)
        correction = form.correction(projected, residuals.columns(form.pivots))
        distance = residuals.squares() @ form.precisions + (data.weights * correction).sum()
        return log_density(data.n * self.width, data.n * form.log_det, distance)

    def diagonal(self) -> Array:
        return linalg.squared_norms(self.factor) + self.variances

    def inverse_diagonal(self) -> Array:
        form = self._pivoted().woodbury(None)
        of_pivots = rows_times(linalg.squared_norms(form.pivot_whitener.mT), form.selector())
        return form.precisions - form.precisions**2 * form.common_variances() + of_pivots

    def solve(self, rows: Rows) -> Rows:
        form = self._pivoted().woodbury(None)
        scores, pull = form.scores(rows)
        noise = rows - rows_times(scores, self.factor.mT)
        return form.precisions * noise + rows_times(pull, form.selector())

    def root(self) -> RowMap:
        return Partial(_times_root, *self.principal_axes())

    def principal_axes(self) -> tuple[Array, Array, Array]:
        """The noise's spread D, and D^-1 F = Q diag(s) V^T as Q and s. A zero in D is raised."""
        xp = namespace(self)
        floor = rounding.epsilon(self.factor.dtype) ** 0.5 / self.inverse_diagonal()
        spread = xp.sqrt(xp.maximum(self.variances, floor))
        axes, strengths, _ = linalg.thin_svd(self.factor / spread[..., None])
        return spread, axes, strengths

    def draw(self, normal: Callable[[int], Array]) -> Rows:
        noise, d = normal(sum(self.factor.shape[-2:])), self.width
        return rows_times(noise[..., d:], self.factor.mT) + noise[..., :d] * self.variances**0.5

    def trace_against(self, other: Structure) -> Array:
        return other.column_distances(self.factor) + Diagonal(self.variances).trace_against(other)

    def take(self, kept: Indices) -> "LowRank":
        return LowRank(self.factor[..., kept, :], self.variances[..., kept])

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, Structure]:
        xp, known, others = namespace(self), self.take(seen), self.take(rest)
        gain = xp.moveaxis(known.solve(xp.moveaxis(known.factor, -1, 0)), 0, -1)  # S^-1 F
        # The error of the scores is (I - gain^T F) z - gain^T e: a root that cancels nothing.
        unexplained = xp.eye(gain.shape[-1], dtype=gain.dtype) - known.factor.mT @ gain
        from_noise = gain * known.variances[..., None] ** 0.5
        root = linalg.triangular_root(xp.concatenate([unexplained, from_noise], axis=-2))

        def regress(residuals: Array) -> Array:
            return rows_times(rows_times(residuals, gain), others.factor.mT)

        return regress, LowRank(others.factor @ root, others.variances)

    def conditional(self, residuals: Array, mask: Mask) -> tuple[Array, Array]:
        form = self._pivoted().woodbury(mask)
        expected = rows_times(form.scores(residuals)[0], self.factor.mT)
        return expected, self.variances + form.common_variances()

    def _pivoted(self) -> "_Pivoted":
        xp, (d, k) = namespace(self), self.factor.shape[-2:]
        share = constant(self.variances / self.diagonal()).astype(np.float32)
        pivots: Array
        if xp is np:
            pivots = np.argpartition(share, min(k, d) - 1, axis=-1)[..., :k]
        else:
            pivots = lax.top_k(-share, min(k, d))[1]
        is_pivot = (pivots[..., None] == xp.arange(d)).any(axis=-2)
        precisions, logs = reciprocal_and_log(xp.where(is_pivot, 1, self.variances))
        factor = xp.broadcast_to(self.factor, (*share.shape, k))
        return _Pivoted(
            self.factor,
            xp.where(is_pivot, 0, precisions),
            logs,
            pivots,
            xp.take_along_axis(factor, pivots[..., None], axis=-2),
            _pick(self.variances, pivots),
        )


@pytree
class _Pivoted(Form):
    factor: Array
    precisions: Array  # of the noise; zero for the pivots
    logs: Array
    pivots: Array
    pivot_factor: Array
    pivot_variances: Array

    @property
    def values_per_row(self) -> int:
        return 4 * len(self.factor) + 12 * self.factor.shape[1] ** 2

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        return self.woodbury(mask).terms(residuals)

    def woodbury(self, mask: Mask | None) -> "_Woodbury":
        xp, k = namespace(self, mask), self.factor.shape[-1]
        precisions, logs = self.precisions, self.logs
        pivot_factor, pivot_variances = self.pivot_factor, self.pivot_variances
        if mask is None:
            information = self.factor.mT @ (precisions[..., None] * self.factor)
        else:  # a missing pivot becomes an independent column of variance one
            precisions, logs, seen = mask * precisions, mask * logs, _pick(mask, self.pivots)
            pivot_factor = seen[..., None] * pivot_factor
            pivot_variances = xp.where(seen, pivot_variances, 1)
            information = rows_times(precisions, _outer_products(self.factor))
            information = information.reshape(*information.shape[:-1], k, k)
        root = linalg.cholesky(xp.eye(k, dtype=information.dtype) + information)
        whitener = linalg.invert_lower(root)
        loadings = pivot_factor @ whitener.mT
        pivot_root = linalg.cholesky(
            loadings @ loadings.mT + linalg.diagonal_matrix(pivot_variances)
        )
        log_det = linalg.log_det_of_root(root) + linalg.log_det_of_root(pivot_root)
        return _Woodbury(
            self.factor,
            precisions,
            self.pivots,
            whitener,
            loadings,
            linalg.invert_lower(pivot_root),
            log_det + logs.sum(axis=-1),
        )


@pytree
class _Woodbury:
    """Given the columns that are not pivots, u = whitener^-T z has the covariance I."""

    factor: Array
    precisions: Array
    pivots: Array
    whitener: Array
    loadings: Array  # of the pivots on u
    pivot_whitener: Array
    log_det: Array

    def terms(self, residuals: Rows, mask: None = None) -> Terms:
        plain = (residuals * residuals * self.precisions).sum(axis=-1)
        return self.log_det, plain + self.correction(*self._parts(residuals))

    def correction(self, projected: Array, at_pivots: Array) -> Array:
        """What the factors change in the distance that the noise alone would give."""
        u, surprise = self._explain(projected, at_pivots)
        return linalg.squared_norms(surprise) - linalg.squared_norms(u)

    def scores(self, residuals: Rows) -> tuple[Array, Array]:
        """The expected z given all columns, and S^-1 r in the pivots."""
        u, surprise = self._explain(*self._parts(residuals))
        pull = rows_times(surprise, self.pivot_whitener)
        return rows_times(u + rows_times(pull, self.loadings), self.whitener), pull

    def common_variances(self) -> Array:
        """Of F z, given all columns."""
        explained = self.pivot_whitener @ self.loadings @ self.whitener
        cov = self.whitener.mT @ self.whitener - explained.mT @ explained
        if cov.ndim == self.factor.ndim:
            return (self.factor @ cov * self.factor).sum(axis=-1)
        return rows_times(cov.reshape(*cov.shape[:-2], -1), _outer_products(self.factor).mT)

    def projecting(self) -> "_Projecting":
        xp, projector = namespace(self), self.whitener @ (self.factor.T * self.precisions)
        surpriser = xp.concatenate([-self.pivot_whitener @ self.loadings, self.pivot_whitener], 1)
        return _Projecting(projector, surpriser, self.precisions, self.pivots, self.log_det)

    def selector(self) -> Array:
        return (self.pivots[..., None] == np.arange(self.factor.shape[-2])).astype(
            self.factor.dtype
        )

    def _parts(self, residuals: Rows) -> tuple[Array, Array]:
        return rows_times(residuals * self.precisions, self.factor), _pick(residuals, self.pivots)

    def _explain(self, projected: Array, at_pivots: Array) -> tuple[Array, Array]:
        """The expected u, and the whitened surprise in the pivots."""
        u = rows_times(projected, self.whitener.mT)
        surprise = at_pivots - rows_times(u, self.loadings.mT)
        return u, rows_times(surprise, self.pivot_whitener.mT)


@pytree
class _Projecting(Form):
    """For many complete rows. They come last, which suits all the products."""

    projector: Float[Array, "k d"]  # to u
    surpriser: Array  # from u and the pivots to their whitened surprise
    precisions: Float[Array, " d"]
    pivots: Array
    log_det: Array

    @property
    def values_per_row(self) -> int:
        return 2 * len(self.precisions)

    @property
    def cached_rows(self) -> int:
        k, d = self.projector.shape
        return max(STREAMED_VALUES // d, 16, 2 * k)  # each block adds up a gradient of k rows

    def terms(self, residuals: Rows, mask: None = None) -> Terms:
        correction = self._correction(self._parts(residuals))
        return self.log_det, residuals**2 @ self.precisions + correction

    def summed(self, block: Block) -> Sums:
        count, squares = block.squares()
        correction = self._correction(self._parts(block.table) - self._parts(block.shift[None]))
        distance = squares @ self.precisions + block.sum(correction)
        return count * len(squares), count * self.log_det, distance

    def _parts(self, rows: Rows) -> Array:
        parts = [self.projector @ rows.T, _pick(rows, self.pivots).T]
        return namespace(self, rows).concatenate(parts)

    def _correction(self, parts: Array) -> Array:
        u, surprise = parts[: len(self.projector)], self.surpriser @ parts
        return (surprise * surprise).sum(axis=0) - (u * u).sum(axis=0)


def _pick(rows: Array, columns: Array) -> Array:
    xp = namespace(rows, columns)
    if columns.ndim == 1:
        return xp.take(rows, columns, axis=-1, mode="clip")
    batch = jax.numpy.broadcast_shapes(rows.shape[:-1], columns.shape[:-1])
    rows, columns = (xp.broadcast_to(part, (*batch, part.shape[-1])) for part in (rows, columns))
    return xp.take_along_axis(rows, columns, axis=-1)


def _outer_products(factor: Array) -> Array:
    return (factor[..., :, None] * factor[..., None, :]).reshape(*factor.shape[:-1], -1)


def _times_root(spread: Array, axes: Array, strengths: Array, rows: Array) -> Array:
    stretch = (1 + strengths**2) ** 0.5 - 1
    return spread * (rows + rows_times(rows_times(rows, axes) * stretch, axes.mT))
