"""The log-likelihood itself. Everything else only computes its two ingredients faster."""

import math

import jax.numpy as jnp

from mvn_jax._kernels.linalg import diagonal
from mvn_jax._types import Array


def log_density(cells: Array, log_det: Array, distance: Array) -> Array:
    """-1/2 (d log 2 pi + log det S + (x - m)^T S^-1 (x - m)); each term may be a sum over rows."""
    return -(cells * math.log(2 * math.pi) + log_det + distance) / 2


def log_det_cov(scale_tril: Array) -> Array:
    return 2 * jnp.log(jnp.abs(diagonal(scale_tril))).sum(axis=-1)
