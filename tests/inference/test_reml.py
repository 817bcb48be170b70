import json

import jax
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from mvn_jax._data import restriction
from tests.inference.oracles import NAMES, family, largest_slope, restricted
from tests.support import assert_close, lung_trial, shared_path

RANDOM = np.random.default_rng(2)
ROWS = autoregressive(30, 4, 0.6) + 5
GAPPY, COUNTS = with_gaps(ROWS, 0.15), 1 + np.arange(30) % 2
SHARED, CELLS = RANDOM.normal(size=(30, 1)) * 7 + 3, RANDOM.normal(size=(30, 4, 2)) * [1, 9]


def for_each_cell(shared):
    return np.stack([np.kron(row, np.eye(4)) for row in shared])


# Each with its design for each cell.
MEANS = {
    "free": (None, for_each_cell(np.ones((30, 1)))),
    "shared": (mvn.Linear(SHARED, intercept=True), for_each_cell(np.c_[np.ones(30), SHARED])),
    "cells": (mvn.Linear(CELLS, intercept=True), np.dstack([np.ones((30, 4)), CELLS])),
}


def assert_is_the_literal_maximum(rows, name, kind):
    mean, design = MEANS[kind]
    model, covariance = family(name, mean=mean)
    fit = mvn.fit(rows, model, weights=COUNTS, reml=True)
    repeated = rows.repeat(COUNTS, axis=0), design.repeat(COUNTS, axis=0)
    value, coefficients, _ = restricted(*repeated, fit.cov)
    assert fit.log_likelihood == pytest.approx(value, rel=1e-11)
    assert_close(fit.params["coefficients" if mean else "mean"].ravel(), coefficients, 1e-8)
    own = {key: part for key, part in fit.params.items() if key not in ("mean", "coefficients")}
    assert largest_slope(lambda params: restricted(*repeated, covariance(params))[0], own) < 1e-5
    report = mvn.verify(rows, fit, weights=COUNTS)
    assert report.verdict.is_maximum
    assert all(check.passed for check in report.checks)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_covariance_with_gaps_and_weights(name):
    assert_is_the_literal_maximum(GAPPY, name, "cells")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "kind"), [(GAPPY, "free"), (GAPPY, "shared"), (ROWS, "shared"), (ROWS, "cells")]
)
def test_each_mean(rows, kind):
    assert_is_the_literal_maximum(rows, "unstructured", kind)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ar1", "factor"])
def test_a_structure_on_complete_rows(name):
    assert_is_the_literal_maximum(ROWS, name, "cells")


def test_complete_rows_get_the_divisor_n_minus_one():
    fit, cov = mvn.fit(ROWS, reml=True), np.cov(ROWS.T)
    assert_close(fit.cov, cov, 1e-9)
    assert fit.log_likelihood == pytest.approx(restricted(ROWS, MEANS["free"][1], cov)[0])
    assert "by REML" in str(fit)
    assert mvn.verify(ROWS, fit).verdict == "global maximum"
    variances = np.diag(cov)
    wishart = np.sqrt((np.outer(variances, variances) + cov**2) / 29)
    errors = mvn.standard_errors(ROWS, fit)
    assert_close(errors[:2], (np.sqrt(variances / 30), wishart), 1e-8)
    assert_close(errors.of(lambda params: params["cov"]), wishart, 1e-8)


@pytest.mark.parametrize("information", ["observed", "expected"])
def test_a_regression_has_the_textbook_errors(information):
    design, y = np.c_[np.ones(30), SHARED], ROWS[:, 0]
    fit = mvn.fit(y, mvn.models.isotropic(mean=mvn.Linear(design)), reml=True)
    variance = np.linalg.lstsq(design, y)[1][0] / 28
    errors = mvn.standard_errors(y, fit, information)
    wanted = variance * np.linalg.inv(design.T @ design)
    assert_close(errors.covariance(lambda params: params["coefficients"]), wanted, 1e-8)
    assert errors.params["variance"] == pytest.approx(variance * (2 / 28) ** 0.5)


def test_verify_finds_a_wrong_term(monkeypatch):
    def without_weights(rows):
        return restriction.DesignRows(rows.design, np.ones_like(rows.weights), rows.mask)

    shortened = restriction._shortened
    monkeypatch.setattr(restriction, "_shortened", lambda rows: shortened(without_weights(rows)))
    model = mvn.models.unstructured(mean=MEANS["cells"][0])
    fit = mvn.fit(GAPPY, model, weights=COUNTS, reml=True)
    assert mvn.verify(GAPPY, fit, weights=COUNTS).verdict == "not verified"


@pytest.mark.thorough
@pytest.mark.slow
def test_under_jit_and_grad_in_blocks(x64, monkeypatch):
    monkeypatch.setattr(restriction, "_VALUES_IN_A_BLOCK", 128)
    model = mvn.models.ar1(mean=MEANS["cells"][0])

    def rho(weights, mask):
        return mvn.fit(ROWS, model, weights=weights, mask=mask, reml=True).params["rho"]

    mask, step = ~np.isnan(GAPPY), 1e-5 * np.eye(30)[3]
    value, slopes = jax.jit(jax.value_and_grad(rho))(1.0 * COUNTS, mask)
    assert value == pytest.approx(rho(COUNTS, mask), rel=1e-8)
    wanted = (rho(COUNTS + step, mask) - rho(COUNTS - step, mask)) / 2e-5
    assert slopes[3] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.slow
def test_the_trial_of_mmrm():
    wanted = json.loads(shared_path("inference.json").read_text())["fev_long_reml"]
    rows, design, _ = lung_trial()
    mean = mvn.Linear(design, intercept=True)
    for name in ("ar1", "compound_symmetry", "unstructured"):
        fit = mvn.fit(rows, getattr(mvn.models, name)(mean=mean), reml=True)
        assert 0 <= fit.log_likelihood - wanted["log_likelihood"][name] + 1e-8 < 1e-4
        errors = mvn.standard_errors(rows, fit, "expected")
        effect = fit.params["coefficients"][4], errors.params["coefficients"][4]
        assert effect == pytest.approx(tuple(wanted["ARMCDTRT"][name].values()), rel=1e-4)
    statistic = wanted["wald_statistic_of_the_three_interactions"]["unstructured"]
    test = errors.test(lambda params: params["coefficients"][8:])
    assert test[:2] == pytest.approx((statistic, 3), rel=1e-3)


def test_compare_needs_the_same_mean():
    def fit(name, design, reml=True):
        return mvn.fit(ROWS[:, :2], getattr(mvn.models, name)(mean=mvn.Linear(design)), reml=reml)

    small, large = fit("isotropic", SHARED), fit("diagonal", SHARED.copy())
    gain = large.log_likelihood - small.log_likelihood
    assert mvn.compare(small, large)[:2] == pytest.approx((2 * gain, 1))
    with pytest.raises(ValueError, match="different means"):
        mvn.compare(small, fit("diagonal", SHARED[::-1]))
    with pytest.raises(ValueError, match="one fit is by REML"):
        mvn.compare(small, fit("diagonal", SHARED, reml=False))


def test_what_reml_cannot_do_is_refused():
    wide = with_gaps(autoregressive(5, 501, 0.5), 0.01)
    for call, message in [
        (lambda: mvn.fit(ROWS, mvn.models.ar1(mean=0), reml=True), "free or a Linear mean"),
        (lambda: mvn.fit(ROWS, weights=np.full(30, 1 / 30), reml=True), "weights are frequencies"),
        (lambda: mvn.fit(wide, mvn.models.diagonal(), reml=True), "limited to 500 coefficients"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
