"""Summaries of JAX arrays, on data whose scatter matrix has no trustworthy Cholesky factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample
from mvn_jax._kernels import passes, reduce
from tests.support import exact_estimate, local_distance


def awkward(n, d, seed):
    """One data set of each kind, stacked."""
    random = np.random.default_rng(seed)
    normal = random.standard_normal((n, d))
    outlier = normal.copy()
    outlier[n // 2] = 1e6
    kinds = [
        normal,
        np.maximum(normal - 1, 0),
        random.integers(0, 3, (n, d)),
        np.eye(d)[random.integers(0, d, n)],
        normal[random.integers(0, 3, n)],
        normal[:, random.integers(0, d // 2, d)] * np.geomspace(1e-12, 1e12, d),
        np.where(np.arange(d) % 3, normal[:, :1], 0.1),
        outlier,
    ]
    return np.stack(kinds).astype(np.float32)


def assert_summarizes(summary, rows, weights=None, tolerance=1e-5):
    """Each entry is right in the units of its own columns, and constant ones are exact."""
    rows = rows.astype(float)
    moved = rows - rows[-1]
    cov = np.cov(moved.T, bias=True, aweights=weights)
    spread, root = np.sqrt(np.diag(cov)), np.asarray(summary.root, float)
    mean = rows[-1] + np.average(moved, axis=0, weights=weights)
    assert (abs(root @ root.T - cov) <= tolerance * np.outer(spread, spread)).all()
    assert (abs(summary.mean - mean) <= tolerance * (spread + abs(mean) / 10)).all()
    assert not np.triu(root, 1).any() and (np.diag(root) >= 0).all()


@pytest.fixture
def low_thresholds(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(passes, "_LONG_PASS", 1000)
    monkeypatch.setattr(reduce, "_PILOT_COLUMNS", 10)
    monkeypatch.setattr(reduce, "_FACTORED_RUN", 16)
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("n", "d"), [(3, 8), (16, 64), (8, 8), (9, 8), (70, 20)])
def test_singular_rows(n, d):
    summarize = jax.jit(mvn.summarize)
    for seed in range(20):
        for rows in awkward(n, d, seed):
            assert_summarizes(summarize(rows), rows)


@pytest.mark.parametrize(("n", "d"), [(5, 8), (30, 8)])
def test_a_batch_of_singular_rows(n, d):
    batch = np.concatenate([awkward(n, d, seed) for seed in range(5)])
    summaries = jax.device_get(jax.vmap(mvn.summarize)(batch))
    for index, rows in enumerate(batch):
        assert_summarizes(jax.tree.map(lambda leaf: leaf[index], summaries), rows)  # noqa: B023


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("d", [8, 12], ids=["piloted", "repeated"])
def test_long_rows_with_weights(d):
    n = 4001
    weights = np.arange(n) % 4 + 1.0
    weights[:5] = 0
    summarize = jax.jit(lambda rows: mvn.summarize(rows, weights=weights))
    for seed in range(5):
        for rows in awkward(n, d, seed):
            rows[:2] = [[np.nan], [np.inf]]
            assert_summarizes(summarize(rows), rows[5:], weights[5:])
    for condition in (1e3, 1e6, 1e9):
        rows = sample(n, d, condition).astype(np.float32)
        wanted, found = mvn.closed_form(rows.astype(float), weights=weights), summarize(rows)
        found = mvn.Gaussian(
            np.asarray(found.mean, float), scale_tril=np.asarray(found.root, float)
        )
        assert local_distance(found, wanted.mean, wanted.scale_tril) < 2e-6 * condition**0.5


@pytest.mark.usefixtures("x64")
def test_factoring_keeps_the_small_directions():
    rows = sample(30, 4, 1e20)
    assert local_distance(mvn.closed_form(jnp.asarray(rows)), *exact_estimate(rows)) < 1e-5


def plain_cov(rows, weights):
    centred = rows - weights @ rows / weights.sum()
    return (weights * centred.T) @ centred / weights.sum()


def summary_cov(rows, weights):
    return mvn.summarize(rows, weights=weights).cov


def merged_cov(rows, weights):
    first, second = (mvn.summarize(rows[k::2], weights=weights[k::2]) for k in (0, 1))
    return mvn.Summary.empty(rows.shape[1]).merge(first).merge(second).cov


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("cov", "n"), [(summary_cov, 4), (summary_cov, 20), (merged_cov, 10)])
def test_the_derivative_of_a_singular_summary(cov, n):
    weights, batch = 1.0 + np.arange(n), awkward(n, 6, 0)[[0, 1, 2, 3, 4, 6]].astype(float)
    found, wanted = (
        jax.jit(jax.grad(lambda *args, cov=cov: jnp.sin(cov(*args) + np.tri(6)).sum(), (0, 1)))
        for cov in (cov, plain_cov)
    )
    for rows in batch:
        for ours, plain in zip(found(rows, weights), wanted(rows, weights), strict=True):
            np.testing.assert_allclose(ours, plain, atol=1e-12)


@pytest.mark.usefixtures("x64")
def test_a_second_derivative_is_right_or_nan():
    def curvature(cov):
        gradient = jax.grad(lambda rows: (cov(rows, jnp.ones(len(rows))) ** 2).sum())
        return jax.jit(lambda rows: jax.jvp(gradient, (rows,), (jnp.cos(rows),))[1])

    rows, ours = sample(6, 3), curvature(summary_cov)
    np.testing.assert_allclose(ours(rows), curvature(plain_cov)(rows), atol=1e-12)
    assert np.isnan(ours(rows[:, [0, 1, 1]])).all()
    assert np.isnan(ours(rows[:2])).all()


@pytest.mark.usefixtures("x64")
def test_a_whitened_pass_over_folded_rows_ignores_infinity_at_weight_zero():
    rows, weights = sample(600_000, 2) @ [[1, 1], [0, 1e-4]], np.arange(600_000) % 3
    spoiled = np.where(weights[:, None] > 0, rows, np.inf)
    assert_summarizes(jax.jit(mvn.summarize)(spoiled, weights=weights), rows, weights)


@pytest.mark.parametrize("d", [2, 3])
def test_many_equal_roundings_do_not_pile_up_in_few_columns(d):
    rows = sample(3000, d).astype(np.float32)
    rows[0] = 1e8 * (np.arange(d) == 1)  # all other rows then have nearly the same residual
    assert_summarizes(jax.jit(mvn.summarize)(rows), rows, tolerance=2e-5)


@pytest.mark.parametrize(("n", "d", "outlier"), [(3000, 4, 1e5), (200_000, 16, 1e7)])
def test_nor_do_they_pile_up_where_the_rows_are_factored(n, d, outlier):
    for seed in range(4):
        rows = np.random.default_rng(seed).standard_normal((n, d), np.float32)
        rows[n // (seed + 2)] = outlier
        assert_summarizes(jax.jit(mvn.summarize)(rows), rows)
