"""`fit`, `verify` and `standard_errors` under jit, vmap and grad, and in JAX's strict modes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, factor_rows, sample, with_gaps
from tests.support import MURRAY, assert_close

ROWS = autoregressive(60, 4, 0.6) + 1
GAPS = with_gaps(ROWS, 0.15)
MASK = ~np.isnan(GAPS)
DOSE = np.random.default_rng(1).standard_normal((60, 2))
PATTERN = np.repeat(np.eye(2, dtype=bool), 2, axis=0)


def own_model(dose):
    return mvn.Model(lambda p: (p[0] + p[1] * dose[:, :1] * np.ones(4), jnp.exp(p[2])), np.zeros(3))


MODELS = {
    "unstructured": lambda dose: None,
    "toeplitz, regression": lambda dose: mvn.models.toeplitz(mean=mvn.Linear(dose, True)),
    "confirmatory, known mean": lambda dose: mvn.models.factor(
        PATTERN, mean=1 + dose[:, :1] / 9 * np.ones(4)
    ),
    "kronecker, cells": lambda dose: mvn.models.kronecker(
        2, 2, mean=mvn.Linear(dose[:, None] * np.arange(4)[:, None], True)
    ),
    "own": own_model,
}


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "unstructured" else pytest.mark.thorough)
        for name in MODELS
    ],
)
def test_the_derivative_of_a_fit_in_rows_weights_and_covariates(name):
    def estimates(rows, weights, dose):
        fit = mvn.fit(rows, MODELS[name](dose), weights=weights, mask=MASK, starts=1)
        return fit.params, fit.cov, fit.log_likelihood

    point = (ROWS, np.linspace(0.5, 2, 60), DOSE)
    direction = tuple(np.cos(7 * part) for part in point)
    moved = (
        [a + step * b for a, b in zip(point, direction, strict=True)] for step in (1e-4, -1e-4)
    )
    above, below = (estimates(*each) for each in moved)
    value, slope = jax.jit(lambda *point: jax.jvp(estimates, point, direction))(*point)
    assert_close(value, estimates(*point), 1e-8)
    assert_close(slope, jax.tree.map(lambda a, b: (a - b) / 2e-4, above, below), 1e-4)


@pytest.mark.usefixtures("x64")
def test_fit_has_the_derivatives_of_the_closed_form_in_both_modes():
    def total(estimate):
        return lambda rows, weights: jnp.sin(estimate(rows, weights=weights).cov).sum()

    point = (ROWS[:9, :2], np.arange(9.0))
    for transform in (jax.grad, jax.hessian):
        found, wanted = (
            jax.jit(transform(total(f), (0, 1)))(*point) for f in (mvn.fit, mvn.closed_form)
        )
        assert_close(found, wanted, 1e-8)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.usefixtures("x64")
def test_the_derivative_is_nan_where_flat_or_unfinished_and_a_boundary_stays():
    def level(scale, max_steps):
        model = mvn.Model(lambda p: (scale * (p[0] + (scale > 1) * p[1]), 1.0), np.zeros(2))
        return mvn.fit(ROWS, model, max_steps=max_steps).params[0]

    slopes = jax.jit(jax.vmap(jax.grad(level)))(jnp.array([1.0, 2, 1]), jnp.array([99, 99, 0]))
    assert slopes[0] == pytest.approx(-ROWS.mean()) and np.isnan(slopes[1:]).all()

    def unique_variances(rho):
        cov = jnp.array([[1, rho, rho], [rho, 1, 0.5], [rho, 0.5, 1]])
        summary = mvn.Summary.from_moments(100, np.zeros(3), cov)
        return mvn.fit(summary, mvn.models.factor(1), starts=1).params["unique_variances"]

    np.testing.assert_allclose(jax.jacfwd(unique_variances)(0.8), [0, -1.6, -1.6], atol=1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n", [60, 2000])  # the second has patterns that many rows share
def test_a_bootstrap_with_gaps_is_one_vmap(n):
    rows = with_gaps(sample(n, 3), 0.2)
    weights = np.random.default_rng(0).poisson(1, (3, n))

    def replicate(weights):
        fit = mvn.fit(rows, weights=weights)
        errors = mvn.standard_errors(rows, fit, weights=weights)
        return fit.cov, fit.log_likelihood, fit.n, fit.missing_cells, errors.mean

    wanted = jax.tree.map(lambda *parts: np.stack(parts), *map(replicate, weights))
    assert_close(jax.vmap(replicate)(weights), wanted, 1e-8)


@pytest.mark.slow
@pytest.mark.thorough
def test_under_vmap_starts_find_the_maxima_and_failures_are_codes():
    def outcome(rows):
        mask = ~jnp.isnan(rows)
        fit = mvn.fit(rows, mask=mask, starts=3)
        errors = mvn.standard_errors(rows, fit, mask=mask)
        return fit.status, fit.cov, mvn.verify(rows, fit, mask=mask).verdict, errors.mean

    status, cov, verdict, errors = jax.jit(jax.vmap(outcome))(jnp.stack([MURRAY, MURRAY * [1, 0]]))
    assert status.tolist() == [mvn.Status.CONVERGED, mvn.Status.NO_MAXIMUM]
    assert (verdict == mvn.Verdict.LOCAL_MAXIMUM).tolist() == [True, False]
    assert_close(np.abs(cov[0]), np.array([[8, 4], [4, 8]]) / 3, 1e-4)
    assert np.isfinite(errors[0]).all() and np.isnan(errors[1]).all() and np.isnan(cov[1]).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_float32_with_gaps_is_near_float64():
    rows = with_gaps(1000 + factor_rows(3000, np.ones((6, 1)), 0), 0.2).astype(np.float32)
    for model in (None, mvn.models.factor(1)):
        fit = jax.jit(lambda x, model=model: mvn.fit(x, model, mask=x == x))(rows)
        assert_close(fit.cov, mvn.fit(rows, model).cov, 1e-4)


def test_a_traced_learning_rate():
    def steps(rate):
        return mvn.fit(ROWS, optimizer=optax.sgd(rate)).steps

    quick, slow = jax.vmap(steps)(jnp.array([0.3, 0.1]))
    assert slow > 2 * quick


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_every_call_works_in_the_strict_modes(convert):
    rows, gaps, design = convert(ROWS), convert(GAPS), convert(DOSE)
    counts, model = convert(np.arange(60) % 3), mvn.models.ar1(mean=mvn.Linear(design, True))
    with contextlib.ExitStack() as modes:
        modes.enter_context(jax.numpy_dtype_promotion("strict"))
        modes.enter_context(jax.numpy_rank_promotion("raise"))
        filled = mvn.impute(gaps, mvn.fit(gaps), key=jax.random.key(0), return_sd=True)
        modes.enter_context(jax.debug_nans(True))
        fit = mvn.fit(rows, model, weights=counts, history=True)
        errors = mvn.standard_errors(rows, fit, "sandwich", weights=counts)
        gaussian, summary = mvn.closed_form(rows), mvn.summarize(rows, weights=counts)
        results = [
            filled,
            errors.of(lambda params: params["rho"]),
            (fit.mean, fit.corr, fit.bic, summary.merge(summary).cov, mvn.verify(rows).gap),
            (gaussian.entropy(), gaussian.kl(fit.gaussian), gaussian.sample(jax.random.key(0), 2)),
            gaussian.condition([0], rows[:, :1]).marginal([1]).logpdf(rows[:, 2:3]),
            jax.jit(jax.grad(lambda x: mvn.fit(x).cov.sum()))(rows),
        ]
        assert "AR(1)" in str(fit)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("information", ["observed", "sandwich"])
def test_standard_errors_have_derivatives(information, x64):
    rows, direction = autoregressive(40, 2, 0.5), np.random.default_rng(3).uniform(size=40)

    def errors(shift):
        weights = 1 + shift * direction
        fit = mvn.fit(rows, weights=weights)
        found = mvn.standard_errors(rows, fit, information, weights=weights)
        return found.cov[0, 1] + found.of(lambda params: params["mean"].sum())

    wanted = (errors(1e-4) - errors(-1e-4)) / 2e-4
    assert jax.grad(errors)(0.0) == pytest.approx(wanted, rel=1e-5)


def test_tests_of_a_batch_of_fits_are_refused_clearly():
    fits = jax.vmap(mvn.fit)(jnp.asarray(autoregressive(40, 2, 0.5)).reshape(2, 20, 2))
    for call in (lambda: fits.test, lambda: mvn.compare(fits, fits)):
        with pytest.raises(TypeError, match="single, eager fits"):
            call()
