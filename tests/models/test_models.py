import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize

import mvn_jax as mvn
from benchmarks.data import autoregressive, factor_rows, sample, with_gaps
from tests.support import assert_close, dataset, expected, observed_logpdf, shared_path

PATTERN = np.repeat(np.eye(3, dtype=bool), 3, axis=0)
AGES = np.array([8.0, 10, 12, 14])
LAGS = np.abs(np.subtract.outer(range(4), range(4)))
ROWS = autoregressive(200, 4, 0.6)


def units(d):
    return [np.ones(d), np.random.default_rng(0).permutation(np.geomspace(1e-3, 1e3, d))]


def in_lavaan_order(params):
    loadings, factors = params["loadings"][PATTERN].reshape(3, 3), params["factor_cov"]
    return np.concatenate(
        [
            loadings[:, 1:].ravel(),
            params["unique_variances"],
            factors[np.tril_indices(3)],
        ]
    )


@pytest.mark.parametrize("unit", units(9))
def test_holzinger_swineford(unit):
    rows, wanted = (
        dataset("holzinger_swineford") * unit,
        expected("holzinger_swineford")["models"]["cfa_3_factor"]["computed"],
    )
    fit = mvn.fit(rows, mvn.models.factor(PATTERN))
    assert fit.log_likelihood + 301 * np.log(unit).sum() == pytest.approx(
        wanted["loglik"], abs=1e-7
    )
    test = mvn.compare(fit, mvn.fit(rows))
    assert test == (pytest.approx(wanted["chi2"]), 24, pytest.approx(8.503e-9, rel=1e-3))
    markers = unit[::3]
    scale = in_lavaan_order(
        {
            "loadings": np.outer(unit, 1 / markers),
            "factor_cov": np.outer(markers, markers),
            "unique_variances": unit**2,
        }
    )
    np.testing.assert_allclose(in_lavaan_order(fit.params) / scale, wanted["estimates"], rtol=1e-7)
    errors = mvn.standard_errors(rows, fit, "expected")
    np.testing.assert_allclose(
        in_lavaan_order(errors.params) / scale, wanted["se_expected_info"], rtol=1e-7
    )
    assert (fit.aic, fit.bic) == pytest.approx(
        (60 - 2 * fit.log_likelihood, 30 * np.log(301) - 2 * fit.log_likelihood)
    )


def lavaan_style(params):
    loadings = PATTERN * jnp.column_stack([jnp.ones(3), params["loadings"]]).reshape(9, 1)
    half = jnp.zeros((3, 3)).at[np.tril_indices(3)].set(params["factors"])
    return params["mean"], loadings @ (half + jnp.tril(half, -1).T) @ loadings.T + jnp.diag(
        params["unique"]
    )


@pytest.mark.parametrize("unit", [*units(9), np.full(9, 1e3), np.full(9, 1e-3)])
def test_a_model_of_ones_own_from_a_start_in_the_wrong_units(unit):
    init = {
        "mean": np.zeros(9),
        "loadings": np.ones((3, 2)),
        "factors": np.eye(3)[np.tril_indices(3)],
        "unique": np.ones(9),
    }
    fit = mvn.fit(dataset("holzinger_swineford") * unit, mvn.Model(lavaan_style, init))
    assert fit.log_likelihood + 301 * np.log(unit).sum() == pytest.approx(
        -3737.744926626107, abs=1e-7
    )
    assert jax.tree.map(np.shape, fit.params) == jax.tree.map(np.shape, init)


