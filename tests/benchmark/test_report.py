"""Tables, figures and files, from records whose medians are known."""

import csv
import json

import numpy as np
import pytest

import mvn_jax as mvn


def record(optimizer, seed, evaluations, gap):
    has_reached = gap <= 0.01
    costs = {"steps": evaluations - 1, "evaluations": evaluations, "seconds": evaluations / 1e3}
    history = {name: [cost / evaluations, cost] for name, cost in costs.items()}
    history |= {"gap": [100.0, gap], "rows_seen": [0, evaluations]}
    return {
        **{"optimizer": optimizer, "coordinates": "local", "problem": "gaps", "d": 3},
        **{"dtype": "float64", "condition": None, "start": "near", "seed": seed},
        **{"status": "converged" if has_reached else "out of steps", "error": None},
        **costs,
        **{f"{name}_to_gap": cost if has_reached else None for name, cost in costs.items()},
        **{"gap": gap, "target_gap": 0.01, "history": history},
        **{"learning_rate": 0.1, "rate_decays": False, "rate_at_edge": optimizer == "slow"},
    }


QUICK = 'a "$quick$", one'
RUNS = {
    QUICK: [(10, 1e-3), (20, 1e-5), (60, 1e-4)],
    "slow": [(40, 1e-6), (99, 7.0), (30, 1e-7)],
}
RESULT = mvn.Benchmark(
    [record(name, seed, *run) for name, runs in RUNS.items() for seed, run in enumerate(runs)]
)


def test_the_table_has_the_spread_and_the_cost_of_the_gap():
    quick, slow = (line for line in str(RESULT).splitlines() if line.startswith("local"))
    assert "0.0001 [1e-05, 0.001]" in quick and quick.endswith("20 [10, 60]")
    assert "converged 2/3, out of steps 1/3" in slow and "0.1*" in slow
    assert slow.endswith("40 [30, never]") and "at the edge" in str(RESULT)


@pytest.mark.parametrize(("against", "end"), [("steps", 59), ("seconds", 0.06)])
def test_a_curve_ends_at_the_median_of_the_table_and_its_band_at_the_range(against, end):
    (axes,) = RESULT.plot("gaps", against).axes
    assert axes.lines[0].get_xydata()[-1] == pytest.approx([end, 1e-4])
    corners = axes.collections[0].get_paths()[0].vertices
    at_end = corners[np.isclose(corners[:, 0], end), 1]
    assert (at_end.min(), at_end.max()) == pytest.approx((1e-5, 1e-3))


def test_the_profile_has_the_share_of_runs_within_each_ratio():
    quick, slow = (line.get_xydata()[1:-1] for line in RESULT.plot("profile").axes[0].lines)
    assert quick == pytest.approx(np.array([[1, 1 / 3], [1, 2 / 3], [2, 1]]))
    assert slow == pytest.approx(np.array([[1, 1 / 3], [4, 2 / 3]]))


def test_save_writes_the_same_runs_in_each_format(tmp_path):
    RESULT.save(tmp_path)
    for panel in ("gaps", "profile"):
        assert (tmp_path / f"{panel}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"{panel}.png").read_bytes().startswith(b"\x89PNG")
    runs, points = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("results.csv", "histories.csv")
    )
    assert (runs[0]["optimizer"], runs[4]["evaluations_to_gap"]) == (QUICK, "")
    gaps = [gap for each in RUNS.values() for _, gap in each]
    assert [float(run["gap"]) for run in runs] == gaps
    assert [float(point["gap"]) for point in points[1::2]] == gaps
    assert json.loads((tmp_path / "results.json").read_text())["records"] == RESULT.records


def test_bad_choices_are_named_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="against must be one of steps"):
        RESULT.save(tmp_path / "out", against="time")
    with pytest.raises(ValueError, match="no run with"):
        RESULT.select(start="far")
    assert not list(tmp_path.iterdir())
