"""A few common factors z and independent noise e: x = F z + e.

The distance of a row r is that of its likeliest explanation, |z|^2 + sum e^2 / v with e = r - F z.
That is a sum of squares, whereas Woodbury's r^T r / v - |u|^2 cancels where the noise is small.

Finding z divides by the variances v, so it fails where one of them runs to zero, as factor models
often make it. At most k can, for k factors. So the k columns with the least noise, the pivots, are
set aside: the others give a first estimate of z, which the pivots then correct.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from mvn_jax._kernels import linalg
from mvn_jax._kernels.forms import Block, Pace, Sums, product_in_runs
from mvn_jax._kernels.gradients import with_gradient
from mvn_jax._kernels.linalg import rows_times
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, PyTree, pytree
from mvn_jax.covariance._base import (
    Marginalizing,
    Mask,
    Rows,
    Structure,
    Terms,
)
from mvn_jax.covariance._diagonal import reciprocal_and_log
from mvn_jax.covariance._sums import whitener_of_sum


@pytree
class Pivoted:
    """The same covariance, with its pivots chosen and its factors turned."""

    factor: Float[Array, "*batch d k"]
    variances: Float[Array, "*batch d"]
    precisions: Float[Array, "*batch d"]  # of the noise; zero for the pivots
    logs: Float[Array, "*batch d"]  # of its variances; zero for the pivots
    pivots: Int[Array, "*batch k"]
    axes: Float[Array, "*batch k k"]  # by which the factors were turned

    @classmethod
    def of(cls, factor: Array, variances: Array) -> "Pivoted":
        """From a factor and variances that have the same batch axes."""
        xp, (d, k) = namespace(factor, variances), factor.shape[-2:]
        share = constant(variances / (variances + linalg.squared_norms(factor))).astype(np.float32)
        pivots: Array
        if xp is np:
            pivots = np.argpartition(share, min(k, d) - 1, axis=-1)[..., :k]
        else:
            pivots = lax.top_k(-share, min(k, d))[1]
        is_pivot = (pivots[..., None] == xp.arange(d)).any(axis=-2)
        precisions, logs = reciprocal_and_log(xp.where(is_pivot, 1, variances))
        precisions = xp.where(is_pivot, 0, precisions)
        axes = _graded_axes(constant(factor.mT @ (precisions[..., None] * factor)))
        return cls(factor @ axes, variances, precisions, logs, pivots, axes)

    def explainer(self, mask: Mask | None) -> "Explainer":
        """For rows that observe these columns."""
        xp, k = namespace(self, mask), self.factor.shape[-1]
        precisions, logs = self.precisions, self.logs
        pivot_factor = _pick_rows(self.factor, self.pivots)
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
        pivot_whitener = whitener_of_sum(loadings, pivot_variances)
        log_det = linalg.log_det_of_root(root) - linalg.log_det_of_root(pivot_whitener)
        return Explainer(
            self.factor,
            self.variances,
            precisions,
            self.pivots,
            whitener,
            loadings,
            pivot_whitener,
            log_det + logs.sum(axis=-1),
        )

    def posterior(self) -> tuple[Array, Array]:
        """The matrix that takes a row to its expected z, and a root of the covariance about that.

        Both are for the factors as they were before they were turned.
        """
        xp, explainer = namespace(self), self.explainer(None)
        count, k = explainer.loadings.shape[-2:]
        # A root of the joint covariance of the pivots and u. Once it is triangular, its last block
        # is that of u given the pivots, and no difference of covariances has been taken.
        noise = linalg.diagonal_matrix(_pick(self.variances, self.pivots) ** 0.5)
        of_pivots = xp.concatenate([explainer.loadings, noise], axis=-1)
        of_u = xp.eye(k, k + count, dtype=noise.dtype)
        of_u = xp.broadcast_to(of_u, (*noise.shape[:-2], *of_u.shape))
        joint = linalg.triangular_root(xp.concatenate([of_pivots, of_u], axis=-2).mT)
        root = explainer.whitener.mT @ joint[..., count:, count:]
        return explainer.gain() @ self.axes.mT, self.axes @ root


class Explanation(NamedTuple):
    """Of rows r: their expected factors z, and their pull S^-1 r, which is e / v."""

    scores: Float[Array, "... k"]
    pull: Rows  # with zeros for the pivots
    pivot_pull: Float[Array, "... k"]


@pytree
class Explainer:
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

    def explain(self, rows: Rows, shift: Rows | None = None) -> "Explanation":
        """Of rows - shift. One shift for all rows is cheaper to take off the linear parts."""
        u, at_pivots = self._linear_parts(rows)
        if shift is not None:
            shift_u, shift_at_pivots = self._linear_parts(shift)
            rows, u, at_pivots = rows - shift, u - shift_u, at_pivots - shift_at_pivots
        surprise = at_pivots - rows_times(u, self.loadings.mT)
        pivot_pull = rows_times(rows_times(surprise, self.pivot_whitener.mT), self.pivot_whitener)
        scores = rows_times(u + rows_times(pivot_pull, self.loadings), self.whitener)
        noise = rows - rows_times(scores, self.factor.mT)
        return Explanation(scores, self.precisions * noise, pivot_pull)

    def _linear_parts(self, rows: Rows) -> tuple[Array, Array]:
        """The expected u, and the values of the pivots."""
        if self.precisions.ndim < self.factor.ndim:  # all rows share them
            u = rows_times(rows, self.precisions[..., None] * self.factor @ self.whitener.mT)
        else:
            u = rows_times(rows_times(rows * self.precisions, self.factor), self.whitener.mT)
        return u, _pick(rows, self.pivots)

    def inner(self, left: "Explanation", right: "Explanation") -> Array:
        """l^T S^-1 r, of two rows."""
        return (left.scores * right.scores).sum(axis=-1) + self.in_noise(
            self.variances, left, right
        )

    def in_noise(self, variances: Array, left: "Explanation", right: "Explanation") -> Array:
        """The sum over the columns of these variances times both pulls."""
        of_pivots = left.pivot_pull * _pick(variances, self.pivots) * right.pivot_pull
        return (left.pull * variances * right.pull).sum(axis=-1) + of_pivots.sum(axis=-1)

    def gain(self) -> Float[Array, "*batch d k"]:
        """S^-1 F. It takes a row to its expected z, by the steps of `explain`."""
        explained = self.pivot_whitener @ self.loadings
        from_pivots = self.pivot_whitener.mT @ explained @ self.whitener
        from_others = (self.precisions[..., None] * self.factor) @ self.whitener.mT
        kept = self.whitener - self.loadings.mT @ from_pivots
        return from_others @ kept + self.selector().mT @ from_pivots

    def diagonal(self) -> Float[Array, "*batch d"]:
        return linalg.squared_norms(self.factor) + self.variances

    def inverse_diagonal(self) -> Float[Array, "*batch d"]:
        leverages = self.precisions * self.common_variances()
        of_pivots = self.in_columns(linalg.squared_norms(self.pivot_whitener.mT))
        found = self.precisions * (1 - leverages) + of_pivots
        least = constant(1 / self.diagonal())  # which rounding may cross
        return namespace(found).where(found < least / 2, least, found)

    def trace_between(self, left: Array, right: Array) -> Float[Array, "*batch"]:
        """tr(left^T S^-1 right) for matrices (*batch, d, k), as accurate as a distance."""
        xp = namespace(self, left, right)
        shape = jnp.broadcast_shapes(left.shape, right.shape, self.factor.shape)
        columns = (xp.moveaxis(xp.broadcast_to(side, shape), -1, 0) for side in (left, right))
        return self.inner(*map(self.explain, columns)).sum(axis=0)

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
class ForCompleteRows(Structure):
    """A `LowRank` whose rows all share one `Explainer`."""

    explainer: Explainer
    gain: Float[Array, "*batch d k"]  # held constant

    @property
    def pace(self) -> Pace:
        d, k = self.gain.shape  # each block adds up a gradient of k rows
        return Pace.streamed(d, copies=4, fewest_rows=max(16, 2 * k))

    def terms(self, residuals: Rows) -> Terms:
        return _terms(self.explainer, residuals, self.gain)

    def summed(self, block: Block) -> Sums:
        distance = _total_distance(self.explainer, block, self.gain)
        return block.sum(len(self.gain)), block.sum(self.explainer.log_determinant), distance


@pytree
class ForGaps(Marginalizing):
    """A `LowRank` that makes an `Explainer` for each row."""

    pivoted: Pivoted
    gain: Float[Array, "*batch d k"]  # of complete rows, held constant

    @property
    def pace(self) -> Pace:
        d, k = self.gain.shape
        return Pace.of(4 * d + 12 * k * k)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        return _terms(self.pivoted.explainer(mask), residuals, self.gain)


def _terms(explainer: Explainer, residuals: Rows, gain: Array) -> Terms:
    distances = _distances if namespace(explainer, residuals) is np else _jax_distances
    return explainer.log_determinant, distances(explainer, residuals, gain)


def _distances(explainer: Explainer, rows: Rows, gain: Array) -> Array:
    found = explainer.explain(rows)
    return explainer.inner(found, found)


_jax_distances = jax.custom_jvp(plain_rules(_distances))


@_jax_distances.defjvp
@plain_rules
def _distances_jvp(
    primals: tuple[Explainer, Rows, Array], tangents: tuple[Explainer, Rows, Array]
) -> tuple[Array, Array]:
    """The scores z minimize the distance, so their own change does not enter.

    With the pull p, the change is 2 p . (dr - dF z) - p^2 . dv. A part F B of dF that only mixes
    the factors would cancel in there, so it is taken out, and counted as z . B z.
    """
    (explainer, rows, gain), (moved, rows_dot, _) = primals, tangents
    scores, pull, pivot_pull = found = explainer.explain(rows)
    by_rows = (pull * rows_dot).sum(axis=-1)
    by_rows += (pivot_pull * _pick(rows_dot, explainer.pivots)).sum(axis=-1)
    mixing = gain.mT @ moved.factor
    rest = moved.factor - explainer.factor @ mixing
    pulled = rows_times(pull, rest) + rows_times(pivot_pull, _pick_rows(rest, explainer.pivots))
    by_factor = ((pulled + rows_times(scores, mixing)) * scores).sum(axis=-1)
    by_noise = explainer.in_noise(moved.variances, found, found)
    return explainer.inner(found, found), 2 * (by_rows - by_factor) - by_noise


@with_gradient
def _total_distance(
    moving: PyTree, explainer: Explainer, block: Block, gain: Array
) -> tuple[Array, PyTree]:
    """The weighted sum of `_distances`, with the same gradient, from two sums over the rows."""
    found = explainer.explain(block.table, block.shift)
    weights = jnp.ones_like(block.table[:, 0]) if block.weights is None else block.weights
    if block.is_weighted:
        found = Explanation(*(without_void_rows(part, weights) for part in found))
    scores, pull, pivot_pull = found

    def with_pivots(sums: Array, of_pivots: Array) -> Array:
        return jnp.asarray(sums).at[..., explainer.pivots].add(of_pivots)

    # With a last score of one, the product also gives the plain sum of the pulls.
    weighted = weights[:, None] * jnp.pad(scores, ((0, 0), (0, 1)), constant_values=1)
    products = with_pivots(product_in_runs(weighted, pull), product_in_runs(weighted, pivot_pull))
    # In tiny units the square of a pull may overflow, where its distance does not.
    shrink = constant(explainer.diagonal()).clip(max=1) ** 0.5
    shrunk_squares = with_pivots(
        block.column_sums((pull * shrink) ** 2),
        block.column_sums((pivot_pull * _pick(shrink, explainer.pivots)) ** 2),
    )
    by_scores, of_scores = products[:-1], product_in_runs(weighted, scores)[:-1]
    in_factor = by_scores + (of_scores - by_scores @ explainer.factor) @ gain.T

    fixed: Any = None  # stands for a gradient of zero
    in_explainer = Explainer(-2 * in_factor.T, -shrunk_squares / shrink**2, *[fixed] * 6)
    in_block = dataclasses.replace(block, table=fixed, shift=-2 * products[-1], weights=None)
    if moving[1].table or moving[1].weights:
        in_table = 2 * weights[:, None] * with_pivots(pull, pivot_pull)
        in_block = dataclasses.replace(
            in_block, table=in_table, weights=explainer.inner(found, found)
        )
    distance = jnp.trace(of_scores) + shrunk_squares @ (explainer.variances / shrink**2)
    return distance, (in_explainer, in_block, fixed)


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
    batch = jnp.broadcast_shapes(rows.shape[:-1], columns.shape[:-1])
    rows, columns = (xp.broadcast_to(part, (*batch, part.shape[-1])) for part in (rows, columns))
    return xp.take_along_axis(rows, columns, axis=-1)


def _pick_rows(matrix: Array, places: Array) -> Array:
    return namespace(matrix, places).take_along_axis(matrix, places[..., None], axis=-2)


def _outer_products(factor: Array) -> Array:
    return (factor[..., :, None] * factor[..., None, :]).reshape(*factor.shape[:-1], -1)
