import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive, sample, with_gaps
from mvn_jax._data import chunks, likelihood
from tests.support import (
    MURRAY,
    assert_close,
    dataset,
    expected,
    local_distance,
    observed_gradients,
    observed_logpdf,
)

ROWS = with_gaps(sample(300, 4), 0.2)


@pytest.mark.parametrize("name", ["cholesterol", "airquality"])
def test_reference_fits(name):
    entry, fit = expected(name), mvn.fit(dataset(name))
    np.testing.assert_allclose(fit.mean, entry["computed"]["mean"], rtol=1e-8)
    np.testing.assert_allclose(fit.cov, entry["computed"]["cov"], rtol=1e-8)
    assert fit.log_likelihood == pytest.approx(entry["computed"]["loglik"], rel=1e-12)
    patterns = len(dataset(name).isna().drop_duplicates())
    assert (fit.n, fit.missing_cells, fit.patterns) == (
        entry["n"],
        entry["n_missing_cells"],
        patterns,
    )
    report = mvn.verify(dataset(name), fit)
    assert (report.verdict, report.gap, report.closed_form_distance) == (
        "local maximum",
        None,
        None,
    )


def test_murray_has_a_saddle_that_fit_leaves():
    rows, saddle = MURRAY, mvn.Gaussian([0, 0], 2.5 * np.eye(2))
    assert mvn.verify(rows, saddle).verdict == "saddle"
    for options in ({}, {"init": saddle}, {"optimizer": optax.lbfgs()}):
        fit = mvn.fit(rows, history=True, **options)
        assert_close(np.abs(fit.cov), np.array([[8, 4], [4, 8]]) / 3, 1e-8)
        assert len(fit.history.gradient_norm) == fit.steps + 1
    assert not mvn.fit(rows, init=saddle, max_steps=0, throw=False).converged
    maxima = mvn.fit(rows, starts=8).maxima
    assert sorted(round(peak.cov[0, 1], 6) for peak in maxima) == [-1.333333, 1.333333]
    assert sum(peak.starts for peak in maxima) == 8


def test_a_saddle_hidden_among_many_columns():
    murray = np.tile(MURRAY, (60, 1))
    others = np.repeat(
        sample(60, 8), 12, axis=0
    )  # each with all twelve rows: the saddle stays exact
    assert abs(mvn.fit(np.column_stack([others, murray])).corr[-1, -2]) == pytest.approx(0.5)


def test_an_unbounded_likelihood_is_no_maximum():
    with pytest.raises(mvn.NoMaximumError, match="Plac.15.*singular"):
        mvn.fit(dataset("marijuana"))
    assert mvn.fit(dataset("marijuana"), throw=False).status == "no maximum"
    collinear = with_gaps(sample(300, 3) @ [[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0]], 0.1)
    with pytest.raises(mvn.NoMaximumError, match="columns 0, 1, 3 "):
        mvn.fit(collinear)


def test_a_column_seen_in_too_few_rows_is_never_called_converged():
    rows = sample(2000, 3)
    rows[3:, 2] = np.nan
    with pytest.raises(mvn.NoMaximumError):
        mvn.fit(rows)


@pytest.mark.slow
@pytest.mark.thorough
def test_few_complete_rows_are_enough():
    assert mvn.verify(with_gaps(autoregressive(600, 40, 0.5), 0.1)).verdict == "local maximum"


def test_what_is_never_observed_is_named():
    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    with pytest.raises(mvn.NoMaximumError, match="column 'c' is never observed"):
        mvn.fit(frame.assign(c=np.nan))
    with pytest.raises(mvn.NoMaximumError, match="column 'c' is constant"):
        mvn.fit(frame.assign(c=frame.c * 0 + 0.1))
    frame.loc[:150, "a"] = frame.loc[150:, "d"] = np.nan
    with pytest.raises(mvn.NoMaximumError, match="columns 'a', 'd' are never observed together"):
        mvn.fit(frame)
    assert mvn.fit(frame, mvn.models.diagonal()).mean == pytest.approx(frame.mean())


@pytest.mark.parametrize(
    "optimizer", [None, mvn.natural_gradient(), optax.lbfgs(), optax.adam(0.05, eps=0.05)]
)
def test_any_optimizer_zeroes_the_literal_gradient(optimizer):
    fit = mvn.fit(ROWS, optimizer=optimizer)
    assert fit.log_likelihood == pytest.approx(
        observed_logpdf(ROWS, fit.mean, fit.cov).sum(), rel=1e-12
    )
    assert max(
        np.abs(part).max() for part in observed_gradients(ROWS, fit.mean, fit.cov)
    ) < 1e-8 * len(ROWS)


def test_the_default_is_much_faster_than_plain_em():
    rows = with_gaps(autoregressive(500, 6, 0.95), 0.6)
    assert 3 * mvn.fit(rows).steps < mvn.fit(rows, optimizer=mvn.natural_gradient()).steps


