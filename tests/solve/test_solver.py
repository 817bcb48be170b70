"""A verdict that does not depend on how the model is written, nor on what ran before."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, factor_rows, with_gaps
from benchmarks.models import process_job
from tests.support import assert_close, python, shared_path

ROWS = autoregressive(150, 3, 0.5)


def test_a_line_in_unix_time_as_a_model_of_ones_own():
    hours = np.arange(150.0)
    response, times = ROWS[:, 0] + 0.05 * hours, 1.7e9 + 3600 * hours
    model = mvn.Model(lambda p: (p[0] + p[1] * times, jnp.exp(p[2])), np.zeros(3))
    fit = mvn.fit(response, model)
    assert fit.params[1] * 3600 == pytest.approx(np.polyfit(hours, response, 1)[0], rel=1e-7)
    assert mvn.verify(response, fit).verdict == "local maximum"


def test_many_weakly_informed_parameters_are_not_flat():
    group = np.arange(300).repeat(2)
    response = np.random.default_rng(0).standard_normal(600)
    model = mvn.Model(lambda p: (p[1:][group], jnp.exp(p[0])), np.zeros(301))
    fit = mvn.fit(response, model)
    assert_close(fit.params[1:], response.reshape(300, 2).mean(axis=1), 1e-7)
    assert (fit.n_parameters, mvn.verify(response, fit).verdict) == (301, "local maximum")


@pytest.mark.parametrize("groups", [1500, 2100])
def test_thousands_of_parameters_in_rough_coordinates(groups):
    group = np.arange(groups).repeat(2)
    response = np.random.default_rng(0).standard_normal(2 * groups)
    fit = mvn.fit(
        response, mvn.Model(lambda p: (p[1:][group], jnp.exp(p[0])), np.zeros(groups + 1))
    )
    assert_close(fit.params[1:], response.reshape(groups, 2).mean(axis=1), 1e-7)
    assert fit.n_parameters == groups + 1


def test_a_gaussian_process_matches_scikit_learn():
    job = process_job(60)
    assert job.ours().log_likelihood == pytest.approx(job.peers["scikit-learn"](0).result, rel=1e-8)


def test_a_start_from_a_fit_of_another_model():
    wanted = mvn.fit(ROWS, mvn.models.ar1())
    assert_close(mvn.fit(ROWS, mvn.models.ar1(), init=mvn.fit(ROWS)).params, wanted.params, 1e-8)


@pytest.mark.parametrize("d", [2, 30])
@pytest.mark.parametrize("slight", [1e-2, 1e-5])
def test_a_slight_saddle_among_sharp_directions_is_left(d, slight):
    rows = np.random.default_rng(0).standard_normal((50, d))
    rows += slight - rows.mean(axis=0)
    model = mvn.Model(lambda p: (p.at[0].power(2), 1.0), np.zeros(d))
    assert mvn.fit(rows, model).params[0] ** 2 == pytest.approx(slight, rel=1e-4)


def test_entries_that_move_no_cell_are_no_parameters():
    def build(params):
        root = mvn.to_scale_tril(params["raw"])
        return params["mean"], root @ root.T

    fit = mvn.fit(ROWS, mvn.Model(build, {"mean": np.zeros(3), "raw": np.zeros((3, 3))}))
    report, errors = mvn.verify(ROWS, fit), mvn.standard_errors(ROWS, fit)
    assert fit.aic == pytest.approx(mvn.fit(ROWS).aic, rel=1e-12)
    assert (report.verdict, len(report.unused_parameters)) == ("local maximum", 3)
    assert (np.isnan(errors.params["raw"]) == ~np.tri(3, dtype=bool)).all()


def test_a_nan_covariate_of_a_gap_is_no_reason_to_drop_rows():
    rows = with_gaps(ROWS, 0.2)
    model = mvn.Model(lambda p: (p[0] * (0 * rows + 1), jnp.exp(p[1])), np.zeros(2))
    with pytest.raises(ValueError, match="any finite number.*Keep the rows"):
        mvn.fit(rows, model)


def test_a_factor_covariance_stays_one():
    pattern = np.repeat(np.eye(2, dtype=bool), 3, axis=0)
    cov = 0.3 * pattern @ np.array([[1, 1.2], [1.2, 1]]) @ pattern.T + 0.7 * np.eye(6)
    data = mvn.Summary.from_moments(200, np.zeros(6), cov)
    fit = mvn.fit(data, mvn.models.factor(pattern))
    assert abs(np.linalg.eigvalsh(fit.params["factor_cov"])[0]) < 1e-8
    assert fit.log_likelihood == pytest.approx(mvn.fit(data, mvn.models.factor(1)).log_likelihood)
    assert len(mvn.verify(data, fit).zero_variances) == 1


def test_programs_are_shared_only_by_models_with_the_same_derivatives():
    def with_slope(slope):
        hold = jax.custom_jvp(lambda mean: mean)
        hold.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return hold

    def fitted(hold):
        return mvn.fit(ROWS, mvn.Model(lambda p: (hold(p[0]), jnp.exp(p[1])), np.ones(2))).params[0]

    holds = [jax.lax.stop_gradient, lambda mean: mean, with_slope(0.0), with_slope(1.0)]
    assert [*map(fitted, holds)] == pytest.approx(2 * [1, ROWS.mean()], rel=1e-8)


def test_a_schedule_is_read_again_at_each_fit():
    rates = []
    optimizer = optax.sgd(lambda step: rates[-1])
    for rate in (0.3, 0.03):
        rates.append(rate)
        assert (
            mvn.fit(ROWS, optimizer=optimizer).steps
            == mvn.fit(ROWS, optimizer=optax.sgd(rate)).steps
        )


@pytest.mark.slow
def test_factors_that_are_hardly_there_get_more_starts():
    """These columns have no correlation at all, so the strengths differ by rounding at most."""
    for k in (1, 2, 3):
        fit = mvn.fit(np.vstack([np.eye(8), -np.eye(8)]), mvn.models.factor(k))
        assert sum(maximum.starts for maximum in fit.maxima) > 1


@pytest.mark.slow
@pytest.mark.thorough
def test_default_starts_find_a_maximum_that_one_start_misses():
    model, gains = mvn.models.factor(2), []
    for seed in range(12):
        rows = np.random.default_rng(seed).standard_normal((40, 7))
        fit, single = mvn.fit(rows, model), mvn.fit(rows, model, starts=1)
        gains.append(fit.log_likelihood - single.log_likelihood)
    assert min(gains) > -1e-7 and max(gains) > 0.01
    assert not mvn.fit(rows, model, init=single).maxima


@pytest.mark.slow
@pytest.mark.thorough
def test_the_best_known_maxima_of_published_matrices():
    found = []
    for entry in json.loads(shared_path("factor_maxima.json").read_text()).values():
        matrix = np.array(entry["matrix"])
        data = mvn.Summary.from_moments(entry["n"], np.zeros(len(matrix)), matrix)
        for k, known in entry["factors"].items():
            gap = (
                mvn.fit(data).log_likelihood
                - mvn.fit(data, mvn.models.factor(int(k))).log_likelihood
            )
            assert 2 * gap / entry["n"] < known["factanal"] + 1e-8
            found.append(2 * gap / entry["n"] < known["best"] + 1e-7)
    assert np.mean(found) >= 0.95


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_similar_number_of_rows_compiles_nothing(share, compilations):
    def analyse(n):
        rows = with_gaps(autoregressive(n, 4, 0.5), share)
        mvn.verify(rows, fit := mvn.fit(rows))
        mvn.standard_errors(rows, fit)

    analyse(1000)
    compilations.clear()
    analyse(1003)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["factor", "diagonal", "ar1", "compound_symmetry"])
def test_wide_models_form_no_square_matrix(name):
    """At this width one would take 80 GB."""
    rows = factor_rows(12, np.random.default_rng(0).standard_normal((100_000, 1)), 0)
    fit = mvn.fit(rows, getattr(mvn.models, name)(*[1] * (name == "factor")))
    assert mvn.verify(rows, fit).verdict == "local maximum"
    assert "100,000 columns" in str(fit)


def test_compiled_programs_are_dropped():
    script = """
import numpy as np, mvn_jax as mvn, jax
from mvn_jax._runtime import programs
programs._jitted = programs.functools.lru_cache(2)(programs._jitted.__wrapped__)
for d in range(2, 10):
    mvn.fit(np.random.default_rng(0).standard_normal((30, d)))
    print(len(jax.devices()[0].client.live_executables()))
"""
    counts = list(map(int, python("-c", script).split()))
    assert counts[-1] <= counts[2]
