import inspect
import json
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from benchmarks.data import sample
from mvn_jax._cli import main
from mvn_jax._kernels import blas, distances
from tests.support import ROOT, assert_close, expected, python, shared_path

FRAME = pd.DataFrame(sample(80, 4), columns=list("abcd"))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that holds rows.csv; gives (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv")

    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, err

    return command


@pytest.mark.parametrize("command", ["fit", "verify"])
@pytest.mark.parametrize(
    ("name", "options"), [("winequality-red", []), ("penguins", ["--exclude", "year"])]
)
def test_real_files(run, command, name, options):
    status, result, _ = run(command, shared_path(f"{name}.csv"), "--json", *options)
    entry = expected(name)
    assert (status, result["verdict"]) == (0, "global maximum")
    assert (result["columns"], result["n"]) == (entry["columns"], entry["n_rows_with_data"])
    for key, wanted in [("mean", "mean"), ("cov", "cov"), ("log_likelihood", "loglik")]:
        np.testing.assert_allclose(result[key], entry["computed"][wanted], rtol=1e-8)
    if command == "verify":
        assert [check["passed"] for check in result["checks"]] == [True] * 15


def test_fit_says_what_it_read(run):
    FRAME.assign(a=FRAME.a.where(FRAME.index > 2, -999), name="x").to_csv("coded.csv")
    status, out, err = run("fit", "coded.csv")
    assert status == 0 and "minimum" in out and "global maximum" in out
    for words in ("'name' (text)", "unnamed row index", "--missing=-999", "CPU in float64"):
        assert words in err
    assert run("fit", "coded.csv", "--missing=-999,-99", "--json")[1]["missing_cells"] == 3


def test_verify_without_a_file_and_with_another_optimizer(run):
    status, out, _ = run("verify", "--optimizer", "adam:learning_rate=0.1")
    assert (status, out.count("pass  ")) == (0, 15)
    status, out, _ = run("verify", "--optimizer", "sgd", "--max-steps", 9)
    assert status == 1 and "FAIL  so does an independent run" in out and "not verified" in out


def test_verify_fails_on_a_corrupted_summary(run, monkeypatch):
    honest = blas.summarize_array
    monkeypatch.setattr(
        blas,
        "summarize_array",
        lambda *args: honest(*args)._replace(mean=honest(*args).mean + 1e-4),
    )
    status, out, _ = run("verify", "rows.csv")
    assert status == 1 and "FAIL  so does an independent run" in out


def test_verify_fails_on_a_wrong_fast_gradient(run, monkeypatch):
    honest = distances.whitened_change
    monkeypatch.setattr(
        distances, "whitened_change", lambda total, *rest: honest(1.001 * total, *rest)
    )
    jax.clear_caches()
    status, out, _ = run("verify", "rows.csv")
    jax.clear_caches()
    assert status == 1 and "FAIL  the fast likelihood" in out


@pytest.mark.parametrize("columns", [1, 4])
def test_names_stay_text_in_tables_and_plots(run, tmp_path, columns):
    names = [r"$\frac{", "\x1b[31mred", 'it\'s "q" $x$', "[b]; DROP"][:columns]
    FRAME.iloc[:, :columns].set_axis(names, axis=1).to_csv("odd.csv", index=False)
    status, out, err = run("fit", "odd.csv", "--plot", "odd.png", "--se")
    assert status == 0 and "\x1b" not in out + err
    assert (tmp_path / "odd.png").read_bytes().startswith(b"\x89PNG")
    assert run("fit", "odd.csv", "--json")[1]["columns"] == names


def test_summaries_merge(run):
    FRAME[:30].to_csv("one.csv", sep=";", decimal=",")
    FRAME[30:][list("dcba")].to_parquet("two.parquet")
    assert (
        run("summarize", "one.csv", "-o", "one.npz")[0]
        == run("summarize", "two.parquet", "-o", "two.npz")[0]
        == 0
    )
    for files in (["one.npz", "two.npz"], ["one.csv", "two.npz"]):
        status, result, _ = run("verify", *files, "--exclude", "b", "--json")
        assert (status, result["n"]) == (0, 80)
        assert_close(np.array(result["cov"]), FRAME[list("acd")].cov(ddof=0).to_numpy(), 1e-12)


def test_models_errors_starts_and_weights(run):
    model = "factor:x1,x2,x3;x4,x5,x6;x7,x8,x9"
    status, result, _ = run(
        "fit", shared_path("holzinger_swineford.csv"), "--model", model, "--se", "--json"
    )
    assert (status, round(result["log_likelihood"], 3)) == (0, -3737.745)
    assert np.shape(result["standard_errors"]["params"]["loadings"]) == (9, 3)
    model = "graphical:mechanics,vectors,algebra;algebra,analysis,statistics"
    assert "-1695.510265" in run("fit", shared_path("marks.csv"), "--model", model)[1]
    status, result, _ = run("verify", shared_path("murray.csv"), "--starts", 6, "--json")
    assert (status, result["verdict"], len(result["maxima"])) == (0, "local maximum", 2)
    FRAME.assign(w=3).to_csv("weighted.csv")
    assert run("fit", "weighted.csv", "--weights", "w", "--json")[1]["n"] == 240


def test_impute_keeps_the_other_columns(run):
    frame = FRAME.assign(a=FRAME.a.where(FRAME.index % 5 > 0), code=[f"0{i}x" for i in range(80)])
    frame.to_csv("gaps.csv", index=False)
    assert run("impute", "gaps.csv", "-o", "full.csv")[0] == 0
    pd.testing.assert_frame_equal(
        pd.read_csv("full.csv"), mvn.impute(frame, mvn.fit(frame[list("abcd")]))
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fit absent.csv", 2, "absent.csv: No such file"),
        ("fit word.csv", 2, "row 3 (line 4), column 'b'"),
        ("fit rows.csv --columns a,z", 2, "no column 'z'"),
        ("fit rows.csv --optimizer nope", 2, "no optimizer 'nope'"),
        ("fit rows.csv --optimizer adam:speed=1", 2, "speed"),
        ("fit rows.csv --model factor", 2, "no model"),
        ("fit rows.csv --plot picture", 2, ".png"),
        ("fit rows.csv --starts 0", 2, "starts"),
        ("impute rows.csv -o ./rows.csv", 2, "is an input"),
        ("summarize rows.csv -o nowhere/part.npz", 2, "folder does not exist"),
        ("fit constant.csv", 1, "column 'd' is constant"),
        ("fit rows.csv --max-steps 1", 1, "out of steps"),
    ],
)
def test_failures_have_a_status_and_a_cause(run, arguments, status, message):
    FRAME.assign(b=FRAME.b.astype(object).where(FRAME.index != 2, "oops")).to_csv("word.csv")
    FRAME.assign(d=1).to_csv("constant.csv")
    found, _, err = run(*arguments.split())
    assert found == status and message in err


