"""`fit` serves whatever an optax transformation keeps in its state or asks of its caller."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import mvn_jax as mvn
from tests.support import assert_close

ROWS = np.random.default_rng(0).multivariate_normal([1, 2], [[2, 1], [1, 2]], size=300)
WAITS = optax.join_schedules([optax.constant_schedule(0.0), optax.constant_schedule(0.3)], [300])


def opaque_sam():
    return contrib.sam(optax.sgd(0.3), optax.sgd(0.01), opaque_mode=True)


def natural_for_the_covariance():
    parts = {1: optax.sgd(0.5), 2: mvn.natural_gradient()}
    return optax.partition(parts, lambda params: jax.tree.map(np.ndim, params))


OPTIMIZERS = {
    "a key in the state": lambda: optax.noisy_sgd(0.3, eta=1e-30, key=jax.random.key(0)),
    "accumulated gradients": lambda: optax.MultiSteps(optax.sgd(0.3), 32),
    "extra arguments through a wrapper": lambda: optax.MultiSteps(mvn.natural_gradient(), 2),
    "grad_fn, and no other argument": lambda: optax.chain(optax.clip(9.0), opaque_sam()),
    "obj_fn": lambda: contrib.sophia(0.1, b1=0.5, b2=0.5, gamma=1.0, weight_decay=0.0),
    "a partition": natural_for_the_covariance,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_reaches_the_sample_covariance(name):
    fit = mvn.fit(ROWS, optimizer=OPTIMIZERS[name]())
    assert_close(fit.cov, np.cov(ROWS.T, bias=True), 1e-8)


def test_a_wait_only_delays_the_steps():
    waited, prompt = (mvn.fit(ROWS, optimizer=optax.sgd(rate)) for rate in (WAITS, 0.3))
    assert waited.steps == 300 + prompt.steps


def test_a_key_is_carried_from_one_set_of_coordinates_to_the_next():
    def update(gradient, key, params=None):
        key, now = jax.random.split(key)
        rate = jax.random.uniform(now, maxval=0.5)
        return jax.tree.map(lambda entry: -rate * entry, gradient), key

    def steps(key):
        optimizer = optax.GradientTransformation(lambda _: key, update)
        return mvn.fit(ROWS, mvn.models.ar1(), optimizer=optimizer, history=True).history

    assert_close(steps(jax.random.key(0)), steps(jax.random.PRNGKey(0)), 1e-12)


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.lookahead(optax.sgd(0.3), 5, 0.5), "two sets of parameters"),
        (contrib.dpsgd(0.3, 1.0, 0.1, 0), "a gradient for each row"),
        (optax.GradientTransformation(lambda _: 0, lambda g, sum, _: (g, sum + 0.5)), "as a float"),
    ],
)
def test_another_protocol_is_refused(optimizer, words):
    with pytest.raises(ValueError, match=words):
        mvn.fit(ROWS, optimizer=optimizer)
