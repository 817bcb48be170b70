"""The derivative of a maximum, by the implicit function theorem.

The gradient g vanishes at the maximum whatever the data and the model are. So if they change g by
dg, the maximum moves by the step H^-1 dg, where H is the Hessian of the log-likelihood.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, plain_rules
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import metric
from mvn_jax._solve.curvature import Product, dense_matrix, derivatives
from mvn_jax._solve.landscape import Climbable
from mvn_jax._solve.local import Flat, Local

_DENSE_PARAMETERS = 300  # beyond which conjugate gradients take fewer products


def at_maximum(model: Climbable, data: Data, found: PyTree, regular: Scalar) -> PyTree:
    """`found`, the parameters and the loss at a maximum, as a function of `model` and `data`.

    Its derivative is NaN unless the maximum is `regular`: reached, and flat in no direction.
    """
    return control.with_rules(_found, _differentiable)(model, data, found, regular)


def _found(model: Climbable, data: Data, found: PyTree, regular: Scalar) -> PyTree:
    return found


_differentiable = jax.custom_jvp(_found)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
@plain_rules
def _derivative(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    model, data, _, regular = primals
    params, value = _differentiable(*primals)
    # The coordinates are only a means, and have no derivative.
    frozen_model, frozen_data = constant((model, data))
    local = frozen_model.local(constant(params), frozen_data)
    if frozen_model.landscape(frozen_data).is_rough:
        local = metric.sharpened(local, frozen_data)
    local = dataclasses.replace(local, params=params, gaussian=model.gaussian)

    # Only those leaves of the model and the data that change are differentiated.
    leaves, structure = jax.tree.flatten((model, data))
    changes = {
        place: change
        for place, change in enumerate(jax.tree.leaves(tangents[:2]))
        if not isinstance(change, SymbolicZero)
    }

    def loss_and_gradient(changing: dict[int, Array]) -> tuple[Scalar, Flat]:
        all_leaves = [changing.get(place, leaf) for place, leaf in enumerate(leaves)]
        model, data = jax.tree.unflatten(structure, all_leaves)
        there = dataclasses.replace(local, gaussian=model.gaussian)
        return jax.value_and_grad(there.loss)(local.here(data), data)

    changing = {place: leaves[place] for place in changes}
    _, (value_change, slope) = jax.jvp(loss_and_gradient, (changing,), (changes,))
    defined = jnp.where(regular, 1, jnp.nan).astype(slope.dtype)
    step = defined * _solve(local, data, slope)
    _, change = jax.jvp(lambda step: local.moved(step).params, (jnp.zeros_like(step),), (step,))
    return (params, value), (change, defined * value_change)


def _solve(local: Local, data: Data, slope: Flat) -> Flat:
    """H^-1 slope."""
    free = local.free

    def times_information(step: Flat) -> Flat:
        return jnp.where(free, -derivatives(local, data, step)[2], step)

    solve = (
        _by_factor(*constant((local, data))) if len(slope) <= _DENSE_PARAMETERS else _by_iteration
    )
    slope = control.varying_like(slope, (local, data))
    return -lax.custom_linear_solve(times_information, slope, solve, symmetric=True)


def _by_iteration(product: Product, right: Flat) -> Flat:
    tolerance = 10 * rounding.epsilon(right.dtype)
    return jax.scipy.sparse.linalg.cg(product, right, tol=tolerance, maxiter=len(right))[0]


def _by_factor(local: Local, data: Data) -> Callable[[Product, Flat], Flat]:
    hessian, places = dense_matrix(lambda step: derivatives(local, data, step)[2], local)
    inverse_root = linalg.invert_lower(linalg.cholesky(-hessian))

    def solve(product: Product, right: Flat) -> Flat:
        return jnp.asarray(right).at[places].set(inverse_root @ right[places] @ inverse_root)

    return solve
