"""Triangular algebra that serves NumPy and JAX arrays alike."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas, lapack

from mvn_jax._kernels import triangular
from mvn_jax._kernels.threads import serial_unless_large

Array = Any  # a NumPy or a JAX array: results are of the kind that went in
PyTree = Any

NARROW = 8  # up to this many columns, a plain matrix product leaves the hardware idle

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep accelerators from rounding the float32 products in `function` to TF32 or bfloat16.

    A custom derivative rule is traced later than its function, so it needs this too.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def namespace(*arrays: Any) -> ModuleType:
    """`jax.numpy` if any argument is a JAX array, or else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_traced(tree: PyTree) -> bool:
    def is_opaque(node: Any) -> bool:  # JAX warns about iterators and frames as leaves
        return isinstance(node, Iterable) and not isinstance(node, list | tuple | Mapping)

    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree, is_opaque))


def diagonal(matrix: Array) -> Array:
    if namespace(matrix) is np:
        return matrix.diagonal(axis1=-2, axis2=-1)
    # A strided slice fuses with its neighbours, where jnp.diagonal is a gather.
    d = matrix.shape[-1]
    return jax.lax.slice_in_dim(matrix.reshape(*matrix.shape[:-2], d * d), 0, d * d, d + 1, axis=-1)


def times_transpose(root: Array) -> Array:
    if namespace(root) is np:
        # NumPy mirrors half of the product, which is slow between rows 2^k bytes apart.
        d = root.shape[-2]
        out = np.empty((*root.shape[:-1], d + 8), root.dtype)[..., :d] if d % 256 == 0 else None
        with serial_unless_large(root):
            return np.matmul(root, root.mT, out=out)
    if 0 < root.shape[-1] <= NARROW:  # this fuses, where a batch of tiny products is a slow loop
        columns = jnp.unstack(root, axis=-1)
        return functools.reduce(jnp.add, (c[..., :, None] * c[..., None, :] for c in columns))
    return jnp.matmul(root, root.mT, precision="highest")


def row_norms(matrix: Array) -> Array:
    if namespace(matrix) is np:
        return np.sqrt(np.einsum("...i,...i->...", matrix, matrix))
    return jnp.sqrt((matrix * matrix).sum(axis=-1))


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor, or NaN where the matrix is not positive definite."""
    if namespace(matrix) is jnp:
        return triangular.cholesky(matrix)
    with serial_unless_large(matrix):
        upper, failed = lapack.get_lapack_funcs("potrf", [matrix])(matrix.T)
    return np.full_like(matrix, np.nan) if failed else upper.T


def solve_lower(lower: Array, right: Array) -> Array:
    """lower^-1 right for a matrix `right`. A zero on the diagonal gives infinities."""
    if namespace(lower, right) is jnp:
        dtype = jnp.result_type(lower, right)
        return triangular.solve_lower(jnp.asarray(lower, dtype), jnp.asarray(right, dtype))
    with serial_unless_large(right):
        return blas.get_blas_funcs("trsm", [lower, right])(1.0, lower.T, right, trans_a=True)


def invert_lower(lower: Array) -> Array:
    xp = namespace(lower)
    identity = xp.eye(lower.shape[-1], dtype=lower.dtype)
    return solve_lower(lower, xp.broadcast_to(identity, lower.shape))


def triangular_root(rows: Array) -> Array:
    """The square lower-triangular R with R R^T = rows^T rows, by QR: nothing is squared."""
    xp = namespace(rows)
    size = min(rows.shape)
    if xp is jnp:
        return triangular.root_of_rows(rows)
    with serial_unless_large(rows):  # on tall matrices, several times faster than numpy.linalg.qr
        upper = np.triu(lapack.get_lapack_funcs("geqrt", [rows])(min(size, 32), rows)[0][:size])
    root = np.zeros(2 * rows.shape[1:], upper.dtype)
    root[:, :size] = upper.T * np.where(upper.diagonal() < 0, -1, 1)
    return root


@functools.lru_cache(maxsize=16)
def probes(size: int, count: int = 16) -> np.ndarray:
    """Columns P with E[P P^T] = I, so that A P has about the row norms of A; exact if few."""
    if size <= count:
        return np.eye(size)
    return np.random.default_rng(0).choice([-1.0, 1.0], (size, count)) / np.sqrt(count)
