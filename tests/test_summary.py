import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mvn_jax as mvn
from benchmarks.data import sample
from tests.kernels.test_reduce import assert_summarizes, awkward
from tests.support import assert_close

ROWS = sample(60, 4)


@jax.jit
def streamed(batches, decay=1.0):
    def add(summary, batch):
        return summary.merge(mvn.summarize(batch), decay), None

    return lax.scan(add, mvn.Summary.empty(batches.shape[-1]), batches)[0]


@pytest.mark.slow
def test_a_million_float32_batches_do_not_drift():
    """Late batches move the mean, the root and the weight by less than their rounding."""
    count, weight = 1_000_000, np.float32(0.1)
    trend = np.linspace(0, 1, count, dtype=np.float32)[:, None, None]
    noise = np.random.default_rng(0).standard_normal((count, 1, 2), np.float32)
    batches = (1000 + trend + noise * (1 + trend / 20))[..., [0, 1, 1]]

    def add(summary, batch):
        return summary.merge(mvn.summarize(batch, weights=jnp.full(1, weight))), None

    summary = lax.scan(add, mvn.Summary.empty(3), batches)[0]
    rows = batches[:, 0].astype(float)
    assert summary.n == pytest.approx(count * float(weight), rel=2e-7)
    np.testing.assert_allclose(summary.mean, rows.mean(axis=0), rtol=1e-7)
    np.testing.assert_allclose(summary.cov, np.cov(rows.T, bias=True), atol=2e-6)


def test_singular_batches_merge():
    for seed in range(10):
        for rows in awkward(60, 8, seed):
            assert_summarizes(streamed(rows.reshape(20, 3, 8)), rows)


@pytest.mark.parametrize("decay", [0.0, 0.3, 0.9, 1.0])
def test_decay_fades_the_old_rows(decay):
    batches = ROWS.reshape(6, 10, 4)
    weights = np.repeat(decay ** np.arange(5, -1, -1.0), 10)
    wanted = weights.sum(), np.average(ROWS, 0, weights), np.cov(ROWS.T, aweights=weights, ddof=0)
    on_host = mvn.summarize(batches[0])
    for batch in batches[1:]:
        on_host = on_host.merge(mvn.summarize(batch), decay=decay)
    for summary, tolerance in [(on_host, 1e-13), (streamed(batches, decay), 1e-5)]:
        assert_close((summary.n, summary.mean, summary.cov), wanted, tolerance)
        assert summary.rows == np.count_nonzero(weights)


def test_a_bad_decay_is_refused_or_nan():
    summary = mvn.summarize(ROWS)
    for decay in (-0.5, np.nan, np.inf, [1.0, 1.0]):
        with pytest.raises(ValueError, match="decay must be"):
            summary.merge(summary, decay)
    assert np.isnan(streamed(ROWS.reshape(6, 10, 4), -0.5).cov).all()


@pytest.mark.usefixtures("x64")
def test_the_derivative_in_the_decay():
    first, second = mvn.summarize(ROWS[:20]), mvn.summarize(ROWS[20:])

    def plain(decay):
        weights = jnp.where(np.arange(60) < 20, decay, 1)
        return jnp.cov(ROWS.T, aweights=weights, ddof=0)

    for decay in (0.2, 1.0, 3.0):
        found = jax.jacfwd(lambda decay: first.merge(second, decay).cov)(decay)
        assert_close(found, jax.jacfwd(plain)(decay), 1e-12)


def test_an_empty_summary():
    empty, summary = mvn.Summary.empty(4), mvn.summarize(jnp.asarray(ROWS))
    assert empty.root.dtype == np.float32
    for merged in (empty.merge(summary), summary.merge(empty), empty.merge(empty).merge(summary)):
        assert merged.n == 60
        np.testing.assert_array_equal(merged.root, summary.root)
    with pytest.raises(ValueError, match="empty"):
        mvn.closed_form(empty)
    for arguments, message in [((0,), "d must be"), ((2.5,), "d must be"), ((2, int), "float32")]:
        with pytest.raises(ValueError, match=message):
            mvn.Summary.empty(*arguments)
    with jax.enable_x64(True):
        assert mvn.Summary.empty(4).root.dtype == np.float64
        assert mvn.Summary.empty(4, np.float32).merge(summary).root.dtype == np.float32


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_any_summary_starts_a_scan(convert):
    def add(summary, batch):
        return summary.merge(mvn.summarize(batch)), None

    summary = lax.scan(add, mvn.summarize(convert(ROWS[:10])), ROWS[10:].reshape(5, 10, 4))[0]
    assert_close(summary.cov, np.cov(ROWS.T, bias=True), 1e-5)


