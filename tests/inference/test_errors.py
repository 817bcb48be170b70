import json

import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from tests.support import assert_close, dataset, expected, shared_path

ROWS = autoregressive(200, 3, 0.6)
TIMES = np.c_[np.ones(4), range(4)]
GROWTH = np.stack([np.c_[np.ones(4), np.full(4, row % 2), range(4)] for row in range(40)])


@pytest.mark.parametrize("name", ["cholesterol", "airquality"])
@pytest.mark.parametrize("rescale", [False, True])
def test_observed_information(name, rescale):
    rows, wanted = dataset(name), expected(name)["computed"]
    unit = np.geomspace(1e-3, 1e3, rows.shape[1]) ** rescale
    errors = mvn.standard_errors(rows * unit, mvn.fit(rows * unit))
    np.testing.assert_allclose(errors.mean / unit, wanted["se_mean_observed_info"], rtol=1e-8)
    np.testing.assert_allclose(
        errors.cov / np.outer(unit, unit), wanted["se_cov_observed_info"], rtol=1e-8
    )


def test_the_formula_for_complete_data_agrees_with_autodiff():
    saturated = mvn.fit(ROWS, mvn.models.graphical(np.ones((3, 3))))
    for information in ("observed", "expected"):
        found = mvn.standard_errors(ROWS, mvn.fit(ROWS), information)
        assert_close(found[:2], mvn.standard_errors(ROWS, saturated, information)[:2], 1e-8)


def test_expected_information_with_gaps_and_weights():
    rows, weights = with_gaps(ROWS, 0.3), np.arange(200) % 3
    fit = mvn.fit(rows, weights=weights)
    information = np.zeros((3, 3))
    for seen in (~np.isnan(rows)).repeat(weights, axis=0):
        information[np.ix_(seen, seen)] += np.linalg.inv(fit.cov[np.ix_(seen, seen)])
    errors = mvn.standard_errors(rows, fit, "expected", weights=weights)
    assert_close(errors.mean, np.sqrt(np.diag(np.linalg.inv(information))), 1e-9)
    with pytest.raises(ValueError, match="not stationary"):
        mvn.standard_errors(rows, fit)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("model", "share"), [(mvn.models.ar1(), 0), (None, 0.1)])
def test_95_percent_intervals_cover(model, share):
    truth = (np.zeros(3), 0.6 ** np.abs(np.subtract.outer(range(3), range(3))))
    covered = []
    for seed in range(300):
        rows = with_gaps(autoregressive(400, 3, 0.6, seed), share, seed + 1000)
        fit = mvn.fit(rows, model)
        errors = mvn.standard_errors(rows, fit)
        covered.append(
            [
                *(abs(fit.mean - truth[0]) < 1.96 * errors.mean),
                *(abs(fit.cov - truth[1]) < 1.96 * errors.cov)[0],
            ]
        )
    assert np.abs(np.mean(covered, axis=0) - 0.95).max() < 3 * np.sqrt(0.95 * 0.05 / 300)


def test_compare_refuses_what_is_no_test():
    full, restricted = mvn.fit(ROWS), mvn.fit(ROWS, mvn.models.ar1())
    for pair, message in [
        ((full, restricted), "fewer parameters"),
        ((restricted, mvn.fit(ROWS + 0.01)), "not of the same data"),
        ((restricted, mvn.fit(ROWS[:100])), "not of the same data"),
        ((restricted, mvn.fit(ROWS, mvn.models.diagonal())), "not contained"),
        ((restricted, mvn.fit(ROWS, max_steps=0, throw=False)), "did not converge"),
    ]:
        with pytest.raises(ValueError, match=message):
            mvn.compare(*pair)


def test_sandwich_errors_against_the_moments_of_skewed_rows():
    rows = np.exp(ROWS)
    errors, centred = mvn.standard_errors(rows, mvn.fit(rows), "sandwich"), rows - rows.mean(axis=0)
    products = centred[:, :, None] * centred[:, None]
    assert_close(errors[:2], (rows.std(axis=0) / 200**0.5, products.std(axis=0) / 200**0.5), 1e-8)


def test_the_sandwich_errors_of_lavaan():
    wanted = json.loads(shared_path("inference.json").read_text())["holzinger_swineford"]
    rows, model = dataset("holzinger_swineford"), mvn.models.factor(np.eye(3).repeat(3, axis=0))
    errors = mvn.standard_errors(rows, mvn.fit(rows, model), "sandwich")
    loadings = np.array(list(wanted["sandwich_se_of_loadings"].values()))
    assert_close(errors.params["loadings"].sum(axis=1), loadings, 1e-5)


def growth_curve(params):
    root = TIMES @ mvn.to_scale_tril(params["G"])
    return GROWTH @ params["b"], root @ root.T + jnp.exp(params["s"]) * jnp.eye(4)


@pytest.mark.slow
def test_a_slope_variance_at_zero_leaves_the_errors_of_least_squares():
    random = np.random.default_rng(1)
    rows = GROWTH @ [5, 1, 0.5] + random.normal(size=(40, 1)) + random.normal(size=(40, 4))
    fit = mvn.fit(rows, mvn.Model(growth_curve, {"b": np.zeros(3), "G": np.zeros((2, 2)), "s": 0}))
    assert fit.zero_variances == ("G[1, 1]",)
    errors = mvn.standard_errors(rows, fit, "expected")
    information = np.einsum("nip,ij,njq->pq", GROWTH, np.linalg.inv(fit.cov), GROWTH)
    assert_close(errors.covariance(lambda p: p["b"]), np.linalg.inv(information), 1e-8)
    assert np.isnan(errors.params["G"]).tolist() == [[False, True], [False, True]]
    with pytest.raises(ValueError, match="boundary"):
        errors.test(lambda p: p["G"][1, 1])


@pytest.mark.parametrize("information", ["observed", "expected"])
def test_a_heywood_case_has_the_errors_of_the_regression_that_it_is(information):
    """Without noise, the first column is the factor, and the others are regressed on it."""
    cov = [[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]
    summary = mvn.Summary.from_moments(100, np.zeros(3), cov)
    fit = mvn.fit(summary, mvn.models.factor(np.ones((3, 1))))
    errors = mvn.standard_errors(summary, fit, information)
    np.testing.assert_allclose(errors.params["loadings"][:, 0], [0, 0.06, 0.06], 1e-7)
    wanted = np.array([np.nan, 0.36, 0.36]) * (2 / 100) ** 0.5
    np.testing.assert_allclose(errors.params["unique_variances"], wanted, 1e-7)
    assert "At a boundary" in str(errors)


def test_a_sandwich_is_refused_without_enough_rows():
    series = autoregressive(3, 60, 0.7)
    with pytest.raises(ValueError, match="too few rows"):
        mvn.standard_errors(series[:2], mvn.fit(series[:2], mvn.models.ar1(mean=0)), "sandwich")
    prepared = mvn.prepare(ROWS)
    with pytest.raises(ValueError, match="the data themselves"):
        mvn.standard_errors(prepared, mvn.fit(prepared), "sandwich")


def test_a_group_of_one_has_no_sandwich_error():
    groups = np.eye(2)[[0] + [1] * 199]
    fit = mvn.fit(ROWS, mvn.models.unstructured(mean=mvn.Linear(groups)))
    alone, others = mvn.standard_errors(ROWS, fit, "sandwich").params["coefficients"]
    assert np.isnan(alone).all()
    assert_close(others, ROWS[1:].std(axis=0) / 199**0.5, 1e-8)
