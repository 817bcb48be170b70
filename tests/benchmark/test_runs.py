"""The runs of `mvn.benchmark`, against `fit` and against loops written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.convergence import every_optimizer
from benchmarks.data import autoregressive, sample, with_gaps

ROWS = sample(100, 3)
SUMMARY = mvn.summarize(ROWS)
SMALL = {"widths": [3], "conditions": [100], "seeds": 1}


def race(optimizer, problem="complete", coordinates="local", **options):
    options = {"data": SUMMARY, "seeds": 1} | options
    return mvn.benchmark({"it": optimizer}, [problem], [coordinates], **options).records


@pytest.mark.parametrize(
    ("optimizer", "coordinates"),
    [
        (optax.inject_hyperparams(optax.adagrad)(0.3), "local"),  # a state that is not zero
        (optax.adamw(0.05, weight_decay=0.1), "log-cholesky"),  # it sees the mean itself
        (optax.noisy_sgd(0.01, key=jax.random.key(0)), "softplus-cholesky"),
        (optax.contrib.prodigy(), "precision-cholesky"),  # it remembers the start
    ],
)
def test_the_first_steps_are_those_of_fit_or_of_a_plain_loop(optimizer, coordinates):
    record = every_optimizer.far_record(optimizer, coordinates)
    assert record["steps"] == every_optimizer.STEPS
    assert every_optimizer.difference(record, optimizer) < 1e-9


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_whole_round_finds_the_optimizers():
    found = set(every_optimizer.exported())
    assert {"optax.yogi", "optax.polyak_sgd", "optax.contrib.muon", "optax.contrib.sam"} <= found


def test_an_optimizer_may_wait_in_fixed_coordinates():
    waits = optax.sgd(lambda step: jnp.where(step < 40, 0.0, 0.01))
    near, _ = race(waits, coordinates="log-cholesky", max_steps=60)
    assert (near["status"], near["steps"]) == ("out of steps", 60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "model"),
    [(with_gaps(ROWS, 0.2), None), (autoregressive(150, 3, 0.5), mvn.models.ar1())],
)
def test_a_whole_run_on_the_users_problem_is_that_of_fit(rows, model):
    optimizer = optax.sgd(0.3)
    result = mvn.benchmark({"sgd": optimizer}, coordinates=["local"], data=rows, model=model)
    (near,) = result.select(start="near").records
    assert near["steps"] == mvn.fit(rows, model, optimizer=optimizer).steps
    assert all(run["status"] == "converged" and abs(run["gap"]) < 1e-9 for run in result.records)


def test_a_float32_array_is_raced_in_the_precision_that_a_record_states():
    runs = race(mvn.natural_gradient(), data=jnp.asarray(ROWS, np.float32))
    gaps = {run["dtype"]: run["gap"] for run in runs}
    assert gaps["float64"] < 1e-18 < gaps["float32"] < 1e-6


def test_every_call_of_the_loss_is_an_evaluation():
    def update(gradient, state, params, *, value_fn, **extra):
        """Three calls in a loop, and four at once."""

        def loss_after(rate):
            return value_fn(optax.tree.add_scale(params, -rate, gradient))

        rates = jnp.array([0.1, 0.2, 0.3, 0.4])
        losses = jax.vmap(loss_after)(rates) + 0 * jax.lax.map(loss_after, rates[:3]).sum()
        return optax.tree.scale(-rates[losses.argmin()], gradient), state

    near, _ = race(optax.GradientTransformationExtraArgs(lambda _: (), update), max_steps=5)
    assert near["history"]["evaluations"] == [1, 9, 17, 25, 33, 41] and near["evaluations"] == 41


def test_the_cheapest_rate_is_kept_and_flagged_at_an_edge():
    fits = {rate: mvn.fit(ROWS, optimizer=optax.sgd(rate), history=True) for rate in (0.3, 0.6)}
    best = min(fits, key=lambda rate: fits[rate].steps)
    near, _ = race(optax.sgd, rates=[0.1, 0.3, 0.6, 5.0], gap=1e-4)
    assert (near["learning_rate"], near["rate_at_edge"]) == (best, False)
    assert near["evaluations"] == near["steps"] + 1 == fits[best].steps + 1
    gaps = fits[best].log_likelihood - fits[best].history.log_likelihood
    assert near["steps_to_gap"] == np.argmax(gaps <= 1e-4)

    near, _ = race(lambda rate: optax.sgd(rate if rate > 0 else 1), rates=[0.03, 0.1])
    assert (near["learning_rate"], near["rate_at_edge"]) == (0.1, True)


def test_a_run_that_leaves_the_maximum_again_has_still_reached_it():
    def then_too_fast(rate):
        return optax.sgd(lambda step: jnp.where(step < 15, rate, 1.2))

    near, _ = race(then_too_fast, rates=[0.01, 0.3], max_steps=55)
    assert (near["learning_rate"], near["status"]) == (0.3, "out of steps")
    assert near["steps_to_gap"] <= 15 and near["gap"] > near["target_gap"]


def test_rates_are_tuned_on_a_seed_that_is_not_reported():
    seen = []

    def watched(rate):
        def update(gradient, state, params=None):
            jax.debug.callback(lambda *values: seen.append(np.array(values)), rate, gradient[0][0])
            return optax.tree.scale(-rate, gradient), state

        return optax.GradientTransformation(lambda _: (), update)

    options = {"data": ROWS, "seeds": 2, "max_steps": 1, "rates": [0.1, 100.0]}
    assert [run["seed"] for run in race(watched, "minibatch", **options)] == [0, 1]
    first_batches = {
        rate: {round(float(slope), 5) for r, slope in seen if r == rate}
        for rate in options["rates"]
    }
    assert (len(first_batches[0.1]), len(first_batches[100.0])) == (3, 1)


def test_mini_batches_follow_the_seed_the_size_and_the_model():
    model = mvn.models.unstructured(mean=np.array([3.0, 0.0, 1.0]))
    options = {"data": ROWS, "model": model, "seeds": 2, "max_steps": 400, "batch_size": 8}
    first, second = race(mvn.natural_gradient, "minibatch", rates=[0.03], **options)
    assert (first["status"], first["rows_seen"], first["rate_decays"]) == ("finished", 3200, True)
    assert first["gap"] != second["gap"] and 0 < first["gap"] < 1 < first["history"]["gap"][0]


def test_seeds_vary_the_far_start_and_failures_are_kept():
    def broken(gradient, state, params=None):
        raise KeyError("oops")

    optimizers = {
        "too fast": optax.sgd(50.0),
        "broken": optax.GradientTransformation(lambda params: (), broken),
        "lookahead": optax.lookahead(optax.sgd(0.3), 5, 0.5),
    }
    result = mvn.benchmark(optimizers, None, ["local"], SUMMARY, seeds=3)
    far = result.select(optimizer="too fast", start="far").records
    assert len({run["history"]["gap"][0] for run in far}) == 3
    assert {(run["status"], run["steps_to_gap"]) for run in far} == {("non-finite", None)}
    assert "broken: KeyError: 'oops'" in str(result) and "two sets of parameters" in str(result)


@pytest.mark.slow
def test_every_problem_and_what_is_not_applicable():
    coordinates = ["local", "softplus-cholesky"]
    result = mvn.benchmark({"it": mvn.natural_gradient}, None, coordinates, quick=True, **SMALL)
    for record in result.records:
        if record["coordinates"] != "local":
            assert record["status"] == "not applicable"
        elif record["problem"] == "minibatch":
            assert (record["status"], record["rows_seen"]) == ("finished", 32_000)
            assert record["gap"] < record["target_gap"] < record["history"]["gap"][0] / 100
        else:
            assert record["status"] == "converged" and abs(record["gap"]) < 1e-6
    assert result.panels == ["complete", "gaps", "factor", "regression", "minibatch", "profile"]


REGRESSION = mvn.models.unstructured(mean=mvn.Linear(ROWS[:, :1] ** 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problems": ["nope"]}, "some of complete, gaps"),
        ({"coordinates": ["nope"]}, "some of local, log-cholesky"),
        ({"optimizers": {"x": 3}}, "'x' must be an optax"),
        ({"data": ROWS, "problems": ["gaps"]}, "are complete"),
        ({"data": ROWS[:, [0, 0]]}, "collinear"),
        ({"model": mvn.models.ar1()}, "needs data of your own"),
        ({"data": ROWS, "model": REGRESSION, "problems": ["minibatch"]}, "share a mean"),
        ({"seeds": 0}, "seeds must be a whole number"),
        ({"rates": [0.1, -1]}, "rates must be a list of positive"),
        ({"problems": ["minibatch"], "batch_size": 10**6}, "limited to 100,000,000"),
        ({"gap": 0}, "gap must be a positive"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mvn.benchmark(**arguments)
