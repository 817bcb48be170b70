"""Each benchmark runs, and checks its own results. Nothing here looks at a time."""

import json

import numpy as np
import pytest

from benchmarks.convergence.__main__ import main as convergence
from benchmarks.data import sample
from tests.support import python


@pytest.mark.parametrize("name", ["core", "shapes", "missing", "models", "scale"])
def test_smoke_run(name):
    lines = python("-m", f"benchmarks.{name}", "--smoke").splitlines()
    assert sum(line.startswith("|") for line in lines) >= 3


def test_convergence_keeps_its_failures(tmp_path):
    convergence(
        ["--smoke", "--optimizer", "natural", "--optimizer", "sgd", "--output", str(tmp_path)]
    )
    assert {path.stem for path in tmp_path.glob("*.png")} == {"gap", "steps", "time", "error"}
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert len(runs) == 16
    for run in runs:
        representable = run["cell"]["dtype"] == "float64" or run["cell"]["condition"] == 1
        if run["method"] == "natural":
            assert run["status"] in (
                ["converged"] if representable else ["precision limit", "no maximum"]
            )
        assert run["status"] != "converged" or run["gap"] < 1e-6
    assert "FAILED 1/1: precision limit" in (tmp_path / "results.md").read_text()


def test_convergence_on_a_file(tmp_path):
    np.save(tmp_path / "rows.npy", sample(50, 2))
    convergence(
        [
            "--smoke",
            "--data",
            str(tmp_path / "rows.npy"),
            "--optimizer",
            "sgd:learning_rate=0.4",
            "--output",
            str(tmp_path),
        ]
    )
    assert (
        json.loads((tmp_path / "results.json").read_text())["baseline"][1]["gap per row"] <= 1e-10
    )
