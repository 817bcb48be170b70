"""The scripts for accelerators, as far as a CPU can run them. Nothing here looks at a time."""

import re

import pytest

from benchmarks import gpu, harness


@pytest.mark.slow
@pytest.mark.parametrize("job", gpu.JOBS)
def test_each_job_agrees_with_float64_and_with_a_peer(job):
    cells = gpu.run(f"{job}:7" if job == "factor-model" else f"{job}:3", values=2000, budget=0)
    assert len(cells) + 1 == len(gpu.COLUMNS + gpu.PEER_COLUMNS)
    assert float(cells[2]) < 1e-4 and re.fullmatch(r"[\d.]+x", cells[-1])


def test_a_wrong_answer_fails_its_job(monkeypatch):
    def wrong(n, d):
        rows = gpu.problem(n, d)[0]
        return gpu.Contest(rows, lambda: 1.01 * rows, {}, lambda: rows)

    monkeypatch.setitem(gpu.JOBS, "wrong", gpu.Job(wrong, (2,)))
    with pytest.raises(AssertionError, match="off by 1e-02"):
        gpu.run("wrong:2", values=100, budget=0)


@pytest.mark.slow
def test_the_jobs_after_a_failure_still_run(capsys):
    with pytest.raises(SystemExit, match="1 of 2 jobs failed"):
        gpu.main(["--smoke", "logpdf:0", "logpdf:2"])
    assert re.search(r"logpdf:0 \| FAILED.*\n\| logpdf \|.*x \|", capsys.readouterr().out)


def test_an_abort_or_a_hang_ends_only_its_own_process(tmp_path, monkeypatch):
    (tmp_path / "aborts.py").write_text("import os\nos.abort()")
    (tmp_path / "hangs.py").write_text("import time\ntime.sleep(60)")
    monkeypatch.chdir(tmp_path)
    assert harness.in_own_process("aborts", [], 60) == ("", "ended by SIGABRT")
    assert harness.in_own_process("hangs", [], 1) == ("", "no result within 1 s")
