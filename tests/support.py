"""Oracles and inputs that several test modules use."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import solve_triangular
from scipy.stats import multivariate_normal

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
COMPLETE = [
    "penguins", "winequality-red", "holzinger_swineford", "orthodont_wide", "marks",
    "nist_numacc4", "nist_michelso", "nist_longley",
]  # fmt: skip


# Four complete rows without correlation, and eight that see one column far out: two maxima, at the
# correlations 1/2 and -1/2, with a saddle between them (Murray, 1977).
MURRAY = np.array(
    [[a, b] for a in (1, -1) for b in (1, -1)]
    + [[far, np.nan][::side] for far in (2, 2, -2, -2) for side in (1, -1)]
)


def shared_path(name):
    if not SHARED.is_dir():
        pytest.skip("the reference data are not beside this checkout")
    return SHARED / name


def expected(name):
    return json.loads(shared_path("expected.json").read_text())[name]


def dataset(name):
    entry = expected(name)
    text = pd.read_csv(shared_path(entry["file"]), sep=entry["delimiter"], dtype=object)
    return text[entry["columns"]].astype(float)  # correctly rounded, whatever the parser


def lung_trial():
    """mmrm's example: a row for each patient, a design for each cell, and each patient's arm."""
    long = pd.read_csv(shared_path("fev_long.csv"))
    treated, visits = long.ARMCD == "TRT", [f"VIS{j}" == long.AVISIT for j in (2, 3, 4)]
    others = [long.RACE.str.startswith("B"), long.RACE == "White", long.SEX == "Female", treated]
    design = np.stack([*others, *visits, *(treated & visit for visit in visits)], axis=1)
    rows = long.FEV1.to_numpy().reshape(200, 4)
    return rows, design.reshape(200, 4, -1), treated.to_numpy(int)[::4]


def local_distance(estimate, mean, scale_tril):
    """The largest error of `estimate`, in units of the Gaussian (mean, scale_tril)."""
    mean, factor = np.asarray(mean, float), np.asarray(scale_tril, float)
    shift = solve_triangular(factor, np.asarray(estimate.mean, float) - mean, lower=True)
    stretch = solve_triangular(factor, np.asarray(estimate.scale_tril, float), lower=True)
    return max(np.abs(shift).max(), np.abs(stretch - np.eye(len(mean))).max())


def exact_estimate(rows):
    """The mean and the Cholesky factor in 60-digit arithmetic."""
    with mpmath.workdps(60):
        x, ones = mpmath.matrix(np.asarray(rows, float).tolist()), mpmath.ones(len(rows), 1)
        mean = x.T * ones / len(rows)
        centred = x - ones * mean.T
        factor = mpmath.cholesky(centred.T * centred / len(rows), tol=0)
        return np.array(mean.tolist(), float).ravel(), np.array(factor.tolist(), float)


def observed_logpdf(rows, mean, cov):
    """One SciPy density per row, of the entries that are not NaN."""
    values = np.zeros(len(rows))
    for index, (row, centre) in enumerate(
        zip(rows, np.broadcast_to(mean, rows.shape), strict=True)
    ):
        if (seen := ~np.isnan(row)).any():
            values[index] = multivariate_normal.logpdf(
                row[seen], centre[seen], cov[np.ix_(seen, seen)]
            )
    return values


def observed_gradients(rows, mean, cov):
    """The textbook gradients, one row at a time."""
    in_mean, in_cov = np.zeros_like(mean), np.zeros_like(cov)
    for row in rows:
        seen = ~np.isnan(row)
        inverse = np.linalg.inv(cov[np.ix_(seen, seen)])
        score = inverse @ (row - mean)[seen]
        in_mean[seen] += score
        in_cov[np.ix_(seen, seen)] += (np.outer(score, score) - inverse) / 2
    return in_mean, in_cov


def assert_close(found, wanted, tolerance):
    """Each array agrees to `tolerance`, relative to its largest entry.

    That says nothing of much smaller entries. So each also has half as many digits of its own
    right, unless it is zero or is lost in the rounding of the largest.
    """
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.shape(a) == np.shape(b)
        assert np.isfinite(a).all()
        largest, sized = np.abs(b).max(), np.asarray(b) != 0
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest)
        rounding = 64 * largest * max(_epsilon(a), _epsilon(b))
        a, b = np.asarray(a, float)[sized], np.asarray(b, float)[sized]
        np.testing.assert_allclose(a, b, rtol=math.sqrt(tolerance), atol=rounding)


def _epsilon(values):
    dtype = np.asarray(values).dtype
    return float(jax.numpy.finfo(dtype if jax.numpy.issubdtype(dtype, np.floating) else float).eps)


def largest_exchange(program):
    """The most numbers that any collective of a compiled program carries."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})[-a-z]*\(", program.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def python(*arguments, **options):
    """Run a fresh interpreter, which must succeed, and return what it prints."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
