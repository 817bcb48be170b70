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
    "content",
    [
        "a,b\n0,0\n0,1\n1,0\n1,1\n",
        ROWS + "d,680,20.00\n",
        "x,y\n1,2\n,\n3,4\n4,6\n",
        "x,y\n1,0\n3,0\n2,0\n6,0\n",
        "x,y,z\n1,0,1\n0,1,1\n1,1,0\n2,2,\n",
        "x,y\n" + "".join(f"{2**i},{3 * 2**i}\n" for i in range(20)),
    ],
)
def test_other_last_rows_are_data(tmp_path, content):
    assert len(read(save(tmp_path, content))[1]) == content.count("\n") - 1


@pytest.mark.parametrize("end", ["d,681,62.50\n", "d,680,62.70\n", "d,680,62.50\ne,1,2\n"])
def test_a_row_near_the_sums_is_a_question(tmp_path, end):
    with pytest.raises(ValueError, match=r"row 4 \(line 5\): 'd 68.* may be data.*rows=3"):
        read(save(tmp_path, ROWS + end))


def test_only_the_columns_in_use_count(tmp_path):
    path = save(tmp_path, "x,y,ratio,w\n120,10,4,1\n250,20,5,2\n310,31,6,1\n680,61,5,4\n")
    assert len(read(path, columns="ratio")[1]) == 4
    assert len(read(path, exclude="ratio", weights="w")[1]) == 3


def test_binary_totals_are_exact(tmp_path):
    rows = np.random.default_rng(0).uniform(100, 200, (9, 2))
    np.save(path := tmp_path / "data.npy", [*rows, rows.sum(axis=0)])
    assert len(read(path)[1]) == 9
    np.save(path, [*rows, rows.sum(axis=0) + 0.01])
    with pytest.raises(ValueError, match="rows=9"):
        read(path)
