"""How far the estimates move along some steps: the delta method."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from mvn_jax._runtime import control
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, PyTree
from mvn_jax._solve.local import Flat, Local
from mvn_jax.models._base import Bound

_MOST_DENSE_COLUMNS = 2000  # for which a structure's errors are written out as a matrix


@program
def spread_along(
    model: Bound, local: Local, steps: Float[Array, "k size"], *, with_moments: bool = True
) -> tuple[PyTree, PyTree, PyTree]:
    """The root sum of squares of the change in (mean, cov, params) along each step."""

    def outputs(step: Flat) -> PyTree:
        named, mean, covariance, _ = model.estimates(local.moved(step).params)
        if not with_moments:
            return None, None, named
        cov = covariance.dense() if covariance.width <= _MOST_DENSE_COLUMNS else None
        return mean(), cov, named

    values, change = jax.linearize(outputs, local.here(model, steps))

    def add(index: Array, total: PyTree) -> PyTree:
        step = control.varying_like(steps[index], (model, local))
        return jax.tree.map(_hypot, total, change(step))

    return control.fori_loop(len(steps), add, jax.tree.map(jnp.zeros_like, values))


def _hypot(a: Array, b: Array) -> Array:
    """Unlike a square it cannot overflow. At zero, JAX's own has a NaN derivative in 0.12."""
    is_zero = (a == 0) & (b == 0)
    return jnp.where(is_zero, 0, jnp.hypot(jnp.where(is_zero, 1, a), b))


@program
def pulled_back(model: Bound, local: Local, slopes: PyTree) -> Float[Array, "k size"]:
    """Gradients in the named parameters, stacked along the first axis, as gradients in a step."""

    def named(step: Flat) -> PyTree:
        return model.estimates(local.moved(step).params).named

    _, pull_back = jax.vjp(named, local.here(model, slopes))
    (gradients,) = jax.vmap(pull_back)(slopes)
    return gradients