def shrunk_by_oas(cov, n):
    d, target = len(cov), jnp.trace(cov) / len(cov)
    squares = (cov**2).mean()
    strength = (squares + target**2) / ((n + 1) * (squares - target**2 / d))
    return (1 - strength) * cov + strength * target * jnp.eye(d)


def plain_cov(rows, weights):
    return jnp.cov(rows.T, aweights=weights, ddof=0)


def merged_halves(rows, weights):
    first, second = (mvn.summarize(rows[part::2], weights=weights[part::2]) for part in (0, 1))
    return mvn.Summary.empty(rows.shape[1]).merge(first).merge(second)


def residual_variances(rows, weights):
    cov = plain_cov(rows, weights)
    return jnp.diag(cov)[1:] - cov[0, 1:] ** 2 / cov[0, 0]


def fitted_variances(rows, weights):
    model = mvn.models.diagonal(mean=mvn.Linear(rows[:, :1], intercept=True))
    return mvn.fit(rows[:, 1:], model, weights=weights).sd ** 2


ALONG_NEW_DIRECTIONS = {
    "summarize": (lambda x, w: mvn.summarize(x, weights=w).cov, plain_cov),
    "merge": (lambda x, w: merged_halves(x, w).cov, plain_cov),
    "select": (
        lambda x, w: mvn.summarize(x, weights=w).select([3, 2, 1, 0]).cov[::-1, ::-1],
        plain_cov,
    ),
    "likelihood": (
        lambda x, w: mvn.log_likelihood(merged_halves(x, w), x[0], np.cov(ROWS.T)),
        lambda x, w: w @ jax.scipy.stats.multivariate_normal.logpdf(x, x[0], np.cov(ROWS.T)),
    ),
    "shrinkage": (
        lambda x, w: mvn.closed_form(x, "oas", weights=w).cov,
        lambda x, w: shrunk_by_oas(plain_cov(x, w), w.sum()),
    ),
    "shrunk fit": (
        lambda x, w: mvn.fit(x, shrinkage="oas", weights=w).cov,
        lambda x, w: shrunk_by_oas(plain_cov(x, w), w.sum()),
    ),
    "regression": (fitted_variances, residual_variances),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ALONG_NEW_DIRECTIONS)
def test_a_row_of_weight_zero_may_add_a_direction(name):
    ours, plain = ALONG_NEW_DIRECTIONS[name]
    rows, weights = ROWS[:6], np.array([10.0, 20, 30, 0, 0, 0])
    found = jax.jit(jax.jacrev(lambda weights: ours(rows, weights)))(weights)
    assert_close(found, jax.jacfwd(lambda weights: plain(rows, weights))(weights), 1e-8)


def test_a_row_of_weight_zero_may_vary_in_a_constant_column():
    rows, weights = jnp.asarray(ROWS[:9]).at[:7, 1].set(0), jnp.arange(9) < 7

    def ours(weights):
        return mvn.log_likelihood(mvn.summarize(rows, weights=weights), rows[0], 2.0)

    assert_close(jax.grad(ours)(weights * 1.0), mvn.logpdf(rows, rows[0], 2.0), 1e-5)


def test_a_batch_of_weight_zero_has_no_gradient_in_its_rows():
    def total(rows):
        return mvn.summarize(ROWS).merge(mvn.summarize(rows, weights=jnp.zeros(5))).cov.sum()

    np.testing.assert_array_equal(jax.grad(total)(jnp.asarray(ROWS[:5])), 0)
