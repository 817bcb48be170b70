import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax._kernels import blas
from mvn_jax._solve import curvature
from tests.support import assert_close

ROWS = sample(100, 4, 50)
BEST = mvn.closed_form(ROWS)


def shifted(sds):
    return mvn.Gaussian(BEST.mean + sds * BEST.scale_tril[:, 0], BEST.cov)


def test_the_spectrum_at_the_maximum():
    report = mvn.verify(ROWS)
    assert report.verdict == "global maximum"
    assert_close(report.hessian_eigenvalues, np.array([-2.0] * 4 + [-1.0] * 10), 1e-9)
    assert report.gap < 1e-15 and report.closed_form_distance < 1e-9
    assert report.literal.status == "converged" and report.literal.steps > 5
    assert "global maximum" in str(report)


def test_near_misses_are_rejected():
    adam = mvn.fit(ROWS, optimizer=optax.adam(0.05), max_steps=150, throw=False)
    for at in (shifted(0.25), mvn.Gaussian(BEST.mean, np.cov(ROWS.T)), adam):
        report = mvn.verify(ROWS, at)
        assert report.verdict == "not stationary"
        assert report.hessian_max < 0  # which alone proves nothing
        with jax.enable_x64(True):
            values = [float(mvn.reference.log_likelihood(ROWS, g.mean, g.cov)) for g in (BEST, at)]
        assert report.gap == pytest.approx(values[0] - values[1], rel=1e-5, abs=1e-11)
    assert mvn.verify(ROWS, shifted(3)).hessian_max > 0


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("share", [0, 0.2])
def test_both_routes_match_jax_hessian_away_from_the_maximum(dense, share, monkeypatch):
    rows, at = with_gaps(sample(100, 6), share), mvn.closed_form(3 * sample(9, 6, seed=5))
    mask = ~np.isnan(rows)

    def per_row(step):
        factor = at.scale_tril @ mvn.to_scale_tril(
            jnp.zeros((6, 6)).at[np.tril_indices(6)].set(step[6:])
        )
        cov = jnp.where(mask[:, :, None] & mask[:, None], factor @ factor.T, np.eye(6))
        residual = jnp.where(mask, np.nan_to_num(rows) - at.mean - at.scale_tril @ step[:6], 0)
        return jax.lax.map(
            lambda row: mvn.reference.logpdf(row[0], 0, row[1]), (residual, cov)
        ).mean()

    wanted = np.linalg.eigvalsh(jax.jit(jax.hessian(per_row))(np.zeros(27)))
    for limit in ("DENSE_PARAMETERS", "_ALWAYS_DENSE"):
        monkeypatch.setattr(curvature, limit, 1000 if dense else 0)
    report = mvn.verify(rows, at)
    assert_close(np.array([report.hessian_min, report.hessian_max]), wanted[[0, -1]], 1e-8)
    assert report.gradient_norm == pytest.approx(
        np.abs(jax.jit(jax.grad(per_row))(np.zeros(27))).max()
    )
    assert (report.hessian_eigenvalues is not None) == dense


def test_lanczos_survives_its_breakdown_at_the_maximum():
    report = mvn.verify(sample(400, 60))
    assert (report.verdict, report.hessian_eigenvalues) == ("global maximum", None)
    assert (report.hessian_min, report.hessian_max) == pytest.approx((-2, -1))


@pytest.mark.parametrize("condition", [1e8, 1e12])
def test_rounding_is_no_reason_to_reject(condition):
    rows = sample(100, 4, condition)
    assert mvn.verify(rows).verdict == "global maximum"
    assert (
        mvn.verify(rows, mvn.Gaussian(rows.mean(0), np.cov(rows.T, bias=True))).verdict
        == "global maximum"
    )
    assert mvn.verify(rows, mvn.Gaussian(rows.mean(0), np.cov(rows.T))).verdict == "not stationary"


def test_an_exact_factor_gets_no_allowance_for_a_rounded_covariance():
    rows = sample(500, 4, 1e13)
    best = mvn.closed_form(rows)
    assert (
        mvn.verify(rows, mvn.Gaussian(best.mean, scale_tril=1.0001 * best.scale_tril)).verdict
        == "not stationary"
    )


def test_float32_streams_summaries_and_weights():
    assert mvn.verify(jnp.asarray(1000 + ROWS)).verdict == "global maximum"
    assert mvn.verify(mvn.summarize(ROWS)).literal is None
    assert mvn.verify(ROWS, weights=np.arange(100) % 3).literal.distance < 1e-9
    report = mvn.verify(iter(np.array_split(sample(400_000, 4), 7)))
    assert report.verdict == "global maximum"
    assert report.literal.subsampled and report.literal.rows == 50_000


@pytest.mark.parametrize("n", [100, 300_000])  # the independent run sees only some of the second
@pytest.mark.parametrize("given", [np.asarray, lambda rows: [rows[:50], rows[50:]]])
def test_a_corrupted_summary_is_caught(n, given, monkeypatch):
    honest = blas.summarize_array

    def corrupted(values, *options):
        reduction = honest(values, *options)
        return (
            reduction._replace(root=1.0001 * reduction.root) if len(values) >= n - 50 else reduction
        )

    monkeypatch.setattr(blas, "summarize_array", corrupted)
    report = mvn.verify(given(sample(n, 4)))
    assert report.gradient_norm < 1e-9
    assert report.verdict == "not verified"
    assert "so does the literal gradient, over all rows" in [
        c.name for c in report.checks if c.passed is False
    ]


def test_an_iterator_is_checked_as_it_is_read():
    rows = with_gaps(ROWS, 0.2)
    fit = mvn.fit(rows)
    (check,) = (
        c for c in mvn.verify(iter([rows[:9], rows[9:]]), fit).checks if "all rows" in c.name
    )
    assert check.passed is True


def test_an_independent_run_that_falls_short_verifies_nothing():
    report = mvn.verify(ROWS, max_steps=2)
    assert (report.verdict, report.literal.status) == ("not verified", "out of steps")
    assert "independent run" in str(report)
    assert mvn.verify(ROWS, quick=True, max_steps=2).verdict == "global maximum"


def test_mismatched_data_are_named():
    with pytest.raises(ValueError, match="expected 4 columns, found 3"):
        mvn.verify(ROWS[:, :3], BEST)


def test_under_vmap_the_verdict_is_a_code():
    points = jax.tree.map(
        lambda *leaves: jnp.stack(leaves),
        *(mvn.Gaussian(g.mean, g.cov) for g in (BEST, shifted(1))),
    )
    verdicts = jax.jit(jax.vmap(mvn.verify, (None, 0)))(jnp.asarray(ROWS), points).verdict
    assert (verdicts == mvn.Verdict.GLOBAL_MAXIMUM).tolist() == [True, False]
    assert (np.asarray(verdicts) != mvn.Verdict.NOT_STATIONARY).tolist() == [True, False]
