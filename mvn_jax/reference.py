"""The textbook formulas, written literally. Slow, and independent of the rest of the package.

`rows` has shape (n, d), `mean` (d,) and `cov` (d, d). The entries of `cov` count as free.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mvn_jax._runtime.modes import plain_rules  # no TF32 or bfloat16 on accelerators


@plain_rules
def logpdf(row: Array, mean: Array, cov: Array) -> Array:
    """-d/2 log(2 pi) - 1/2 log det S - 1/2 (x - m)^T S^-1 (x - m), for one row."""
    quadratic_form = (row - mean) @ jnp.linalg.inv(cov) @ (row - mean)
    return -len(row) / 2 * jnp.log(2 * jnp.pi) - log_det(cov) / 2 - quadratic_form / 2


def log_likelihood(rows: Array, mean: Array, cov: Array, weights: Array | float = 1.0) -> Array:
    """The sum of `logpdf` over the rows, each counted `weights` times."""
    return (weights * jax.vmap(lambda row: logpdf(row, mean, cov))(rows)).sum()


@plain_rules
def mean_gradient(rows: Array, mean: Array, cov: Array) -> Array:
    """S^-1 sum_i (x_i - m)."""
    return jnp.linalg.inv(cov) @ (rows - mean).sum(axis=0)


@plain_rules
def cov_gradient(rows: Array, mean: Array, cov: Array) -> Array:
    """-n/2 S^-1 + 1/2 S^-1 [sum_i (x_i - m)(x_i - m)^T] S^-1."""
    inverse = jnp.linalg.inv(cov)
    scatter = (rows - mean).T @ (rows - mean)
    return -len(rows) / 2 * inverse + inverse @ scatter @ inverse / 2


@plain_rules
def closed_form(rows: Array) -> tuple[Array, Array]:
    """The sample mean, and the sample covariance with divisor n."""
    mean = rows.mean(axis=0)
    return mean, (rows - mean).T @ (rows - mean) / len(rows)


def log_det(matrix: Array) -> Array:
    """log |det A|."""
    return jnp.linalg.slogdet(matrix).logabsdet


@plain_rules
def quadratic_form_gradient(vector: Array, matrix: Array) -> Array:
    """d(a^T B a)/da = (B + B^T) a."""
    return (matrix + matrix.T) @ vector


def log_det_gradient(matrix: Array) -> Array:
    """d(log det A)/dA = A^-T."""
    return jnp.linalg.inv(matrix).T


@plain_rules
def inverse_quadratic_form_gradient(vector: Array, matrix: Array) -> Array:
    """d(a^T B^-1 a)/dB = -(B^-1 a a^T B^-1)^T."""
    inverse = jnp.linalg.inv(matrix)
    return -(inverse @ jnp.outer(vector, vector) @ inverse).T
