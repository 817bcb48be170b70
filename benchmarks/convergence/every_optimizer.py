"""Check that `mvn.benchmark` runs each optimizer of the installed optax as its user would.

The first steps must be those of a plain optax loop in fixed coordinates, and those of `mvn.fit` in
local ones. The optimizers are found by inspecting `optax` and `optax.contrib`.
"""

import argparse
import inspect
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mvn_jax as mvn
from benchmarks.data import sample
from mvn_jax import reference

STEPS = 10
TOLERANCE = 1e-6  # relative, in the gap after each step
ROWS = sample(100, 3)
# The far start of seed 0. At the near one the mean has a gradient of pure rounding, whose sign
# would decide the steps of many optimizers.
SPREAD = 10 * ROWS.std(axis=0)
MEAN = ROWS.mean(axis=0) + SPREAD * np.random.default_rng(0).standard_normal(3)

_RATE = 0.03
_WRAPPED = ("base_optimizer", "optimizer", "adv_optimizer", "fast_optimizer", "opt", "inner")
_NEEDED = {  # arguments without a default, by their names
    **{name: optax.sgd(_RATE) for name in _WRAPPED},
    **dict.fromkeys(("sync_period", "every_k_schedule", "max_consecutive_errors"), 2),
    **dict.fromkeys(("slow_step_size", "l2_norm_clip", "noise_multiplier"), 0.5),
    "mask": lambda params: jax.tree.map(lambda _: True, params),
    "should_transform_fn": lambda step, **_: step >= 0,
    "should_update_fn": lambda step, **_: step % 2 == 0,
    "freeze_mask": False,
    "seed": 0,
}


def _with_diagonal(matrix: jax.Array, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return jnp.tril(matrix, -1) + jnp.diag(function(jnp.diag(matrix)))


# The diagonal of the free matrix at the start, and the Cholesky factor that such a matrix means.
BY_HAND = {
    "log-cholesky": (np.log(SPREAD), lambda free: _with_diagonal(free, jnp.exp)),
    "softplus-cholesky": (
        np.log(np.expm1(SPREAD)),
        lambda free: _with_diagonal(free, jax.nn.softplus),
    ),
    "precision-cholesky": (
        -np.log(SPREAD),
        lambda free: jnp.linalg.inv(_with_diagonal(free, jnp.exp)),
    ),
}


def exported() -> dict[str, optax.GradientTransformation]:
    """Whatever takes a learning rate or wraps another optimizer, but for the parts `scale_by_`."""
    found = {}
    for module in (optax, optax.contrib):
        for name, make in inspect.getmembers(module, callable):
            is_maker = inspect.isfunction(make) or hasattr(make, "update")
            if not is_maker or name.startswith(("_", "scale_")):
                continue
            takes = inspect.signature(make).parameters
            if any(each.endswith("learning_rate") or each in _WRAPPED for each in takes):
                found[f"{module.__name__}.{name}"] = make(**_arguments(make))
    return found


def _arguments(make: Callable[..., object]) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for name, parameter in inspect.signature(make).parameters.items():
        if name == "learning_rate" and parameter.default is parameter.empty:
            arguments[name] = _RATE
        elif name == "key":
            arguments[name] = jax.random.key(0)
        elif parameter.default is parameter.empty and name in _NEEDED:
            arguments[name] = _NEEDED[name]
    return arguments


def gaps_of_plain_loop(optimizer: optax.GradientTransformation, coordinates: str) -> np.ndarray:
    diagonal, to_factor = BY_HAND[coordinates]

    def loss(params: tuple[jax.Array, jax.Array]) -> jax.Array:
        mean, factor = params[0], to_factor(params[1])
        return -reference.log_likelihood(ROWS, mean, factor @ factor.T) / len(ROWS)

    @jax.jit
    def step(params: optax.Params, state: optax.OptState) -> tuple[optax.Params, ...]:
        value, grad = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grad, "value_fn": loss}
        if isinstance(state, optax.contrib.SAMState):
            extra = {}
        elif optax.tree.get(state, "hessian_fn_state") is not None:
            extra = {"obj_fn": loss}
        update = optax.with_extra_args_support(optimizer).update
        updates, state = update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    with jax.enable_x64(True):
        params = jnp.asarray(MEAN), jnp.diag(diagonal)
        state, values = optimizer.init(params), []
        for _ in range(STEPS + 1):
            params, state, value = step(params, state)
            values.append(float(value))
    return _maximum() + len(ROWS) * np.array(values)


def gaps_of_fit(optimizer: optax.GradientTransformation) -> np.ndarray:
    start = mvn.Gaussian(MEAN, scale_tril=np.diag(SPREAD))
    fit = mvn.fit(ROWS, optimizer=optimizer, init=start, max_steps=STEPS, history=True, throw=False)
    return _maximum() - fit.history.log_likelihood


def far_record(optimizer: optax.GradientTransformation, coordinates: str) -> dict:
    """A summary spares the runs in float32."""
    options = {"data": mvn.summarize(ROWS), "seeds": 1, "max_steps": STEPS}
    result = mvn.benchmark({"it": optimizer}, ["complete"], [coordinates], **options)
    return result.select(start="far").records[0]


def difference(record: dict, optimizer: optax.GradientTransformation) -> float:
    """The largest between its gaps and the expected ones, while those are finite."""
    name, gaps = record["coordinates"], np.array(record["history"]["gap"])
    expected = gaps_of_fit(optimizer) if name == "local" else gaps_of_plain_loop(optimizer, name)
    expected = expected[np.logical_and.accumulate(np.isfinite(expected))]
    if len(gaps) != len(expected):
        return np.inf
    return float(np.max(np.abs(gaps - expected) / (1 + expected)))


def _maximum() -> float:
    cov = np.cov(ROWS.T, bias=True)
    return -len(ROWS) / 2 * np.linalg.slogdet(2 * np.pi * np.e * cov).logabsdet


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, as in optax.contrib.muon")
    parser.add_argument("--coordinates", nargs="+", default=["local", *BY_HAND])
    options, failures = parser.parse_args(), 0
    for name, optimizer in exported().items():
        if options.names and name not in options.names:
            continue
        for coordinates in options.coordinates:
            record = far_record(optimizer, coordinates)
            if record["error"]:
                outcome, is_right = record["error"], "OtherProtocolError" in record["error"]
            else:
                largest = difference(record, optimizer)
                outcome, is_right = f"differs by {largest:.0e}", largest < TOLERANCE
            failures += not is_right
            print(f"{'ok' if is_right else 'WRONG':5} {name}, {coordinates}: {outcome}", flush=True)
        jax.clear_caches()
    print(f"{failures} wrong")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
