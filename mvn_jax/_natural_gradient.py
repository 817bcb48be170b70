"""The natural gradient, as an optax transformation for `fit` and for a loop of one's own."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Float

from mvn_jax._kernels.cholesky import from_scale_tril, to_scale_tril
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import LocalLoss
from mvn_jax.models._built_in import Step
from mvn_jax.models._means import Free
from mvn_jax.models._unstructured import moment_step


class WrongParametersError(ValueError):
    """The natural gradient has no meaning for these parameters."""


def natural_gradient(
    learning_rate: optax.ScalarOrSchedule = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Move the mean and the covariance toward those of the data, by the share `learning_rate`.

    At the rate 1 this is Fisher scoring, which for rows with gaps is EM. On mini-batches give it a
    smaller rate or a schedule, and do not scale its steps afterwards: that is biased.

    In a loop of your own, the parameters are a pair `(mean, raw)` of shapes (..., d) and
    (..., d, d), with `scale_tril = to_scale_tril(raw)`. Leading axes stack components. The loss is
    the negative log-likelihood per row, and `update` needs the parameters.
    """
    if isinstance(learning_rate, int | float) and not learning_rate >= 0:
        raise ValueError(f"learning_rate must be a schedule, or at least 0, not {learning_rate}")

    def init(params: PyTree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    @plain_rules
    def update(gradient: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate = jnp.asarray(rate, jax.tree.leaves(gradient)[0].dtype)
        state = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        loss = extra.get("value_fn")
        if isinstance(loss, LocalLoss):  # inside `fit`, the model knows its own step
            return loss.local.natural_step(gradient, rate), state
        _check_pair(params)
        step = jnp.vectorize(_step, signature="(d),(d,d),(d),(d,d),()->(d),(d,d)")
        return jax.tree.unflatten(jax.tree.structure(params), step(*params, *gradient, rate)), state

    return optax.GradientTransformationExtraArgs(init, update)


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


def _check_pair(params: PyTree) -> None:
    needs = "natural_gradient needs the parameters (mean, raw), of shapes (..., d) and (..., d, d)"
    if params is None:
        raise ValueError(f"{needs}: call update(gradient, state, params)")
    if isinstance(params, Step):
        raise ValueError(
            "inside fit, natural_gradient needs the extra arguments of update; pass them on"
        )
    shapes = jax.tree.map(jnp.shape, params)
    is_pair = (
        isinstance(params, tuple | list) and len(params) == 2 and jax.tree_util.all_leaves(params)
    )
    if not is_pair or not shapes[0] or shapes[1] != (*shapes[0], shapes[0][-1]):
        raise WrongParametersError(
            f"{needs}, but got the shapes {shapes}. For other parameters beside those, use "
            "optax.partition; for another model, pass it to fit"
        )
