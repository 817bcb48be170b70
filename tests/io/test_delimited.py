import gzip

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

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
    "gzip": gzip.compress(CLEAN.encode()),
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
        ("a,b\n1,\n2,\n", ["a", "b"], [[1, nan], [2, nan]]),
        ("a,b\n1,2\n,\n3,4\n", ["a", "b"], [[1, 2], [nan, nan], [3, 4]]),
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
        ("1,oops,3\n1,2,3\n4,5,6\n", r"row 1 \(line 1\), column 'column 2'"),
        ("a,b\n1,?\n2,?\n3,?\n4,5\n", r"column 'b'.*--missing"),
        ("Title\na,b\n1,2\n\n \n3,1_0\n", r"row 2 \(line 6\), column 'b'"),
        ("a,b\nkg,m\n1,2\n3,4\n", "'kg' is not a number"),
        ("a,b\n1,2\n3,-Inf\n", r"row 2 .* column 'b': the value is infinite"),
        ("a,b\n1,2\n3,1e999\n", "infinite"),
        ("a;b\n1,234;2\n5,100;3\n", "'1,234' is ambiguous"),
        ("y\n1,234\n2,250\n", "ambiguous"),
        ("a;b\n1,5;2,5\n1.234;3\n", "'1.234' does not have the decimal mark"),
        ('a,b\n"1,234.5",1\n13,2\n', "thousands separators"),
        ("a,b\n12%,1\n13%,2\n", "percent"),
        ("a,b\n1,2\n\n \n3,4,5\n6,7\n", r"row 2 \(line 5\): the table has 2 columns"),
        ("a,b\n1,2\n3", "row 2 .* '3' has 1"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "2 cells on line 1"),
        ("a,b\n1,5,2\n3,5,4\n", "2 cells on line 1"),
        ("y\n1 234,5\n2 345,6\n", "on line 1"),
        ('x,t\n1,"a\n2,b\n3,c\n', "row 1 .* Close its quote"),
        ("a    b\n1.5  2\n3    4\n", "aligned with spaces"),
        ("a,b\nfoo,bar\nbaz,qux\n", r"no numeric column.*'a' \(text\)"),
        ("a\x1b[2J,b\n1,2\n\x07,3\n4,5\n", r"'a\\x1b\[2J': '\\x07'"),
        ("", "is empty"),
        ("é,b\n1,2\n".encode("latin-1"), "UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        (b"PK\x03\x04rest", "Save it as CSV"),
        (b"\xd0\xcf\x11\xe0rest", "Save it as CSV"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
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
        (b"1;\xe9;z", "row 200001: .*UTF-8"),
        pytest.param(b'1;"2;z' + b"\n3;4;z" * 500_000, "row 200001.*quote", id="stray quote"),
    ],
)
def test_a_late_row_is_read_as_carefully_as_the_first(tmp_path, monkeypatch, last, outcome):
    monkeypatch.setattr("mvn_jax._io.delimited.CHUNK_BYTES", 1 << 18)
    path = save(tmp_path, b"a;b;t\n" + b"10;20;text\n" * 200_000 + last + b"\n")
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            read(path)
    else:
        values = read(path)[1]
        assert len(values) == 200_001 and values[-1].tolist() == outcome


def test_a_last_piece_of_blank_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("mvn_jax._io.delimited.CHUNK_BYTES", 6)
    assert read(save(tmp_path, "a,b\n1,2\n3,4\n\n\n"))[1].tolist() == [[1, 2], [3, 4]]


def test_digits_survive_exactly(tmp_path):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(300, 400)) * 10.0 ** rng.integers(-30, 30, 400)
    np.savetxt(tmp_path / "wide.txt", expected)
    assert_array_equal(read(tmp_path / "wide.txt")[1], expected)


@needs_data
def test_reference_datasets():
    pd = pytest.importorskip("pandas")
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
    monkeypatch.setattr("mvn_jax._io.delimited.CHUNK_BYTES", 11)
    path = save(tmp_path, "x,note\n" + "".join(f"{i},{note}\r\n" for i in range(40)) + "\n" * 60)
    assert_array_equal(read(path)[1][:, 0], np.arange(40))
