import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, sample, scale_tril, with_gaps
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")


def loss(params, rows):
    mean, raw = params
    factor = mvn.to_scale_tril(raw)[..., None, :, :]
    return -mvn.logpdf(rows, mean[..., None, :], scale_tril=factor).mean(axis=-1).sum()


def train(optimizer, params, batches):
    def step(carry, rows):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, rows), state, params)
        return (optax.apply_updates(params, updates), state), None

    mean, raw = jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]
    return mvn.Gaussian(mean, scale_tril=mvn.to_scale_tril(raw))


def test_stacked_components_reach_their_closed_forms():
    rows = np.stack([sample(50, 4, seed=seed) for seed in range(3)])
    start = jnp.zeros((3, 4)), jnp.ones((3, 4, 4))
    found = train(mvn.natural_gradient(), start, np.stack(4 * [rows]))
    assert_close(found.mean, rows.mean(axis=1), 1e-10)
    assert_close(found.cov, np.stack([np.cov(each.T, bias=True) for each in rows]), 1e-10)


def test_small_batches_stay_at_the_truth():
    truth = mvn.Gaussian(np.ones(20), scale_tril=scale_tril(20, 100))
    batches = truth.sample(jax.random.key(0), (5000, 32))
    start = truth.mean, mvn.from_scale_tril(truth.scale_tril)
    assert truth.kl(train(mvn.natural_gradient(0.002), start, batches)) < 0.005


def test_the_rate_one_over_t_gives_the_running_moments_of_single_rows():
    rows = sample(200, 3)
    first = mvn.closed_form(rows[:10])
    optimizer = mvn.natural_gradient(lambda step: 1 / (11 + step))
    found = train(optimizer, (first.mean, mvn.from_scale_tril(first.scale_tril)), rows[10:, None])
    assert_close((found.mean, found.cov), (rows.mean(axis=0), np.cov(rows.T, bias=True)), 1e-7)


@pytest.mark.parametrize(
    "params", [None, np.zeros(5), (np.zeros(2), np.zeros(3)), {"mean": np.zeros(2)}]
)
def test_other_parameters_are_refused(params):
    optimizer, gradient = mvn.natural_gradient(), np.zeros(2) if params is None else params
    with pytest.raises(ValueError, match=r"needs the parameters \(mean, raw\)"):
        optimizer.update(gradient, optimizer.init(gradient), params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rate"),
    [
        (None, 0.5),
        (mvn.models.ar1(), 1.0),
        (mvn.models.factor(1), 1.0),
        (mvn.Model(lambda p: (p[0], jnp.exp(p[1])), np.zeros(2)), 1.0),
    ],
)
def test_inside_fit_it_serves_any_model(model, rate):
    rows = with_gaps(autoregressive(200, 4, 0.6), 0.1)
    fit = mvn.fit(rows, model, optimizer=mvn.natural_gradient(rate))
    assert_close(fit.cov, mvn.fit(rows, model).cov, 1e-7)


def test_a_dict_and_a_partition_take_the_step_of_the_pair():
    def step(optimizer, params, gradient):
        return optimizer.update(gradient, optimizer.init(params), params)[0]

    natural, pair = mvn.natural_gradient(0.5), (jnp.ones(3), jnp.zeros((3, 3)))
    slope = jax.grad(loss)(pair, sample(50, 3))
    wanted = step(natural, pair, slope)

    def as_dict(pair):
        return {"mean": pair[0], "factor": pair[1]}

    def beside_logits(pair, logits):
        return {"normal": pair, "logits": jnp.full(3, logits)}

    assert_close(step(natural, as_dict(pair), as_dict(slope)), as_dict(wanted), 1e-14)
    both = optax.partition({"n": natural, "s": optax.sgd(0.1)}, {"normal": "n", "logits": "s"})
    found = step(both, beside_logits(pair, 0.0), beside_logits(slope, 1.0))
    assert_close(found, beside_logits(wanted, -0.1), 1e-14)
