import bz2
import csv
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import mvn_jax as mvn

from .helpers import DATA, needs_data, read, save

CLEAN = "name,x,y\nann,1.5,-2\nbob,3,4.25\ncy,NA,6\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("4.25", '"4,25"'),
    "byte order mark": "\ufeffx,y\n1.5,-2\n3,4.25\n,6\n",
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no final line end": CLEAN.rstrip(),
    "blank lines": SEMICOLONS.replace("\n", "\n\n  \n"),
    "padding": CLEAN.replace(",", " , "),
    "quotes": '"name", "x", "y"\n"a, b","1.5", "-2"\n"c\nd","3","4.25"\n"e ""f""","","6"\n',
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": "x,y\n1.5,-2,\n3,4.25,\n,6,\n",
    "title": "Results\n\n" + CLEAN,
    "title with commas": "Results, by name, of 2024\n" + SEMICOLONS,
    "title as a spreadsheet pads it": "Results,,\nRows,3,\n,,\n" + CLEAN,
    "comments": "# exported today\n# by me\n" + SEMICOLONS,
    "comments of three words": "# first run\n# x y\n1.5 -2\n# again\n3 4.25\nnan 6\n# the end\n",
    "names in a comment": "# a,b\n#\n# x,y\n#----\n1.5,-2\n3,4.25\n,6\n",
    "comments above names": "# it's a, b, c\n# 1 2 3\n" + CLEAN,
    "labels that begin with #": CLEAN.replace("name", "#")
    .replace("ann", "# 1")
    .replace("bob", "#b"),
    "names in single quotes": "'x'\t'y'\n1.5\t-2\n3\t4.25\n\t6\n",
    "separator line": "sep=;\n" + SEMICOLONS,
    "group names": ",size,\n" + CLEAN,
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "exponents and signs": "x,y\n15E-1,\u22122\n+3.,425e-2\nnan,6\n",
    "other separators in text": "x,y,tags\n1.5,-2,a;b;c;d\n3,4.25,b;c;d;e\n,6,c;d;e;f\n",
    "pandas index": ",x,y\n0,1.5,-2\n1,3,4.25\n2,,6\n",
    "pandas index saved twice": "Unnamed: 0,x,y\n0,1.5,-2\n1,3,4.25\n2,,6\n",
    "R write.csv": '"","x","y"\n"1",1.5,-2\n"2",3,4.25\n"3",NA,6\n',
    "R write.table": '"x" "y"\n"1" 1.5 -2\n"2" 3 4.25\n"3" NA 6\n',
    "numpy.savetxt": "# x y\n1.5 -2\n3 4.25\nnan 6\n",
    "aligned": "name    x     y\nann   1.5    -2\nbob     3  4.25\ncy     NA     6\n",
    "aligned to the left": "x    y    \r\n1.5  -2   \r\n3    4.25 \r\n \r\nNA   6    ",
    "aligned under a title": "Results of 2024\n   x    y\n 1.5   -2\n   3 4.25\n  NA    6\n\x1a",
    "aligned with decimal commas": "  x    y\n1,5   -2\n  3 4,25\n NA    6\n",
    "runs of tabs": "name\t\tx\ty\nann\t\t1.5\t-2\nchristopher\t3\t4.25\ncy\t\tNA\t6\n",
    "spaces, then a tab": 'x   y\tname\n1.5  -2\t"a  b"\n3  4.25\t"c, d"\nNA   6\t"e"\n',
    "a printed frame": "     x     y\n0  1.5 -2.00\n1  3.0  4.25\n2  NaN  6.00\n",
    "a gap between single spaces": "x y t\n1.5 -2 a\n3 4.25 b\n 6 c\n",
    "a gap between tabs": "t\tx\ty\nRoom 1\t1.5\t-2\nRoom 2\t3\t4.25\nRoom 3\t\t6\n",
    "commas in text between bars": "x|y|t, u\n1.5|-2|a, b\n3|4.25|c, d\n|6|e, f\n",
    "an empty column": "x,remarks,y\n1.5,,-2\n3,NA,4.25\n,,6\n",
    "Windows-1252 text": CLEAN.replace("ann", "zoë").encode("cp1252"),
    "a long cell": CLEAN.replace("ann", '"' + "word, word\n" * 20_000 + '"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("zstd", "lz4")},
    "bz2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_every_way_of_saving_gives_the_same_table(tmp_path, content):
    table, values = read(save(tmp_path, content, "data.CSV"))
    assert table.columns == ("x", "y")
    assert_array_equal(values, [[1.5, -2], [3, 4.25], [nan, 6]])


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("y\n1,5\n2\n3,25\n", ["y"], [[1.5], [2], [3.25]]),
        ("Speeds\n\ny\n1.5\n2\n", ["y"], [[1.5], [2]]),
        ("1.5\n2\n", ["column 1"], [[1.5], [2]]),
        ("1,5\n2,25\n", ["column 1", "column 2"], [[1, 5], [2, 25]]),
        ("1,5;2,5\n3,5;4,5\n", ["column 1", "column 2"], [[1.5, 2.5], [3.5, 4.5]]),
        ("a, kg;b, m\n1,5;2,5\n3,5;4,5\n", ["a, kg", "b, m"], [[1.5, 2.5], [3.5, 4.5]]),
        ("a;b\n1,234;2,5\n", ["a", "b"], [[1.234, 2.5]]),
        ("ann,1\nbob,2\n", ["column 2"], [[1], [2]]),
        ("NA,1\n2,3\n", ["column 1", "column 2"], [[nan, 1], [2, 3]]),
        ("0,1\n2,3\n4,5\n", ["column 1", "column 2"], [[0, 1], [2, 3], [4, 5]]),
        ("0,1\n2.0,3.5\n", ["0", "1"], [[2, 3.5]]),
        (",0,1\n0,2,3\n1,4,5\n", ["0", "1"], [[2, 3], [4, 5]]),
        ("land,2019,2020\na,15,3\nb,4,7\n", ["2019", "2020"], [[15, 3], [4, 7]]),
        ("a,a\n1,2\n", ["a", "a (column 2)"], [[1, 2]]),
        ("a,b\n1,\n2,\n", ["a"], [[1], [2]]),
        ("a b\n275 133\n914 222\n", ["a", "b"], [[275, 133], [914, 222]]),
        ("Sepal length  Width\n 1.5  2\n 3  4\n", ["Sepal length", "Width"], [[1.5, 2], [3, 4]]),
        ("Room 12\t5\nRoom 7\t6\n", ["column 2"], [[5], [6]]),
        ('a,b\n"1,234.5",1\n"13,000",2\n', ["a", "b"], [[1234.5, 1], [13000, 2]]),
        ('a,b\n"1,234",0.5\n"12,34,567",2\n', ["a", "b"], [[1234, 0.5], [1234567, 2]]),
        ("a;b\n1,5;2,5\n1.234;3\n", ["a", "b"], [[1.5, 2.5], [1234, 3]]),
        ("1.234,5;2\n6;1.000\n", ["column 1", "column 2"], [[1234.5, 2], [6, 1000]]),
        ("a;b\n1.234;2\n5.100;3\n", ["a", "b"], [[1.234, 2], [5.1, 3]]),
        ("a;b\n1'234.5;2\n5 100;3\n", ["a", "b"], [[1234.5, 2], [5100, 3]]),
        (b"a;b\n1\xa0234,5;2\n5;3\xa0\n", ["a", "b"], [[1234.5, 2], [5, 3]]),
        (b"co\xfbt;b\n1;2\n", [r"co\xfbt", "b"], [[1, 2]]),
        ("a,b\nkg,m\n1,2\n3,4\n", ["a kg", "b m"], [[1, 2], [3, 4]]),
        (",x,y\nann,1,2\nbob,,\ncy,3,4\n", ["x", "y"], [[1, 2], [nan, nan], [3, 4]]),
        ("a,b\n1,2\n,\n3,4\n", ["a", "b"], [[1, 2], [nan, nan], [3, 4]]),
        ("a\n\ufeff", ["a"], np.empty((0, 1))),
        ("a,b\n", ["a", "b"], np.empty((0, 2))),
    ],
)
def test_header_and_decimal_mark(tmp_path, content, columns, expected):
    table, values = read(save(tmp_path, content))
    assert list(table.columns) == columns
    assert_array_equal(values, expected)


