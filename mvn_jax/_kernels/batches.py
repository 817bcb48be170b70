"""log det S and r^T S^-1 r for a batch of small matrices, each with one row of its own.

With the pull p = S^-1 r and z = L^-1 r, the derivatives are elementwise:

    d log det S = <S^-1, dS> = 2 sum dL_ii / L_ii
    d r^T S^-1 r = 2 p . dr - p^T dS p = 2 p . dr - 2 p^T dL z
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import linalg, lists, passes, triangular
from mvn_jax._kernels.blocks import by_platform, exceeds, over_blocks, over_shards
from mvn_jax._runtime.modes import namespace, plain_rules
from mvn_jax._runtime.types import Array, PyTree

Matrices = Float[Array, "*batch d d"]
Rows = Float[Array, "*batch d"]
Arguments = tuple[Matrices, Rows]
Terms = tuple[Float[Array, "*batch"], Float[Array, "*batch"]]

_SWEPT_SIZE = 32  # beyond this, LAPACK factors a matrix sooner than its share of a sweep is done
_CACHED_VALUES = 2**18
_UNBLOCKED_VALUES = 2**22


def of_factors(scale_tril: Matrices, rows: Rows) -> Terms:
    """Both terms, for batch axes that broadcast in any way, in NumPy too."""
    if _have_own_rows(scale_tril, rows):
        return _factor_terms(scale_tril, rows)
    distance = linalg.squared_norms(linalg.whiten(scale_tril, rows))
    return linalg.log_det_of_root(scale_tril), distance


def of_matrices(cov: Matrices, rows: Rows) -> Terms:
    """The same from S itself."""
    if cov.ndim > 2 and _have_own_rows(cov, rows):
        return _matrix_terms(cov, rows)
    return _by_cholesky(cov, rows)


def _by_cholesky(cov: Matrices, rows: Rows) -> Terms:
    return of_factors(linalg.cholesky(cov), rows)


def _have_own_rows(matrices: Matrices, rows: Rows) -> bool:
    return namespace(matrices, rows) is jnp and matrices.shape[:-1] == rows.shape


@jax.custom_jvp
@plain_rules
def _factor_terms(scale_tril: Matrices, rows: Rows) -> Terms:
    if rows.ndim > 1 and rows.shape[-1] <= linalg.NARROW:
        distance = passes.unrolled_norms(jnp.unstack(rows, axis=-1), scale_tril)
    else:
        distance = linalg.squared_norms(_in_blocks(linalg.whiten, scale_tril, rows))
    return linalg.log_det_of_root(scale_tril), distance


@_factor_terms.defjvp
@plain_rules
def _factor_terms_jvp(primals: Arguments, tangents: Arguments) -> tuple[Terms, Terms]:
    def both(scale_tril: Matrices, rows: Rows) -> PyTree:
        z = linalg.whiten(scale_tril, rows)
        pull = triangular.solve_lower(scale_tril, z[..., None], transposed=True)[..., 0]
        return z, pull, linalg.diagonal(scale_tril)

    (z, pull, diagonal), (scale_dot, rows_dot) = _in_blocks(both, *primals), tangents
    log_det_dot = _inner(linalg.diagonal_matrix(1 / diagonal), scale_dot)
    distance_dot = (pull * rows_dot).sum(axis=-1) - _inner(_outer(pull, z), jnp.tril(scale_dot))
    terms = 2 * jnp.log(abs(diagonal)).sum(axis=-1), linalg.squared_norms(z)
    return terms, (2 * log_det_dot, 2 * distance_dot)


@jax.custom_jvp
@plain_rules
def _matrix_terms(cov: Matrices, rows: Rows) -> Terms:
    if rows.shape[-1] > _SWEPT_SIZE:
        return _by_cholesky(cov, rows)
    return _in_blocks(lambda *both: _swept(*both)[:2], cov, rows)


@_matrix_terms.defjvp
@plain_rules
def _matrix_terms_jvp(primals: Arguments, tangents: Arguments) -> tuple[Terms, Terms]:
    (log_det, distance, pull, inverse), (cov_dot, rows_dot) = _in_blocks(_swept, *primals), tangents
    distance_dot = 2 * (pull * rows_dot).sum(axis=-1) - _inner(_outer(pull, pull), cov_dot)
    return (log_det, distance), (_inner(inverse, cov_dot), distance_dot)


def _swept(cov: Matrices, rows: Rows) -> tuple[Array, Array, Rows, Matrices]:
    """Both terms, the pull and the inverse."""
    cov, (lower, upper) = jnp.moveaxis(cov, (-2, -1), (0, 1)), np.tril_indices(rows.shape[-1])
    n, d = math.prod(rows.shape[:-1]), rows.shape[-1]
    flat = cov.reshape(d * d, n)
    packed = (lists.take(flat, lower * d + upper) + lists.take(flat, upper * d + lower)) / 2
    solved = lists.solve(packed, rows.reshape(n, d).T)
    inverse = jnp.moveaxis(lists.unpacked(solved.inverse), -1, 0).reshape(*rows.shape, d)
    log_det, distance = (term.reshape(rows.shape[:-1]) for term in solved[:2])
    # Elimination goes on past a negative pivot, which only the logarithm notices.
    return log_det, distance + 0 * log_det, solved.solution.T.reshape(rows.shape), inverse


def _in_blocks(function: Callable[..., PyTree], matrices: Matrices, rows: Rows) -> PyTree:
    """Both functions put the batch last, which a CPU does much sooner within its cache."""
    if rows.ndim == 1 or not exceeds(matrices.size, _UNBLOCKED_VALUES):
        return function(matrices, rows)

    def on_shard(shard: PyTree, _: None) -> PyTree:
        def run(on_cpu: bool) -> PyTree:
            limit = max(1, _CACHED_VALUES // shard[0][:1].size) if on_cpu else len(shard[0])
            return over_blocks(lambda block, *_: (None, function(*block)), shard, None, limit)

        return by_platform(run, shard[0])

    return over_shards(on_shard, (matrices, rows), None)[1]


def _outer(left: Rows, right: Rows) -> Matrices:
    return left[..., :, None] * right[..., None, :]


def _inner(left: Matrices, right: Matrices) -> Array:
    return (left * right).sum(axis=(-2, -1))
