import json

import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from tests.support import assert_close, dataset, expected, shared_path

ROWS = autoregressive(200, 3, 0.6)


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