def test_what_is_left_out_or_skipped_is_reported(tmp_path):
    rows = ["Title", ";name;day;ok;x;", "0;ann;31.01.2024;TRUE;1,5;", "1;bob;01.02.2024;FALSE;2;"]
    table, _ = read(save(tmp_path, "\n".join(rows)))
    assert table.left_out == {
        "column 1": "an unnamed row index",
        "name": "text",
        "day": "dates",
        "ok": "booleans",
        "column 6": "empty",
    }
    assert "line 2" in table.notes[0] and "decimal" in table.notes[1]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("header", [True, False])
def test_a_gap_between_single_spaces_in_every_row(tmp_path, index, header):
    rows = np.random.default_rng(0).normal([10, 20, 30], 2, (60, 3)).round(2)
    rows[np.arange(60), np.arange(60) % 3] = nan
    text = pd.DataFrame(rows, columns=list("abc")).to_csv(sep=" ", index=index, header=header)
    assert_array_equal(read(save(tmp_path, text))[1][:, -3:], rows)


def test_aligned_rows_with_as_many_blanks_have_no_gaps(tmp_path):
    assert read(save(tmp_path, " 1.5 -2.5\n-3.5  4.5\n"))[1].tolist() == [[1.5, -2.5], [-3.5, 4.5]]


