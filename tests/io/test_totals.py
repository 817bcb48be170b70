import numpy as np
import pytest

from .helpers import read, save

ROWS = "t,x,y\na,120,10.25\nb,250,20.50\nc,310,31.75\n"


@pytest.mark.parametrize("chunk_bytes", [8, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        ROWS + "Total,680,62.50\n",
        ROWS + ",680,62.5\n,,\n,,\n\n",
        ROWS + "to fewer digits,6.8E+02,63\n",
        ROWS + "before the rows were rounded,680,62.51\n",
        ROWS.replace(",", ";").replace(".", ",") + "Summe;680;62,50\n",
        ROWS.replace(",", "   ") + "Total 680 62.50\n",
        "id,x,y\n1,120,10.25\n2,250,\n3,310,31.75\n,680,42.00\n",
        "x,y,z\n1,2,0.1\n3,1,0.2\n2,2,-0.3\n6,5,5.55e-17\n",
    ],
)
def test_totals_are_left_out_and_that_is_said(tmp_path, monkeypatch, content, chunk_bytes):
    monkeypatch.setattr("mvn_jax._io.source.CHUNK_BYTES", chunk_bytes)
    path = save(tmp_path, content)
    table, values = read(path, path)
    assert (~np.isnan(values)).any(axis=1).sum() == 6
    assert any("row 4 (line 5): left out" in note for note in table.notes)


@pytest.mark.parametrize(
    ("content", "noted"),
    [
        (ROWS + "d,681,62.50\n", True),
        (ROWS + "d,680,62.60\n", True),
        (ROWS + "d,680,20.00\n", False),
        (ROWS + "d,680,62.50\ne,1,2\n", False),
        ("x,y\n1,2\n,\n3,4\n4,6\n", False),
        ("x,y\n1,0\n3,0\n2,0\n6,0\n", True),
        ("x,y,z\n1,0,1\n0,1,1\n1,1,0\n2,2,\n", True),
        ("x,y\n0.3,0.4\n0.4,0.7\n0.35,0.85\n1.00,2.00\n", True),
        ("x,y\n" + "".join(f"{2**i},{3 * 2**i}\n" for i in range(20)), True),
    ],
)
def test_other_last_rows_are_data(tmp_path, content, noted):
    table, values = read(save(tmp_path, content))
    assert len(values) == content.count("\n") - 1
    assert any("near the sums" in note for note in table.notes) == noted


def test_only_the_columns_in_use_count(tmp_path):
    path = save(tmp_path, "x,y,mean,w\n120,10,4,1\n250,20,5,2\n310,31,6,1\n680,61,5,4\n")
    assert len(read(path)[1]) == 4
    assert len(read(path, exclude="mean", weights="w")[1]) == 3


def test_binary_totals_are_exact(tmp_path):
    rows = np.random.default_rng(0).uniform(100, 200, (9, 2))
    for error, count in [(0, 9), (0.01, 10)]:
        np.save(tmp_path / "data.npy", [*rows, rows.sum(axis=0) + error])
        assert len(read(tmp_path / "data.npy")[1]) == count
