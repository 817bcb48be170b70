"""Known rows whose weights are traced: a row of weight zero changes nothing."""

import jax
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax._data.prepare import traced_dataset_of
from mvn_jax._data.sources import Source
from mvn_jax.covariance import Dense
from tests.support import assert_close, observed_gradients, observed_logpdf

ROWS = sample(300, 3)
JUNK = [0, -9999, 999_999_999, 1e18, 1e300, np.inf, np.nan]
IS_REAL = np.arange(1000) % 10 >= 7  # most of the rows are junk
WEIGHTS = IS_REAL * np.linspace(1, 2, 1000)


def among_junk(rows):
    table = np.resize(JUNK, (1000, 1)) * np.ones(rows.shape[1])
    table[IS_REAL] = rows
    return table


@pytest.mark.parametrize("x64", [False, True])
def test_a_closed_form_keeps_the_digits_of_the_rows_that_count(x64):
    rows = among_junk(1.7e9 + ROWS)
    rows[0, 0] = np.nan
    wanted = np.cov((rows[IS_REAL] - 1.7e9).T, aweights=WEIGHTS[IS_REAL], bias=True)
    with jax.enable_x64(x64):
        cov = jax.jit(lambda weights: mvn.closed_form(rows, weights=weights).cov)
        assert_close(cov(WEIGHTS), wanted, 1e-12 if x64 else 1e-5)
        for bad in (0, 5):  # a gap, and an infinity
            assert np.isnan(cov(WEIGHTS + (np.arange(1000) == bad))).all()


def test_each_member_of_a_batch_has_its_own_centre_and_derivative():
    levels = np.repeat([0, 1e6, -1e8], 100)
    rows, groups = ROWS + levels[:, None], 1.0 * (levels == np.unique(levels)[:, None])

    def variance(weights):
        return mvn.summarize(rows, weights=weights).cov[0, 0]

    values = jax.vmap(variance)(groups)
    slopes = jax.grad(lambda groups: jax.vmap(variance)(groups).sum())(groups)
    for group, value, slope in zip(groups > 0, values, slopes, strict=True):
        squares = (rows[group, 0] - rows[group, 0].mean()) ** 2
        assert value == pytest.approx(squares.mean(), rel=1e-5)
        np.testing.assert_allclose(slope[group], (squares - squares.mean()) / 100, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.1])
def test_a_fit_is_that_of_the_rows_that_count(share):
    real = with_gaps(0.1 + ROWS / 1000, share)
    rows, wanted = among_junk(real), mvn.fit(real, weights=WEIGHTS[IS_REAL])
    fit = jax.jit(lambda weights: mvn.fit(rows, weights=weights))(WEIGHTS)
    assert (fit.rows_used, fit.empty_rows, fit.missing_cells) == (
        wanted.rows_used,
        wanted.empty_rows,
        wanted.missing_cells,
    )
    assert_close(fit.cov, wanted.cov, 2e-4)
    assert_close(fit.log_likelihood, wanted.log_likelihood, 1e-5)


def test_a_row_of_weight_zero_may_be_so_far_away_that_its_distance_overflows():
    real = with_gaps(ROWS / 1000, 0.1)
    rows, mean, cov = among_junk(real), np.zeros(3), np.eye(3) / 1e6
    in_params = jax.value_and_grad(mvn.log_likelihood, argnums=(1, 2))
    found = in_params(rows, mean, cov, weights=1.0 * IS_REAL, mask=~np.isnan(rows))
    wanted = observed_logpdf(real, mean, cov).sum(), observed_gradients(real, mean, cov)
    assert_close(found, wanted, 1e-5)


@pytest.mark.usefixtures("x64")
def test_stand_ins_for_traced_rows_have_their_likelihood():
    design, weights = sample(3000, 1, seed=1), np.arange(3000) % 4 / 2
    rows = np.where(weights[:, None] > 0, with_gaps(sample(3000, 3) + design, 0.1), np.inf)
    needs = mvn.models.unstructured(mean=mvn.Linear(design)).bound(None, float).needs()

    @jax.jit
    def both(weights):
        dataset = traced_dataset_of(Source(rows, weights, None, None, design), needs)
        short, whole = dataset.data, dataset.fuller_data
        assert len(short.values) < len(whole.values) / 4
        cov = Dense(np.cov(ROWS.T))
        return [data.log_likelihood(1 + data.design * ROWS[0], cov) for data in (short, whole)]

    assert_close(*both(weights), 1e-12)


@pytest.mark.slow
def test_junk_whose_square_overflows_only_in_the_units_of_the_data():
    real, model = with_gaps(ROWS * 1e-11, 0.1), mvn.models.compound_symmetry()
    rows = among_junk(real)
    fit = jax.jit(lambda weights: mvn.fit(rows, model, weights=weights))(WEIGHTS)
    assert_close(fit.cov, mvn.fit(real, model, weights=WEIGHTS[IS_REAL]).cov, 2e-4)