def test_gaps_and_codes(tmp_path):
    gaps = ["", " ", "NA", " na ", "NaN", "Null", "n/a", "#N/A", "-999", "-999,0", "Refused", "?"]
    path = save(tmp_path, "x;y\n1,5;1\n" + "".join(f"{gap};1\n" for gap in gaps))
    _, values = read(path, missing=("-999", "refused", "?"))
    assert_array_equal(values[:, 0], [1.5] + [nan] * len(gaps))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\noops,2\n1,2\n3,4\n", r"row 1 \(line 2\), column 'a': 'oops' is not a number"),
        ("y\noops\n1\n2\n", r"row 1 \(line 2\), column 'y'"),
        ("1,oops,3\n1,2,3\n4,5,6\n", "'1,oops,3' on line 1, .*header=1.*header=0"),
        ("a,b\n1,?\n2,?\n3,?\n4,5\n", r"column 'b'.*missing="),
        ("Title\na,b\n1,2\n\n \n3,1_0\n", r"row 2 \(line 6\), column 'b'"),
        ("a,b\nn.d.,n.d.\n1,2\n3,4\n", "'n.d.' is not a number"),
        ("a,b\nlow,high\n1,2\n3,4\n5,low\n6,7\n", "'low' is not a number"),
        ("a,b\n5 kg,2 m\n1,2\n3,4\n", "'5 kg' is not a number"),
        ("a,b\n1,2\n3,-Inf\n", r"row 2 .* column 'b': the value is infinite"),
        ("a,b\n1,2\n3,1e999\n", "infinite"),
        ("a;b\n1,234;2\n5,100;3\n", "'1,234' is ambiguous"),
        ("y\n1,234\n2,250\n", "ambiguous"),
        ("a;b\n1,5;2,5\n1.23;3\n", "'1.23' does not have the decimal mark"),
        ("a;b\n1,234;2.500\n5,100;3\n", "'1,234' is ambiguous"),
        ('a,b\n12.345,"1,2"\n13.456,"2,3"\n', "'1,2' does not have the decimal mark"),
        ('a,b\n"1,23.5",1\n13,2\n', "thousands separators"),
        ("a,b\n12%,1\n13%,2\n", "percent"),
        ("a,b\n1,2\n\n \n3,4,5\n6,7\n", r"row 2 \(line 5\): the table has 2 columns"),
        ("a,b\n1,2\n3", "row 2 .* '3' has 1"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "2 cells on line 1"),
        ("a,b\n1,5,2\n3,5,4\n", "2 cells on line 1"),
        ("y\n1 234,5\n2 345,6\n", "on line 1"),
        ('x,t\n1,"a\n2,b\n3,c\n', "row 1 .* Close its quote"),
        ("a    b\n1.5  2\n     4\n10   5\n", r"row 2 \(line 3\).* write NA in its gaps"),
        ("a,b\nfoo,bar\nbaz,qux\n", r"no numeric column.*'a' \(text\)"),
        ("a\x1b[2J,b\n1,2\n\x07,3\n4,5\n", r"'a\\x1b\[2J': '\\x07'"),
        ("", "is empty"),
        (b"a,b\n1,2\n\xe9,3,4\n5,6\n", r"row 2 .* '\\xe9,3,4' has 3"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8.*encoding='utf-16'"),
        (b"PK\x03\x04rest", "Save it as CSV"),
        (b"\xd0\xcf\x11\xe0rest", "Save it as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
        (bz2.compress(CLEAN.encode())[:-12], "cut short"),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-5], "cut short"),
        (pa.compress(CLEAN.encode(), "lz4", asbytes=True)[:-5], "cut short"),
    ],
)
def test_errors_name_file_cause_and_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read(save(tmp_path, content))


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        (b"1.5;2;z", [1.5, 2]),
        (b"1,5;2;z", [1.5, 2]),
        (b'1;2;"z;\nz"', [1, 2]),
        (b"1;oops;z", r"row 200001 \(line 200002\), column 'b'"),
        (b"1;2", r"row 200001 \(line 200002\)"),
        (b'1;2;"z\n3;4;z', "row 200001 .* Close its quote"),
        (b"1;\xe9;z", "row 200001 .* is not a number"),
        (b"1;2;\xe9", [1, 2]),
        pytest.param(b"1;2;" + b"z" * 3_000_000, [1, 2], id="long cell"),
        pytest.param(b'1;"2;z' + b"\n3;4;z" * 500_000, "row 200001.*quote", id="stray quote"),
    ],
)
def test_a_late_row_is_read_as_carefully_as_the_first(tmp_path, monkeypatch, last, outcome):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 1 << 18)
    path = save(tmp_path, b"a;b;t\n" + b"10;20;text\n" * 200_000 + last + b"\n")
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            read(path)
    else:
        values = read(path)[1]
        assert len(values) == 200_001 and values[-1].tolist() == outcome


