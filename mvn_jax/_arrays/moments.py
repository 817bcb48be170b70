"""A mean and a matrix, checked against each other."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import as_numbers, epsilon_of
from mvn_jax._kernels.linalg import diagonal
from mvn_jax._runtime.modes import is_traced, namespace
from mvn_jax._runtime.types import Array, Names


def checked_moments(mean: Any, matrix: Any, name: str) -> tuple[Array, Any, Names, float]:
    """The two in one dtype and one order, their labels, and the epsilon that the matrix came in.

    They become float64 NumPy arrays unless either is JAX's. `matrix` may be a structure.
    """
    is_structure, names = hasattr(matrix, "log_det"), getattr(matrix, "columns", None)
    if not is_structure:
        matrix, names = labels.square_matrix(matrix, name)
    mean, names = labels.mean_like(as_numbers(mean, "the mean"), names)
    xp = namespace(mean, matrix)
    dtype = (
        np.float64 if xp is np else jnp.result_type(*jax.tree.leaves((mean, matrix)), np.float32)
    )

    def converted(part: Any) -> Any:
        keeps_integers = is_structure and not hasattr(matrix, "terms")
        is_float = jnp.issubdtype(jnp.result_type(part), jnp.floating)
        return part if keeps_integers and not is_float else xp.asarray(part, dtype)

    epsilon = max(
        epsilon_of(np.result_type(dtype)), 0 if is_structure else epsilon_of(matrix.dtype)
    )
    mean, matrix = xp.atleast_1d(xp.asarray(mean, dtype)), jax.tree.map(converted, matrix)
    d = mean.shape[-1]
    if not is_structure and matrix.shape in [(), (1,) * d]:
        matrix = matrix.reshape(()) if d > 1 else matrix.reshape(1, 1)
    elif not is_structure and matrix.shape[-2:] != (d, d):
        raise ValueError(
            f"mean and {name} must have shapes (..., d) and (..., d, d), "
            f"not {mean.shape} and {matrix.shape}"
        )
    if not is_traced((mean, matrix)):
        parts = [np.asarray(part) for part in jax.tree.leaves((mean, matrix))]
        if name == "scale_tril" and parts[1].ndim > 1:
            parts[1] = np.tril(parts[1])
        if not all(np.isfinite(part).all() for part in parts):
            raise ValueError(f"mean and {name} must be finite")
        if name == "cov" and not is_structure and matrix.ndim > 1:
            _check_symmetry(parts[1], epsilon)
    return mean, matrix, names, epsilon


def _check_symmetry(cov: np.ndarray, eps: float) -> None:
    spread = np.sqrt(np.abs(diagonal(cov)))
    if (np.abs(cov - cov.mT) > eps**0.5 * spread[..., :, None] * spread[..., None, :]).any():
        raise ValueError("cov is not symmetric")
