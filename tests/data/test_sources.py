import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax._data import chunks, reader, sources
from mvn_jax._data.needs import Needs
from tests.support import assert_close

ROWS = sample(3000, 3)
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
COV = np.cov(ROWS.T, bias=True)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 600)


def test_paths_of_every_kind_are_matched_by_name(tmp_path):
    paths = [tmp_path / name for name in ("one.csv.gz", "two.parquet", "three.npz")]
    FRAME[:1000].to_csv(paths[0])
    FRAME[1000:2000][list("cab")].to_parquet(paths[1])
    mvn.summarize(FRAME[2000:][list("bca")]).save(paths[2])
    for data in (paths, iter(paths)):
        fit = mvn.fit(data)
        assert fit.columns == ("a", "b", "c")
        assert_close(fit.cov, COV, 1e-12)
    mvn.summarize(FRAME.rename(columns={"a": "z"})).save(paths[2])
    with pytest.raises(ValueError, match="three.npz does not match"):
        mvn.fit(paths)


def test_memory_maps(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    for mode in ("r", "c"):
        assert_close(
            mvn.closed_form(np.load(tmp_path / "rows.npy", mmap_mode=mode)).cov, COV, 1e-13
        )


def test_an_iterator_may_reuse_its_buffer_and_vary_its_length(compilations):
    def refilled():
        buffer = np.empty((3000, 3))
        for chunk in np.split(ROWS, [0, 1, 3, 40, 41, 900, 1000, 2999]):
            buffer[: len(chunk)] = chunk
            yield buffer[: len(chunk)]

    assert_close(mvn.closed_form(refilled()).cov, COV, 1e-13)
    weights = np.arange(3000) % 3
    assert_close(
        mvn.closed_form(refilled(), weights=weights).cov,
        np.cov(ROWS.T, bias=True, fweights=weights),
        1e-13,
    )
    assert compilations == []


def test_weights_from_a_column(tmp_path):
    frame = FRAME.assign(count=np.arange(3000) % 3)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for data in (frame, tmp_path / "rows.csv"):
        assert_close(
            mvn.closed_form(data, weights="count").cov,
            np.cov(ROWS.T, bias=True, fweights=frame["count"]),
            1e-13,
        )


def test_bad_streams_name_the_place():
    late = np.vstack([ROWS, [[0, np.inf, 0]]])
    for stream, message in [
        ([ROWS, ROWS[:, :2]], "chunk 2 .* expected 3 columns, found 2"),
        ([FRAME, FRAME.rename(columns={"c": "z"})], "chunk 2 .*'z'"),
        (np.array_split(late, 7), "row index 3000, column 1"),
        (ROWS, "could be rows"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            mvn.fit(iter(stream))


def test_a_stream_with_few_patterns_takes_bounded_memory():
    stream = sources.Source(with_gaps(ROWS, 0.2, seed) for seed in range(30))
    state = reader.Reader(Needs(), shortened_size=3000).read(stream.pieces())
    assert state.tally.used_rows > 80_000
    assert sum(len(chunk.values) for chunk in state.kept) < 2500


def test_weights_in_another_order_than_the_frame_are_refused():
    frame, weights = pd.DataFrame({"x": [0.0, 4.0, 8.0]}), pd.Series([1, 1, 0])
    with pytest.raises(ValueError, match="another order"):
        mvn.closed_form(frame[::-1], weights=weights)
    assert mvn.closed_form(frame[::-1], weights=weights[::-1]).mean.tolist() == [2.0]


@pytest.mark.parametrize("length", [10, 1000])  # short chunks wait to be joined; long ones do not
@pytest.mark.parametrize("share", [0, 0.1])
def test_an_iterator_may_reuse_the_buffer_that_holds_its_weights(length, share):
    rows, weights = with_gaps(ROWS, share), 1.0 + 4 * (ROWS[:, 0] > 0)

    def refilled():
        buffer = np.empty((length, 4))
        for start in range(0, len(rows), length):
            buffer[:] = np.c_[rows, weights][start : start + length]
            yield pd.DataFrame(buffer, columns=list("abcw"), copy=False)

    data = mvn.prepare(refilled(), weights="w")
    fit, wanted = mvn.fit(data), mvn.fit(rows, weights=weights)
    assert_close((fit.mean, fit.cov), (wanted.mean, wanted.cov), 1e-8)
    sampled = data.sample.values[:, 0]
    seen = ~np.isnan(sampled)
    assert (data.sample.weights == 1.0 + 4 * (sampled > 0))[seen].all()
