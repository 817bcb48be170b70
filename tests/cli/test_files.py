import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mvn_jax as mvn
from mvn_jax._cli import main
from tests.support import python

ROWS = np.array([[120, 10.25], [250, 20.5], [310, 11.75], [90, 40], [205, 7.5]])
LINES = "".join(f"é,{x:g},{y:.2f}\n" for x, y in ROWS)
CLEAN = "région,coût,y\n" + LINES


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command on a file with this content; gives (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def command(name, content, *options):
        Path("in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        status = main([name, "in.csv", *options])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in options else out, err

    return command


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (CLEAN + "Total,975,90.00\n", [], "row 6 (line 7): left out"),
        (CLEAN.replace(",", "    "), [], "'région' (text)"),
        ("région,coût,y,remarks\n" + LINES.replace("\n", ",\n"), [], "'remarks' (no values)"),
        (CLEAN.encode("cp1252"), [], "--encoding=cp1252"),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"], "'région' (text)"),
    ],
)
def test_files_as_people_have_them(run, content, options, said):
    status, result, err = run("fit", content, "--json", *options)
    assert (status, result["n"]) == (0, 5) and said in err
    assert_allclose(result["cov"], np.cov(ROWS.T, bias=True), 1e-8)


def test_a_matrix_needs_n(run):
    matrix = ",a,b\na,1,0.6\nb,0.6,1\n"
    status, _, err = run("fit", matrix)
    assert status == 2 and "correlation matrix" in err and "--n=" in err
    status, result, _ = run("fit", matrix, "--n", "50", "--json")
    assert (status, result["n"], result["columns"]) == (0, 50, ["a", "b"])
    assert_allclose(result["cov"], [[0.98, 0.588], [0.588, 0.98]], 1e-8)
    assert run("impute", matrix, "--n", "50", "-o", "out.csv")[0] == 2


def test_the_command_names_flags_and_python_names_options(run):
    status, result, err = run("fit", CLEAN + "é,n.d.,3\n", "--json")
    assert status == 2 and "--missing" in result["error"] and "mvn.read" not in err
    with pytest.raises(ValueError, match=r"missing=\[") as caught:
        mvn.fit("in.csv")
    assert "--" not in str(caught.value)
    assert mvn.fit(mvn.read("in.csv", missing=["n.d."])).missing_cells == 1


@pytest.mark.parametrize(
    "content",
    [
        "Title\n\nday,100.5,20.25\n"
        + "".join(f"2024-01-0{i + 1},{x},{y}\n" for i, (x, y) in enumerate(ROWS)),
        CLEAN + "Total,975,90.00\nSource: a survey\n",
    ],
)
def test_the_first_flags_that_an_error_names_give_the_clean_result(run, content):
    status, _, err = run("fit", content)
    flags = re.search(r"(--\w+=\d+ ?)+", err)[0].split()
    assert (status, run("fit", content, "--json", *flags)[1]["n"]) == (2, 5)


def test_the_decimal_mark_as_a_flag(run):
    content = "a;b\n985;1\n1.012;3\n1.003;2\n960;7\n"
    assert "--decimal=," in run("fit", content)[2]
    assert_allclose(run("fit", content, "--decimal=,", "--json")[1]["mean"], [990, 3.25])


def test_a_name_that_the_output_cannot_encode(run, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run("fit", CLEAN.replace("y", "\u03b413C"))[0] == 0
    assert b"co\xfbt" in output.buffer.getvalue() and rb"\u03b413C" in output.buffer.getvalue()


def test_a_bare_path_logs_what_the_command_says(run, caplog):
    _, _, err = run("summarize", CLEAN + "Total,975,90.00\n", "-o", "out.npz")
    assert mvn.summarize("in.csv").n == 5
    assert caplog.messages == err.splitlines()[:2]


def test_every_call_takes_a_table(run):
    run("summarize", CLEAN, "-o", "out.npz")
    table = mvn.read(["in.csv", "out.npz"], columns=["y", "coût"])
    fit = mvn.fit(table)
    assert (fit.n, fit.columns, mvn.verify(table, fit).verdict) == (
        10,
        table.columns,
        "global maximum",
    )
    assert_allclose(mvn.standard_errors(table, fit).mean, ROWS.std(0)[::-1] / 10**0.5, 1e-6)


def test_impute_keeps_totals_and_bytes(run):
    content = (CLEAN + "à,100,\nTotal,1075,90.00\n").encode("cp1252")
    assert run("impute", content, "-o", "out.csv")[0] == 0
    before, after = content.splitlines(), Path("out.csv").read_bytes().splitlines()
    assert [old == new for old, new in zip(before, after, strict=True)] == [
        *6 * [True],
        False,
        True,
    ]
    assert after[6].startswith(before[6])


def test_a_cached_program_without_its_stamp_is_removed(tmp_path):
    """After a failed write, JAX would store nothing more."""
    script = "from mvn_jax._cli.settings import *; configure_jax(); import os;"
    script += "print(os.environ['JAX_COMPILATION_CACHE_DIR'])"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    folder = Path(python("-c", script, env=environment).strip())
    for name in ("whole-cache", "whole-atime", "unfinished-cache"):
        (folder / name).touch()
    python("-c", script, env=environment)
    assert sorted(os.listdir(folder)) == ["whole-atime", "whole-cache"]
