"""What an optimizer under test sees: other coordinates, or a mini-batch of the rows.

Either is a wrapper around the optimizer. The loop goes on working in local coordinates on all rows,
so that every run has the same start, the same stopping rule and the same measure of its gap.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mvn_jax._data.likelihood import Moments
from mvn_jax._kernels import linalg
from mvn_jax._kernels.cholesky import from_scale_tril, to_scale_tril, with_diagonal
from mvn_jax._natural_gradient import NaturalGradientState
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import LocalLoss, flatten, unflatten
from mvn_jax.models._built_in import Step


class Fixed(NamedTuple):
    """The mean, and a free matrix for the Cholesky factor L, as people write them by hand."""

    to_free: Callable[[Matrix], Matrix]
    to_factor: Callable[[Matrix], Matrix]


def _inverse_softplus(value: Array) -> Array:
    return value + jnp.log(-jnp.expm1(-value))


FIXED = {
    "log-cholesky": Fixed(from_scale_tril, to_scale_tril),
    "softplus-cholesky": Fixed(
        lambda factor: with_diagonal(factor, _inverse_softplus),
        lambda free: with_diagonal(free, jax.nn.softplus),
    ),
    # The precision is W^T W, for W = L^-1.
    "precision-cholesky": Fixed(
        lambda factor: from_scale_tril(linalg.invert_lower(factor)),
        lambda free: linalg.invert_lower(to_scale_tril(free)),
    ),
}
COORDINATES = ("local", *FIXED)


class Inputs(NamedTuple):
    """They are arguments of the program, so that a search for the rate compiles only one."""

    rate: Scalar
    start: Step
    rows: Array | None  # centred like the data
    batches: Array | None  # the places of the rows that each step sees


class State(NamedTuple):
    steps: Scalar
    params: PyTree  # as the optimizer under test sees them
    inner: PyTree


class NotApplicableError(ValueError):
    """The optimizer has no meaning in these coordinates."""


def under_test(
    make: Callable[[Scalar], optax.GradientTransformation], coordinates: str, inputs: Inputs
) -> optax.GradientTransformationExtraArgs:
    """`make(inputs.rate)` in these coordinates."""
    fixed, optimizer = FIXED.get(coordinates), make(inputs.rate)

    def init(params: Step) -> State:
        if fixed:
            params = inputs.start.mean, fixed.to_free(inputs.start.covariance)
        inner = optimizer.init(params)
        is_natural = protocol.holds(inner, NaturalGradientState)
        if is_natural and coordinates not in ("local", "log-cholesky"):
            raise NotApplicableError
        return State(jnp.int32(0), params, inner)

    def update(gradient: Step, state: Any, params: Any = None, **extra: Any) -> Any:
        loss, value = extra["value_fn"], extra["value"]
        if inputs.rows is not None:
            loss = _on_batch(loss, inputs.rows[inputs.batches[state.steps]])
            value, gradient = jax.value_and_grad(loss)(params)
            loss = dataclasses.replace(loss, value=value)
        if fixed is None:
            step, inner = protocol.next_step(optimizer, gradient, state.inner, params, value, loss)
            return step, state._replace(steps=state.steps + 1, inner=inner)

        here = loss.local.params
        from_here = dataclasses.replace(loss, travelled=0)

        def to_step(params: PyTree) -> Step:
            mean, free = params
            stretch = linalg.solve_lower(here.covariance, fixed.to_factor(free))
            return Step(_mean_step(loss, mean - here.mean), from_scale_tril(stretch))

        (slope,) = jax.vjp(to_step, state.params)[1](gradient)
        change, inner = protocol.next_step(
            optimizer, slope, state.inner, state.params, value, lambda p: from_here(to_step(p))
        )
        params = optax.apply_updates(state.params, change)
        return to_step(params), State(state.steps + 1, params, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def _mean_step(loss: LocalLoss, change: Array) -> Array:
    """The local step that changes the coefficients of the mean so."""
    local = loss.local
    zeros = unflatten(jnp.zeros_like(loss.last_step), local.information)
    basis = jax.jacfwd(lambda mean: local.move(local.params, zeros._replace(mean=mean)).mean)
    return jnp.linalg.solve(basis(zeros.mean), flatten(change))


def _on_batch(loss: LocalLoss, rows: Array) -> LocalLoss:
    mean = rows.mean(axis=0, keepdims=True)
    values = jnp.concatenate([mean, (rows - mean) / len(rows) ** 0.5])
    ones = jnp.ones(len(values), rows.dtype)
    return dataclasses.replace(loss, data=Moments(ones[0], values, ones))
