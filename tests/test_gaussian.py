import contextlib
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from tests.covariance.test_structures import NAMES, D, make
from tests.support import assert_close, observed_logpdf

MEAN, ROWS = np.linspace(0, 1, D), sample(7, D)


def conditional(mean, cov, seen, rest, values):
    slopes = np.linalg.solve(cov[np.ix_(seen, seen)], cov[np.ix_(seen, rest)])
    left = cov[np.ix_(rest, rest)] - cov[np.ix_(rest, seen)] @ slopes
    return mean[rest] + (values - mean[seen]) @ slopes, left


@pytest.mark.parametrize("name", NAMES)
def test_every_method_against_the_dense_matrix(name):
    gaussian, other = mvn.Gaussian(MEAN, make(name)), mvn.Gaussian(-MEAN, make("low rank"))
    cov, gaps = gaussian.cov, with_gaps(ROWS, 0.4)
    assert type(cov) is type(gaussian.logpdf(ROWS)) is np.ndarray and cov.dtype == float
    assert type(gaussian.covariance) is type(make(name))
    assert_close(gaussian.logpdf(gaps, gaps == gaps), observed_logpdf(gaps, MEAN, cov), 1e-11)
    distances = ((ROWS - MEAN) * np.linalg.solve(cov, (ROWS - MEAN).T).T).sum(axis=1)
    assert_close(gaussian.mahalanobis(ROWS), distances, 1e-11)
    assert gaussian.entropy() == pytest.approx(multivariate_normal(MEAN, cov).entropy(), rel=1e-12)
    for p, q in [(gaussian, other), (other, gaussian), (gaussian, gaussian)]:
        cross = np.trace(np.linalg.solve(q.cov, p.cov)) / 2 - multivariate_normal.logpdf(
            p.mean, q.mean, q.cov
        )
        assert p.kl(q) == pytest.approx(cross - p.entropy(), abs=1e-10)
    assert_close(gaussian.marginal([4, 1]).cov, cov[np.ix_([4, 1], [4, 1])], 1e-12)
    for seen in ([5, 0], [3, 4, 5], [1, 4]):
        rest, given = np.setdiff1d(range(D), seen), gaussian.condition(seen, ROWS[:, seen])
        assert_close(
            (given.mean, given.cov), conditional(MEAN, cov, seen, rest, ROWS[:, seen]), 1e-10
        )

    filled, sd = mvn.impute(gaps, gaussian, return_sd=True)
    for row, values, spread in zip(gaps, filled, sd, strict=True):
        seen, rest = np.flatnonzero(row == row), np.flatnonzero(row != row)
        mean, left = conditional(MEAN, cov, seen, rest, row[seen])
        np.testing.assert_allclose(
            [values[rest], spread[rest] ** 2], [mean, np.diag(left)], atol=1e-10
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_batches_in_jax_agree_with_single_ones_on_the_host(name):
    def outputs(gaussian, rows):
        given = gaussian.condition([3, 4, 5], rows[..., 3:])
        own = (gaussian.logpdf(rows), gaussian.entropy(), gaussian.marginal([2, 0]).cov)
        return *own, given.mean, given.cov, gaussian.kl(mvn.Gaussian(MEAN, make("diagonal")))

    batch = mvn.Gaussian(ROWS[:2], make(name, (2,)))
    single = outputs(jax.tree.map(lambda leaf: leaf[1], batch), ROWS[3])
    with jax.enable_x64(True):
        assert_close([part[1] for part in jax.jit(outputs)(batch, ROWS[2:4])], single, 1e-10)
    assert_close([part[1] for part in outputs(batch, ROWS[2:4])], single, 1e-10)
    draws = batch.sample(jax.random.key(0), 40_000)
    assert draws.shape == (40_000, 2, D)
    assert np.abs(np.cov(draws[:, 1].T) - batch.cov[1]).max() < 0.03 * batch.cov[1].max()


def test_structure_survives_where_it_can():
    def kind(gaussian):
        return type(gaussian.covariance)

    for name, structure in [
        ("diagonal", mvn.Diagonal),
        ("low rank", mvn.LowRank),
        ("kronecker", mvn.Kronecker),
    ]:
        gaussian = mvn.Gaussian(MEAN, make(name))
        assert (
            kind(gaussian.marginal([0, 2, 3, 5]))
            is kind(gaussian.condition([1, 4], [0, 0]))
            is structure
        )
    wide = mvn.Gaussian(np.zeros(50_000), mvn.LowRank(np.ones((50_000, 1)), np.ones(50_000)))
    assert wide.condition([0], [2.0]).marginal([0]).mean == pytest.approx(1)
    assert wide.kl(mvn.Gaussian(wide.mean, 1.0)) == pytest.approx((50_000 - np.log(50_001)) / 2)


def test_names():
    frame = pd.DataFrame(sample(30, 3), columns=list("abc"))
    gaussian, shuffled = mvn.closed_form(frame), frame[list("cab")]
    assert_close(gaussian.logpdf(shuffled), gaussian.logpdf(frame.to_numpy()), 1e-14)
    assert gaussian.kl(mvn.Gaussian(shuffled.mean(), frame.cov(ddof=0)[::-1])) == pytest.approx(
        0, abs=1e-12
    )
    given = gaussian.condition(["a", "c"], shuffled[["c", "a"]])
    assert given.columns == ("b",)
    assert_close(given.mean[:, 0], mvn.impute(frame.assign(b=np.nan), gaussian).b.to_numpy(), 1e-12)
    for call, message in [
        (lambda: given.logpdf(frame[["b"]][::-1]), "another order"),
        (lambda: gaussian.marginal(["a", "z"]), "no column 'z'"),
        (lambda: gaussian.marginal([0, 0]), "none twice"),
        (lambda: gaussian.condition(["a"], [[np.nan]]), "use impute"),
        (lambda: mvn.Gaussian(np.zeros(2), mvn.Diagonal([1.0, -1])), "not positive definite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("gaps", [[0, 1], [1], [2], [1, 2]])
@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_conditioning_is_as_accurate_as_it_is_well_posed(gaps, run):
    factor = np.array([[8, 0, 0, 0], [14.4, 1e-11, 0, 0], [0.8, 0.1, 0.6, 0], [0.3, 0, 0.2, 1]])
    row, seen = factor @ [0.5, -1, 2, 1], [j for j in range(4) if j not in gaps]
    with mpmath.workdps(60):
        own = mpmath.matrix(factor[seen].tolist())
        scores = own.T * mpmath.lu_solve(own * own.T, mpmath.matrix(row[seen].tolist()))
        wanted = np.array((mpmath.matrix(factor.tolist()) * scores).tolist(), float).T
    row[gaps] = np.nan
    found = run(mvn.impute)(row[None], mvn.Gaussian(np.zeros(4), scale_tril=factor))
    assert_close(found, wanted, 1e-4 if gaps == [2] else 1e-12)  # seen, the two amplify rounding


@pytest.mark.usefixtures("x64")
def test_impute_and_sample_are_differentiable():
    gaps = with_gaps(ROWS, 0.4)

    def total(cov, rows):
        gaussian = mvn.Gaussian(MEAN, (cov + cov.T) / 2)
        filled, sd = mvn.impute(jnp.where(gaps == gaps, rows, np.nan), gaussian, return_sd=True)
        return jnp.sin(filled + sd + gaussian.sample(jax.random.key(0))).sum()

    point, direction = (make("dense").matrix, ROWS), (np.cos(np.eye(D)), np.cos(ROWS))
    above, below = (
        total(*(a + h * b for a, b in zip(point, direction, strict=True))) for h in (1e-6, -1e-6)
    )
    slopes = jax.jit(jax.grad(total, (0, 1)))(*point)
    assert sum(map(jnp.vdot, slopes, direction)) == pytest.approx(
        float(above - below) / 2e-6, rel=1e-6
    )


@pytest.mark.slow
def test_gaussians_with_a_dense_covariance_are_one_pytree():
    rows, cov = jnp.asarray(sample(50, 2)), jnp.array([[2.0, 1], [1, 1]])
    ways = [
        mvn.Gaussian(jnp.zeros(2), cov),
        mvn.Gaussian(jnp.zeros(2), scale_tril=jnp.eye(2)),
        mvn.closed_form(rows),
        mvn.fit(rows).gaussian,
        mvn.Gaussian(MEAN, make("dense")).condition([0, 1, 2, 3], np.ones(4)),
        mvn.Gaussian(MEAN, make("autoregressive")).marginal([0, 3]),
    ]
    assert len({jax.tree.structure(gaussian) for gaussian in ways}) == 1
    assert np.array_equal(ways[0].cov, cov)

    def step(gaussian, _=None):
        return mvn.closed_form(rows, weights=jnp.exp(0.1 * gaussian.logpdf(rows))), None

    scanned, _ = jax.lax.scan(step, ways[0], length=2)
    assert_close(scanned.cov, step(step(ways[0])[0])[0].cov, 1e-5)


@pytest.mark.parametrize(
    "make_cov", [lambda matrix: matrix, lambda matrix: mvn.Diagonal(matrix[0])]
)
def test_nothing_that_a_caller_holds_can_change_a_gaussian(make_cov):
    mean, matrix = np.zeros(2), np.array([[2.0, 1], [1, 2]])
    gaussian = mvn.Gaussian(mean, make_cov(matrix))
    summary, before = mvn.Summary.from_moments(10, mean, matrix), gaussian.logpdf(ROWS[:, :2])
    for own in (gaussian, pickle.loads(pickle.dumps(gaussian))):
        held = [mean, matrix, own.mean, own.cov, own.sd, own.scale_tril]
        for array in held + jax.tree.leaves((own, own.covariance)):
            with contextlib.suppress(ValueError):
                array += 1
        assert np.array_equal(own.logpdf(ROWS[:, :2]), before)
    assert not summary.mean.any()


def test_a_number_is_a_name_where_columns_are_named_by_numbers():
    def gaussian(columns):
        return mvn.Gaussian(pd.Series([10.0, 20, 30], columns), 1.0)

    assert gaussian([1, 2, 3]).marginal([1, 3]).mean.tolist() == [10, 30]
    assert gaussian([0, 1, 2]).marginal([-1]).mean.tolist() == [30]
    assert gaussian(list("abc")).marginal([1]).columns == ("b",)
    for columns in ([1, 2, 3], ["a", 2.0, "c"]):
        with pytest.raises(ValueError, match="no column 0"):
            gaussian(columns).marginal([0])


def test_draws_and_conditional_means_compile_at_most_two_programs_for_a_new_size(compilations):
    gaussian, key = mvn.Gaussian(jnp.zeros(D), make("low rank")), jax.random.key(0)
    for n in (3, 5):
        values = jax.device_put(np.ones((n, 1), np.float32))
        compilations.clear()
        assert gaussian.sample(key, n).shape == (n, D)
        assert len(compilations) == 1
        compilations.clear()
        assert gaussian.condition([0], values).mean.shape == (n, D - 1)
    assert len(compilations) == 2


def test_a_density_is_of_the_rows_as_they_were_when_it_was_asked_for():
    """JAX reads well-aligned NumPy arrays in place, and later. Some of these views are aligned."""
    buffer, cov = np.empty(400_000 + 16, np.float32), np.eye(4, dtype=np.float32)
    for offset in range(16):
        buffer[:] = 0
        found = mvn.logpdf(buffer[offset:][:400_000].reshape(-1, 4), np.zeros(4, np.float32), cov)
        buffer[::-1] = np.nan
        np.testing.assert_allclose(found, -2 * np.log(2 * np.pi), rtol=1e-6)
