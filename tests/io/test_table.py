import ast
import gc
import graphlib
import gzip
import io
import subprocess
import sys
import tempfile
import threading
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import mvn_jax as mvn
from mvn_jax._io.source import ahead

from .helpers import read, save

ABC = "a,B,c,t\n1,2,3,x\n4,5,6,y\n"


def test_columns_are_chosen_by_name(tmp_path):
    path = save(tmp_path, ABC)
    table, values = read(path, columns=("c", " b "))
    assert table.columns == ("c", "B")
    assert_array_equal(values, [[3, 2], [6, 5]])
    assert read(path, exclude=("A",))[0].left_out == {"a": "excluded", "t": "text"}


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"columns": ("z",)}, "no column 'z'. Its columns are 'a', 'B', 'c', 't'"),
        ({"exclude": ("z",)}, "no column 'z'"),
        ({"weights": "z"}, "no column 'z'"),
        ({"columns": ("a", "A")}, "twice"),
        ({"columns": ("t",)}, "row 1 .* 'x' is not a number"),
        ({"exclude": ("a", "b", "c")}, "no numeric column"),
    ],
)
def test_bad_selections(tmp_path, selection, message):
    with pytest.raises(ValueError, match=message):
        read(save(tmp_path, ABC), **selection)


def test_names_that_differ_only_in_case_need_an_exact_match(tmp_path):
    path = save(tmp_path, "ab,AB\n1,2\n")
    assert_array_equal(read(path, columns=("AB",))[1], [[2]])
    with pytest.raises(ValueError, match="no column 'Ab'"):
        read(path, columns=("Ab",))


def test_odd_names_and_paths_are_plain_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "other\n0\n", "a1.csv")
    (tmp_path / "s3:").mkdir()
    (tmp_path / "~").mkdir()
    for name in ["a[1].csv", "a*.csv", "it's.csv", "s3://b.csv", "~/b.csv"]:
        save(tmp_path, '"a""b";$1;[x]\');\x1b\n1;2;3;4\n', name)
        assert read(name)[0].columns == ('a"b', "$1", "[x]')", "\x1b")
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read("absent.csv")


def test_weights(tmp_path):
    table = mvn.read([save(tmp_path, "w,x\n2,1\n0,inf\n,\n0.5,3\n")], weights="w")
    (chunk,) = table.pieces()
    assert table.columns == ("x",)
    assert_array_equal(chunk.values[:, 0], [1, nan, nan, 3])
    assert_array_equal(chunk.weights, [2, 0, 0, 0.5])


@pytest.mark.parametrize("weight", ["-1", "NA", "inf"])
def test_bad_weights(tmp_path, weight):
    with pytest.raises(ValueError, match=r"row 2 .* column 'w': the weight is"):
        read(save(tmp_path, f"x,w\n1,1\n2,{weight}\n"), weights="w")


def test_many_files_are_matched_by_name(tmp_path):
    pq.write_table(pa.table({"c": [9], "a": [7], "B": [8]}), tmp_path / "last.parquet")
    header_only = save(tmp_path, "a,B,c,t\n", "none.csv")
    other = save(tmp_path, "t;C;b;a\n;0,5;1;2\n", "other.csv")
    table, values = read(header_only, save(tmp_path, ABC), other, tmp_path / "last.parquet")
    assert (table.columns, table.left_out) == (("a", "B", "c"), {"t": "text"})
    assert_array_equal(values, [[1, 2, 3], [4, 5, 6], [2, 1, 0.5], [7, 8, 9]])


@pytest.mark.parametrize("content", ["a,B\n1,2\n", "a,B,c,d\n1,2,3,4\n", "a,B,c\n1,2,x\n"])
def test_a_mismatch_names_the_file(tmp_path, content):
    paths = save(tmp_path, ABC), save(tmp_path, content, "odd.csv")
    with pytest.raises(ValueError, match=r"odd\.csv"):
        read(*paths)
    assert read(*paths, columns=("a", "B"))[1].shape == (3, 2)


