"""The step rules that are this package's own, as optax transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from mvn_jax._core.charts import CholeskyChart, Step
from mvn_jax._core.gaussian import Point, from_scale_tril, to_scale_tril
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import cholesky
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import PyTree


def natural_gradient() -> optax.GradientTransformation:
    """The natural gradient step: Fisher scoring, which for incomplete data is EM.

    It is the default optimizer of `fit`. In a loop of your own, the parameters are a pair
    `(mean, raw)` with `scale_tril = to_scale_tril(raw)`, and the loss is the negative
    log-likelihood per row.
    """
    return optax.stateless(_natural_update)


@plain_rules
def _natural_update(gradient: PyTree, params: PyTree) -> PyTree:
    if isinstance(gradient, Step):
        return _moment_step(gradient)
    if isinstance(gradient, jax.Array):  # a model's coordinates are whitened by the information
        return -gradient
    mean, raw = params
    point, chart = Point(mean, to_scale_tril(raw)), CholeskyChart()

    def move(step: Step) -> tuple[Array, Array]:
        moved = chart.move(point, None, step)
        return moved.mean, from_scale_tril(moved.scale_tril)

    (local,) = jax.vjp(move, chart.origin(point))[1](tuple(gradient))
    new_mean, new_raw = move(_moment_step(local))
    return jax.tree.unflatten(
        jax.tree.structure(params), [new_mean - mean, jnp.tril(new_raw - raw)]
    )


def _moment_step(gradient: Step) -> Step:
    """The gradient is (0, I) minus the whitened data's moments (z, I + A): step onto them."""
    shift, lower = -gradient.mean, -jnp.tril(gradient.factor)
    excess = lower + jnp.tril(lower, -1).T
    # Far from the maximum rounding can make the target indefinite; near it this term vanishes.
    size = jnp.minimum(1, jnp.abs(excess).max())
    damping = size * rounding.epsilon(excess.dtype) ** 0.5 * (2 + jnp.diag(excess))
    target = jnp.diag(1 + damping) + excess - jnp.outer(shift, shift)
    return Step(shift, from_scale_tril(cholesky(target)))


class AndersonState(NamedTuple):
    steps: Array
    value: Array
    plain: Array  # the last update before extrapolation
    taken: Array  # and after it
    plain_changes: Array  # (memory, parameters)
    target_changes: Array


def anderson(memory: int = 12, radius: float = 0.5) -> optax.GradientTransformationExtraArgs:
    """Anderson acceleration: extrapolate the updates to where they would vanish.

    It falls back to the plain update where the loss rose or the extrapolation points uphill, and
    reaches at most `radius` beyond the plain update in any coordinate.
    """

    def init(params: PyTree) -> AndersonState:
        zeros = ravel_pytree(optax.tree.zeros_like(params))[0]
        history = jnp.zeros((memory, len(zeros)), zeros.dtype)
        return AndersonState(
            jnp.int32(0), jnp.asarray(jnp.inf, zeros.dtype), zeros, zeros, history, history
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AndersonState]:
        plain, unflatten = ravel_pytree(updates)
        value, eps = extra["value"], rounding.epsilon(plain.dtype)
        # A large step changes the local coordinates too much for its history to carry over.
        keep = (state.steps > 0) & (jnp.abs(state.taken).max() <= 2 * radius)
        keep &= value <= state.value + eps**0.5
        slot, change = state.steps % memory, plain - state.plain
        length = jnp.maximum(jnp.linalg.norm(change), jnp.finfo(plain.dtype).tiny)
        plain_changes = jnp.where(keep, state.plain_changes.at[slot].set(change / length), 0)
        target_changes = jnp.where(
            keep, state.target_changes.at[slot].set((state.taken + change) / length), 0
        )

        normal = plain_changes @ plain_changes.T + eps**0.625 * jnp.eye(memory, dtype=plain.dtype)
        mix = jax.scipy.linalg.solve(normal, plain_changes @ plain, assume_a="pos")
        jump = -mix @ target_changes
        taken = plain + jump * jnp.minimum(1, radius / jnp.abs(jump).max())
        taken = jnp.where(taken @ ravel_pytree(extra["grad"])[0] < 0, taken, plain)
        return unflatten(taken), AndersonState(
            state.steps + 1, value, plain, taken, plain_changes, target_changes
        )

    return optax.GradientTransformationExtraArgs(init, update)


def scoring_then_lbfgs() -> optax.GradientTransformationExtraArgs:
    """Fisher scoring while the gradient is large, then L-BFGS, both with a line search.

    Far from the maximum, curvature pairs mislead. Steps are bounded, because one long one can
    make a variance underflow, from where no gradient leads back.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=20)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        far = jnp.abs(gradient).max() > 0.2
        step, state = lbfgs.update(
            gradient, optax.tree.where(far, lbfgs.init(params), state), params
        )
        limit = 2 + 2 * jnp.linalg.norm(gradient)
        return -jnp.where(
            far, gradient, step * jnp.minimum(1, limit / jnp.linalg.norm(step))
        ), state

    search = optax.scale_by_zoom_linesearch(20, max_learning_rate=8, initial_guess_strategy="one")
    return optax.chain(optax.GradientTransformation(lbfgs.init, update), search)
