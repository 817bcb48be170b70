"""A wide structure forms no d x d array unasked: it does without, or refuses."""

import tracemalloc

import numpy as np
import pytest

import mvn_jax as mvn
from mvn_jax import covariance

WIDTH = 101 * 100
ROWS = np.random.default_rng(0).standard_normal((6, WIDTH))
GAPS = ROWS.copy()
GAPS[0, 5] = np.nan
SERIAL = mvn.Gaussian(np.zeros(WIDTH), covariance.Autoregressive(np.ones(WIDTH), np.array(0.5)))


@pytest.fixture(autouse=True)
def little_memory():
    tracemalloc.start(1)
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * WIDTH**2  # a quarter of the matrix


def test_a_serial_gap_is_filled_from_its_neighbours():
    filled, sd = mvn.impute(np.tile(GAPS[0], (101, 1)), SERIAL, return_sd=True)
    np.testing.assert_allclose(filled[:, 5], 0.4 * (ROWS[0, 4] + ROWS[0, 6]))
    np.testing.assert_allclose(sd[:, 5] ** 2, 0.6)


def test_a_divergence_from_independent_columns():
    white = mvn.Gaussian(np.zeros(WIDTH), 1.0)
    trace = (2 + 1.25 * (WIDTH - 2)) / 0.75
    assert white.kl(SERIAL) == pytest.approx((trace - WIDTH + (WIDTH - 1) * np.log(0.75)) / 2)


@pytest.mark.slow
def test_a_start_from_another_structure():
    fit = mvn.fit(ROWS, mvn.models.factor(1), init=SERIAL, max_steps=1, throw=False)
    assert np.isfinite(fit.log_likelihood)


@pytest.mark.parametrize(
    "call",
    [
        lambda: mvn.fit(GAPS, mvn.models.kronecker(101, 100)),
        lambda: mvn.impute(
            GAPS, mvn.Gaussian(SERIAL.mean, mvn.Kronecker(np.eye(101), np.eye(100)))
        ),
        lambda: SERIAL.condition([0], [1.0]),
        lambda: SERIAL.marginal(range(1, WIDTH)),
        lambda: SERIAL.kl(SERIAL),
        lambda: mvn.standard_errors(
            ROWS, mvn.fit(ROWS, mvn.models.isotropic(mean=SERIAL.mean)), "expected"
        ),
    ],
)
def test_what_needs_the_matrix_is_refused(call):
    with pytest.raises(ValueError, match="limited to 10,000 columns"):
        call()
