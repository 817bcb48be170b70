import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mvn_jax as mvn
from benchmarks.data import sample
from mvn_jax import reference
from tests.support import COMPLETE, assert_close, dataset, exact_estimate, expected, local_distance

ROWS = sample(60, 4)
ESTIMATORS = [mvn.closed_form, mvn.fit]


@pytest.mark.parametrize("name", COMPLETE)
def test_reference_data_with_x64_off(name):
    assert not jax.config.jax_enable_x64
    wanted, fit = expected(name)["computed"], mvn.fit(dataset(name))
    for estimate in (fit, mvn.closed_form(dataset(name))):
        assert type(estimate.cov) is np.ndarray
        np.testing.assert_allclose(estimate.mean, wanted["mean"], rtol=1e-8)
        np.testing.assert_allclose(estimate.cov, wanted["cov"], rtol=1e-8)
    assert fit.log_likelihood == pytest.approx(wanted["loglik"], rel=1e-8)
    assert (fit.n, fit.n + fit.empty_rows) == (
        expected(name)["n_rows_with_data"],
        expected(name)["n"],
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("condition", [1, 1e4, 1e8, 1e12, 1e18])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_only_the_rounding_of_the_data_limits_accuracy(condition, convert):
    rows = sample(40, 5, condition) * np.geomspace(1e-6, 1e6, 5)
    exact = exact_estimate(rows)
    nudged = rows * (1 + np.finfo(float).eps * np.random.default_rng(0).choice([-1, 1], rows.shape))
    mean, factor = exact_estimate(nudged)
    floor = local_distance(mvn.Gaussian(mean, scale_tril=factor), *exact)
    for estimate in ESTIMATORS:
        assert local_distance(estimate(convert(rows)), *exact) < max(1e-9, 10 * floor)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "two-valued", "sorted"])
def test_ten_million_float32_rows_far_from_zero(kind):
    noise = np.random.default_rng(0).standard_normal((10_000_000, 2), np.float32)
    noise = {
        "normal": noise,
        "two-valued": np.sign(noise),
        "sorted": np.sort(noise, axis=0) * [1, 0] + noise * [0, 1],
    }[kind]
    rows = (1000 + noise).astype(np.float32)
    for estimate in ESTIMATORS:
        cov = estimate(jnp.asarray(rows)).cov
        assert cov.dtype == np.float32
        assert_close(cov, np.cov(rows.T, bias=True, dtype=float), 1e-5)


@pytest.mark.parametrize("d", [2, 8, 64])
def test_float32_at_condition_1e8(d):
    rows = sample(20_000, d, 1e8).astype(np.float32)
    best, x = mvn.fit(rows.astype(float)), jnp.asarray(rows)
    for fit in (mvn.fit(x), jax.jit(mvn.fit)(x)):
        at_fit = mvn.log_likelihood(x, fit.mean, scale_tril=fit.scale_tril)
        for value in (fit.log_likelihood, at_fit):
            assert abs(float(value) - best.log_likelihood) / len(rows) < 1e-4


@pytest.mark.parametrize("convert", [np.asarray, np.float32, jnp.asarray])
@pytest.mark.parametrize("estimate", [*ESTIMATORS, mvn.verify])
def test_no_maximum_names_the_columns(estimate, convert):
    with pytest.raises(mvn.NoMaximumError, match="4 rows .* n > d"):
        estimate(convert(ROWS[:4]))
    for constant in (0, 0.1, 1e7 / 3):
        with pytest.raises(mvn.NoMaximumError, match="column 2 is constant"):
            estimate(convert(np.where(np.arange(4) == 2, constant, ROWS)))
    with pytest.raises(mvn.NoMaximumError, match="columns 0, 1, 3 are collinear"):
        estimate(
            convert(
                np.column_stack(
                    [ROWS[:, :2], ROWS[:, 2], ROWS[:, 0] / 3 - ROWS[:, 1] + 5, ROWS[:, 3]]
                )
            )
        )
    estimate(convert(ROWS * [1e3, 1e-3, 1, 1]))


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_keep_their_names(library):
    frame = library.DataFrame(
        {"a": [1, 2, 4, None, 0], "b": [0.5, 0.1, 0.7, None, 3.0], "c": [2, 4, 8, None, 0]}
    )
    with pytest.raises(mvn.NoMaximumError, match="columns 'a', 'c' are collinear"):
        mvn.fit(frame)
    fit = mvn.fit(frame[["a", "b"]])
    assert (fit.columns, fit.n, fit.empty_rows) == (("a", "b"), 4, 1)
    assert mvn.fit(frame["b"]).columns == ("b",)
    with pytest.raises(ValueError, match="not real numbers .* column 'name'"):
        mvn.fit(library.DataFrame({"x": [1.0, 2.0], "name": ["p", "q"]}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3, np.inf], [0, 1]], "row index 1, column 1, is infinite"),
        (jnp.array([[1, 2], [3, 4], [-np.inf, 1]]), "row index 2, column 0, is infinite"),
        ([[1, 2], [3, 1e200], [0, 1]], "too large"),
        (ROWS * 1e-160, "too small"),
        ([], "empty"),
        (np.empty((0, 3)), "empty"),
        (jnp.empty((0, 3)), "empty"),
        (np.empty((3, 0)), "empty"),
        (np.full((3, 2), np.nan), "empty"),
        (ROWS * 1j, "complex"),
        (np.ones((2, 3, 4)), "shape"),
        (3.0, "shape"),
        ([[1, 2], [3]], "ragged"),
        ([["a", "b"]], "must be numbers"),
        (np.broadcast_to(1.0, (3, 50_000)), "240 GB .* transposed"),
    ],
)
def test_bad_data_get_a_clear_error(data, message):
    for estimate in ESTIMATORS:
        with pytest.raises(ValueError, match=message):
            estimate(data)