def test_a_last_piece_of_blank_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 6)
    assert read(save(tmp_path, "a,b\n1,2\n3,4\n\n\n"))[1].tolist() == [[1, 2], [3, 4]]


def test_digits_survive_exactly(tmp_path):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(300, 400)) * 10.0 ** rng.integers(-30, 30, 400)
    np.savetxt(tmp_path / "wide.txt", expected)
    assert_array_equal(read(tmp_path / "wide.txt")[1], expected)


@needs_data
def test_reference_datasets():
    for path in DATA.glob("*.csv"):
        frame = pd.read_csv(path, sep=";" if "winequality" in path.name else ",").select_dtypes(
            "number"
        )
        table, values = read(path)
        assert list(table.columns) == list(frame.columns)
        assert_allclose(values, frame.to_numpy(float), rtol=1e-15)


@needs_data
@pytest.mark.parametrize("name", ["penguins", "winequality-red", "nist_michelso", "nist_numacc4"])
def test_reference_datasets_with_decimal_commas(tmp_path, name):
    path = DATA / f"{name}.csv"
    european = save(tmp_path, path.read_text().replace(",", ";").replace(".", ","))
    assert_array_equal(read(european)[1], read(path)[1])


@pytest.mark.parametrize("note", ['"two\nlines"', '5" wide', "plain"])
def test_rows_are_not_cut_between_blocks(tmp_path, monkeypatch, note):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 11)
    path = save(tmp_path, "x,note\n" + "".join(f"{i},{note}\r\n" for i in range(40)) + "\n" * 60)
    assert_array_equal(read(path)[1][:, 0], np.arange(40))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_aligned_text_streams(tmp_path, monkeypatch, end):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 100)
    expected = (np.random.default_rng(0).normal(size=(60, 3)) * [1, 100, 1e4]).round(2)
    np.savetxt(tmp_path / "data.dat", expected, "%10.2f", newline=end)
    chunks = [chunk.values for chunk in mvn.read(tmp_path / "data.dat").pieces()]
    assert max(map(len, chunks)) < 6
    assert_array_equal(np.concatenate(chunks), expected)


