from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from benchmarks.data import sample
from tests.support import assert_close

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "summary-v1.npz"
VERSION_2 = VERSION_1.with_name("summary-v2.npz")


@pytest.mark.parametrize(("path", "bits"), [(VERSION_1, [52, 52]), (VERSION_2, [23, 52])])
def test_every_version_opens_whole(path, bits):
    (moments,) = mvn.read(path).pieces()
    assert (-np.log2(moments.epsilon)).tolist() == bits
    summary = mvn.Summary.load(path)
    assert (summary.n, summary.rows, summary.empty_rows, summary.columns) == (
        8,
        4,
        1,
        ("höhe", 'a "b"'),
    )
    assert_close(
        (summary.mean, summary.cov), (np.array([1.0, 12]), np.array([[1.0, 1], [1, 2]])), 1e-14
    )


@pytest.mark.parametrize("columns", [None, ["a\0", "b"], [0, 1]])
def test_round_trip(tmp_path, columns):
    rows = sample(50, 2)
    summary = mvn.summarize(rows if columns is None else pd.DataFrame(rows, columns=columns))
    summary.save(tmp_path / "part")
    loaded = mvn.Summary.load(tmp_path / "part")
    assert (loaded.n, loaded.columns) == (50, summary.columns)
    assert_close((loaded.mean, loaded.root), (summary.mean, summary.root), 0)


DAYS = pd.date_range("2020", periods=2)


@pytest.mark.parametrize(
    "columns",
    [
        DAYS,
        DAYS.to_period(),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_product([["price"], DAYS]),
        pd.Index([np.int64(7), np.int64(3)], dtype=object),
    ],
)
def test_a_stored_summary_matches_the_frame_that_it_came_from(tmp_path, columns):
    frame = pd.DataFrame(sample(50, 2), columns=columns)
    mvn.summarize(frame).save(tmp_path / "part")
    merged = mvn.Summary.load(tmp_path / "part").merge(mvn.summarize(frame.iloc[:, ::-1]))
    assert merged.n == 100
    assert_close(merged.cov, frame.cov(ddof=0).to_numpy(), 1e-13)


def test_every_truncation_and_flipped_byte_is_an_error_or_harmless(tmp_path):
    content, path, wanted = (
        VERSION_1.read_bytes(),
        tmp_path / "bad.npz",
        mvn.Summary.load(VERSION_1),
    )
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="bad.npz is truncated"):
            mvn.Summary.load(path)
    for place in range(0, len(content), 3):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            assert_close(mvn.Summary.load(path), wanted, 0)
        except ValueError as error:
            assert "bad.npz" in str(error)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "newer"),
        ({"version": 2}, "damaged"),
        ({"version": 2, "epsilon": np.zeros(2)}, "damaged"),
        ({"version": 2, "epsilon": np.full(3, 1e-7)}, "damaged"),
        ({"format": "other"}, "not a stored summary"),
        ({"mean": np.ones(3)}, "damaged"),
        ({"n": np.array([{}])}, "not a stored summary"),
    ],
)
def test_other_files_are_refused(tmp_path, changes, message):
    with np.load(VERSION_1) as stored:
        np.savez(tmp_path / "other.npz", **dict(stored) | changes)
    with pytest.raises(ValueError, match=message):
        mvn.Summary.load(tmp_path / "other.npz")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    (tmp_path / "part.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="disk full"):
        mvn.Summary.load(VERSION_1).save(tmp_path / "part.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_summary_is_known_by_its_content(tmp_path):
    mvn.summarize([[0.0], [4.0]]).save(tmp_path / "part")
    assert mvn.closed_form(tmp_path / "part").cov.tolist() == [[4.0]]
