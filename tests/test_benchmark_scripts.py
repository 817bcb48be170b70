"""Each script in benchmarks/ runs, and checks its own results. Nothing here looks at a time."""

import json
import re

import numpy as np
import pytest

from benchmarks.convergence.__main__ import main as convergence
from benchmarks.data import sample
from tests.support import python

SCRIPTS = ["core", "kernels --only diagonal M-step", "sweep", "missing", "models", "scale"]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", SCRIPTS)
def test_smoke_run(name):
    """A row gets its ratio only if a peer's result agrees with ours."""
    lines = python("-m", *f"benchmarks.{name} --smoke".split()).splitlines()
    ratios = [float(found[1]) for line in lines if (found := re.search(r"\| ([\d.]+)x \|", line))]
    assert len(ratios) >= 2 and np.isfinite(ratios).all()
    assert not [line for line in lines if "failed" in line.lower()]


@pytest.mark.slow
def test_convergence_keeps_its_failures(tmp_path):
    optimizers = ["--optimizer", "natural", "--optimizer", "sgd"]
    convergence(["--smoke", *optimizers, "--output", str(tmp_path)])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"gap", "steps", "time", "error"}
    runs = json.loads((tmp_path / "results.json").read_text())["records"]
    assert len(runs) == 16
    for run in runs:
        representable = run["dtype"] == "float64" or run["condition"] == 1
        if run["optimizer"] == "natural":
            assert run["status"] in (
                ["converged"] if representable else ["precision limit", "no maximum"]
            )
        assert run["status"] != "converged" or run["gap"] < 1e-6
    assert "precision limit" in (tmp_path / "results.md").read_text()


def test_convergence_on_a_file(tmp_path):
    np.save(tmp_path / "rows.npy", sample(50, 2))
    options = ["--data", str(tmp_path / "rows.npy"), "--optimizer", "sgd:learning_rate=0.4"]
    convergence(["--smoke", *options, "--output", str(tmp_path)])
    baseline = json.loads((tmp_path / "results.json").read_text())["baseline"]
    assert baseline[1]["gap per row"] <= 1e-10
