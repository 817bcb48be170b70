import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mvn_jax as mvn

from .helpers import read, save

MATRIX = np.array([[4, 1.2, -0.5], [1.2, 1, 0.3], [-0.5, 0.3, 9]])
FRAME = pd.DataFrame(MATRIX, list("abc"), list("abc"))
LOWER = FRAME.where(np.tri(3, dtype=bool))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


SAVED_AS = {
    "labelled": FRAME.to_csv(),
    "names above": FRAME.to_csv(index=False),
    "bare": FRAME.to_csv(index=False, header=False),
    "numbered": pd.DataFrame(MATRIX).to_csv(),
    "printed": FRAME.to_string(),
    "padded triangle": LOWER.to_csv(sep=";", decimal=","),
    "bare padded triangle": LOWER.to_csv(index=False, header=False),
    "upper triangle": LOWER.T.to_csv(),
    "printed triangle": LOWER.to_string(na_rep=""),
    "triangle": "4\n1.2 1\n-.5 .3 9\n",
    "triangle with trailing blanks": "4  \n1.2  1  \n-.5  .3  9\n",
    "labelled triangle": "Covariances\n,a,b,c\na,4\nb,1.2,1\nc,-.5,.3,9\n",
    "triangle under names": "a\tb\tc\n4\n1.2\t1\n-.5\t.3\t9\n",
    "npy with rounding": npy(MATRIX + 1e-15 * np.tri(3)),
    "Parquet": FRAME.to_parquet(),
}


def covariance(table):
    (moments,) = table.pieces()
    assert not np.triu(moments.root, 1).any()
    return moments.root @ moments.root.T


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_matrix_is_refused_without_n_and_read_with_it(tmp_path, content):
    path = save(tmp_path, content)
    with pytest.raises(ValueError, match=r"is a covariance matrix of 3 variables.* n=100"):
        mvn.read(path)
    table = mvn.read(path, n=10)
    (moments,) = table.pieces()
    assert (moments.n, moments.rows, moments.mean.tolist()) == (10, 10, [0, 0, 0])
    assert_allclose(covariance(table), 0.9 * MATRIX, 1e-13)
    assert not table.rows_only and table.profile is None


CORRELATIONS = np.array([[1, 0.42, 0.21], [0.42, 1, 0.37], [0.21, 0.37, 1]])
WITH_MOMENTS = {
    "SAS": "_TYPE_,_NAME_,a,b,c\nMEAN,,10,20,30\nSTD,,2,3,4\nN,,120,120,120\n"
    "CORR,a,1,.42,.21\nCORR,b,.42,1,.37\nCORR,c,.21,.37,1\n",
    "rows below": ",a,b,c\na,1,,\nb,.42,1,\nc,.21,.37,1\nM,10,20,30\nSD,2,3,4\n",
    "ragged": "a b c\na 1\nb .42 1\nc .21 .37 1\nMean 10 20 30\nS.D. 2 3 4\n",
    "journal": "Variable,M,SD,1,2,3\n1. a,10,2,,,\n2. b,20,3,.42,,\n3. c,30,4,.21,.37,\n",
}
ALONE = {
    "blank diagonal": ",a,b,c\na,,,\nb,.42,,\nc,.21,.37,\n",
    "blank diagonal, upper": ",a,b,c\na,,.42,.21\nb,,,.37\nc,,,\n",
    "blank diagonal, whole": "a,b,c\n,.42,.21\n.42,,.37\n.21,.37,\n",
    "unnamed rows below": "1 .42 .21\n.42 1 .37\n.21 .37 1\n10 20 30\n2 3 4\n",
    "other rows above": ",a,b,c\nMittel,3,2,4\na,1,.42,.21\nb,.42,1,.37\nc,.21,.37,1\n",
    "other columns": ",MW,a,b,c\na,3,1,.42,.21\nb,2,.42,1,.37\nc,4,.21,.37,1\n",
    "a variable called N": ",N,P,K\nN,1,,\nP,.42,1,\nK,.21,.37,1\n",
}


@pytest.mark.parametrize("name", WITH_MOMENTS | ALONE)
def test_correlations_as_they_are_published(tmp_path, name):
    path = save(tmp_path, (WITH_MOMENTS | ALONE)[name])
    with pytest.raises(ValueError, match="is a correlation matrix of 3 variables"):
        mvn.read(path)
    table = mvn.read(path, n=10)
    mean, sd = ([10, 20, 30], [2, 3, 4]) if name in WITH_MOMENTS else ([0, 0, 0], [1, 1, 1])
    assert_allclose(covariance(table), 0.9 * CORRELATIONS * np.outer(sd, sd), 1e-13)
    assert_array_equal(next(table.pieces()).mean, mean)
    assert table.has_means == (name in WITH_MOMENTS)


