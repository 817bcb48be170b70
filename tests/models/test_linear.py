"""Linear means, with the covariances of repeated measures."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import mvn_jax as mvn
from benchmarks.data import autoregressive, trial, with_gaps
from tests.support import assert_close, lung_trial, observed_logpdf, shared_path

DESIGN = np.random.default_rng(0).standard_normal((120, 2))
ROWS = autoregressive(120, 4, 0.6, seed=1) + DESIGN @ np.arange(8).reshape(2, 4) + 5
FRAME = pd.DataFrame(np.c_[ROWS[:, :2], DESIGN, ROWS[:, 2:]], columns=list("abxycd"))
ONES = np.c_[np.ones(120), DESIGN]
COEFFICIENTS = np.linalg.lstsq(ONES, ROWS)[0]
RESIDUALS = ROWS - ONES @ COEFFICIENTS
LAGS = np.abs(np.subtract.outer(range(4), range(4)))


def linear(design, intercept=True, model=mvn.models.unstructured):
    return model(mean=mvn.Linear(design, intercept))


def test_every_route_to_a_regression_agrees_with_least_squares(tmp_path):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    parts = [FRAME[:50], FRAME[50:][list("ydcbax")]]
    for data, model in [
        (ROWS, linear(DESIGN)),
        (ROWS, linear(ONES, False)),
        (iter(np.array_split(ROWS, 7)), linear(DESIGN)),
        (FRAME, linear(["x", "y"])),
        (tmp_path / "rows.parquet", linear(["x", "y"])),
        (mvn.summarize(parts[0]).merge(mvn.summarize(parts[1])), linear(["x", "y"])),
    ]:
        fit = mvn.fit(data, model)
        assert_close(
            (fit.params["coefficients"], fit.cov),
            (COEFFICIENTS, RESIDUALS.T @ RESIDUALS / 120),
            1e-9,
        )
        assert fit.n_parameters == 22
        assert_close(fit.mean, ROWS.mean(axis=0) if fit.columns else ONES @ COEFFICIENTS, 1e-10)
    assert fit.columns == tuple("abcd") and "intercept" in str(fit)
    assert_close(
        mvn.fit(jnp.asarray(ROWS), linear(jnp.asarray(DESIGN))).mean, ONES @ COEFFICIENTS, 1e-5
    )


@pytest.mark.parametrize(("data", "design"), [(ROWS, DESIGN), (FRAME, ["x", "y"])])
def test_errors_of_coefficients_and_contrasts(data, design):
    fit, inverse = mvn.fit(data, linear(design)), np.linalg.inv(ONES.T @ ONES)
    assert all(check.passed for check in mvn.verify(data, fit).checks)
    errors = mvn.standard_errors(data, fit)
    assert_close(
        errors.params["coefficients"], np.sqrt(np.outer(np.diag(inverse), np.diag(fit.cov))), 1e-8
    )
    contrast = errors.of(
        lambda params: {"x - y": params["coefficients"][1, 0] - params["coefficients"][2, 0]}
    )
    assert contrast["x - y"] == pytest.approx(
        np.sqrt(fit.cov[0, 0] * ([0, 1, -1] @ inverse @ [0, 1, -1]))
    )
    white = [np.diag(inverse @ (ONES.T * column**2) @ ONES @ inverse) for column in RESIDUALS.T]
    assert_close(
        mvn.standard_errors(data, fit, "sandwich").params["coefficients"], np.sqrt(white).T, 1e-8
    )


@pytest.mark.parametrize(
    ("model", "cov", "start"),
    [
        (mvn.models.isotropic, lambda p: p[0] * np.eye(4), [1]),
        (mvn.models.toeplitz, lambda p: p[0] * np.r_[1, p[1:]][LAGS], [1, 0.5, 0.3, 0.1]),
        (
            lambda mean: mvn.models.ar1(mean=mean, heterogeneous=True),
            lambda p: np.outer(p[1:], p[1:]) * p[0] ** LAGS,
            [0.5, 1, 1, 1, 1],
        ),
        (
            lambda mean: mvn.models.kronecker(2, 2, mean=mean),
            lambda p: np.kron([[1, p[0]], [p[0], p[1]]], [p[2:4], p[3:]]),
            [0.3, 1, 1, 0.5, 1],
        ),
    ],
)
def test_a_design_for_each_cell_with_dropout_against_scipy(model, cov, start):
    rows, _, _, design = trial(40, 4)
    design = design[..., [0, 4, 8]]
    rows = np.where(rows == rows, design.sum(axis=2) + autoregressive(40, 4, 0.5), np.nan)
    fit = mvn.fit(
        rows, model(mean=mvn.Linear(np.where(rows[..., None] == rows[..., None], design, np.nan)))
    )

    def loss(p):
        return (
            -observed_logpdf(rows, design @ p[:3], cov(p[3:])).sum()
            if np.linalg.eigvalsh(cov(p[3:]))[0] > 1e-3
            else 1e9
        )

    best = scipy.optimize.minimize(
        loss, np.r_[fit.params["coefficients"], start], method="SLSQP", tol=1e-10
    )
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6) and fit.n_parameters == 3 + len(
        start
    )
    assert_close((fit.params["coefficients"], fit.cov), (best.x[:3], cov(best.x[3:])), 1e-3)


def test_impute_takes_the_covariates_of_each_row():
    gaps = FRAME.assign(a=with_gaps(FRAME.a, 0.3))
    by_name, by_array = (
        mvn.fit(gaps, linear(["x", "y"])),
        mvn.fit(gaps[list("abcd")], linear(DESIGN)),
    )
    filled = mvn.impute(gaps[::-1], by_name)
    assert_close(filled.a[::-1].to_numpy(), mvn.impute(gaps, by_array).a.to_numpy(), 1e-8)
    assert mvn.verify(gaps, by_name).verdict == "local maximum"
    with pytest.raises(ValueError, match="another order"):
        mvn.impute(gaps[::-1], by_array)
    with pytest.raises(ValueError, match="covariates are missing"):
        mvn.impute(gaps.assign(x=np.nan), by_name)


def test_a_cubic_in_the_calendar_year():
    years = np.linspace(2015, 2025, 120)
    fit = mvn.fit(ROWS, linear(np.vander(years, 4), False))
    assert_close(fit.mean[:, 0], np.polynomial.Polynomial.fit(years, ROWS[:, 0], 3)(years), 1e-5)
    assert mvn.verify(ROWS, fit).verdict == "local maximum"


@pytest.mark.parametrize(
    ("data", "design", "message"),
    [
        (
            FRAME.assign(z=FRAME.x - FRAME.y / 3),
            ["x", "y", "z"],
            "covariates 'x', 'y', 'z' are collinear",
        ),
        (FRAME.assign(z=0.1), ["x", "z"], "covariate 'z' is constant, and so collinear"),
        (ROWS, np.zeros((120, 4, 1)), "collinear"),
        (FRAME.assign(a=FRAME.x + 1), ["x"], "column 'a' is constant about"),
        (FRAME, ["w"], r"lack the covariates \['w'\]"),
        (
            FRAME.assign(x=FRAME.x.where(FRAME.index != 7)),
            ["x"],
            "row index 7, column 'x', is missing",
        ),
        (
            ROWS,
            np.where(np.arange(120) == 7, np.nan, 1.0)[:, None, None]
            * DESIGN[:, None]
            * np.ones((4, 1)),
            "row index 7",
        ),
        (ROWS, DESIGN[1:], "119 for 120 rows"),
        (FRAME, pd.DataFrame(DESIGN)[::-1], "another order"),
    ],
)
def test_bad_designs_are_named(data, design, message):
    with pytest.raises(ValueError, match=message):
        mvn.fit(data, linear(design))


@pytest.mark.slow
def test_a_covariance_for_each_group():
    group = np.arange(120) % 2
    rows = with_gaps(RESIDUALS[:, :2] * (1 + group[:, None]), [0, 0.2])

    def build(params):
        roots = mvn.to_scale_tril(params["raw"])
        return params["means"][group], (roots @ roots.mT)[group]

    fit = mvn.fit(rows, mvn.Model(build, {"means": np.zeros((2, 2)), "raw": np.zeros((2, 2, 2))}))
    parts = [mvn.fit(rows[group == each]) for each in (0, 1)]
    assert_close(
        (fit.cov[:2], fit.log_likelihood),
        (np.stack([p.cov for p in parts]), sum(p.log_likelihood for p in parts)),
        1e-8,
    )
    assert fit.n_parameters == 10 and "average sd" in str(fit)
    for information in ("observed", "expected", "sandwich"):
        wanted = mvn.standard_errors(rows[group == 1], parts[1], information).mean
        assert_close(mvn.standard_errors(rows, fit, information).params["means"][1], wanted, 1e-7)


@pytest.mark.slow
def test_the_published_fits_of_a_trial():
    wanted = json.loads(shared_path("inference.json").read_text())["fev_long"]
    rows, design, arm = lung_trial()
    mean = mvn.Linear(design, intercept=True)
    for name, value in wanted["log_likelihood"].items():
        family, _, heterogeneous = name.partition("_hetero")
        if name != "unstructured_per_arm":
            model = getattr(mvn.models, family)(
                mean=mean, **({"heterogeneous": True} if heterogeneous else {})
            )
            assert 0 <= mvn.fit(rows, model).log_likelihood - value + 1e-8 < 1e-4

    def per_arm(params):
        roots = mvn.to_scale_tril(params["raw"])
        return params["b"][0] + (1.0 * design) @ params["b"][1:], (roots @ roots.mT)[arm]

    fit = mvn.fit(rows, mvn.Model(per_arm, {"b": np.zeros(11), "raw": np.zeros((2, 4, 4))}))
    assert 0 <= fit.log_likelihood - wanted["log_likelihood"]["unstructured_per_arm"] < 1e-4
    fit, wanted = mvn.fit(rows, mvn.models.unstructured(mean=mean)), wanted["unstructured"]
    errors = mvn.standard_errors(rows, fit, "expected")
    assert_close(fit.params["coefficients"], np.array(list(wanted["coefficients"].values())), 1e-4)
    assert_close(
        errors.params["coefficients"],
        np.array(list(wanted["expected_information_se"].values())),
        1e-4,
    )
    effect = errors.of(lambda params: params["coefficients"][4] + params["coefficients"][10])
    assert effect == pytest.approx(
        wanted["treatment_effect_at_visit_4"]["expected_information_se"], rel=1e-4
    )
