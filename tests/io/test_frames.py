"""A frame in memory is understood as the same table in a file is."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mvn_jax as mvn

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))


def test_the_pandas_index_of_an_arrow_table_is_no_variable():
    frame = FRAME.query("a > 0")
    found = mvn.closed_form(pa.Table.from_pandas(frame))
    assert found.columns == ("a", "b", "c")
    assert_allclose(found.mean, frame.mean(), 1e-12)
    gappy = pa.Table.from_pandas(frame.mask(frame > 1))
    assert mvn.impute(gappy, found).to_pandas().index.equals(frame.index)


@pytest.mark.parametrize(
    "matrix", [FRAME.corr(), FRAME.cov(), FRAME.set_axis(range(3), axis=1).corr()]
)
def test_a_matrix_is_not_taken_for_rows(matrix):
    with pytest.raises(ValueError, match="correlation matrix, not rows") as caught:
        mvn.summarize(matrix)
    advice = str(caught.value).split("pass ")[1]
    summary = eval(advice, {"mvn": mvn, "np": np, "n": 40, "matrix": matrix})
    assert summary.columns == tuple(matrix.columns)
    assert_allclose(summary.cov, matrix * 39 / 40, 1e-12)


def test_other_square_frames_are_rows():
    assert mvn.summarize(FRAME[:3].set_axis(list("abc"))).n == 3