@pytest.mark.parametrize("condition", [1e4, 1e8, 1e11])
def test_ill_conditioned_data_in_any_units(condition):
    rows, units = with_gaps(sample(300, 4, condition), 0.2), np.array([1e-6, 1e6, 1, 30])
    fit, moved = mvn.fit(rows), mvn.fit(rows * units)
    assert (
        local_distance(moved, fit.mean * units, units[:, None] * fit.scale_tril)
        < 1e-9 + 1e-14 * condition
    )


def test_weights_chunks_and_jax_arrays(monkeypatch):
    counts = np.arange(300) % 4
    repeated = ROWS.repeat(counts, axis=0)
    wanted = mvn.fit(repeated)
    spoiled = np.where((counts == 0)[:, None], np.inf, ROWS)
    assert_close(mvn.fit(spoiled, weights=counts).cov, wanted.cov, 1e-9)
    on_device = mvn.fit(jnp.asarray(repeated))
    assert isinstance(on_device.cov, jax.Array)
    assert_close(on_device.cov, wanted.cov, 1e-6)
    assert mvn.verify(jnp.asarray(repeated), on_device).verdict == "local maximum"

    monkeypatch.setattr(chunks, "CHUNK_VALUES", 40)  # so that some chunks are complete
    ordered = repeated[np.isnan(repeated).sum(axis=1).argsort()]
    streamed = mvn.fit(iter(np.array_split(ordered, 11)))
    assert_close((streamed.cov, streamed.log_likelihood), (wanted.cov, wanted.log_likelihood), 1e-9)
    assert (streamed.n, streamed.patterns, streamed.missing_cells) == (
        wanted.n,
        wanted.patterns,
        wanted.missing_cells,
    )


def test_impute_gives_the_conditional_moments():
    rows, gaussian = np.vstack([ROWS, np.full(4, np.nan)]), mvn.closed_form(sample(50, 4))
    filled, spread = mvn.impute(rows, gaussian, return_sd=True)
    for row, values, sds in zip(rows, filled, spread, strict=True):
        gap, cov = np.isnan(row), gaussian.cov
        slopes = np.linalg.solve(cov[np.ix_(~gap, ~gap)], cov[np.ix_(~gap, gap)]).T
        assert values[gap] == pytest.approx(
            gaussian.mean[gap] + slopes @ (row - gaussian.mean)[~gap]
        )
        assert sds[gap] ** 2 == pytest.approx(
            np.diag(cov[np.ix_(gap, gap)] - slopes @ cov[np.ix_(~gap, gap)])
        )
        assert (values[~gap] == row[~gap]).all() and not sds[~gap].any()
    assert np.isnan(rows).any()


def test_random_imputation_restores_the_distribution():
    rows = sample(100_000, 3)
    gaussian, gaps = mvn.closed_form(rows), with_gaps(rows, 0.5)
    drawn = mvn.impute(gaps, gaussian, key=jax.random.key(1))
    assert_close(np.cov(drawn.T), gaussian.cov, 0.02)
    assert (drawn == mvn.impute(gaps, gaussian, key=jax.random.PRNGKey(1))).all()
    assert (drawn != mvn.impute(gaps, gaussian, key=jax.random.key(2))).any()


def test_impute_keeps_the_kind_of_data():
    frame = pd.DataFrame(ROWS, columns=list("abcd"), index=np.arange(300) * 2)
    fit, wanted = mvn.fit(frame), mvn.impute(ROWS, mvn.fit(ROWS))
    shuffled = frame[list("dcba")].assign(note="x")
    filled = mvn.impute(shuffled, fit)
    assert filled.index.equals(shuffled.index) and filled.columns.equals(shuffled.columns)
    assert_close(filled[list("abcd")].to_numpy(), wanted, 1e-12)
    assert_close(
        mvn.impute(pl.DataFrame(ROWS, schema=list("abcd")).fill_nan(None), fit).to_numpy(),
        wanted,
        1e-12,
    )
    assert isinstance(mvn.impute(jnp.asarray(ROWS), fit), jax.Array)
    with pytest.raises(ValueError, match=r"lack the columns \['a'\]"):
        mvn.impute(frame[list("bcd")], fit)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["ours", "lbfgs"])
def test_threads_that_share_the_rows_take_the_same_steps(optimizer, monkeypatch):
    rows, design = with_gaps(sample(700, 5), 0.3), sample(700, 2, seed=1)
    model = mvn.models.unstructured(mean=mvn.Linear(design, intercept=True))
    whole = mvn.fit(rows, model, optimizer=optimizer, history=True)
    monkeypatch.setattr(likelihood, "_VALUES_IN_A_PART", 640)
    assert len(mvn.prepare(rows, model).data.parts()) == 5
    shared = mvn.fit(rows, model, optimizer=optimizer, history=True)
    assert_close(shared.history.log_likelihood[:5], whole.history.log_likelihood[:5], 1e-12)
    assert_close((shared.cov, shared.mean), (whole.cov, whole.mean), 1e-8)