def test_standard_input_can_be_read_twice_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    piped = io.BytesIO(gzip.compress(ABC.replace(",", ";").encode()))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=piped))
    earlier = set(threading.enumerate())
    table, values = read("-")
    assert_array_equal(next(table.pieces()).values, values)
    del table
    gc.collect()
    for thread in set(threading.enumerate()) - earlier:  # one that reads ahead holds the file
        thread.join(10)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_an_interrupt_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(size):
        raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read=interrupt)))
    with pytest.raises(KeyboardInterrupt):
        read("-")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch, terminal):
    from tqdm import tqdm

    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("tqdm.tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    list(mvn.read([save(tmp_path, ABC)]).pieces())
    assert ("Reading" in screen.getvalue()) == terminal


def test_parquet_types(tmp_path):
    columns = {
        "int": pa.array([1, None, 2**60]),
        "single": pa.array([0.5, -99.9, nan], pa.float32()),
        "money": pa.array([Decimal("1.25"), None, Decimal("2")]),
        "digits": ["1", None, "2.5"],
        "flag": [True, False, None],
        "day": pa.array([1, 2, 3], pa.date32()),
        "list": [[1], [], None],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet", row_group_size=2)
    table, values = read(path, missing=("-99.9",))
    assert_array_equal(values, [[1, 0.5, 1.25], [nan, nan, nan], [2.0**60, nan, 2]])
    assert list(table.left_out.values()) == ["text", "booleans", "dates", "lists or records"]
    assert_array_equal(read(path, columns=("flag", "digits"))[1], [[1, 1], [0, nan], [nan, 2.5]])
    with pytest.raises(ValueError, match="column 'list': it holds no numbers"):
        read(path, columns=("list",))
    with pytest.raises(ValueError, match="damaged or incomplete"):
        read(save(tmp_path, path.read_bytes()[:-20]))


def test_parquet_leaves_out_the_pandas_index(tmp_path):
    pd.DataFrame({"x": [1.0, 2, 3]}, index=[7, 2, 4]).to_parquet(path := tmp_path / "data.parquet")
    assert read(path)[0].left_out == {"__index_level_0__": "a pandas index"}


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "i2"])
@pytest.mark.parametrize("order", "CF")
def test_npy_is_read_in_windows(tmp_path, monkeypatch, dtype, order):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 100)
    array = np.arange(51).reshape(17, 3).astype(dtype, order=order)
    np.save(path := tmp_path / "data.npy", array)
    assert_array_equal(read(path)[1], array)
    assert_array_equal(read(path, columns=("column 3", "column 1"))[1], array[:, [2, 0]])


def test_a_vector_is_one_column(tmp_path):
    np.save(path := tmp_path / "data.npy", [1.0, -9, 3])
    assert_array_equal(read(path, missing=("-9",))[1], [[1], [nan], [3]])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}]), "objects"),
        (np.ones(2, complex), "complex"),
        (np.ones((2, 2, 2)), r"\(2, 2, 2\)"),
        (np.ones((2, 0)), "no numeric column"),
        (np.array([[1, 2], [3, np.inf]]), "row 2, column 'column 2'"),
    ],
)
def test_bad_npy(tmp_path, array, message):
    np.save(tmp_path / "data.npy", array)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "data.npy")


def test_libraries_load_only_when_needed(tmp_path):
    pq.write_table(pa.table({"a": [1, None]}), tmp_path / "data.parquet")
    script = """if True:
        import sys
        import mvn_jax as mvn
        mvn.read
        assert not {"pyarrow", "tqdm", "jax"} & set(sys.modules)
        list(mvn.read(sys.argv[1:]).pieces())
        assert not {"pandas", "tqdm", "jax"} & set(sys.modules)
    """
    paths = save(tmp_path, "a;t\n 1,5;x\nnA;y\n"), tmp_path / "data.parquet"
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


def test_imports_stay_inside_and_make_no_cycle():
    graph = {}
    for path in (Path(mvn.__file__).parent / "_io").glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        graph[f"mvn_jax._io.{path.stem}"] = {name for name in modules if "jax" in name}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", ">f8", np.longdouble])
def test_codes_and_epsilon_of_every_float_type(tmp_path, dtype):
    np.save(path := tmp_path / "data.npy", np.array([1.5, -99.9, -9999, 3], dtype))
    (chunk,) = mvn.read(path, missing=[-99.9, "-9999"]).pieces()
    assert_array_equal(chunk.values[:, 0], [1.5, nan, nan, 3])
    assert chunk.epsilon.tolist() == [max(float(np.finfo(dtype).eps), 2.0**-52)]


def test_epsilon_is_that_of_each_column_in_each_file(tmp_path):
    types = {"w": "f4", "a": "f2", "b": "f4", "c": "i4"}
    frame = pd.DataFrame({name: np.array([1, 3], kind) for name, kind in types.items()})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "b.csv")
    table = mvn.read(sorted(tmp_path.iterdir()), columns=list("cba"), weights="w")
    exponents = [np.log2(chunk.epsilon).tolist() for chunk in table.pieces()]
    assert exponents == [[-52, -23, -10], [-52, -52, -52]]


