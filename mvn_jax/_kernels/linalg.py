"""Triangular algebra that serves NumPy and JAX arrays alike, with any batch axes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float
from scipy.linalg import blas, eigh_tridiagonal, lapack

from mvn_jax._kernels import triangular
from mvn_jax._runtime.modes import namespace, plain_rules
from mvn_jax._runtime.programs import bounded_jit
from mvn_jax._runtime.threads import serial_unless_large
from mvn_jax._runtime.types import Array, Scalar

NARROW = 8  # up to this many columns, a plain matrix product leaves the hardware idle


def diagonal(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    if isinstance(matrix, np.ndarray):
        return matrix.diagonal(axis1=-2, axis2=-1)
    # jnp.diagonal is a gather, which fuses with nothing.
    if matrix.ndim == 2:
        return _masked_diagonal(matrix)
    return lax.platform_dependent(matrix, cpu=_strided_diagonal, default=_masked_diagonal)


def _masked_diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def _strided_diagonal(matrix: jax.Array) -> jax.Array:
    """It reads less of a large batch, but aborts XLA's GPU compiler."""
    *batch, d, _ = matrix.shape
    return lax.slice_in_dim(matrix.reshape(*batch, d * d), 0, d * d, d + 1, axis=-1)


def diagonal_matrix(values: Float[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    xp = namespace(values)
    return xp.where(xp.eye(values.shape[-1], dtype=bool), values[..., None], 0)


@jax.custom_jvp
@plain_rules
def exp_on_diagonal(raw: Float[jax.Array, "*batch d d"]) -> Float[jax.Array, "*batch d d"]:
    """The lower triangle, with the exponential of the diagonal."""
    on_diagonal = jnp.eye(raw.shape[-1], dtype=bool)
    return jnp.where(on_diagonal, jnp.exp(diagonal(raw))[..., None], jnp.tril(raw, -1))


@exp_on_diagonal.defjvp
@plain_rules
def _exp_on_diagonal_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Elementwise, so that it fuses: in reverse, the slice of a diagonal is a slow padding."""
    (raw,), (change,) = primals, tangents
    slope = jnp.where(jnp.eye(raw.shape[-1], dtype=bool), jnp.exp(diagonal(raw))[..., None], 1)
    return exp_on_diagonal(raw), jnp.tril(slope * change)


def times_transpose(root: Float[Array, "*batch d k"]) -> Float[Array, "*batch d d"]:
    if isinstance(root, np.ndarray):
        # NumPy mirrors half of the product, which is slow between rows 2^k bytes apart.
        d = root.shape[-2]
        out = np.empty((*root.shape[:-1], d + 8), root.dtype)[..., :d] if d % 256 == 0 else None
        with serial_unless_large(root.size):
            return np.matmul(root, root.mT, out=out)
    if 0 < root.shape[-1] <= NARROW:  # this fuses, where a batch of tiny products is a slow loop
        columns = jnp.unstack(root, axis=-1)
        return functools.reduce(jnp.add, (c[..., :, None] * c[..., None, :] for c in columns))
    return jnp.matmul(root, root.mT, precision="highest")


def formed(root: Float[Array, "*batch d k"]) -> Float[Array, "*batch d d"]:
    """`times_transpose` for an eager caller: one compiled call, and none for NumPy."""
    return times_transpose(root) if isinstance(root, np.ndarray) else _formed(root)


_formed = bounded_jit(times_transpose)


def rows_times(rows: Float[Array, "... d"], matrix: Float[Array, "... d k"]) -> Array:
    """Each row times its matrix; the batch axes broadcast."""
    if matrix.ndim == 2:
        return rows @ matrix
    return namespace(rows, matrix).einsum("...i,...ij->...j", rows, matrix)


def row_norms(matrix: Float[Array, "*batch k"]) -> Float[Array, "*batch"]:
    return namespace(matrix).sqrt(squared_norms(matrix))


def squared_norms(matrix: Float[Array, "*batch k"]) -> Float[Array, "*batch"]:
    if isinstance(matrix, np.ndarray):
        return np.einsum("...i,...i->...", matrix, matrix)
    return (matrix * matrix).sum(axis=-1)


def log_det_of_root(scale_tril: Float[Array, "*batch d d"]) -> Float[Array, "*batch"]:
    """log det L L^T."""
    xp = namespace(scale_tril)
    return 2 * xp.log(xp.abs(diagonal(scale_tril))).sum(axis=-1)


def cholesky(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The lower Cholesky factor, or NaN where the matrix is not positive definite."""
    if not isinstance(matrix, np.ndarray):
        return triangular.cholesky(matrix)
    if matrix.ndim > 2:
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:  # it does not say for which of them
            return np.stack([cholesky(one) for one in matrix])
    with serial_unless_large(matrix.size):
        upper, failed = lapack.get_lapack_funcs("potrf", [matrix])(matrix.T)
    return np.full_like(matrix, np.nan) if failed else upper.T


def solve_lower(
    lower: Float[Array, "*batch d d"], right: Float[Array, "*batch d k"]
) -> Float[Array, "*batch d k"]:
    """lower^-1 right. A zero on the diagonal gives infinities."""
    if namespace(lower, right) is jnp:
        dtype = jnp.result_type(lower, right)
        return triangular.solve_lower(jnp.asarray(lower, dtype), jnp.asarray(right, dtype))
    if lower.ndim > 2:  # substitution, for the whole batch at once
        solved = np.empty(right.shape, np.result_type(lower, right))
        for j in range(lower.shape[-1]):
            known = lower[..., j, None, :j] @ solved[..., :j, :]
            solved[..., j, :] = (right[..., j, :] - known[..., 0, :]) / lower[..., j, j, None]
        return solved
    with serial_unless_large(max(lower.size, right.size)):
        return blas.get_blas_funcs("trsm", [lower, right])(1.0, lower.T, right, trans_a=True)


def invert_lower(lower: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    xp = namespace(lower)
    if xp is np and lower.ndim == 2 and lower.size and diagonal(lower).all():  # a third of the work
        with serial_unless_large(lower.size):
            return np.tril(lapack.get_lapack_funcs("trtri", [lower])(lower.T)[0].T)
    identity = xp.eye(lower.shape[-1], dtype=lower.dtype)
    return solve_lower(lower, xp.broadcast_to(identity, lower.shape))


def whiten(scale_tril: Float[Array, "... d d"], rows: Float[Array, "... d"]) -> Array:
    """L^-1 r for each row; the batch axes broadcast."""
    xp, d = namespace(scale_tril, rows), rows.shape[-1]
    shape = xp.broadcast_shapes(rows.shape, scale_tril.shape[:-1])
    if scale_tril.ndim == 2:
        return solve_lower(scale_tril, rows.reshape(-1, d).T).T.reshape(shape)
    if shape[:-1] != scale_tril.shape[:-2]:  # rows share a factor, which pays for its inverse
        return rows_times(rows, invert_lower(scale_tril).mT)
    return solve_lower(scale_tril, xp.broadcast_to(rows, shape)[..., None])[..., 0]


def triangular_root(rows: Float[Array, "*batch n d"]) -> Float[Array, "*batch d d"]:
    """The square lower-triangular R with R R^T = rows^T rows, by QR: nothing is squared."""
    if not isinstance(rows, np.ndarray):
        return triangular.root_of_rows(rows)
    size, d = min(rows.shape[-2:]), rows.shape[-1]
    with serial_unless_large(rows.size):
        if rows.ndim > 2:
            upper: Any = np.linalg.qr(rows, mode="r")
        else:  # on tall matrices, several times faster
            upper = np.triu(lapack.get_lapack_funcs("geqrt", [rows])(min(size, 32), rows)[0][:size])
    root = np.zeros((*rows.shape[:-2], d, d), upper.dtype)
    root[..., :size] = upper.mT * np.where(diagonal(upper) < 0, -1, 1)[..., None, :]
    return root


def thin_svd(tall: Float[Array, "*batch d k"]) -> tuple[Array, Array, Array]:
    """U, s and V^T. NaN gives NaN."""
    if isinstance(tall, np.ndarray) and not np.isfinite(tall).all():
        left, values, right = (np.nan * part for part in thin_svd(np.zeros_like(tall)))
        return left, values, right
    with serial_unless_large(tall.size):
        return namespace(tall).linalg.svd(tall, full_matrices=False)


def eigh(matrix: Float[Array, "d d"]) -> tuple[Array, Array]:
    """Eigenvalues in rising order, and their vectors as columns. NaN gives NaN."""
    if isinstance(matrix, np.ndarray) and not np.isfinite(matrix).all():
        return np.full_like(matrix[0], np.nan), np.full_like(matrix, np.nan)
    with serial_unless_large(matrix.size):
        return namespace(matrix).linalg.eigh(matrix)


def tridiagonal_ends(diagonal: Array, beside: Array, count: Scalar) -> tuple[Array, Array]:
    """The lowest and the highest eigenpair of the first `count` rows of a tridiagonal matrix."""
    if isinstance(diagonal, np.ndarray):
        vectors = np.zeros((len(diagonal), 2), diagonal.dtype)
        if not np.isfinite(diagonal + beside).all():
            return vectors[0] + np.nan, vectors
        values, found = eigh_tridiagonal(diagonal[:count], beside[: count - 1])
        vectors[:count] = found[:, [0, -1]]
        return values[[0, -1]], vectors
    # The other rows get the average, which lies between the two ends.
    index = jnp.arange(len(diagonal))
    filled = jnp.where(index < count, diagonal, diagonal.sum() / count)
    beside = jnp.where(index < count - 1, beside, 0)[:-1]
    values, found = eigh(jnp.diag(filled) + jnp.diag(beside, 1) + jnp.diag(beside, -1))
    return values[np.array([0, -1])], found[:, np.array([0, -1])]


def put(array: Array, index: object, values: object) -> Array:
    """`array` with these entries set. A NumPy array is changed in place."""
    if namespace(array, index, values) is jnp:
        return jnp.asarray(array).at[index].set(values)
    array[index] = values  # type: ignore[index, call-overload]
    return array


@functools.lru_cache(maxsize=16)
def probes(size: int, count: int = 16) -> np.ndarray:
    """Columns P with E[P P^T] = I, so that A P has about the row norms of A; exact if few."""
    if size <= count:
        return np.eye(size)
    return np.random.default_rng(0).choice([-1.0, 1.0], (size, count)) / np.sqrt(count)
