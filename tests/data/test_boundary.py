"""What must survive the way in: stored precision, labels, masks and counts."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import threadpoolctl

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax.sklearn import GaussianMLE
from tests.support import assert_close, python

ROWS = sample(200, 3) + np.array([0, 10, 100])
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
SHUFFLED = FRAME[list("cab")]
SUMS = pd.DataFrame(
    np.c_[ROWS[:, 1:], ROWS[:, 1:].sum(axis=1)].astype(np.float32), columns=list("abc")
)


def stored(path):
    mvn.summarize(SUMS).save(path / "part.npz")
    return path / "part.npz"


def parquet(path):
    SUMS.to_parquet(path / "rows.parquet")
    return path / "rows.parquet"


ROUTES = {
    "parquet": parquet,
    "stored summary": stored,
    "mixed frame": lambda _: SUMS.astype({"a": float}),
    "nullable": lambda _: SUMS.convert_dtypes(),
    "polars": lambda _: pl.from_pandas(SUMS),
    "gaps": lambda _: SUMS.where(with_gaps(ROWS, 0.1) == ROWS),
    "merged": lambda _: mvn.summarize(SUMS[:99].astype(float)).merge(mvn.summarize(SUMS[99:])),
    "stream": lambda _: iter([SUMS[:99], SUMS[99:].astype(float)]),
    "float16": lambda _: (SUMS - SUMS.mean()).astype(np.float16),
}


@pytest.mark.parametrize("route", ROUTES)
def test_columns_that_are_collinear_as_stored_have_no_maximum(route, tmp_path):
    with pytest.raises(mvn.NoMaximumError, match="columns 'a', 'b', 'c' "):
        mvn.fit(ROUTES[route](tmp_path))


def test_each_column_has_its_own_precision():
    frame = SUMS[["a", "b"]].assign(time=1.7e9 + 10 * ROWS[:, 0])
    for data in (frame, mvn.summarize(frame), frame.where(with_gaps(ROWS, 0.1) == ROWS)):
        assert mvn.verify(data).verdict.is_maximum
    with pytest.raises(mvn.NoMaximumError):
        mvn.fit(SUMS, mvn.models.graphical(np.ones((3, 3))))
    with pytest.raises(mvn.NoMaximumError):
        GaussianMLE().fit(SUMS)


def test_labels_are_matched_in_every_call():
    fit, gaps = mvn.fit(FRAME), FRAME.where(with_gaps(ROWS, 0.1) == ROWS)
    moments = mvn.Summary.from_moments(200, SHUFFLED.mean(), FRAME.cov(ddof=0)[::-1], columns="bca")
    for data in (mvn.summarize(FRAME).merge(moments), [pa.table(FRAME), pa.record_batch(SHUFFLED)]):
        assert_close(mvn.fit(data).cov, fit.cov, 1e-10)
    assert (
        mvn.verify(SHUFFLED, fit).verdict
        == mvn.verify(FRAME, mvn.closed_form(SHUFFLED)).verdict
        == "global maximum"
    )
    assert_close(mvn.standard_errors(SHUFFLED, fit).mean, fit.sd / 200**0.5, 1e-10)
    assert mvn.fit(SHUFFLED, init=fit).steps == 0
    assert_close(mvn.fit(FRAME, mask=gaps.notna()[list("bca")]).cov, mvn.fit(gaps).cov, 1e-12)
    filled = mvn.impute(pa.table(gaps[list("cab")]), mvn.closed_form(FRAME))
    assert_close(filled.to_pandas()[list("abc")].to_numpy(), mvn.impute(gaps.to_numpy(), fit), 1e-9)
    assert mvn.fit(
        [row[::step] for (_, row), step in zip(FRAME.iterrows(), [1, -1] * 100, strict=True)]
    ).mean == pytest.approx(fit.mean)
    with pytest.raises(ValueError, match="not that of the data"):
        mvn.fit(FRAME, weights=pd.Series(1, index=FRAME.index + 1))


def test_a_masked_array_means_missing():
    gaps = with_gaps(ROWS, 0.1)
    masked = np.ma.masked_equal(np.nan_to_num(gaps, nan=-999), -999)
    wanted = GaussianMLE().fit(gaps)
    for rows in (masked, list(masked)):
        found = GaussianMLE().fit(rows)
        assert_close(
            (found.covariance_, found.score(rows)), (wanted.covariance_, wanted.score(gaps)), 1e-12
        )
        assert_close(mvn.impute(rows, mvn.fit(rows)), mvn.impute(gaps, wanted.result_), 1e-12)


def test_rows_are_counted_exactly():
    for n in range(695, 703):
        rows = sample(n, 10)
        rows[:16, 6] = np.nan
        assert mvn.fit(rows).n == n
    assert "total weight 2e+32" in str(mvn.fit(ROWS, weights=np.full(200, 1e30)))


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize(
    "model", [None, mvn.models.diagonal(), mvn.models.graphical(np.ones((3, 3)))]
)
def test_extreme_scales(model, share):
    def outcome(units):
        rows = with_gaps(ROWS, share) * units
        fit = mvn.fit(rows, model)
        assert mvn.verify(rows, fit).verdict.is_maximum
        return fit.cov / np.outer(units, units), mvn.standard_errors(rows, fit).cov / np.outer(
            units, units
        )

    assert_close(outcome(np.array([1e80, 1e-80, 1])), outcome(np.ones(3)), 1e-8)


def test_compare_knows_the_same_data_and_no_other():
    standard = (ROWS - ROWS.mean(0)) / ROWS.std(0)
    for rows in (standard, with_gaps(standard, 0.1)):
        restricted = mvn.fit(rows, mvn.models.diagonal())
        wanted = mvn.compare(restricted, mvn.fit(rows)).statistic
        same = [rows[::-1, [2, 0, 1]], pd.DataFrame(rows, columns=list("xyz")), jnp.asarray(rows)]
        for data in same + ([mvn.summarize(rows)] if rows is standard else []):
            assert mvn.compare(restricted, mvn.fit(data)).statistic == pytest.approx(
                wanted, rel=1e-4
            )
        for other in (
            rows * [1, -1, 1],
            np.c_[rows[::-1, 0], rows[:, 1:]],
            rows + 1e-4 * np.eye(200, 3),
        ):
            with pytest.raises(ValueError, match="not of the same data"):
                mvn.compare(restricted, mvn.fit(other))
    with pytest.raises(ValueError, match="not of the same data"):
        mvn.compare(
            mvn.fit(FRAME, mvn.models.diagonal()), mvn.fit(FRAME.set_axis(list("cab"), axis=1))
        )


def test_prepared_data_serve_only_their_kind_of_mean():
    data = mvn.prepare(iter([FRAME]), mvn.models.unstructured(mean=mvn.Linear(["a"])))
    assert mvn.fit(data, mvn.models.diagonal(mean=mvn.Linear(["a"], True))).columns == ("b", "c")
    for model in (None, mvn.models.diagonal(mean=mvn.Linear(["b"]))):
        with pytest.raises(ValueError, match="another mean"):
            mvn.fit(data, model)


def test_blas_threads_are_left_as_found():
    rows, before = np.tile(ROWS, (1000, 3)), threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(mvn.summarize, [rows] * 16))
        assert threadpoolctl.threadpool_info() == before


def test_blas_is_not_limited_while_a_function_of_the_user_runs():
    seen = []

    def noted(value):
        seen.append(threadpoolctl.threadpool_info())
        return value

    model = mvn.Model(lambda mean: (noted(mean), 1.0), np.zeros(3))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        mvn.fit(ROWS, model, optimizer=optax.sgd(lambda step: noted(0.5)))
    assert len(seen) >= 2 and all(each == before for each in seen)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_is_told_to_spawn():
    code = """
import multiprocessing, mvn_jax as mvn
def child(rows):
    try:
        mvn.fit(rows)
    except RuntimeError as error:
        return str(error)
mvn.fit([0.0, 1.0])
print(multiprocessing.get_context("fork").Pool(1).apply_async(child, [[0.0, 1.0]]).get(60))
"""
    assert '"spawn"' in python("-c", code)
