"""The triangular root of second moments, to all its digits, wherever the rows lie."""

import operator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.blocks import sum_shards
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.threads import serial_unless_large
from mvn_jax._runtime.types import Array, Matrix, Scalar, Vector

_MOST_PASSES = 6  # each gains a factor of about eps^-1/2


class _Refined(NamedTuple):
    root: Matrix
    is_accurate: Scalar
    passes: Scalar


def root_of_moments(
    columns: Float[Array, "*m k"], shares: Float[Array, "*m 1"], noise: Vector | float = 0.0
) -> Matrix:
    """The lower-triangular R with R R^T = the sum of share x x^T over the rows x of `columns`.

    That sum loses half the digits, so it is taken again of the whitened rows. The squares of
    `noise` are added to its diagonal. Without them, a singular sum has a root that is right only
    up to its first dependent column.
    """
    xp, size, dtype = namespace(columns, shares), columns.shape[-1], columns.dtype
    over_rows = operator.call if xp is np else sum_shards
    identity = np.eye(size, dtype=dtype)
    ridge = 8 * size * rounding.epsilon(dtype) * identity  # so that there is a factor

    def is_unfinished(last: _Refined) -> Scalar:
        return ~last.is_accurate & (last.passes < _MOST_PASSES)

    def refine(last: _Refined) -> _Refined:
        moments = over_rows(_whitened_moments, (columns, shares), last.root)
        whitened_noise = linalg.whiten(last.root, noise * identity)
        moments += whitened_noise.T @ whitened_noise
        squares = linalg.diagonal(moments)
        spread = xp.sqrt(xp.where(squares > 0, squares, 1))
        factor = linalg.cholesky(moments / xp.outer(spread, spread) + ridge)
        is_accurate = linalg.diagonal(factor).min() > 1 / rounding.one_pass_limit(dtype)
        return _Refined(last.root @ (spread[:, None] * factor), is_accurate, last.passes + 1)

    root = control.repeat(is_unfinished, refine, _Refined(identity, np.False_, np.int32(0))).root
    is_used = (columns != 0).any(axis=tuple(range(columns.ndim - 1))) | (noise != 0)
    return xp.where(is_used[:, None], root, 0)


def _whitened_moments(rows: tuple[Array, Array], root: Matrix) -> Matrix:
    """By substitution: a product with the inverse of a singular root would lose its digits."""
    columns, shares = rows
    whitened = linalg.whiten(root, columns)
    weighted = (whitened * shares).reshape(-1, len(root))
    with serial_unless_large(columns.size):
        return weighted.T @ whitened.reshape(-1, len(root))
