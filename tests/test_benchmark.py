"""`mvn.benchmark`, against loops written by hand."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax import reference

ROWS = sample(100, 3)
SMALL = {"widths": [3], "conditions": [100], "seeds": 1}


def with_diagonal(matrix, function):
    return jnp.tril(matrix, -1) + jnp.diag(function(jnp.diag(matrix)))


SPREAD = np.sqrt(2) * ROWS.std(axis=0)
BY_HAND = {
    "log-cholesky": (np.log(SPREAD), lambda free: with_diagonal(free, jnp.exp)),
    "softplus-cholesky": (
        np.log(np.expm1(SPREAD)),
        lambda free: with_diagonal(free, jax.nn.softplus),
    ),
    "precision-cholesky": (
        -np.log(SPREAD),
        lambda free: jnp.linalg.inv(with_diagonal(free, jnp.exp)),
    ),
}


@pytest.mark.parametrize("coordinates", BY_HAND)
def test_fixed_coordinates_take_the_steps_of_a_plain_loop(coordinates, x64):
    (diagonal, factor), optimizer = BY_HAND[coordinates], optax.adam(0.05, eps=1)

    def loss(params):
        return -reference.log_likelihood(ROWS, params[0], factor(params[1]) @ factor(params[1]).T)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(lambda p: loss(p) / 100)(params), state)
        return optax.apply_updates(params, updates), state

    params = ROWS.mean(axis=0), np.diag(diagonal)
    state = optimizer.init(params)
    for _ in range(20):
        params, state = step(params, state)
    result = mvn.benchmark({"adam": optimizer}, None, [coordinates], ROWS, True, max_steps=20)
    record = result.records[0]
    assert (record["status"], record["steps"]) == ("out of steps", 20)
    assert record["gap"] == pytest.approx(float(loss(params)) + mvn.fit(ROWS).log_likelihood, 1e-6)


def test_local_coordinates_are_those_of_fit():
    rows, optimizer = with_gaps(ROWS, 0.2), optax.sgd(0.3)
    (record,) = mvn.benchmark({"sgd": optimizer}, coordinates=["local"], data=rows).records
    assert (record["problem"], record["status"]) == ("gaps", "converged")
    assert record["steps"] == mvn.fit(rows, optimizer=optimizer).steps
    assert abs(record["gap"]) < 1e-9


def test_every_problem_and_what_is_not_applicable(tmp_path):
    result = mvn.benchmark(
        {"$natural$": mvn.natural_gradient},
        None,
        ["local", "softplus-cholesky"],
        None,
        True,
        **SMALL,
    )
    for record in result.records:
        if record["coordinates"] != "local":
            assert record["status"] == "not applicable"
        elif record["problem"] == "minibatch":
            assert (record["status"], record["rows_seen"]) == ("finished", 32_000)
            assert (
                record["gap"] < record["history"]["gap"][0] / 100 and record["learning_rate"] < 0.1
            )
        else:
            assert record["status"] == "converged" and abs(record["gap"]) < 1e-6
    assert result.panels == ["complete", "gaps", "factor", "regression", "minibatch"]
    result.save(tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == len(result.plot().axes) == 5
    saved = json.loads((tmp_path / "results.json").read_text())["records"]
    assert [each["steps"] for each in saved] == [each["steps"] for each in result.records]


def test_rates_are_tuned_and_failures_are_kept():
    def broken(gradient, state, params=None):
        raise KeyError("oops")

    optimizers = {
        "tuned": optax.sgd,
        "with an if": lambda rate: optax.sgd(rate if rate > 0 else 1),
        "too fast": optax.sgd(50.0),
        "broken": optax.GradientTransformation(lambda params: (), broken),
    }
    result = mvn.benchmark(optimizers, None, ["local"], mvn.summarize(ROWS), quick=True)
    tuned, with_if, fast, failed = result.records[:4]
    others = [mvn.fit(ROWS, optimizer=optax.sgd(rate)).steps for rate in (0.3, 0.6)]
    assert tuned["steps"] == with_if["steps"] == min(others)
    assert (fast["status"], failed["status"]) == ("non-finite", "error")
    assert "broken: KeyError: 'oops'" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problems": ["nope"]}, "some of complete, gaps"),
        ({"coordinates": ["nope"]}, "some of local, log-cholesky"),
        ({"optimizers": {"x": 3}}, "'x' must be an optax"),
        ({"data": ROWS, "problems": ["gaps"]}, "are complete"),
        ({"data": ROWS[:, [0, 0]]}, "collinear"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mvn.benchmark(**arguments)
