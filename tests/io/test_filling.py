import gzip
import os

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import mvn_jax as mvn
from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.text import printable

from .helpers import read, save


def fill(values):
    return np.full_like(values, 0.5)


def filled(source, name, **selection):
    destination = source.with_name(name)
    return destination, mvn.read(source, **selection).write_filled(destination, fill)


def test_csv_keeps_everything_but_the_gaps(tmp_path):
    text = 'Title\r\n;x;y;note\r\n007;1,50;{};NA\r\n8;{};NA;"a;""b"""\r\n9; 2e0;3;\r\n'
    source = save(tmp_path, text.replace("{};NA\r", "NA;NA\r").format("-999,0"))
    destination, count = filled(source, "out.csv", missing=("-999",), exclude=("y",))
    assert count == 1
    assert destination.read_bytes() == source.read_bytes().replace(b"-999,0", b"0,5")


@pytest.mark.parametrize(
    ("name", "content", "output", "expected"),
    [
        ("a.csv", "x,t\n,b\n1,c\n", "out.tsv", "x\tt\n0.5\tb\n1\tc\n"),
        ("a.tsv", "x\tt\n\tb,c\n1\td\n", "out.csv", 'x,t\n0.5,"b,c"\n1,d\n'),
        ("a.csv", 'x,y\n"1,5",\n2,3\n', "out.csv", 'x,y\n"1,5","0,5"\n2,3\n'),
        ("a.csv", "1,\n,4\n5,6\n", "out.csv", "1,0.5\n0.5,4\n5,6\n"),
        ("a.dat", ' x  t\nNA  "b  c"\n 1  d\n', "out.csv", "x,t\n0.5,b  c\n1,d\n"),
        ("a.dat", ' x  t\nNA  "b  c"\n 1  ""\n', "out.txt", ' x  t\n0.5 "b  c"\n1 ""\n'),
        ("a.csv", "x;y\n1.234,5;\n2;3\n", "out.csv", "x;y\n1.234,5;0,5\n2;3\n"),
        ("a.csv", "x,y\n", "out.csv", "x,y\n"),
    ],
)
def test_text_formats(tmp_path, name, content, output, expected):
    source = save(tmp_path, content, name)
    assert filled(source, output)[0].read_text() == expected
    assert gzip.decompress(filled(source, f"{output}.gz")[0].read_bytes()).decode() == expected


@pytest.mark.parametrize("source_format", ["csv", "parquet", "npy"])
@pytest.mark.parametrize("output", ["out.csv", "out.PARQUET", "out.npy"])
def test_any_format_to_any(tmp_path, monkeypatch, source_format, output):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 40)
    values = np.random.default_rng(0).normal(size=(11, 2))
    values[::3, 0] = values[::5, 1] = nan
    frame, source = pd.DataFrame(values, columns=["x", "y"]), tmp_path / f"in.{source_format}"
    if source_format == "npy":
        np.save(source, values)
    else:
        getattr(frame, f"to_{source_format}")(source, index=False)
    destination, count = filled(source, output)
    assert count == 7
    assert_array_equal(read(destination)[1], np.nan_to_num(values, nan=0.5))


def test_parquet_keeps_types_and_index(tmp_path):
    columns = {
        "gappy": pd.array([1, None], "Int64"),
        "id": [2**60 + 1, 3],
        "single": np.float32([nan, 0.1]),
        "day": pd.to_datetime(["2024-01-01", None]),
        "group": pd.Categorical(["a", "b"]),
    }
    frame = pd.DataFrame(columns, index=["r", "s"])
    frame.to_parquet(tmp_path / "in.parquet")
    result = pd.read_parquet(filled(tmp_path / "in.parquet", "out.parquet")[0])
    expected = frame.assign(gappy=[1, 0.5], single=np.float32([0.5, 0.1]))
    pd.testing.assert_frame_equal(result, expected)
    assert read(filled(tmp_path / "in.parquet", "out.csv")[0])[1].shape == (2, 3)


@pytest.mark.parametrize(
    ("output", "message"),
    [("out.xlsx", "does not name a format"), ("out.npy", "column 't': .npy cannot hold text")],
)
def test_formats_that_cannot_be_written(tmp_path, output, message):
    with pytest.raises(ValueError, match=message):
        filled(save(tmp_path, "x,t\n1,a\n"), output)
    assert os.listdir(tmp_path) == ["data.csv"]


def test_the_input_is_never_overwritten(tmp_path):
    source = save(tmp_path, "x,y\n1,\n2,3\n")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for name in os.listdir(tmp_path):
        with pytest.raises(ValueError, match="never overwritten"):
            filled(source, name)


def test_an_interrupt_keeps_the_old_output(tmp_path):
    def interrupt(values):
        raise KeyboardInterrupt

    source, destination = save(tmp_path, "x,y\n1,\n2,3\n"), save(tmp_path, "old", "out.csv")
    with pytest.raises(KeyboardInterrupt):
        mvn.read(source).write_filled(destination, interrupt)
    assert destination.read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["data.csv", "out.csv"]


def test_atomic_write(tmp_path):
    with atomic_write(tmp_path / "new.npz") as temporary:
        assert temporary.suffix == ".npz" and not (tmp_path / "new.npz").exists()
    assert (tmp_path / "new.npz").stat().st_mode == save(tmp_path, "").stat().st_mode
    with pytest.raises(FileNotFoundError, match=r"out\.csv"), atomic_write(tmp_path / "no/out.csv"):
        pass


def test_printable():
    assert printable("größe [$]\x1b\n\u202e") == "größe [$]\\x1b\\n\\u202e"


@pytest.mark.parametrize(
    ("saved_as", "named"), [("cp1252", "utf-8"), ("cp1252", "cp1252"), ("utf-16", "utf-16")]
)
def test_the_bytes_of_text_survive(tmp_path, saved_as, named):
    text = 'région;coût\r\n"é;è";{}\r\nÎle €;1\u00a0234,5\r\n'
    source = save(tmp_path, text.format("").encode(saved_as))
    copy = filled(source, "out.csv", encoding=named)[0]
    assert copy.read_bytes() == text.format("0,5").encode(saved_as)
    assert "région\tcoût" in filled(source, "out.tsv", encoding=named)[0].read_text(saved_as)
    frame = pd.read_parquet(filled(source, "out.parquet", encoding=named)[0])
    assert frame.iloc[0].tolist() == [r"\xe9;\xe8" if named == "utf-8" else "é;è", 0.5]


def test_totals_are_copied_unchanged(tmp_path):
    text = "x,y,z\n100,200,{}\n150,250,1\n{},300,2\n250,750,\n"
    destination, count = filled(save(tmp_path, text.format("", "")), "out.csv")
    assert (destination.read_text(), count) == (text.format(0.5, 0.5), 2)
