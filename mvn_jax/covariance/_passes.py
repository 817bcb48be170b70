"""A formula in the two terms of any covariance, for each of many rows or added up over them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import distances, linalg, sums
from mvn_jax._kernels.forms import Block, Pace, count_of
from mvn_jax._kernels.sums import Residuals, RowFunction
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, pytree
from mvn_jax.covariance import _gaps
from mvn_jax.covariance._base import Cholesky, Marginalizing, Mask, Rows, Structure, Terms

# Of the number of observed cells, log det S and r^T S^-1 r. To be added up, it has to be linear.
Formula = Callable[[Scalar, Scalar, Scalar], Array]


def total(
    formula: Formula,
    covariance: Structure,
    residuals: Residuals,
    widths: tuple[int, ...] | None = None,
) -> Array:
    """The weighted sum over rows (n, d). `widths` are those that `gaps.plan` sorted them for."""
    if covariance.batch_shape:
        return total_at_once(formula, covariance, residuals)
    ways = _ways(covariance, residuals, widths)
    if isinstance(ways.quick, Cholesky):
        root, weights = ways.quick.factor, residuals.weights
        n = count_of(residuals.rows, root.dtype) if weights is None else weights.sum()
        distance = distances.total_distance(residuals, root)
        return formula(n * len(root), n * linalg.log_det_of_root(root), distance)

    def of_block(prepared: Structure, block: Block) -> Array:
        return formula(*prepared.summed(block))

    def by_blocks(prepared: Structure) -> Array:
        pace = prepared.pace if widths is None else prepared.pace._replace(efforts=1)  # sorted
        return sums.total(of_block, prepared, residuals, pace)

    return ways.run(by_blocks)


def each_row(formula: Formula, covariance: Structure, residuals: Residuals) -> Float[Array, " n"]:
    """For rows (n, d)."""
    if covariance.batch_shape:
        return at_once(formula, covariance, residuals.formed(), residuals.mask)
    ways = _ways(covariance, residuals, None)
    if isinstance(ways.quick, Cholesky):
        root = ways.quick.factor
        found = distances.distances(residuals, root)
        return formula(len(root), linalg.log_det_of_root(root), found)
    return _by_blocks(functools.partial(_of_rows, formula), ways, residuals)


def at_once(
    formula: Formula, covariance: Structure, residuals: Rows, mask: Mask | None
) -> Float[Array, "..."]:
    """Without blocks, for rows of any shape that the batch axes broadcast to."""
    prepared = covariance.prepared() if mask is None else _gaps.for_a_batch(covariance)
    return _of_rows(formula, prepared, residuals, mask)


def total_at_once(formula: Formula, covariance: Structure, residuals: Residuals) -> Array:
    """A row of weight zero counts for nothing, even if its own matrix is no covariance."""
    weights, mask = residuals.weights, residuals.mask
    formed = residuals._replace(weights=None).formed()
    if weights is None:
        return at_once(formula, covariance, formed, mask).sum()
    first_look = at_once(formula, constant(covariance), constant(formed), mask)
    void = (weights.reshape(first_look.shape) == 0) & ~jnp.isfinite(first_look)

    def without_slope(array: Array, rank: int) -> Array:  # or 0 x NaN would reach it
        return jnp.where(void.reshape(*void.shape, *(1,) * rank), constant(array), array)

    if covariance.batch_shape == void.shape:
        covariance = covariance.map_batch(without_slope)
    values = at_once(formula, covariance, jnp.where(void[..., None], 0, formed), mask)
    return (weights * jnp.where(void, 0, values)).sum()


def conditional(covariance: Structure, residuals: Rows, mask: Mask) -> tuple[Rows, Rows]:
    """For rows (n, d): the expected residuals of their gaps, and the variances of those."""
    if isinstance(covariance, Marginalizing):
        return covariance.conditional(residuals, mask)

    def of_block(prepared: Structure, residuals: Rows, mask: Mask) -> tuple[Rows, Rows]:
        assert isinstance(prepared, Marginalizing)
        return prepared.conditional(residuals, mask)

    xp = namespace(covariance, residuals)
    ways = _gaps.for_filling(covariance, compiles=xp is jnp)
    if covariance.batch_shape:
        return ways.run(lambda prepared: of_block(prepared, residuals, mask))
    centred = Residuals(residuals, np.zeros(residuals.shape[1], residuals.dtype), mask=mask)
    filled, variances = _by_blocks(of_block, ways, centred)
    return filled, xp.where(mask.any(axis=1, keepdims=True), variances, covariance.diagonal())


def _ways(
    covariance: Structure, residuals: Residuals, widths: tuple[int, ...] | None
) -> _gaps.Ways:
    """The quick way is a `Cholesky` only if the tuned kernel for complete rows can take it."""
    if residuals.mask is not None:
        return _gaps.for_a_pass(covariance, residuals.rows.shape[0], widths)
    prepared = covariance.prepared()
    suits_kernel = residuals.used is None and namespace(prepared, residuals) is jnp
    if isinstance(prepared, Cholesky) and not suits_kernel:
        root = prepared.factor
        prepared = _Whitener(linalg.invert_lower(root).T, linalg.log_det_of_root(root))
    return _gaps.Ways(prepared)


def _by_blocks(function: RowFunction, ways: _gaps.Ways, residuals: Residuals) -> PyTree:
    def run(ways: _gaps.Ways, residuals: Residuals) -> PyTree:
        return ways.run(lambda way: sums.each_row(function, way, residuals, way.pace))

    if namespace(ways, residuals) is np:
        return run(ways, residuals)
    return jax.checkpoint(run, prevent_cse=False)(ways, residuals)  # keeps only the arguments


def _of_rows(formula: Formula, prepared: Structure, residuals: Rows, mask: Mask | None) -> Array:
    if mask is None:
        return formula(residuals.shape[-1], *prepared.terms(residuals))
    assert isinstance(prepared, Marginalizing)
    log_dets, found = prepared.terms(residuals, mask)
    return formula(mask.sum(axis=-1, dtype=found.dtype), log_dets, found)


@pytree
class _Whitener(Structure):
    """A Cholesky factor with its inverse at hand."""

    matrix: Matrix
    log_determinant: Scalar

    @property
    def pace(self) -> Pace:
        return Pace.of(4 * len(self.matrix))

    def terms(self, residuals: Rows) -> Terms:
        return self.log_determinant, linalg.squared_norms(residuals @ self.matrix)
