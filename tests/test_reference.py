"""The one-file method, against NumPy, SciPy and the derivation on paper."""

import ast
import shutil
import sys

import jax
import numpy as np
import optax
import pytest
from scipy.stats import multivariate_normal

from mvn_jax import reference
from tests.support import COMPLETE, assert_close, dataset, python

ROWS = np.random.default_rng(0).multivariate_normal(
    [1, 2, 3], [[2, 1, 0.5], [1, 2, 1], [0.5, 1, 2]], size=200
)


def assert_is_the_closed_form(run, rows, tolerance=1e-7):
    sd = rows.std(axis=0)
    assert run.converged and run.steps > 3
    assert np.abs((run.mean - rows.mean(axis=0)) / sd).max() < tolerance
    assert np.abs((run.cov - np.cov(rows.T, bias=True)) / np.outer(sd, sd)).max() < tolerance


def test_it_finds_the_closed_form_in_any_units_with_x64_off():
    rows = (ROWS + np.array([0, 1e6, 0])) * [1e-12, 1, 1e12]
    run = reference.fit(rows)
    assert_is_the_closed_form(run, rows)
    assert type(run.cov) is np.ndarray and run.cov.dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert reference.distance_to_closed_form(rows, run.mean, run.cov) < 1e-7
    assert reference.distance_to_closed_form(rows, run.mean, 1.5 * run.cov) == pytest.approx(0.5)


def test_it_climbs_with_the_optimizer_that_it_is_given():
    assert_is_the_closed_form(reference.fit(ROWS, optax.sgd(0.1)), ROWS)
    slow = reference.fit(ROWS, optax.sgd(1e-9))
    assert (slow.converged, slow.steps) == (False, 10_000)
    assert not reference.fit(ROWS, optax.sgd(1e3)).converged


def test_collinear_columns_never_converge():
    assert not reference.fit(np.c_[ROWS, ROWS[:, 0] - ROWS[:, 1]], max_steps=2000).converged


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[0], "shape"),
        (ROWS * [1, np.nan, 1], "column 1 has a value that is missing"),
        (ROWS * [1, 1, 0] + 0.1, "column 2 is constant"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        reference.fit(rows)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", COMPLETE)
def test_it_converges_on_real_data(name):
    rows = dataset(name).dropna().to_numpy()
    assert_is_the_closed_form(reference.fit(rows), rows)


@pytest.mark.usefixtures("x64")
def test_the_parameters_give_scipys_likelihood():
    mean, cov = np.array([0.0, 1, 2]), np.eye(3) + 0.5
    found = reference.log_likelihood_of_params(reference.pack(mean, cov), ROWS)
    assert_close(found, multivariate_normal.logpdf(ROWS, mean, cov).sum(), 1e-14)


def test_the_hessian_is_the_one_on_paper():
    """For whitened rows it is diagonal: -2 n in the logarithms, and -n in the rest."""
    factor = np.linalg.cholesky(np.cov(ROWS.T, bias=True))
    white = np.linalg.solve(factor, (ROWS - ROWS.mean(axis=0)).T).T
    wanted = -len(ROWS) * np.diag([1.0, 1, 1, 2, 1, 2, 1, 1, 2])
    np.testing.assert_allclose(reference.hessian(white, np.zeros(3), np.eye(3)), wanted, atol=1e-10)
    far = reference.hessian(white, np.full(3, 3.0), np.eye(3))
    assert np.linalg.eigvalsh(far).max() > 0


def test_it_imports_nothing_of_the_package():
    with open(reference.__file__) as source:
        nodes = list(ast.walk(ast.parse(source.read())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"jax", "numpy", "optax"}


@pytest.mark.slow
def test_a_copy_runs_as_a_script(tmp_path):
    printed = python("-W", "error", shutil.copy(reference.__file__, tmp_path))
    assert "converged" in printed and "All are negative" in printed
    ours, closed = next(line for line in printed.splitlines() if "cov[1, 0]" in line).split()[-2:]
    assert float(ours) == pytest.approx(float(closed), abs=1e-7)
