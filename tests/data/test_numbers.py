"""Every way of storing real numbers gives those numbers."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from scipy.stats import multivariate_normal

import mvn_jax as mvn
from benchmarks.data import sample
from mvn_jax._arrays.numbers import as_numbers
from tests.support import assert_close

ROWS = sample(50, 2).round(3)
GAPS = np.where(np.eye(50, 2), np.nan, ROWS)
DECIMALS = pd.DataFrame(GAPS, columns=list("ab")).map(
    lambda x: None if np.isnan(x) else Decimal(f"{x:.3f}")
)
TIMES = 17 * 10**17 + 10**12 * np.arange(50) + 1
SMALL = np.arange(50, dtype=np.int32) % 7

FRAMES = {
    "Decimal objects": (DECIMALS, GAPS),
    "Arrow decimals": (pa.table(DECIMALS), GAPS),
    "Arrow decimals in pandas": (pa.table(DECIMALS).to_pandas(types_mapper=pd.ArrowDtype), GAPS),
    "polars decimals": (pl.from_arrow(pa.table(DECIMALS)), GAPS),
    "objects": (pd.DataFrame([[1, 0.5], [None, pd.NA]], dtype=object), [[1, 0.5], [np.nan] * 2]),
    "sparse": (pd.DataFrame(GAPS).astype(pd.SparseDtype(float)), GAPS),
    "big-endian": (pd.DataFrame(GAPS.astype(">f8")), GAPS),
    "float16": (pd.DataFrame(GAPS.astype("f2")), GAPS.astype("f2")),
    "long integers": (pa.table({"time": TIMES, "small": SMALL}), np.c_[TIMES, SMALL]),
    "long integers and null": (pa.table({"time": [2**60 + 1, None]}), [[2.0**60], [np.nan]]),
}


@pytest.mark.parametrize("name", FRAMES)
def test_numeric_frames_are_rounded_correctly(name):
    frame, wanted = FRAMES[name]
    np.testing.assert_array_equal(as_numbers(frame, "data").values * 1.0, np.asarray(wanted, float))


@pytest.mark.parametrize("dtype", [">f4", pd.SparseDtype(np.float32)])
def test_the_stored_precision_is_known(dtype):
    assert mvn.summarize(pd.DataFrame(ROWS).astype(dtype)).epsilon.tolist() == [2.0**-23] * 2


def test_text_in_a_frame_stays_text():
    with pytest.raises(ValueError, match="not real numbers .* in column 'b'"):
        mvn.summarize(DECIMALS.assign(b=pd.Series(["1.5", 2.5] * 25, dtype=object)))


@pytest.mark.parametrize("lazy", [pyarrow.dataset.dataset, lambda t: pl.from_arrow(t).lazy()])
def test_a_lazy_table_is_refused_as_such(lazy):
    with pytest.raises(ValueError, match="is lazy. Collect it first"):
        mvn.summarize(lazy(pa.table(list(ROWS.T), ["a", "b"])))


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">i4", np.longdouble])
def test_arrays_of_a_type_that_jax_lacks(dtype):
    rows, mean, cov = (np.asarray(x).astype(dtype) for x in (9 * ROWS, [1, 2], [[4, 1], [1, 9]]))
    wanted = multivariate_normal.logpdf(*(x.astype(float) for x in (rows, mean, cov)))
    assert_close(mvn.logpdf(rows, mean, cov), wanted, 1e-6)
    total = mvn.log_likelihood(rows, mean, cov, weights=SMALL.astype(dtype))
    assert total == pytest.approx(SMALL @ wanted, rel=1e-6)
    assert_close(mvn.summarize(rows).cov, np.cov(rows.astype(float).T, bias=True), 1e-13)
