"""The derivative of a maximum, by the implicit function theorem.

The gradient g vanishes at the maximum whatever the data and the model are. So if they change g by
dg, the maximum moves by the step H^-1 dg, where H is the Hessian of the log-likelihood.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, plain_rules
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import metric
from mvn_jax._solve.curvature import dense_matrix, derivatives
from mvn_jax._solve.local import Flat, Local, Model

_DENSE_PARAMETERS = 300  # beyond which conjugate gradients take fewer products


@jax.custom_jvp
def at_maximum(model: Model, data: Data, found: PyTree, regular: Scalar) -> PyTree:
    """`found`, the parameters and the loss at a maximum, as a function of `model` and `data`.

    Its derivative is NaN unless the maximum is `regular`: reached, and flat in no direction.
    """
    return found


@functools.partial(at_maximum.defjvp, symbolic_zeros=True)
@plain_rules
def _at_maximum_jvp(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    (model, data, _, regular), (params, value) = primals, at_maximum(*primals)
    frozen_model, frozen_data = constant((model, data))
    local = frozen_model.local(constant(params), frozen_data)
    local = metric.sharpened(local, frozen_data) if model.is_rough(data) else local
    local = dataclasses.replace(local, params=params, gaussian=model.gaussian)

    leaves, structure = jax.tree.flatten((model, data))
    changes = dict(enumerate(jax.tree.leaves(tangents[:2])))
    changes = {i: t for i, t in changes.items() if not isinstance(t, SymbolicZero)}

    def loss_and_gradient(moving: dict[int, Any]) -> Any:
        model, data = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moving).values())
        there = dataclasses.replace(local, gaussian=model.gaussian)
        return jax.value_and_grad(there.loss)(local.here(data), data)

    _, (value_change, slope) = jax.jvp(
        loss_and_gradient, ({i: leaves[i] for i in changes},), (changes,)
    )
    defined = jnp.where(regular, 1, jnp.nan).astype(slope.dtype)
    step = defined * _solve(local, data, slope)
    _, change = jax.jvp(lambda step: local.moved(step).params, (jnp.zeros_like(step),), (step,))
    return (params, value), (change, defined * value_change)


def _solve(local: Local, data: Data, slope: Flat) -> Flat:
    """H^-1 slope."""
    free = local.free

    def times_information(step: Flat) -> Flat:
        return jnp.where(free, -derivatives(local, data, step)[2], step)

    def by_iteration(product: Any, right: Flat) -> Flat:
        tolerance = 10 * rounding.epsilon(right.dtype)
        return jax.scipy.sparse.linalg.cg(product, right, tol=tolerance, maxiter=len(right))[0]

    solve = by_iteration
    if len(slope) <= _DENSE_PARAMETERS:
        frozen = constant((local, data))
        hessian, places = dense_matrix(
            lambda step: derivatives(frozen[0], frozen[1], step)[2], frozen[0]
        )
        inverse_root = linalg.invert_lower(linalg.cholesky(-hessian))

        def solve(product: Any, right: Flat) -> Flat:
            return jnp.asarray(right).at[places].set(inverse_root @ right[places] @ inverse_root)

    slope = control.varying_like(slope, (local, data))
    return -lax.custom_linear_solve(times_information, slope, solve, symmetric=True)
