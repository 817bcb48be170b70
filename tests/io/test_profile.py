import re

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from mvn_jax._io.profile import ColumnProfile

from .helpers import DATA, needs_data, read, save


def codes(column, pieces=7):
    profile = ColumnProfile(["x"])
    for piece in np.array_split(np.random.default_rng(0).permutation(column), pieces):
        profile.update(piece.astype(float)[:, None])
    found = re.findall(r"far-out value (\S+) in (\d+) rows", " ".join(profile.notes()))
    return [(float(value), int(times)) for value, times in found]


def test_count_and_range_skip_gaps():
    profile = ColumnProfile("abc")
    for chunk in [[[1, nan, nan], [-2, nan, nan]], np.empty((0, 3)), [[nan, 5, nan]]]:
        profile.update(np.array(chunk))
    assert_array_equal(profile.count, [2, 1, 0])
    assert_array_equal(profile.minimum, [-2, 5, nan])
    assert_array_equal(profile.maximum, [1, 5, nan])


@pytest.mark.parametrize("pieces", [1, 7, 50])
@pytest.mark.parametrize(
    ("real", "planted"),
    [
        (np.linspace(-3, 3, 200), {-999: 5}),
        (np.linspace(-3, 3, 200), {-999: 2, -99: 3, 9999: 4}),
        (np.linspace(2700, 6300, 200), {-99: 300}),
        (np.linspace(0, 50, 200), {-7777: 3}),
        (np.arange(200) % 5 + 1, {9: 6}),
        (np.arange(200) % 2, {99: 2}),
    ],
)
def test_codes_are_found_and_counted(real, planted, pieces):
    column = np.concatenate([real, np.repeat(list(planted), list(planted.values()))])
    assert codes(column, pieces) == list(planted.items())


def test_ordinary_columns_raise_no_alarm():
    rng = np.random.default_rng(1)
    for column in [
        rng.random(1000) < 0.01,
        rng.poisson(2, 5000),
        rng.lognormal(0, 2, 5000).round(),
        rng.integers(0, 100, 1000),
        np.append(rng.normal(1000, 1, 100), [0, 0, 0]),
        np.append(rng.normal(size=100), -999),
        np.full(10, 999),
    ]:
        assert codes(column) == []


@needs_data
def test_reference_datasets_raise_no_alarm():
    for path in DATA.glob("*.csv"):
        assert not any("far-out" in note or "sums" in note for note in read(path)[0].notes)


@pytest.mark.parametrize(
    ("column", "counts"),
    [
        (np.arange(1001, 1031), True),
        (np.r_[1:30, 31], False),
        (np.r_[1:16, 1:16], False),
        (np.arange(30) + 0.5, False),
        (np.full(30, 7), False),
    ],
)
def test_a_column_that_counts_the_rows(tmp_path, monkeypatch, column, counts):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", 30)
    path = save(tmp_path, "id,x\n" + "".join(f"{value},0.5\n" for value in column) + ",\n")
    table, _ = read(path, path)
    assert table.columns == ("id", "x")
    assert any("'id' counts the rows" in note for note in table.notes) == counts


def test_a_code_that_comes_late_in_the_file():
    profile = ColumnProfile(["x"])
    for piece in ([1, 2, 3, 4, 5], [2, 4, 1], [-7777, 3], [5, -7777], [-7777, -7777]):
        profile.update(np.array(piece, float)[:, None])
    assert "-7777 in 4 rows" in next(profile.notes())
