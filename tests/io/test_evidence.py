"""The rule for the first and last rows: one reading is taken, and two make a question."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mvn_jax as mvn

from .helpers import read, save

ROWS = np.random.default_rng(0).normal([10, 20, 30], 2, (30, 3)).round(2)
COUNTS = np.random.default_rng(0).integers(1, 6, (30, 3))
DAYS = [f"2024-01-{day:02}," for day in range(1, 31)]
NAMES = [f"s{i}," for i in range(30)]
YEARS = [f"{year}," for year in range(1990, 2020)]


def lines(rows, labels=None, form="%.2f"):
    labels = labels or [""] * len(rows)
    cells = (",".join(form % value for value in row) for row in rows)
    return "".join(f"{label}{text}\n" for label, text in zip(labels, cells, strict=True))


def advice(path, **options):
    """The options that the error names, each as keywords."""
    with pytest.raises(ValueError) as caught:
        read(path, **options)
    calls = re.findall(r"mvn\.read\(\.\.\., ([^)]*)\)", str(caught.value))
    calls = [ast.parse(f"f({call})").body[0].value for call in calls if "..." not in call]
    return [{word.arg: ast.literal_eval(word.value) for word in call.keywords} for call in calls]


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("Date,0.25,0.5,10.0", lines(ROWS, DAYS)),
        ("Date,1,2,3", lines(ROWS, DAYS)),
        ("sample,400,410,420", lines(ROWS, NAMES)),
        ("400.5,402.5,404.5", lines(ROWS)),
        ("4000,3998,3996", lines(ROWS)),
        ("0,1,2", lines(ROWS)),
        ("1,2,3", lines(ROWS)),
        ("1,3,6", lines(ROWS + 100)),
        ("1990,2000,2005", lines(ROWS)),
        (",0.25,0.5,10.0", lines(ROWS, [f"{i}," for i in range(30)])),
        ("dose,1,1.5", lines(ROWS)),
        ("age,mass,2020", lines(ROWS)),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("title", ["", "Spectra\n\n", "# by me\n"])
def test_numbers_that_are_names(tmp_path, title, header, body):
    table, values = read(save(tmp_path, f"{title}{header}\n{body}"))
    assert table.columns == tuple(header.split(",")[-3:])
    assert_allclose(values % 100, ROWS)


@pytest.mark.parametrize(
    ("first", "body"),
    [
        ("0,1,2", lines(COUNTS, form="%d")),
        ("10382,10147,10865", lines(COUNTS, form="%d")),
        ("400.175,410.351,433.212", lines(ROWS / 100, form="%.3f")),
        ("1,3,6", lines(ROWS - [7, 17, 27])),
        ("10,20,30", lines(ROWS)),
        ("Date,10.15,21.33,29.75", lines(ROWS, DAYS)),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("title", ["", "Title,,\n\n"])
def test_a_first_row_in_doubt(tmp_path, title, first, body):
    path = save(tmp_path, f"{title}{first}\n{body}")
    as_header, as_data = advice(path)
    table, values = read(path, **as_header)
    assert (table.columns, len(values)) == (tuple(first.split(",")[-3:]), 30)
    everything = read(path, **as_data)[1]
    assert_array_equal(everything, [list(map(float, table.columns)), *values])


@pytest.mark.parametrize(
    "row", ["0,0,0", "100,100,100", "-999,-999,-999", "95.31,210.77,305.12", "11,19.5,30.25"]
)
def test_an_unusual_row_at_either_end_is_data(tmp_path, row):
    for content in (f"{row}\n{lines(ROWS)}", f"{lines(ROWS)}{row}\n"):
        assert len(read(save(tmp_path, content))[1]) == 31


def ordinary(seed):
    """A table without any special row, and its text."""
    rng = np.random.default_rng(seed)
    shape = n, d = rng.choice([3, 4, 6, 10, 30, 80]), rng.choice([1, 2, 3, 4, 8])
    normal = rng.normal(size=shape) + rng.normal(size=(n, 1)) * rng.choice([0, 3])
    rows = [
        normal,
        10 * normal + rng.uniform(0, 500, d),
        normal / np.abs(rng.normal(size=(n, 1))),
        np.exp(2 * normal.clip(-5, 5)),
        np.abs(normal).cumsum(axis=0),
        rng.integers(1, 6, shape),
        rng.integers(0, 2, shape),
        rng.poisson(rng.uniform(1, 30, d), shape),
        (rng.random(shape) < 0.2) * rng.integers(1, 1000, shape),
    ][seed % 9].round(rng.choice([0, 1, 2, 4]))
    rows = rows[np.argsort(rng.choice([-1, 0, 1]) * rows.sum(axis=1), kind="stable")]
    header = ",".join(f"x{j}" for j in range(d)) + "\n"
    return rows, header * rng.integers(2) + lines(rows, form=rng.choice(["%.12g", "%.4f"]))


def test_ordinary_tables_raise_no_question(tmp_path):
    for seed in range(200):
        rows, text = ordinary(seed)
        assert_allclose(read(save(tmp_path, text))[1], rows, 1e-11, err_msg=text)


def summaries(*names, rows=ROWS):
    of = {"total": np.sum, "summe": np.sum, "": np.sum, "sd": np.std, "max": np.max}
    found = [of.get(name.lower(), np.mean)(rows, axis=0) for name in names]
    return lines(found, [f"{name}," for name in names])


@pytest.mark.parametrize("labels", [NAMES, DAYS, YEARS], ids=["names", "dates", "years"])
@pytest.mark.parametrize(
    "names", [["Total", "Average"], ["Mean", "SD", "Max"], ["AVERAGE:"], ["Summe"], [""]], ids=str
)
@pytest.mark.parametrize("rows", [ROWS, COUNTS], ids=["fractions", "counts"])
def test_summaries_below_the_rows_are_left_out(tmp_path, labels, names, rows):
    text = "id,a,b,c\n" + lines(rows, labels) + ",,,\n" + summaries(*names, rows=rows)
    table, values = read(save(tmp_path, text))
    assert_array_equal(values[~np.isnan(values[:, -1]), -3:], rows)
    assert "(line 33): left out" in table.notes[0]


@pytest.mark.parametrize(
    ("end", "count"),
    [
        (summaries("Moyenne"), 1),
        (summaries("SD", "Max", "Mean"), 3),
        (summaries("Total") + "other,1,2,3\n", 2),
        ("Total,5000,6000,7000\n", 1),
        (lines([np.median(ROWS, axis=0)], ["Median,"]), 1),
        (lines([ROWS.sum(axis=0) + 1], ["rounded,"]), 1),
        (pd.DataFrame(ROWS).describe().to_csv(header=False), 8),
    ],
    ids=lambda value: str(value)[:7],
)
def test_last_rows_in_doubt(tmp_path, end, count):
    path = save(tmp_path, "id,a,b,c\n" + lines(ROWS, NAMES) + end)
    without, with_them = advice(path)
    assert_array_equal(read(path, **without)[1], ROWS)
    assert len(read(path, **with_them)[1]) == 30 + count


@pytest.mark.parametrize("labels", [NAMES, YEARS], ids=["names", "years"])
@pytest.mark.parametrize("totals", ["", summaries("Total", "Mean")], ids=["", "totals"])
@pytest.mark.parametrize(
    "footer",
    ["Source: a survey\n", "\nBy year\nid,a\n" + "y,1\n" * 99, "\nid,a,b,c\n" + "7,1,2,3\n" * 2],
    ids=len,
)
def test_the_advice_for_a_footer_leaves_out_totals_too(tmp_path, labels, totals, footer):
    path = save(tmp_path, "id,a,b,c\n" + lines(ROWS, labels) + totals + footer)
    assert_array_equal(read(path, **advice(path)[0])[1][:, -3:], ROWS)


def test_totals_above_the_rows(tmp_path):
    path = save(tmp_path, "id,a,b,c\n" + summaries("Total") + lines(ROWS, NAMES))
    as_header, as_data = advice(path)
    assert_array_equal(read(path, **as_header)[1], ROWS)
    assert len(read(path, **as_data)[1]) == 31


def test_a_series_as_pandas_writes_it(tmp_path):
    series = pd.Series(ROWS[:, 2])
    assert_array_equal(read(save(tmp_path, series.to_csv()))[1][:, 0], series)
    path = save(tmp_path, series.to_csv(index=False))
    assert_array_equal(read(path, **advice(path)[0])[1][:, 0], series)


def test_totals_with_fewer_digits_than_rows_about_zero(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 3)).round(9)
    text = "a,b,c\n" + lines(rows, form="%.9f") + lines([rows.sum(axis=0)], form="%.6g")
    assert_array_equal(read(save(tmp_path, text))[1], rows)


def test_a_row_of_units_that_may_be_gaps(tmp_path):
    path = save(tmp_path, "Title\na,b,c\n-,-,m\n" + lines(ROWS))
    assert_array_equal(read(path, **advice(path)[0])[1], ROWS)


def test_a_category_called_total_is_data(tmp_path):
    labels = ["men,", "women,", "Total,"] * 10
    assert len(read(save(tmp_path, "sex,a,b,c\n" + lines(ROWS, labels)))[1]) == 30


def test_a_word_for_unknown_in_the_first_row(tmp_path):
    path = save(tmp_path, "?,?,30.2\n" + lines(ROWS))
    with pytest.raises(ValueError, match=r"'\?' is not a number.*header=.*missing="):
        read(path)
    assert len(read(path, missing="?")[1]) == 31


@pytest.mark.parametrize(
    ("content", "options", "columns", "expected"),
    [
        ("1,2\n3,4\n5,6\n", {"header": 1}, "1|2", [[3, 4], [5, 6]]),
        ("Title\n1,2,3\n3,4,2\n5,7,1\n", {"header": 1, "rows": 1}, "1|2|3", [[3, 4, 2]]),
        ("a,a\n1,2\n3,4\n", {"header": 2}, "a 1|a 2", [[3, 4]]),
        (",size\nx,y\n3,4\n", {"header": 2}, "x|size y", [[3, 4]]),
        ("0,1\n2.5,3.5\n", {"header": 0}, "column 1|column 2", [[0, 1], [2.5, 3.5]]),
        ("# a b\n1 2\n3 4\n", {"header": 1}, "a|b", [[1, 2], [3, 4]]),
        ("# a b\n1 2\n3 4\n", {"header": 1, "skip": 1}, "1|2", [[3, 4]]),
        ('9;"9\n' * 30_000 + "a,b\n1,2\n", {"skip": 30_000}, "a|b", [[1, 2]]),
        ("a,b\n1,2\n3,4\n", {"rows": 9}, "a|b", [[1, 2], [3, 4]]),
        ('a,t\r\n1,"x\ny"\r\n\r\n3,z\r\n"end', {"rows": 2}, "a", [[1], [3]]),
        ("1,5\n2,25\n", {"decimal": ","}, "column 1", [[1.5], [2.25]]),
        ("a;b\n1.234;2\n5.100;3\n", {"decimal": ","}, "a|b", [[1234, 2], [5100, 3]]),
        ("a;b\n1,234;2\n5,100;3\n", {"decimal": "."}, "a|b", [[1234, 2], [5100, 3]]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_given_is_not_guessed(tmp_path, content, options, columns, expected):
    table, values = read(save(tmp_path, content), **options)
    assert "|".join(table.columns) == columns
    assert_array_equal(values, expected)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy"])
@pytest.mark.parametrize("count", [1, 7, 30])
def test_rows_of_every_format(tmp_path, monkeypatch, suffix, count):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 100)
    path, frame = tmp_path / f"data.{suffix}", pd.DataFrame(ROWS, columns=list("abc"))
    np.save(path, ROWS) if suffix == "npy" else getattr(frame, f"to_{suffix}")(path)
    assert_array_equal(read(path, path, rows=count)[1], np.tile(ROWS[:count], (2, 1)))


@pytest.mark.parametrize(
    "options", [{"skip": -1}, {"header": "yes"}, {"header": 1.5}, {"rows": 0}, {"decimal": ";"}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* takes"):
        mvn.read(save(tmp_path, "a\n1\n"), **options)


@pytest.mark.parametrize("before", [0, 40_000])
@pytest.mark.parametrize("mark", ".,")
def test_a_mark_that_may_be_for_thousands(tmp_path, mark, before):
    path = save(tmp_path, "a;b\n" + "985;3\n" * (before + 1) + f"1{mark}012;4\n990;5\n")
    for_decimals, for_thousands = advice(path)
    assert read(path, **for_decimals)[1][-2, 0] == 1.012
    assert read(path, **for_thousands)[1][-2, 0] == 1012
