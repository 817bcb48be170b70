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
from mvn_jax._runtime import control
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar
from mvn_jax._solve.local import LocalLoss, flatten, unflatten
from mvn_jax.models._built_in import Step


class Fixed(NamedTuple):
    """The mean, and a free matrix for the Cholesky factor L, as people write them by hand."""

    to_free: Callable[[Matrix], Matrix]
    to_factor: Callable[[Matrix], Matrix]
    # Only the first has the pair that `natural_gradient` takes in a loop of one's own.
    pack: Callable[[Array, Matrix], PyTree] = lambda mean, free: {"mean": mean, "root": free}


def _inverse_softplus(value: Array) -> Array:
    return value + jnp.log(-jnp.expm1(-value))


FIXED = {
    "log-cholesky": Fixed(from_scale_tril, to_scale_tril, lambda mean, free: (mean, free)),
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
    """They are part of the state, so that a search for the rate compiles one program."""

    rate: Scalar
    rows: Array | None  # centred like the data
    batches: Array | None  # the places of the rows that each step sees


class State(NamedTuple):
    inputs: Inputs
    steps: Scalar
    params: PyTree  # as the optimizer under test sees them
    inner: PyTree


def under_test(
    make: Callable[[Scalar], optax.GradientTransformation], coordinates: str, like: Inputs
) -> optax.GradientTransformationExtraArgs:
    """`make(rate)` in these coordinates. Set the `inputs` of its first state."""
    fixed = FIXED.get(coordinates)

    def init(zeros: Step) -> State:
        inputs, params = jax.tree.map(jnp.zeros_like, like), fixed.pack(*zeros) if fixed else zeros
        return State(inputs, jnp.int32(0), params, make(inputs.rate).init(params))

    def update(gradient: Step, state: Any, params: Any = None, **extra: Any) -> Any:
        loss, value = extra["value_fn"], extra["value"]
        if state.inputs.rows is not None:
            loss = _on_batch(loss, state.inputs.rows[state.inputs.batches[state.steps]])
            value, gradient = jax.value_and_grad(loss)(params)
            loss = dataclasses.replace(loss, value=value)
        optimizer = optax.with_extra_args_support(make(state.inputs.rate))
        if fixed is None:
            step, inner = optimizer.update(
                gradient, state.inner, params, value=value, grad=gradient, value_fn=loss
            )
            return step, state._replace(steps=state.steps + 1, inner=inner)

        here = loss.local.params
        from_here = dataclasses.replace(loss, travelled=0)

        def to_step(params: PyTree) -> Step:
            mean, free = jax.tree.leaves(params)
            stretch = linalg.solve_lower(here.covariance, fixed.to_factor(free))
            return Step(_mean_step(loss, mean - here.mean), from_scale_tril(stretch))

        start = fixed.pack(here.mean, fixed.to_free(here.covariance))
        first = control.cast_like((start, optimizer.init(start)), (state.params, state.inner))
        params, inner = control.choose(state.steps == 0, first, (state.params, state.inner))
        (slope,) = jax.vjp(to_step, params)[1](gradient)
        change, inner = optimizer.update(
            slope, inner, params, value=value, grad=slope, value_fn=lambda p: from_here(to_step(p))
        )
        params = optax.apply_updates(params, change)
        return to_step(params), State(state.inputs, state.steps + 1, params, inner)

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
