"""The natural gradient, as an optax transformation for `fit` and for a loop of one's own."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Float

from mvn_jax._kernels.cholesky import from_scale_tril, to_scale_tril
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import Local, LocalLoss
from mvn_jax.models._built_in import Step
from mvn_jax.models._means import Free
from mvn_jax.models._unstructured import moment_step


class NaturalGradientState(NamedTuple):
    count: Scalar  # of the updates so far, for a schedule


def natural_gradient(
    learning_rate: optax.ScalarOrSchedule = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Move the mean and the covariance toward those of the data, by the share `learning_rate`.

    At the rate 1 this is Fisher scoring, which for rows with gaps is EM. On mini-batches give it a
    smaller rate or a schedule, and do not scale its steps afterwards: that is biased.

    In a loop of your own, the parameters are a pair `(mean, raw)` of shapes (..., d) and
    (..., d, d), with `scale_tril = to_scale_tril(raw)`. A dict of the two serves as well, and so
    does a pytree of several pairs. Leading axes stack components. The loss is the negative
    log-likelihood per row, and `update` needs the parameters.
    """
    if isinstance(learning_rate, int | float) and not learning_rate >= 0:
        raise ValueError(f"learning_rate must be a schedule, or at least 0, not {learning_rate}")

    def init(params: PyTree) -> NaturalGradientState:
        return NaturalGradientState(jnp.zeros((), jnp.int32))

    @plain_rules
    def update(
        gradient: PyTree, state: NaturalGradientState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, NaturalGradientState]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate = jnp.asarray(rate, jax.tree.leaves(gradient)[0].dtype)
        state = NaturalGradientState(optax.safe_increment(state.count))
        loss = extra.get("value_fn")
        if isinstance(loss, LocalLoss):  # inside `fit`, the model knows its own step
            return _step_of_model(loss.local, gradient, rate), state
        _check_pairs(params)
        step = functools.partial(_step_of_pair, rate=rate)
        return jax.tree.map(step, params, gradient, is_leaf=_is_pair), state

    return optax.GradientTransformationExtraArgs(init, update)


def _step_of_model(local: Local, gradient: PyTree, rate: Scalar) -> PyTree:
    """The parts that `optax.partition` hides count as having no gradient."""

    def is_hidden(part: PyTree) -> bool:
        return isinstance(part, optax.MaskedNode)

    def first_unless_hidden(part: PyTree, otherwise: PyTree) -> PyTree:
        return otherwise if is_hidden(part) else part

    def second_unless_hidden(part: PyTree, step: PyTree) -> PyTree:
        return part if is_hidden(part) else step

    zeros = local.unflatten(local.origin())
    whole = jax.tree.map(first_unless_hidden, gradient, zeros, is_leaf=is_hidden)
    step = local.natural_step(whole, rate)
    return jax.tree.map(second_unless_hidden, gradient, step, is_leaf=is_hidden)


def _step_of_pair(pair: PyTree, gradient: PyTree, rate: Scalar) -> PyTree:
    """For a tuple, a dict or any other pytree with a mean and a raw matrix, in either order."""
    (first, second), structure = jax.tree.flatten(pair)
    in_first, in_second = jax.tree.leaves(gradient)
    step = jnp.vectorize(_step, signature="(d),(d,d),(d),(d,d),()->(d),(d,d)")
    if jnp.ndim(first) < jnp.ndim(second):
        return jax.tree.unflatten(structure, step(first, second, in_first, in_second, rate))
    return jax.tree.unflatten(structure, reversed(step(second, first, in_second, in_first, rate)))


def _step(
    mean: Float[Array, " d"], raw: Float[Array, "d d"], in_mean: Array, in_raw: Array, rate: Scalar
) -> tuple[Array, Array]:
    scale_tril = to_scale_tril(raw)

    def change(step: Step) -> tuple[Array, Array]:
        moved = from_scale_tril(scale_tril @ to_scale_tril(step.covariance))
        return scale_tril @ step.mean, jnp.tril(moved - raw)

    origin = Step(jnp.zeros_like(mean), jnp.zeros_like(raw))
    (gradient,) = jax.vjp(change, origin)[1]((in_mean, in_raw))
    return change(moment_step(Free.explained, gradient, rate))


def _is_pair(part: PyTree) -> bool:
    shapes = sorted((jnp.shape(leaf) for leaf in jax.tree.leaves(part)), key=len)
    if len(shapes) != 2:
        return False
    of_mean, of_raw = shapes
    return len(of_mean) > 0 and of_raw == (*of_mean, of_mean[-1])


def _check_pairs(params: PyTree) -> None:
    needs = "natural_gradient needs the parameters (mean, raw), of shapes (..., d) and (..., d, d)"
    if params is None:
        raise ValueError(f"{needs}: call update(gradient, state, params)")
    if isinstance(params, Step):
        raise ValueError(
            "inside fit, natural_gradient needs the extra arguments of update, and a wrapper has "
            "dropped them. optax.chain does so before MultiSteps: put MultiSteps outermost"
        )
    if not all(map(_is_pair, jax.tree.leaves(params, is_leaf=_is_pair))):
        raise ValueError(
            f"{needs}, but got the shapes {jax.tree.map(jnp.shape, params)}. For other parameters "
            "beside those, use optax.partition; for another model, pass it to fit"
        )
