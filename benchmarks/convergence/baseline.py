"""What people write today: jax.scipy's logpdf summed over the rows, with optax in a jitted loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mvn_jax as mvn
from benchmarks.harness import best_seconds, timed

GAP_PER_ROW = 1e-10


class _Carry(NamedTuple):
    params: optax.Params
    state: optax.OptState
    steps: jax.Array | int
    value: jax.Array | float


def _loop(optimizer: optax.GradientTransformation, max_steps: int) -> Callable[..., Any]:
    """It is told the maximum, so that it can stop the moment that it is close enough."""
    optimizer = optax.with_extra_args_support(optimizer)

    def run(rows: jax.Array, target: float) -> tuple[jax.Array, jax.Array]:
        def loss(params: optax.Params) -> jax.Array:
            mean, raw = params
            factor = jnp.tril(raw, -1) + jnp.diag(jnp.exp(jnp.diag(raw)))
            return -jax.scipy.stats.multivariate_normal.logpdf(rows, mean, factor @ factor.T).mean()

        def step(carry: _Carry) -> _Carry:
            params, state, steps, _ = carry
            if optax.tree.get(state, "value") is None:
                value, grad = jax.value_and_grad(loss)(params)
            else:  # the line search has computed them already
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=loss
            )
            newest_value = optax.tree.get(state, "value", value)
            return _Carry(optax.apply_updates(params, updates), state, steps + 1, newest_value)

        def goes_on(carry: _Carry) -> jax.Array:
            return (carry.steps < max_steps) & (carry.value - target > GAP_PER_ROW)

        params = (rows.mean(axis=0), jnp.diag(jnp.log(rows.std(axis=0))))
        end = jax.lax.while_loop(goes_on, step, _Carry(params, optimizer.init(params), 0, jnp.inf))
        return end.steps, end.value - target

    return jax.jit(run)


def against_baseline(rows: np.ndarray, with_adam: bool) -> list[dict[str, Any]]:
    """Needs x64."""
    x = jnp.asarray(rows)
    cov = np.atleast_2d(np.cov(rows.T, bias=True))
    target = np.linalg.slogdet(2 * np.pi * np.e * cov).logabsdet / 2  # the least loss per row
    first, fit = timed(lambda: mvn.fit(x))
    warm = best_seconds(lambda: mvn.fit(x))
    gap = float(-fit.log_likelihood / len(rows) - target)
    results = [
        {
            "method": "mvn.fit",
            "steps": fit.steps,
            "gap per row": gap,
            "seconds": warm,
            "compile seconds": first - warm,
        }
    ]
    baselines = {"jax.scipy with L-BFGS": optax.lbfgs()}
    if with_adam:
        baselines["jax.scipy with Adam"] = optax.adam(0.03)
    for name, optimizer in baselines.items():
        compiling, program = timed(_loop(optimizer, 2000).lower(x, target).compile)
        seconds, (steps, gap) = timed(lambda program=program: program(x, target))
        results.append(
            {
                "method": name,
                "steps": int(steps),
                "gap per row": float(gap),
                "seconds": seconds,
                "compile seconds": compiling,
            }
        )
    return results