@pytest.mark.parametrize("function", [mvn.summarize, mvn.closed_form])
@pytest.mark.parametrize("convert", [list, jnp.array, np.ma.masked_invalid])
def test_incomplete_data_are_refused_with_a_pointer_to_fit(function, convert):
    with pytest.raises(ValueError, match="row index 1, column 0, is missing.*use fit"):
        function(convert([[1, 2], [np.nan, 3], [2, 2], [0, 1]]))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("d", [4, 50])
def test_weights_repeat_rows(convert, d):
    rows, counts = sample(200, d), np.arange(200) % 3
    wanted = mvn.closed_form(rows.repeat(counts, 0))
    rows[0], rows[3] = np.nan, np.inf
    for estimate in ESTIMATORS:
        for weights in (counts, counts / counts.sum()):
            assert (
                local_distance(
                    estimate(convert(rows), weights=weights), wanted.mean, wanted.scale_tril
                )
                < 1e-10
            )
    assert mvn.fit(convert(rows), weights=counts > 0).n == (counts > 0).sum()
    for bad, message in [
        (-counts, "row index 1 is -1"),
        (counts[1:], "199 for 200"),
        (0 * counts, "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            mvn.closed_form(convert(rows), weights=bad)


@pytest.mark.usefixtures("x64")
def test_closed_form_is_differentiable_twice():
    def ours(rows, weights):
        gaussian = mvn.closed_form(rows, weights=weights)
        return jnp.sin(gaussian.mean + gaussian.cov + gaussian.scale_tril).sum()

    def plain(rows, weights):
        mean = weights @ rows / weights.sum()
        cov = (weights * (rows - mean).T) @ (rows - mean) / weights.sum()
        return jnp.sin(mean + cov + jnp.linalg.cholesky(cov)).sum()

    for transform in (jax.grad, jax.hessian):
        found, wanted = (
            jax.jit(transform(f, (0, 1)))(ROWS[:12], np.arange(12.0)) for f in (ours, plain)
        )
        assert_close(found, wanted, 1e-10)


def test_under_vmap_a_failure_is_nan_and_spares_the_rest():
    batch = jnp.asarray(np.stack([ROWS, ROWS * [1, 1, 0, 1], sample(60, 4, 1e6)]))
    covs = jax.vmap(mvn.closed_form)(batch).cov
    assert np.isnan(covs[1]).all()
    assert_close(covs[::2], jax.vmap(reference.closed_form)(batch[::2])[1], 1e-5)


@pytest.mark.parametrize("apart", [0.0, 1e3])
def test_a_batch_of_weights_on_the_same_rows(apart):
    """They share a pass, unless a member lies too far from the others or a row is not finite."""
    rows, weights = sample(3001, 3), np.random.default_rng(0).uniform(size=(5, 3001))
    rows[:500] += apart
    weights[0, 500:] = weights[1:, :500] = weights[:, -1] = 0
    rows = rows.astype(np.float32)
    estimate = jax.jit(jax.vmap(lambda x, w: mvn.closed_form(x, weights=w).cov, (None, 0)))
    wanted = np.stack([np.cov(rows.T.astype(float), aweights=w, bias=True) for w in weights])
    assert_close(estimate(rows, weights), wanted, 1e-5)
    rows[-1] = np.nan
    assert_close(estimate(rows, weights), wanted, 1e-5)


@given(
    seed=st.integers(0, 999),
    cuts=st.lists(st.integers(0, 60), max_size=8),
    condition=st.sampled_from([1, 1e10]),
)
def test_any_chunking_and_merge_order_agree(seed, cuts, condition):
    rows, random = sample(60, 4, condition, seed), np.random.default_rng(seed)
    parts = [mvn.summarize(chunk) for chunk in np.split(random.permutation(rows), sorted(cuts))]
    while len(parts) > 1:
        parts.append(
            parts.pop(random.integers(len(parts))).merge(parts.pop(random.integers(len(parts))))
        )
    wanted = mvn.closed_form(rows)
    assert parts[0].n == 60
    for data in (parts[0], iter(np.split(rows, sorted(cuts)))):
        assert (
            local_distance(mvn.closed_form(data), wanted.mean, wanted.scale_tril)
            < 1e-13 * condition**0.5
        )


def test_jax_chunks_with_fewer_rows_than_columns_merge():
    parts = [mvn.summarize(jnp.asarray(chunk)) for chunk in np.split(ROWS, 30)]
    assert_close(jax.jit(mvn.Summary.merge)(*parts[:2]).cov, np.cov(ROWS[:4].T, bias=True), 1e-5)
    assert_close(mvn.closed_form(parts).cov, np.cov(ROWS.T, bias=True), 1e-5)


def test_from_moments():
    cov = np.cov(ROWS.T, bias=True)
    assert_close(mvn.fit(mvn.Summary.from_moments(60, ROWS.mean(0), cov)).cov, cov, 1e-12)
    singular = np.cov(np.column_stack([ROWS, ROWS[:, 0] / 3 + ROWS[:, 1]]).T)
    with pytest.raises(mvn.NoMaximumError, match="'a', 'b', 'e' are collinear"):
        mvn.fit(mvn.Summary.from_moments(60, np.zeros(5), singular, columns="abcde"))
    for n, bad, message in [
        (60, -cov, "semidefinite"),
        (60, np.tril(cov), "symmetric"),
        (0, cov, "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            mvn.Summary.from_moments(n, np.zeros(4), bad)