def test_a_damaged_parquet_page(tmp_path):
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"x": [1.0, 2.5, 4.0]}), path, write_page_checksum=True, **plain)
    path.write_bytes(path.read_bytes().replace(np.float64(2.5).tobytes(), np.float64(3).tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        read(path)


def test_parquet_columns_without_values(tmp_path):
    columns = {
        "x": [1.0, 2, 4],
        "constant": [5, 5, 5],
        "late": [None, None, 3.0],
        "nans": [nan] * 3,
        "nulls": pa.nulls(3),
        "codes": [-9] * 3,
    }
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet", row_group_size=2)
    table, _ = read(path, missing=-9)
    assert table.left_out == dict.fromkeys(["nans", "nulls", "codes"], "no values")


def test_a_folder_of_parquet_parts(tmp_path):
    (folder := tmp_path / "parts" / "year=2024").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1, None], "y": [3, 4]}), folder / "part-2.parquet")
    pq.write_table(pa.table({"y": [6.5], "x": [5]}), folder / "part-10.parquet")
    for name in ("_SUCCESS", ".part-2.parquet.crc"):
        save(folder, "", name)
    table, values = read(folder.parent)
    assert_array_equal(values, [[1, 3], [nan, 4], [5, 6.5]])
    assert "'year'" in table.notes[0]
    table.write_filled(tmp_path / "out.parquet", np.zeros_like)
    assert_array_equal(read(tmp_path / "out.parquet")[1], np.nan_to_num(values))

    pq.write_table(pa.table({"x": [5]}), folder / "part-11.parquet")
    with pytest.raises(ValueError, match="part-11.parquet has other columns"):
        read(folder)
    with pytest.raises(ValueError, match="a.csv .* not a Parquet file"):
        read(save(folder, ABC, "a.csv").parent)


def test_linked_folders_and_delta_tables(tmp_path):
    for name, value in [("set/2025", 2), ("archive/2024", 1)]:
        (tmp_path / name).mkdir(parents=True)
        pq.write_table(pa.table({"x": [value]}), tmp_path / name / "0.parquet")
    (tmp_path / "set/2024").symlink_to(tmp_path / "archive/2024")
    assert read(tmp_path / "set")[1].tolist() == [[1], [2]]
    (tmp_path / "archive/latest").symlink_to("2024")
    with pytest.raises(ValueError, match="lead to a part twice"):
        read(tmp_path / "archive")
    (tmp_path / "set/2025/_delta_log").mkdir()
    for folder in ("set", "set/2025"):
        with pytest.raises(ValueError, match="Delta table"):
            read(tmp_path / folder)


def test_decimals_are_rounded_as_their_text_is(tmp_path):
    cells = ["-999.9", "0.3", "12.7"]
    column = pa.array(map(Decimal, cells), pa.decimal128(5, 1))
    pq.write_table(pa.table({"x": column}), path := tmp_path / "data.parquet")
    assert_array_equal(read(path, missing=-999.9)[1][:, 0], [nan, 0.3, 12.7])


def test_notes_and_profile_are_whole_after_one_pass(tmp_path):
    rows = "".join(f"r,{i},{x}\n" for i, x in enumerate([1, 3, 2, -999, -999], 1))
    table = mvn.read(save(tmp_path, f"t,id,x\n{rows}sum,15,-1992\n"))
    assert table.profile is None and table.notes == ["Left out: 't' (text)."]
    list(table.pieces())
    notes = table.notes
    for note, words in zip(notes, ["totals", "'t'", "missing=[-999]", "counts"], strict=True):
        assert words in note
    assert sum(len(chunk.values) for chunk in table.pieces()) == 5
    assert table.notes == notes
    assert (table.profile.count.tolist(), table.profile.maximum.tolist()) == ([5, 5], [5, 3])


def test_options_are_spelled_for_the_reader_and_cells_are_not(tmp_path):
    with pytest.raises(ValueError) as caught:
        read(save(tmp_path, "--exclude,b\n1,2\nmissing=[...],3\n4,5\n"))
    python, command = str(caught.value), mvn.files.as_flags(caught.value)
    own_text = "column '--exclude': 'missing=[...]' is not a number."
    assert own_text in python and own_text in command
    assert "--" not in python.split(own_text)[1] and "exclude=[...]" in python
    assert command.endswith("--missing if it marks a gap, or leave the column out with --exclude.")


def test_an_abandoned_pass_waits_for_no_thread():
    """The garbage collector may close it while holding a lock that the thread needs."""
    release, finished = threading.Event(), threading.Event()

    def items():
        yield 1
        release.wait(10)
        finished.set()

    stream = ahead(items())
    next(stream)
    stream.close()
    assert not finished.is_set()
    release.set()
