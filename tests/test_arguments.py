"""What the densities make of host digits, labels and masked arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from tests.support import assert_close, observed_logpdf

ROWS = sample(50, 3) * [1, 5, 25]
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
SHUFFLED = FRAME[list("cab")]
MEAN, COV = FRAME.mean(), FRAME.cov()
DENSITIES = observed_logpdf(ROWS, MEAN.to_numpy(), COV.to_numpy())


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint32])
def test_host_rows_keep_their_digits_until_they_are_centred(dtype):
    rows = (3e9 + 100 * ROWS).astype(dtype)
    mean, cov = np.full(3, 3e9, np.float32), 1e4 * COV.to_numpy()
    wanted = observed_logpdf(rows.astype(float), mean.astype(float), cov)
    assert_close(mvn.logpdf(rows, mean, cov), wanted, 1e-5)
    assert_close(jax.jit(lambda mean: mvn.logpdf(rows, mean, cov))(mean), wanted, 1e-5)
    for data in (rows, mvn.summarize(rows)):
        total = jax.jit(jax.value_and_grad(lambda mean: mvn.log_likelihood(data, mean, cov)))  # noqa: B023
        slope = np.linalg.solve(cov, (rows - mean.astype(float)).sum(axis=0))
        assert_close(total(mean), (wanted.sum(), slope), 1e-4)


def test_a_host_mean_keeps_its_digits_against_jax_rows():
    rows, mean = jnp.asarray(1e6 + ROWS), 1e6 + MEAN.to_numpy()
    wanted = observed_logpdf(np.asarray(rows, float), mean, COV.to_numpy())
    assert_close(jax.jit(lambda rows: mvn.logpdf(rows, mean, COV))(rows), wanted, 1e-5)
    assert_close(mvn.log_likelihood(rows, mean, COV), wanted.sum(), 1e-5)
    assert_close(mvn.logpdf(np.array([1.7e9 + 1]), 1.7e9 + 0.5, 1.0), np.array([-1.0439385]), 1e-6)


def test_host_weights_do_not_wrap():
    weights = np.full(50, 2**33)
    assert_close(
        mvn.log_likelihood(ROWS, MEAN, COV, weights=weights), 2**33 * DENSITIES.sum(), 1e-5
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table, pa.record_batch])
def test_columns_are_matched_by_name(convert):
    assert_close(mvn.logpdf(convert(SHUFFLED), MEAN[::-1], COV[::-1]), DENSITIES, 1e-5)
    summary = mvn.Summary.from_moments(
        50, SHUFFLED.mean().to_numpy(), SHUFFLED.cov(ddof=0).to_numpy(), columns="cab"
    )
    assert_close(mvn.log_likelihood(summary, MEAN, COV), DENSITIES.sum(), 1e-5)


def test_labels_of_rows_structures_and_masks():
    assert_close(mvn.logpdf(SHUFFLED.iloc[0], MEAN, COV), DENSITIES[0], 1e-5)
    gaps = SHUFFLED.where(SHUFFLED > 0).convert_dtypes()
    wanted = observed_logpdf(
        np.where(ROWS > 0, ROWS, np.nan), MEAN.to_numpy(), np.diag(FRAME.var())
    )
    for mask in (
        gaps.notna()[list("bca")],
        gaps.notna().to_numpy(),
        gaps.notna().astype("boolean"),
    ):
        found = mvn.logpdf(gaps, MEAN, mvn.Diagonal(FRAME.var()[::-1]), mask=mask)
        assert_close(found, wanted, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((FRAME.rename(columns={"a": "z"}), MEAN, COV), {}, "expected the columns"),
        ((SHUFFLED, MEAN, COV.to_numpy()), {}, "cov has no labels"),
        ((FRAME, FRAME[::-1], COV), {}, "another order"),
        ((FRAME, FRAME.set_axis(range(1, 51)), COV), {}, "not that of the data"),
        ((FRAME.a, FRAME.b[::-1], np.eye(1)), {}, "another order"),
        ((FRAME, MEAN, COV), {"weights": FRAME.a.abs()[::-1]}, "weights"),
        ((FRAME, MEAN, COV), {"mask": FRAME.notna()[::-1]}, "mask"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        mvn.log_likelihood(*arguments, **options)


def test_a_masked_array_means_missing():
    gaps = with_gaps(ROWS, 0.3)
    masked = np.ma.masked_equal(np.nan_to_num(gaps, nan=-999), -999)
    wanted = observed_logpdf(gaps, MEAN.to_numpy(), COV.to_numpy())
    for rows in (masked, list(masked), [list(row) for row in masked]):
        assert_close(mvn.logpdf(rows, MEAN, COV), wanted, 1e-5)
