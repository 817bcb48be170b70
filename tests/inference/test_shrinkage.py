import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.covariance import OAS, ShrunkCovariance

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from mvn_jax.sklearn import GaussianMLE
from tests.inference.oracles import NAMES, family, largest_slope, shrunk_objective
from tests.support import assert_close, observed_logpdf

WIDE = np.maximum(autoregressive(8, 20, 0.8) * np.arange(20), 0)  # its first unit is dead
ROWS = autoregressive(40, 4, 0.6) * [1, 2, 1, 3] + 5
GAPPY, WEIGHTS = with_gaps(ROWS, 0.2), np.arange(40) % 3 / 2
SPHERE = np.concatenate([np.eye(4), -np.eye(4)]) + 3  # for which OAS chooses the strength one


@pytest.mark.parametrize("rows", [WIDE, ROWS, SPHERE])
@pytest.mark.parametrize("strength", [0.1, "oas"])
def test_complete_rows_agree_with_scikit_learn(rows, strength):
    wanted = (OAS() if strength == "oas" else ShrunkCovariance(shrinkage=strength)).fit(rows)
    stream = iter([rows[:3], rows[3:]])
    for found in (mvn.closed_form(stream, strength), mvn.fit(rows, shrinkage=strength)):
        np.testing.assert_allclose(found.mean, wanted.location_, atol=1e-12)
        np.testing.assert_allclose(found.cov, wanted.covariance_, atol=1e-9)
    assert found.shrinkage == pytest.approx(getattr(wanted, "shrinkage_", strength))
    assert found.log_likelihood == pytest.approx(len(rows) * wanted.score(rows))


def test_the_estimator_stands_in_for_oas():
    found, wanted = GaussianMLE(shrinkage="oas").fit(WIDE), OAS().fit(WIDE)
    assert found.shrinkage_ == pytest.approx(wanted.shrinkage_)
    assert_close(found.mahalanobis(WIDE + 1), wanted.mahalanobis(WIDE + 1), 1e-8)


def test_a_structure_on_wide_rows_has_the_strength_and_the_variances_of_oas():
    wanted, fit = OAS().fit(WIDE), mvn.fit(WIDE, mvn.models.diagonal(), shrinkage="oas")
    assert_close(fit.params["variances"], np.diag(wanted.covariance_), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_objective_is_stationary_with_gaps_and_weights(name):
    model, covariance = family(name)
    fit = mvn.fit(GAPPY, model, weights=WEIGHTS, shrinkage=0.3)

    def objective(params):
        return shrunk_objective(GAPPY, WEIGHTS, 0.3, params["mean"], covariance(params))

    assert largest_slope(objective, fit.params) < 1e-5
    assert fit.log_likelihood == pytest.approx(WEIGHTS @ observed_logpdf(GAPPY, fit.mean, fit.cov))
    report = mvn.verify(GAPPY, fit, weights=WEIGHTS)
    assert report.verdict == "local maximum"
    assert all(check.passed for check in report.checks)


def test_the_target_of_a_known_mean_is_about_the_columns_own():
    fit = mvn.fit(ROWS, mvn.models.unstructured(mean=0), shrinkage=0.25)
    assert_close(
        fit.cov, 0.75 * ROWS.T @ ROWS / 40 + 0.25 * ROWS.var(axis=0).mean() * np.eye(4), 1e-9
    )


def test_verify_finds_the_global_maximum_and_a_wrong_term(monkeypatch):
    fit = mvn.fit(WIDE, shrinkage=0.2)
    report = mvn.verify(WIDE, fit)
    assert report.verdict == "global maximum"
    assert report.literal.distance < 1e-8

    monkeypatch.setattr("mvn_jax.models._objectives.average_variance", lambda data: np.float64(2))
    wrong = mvn.fit(GAPPY, weights=WEIGHTS, shrinkage=0.3)
    assert mvn.verify(GAPPY, wrong, weights=WEIGHTS).verdict == "not verified"


@pytest.mark.parametrize("strength", [0.0, 0.3])
def test_the_closed_form_has_a_derivative_in_the_strength(strength, x64):
    cov = np.cov(ROWS.T, bias=True)
    slope = jax.jit(jax.jacrev(lambda s: mvn.closed_form(ROWS, s).cov))(strength)
    assert_close(slope, np.trace(cov) / 4 * np.eye(4) - cov, 1e-12)


@pytest.mark.slow
def test_a_fit_has_derivatives_in_the_strength_and_the_rows(x64):
    mask = ~np.isnan(GAPPY)

    def held_out(strength, unit):
        rows = ROWS * jnp.array([1, 1, 1, unit])
        fit = mvn.fit(rows, mvn.models.ar1(), mask=mask, shrinkage=strength)
        return fit.gaussian.logpdf(ROWS[::2]).sum() + fit.log_likelihood

    point, steps = np.array([0.3, 1.0]), 1e-5 * np.eye(2)
    wanted = [(held_out(*(point + step)) - held_out(*(point - step))) / 2e-5 for step in steps]
    np.testing.assert_allclose(jax.jit(jax.grad(held_out, (0, 1)))(*point), wanted, 1e-5)


def test_under_jit_a_strength_out_of_range_gives_nan():
    estimate = jax.jit(jax.vmap(lambda s: mvn.closed_form(jnp.asarray(WIDE), s).cov))
    covs = estimate(jnp.array([0.1, 0, 1, -0.1]))
    np.testing.assert_allclose(covs[0], ShrunkCovariance().fit(WIDE).covariance_, 1e-4, 1e-4)
    assert np.isnan(covs[1:]).all()


def test_no_maximum_names_shrinkage_where_it_helps():
    for call in (mvn.closed_form, mvn.fit):
        for rows in (WIDE, WIDE[:, :3]):
            with pytest.raises(mvn.NoMaximumError, match="shrinkage=0.1"):
                call(rows)
        for strength in (0, 0.1, "oas"):
            with pytest.raises(mvn.NoMaximumError, match="constant.*out$"):
                call(np.ones((5, 2)), shrinkage=strength)


def test_what_shrinkage_cannot_do_is_refused():
    fit = mvn.fit(ROWS, shrinkage=0.1)
    assert "with shrinkage 0.1" in str(fit)
    linear = mvn.models.diagonal(mean=mvn.Linear(WEIGHTS))
    for call, message in [
        (lambda: fit.aic, "AIC and BIC do not hold after shrinkage"),
        (lambda: fit.bic, "AIC and BIC do not hold after shrinkage"),
        (lambda: mvn.standard_errors(ROWS, fit), "errors do not hold after shrinkage"),
        (lambda: mvn.compare(fit, fit), "tests do not hold after shrinkage"),
        (lambda: mvn.fit(GAPPY, shrinkage="oas"), "for complete rows"),
        (lambda: mvn.fit(ROWS, linear, shrinkage=0.1), "free or a known mean"),
        (lambda: mvn.fit(ROWS, shrinkage=0.1, reml=True), "cannot be combined"),
        *[
            (lambda s=s: mvn.closed_form(ROWS, s), "must be a number")
            for s in (1, np.nan, "lw", None)
        ],
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_traced_fit_in_tiny_units_stays_in_the_range_of_float32():
    rows, model = np.random.default_rng(0).normal(size=(50, 3)), mvn.models.ar1(heterogeneous=True)
    traced = jax.jit(lambda rows: mvn.fit(rows, model, shrinkage=0.2).sd)
    assert_close(traced(1e-11 * rows), 1e-11 * mvn.fit(rows, model, shrinkage=0.2).sd, 1e-4)
