"""Models near a singular covariance: they reach the maximum, or say why there is none."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks import fitters
from benchmarks.data import autoregressive, with_gaps
from mvn_jax import models
from mvn_jax._kernels import rounding
from mvn_jax.models import _unstructured


def lags(d):
    return np.abs(np.subtract.outer(range(d), range(d)))


def common_column(n, d, noise):
    random = np.random.default_rng(0)
    return random.standard_normal((n, 1)) + noise * random.standard_normal((n, d))


@pytest.mark.parametrize("kind", ["complete", "gaps", "cells"])
def test_rounding_grows_only_with_the_condition_number(kind):
    rows, mean = common_column(200, 6, 1e-4), None
    if kind == "gaps":
        rows = with_gaps(rows, 0.3)
    if kind == "cells":
        mean = mvn.Linear(np.random.default_rng(1).standard_normal((200, 6, 2)))
    fit = mvn.fit(rows, models.factor(1, mean=mean), max_steps=100)
    assert fit.params["unique_variances"] == pytest.approx(1e-8, rel=0.4)
    assert mvn.verify(rows, fit).verdict == "local maximum"


def test_a_ring_of_strongly_correlated_columns():
    rows, ring = common_column(300, 20, 0.1), np.isin(lags(20), [1, 19])
    (peer,) = fitters.neighbourhood_regressions(rows, ring).values()
    fit = mvn.fit(rows, models.graphical(ring), max_steps=100)
    assert fit.log_likelihood == pytest.approx(peer(0).result, rel=1e-9)


def test_where_there_is_no_maximum_more_steps_are_not_the_advice():
    rows = autoregressive(100, 6, 0.3)
    with pytest.raises(mvn.NoMaximumError, match="columns 1, 2 becomes singular"):
        mvn.fit(rows[:, [0, 1, 1, 3, 4, 5]], models.graphical(lags(6) == 1))
    with pytest.raises(mvn.NoMaximumError, match="singular"):
        mvn.fit(rows - rows.mean(axis=1, keepdims=True), models.toeplitz())
    for pair in rows[:12].reshape(6, 2, 6):
        with pytest.raises(mvn.NoMaximumError, match="singular"):
            mvn.fit(pair, models.factor(np.repeat(np.eye(2, dtype=bool), 3, axis=0)))


def one_hot(n, d, seed):
    return np.eye(d)[np.random.default_rng(seed).integers(0, d, n)]


@pytest.mark.parametrize("d, seed", [(3, 4), (8, 2)])
def test_a_precision_that_grows_without_end_is_no_maximum(d, seed):
    """The direction in which it grows has less information than rounding leaves of the others."""
    fit = mvn.fit(one_hot(200, d, seed), models.graphical(lags(d) > 0), max_steps=150, throw=False)
    assert fit.status == "no maximum"


def test_float32_can_come_near_enough_to_a_singular_matrix_to_distrust_flatness():
    within_reach = np.array([[1, 0], [1, 2 * rounding.singularity_limit(np.float32)]])
    assert _unstructured._is_nearly_singular(within_reach.astype(np.float32))
    assert not _unstructured._is_nearly_singular(within_reach)
    assert not _unstructured._is_nearly_singular(np.float32([[1, 0], [1, 0.1]]))


class Jittery(NamedTuple):
    """A diagonal covariance whose log det has errors of this size, but the right slopes."""

    logs: jax.Array
    error: jax.Array

    def distances(self, residuals):
        return (residuals**2 * jnp.exp(-self.logs)).sum(axis=-1)

    def log_det(self):
        jitter = self.error * jnp.sin(1e17 * self.logs).mean()
        return self.logs.sum() + jax.lax.stop_gradient(jitter)

    def dense(self):
        return jnp.diag(jnp.exp(self.logs))


def fit_with_jitter(rows, error):
    model = mvn.Model(lambda logs: (0.0, Jittery(logs, error)), np.ones(rows.shape[1]))
    return mvn.fit(rows, model, starts=1, max_steps=500, throw=False)


def test_a_value_with_more_rounding_than_usual_still_leads_to_the_maximum():
    rows = autoregressive(50, 3, 0.3)
    fit = fit_with_jitter(rows, 1e-11)
    assert fit.converged
    assert np.diag(fit.cov) == pytest.approx((rows**2).mean(axis=0), rel=1e-9)


def test_steps_that_are_taken_only_by_chance_end_in_a_stall():
    assert fit_with_jitter(1e6 * autoregressive(50, 3, 0.3), 1e-2).status == "stalled"


def test_a_column_with_as_many_values_as_coefficients_is_named():
    rows, design = np.split(autoregressive(100, 6, 0.0), [4], axis=1)
    rows[3:, 1] = np.nan
    with pytest.raises(mvn.NoMaximumError, match="column 1 is constant about the model's mean"):
        mvn.fit(rows, models.diagonal(mean=mvn.Linear(design, intercept=True)))


def test_a_visit_that_nobody_attended_keeps_its_place():
    rows = autoregressive(300, 3, 0.7)
    rows[:, 1] = np.nan
    fit = mvn.fit(rows, models.ar1(mean=np.zeros(3)))
    first, last = rows[:, 0], rows[:, 2]
    two_apart = 2 * first @ last / (first @ first + last @ last)
    assert fit.params["rho"] ** 2 == pytest.approx(two_apart, rel=1e-8)
    with pytest.raises(mvn.NoMaximumError, match="never observed.*places matter"):
        mvn.fit(rows, models.ar1())


def test_a_regression_that_its_gaps_leave_open():
    group = 1.0 * (np.arange(100) < 20)
    rows = autoregressive(100, 3, 0.3) + 5 * group[:, None]
    rows[:20, 1] = np.nan
    fit = mvn.fit(rows, models.unstructured(mean=mvn.Linear(group, intercept=True)), starts=3)
    assert len(fit.maxima) == 1 and "not identified" in str(fit)
    with pytest.raises(ValueError, match="do not identify this regression"):
        mvn.impute(rows, fit)


@pytest.mark.slow
def test_parameters_whose_squares_leave_the_range_of_float32():
    rows, units = autoregressive(50, 3, 0.5), np.array([1e-11, 1, 1e11])
    model = mvn.Model(lambda variances: (0.0, mvn.Diagonal(variances)), 3 * units**2)
    fit = jax.jit(lambda rows: mvn.fit(rows, model))(rows * units)
    assert fit.converged
    assert fit.params / units**2 == pytest.approx((rows**2).mean(axis=0), rel=1e-4)
