"""Factors of F F^T + diag(v), found without that matrix, which may round v away."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import linalg
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array

Factor = Float[Array, "*batch d k"]
Variances = Float[Array, "*batch d"]
Lower = Float[Array, "*batch d d"]


def root_of_sum(factor: Factor, variances: Variances) -> Lower:
    """The Cholesky factor.

    QR gives it from the square roots of v. Those have no slope at zero, so the slopes come from a
    second factor, which is the identity unless a variance is negative.
    """
    xp, fixed_factor = namespace(factor, variances), constant(factor)
    fixed_variances = xp.maximum(constant(variances), 0)
    noise = linalg.diagonal_matrix(xp.sqrt(fixed_variances))
    root = linalg.triangular_root(xp.concatenate([fixed_factor.mT, noise], axis=-2))
    whitener = linalg.invert_lower(root)
    half = (whitener @ (factor - fixed_factor)) @ (whitener @ (factor + fixed_factor) / 2).mT
    of_noise = (whitener * (variances - fixed_variances)[..., None, :]) @ whitener.mT
    identity = xp.eye(root.shape[-1], dtype=root.dtype)
    return root @ linalg.cholesky(identity + half + half.mT + of_noise)


@in_place
def whitener_of_sum(factor: Factor, variances: Variances) -> Lower:
    """The inverse of the Cholesky factor, for a small d and a batch of any size."""
    return (_whitener if namespace(factor, variances) is np else _jax_whitener)(factor, variances)


def _whitener(factor: Factor, variances: Variances) -> Lower:
    """By Gram-Schmidt on the rows of [F, I], under a product that weights the columns by [1, v].

    That product of two rows is their covariance. Once the rows are orthonormal, what has become of
    I is the whitener. The batch axes go last, so that each step is one vector operation on them.
    """
    xp, (d, k) = namespace(factor, variances), factor.shape[-2:]
    batch = jnp.broadcast_shapes(factor.shape[:-2], variances.shape[:-1])
    factor = xp.moveaxis(xp.broadcast_to(factor, (*batch, d, k)).reshape(-1, d, k), 0, -1)
    variances = xp.broadcast_to(variances, (*batch, d)).reshape(-1, d).T
    identity = xp.broadcast_to(xp.eye(d, dtype=factor.dtype)[..., None], (d, *variances.shape))
    weights = xp.concatenate([xp.ones_like(factor[0]), variances])
    index = xp.arange(d)[:, None, None]

    def remove(j: int, rows: Array) -> Array:
        axis = rows[j] / xp.sqrt((rows[j] * weights * rows[j]).sum(axis=0))
        along = (rows * (weights * axis)).sum(axis=1, keepdims=True)
        return xp.where(index == j, axis, rows - xp.where(index > j, along, 0) * axis)

    rows = control.counted_loop(d, remove, xp.concatenate([factor, identity], axis=1))
    return xp.moveaxis(rows[:, k:], -1, 0).reshape(*batch, d, d)


_jax_whitener = jax.custom_jvp(plain_rules(_whitener))


@_jax_whitener.defjvp
@plain_rules
def _whitener_jvp(
    primals: tuple[Factor, Variances], tangents: tuple[Factor, Variances]
) -> tuple[Lower, Lower]:
    """W S W^T stays I, so dW W^-1 is minus the lower half of W dS W^T."""
    (factor, _), (factor_dot, variances_dot) = primals, tangents
    whitener, d = _jax_whitener(*primals), factor.shape[-2]
    half = (whitener @ factor_dot) @ (whitener @ factor).mT
    change = half + half.mT + (whitener * variances_dot[..., None, :]) @ whitener.mT
    lower_half = jnp.tri(d, dtype=change.dtype) - jnp.eye(d, dtype=change.dtype) / 2
    return whitener, -(change * lower_half) @ whitener
