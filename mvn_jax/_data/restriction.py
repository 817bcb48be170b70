"""REML: the log-likelihood, plus a term that pays for the p coefficients of the mean,

    -1/2 log det (X^T V^-1 X) + p/2 log 2 pi

X is the design of all observed cells, and V their covariance. The rows are independent, so the
information X^T V^-1 X is a sum over them. The term does not depend on the coefficients, so their
maximum stays that of generalized least squares.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import lapack

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import cross, unpadded
from mvn_jax._data.patterns import pattern_keys
from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, Scalar, pytree
from mvn_jax.covariance import Structure

_VALUES_IN_A_BLOCK = 2**19  # of the rows' matrices
_FEWEST_ROWS = 32  # to which the rows are padded, or to a power of two, to share compiled programs
_MOST_SHORTENED_ENTRIES = 1024  # in the design of one row
_ENTRIES_PER_ROW = 16  # beyond which a pattern has too few rows to be worth shortening


@pytree
class DesignRows:
    """Weighted rows of a design: one that all columns share, or one for each cell."""

    design: Float[Array, "m *d q"]
    weights: Float[Array, " m"]
    mask: Bool[Array, "m d"] | None

    @classmethod
    def of(cls, data: Data) -> "DesignRows":
        data = unpadded(data)
        ones = data.ones * namespace(data).ones_like(data.values[:, :1])
        rows = cls(ones if data.design is None else data.design, data.weights, data.mask)
        return _shortened(rows) if namespace(rows) is np else rows

    def log_det_of_information(self, covariance: Structure) -> Scalar:
        if self.mask is not None:
            return _log_det(_information_with_gaps(self, covariance.dense()))
        weighted = (self.weights * self.design.T).T
        if self.design.ndim == 3:
            return _log_det(cross(weighted, _solved(covariance, self.design.mT).mT))
        # The information is the Kronecker product of X^T X and S^-1.
        d, q = covariance.width, self.design.shape[1]
        log_det, _ = covariance.terms(np.zeros(d, self.design.dtype))
        return d * _log_det(cross(weighted, self.design)) - q * log_det


@pytree
class Restriction:
    rows: DesignRows  # in the orthonormal basis of the search
    offset: Scalar  # p/2 log 2 pi, and what the user's own basis adds

    @classmethod
    def of(cls, data: Data, p: int, log_det_of_basis: Scalar) -> "Restriction":
        offset = (p * math.log(2 * math.pi) - log_det_of_basis) / 2
        return cls(DesignRows.of(data), namespace(offset).asarray(offset, data.values.dtype))

    def __call__(self, log_likelihood: Scalar, covariance: Structure) -> Scalar:
        return log_likelihood - self.rows.log_det_of_information(covariance) / 2 + self.offset


def _log_det(matrix: Array) -> Scalar:
    return linalg.log_det_of_root(linalg.cholesky(matrix))


def _solved(covariance: Structure, rows: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """S^-1 r, which is half the gradient of r^T S^-1 r."""
    return jax.grad(lambda rows: covariance.terms(rows)[1].sum())(jnp.asarray(rows)) / 2


def _information_with_gaps(rows: DesignRows, cov: Matrix) -> Float[Array, "p p"]:
    """A block of rows at a time, and again for the gradient, so that few matrices are held."""
    m, (d, q) = len(rows.weights), (len(cov), rows.design.shape[-1])
    count = min(m, math.ceil(m * max(d, q) ** 2 / _VALUES_IN_A_BLOCK))
    if count == 1:
        return _block_information(rows, cov)

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -m % count)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(count, -1, *array.shape[1:])

    def add(total: jax.Array, block: DesignRows) -> tuple[jax.Array, None]:
        return total + jax.checkpoint(_block_information)(block, cov), None

    p = q if rows.design.ndim == 3 else q * d
    return jax.lax.scan(add, jnp.zeros((p, p), cov.dtype), jax.tree.map(in_blocks, rows))[0]


def _block_information(rows: DesignRows, cov: Matrix) -> Float[Array, "p p"]:
    """The sum of X^T K X, where K is the inverse of a row's observed part of S, and else zero."""
    assert rows.mask is not None
    d, q = len(cov), rows.design.shape[-1]
    both = rows.mask[:, :, None] & rows.mask[:, None, :]
    whitener = both * linalg.invert_lower(
        linalg.cholesky(jnp.where(both, cov, jnp.eye(d, dtype=cov.dtype)))
    )
    if rows.design.ndim == 3:
        whitened = whitener @ rows.design
        return jnp.einsum("m,mij,mik->jk", rows.weights, whitened, whitened)
    moments = rows.weights[:, None, None] * rows.design[:, :, None] * rows.design[:, None, :]
    return jnp.einsum("mjk,mab->jakb", moments, whitener.mT @ whitener).reshape(q * d, q * d)


def _shortened(rows: DesignRows) -> DesignRows:
    """Fewer rows with the same information.

    It sees the rows of one pattern of gaps only through the second moments of their designs. A
    root of those has as many rows as their rank, which in a trial is about the number of groups.
    """
    m, entries = len(rows.weights), rows.design[0].size
    if entries > _MOST_SHORTENED_ENTRIES:
        return rows
    keys = np.zeros(m) if rows.mask is None else pattern_keys(np.asarray(rows.mask))
    _, pattern, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_frequent = sizes > max(1, entries // _ENTRIES_PER_ROW)
    order, ends = np.argsort(pattern, kind="stable"), np.cumsum(sizes)

    rare = np.flatnonzero(~is_frequent[pattern])
    designs, weights, origins = [rows.design[rare]], [rows.weights[rare]], [rare]
    for index in np.flatnonzero(is_frequent):
        members = order[ends[index] - sizes[index] : ends[index]]
        flat = rows.design[members].reshape(len(members), entries)
        root = _root_rows(cross(rows.weights[members, None] * flat, flat))
        designs.append(root.reshape(len(root), *rows.design.shape[1:]))
        weights.append(np.ones(len(root), root.dtype))
        origins.append(np.full(len(root), members[0]))

    mask = None if rows.mask is None else rows.mask[np.concatenate(origins)]
    short = DesignRows(np.concatenate(designs), np.concatenate(weights), mask)
    used = len(short.weights)
    spare = (1 << (max(used, _FEWEST_ROWS) - 1).bit_length()) - used
    return jax.tree.map(lambda part: np.pad(part, [(0, spare)] + [(0, 0)] * (part.ndim - 1)), short)


def _root_rows(moments: Array) -> np.ndarray:
    """The fewest rows R with R^T R = `moments`, by a Cholesky factorization with pivots."""
    spread = np.sqrt(np.diag(moments))
    units = np.where(spread > 0, spread, 1)
    factor = lapack.get_lapack_funcs("pstrf", [moments])
    upper, pivots, rank, _ = factor(moments / np.outer(units, units))
    return np.triu(upper)[:rank, np.argsort(pivots)] * spread