STRUCTURES = {
    "unstructured": (
        lambda raw: mvn.to_scale_tril(raw) @ mvn.to_scale_tril(raw).T,
        lambda: jnp.zeros(10),
    ),
    "compound_symmetry": (
        lambda p: p[0] * jnp.where(LAGS == 0, 1, p[1]),
        lambda: jnp.array([1.0, 0.0]),
    ),
    "ar1": (lambda p: jnp.exp(p[0]) * jnp.tanh(p[1]) ** LAGS, lambda: jnp.array([0.0, 0.1])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRUCTURES)
def test_orthodont_with_a_line_per_sex(name):
    male = (pd.read_csv(shared_path("orthodont_wide.csv")).Sex == "Male").to_numpy()[:, None]
    wanted, (structure, init) = (
        expected("orthodont_wide")["models"][f"line_per_sex_{name}"]["computed"],
        STRUCTURES[name],
    )

    def build(params):
        beta, shape = params
        shape = (
            jnp.zeros((4, 4)).at[np.tril_indices(4)].set(shape) if name == "unstructured" else shape
        )
        return jnp.where(male, beta[0] + beta[1] * AGES, beta[2] + beta[3] * AGES), structure(shape)

    for unit in (1, 1e-3, 1e3):
        rows = unit * dataset("orthodont_wide")
        fit = mvn.fit(rows, mvn.Model(build, (jnp.zeros(4), init())))
        assert fit.log_likelihood + 108 * np.log(unit) == pytest.approx(wanted["loglik"], abs=1e-7)
        np.testing.assert_allclose(fit.params[0] / unit, wanted["beta"], rtol=1e-7)
        errors = mvn.standard_errors(rows, fit, "expected")
        np.testing.assert_allclose(
            errors.params[0] / unit, wanted["se_beta_expected_info"], rtol=1e-7
        )
        assert fit.n_parameters == wanted["n_parameters"]


@pytest.mark.parametrize("unit", units(5))
def test_the_marks_butterfly(unit):
    rows, wanted = dataset("marks") * unit, expected("marks")["models"]["butterfly"]["computed"]
    adjacency = np.array(wanted["precision"]) != 0
    fit = mvn.fit(rows, mvn.models.graphical(adjacency))
    assert mvn.compare(fit, mvn.fit(rows))[:2] == (pytest.approx(wanted["deviance"], abs=1e-8), 4)
    np.testing.assert_allclose(
        fit.params["precision"] * np.outer(unit, unit), wanted["precision"], rtol=1e-8
    )


@pytest.mark.parametrize(
    ("model", "cov", "start"),
    [
        (mvn.models.diagonal, np.diag, np.ones(4)),
        (mvn.models.isotropic, lambda p: p[0] * np.eye(4), [1.0]),
        (mvn.models.compound_symmetry, lambda p: p[0] * np.where(LAGS, p[1], 1), [1.0, 0.4]),
        (mvn.models.ar1, lambda p: p[0] * p[1] ** LAGS, [1.0, 0.5]),
    ],
)
def test_built_in_models_match_scipy_with_gaps_weights_and_a_known_mean(model, cov, start):
    rows, weights, mean = with_gaps(ROWS[:30], 0.2), 1 + np.arange(30) % 2, np.full(4, 0.1)
    best = scipy.optimize.minimize(
        lambda p: -weights @ observed_logpdf(rows, mean, cov(p)),
        start,
        method="SLSQP",
        tol=1e-12,
        bounds=[
            (0.05, 0.95 if index == 1 and len(start) == 2 else 9) for index in range(len(start))
        ],
    )
    fit = mvn.fit(rows, model(mean=mean), weights=weights)
    assert_close((fit.mean, fit.cov, fit.log_likelihood), (mean, cov(best.x), -best.fun), 1e-5)
    assert fit.n_parameters == len(start)


def test_unstructured_with_a_known_mean():
    for mean in (np.full(4, 0.3), 0.3, ROWS[::-1]):
        fit = mvn.fit(ROWS, mvn.models.unstructured(mean=mean))
        assert_close(fit.cov, (ROWS - mean).T @ (ROWS - mean) / 200, 1e-9)
        assert fit.n_parameters == 10
        assert mvn.verify(ROWS, fit).verdict == "local maximum"
    assert mvn.fit(ROWS[:4], mvn.models.unstructured(mean=0)).converged


def test_models_fit_more_columns_than_rows():
    from sklearn.decomposition import FactorAnalysis

    rows = factor_rows(30, np.random.default_rng(1).standard_normal((50, 2)), 0)
    assert_close(np.diag(mvn.fit(rows, mvn.models.diagonal()).cov), rows.var(axis=0), 1e-9)
    fit, peer = (
        mvn.fit(rows, mvn.models.factor(2)),
        FactorAnalysis(2, tol=1e-10, svd_method="lapack").fit(rows),
    )
    assert_close(fit.cov, peer.get_covariance(), 1e-4)
    assert mvn.verify(rows, fit).verdict == "local maximum"
    loadings = fit.params["loadings"]
    assert_close(loadings @ loadings.T + np.diag(fit.params["unique_variances"]), fit.cov, 1e-12)


def test_regression_on_nearly_collinear_covariates_with_gaps():
    years = np.linspace(1990, 2020, 200)
    design = np.column_stack([np.ones(200), years, years**2])
    rows = with_gaps(ROWS[:, :2] + (years[:, None] - 2000) ** 2 / 50, [0, 0.3])
    fit = mvn.fit(
        rows, mvn.Model(lambda p: (design @ p[0], jnp.diag(p[1])), (np.zeros((3, 2)), np.ones(2)))
    )
    for column, seen in enumerate(~np.isnan(rows.T)):
        assert_close(
            fit.mean[:, column],
            np.polynomial.Polynomial.fit(years[seen], rows[seen, column], 2)(years),
            1e-7,
        )
    assert mvn.verify(rows, fit).verdict == "local maximum"


def test_a_model_that_is_not_identified_is_flat():
    model = mvn.Model(
        lambda p: (p["mean"], (p["a"] + p["b"] ** 2) * jnp.eye(4)),
        {"a": 1, "b": 1, "mean": np.zeros(4)},
    )
    fit = mvn.fit(ROWS, model)
    report = mvn.verify(ROWS, fit)
    assert (report.verdict, report.flat_parameters) == ("flat", ("a", "b"))
    with pytest.raises(ValueError, match="verdict is 'flat'"):
        mvn.standard_errors(ROWS, fit)


def one_factor(params):
    return np.zeros(3), jnp.outer(params["loadings"], params["loadings"]) + jnp.diag(
        jnp.exp(params["log_unique"])
    )


def test_a_heywood_case_is_named():
    summary = mvn.Summary.from_moments(
        100, np.zeros(3), [[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]], columns="abc"
    )
    fit = mvn.fit(summary, mvn.models.factor(1))
    assert fit.zero_variances == mvn.verify(summary, fit).zero_variances == ("a",)
    assert "zero for a" in str(fit)
    own = mvn.fit(
        summary, mvn.Model(one_factor, {"loadings": np.ones(3), "log_unique": np.zeros(3)})
    )
    assert own.zero_variances == ("log_unique[0]",)
    assert_close(own.cov, fit.cov, 1e-8)


def test_a_model_leaves_the_saddle_at_zero_loadings():
    model, rows = (
        mvn.Model(one_factor, {"loadings": np.zeros(3), "log_unique": np.zeros(3)}),
        ROWS[:, :3],
    )
    assert_close(mvn.fit(rows, model).cov, rows.T @ rows / 200, 1e-8)  # the model is saturated
    assert_close(jax.jit(lambda x: mvn.fit(x, model).cov)(rows), rows.T @ rows / 200, 1e-4)


def test_a_step_out_of_the_positive_definite_is_shortened():
    model = mvn.Model(lambda p: (np.zeros(4), p[0] * jnp.eye(4)), [100.0])
    fit = mvn.fit(
        ROWS, model, optimizer=optax.sgd(optax.piecewise_constant_schedule(50.0, {1: 0.01}))
    )
    assert fit.params[0] == pytest.approx((ROWS**2).mean())
    with pytest.raises(mvn.ConvergenceError, match="at the start"):
        mvn.fit(ROWS, model, init=[-1.0])


@pytest.mark.slow
def test_models_under_vmap_and_without_compiling_again(compilations):
    wanted = mvn.fit(ROWS, mvn.models.ar1())
    compilations.clear()
    mvn.fit(2 * ROWS[:99], mvn.models.ar1())
    assert compilations == []
    fits = jax.vmap(lambda x: mvn.fit(x, mvn.models.ar1()))(jnp.stack([ROWS, 2 * ROWS]))
    assert_close(fits.params["rho"], np.full(2, wanted.params["rho"]), 1e-4)


def test_bad_models_are_named():
    with pytest.raises(ValueError, match=r"the model gives \(3,\)"):
        mvn.fit(ROWS, mvn.Model(lambda p: (p, jnp.eye(4)), np.zeros(3)))
    with pytest.raises(ValueError, match="9 rows, but the data have 4"):
        mvn.fit(ROWS, mvn.models.factor(PATTERN))
    with pytest.raises(ValueError, match="symmetric"):
        mvn.models.graphical(np.tri(4))
    with pytest.raises(mvn.NoMaximumError, match="column 1 is constant"):
        mvn.fit(ROWS * [1, 0, 1, 1], mvn.models.diagonal())
    with pytest.raises(mvn.NoMaximumError, match="singular"):
        mvn.fit(sample(50, 1) * np.ones(4), mvn.models.compound_symmetry())


def test_a_model_sees_its_covariates_as_they_are_at_each_fit(compilations):
    dose = np.linspace(0, 5, 200)[:, None] * np.ones(4)
    rows, model = ROWS + dose, mvn.Model(lambda p: (p[0] * dose, p[1] * jnp.eye(4)), [1.0, 1.0])
    first = mvn.fit(rows, model)
    dose *= 1.25
    compilations.clear()
    assert mvn.fit(rows, model, init=first).params[0] == pytest.approx(first.params[0] / 1.25)
    assert compilations == []
    assert mvn.verify(rows, first).verdict == "local maximum"


def test_too_many_factors_are_flat():
    for seed in range(6):
        rows = sample(100, 3, seed=seed)
        assert mvn.verify(rows, mvn.fit(rows, mvn.models.factor(2))).verdict == "flat"


@pytest.mark.parametrize(("d", "rho"), [(3, 1 - 1e-5), (45, 0.9)])
def test_a_strongly_correlated_chain(d, rho):
    rows, lags = autoregressive(500, d, rho), np.abs(np.subtract.outer(range(d), range(d)))
    fit = mvn.fit(rows, mvn.models.graphical(lags == 1), max_steps=100)
    assert_close(fit.cov[lags <= 1], np.cov(rows.T, bias=True)[lags <= 1], 1e-7)


def test_models_and_fits_pickle():
    rows = ROWS[:, :3]
    for model in (
        mvn.models.ar1(mean=0),
        mvn.Model(one_factor, {"loadings": np.ones(3), "log_unique": np.zeros(3)}),
    ):
        fit = pickle.loads(pickle.dumps(mvn.fit(rows, pickle.loads(pickle.dumps(model)))))
        assert mvn.verify(rows, fit).verdict == "local maximum"


def test_the_labels_of_a_model_are_matched():
    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    assert_close(
        mvn.fit(frame, mvn.models.unstructured(mean=frame.mean()[::-1])).cov,
        np.cov(ROWS.T, bias=True),
        1e-9,
    )
    chain = pd.DataFrame(LAGS == 1, frame.columns, frame.columns).iloc[[2, 0, 3, 1], [1, 0, 2, 3]]
    precision = mvn.fit(frame, mvn.models.graphical(chain)).params["precision"]
    assert ((precision != 0) == (LAGS <= 1)).all()
    with pytest.raises(ValueError, match="expected the columns"):
        mvn.fit(frame, mvn.models.diagonal(mean=frame.mean().rename({"a": "z"})))
    with pytest.raises(ValueError, match="another order"):
        mvn.fit(frame, mvn.models.diagonal(mean=frame[::-1] / 2))


def test_a_constant_column_is_named_for_any_model():
    model = mvn.Model(lambda p: (p[0], jnp.diag(jnp.exp(p[1]))), (np.zeros(2), np.zeros(2)))
    with pytest.raises(mvn.NoMaximumError, match="column 1 is constant"):
        mvn.fit(ROWS[:, :2] * [1, 0] + 3, model)


def test_a_regression_of_one_column():
    covariate, response = ROWS[:, 0].copy(), ROWS[:, 1]
    model = mvn.Model(lambda p: (p[0] + p[1] * covariate, p[2]), np.array([0.0, 0.0, 1.0]))
    slope, intercept = np.polyfit(covariate, response, 1)
    variance = np.var(response - slope * covariate)
    assert_close(mvn.fit(response, model).params, np.array([intercept, slope, variance]), 1e-8)
    covariate[7] = np.nan
    with pytest.raises(mvn.ConvergenceError, match="row index 7. If a covariate"):
        mvn.fit(response, model)