def test_dashes_on_the_diagonal(tmp_path):
    path = save(tmp_path, ",a,b,c\na,\u2014,,\nb,.42,\u2014,\nc,.21,.37,\u2014\n")
    assert_allclose(covariance(mvn.read(path, n=10)), 0.9 * CORRELATIONS, 1e-13)


def test_columns_of_a_matrix_choose_its_rows_too(tmp_path):
    path = save(tmp_path, FRAME.to_csv())
    assert_allclose(covariance(mvn.read(path, columns=["c", "a"], n=2)), [[4.5, -0.25], [-0.25, 2]])
    with pytest.raises(ValueError, match="is a covariance matrix"):
        mvn.read(path, exclude="b")


def test_a_triangle_longer_than_the_start_of_the_file(tmp_path):
    matrix = 0.9 ** np.abs(np.subtract.outer(*2 * [np.arange(260)]))
    lines = [" ".join(map(str, row[: i + 1])) for i, row in enumerate(matrix)]
    assert_allclose(
        covariance(mvn.read(save(tmp_path, "\n".join(lines)), n=2)), matrix / 2, 0, 1e-13
    )


@pytest.mark.parametrize(
    "content",
    [
        "x\n5\n",
        "x,y\n5,\n2,3\n",
        "x,y\n0,1\n1,0\n",
        "x,y\n2,1\n1,2\n1,1\n",
        "x,y,z\n3,1,2\n1,3,1\n",
        "x,y,z\n3,1,2\n1,3,1\n2,1.001,3\n",
        "x,y,z\n3,,2\n1,3,1\n2,1,3\n",
        "x,y\n1700000001,1700000002\n1700000003,1700000004\n",
        "w,x,y\n,1,7\n,2,5\n",
    ],
)
def test_other_small_tables_are_rows(tmp_path, content):
    assert len(read(save(tmp_path, content))[1]) == content.count("\n") - 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y\n1,2\n3,4\n", {"n": 9}, "do not make one"),
        (",a,b\nb,.72,\nc,.55,.75\n", {"n": 9}, "do not make one"),
        (",a,b\na,,\nb,.72,\nc,.55,.75\n", {"n": 9}, "do not make one"),
        (",a,b,c\nb,.72,,\nc,.55,.75,\n", {"n": 9}, "do not make one"),
        (",a,b,c,d\nb,.7,,,\nc,.5,.7,,\nd,.4,.5,.7,\n", {"n": 9}, "do not make one"),
        ("x,y\n1,2\n2,1\n", {"n": 9}, "not positive semidefinite"),
        ("x,y\n2,1\n1,2\n", {"n": 1}, "at least 2"),
        ("x,y\n2,1\n1,2\n", {"n": 2.5}, "whole number"),
        ("x,y\n2,1\n1,2\n", {"n": 9, "weights": "x"}, "without weights"),
        ("x,y,z\n1\n2,0\n3,4,5\n", {}, "not the lower triangle"),
    ],
)
def test_what_is_no_matrix(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        mvn.read(save(tmp_path, content), **options)


@pytest.fixture
def rows():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=list("abc"))


def test_summaries_are_selected_and_ordered_like_the_rows(tmp_path, rows):
    mvn.summarize(rows[list("cba")]).save(stored := tmp_path / "part.npz")
    table = mvn.read([stored, save(tmp_path, rows.to_csv())], exclude="b")
    chunk, moments = table.pieces()
    assert table.columns == ("a", "c") and table.profile is None and not table.rows_only
    assert_array_equal(chunk.values, rows[["a", "c"]])
    assert_allclose(moments.mean, rows[["a", "c"]].mean(), 1e-13)
    assert_allclose(moments.root, np.linalg.cholesky(rows[["a", "c"]].cov(ddof=0)), 1e-13)
    for options in ({"missing": [-9]}, {"weights": "a"}):
        with pytest.raises(ValueError, match="does not apply to a stored summary"):
            mvn.read(stored, **options)


def test_a_summary_without_names_goes_by_position(tmp_path, rows):
    mvn.summarize(rows.to_numpy()).save(stored := tmp_path / "part.npz")
    path = save(tmp_path, rows.to_csv())
    assert mvn.summarize([stored, stored]).columns is None
    assert mvn.summarize([stored, path]).columns == ("a", "b", "c")
    second = mvn.summarize(mvn.read([stored, stored], columns=["1"]))
    assert_allclose(second.mean, [rows.b.mean()], 1e-13)
    with pytest.raises(ValueError, match="part.npz does not match.* 2 columns, found 3"):
        mvn.read([stored, path], exclude="a")


def test_labels_of_a_summary_need_not_be_text(tmp_path, rows):
    mvn.summarize(rows.set_axis([7, 8, 9], axis=1)).save(stored := tmp_path / "part.npz")
    assert mvn.summarize(mvn.read(stored, exclude=[8])).columns == (7, 9)
