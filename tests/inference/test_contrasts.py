"""Joint covariances, Wald tests, and the printed table."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mvn_jax as mvn
from benchmarks.data import autoregressive
from tests.support import assert_close

ROWS = autoregressive(200, 3, 0.6)
DESIGN = np.random.default_rng(1).normal(size=(200, 2))


def differences(params):
    return jnp.diff(params["mean"])


def printed(errors):
    lines = (re.split(r"\s{2,}", line) for line in str(errors).splitlines()[1:])
    return {name: cells for name, *cells in lines}


def errors_of(model, rows=ROWS):
    return mvn.standard_errors(rows, mvn.fit(rows, model))


def hotelling(rows):
    steps = np.diff(rows)
    cov = np.cov(steps.T, bias=True) / len(rows)
    return cov, steps.mean(axis=0) @ np.linalg.solve(cov, steps.mean(axis=0))


@pytest.mark.parametrize("unit", [1, 1e-100])
def test_the_wald_test_of_equal_means_is_hotellings(unit):
    errors, (cov, statistic) = errors_of(None, ROWS * unit), hotelling(ROWS)
    assert_close(errors.covariance(differences), cov * unit**2, 1e-9)
    assert errors.test(differences) == pytest.approx((statistic, 2, stats.chi2.sf(statistic, 2)))


@pytest.mark.slow
def test_a_wald_test_under_jit():
    test = jax.jit(lambda rows: errors_of(None, rows).test(differences))(ROWS)
    statistic = hotelling(ROWS)[1]
    np.testing.assert_allclose(test, (statistic, 2, stats.chi2.sf(statistic, 2)), 1e-3)


def test_values_that_follow_from_each_other_are_refused():
    errors = errors_of(None)
    for function in [lambda p: p["cov"], lambda p: p["mean"] - p["mean"].mean(), lambda p: 0.0]:
        with pytest.raises(ValueError, match="singular covariance"):
            errors.test(function)


def test_a_printed_index_is_that_of_the_array():
    errors = errors_of(mvn.models.toeplitz(mean=mvn.Linear(DESIGN, intercept=True)))
    table, params = printed(errors), errors.fit.params
    wanted = {
        "coefficients[intercept, 2]": params["coefficients"][0, 2],
        "coefficients[1, 0]": params["coefficients"][1, 0],
        "coefficients[2, 1]": params["coefficients"][2, 1],
        "rho[0]": params["rho"][0],
    }
    assert {name: float(table[name][0]) for name in wanted} == pytest.approx(wanted)


def test_coefficients_have_names_and_tests():
    rows = ROWS + 100
    for mean in [
        mvn.Linear(pd.DataFrame(DESIGN, columns=["age", 1]), intercept=True),
        mvn.Linear(DESIGN, intercept=True, names=["age", "1"]),
    ]:
        table = printed(errors_of(mvn.models.unstructured(mean=mean), rows))
        estimate, error, _, _, z, p = map(float, table["coefficients['1', 0]"])
        assert (z, p) == pytest.approx((estimate / error, 2 * stats.norm.sf(abs(z))), abs=1e-3)
        assert table["coefficients[intercept, 0]"][-1] == "<1e-300"
    with pytest.raises(ValueError, match="3 names were given for the 2 covariates"):
        mvn.Linear(DESIGN, intercept=True, names=["intercept", "age", "dose"])


def test_intervals_stay_within_the_range():
    estimate, error, low, high = map(float, printed(errors_of(None, ROWS[:4]))["cov[0, 0]"])
    assert estimate - 1.96 * error < 0 < low
    assert (low, high) == pytest.approx(estimate * np.exp([-1.385904, 1.385904]))


def test_a_tiny_p_is_not_printed_as_zero():
    assert str(errors_of(None, ROWS + 100).test(lambda p: p["mean"])).endswith("p < 1e-300")


def test_markers_choose_the_loading_that_is_one():
    first, last = (
        mvn.fit(ROWS, mvn.models.factor(np.ones((3, 1)), markers=markers)).params["loadings"]
        for markers in (None, [2])
    )
    assert_close(last, first / first[2], 1e-7)
    with pytest.raises(ValueError, match="markers must give"):
        mvn.models.factor(np.eye(2), markers=[0, 0])


def test_the_zero_means_of_a_matrix_are_no_parameters(tmp_path):
    (path := tmp_path / "matrix.csv").write_text("a,b,c,d\n1\n.5,1\n.4,.45,1\n.35,.3,.4,1\n")
    table = mvn.read(path, n=100)
    factor, free = mvn.fit(table, mvn.models.factor(1)), mvn.fit(table)
    regression = mvn.fit(table, mvn.models.unstructured(mean=mvn.Linear(["a"], intercept=True)))
    assert [fit.n_parameters for fit in (factor, free, regression)] == [8, 10, 9]
    assert factor.test.df == mvn.compare(factor, free).df == 2
    assert mvn.verify(table, free).verdict == "global maximum"
    for fit in (free, regression):
        assert not re.search("mean|intercept", str(mvn.standard_errors(table, fit)))
