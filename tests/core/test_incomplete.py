import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.data import sample, scale_tril, with_gaps
from mvn_jax._data.patterns import arrange, shorten
from mvn_jax._data.sources import Chunk
from tests.support import assert_close, observed_gradients, observed_logpdf

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def value_and_gradients(rows, mean, cov):
    return jax.value_and_grad(
        lambda mean, cov: rows.log_likelihood(mean, jax.numpy.linalg.cholesky(cov)), (0, 1)
    )(mean, cov)


@given(
    seed=st.integers(0, 999),
    pattern=st.sampled_from(["light", "heavy", "monotone", "one entry"]),
    condition=st.sampled_from([1, 1e4, 1e8]),
)
def test_value_and_gradient_match_one_scipy_density_per_row(seed, pattern, condition):
    rows, random = sample(60, 6, condition, seed), np.random.default_rng(seed)
    column = random.integers(0, 6, (60, 1))
    if pattern in ("light", "heavy"):
        rows = with_gaps(rows, 0.15 if pattern == "light" else 0.6, seed)
    else:
        rows[np.arange(6) > column if pattern == "monotone" else np.arange(6) != column] = np.nan
    factor = 1.2 * scale_tril(6, condition, seed)
    mean, cov = 1 + factor @ random.standard_normal(6), factor @ factor.T
    found = value_and_gradients(arrange(Chunk(rows, None, None), None, False), mean, cov)
    wanted = observed_logpdf(rows, mean, cov).sum(), observed_gradients(rows, mean, cov)
    assert_close(found, wanted, 1e-12 + 1e-14 * condition)


@pytest.mark.parametrize(("n", "d", "share"), [(4000, 3, 0.3), (1500, 70, 0.05), (3000, 24, 0.5)])
def test_shortened_and_grouped_rows_keep_the_likelihood(n, d, share):
    rows, mean, cov = with_gaps(sample(n, d), share), np.zeros(d), np.eye(d) + 0.5
    rows = rows[~np.isnan(rows).all(axis=1)]
    short = shorten(Chunk(rows, None, None))
    assert d > 3 or len(short.values) < 50
    wanted = observed_logpdf(rows, mean, cov).sum(), observed_gradients(rows, mean, cov)
    assert_close(value_and_gradients(arrange(short, None, False), mean, cov), wanted, 1e-11)


def test_thousands_of_patterns_need_few_compiled_shapes():
    shares = np.linspace(0, 0.95, 20_000)[:, None]
    assert (
        len(arrange(Chunk(with_gaps(sample(20_000, 60), shares), None, None), None, False).groups)
        <= 6
    )