def test_a_missing_extra_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    status, _, err = run("fit", "rows.csv", "--plot", "out.png")
    assert status == 2 and '".[plot]"' in err


def test_ctrl_c_stops_cleanly(tmp_path, request):
    # A child inherits an ignored SIGINT, which is what a test run in the background has.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    command = [sys.executable, "-m", "mvn_jax", "summarize", "-", "-o", tmp_path / "part.npz"]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdin.write(b"1,2\n" * 2**20)  # more than a pipe holds, so it is being copied
        assert len(list(tmp_path.iterdir())) == 1
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == b"mvn-jax: interrupted\n"
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def test_standard_input_in_a_fresh_process():
    out = python("-m", "mvn_jax", "fit", "-", "--json", input=FRAME.to_csv())
    assert json.loads(out)["n"] == 80


def test_help_loads_no_jax():
    code = "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules))\n"
    code += "from mvn_jax._cli import main; main(['--help'])"
    assert python("-c", code).endswith("False\n")


def test_covariates_and_structures(run):
    arguments = "fit", "rows.csv", "--covariates", "A,b", "--json"
    status, result, _ = run(*arguments)
    design = np.c_[np.ones(80), FRAME[["a", "b"]]]
    wanted = np.linalg.lstsq(design, FRAME[["c", "d"]])[0]
    assert (status, result["columns"]) == (0, ["c", "d"])
    assert_close(np.array(result["params"]["coefficients"]), wanted, 1e-9)
    for text, model in [
        ("toeplitz:heterogeneous", mvn.models.toeplitz(heterogeneous=True)),
        ("kronecker:2,2", mvn.models.kronecker(2, 2)),
    ]:
        result = run("fit", "rows.csv", "--model", text, "--json")[1]
        assert result["log_likelihood"] == pytest.approx(mvn.fit(FRAME, model).log_likelihood)


def test_benchmark_takes_a_file_and_optimizers_by_name(run, tmp_path):
    (tmp_path / "mine.py").write_text("import optax\ndef heavy(rate): return optax.sgd(rate, 0.5)")
    names = ["mine:heavy", "contrib.muon:learning_rate=0.01"]
    options = ["--data", "rows.csv", "--coordinates", "local", "--max-steps", 200, "-o", "out"]
    status, result, err = run("benchmark", *(f"--optimizer={n}" for n in names), *options, "--json")
    mine, muon = result["records"][:2]
    assert (status, mine["status"], muon["optimizer"]) == (0, "converged", names[1])
    assert muon["gap"] < muon["history"]["gap"][0] and "100%" in err
    assert (tmp_path / "out" / "complete.png").exists()
    assert "cannot load" in run("benchmark", "--optimizer", "mine:light")[2]


def test_benchmark_has_a_flag_for_every_argument(run, monkeypatch):
    calls, signature = [], inspect.signature(mvn.benchmark)

    def benchmark(*positional, **named):
        calls.append(signature.bind(*positional, **named).arguments)
        return mvn.Benchmark([])

    monkeypatch.setattr(mvn, "benchmark", benchmark)
    run(
        "benchmark", "--widths", 2, 3, "--conditions=1e4", "--seeds=5", "--rates", 0.1, 1, "--gap=2"
    )
    run("benchmark", "--data=rows.csv", "--model=ar1", "--batch-size=8")
    seeded, own = calls
    wanted = {"widths": [2, 3], "conditions": [1e4], "seeds": 5, "rates": [0.1, 1], "gap": 2}
    assert seeded.keys() == signature.parameters.keys() and wanted.items() <= seeded.items()
    assert (own["model"].name, own["batch_size"]) == (mvn.models.ar1().name, 8)
    assert "--data" in run("benchmark", "--model", "ar1")[2]


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_only_costs_time(run, tmp_path):
    def output(cache):
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        return python("-m", "mvn_jax", "fit", tmp_path / "rows.csv", env=environment)

    first = output(tmp_path / "cache")
    entries = list((tmp_path / "cache").rglob("*-cache"))
    assert entries
    for path in entries:
        path.write_bytes(path.read_bytes()[:50])
    assert output(tmp_path / "cache") == output(tmp_path / "rows.csv") == first