def test_cells_of_many_lines_do_not_make_blocks_grow(tmp_path, monkeypatch):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 200)
    cell = '"' + "line\n" * 9 + '"'
    path = save(tmp_path, "s,t,x\n" + "".join(f"{cell},{cell},{i}\n" for i in range(99)))
    chunks = [chunk.values[:, 0] for chunk in mvn.read(path).pieces()]
    assert max(map(len, chunks)) <= 3
    assert_array_equal(np.concatenate(chunks), np.arange(99))


@pytest.mark.parametrize(
    ("levels", "names"),
    [
        ([["a", "a", "b"], ["x", "y", "x"]], ("a x", "a y", "b x")),
        ([["a", "b", "c"], ["x", "y", "z"], ["p", "p", "q"]], ("a x p", "b y p", "c z q")),
        ([["a", "b", "c"], ["x", "x", "x"]], ("a x", "b x", "c x")),
        ([["a", "a", "a"], [2019, 2020, 2021]], ("a 2019", "a 2020", "a 2021")),
    ],
)
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5),
        pd.date_range("2024-01-01", periods=5, name="day"),
        pd.MultiIndex.from_arrays([list("kkkll"), list("mnomn")], names=["g", "h"]),
    ],
)
def test_several_rows_of_headers(tmp_path, levels, names, index):
    expected = np.random.default_rng(0).normal(size=(5, 3))
    pd.DataFrame(expected, index, pd.MultiIndex.from_arrays(levels)).to_csv(tmp_path / "a.csv")
    table, values = read(tmp_path / "a.csv")
    assert table.columns == names
    assert_array_equal(values, expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_a_named_encoding(tmp_path, encoding):
    content = "Étude\r\ncoût\tb\r\n1,5\trefusé\r\n2\t3\r\n".encode(encoding)
    for saved in (content, gzip.compress(content)):
        table, values = read(save(tmp_path, saved), encoding=encoding, missing="Refusé")
        assert table.columns == ("coût", "b")
        assert_array_equal(values, [[1.5, nan], [2, 3]])


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("nope", "no encoding 'nope'"), ("hex", "no encoding"), ("utf-16", "is not UTF-16 text")],
)
def test_a_wrong_encoding(tmp_path, encoding, message):
    with pytest.raises(ValueError, match=message):
        read(save(tmp_path, CLEAN), encoding=encoding)


@pytest.mark.parametrize(
    ("last", "left_out"), [("", {"b": "no values"}), ("late", {"b": "text"}), ("7", {})]
)
def test_a_column_that_is_empty_at_first(tmp_path, last, left_out):
    table, values = read(save(tmp_path, "a,b\n" + "1.5,\n" * 30_000 + f"2,{last}\n"))
    assert table.left_out == left_out
    assert values[-1].tolist() == ([2] if left_out else [2, 7])


@pytest.mark.parametrize("rows", [0, 50_000])
def test_a_line_over_the_limit_is_refused_before_its_end(tmp_path, rows):
    """What follows it is damaged, so reading on would give another error."""
    content = gzip.compress(b"1,2\n" * rows + b"1," * 25_000_000, 1)[:-8]
    with pytest.raises(ValueError, match="more than 16,000,000 bytes"):
        read(save(tmp_path, content))


def test_the_limits_of_width(tmp_path):
    lines = ",".join(["-1.234567890123456789e-01"] * 100_000) + "\n" + "1," * 99_999 + "1\n"
    assert len(mvn.read(save(tmp_path, lines)).columns) == 100_000
    with pytest.raises(ValueError, match="200,001 cells on line 1"):
        read(save(tmp_path, "1," * 200_000 + "1\n"))


def test_the_csv_module_is_left_as_found(tmp_path):
    limit = csv.field_size_limit(1000)
    read(save(tmp_path, SAVED_AS["a long cell"]))
    assert csv.field_size_limit(limit) == 1000
