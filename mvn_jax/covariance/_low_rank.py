"""A few common factors z and independent noise e: x = F z + e.

The distance of a row r is that of its likeliest explanation, |z|^2 + sum e^2 / v with e = r - F z.
That is a sum of squares, whereas Woodbury's r^T r / v - |u|^2 cancels where the noise is small.

Finding z divides by the variances v, so it fails where one of them runs to zero, as factor models
often make it. At most k can, for k factors. So the k columns with the least noise, the pivots, are
set aside: the others give a first estimate of z, which the pivots then correct.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Float, Int

from mvn_jax._arrays.labels import strip_labels
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.forms import STREAMED_VALUES, Form
from mvn_jax._kernels.linalg import rows_times
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, Names, pytree, static
from mvn_jax.covariance._base import Indices, Mask, RowMap, Rows, Structure, Terms, with_batch_axis
from mvn_jax.covariance._diagonal import reciprocal_and_log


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
        return self.form().terms(residuals, mask)

    def form(self) -> "_Prepared":
        pivoted = self.pivoted()
        complete = pivoted.explainer(None)
        return _Prepared(pivoted, complete, constant(complete).gain())

    def form_with_gaps(self, n: int, widths: Sequence[int] | None) -> Form:
        return dataclasses.replace(self.form(), complete=None)

    def scale_tril(self) -> Array:
        return _root_of_sum(*self._broadcast())

    def diagonal(self) -> Array:
        return linalg.squared_norms(self.factor) + self.variances

    def inverse_diagonal(self) -> Array:
        explainer = self.pivoted().explainer(None)
        leverages = explainer.precisions * explainer.common_variances()
        of_pivots = explainer.in_columns(linalg.squared_norms(explainer.pivot_whitener.mT))
        found = explainer.precisions * (1 - leverages) + of_pivots
        least = constant(1 / self.diagonal())  # which rounding may cross
        return namespace(found).where(found < least / 2, least, found)

    def times(self, rows: Rows) -> Rows:
        return rows_times(rows_times(rows, self.factor), self.factor.mT) + rows * self.variances

    def solve(self, rows: Rows) -> Rows:
        return self.pivoted().explainer(None).explain(rows)[1]

    def trace_between(self, left: Array, right: Array) -> Float[Array, "*batch"]:
        """tr(left^T S^-1 right) for matrices (*batch, d, k), as accurate as a distance."""
        explainer = self.map_batch(with_batch_axis).pivoted().explainer(None)
        left_scores, left_pull = explainer.explain(left.mT)
        right_scores, right_pull = explainer.explain(right.mT)
        of_noise = (left_pull * explainer.variances * right_pull).sum(axis=(-2, -1))
        return (left_scores * right_scores).sum(axis=(-2, -1)) + of_noise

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
        d, k = self.factor.shape[-2:]
        noise = normal(d + k)
        return rows_times(noise[..., d:], self.factor.mT) + noise[..., :d] * self.variances**0.5

    def take(self, kept: Indices) -> "LowRank":
        return LowRank(self.factor[..., kept, :], self.variances[..., kept])

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, Structure]:
        others = self.take(rest)
        gain, root = self.take(seen).pivoted().posterior()
        regress = Partial(_through_scores, gain, others.factor)
        return regress, LowRank(others.factor @ root, others.variances)

    def conditional(self, residuals: Array, mask: Mask) -> tuple[Array, Array]:
        explainer = self.pivoted().explainer(mask)
        scores, _ = explainer.explain(residuals)
        expected = rows_times(scores, explainer.factor.mT)
        return expected, self.variances + explainer.common_variances()

    def _broadcast(self) -> tuple[Array, Array]:
        """The factor and the variances, each with all batch axes."""
        xp, batch, (d, k) = namespace(self), self.batch_shape, self.factor.shape[-2:]
        factor = xp.broadcast_to(self.factor, (*batch, d, k))
        return factor, xp.broadcast_to(self.variances, (*batch, d))

    def pivoted(self) -> "_Pivoted":
        xp, (d, k) = namespace(self), self.factor.shape[-2:]
        factor, variances = self._broadcast()
        share = constant(variances / self.diagonal()).astype(np.float32)
        pivots: Array
        if xp is np:
            pivots = np.argpartition(share, min(k, d) - 1, axis=-1)[..., :k]
        else:
            pivots = lax.top_k(-share, min(k, d))[1]
        is_pivot = (pivots[..., None] == xp.arange(d)).any(axis=-2)
        precisions, logs = reciprocal_and_log(xp.where(is_pivot, 1, variances))
        precisions = xp.where(is_pivot, 0, precisions)
        axes = _graded_axes(constant(factor.mT @ (precisions[..., None] * factor)))
        return _Pivoted(factor @ axes, variances, precisions, logs, pivots, axes)


@pytree
class _Pivoted:
    """The same covariance, with its pivots chosen and its factors turned."""

    factor: Float[Array, "*batch d k"]
    variances: Float[Array, "*batch d"]
    precisions: Float[Array, "*batch d"]  # of the noise; zero for the pivots
    logs: Float[Array, "*batch d"]  # of its variances; zero for the pivots
    pivots: Int[Array, "*batch k"]
    axes: Float[Array, "*batch k k"]  # by which the factors were turned

    def explainer(self, mask: Mask | None) -> "_Explainer":
        """For rows that observe these columns."""
        xp, k = namespace(self, mask), self.factor.shape[-1]
        precisions, logs = self.precisions, self.logs
        pivot_factor = xp.take_along_axis(self.factor, self.pivots[..., None], axis=-2)
        pivot_variances = _pick(self.variances, self.pivots)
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
        if mask is None:
            pivot_root = _root_of_sum(loadings, pivot_variances)
        else:  # for each row, which would make a QR factorization the greater part of the work
            pivot_cov = loadings @ loadings.mT + linalg.diagonal_matrix(pivot_variances)
            pivot_root = linalg.cholesky(pivot_cov)
        log_det = linalg.log_det_of_root(root) + linalg.log_det_of_root(pivot_root)
        return _Explainer(
            self.factor,
            self.variances,
            precisions,
            self.pivots,
            whitener,
            loadings,
            linalg.invert_lower(pivot_root),
            log_det + logs.sum(axis=-1),
        )

    def posterior(self) -> tuple[Array, Array]:
        """The matrix that takes a row to its expected z, and a root of the covariance about that.

        Both are for the factors as they were before they were turned.
        """
        xp, explainer = namespace(self), self.explainer(None)
        gain = explainer.gain()
        # The error of the scores is (I - gain^T F) z - gain^T e: a root that cancels nothing.
        unexplained = xp.eye(gain.shape[-1], dtype=gain.dtype) - self.factor.mT @ gain
        from_noise = gain * self.variances[..., None] ** 0.5
        root = linalg.triangular_root(xp.concatenate([unexplained, from_noise], axis=-2))
        return gain @ self.axes.mT, self.axes @ root


@pytree
class _Explainer:
    """Splits rows into factors and noise.

    Given the columns that are not pivots, u = whitener^-T z has the covariance I.
    """

    factor: Float[Array, "*batch d k"]
    variances: Float[Array, "*batch d"]
    precisions: Float[Array, "*batch d"]  # zero for the pivots, and for what is not observed
    pivots: Int[Array, "*batch k"]
    whitener: Float[Array, "*batch k k"]
    loadings: Float[Array, "*batch k k"]  # of the pivots on u
    pivot_whitener: Float[Array, "*batch k k"]
    log_determinant: Float[Array, "*batch"]

    def explain(self, residuals: Rows) -> tuple[Array, Rows]:
        """The expected z, and the pull S^-1 r, which is e / v."""
        projected = rows_times(residuals * self.precisions, self.factor)
        u = rows_times(projected, self.whitener.mT)
        surprise = _pick(residuals, self.pivots) - rows_times(u, self.loadings.mT)
        pivot_pull = rows_times(rows_times(surprise, self.pivot_whitener.mT), self.pivot_whitener)
        scores = rows_times(u + rows_times(pivot_pull, self.loadings), self.whitener)
        noise = residuals - rows_times(scores, self.factor.mT)
        return scores, self.precisions * noise + self.in_columns(pivot_pull)

    def gain(self) -> Float[Array, "*batch d k"]:
        """S^-1 F. It takes a row to its expected z, by the steps of `explain`."""
        explained = self.pivot_whitener @ self.loadings
        from_pivots = self.pivot_whitener.mT @ explained @ self.whitener
        from_others = (self.precisions[..., None] * self.factor) @ self.whitener.mT
        kept = self.whitener - self.loadings.mT @ from_pivots
        return from_others @ kept + self.selector().mT @ from_pivots

    def common_variances(self) -> Array:
        """Of F z, given all columns."""
        explained = self.pivot_whitener @ self.loadings @ self.whitener
        cov = self.whitener.mT @ self.whitener - explained.mT @ explained
        if cov.ndim == self.factor.ndim:
            return (self.factor @ cov * self.factor).sum(axis=-1)
        return rows_times(cov.reshape(*cov.shape[:-2], -1), _outer_products(self.factor).mT)

    def in_columns(self, of_pivots: Float[Array, "... k"]) -> Rows:
        """With zeros in the other columns."""
        return rows_times(of_pivots, self.selector())

    def selector(self) -> Float[Array, "*batch k d"]:
        columns = namespace(self).arange(self.factor.shape[-2])
        return (self.pivots[..., None] == columns).astype(self.factor.dtype)


@pytree
class _Prepared(Form):
    """With the work done that all rows share."""

    pivoted: _Pivoted
    complete: _Explainer | None  # None for rows with gaps
    gain: Float[Array, "*batch d k"]  # of complete rows, held constant

    @property
    def values_per_row(self) -> int:
        d, k = self.gain.shape
        return 4 * d + 12 * k * k * (self.complete is None)

    @property
    def cached_rows(self) -> int:
        d, k = self.gain.shape
        if self.complete is None:
            return super().cached_rows
        return max(STREAMED_VALUES // d, 16, 2 * k)  # each block adds up a gradient of k rows

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        explainer = self.complete
        if explainer is None or mask is not None:
            explainer = self.pivoted.explainer(mask)
        distances = _distances if namespace(self, residuals) is np else _jax_distances
        return explainer.log_determinant, distances(explainer, residuals, self.gain)


def _distances(explainer: _Explainer, residuals: Rows, gain: Array) -> Array:
    return _sum_of_squares(explainer, *explainer.explain(residuals))


def _sum_of_squares(explainer: _Explainer, scores: Array, pull: Rows) -> Array:
    return linalg.squared_norms(scores) + (pull * explainer.variances * pull).sum(axis=-1)


_jax_distances = jax.custom_jvp(plain_rules(_distances))


@_jax_distances.defjvp
@plain_rules
def _distances_jvp(
    primals: tuple[_Explainer, Rows, Array], tangents: tuple[_Explainer, Rows, Array]
) -> tuple[Array, Array]:
    """The scores z minimize the distance, so their own change does not enter.

    With the pull p, the change is 2 p . (dr - dF z) - p^2 . dv. A part F B of dF that only mixes
    the factors would cancel in there, so it is taken out, and counted as z . B z.
    """
    (explainer, residuals, gain), (moved, residuals_dot, _) = primals, tangents
    scores, pull = explainer.explain(residuals)
    by_rows_and_noise = (pull * (2 * residuals_dot - pull * moved.variances)).sum(axis=-1)
    mixing = gain.mT @ moved.factor
    other_change = moved.factor - explainer.factor @ mixing
    by_factor = (rows_times(pull, other_change) + rows_times(scores, mixing)) * scores
    change = by_rows_and_noise - 2 * by_factor.sum(axis=-1)
    return _sum_of_squares(explainer, scores, pull), change


def _root_of_sum(factor: Array, variances: Array) -> Array:
    """The Cholesky factor of F F^T + diag(v), without that matrix, which may round v away.

    QR gives it from the square roots of v. Those have no slope at zero, so the slopes come from a
    second factor, which is the identity unless a variance is negative.
    """
    xp, fixed_factor = namespace(factor, variances), constant(factor)
    fixed_variances = xp.maximum(constant(variances), 0)
    noise = linalg.diagonal_matrix(xp.sqrt(fixed_variances))
    root = linalg.triangular_root(xp.concatenate([fixed_factor.mT, noise], axis=-2))
    whitener = linalg.invert_lower(root)
    half = (whitener @ (factor - fixed_factor)) @ (whitener @ (factor + fixed_factor) / 2).mT
    of_noise = (whitener * (variances - fixed_variances)[..., None, :]) @ whitener.mT
    identity = xp.eye(root.shape[-1], dtype=root.dtype)
    return root @ linalg.cholesky(identity + half + half.mT + of_noise)


@in_place
def _graded_axes(information: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    """An orthogonal matrix whose first columns are the best informed directions.

    Turning the factors changes no covariance. But along these axes, the rounding of what precise
    columns tell about one factor cannot swamp the little that is known about another. They are the
    Q of a QR factorization with pivoting, by reflections, which are quick for any batch.
    """
    xp, k = namespace(information), information.shape[-1]
    index = xp.arange(k)

    def reflect(j: int, axes: Array) -> Array:
        rest = xp.where(index[:, None] >= j, axes.mT @ information, 0)
        largest = abs(rest).max(axis=-2).argmax(axis=-1)
        column = (rest * (index == largest[..., None, None])).sum(axis=-1)
        size = abs(column).max(axis=-1, keepdims=True)
        column = xp.where(size > 0, column / xp.where(size > 0, size, 1), index == j)
        length = linalg.row_norms(column)[..., None]
        mirror = column + (index == j) * xp.where(column < 0, -length, length)
        scaled = 2 * mirror / linalg.squared_norms(mirror)[..., None]
        return axes - (axes @ mirror[..., None]) * scaled[..., None, :]

    identity = xp.broadcast_to(xp.eye(k, dtype=information.dtype), information.shape)
    return control.counted_loop(k - 1, reflect, identity)


def _pick(rows: Array, columns: Array) -> Array:
    xp = namespace(rows, columns)
    if columns.ndim == 1:
        return xp.take(rows, columns, axis=-1, mode="clip")
    batch = jax.numpy.broadcast_shapes(rows.shape[:-1], columns.shape[:-1])
    rows, columns = (xp.broadcast_to(part, (*batch, part.shape[-1])) for part in (rows, columns))
    return xp.take_along_axis(rows, columns, axis=-1)


def _outer_products(factor: Array) -> Array:
    return (factor[..., :, None] * factor[..., None, :]).reshape(*factor.shape[:-1], -1)


def _through_scores(gain: Array, factor: Array, residuals: Rows) -> Rows:
    return rows_times(rows_times(residuals, gain), factor.mT)


def _times_root(spread: Array, axes: Array, strengths: Array, rows: Array) -> Array:
    stretch = (1 + strengths**2) ** 0.5 - 1
    return spread * (rows + rows_times(rows_times(rows, axes) * stretch, axes.mT))
