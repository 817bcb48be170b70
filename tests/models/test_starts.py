"""Where a search starts, and how often."""

import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from mvn_jax import models

DESIGN = np.random.default_rng(1).standard_normal((200, 3, 2)) + 5
ROWS = with_gaps(autoregressive(200, 3, 0.7) + DESIGN[:, 0] @ np.ones((2, 3)), 0.2)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("design", [DESIGN[:, 0], DESIGN], ids=["rows", "cells"])
def test_a_restart_at_the_maximum_keeps_the_coefficients(design, intercept):
    model = models.unstructured(mean=mvn.Linear(design, intercept))
    fit = mvn.fit(ROWS, model)
    assert (fit.steps > 5, mvn.fit(ROWS, model, init=fit).steps) == (True, 0)


def test_coefficients_follow_their_columns_and_covariates():
    frame = pd.DataFrame(np.c_[ROWS, DESIGN[:, 0]], columns=list("abcxz"))
    model = models.unstructured(mean=mvn.Linear(["x", "z"], intercept=True))
    fit = mvn.fit(frame, model)
    assert mvn.fit(frame[list("cxazb")], model, init=fit).steps == 0
    fewer = models.unstructured(mean=mvn.Linear(["x"], intercept=True))
    restarted, cold = (mvn.fit(frame[list("abcx")], fewer, init=init) for init in (fit, None))
    assert restarted.log_likelihood == pytest.approx(cold.log_likelihood, rel=1e-12)


def small_trial():
    """24 patients, of whom nine come to the last of five visits."""
    random, n, d = np.random.default_rng(21), 24, 5
    arm, lags = np.arange(n) % 2, np.abs(np.subtract.outer(range(d), range(d)))
    sd = np.linspace(1, random.choice([1, 3]), d) * random.choice([0.01, 1, 300])
    cov = random.choice([0.3, 0.7, 0.95, 0.995]) ** lags * np.outer(sd, sd)
    baseline = random.normal(2000, 400, n)
    rows = random.multivariate_normal(np.zeros(d), cov, n)
    rows += sd[0] * (baseline[:, None] / 400 + 0.3 * arm[:, None] * np.arange(d))
    visits = np.minimum(d, random.geometric(random.choice([0.1, 0.25]), n))
    visits[:4] = d
    rows[np.arange(d) >= visits[:, None]] = np.nan
    each = np.broadcast_to(np.eye(d), (n, d, d))
    covariates = [each, arm[:, None, None] * each, baseline[:, None, None] * np.ones((d, 1))]
    return rows, np.concatenate(covariates, axis=2)


def test_a_small_trial_with_two_maxima_gets_the_higher():
    rows, design = small_trial()
    model = models.compound_symmetry(heterogeneous=True, mean=mvn.Linear(design))
    fit = mvn.fit(rows, model)
    assert fit.log_likelihood == pytest.approx(-495.6892, abs=1e-4)  # as R's mmrm finds
    assert mvn.fit(rows, model, starts=1).log_likelihood < fit.log_likelihood - 0.3


def test_data_that_leave_no_doubt_get_one_start():
    assert not mvn.fit(autoregressive(27, 4, 0.6), models.ar1()).maxima
