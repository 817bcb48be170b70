"""A mean and a matrix, checked against each other."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import as_numbers, epsilon_of
from mvn_jax._kernels.linalg import diagonal
from mvn_jax._runtime.modes import namespace, where_known
from mvn_jax._runtime.types import Array, Names, PyTree


def checked_moments(
    mean: ArrayLike, matrix: PyTree, name: str
) -> tuple[Array, PyTree, Names, float]:
    """Copies in one dtype and one order, their labels, and the epsilon that the matrix came in.

    They become float64 NumPy arrays unless either is JAX's. `matrix` may be a structure.
    """
    is_structure, names = hasattr(matrix, "log_det"), getattr(matrix, "columns", None)
    if not is_structure:
        matrix, names = labels.square_matrix(matrix, name)
    centre, names = labels.mean_like(as_numbers(mean, "the mean"), names)
    xp, leaves = namespace(centre, matrix), jax.tree.leaves((centre, matrix))
    dtype = np.dtype(np.float64) if xp is np else jnp.result_type(*leaves, np.float32)
    epsilon = epsilon_of(dtype)
    if not is_structure:
        epsilon = max(epsilon, epsilon_of(matrix.dtype))
    is_users_own = is_structure and not hasattr(matrix, "terms")

    def own_copy(part: Array, may_be_index: bool = False) -> Array:
        if isinstance(part, np.ndarray):  # the caller can change it, and JAX may not copy it
            part = np.array(part)
        is_index = may_be_index and not jnp.issubdtype(jnp.result_type(part), jnp.floating)
        return part if is_index else xp.asarray(part, dtype)

    centre = xp.atleast_1d(own_copy(centre))
    matrix = jax.tree.map(lambda part: own_copy(part, is_users_own), matrix)
    if is_structure:
        _check_finite(name, centre, *jax.tree.leaves(matrix))
        return centre, matrix, names, epsilon
    matrix = _as_number_or_matrices(matrix, centre, name)
    _check_matrices(centre, matrix, name, epsilon)
    return centre, matrix, names, epsilon


def _as_number_or_matrices(matrix: Array, mean: Array, name: str) -> Array:
    d = mean.shape[-1]
    if matrix.shape in [(), (1,) * d]:
        return matrix.reshape(()) if d > 1 else matrix.reshape(1, 1)
    if matrix.shape[-2:] != (d, d):
        raise ValueError(
            f"mean and {name} must have shapes (..., d) and (..., d, d), "
            f"not {mean.shape} and {matrix.shape}"
        )
    return matrix


@where_known
def _check_matrices(mean: Array, matrix: Array, name: str, epsilon: float) -> None:
    values = np.asarray(matrix)
    is_factor = name == "scale_tril" and values.ndim > 1  # whose upper half is never read
    _check_finite(name, mean, np.tril(values) if is_factor else values)
    if name == "cov" and values.ndim > 1:
        _check_symmetry(values, epsilon)


@where_known
def _check_finite(name: str, *arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError(f"mean and {name} must be finite")


def _check_symmetry(cov: np.ndarray, eps: float) -> None:
    spread = np.sqrt(np.abs(diagonal(cov)))
    if (np.abs(cov - cov.mT) > eps**0.5 * spread[..., :, None] * spread[..., None, :]).any():
        raise ValueError("cov is not symmetric")
