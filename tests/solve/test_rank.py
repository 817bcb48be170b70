"""`no maximum` is a fact about the data. The limit of our own rounding has its own status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import with_gaps
from mvn_jax import models


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def status(rows, model=None):
    return mvn.fit(rows, model, throw=False).status


def with_a_sum(noise, part=1.0):
    rows = normal(300, 4)
    rows[:, 3] = rows[:, 0] + part * rows[:, 1] + noise * rows[:, 3]
    return rows


@pytest.mark.parametrize("units", [[1, 1, 1, 1], [1e12, 1, 1e-12, 3]])
@pytest.mark.parametrize("part", [1, 1e-3])
def test_with_gaps_only_columns_that_are_collinear_as_stored_have_no_maximum(units, part):
    found = [status(with_gaps(with_a_sum(noise, part) * units, 0.1)) for noise in (0, 1e-11, 1e-4)]
    assert found == ["no maximum", "precision limit", "converged"]


@pytest.mark.slow
def test_float32_under_jit_tells_its_own_limit_from_collinear_columns():
    mask = np.random.default_rng(1).random((300, 4)) > 0.1
    traced = jax.jit(lambda rows: mvn.fit(rows, mask=mask).status)
    for units in (1, 1e-6):
        found = [traced(jnp.asarray(with_a_sum(noise) * units)) for noise in (0, 1e-3, 0.1)]
        assert [mvn.Status(int(code)) for code in found] == [
            "no maximum",
            "precision limit",
            "converged",
        ]
    for part in (1e-2, 1e-4):  # the climb ends before it has noticed the second column
        assert traced(jnp.asarray(with_a_sum(0, part))) == mvn.Status.NO_MAXIMUM.value
        assert traced(jnp.asarray(with_a_sum(3e-5, part))) == mvn.Status.PRECISION_LIMIT.value


def test_one_huge_outlier_leaves_the_likelihood_bounded():
    rows = normal(300, 4)
    rows[7] = 99_999_999
    assert mvn.fit(rows).converged  # and so no model's likelihood is higher
    assert status(rows, models.ar1(heterogeneous=True)) == "precision limit"
    with pytest.raises(mvn.ConvergenceError, match="precision limit.*outlier"):
        mvn.fit(with_gaps(rows, 0.1 * (np.arange(300) > 7)[:, None]))


def test_too_few_rows_have_no_maximum_with_gaps_as_without():
    for seed in range(30):
        rows = normal(10, 20, seed=seed)
        rows[:2, 0] = np.nan
        with pytest.raises(mvn.NoMaximumError, match="10 rows cannot fix"):
            mvn.fit(rows)


def test_fewer_rows_than_columns_are_no_proof_where_a_structure_needs_few():
    common = normal(20, 1)
    assert status(common + 1e-9 * normal(20, 60), models.ar1()) == "precision limit"
    assert status(common * np.ones(60), models.ar1()) == "no maximum"


def test_a_design_for_each_cell_takes_its_share_of_the_rows():
    arm, visits = np.arange(30) % 2, np.broadcast_to(np.eye(4), (30, 4, 4))
    design = np.concatenate([visits, arm[:, None, None] * visits], axis=2)
    model = models.unstructured(mean=mvn.Linear(design))

    def trial(finishers, noise=None):
        rows = normal(30, 4)
        if noise is not None:
            rows[:, 1] = rows[:, 0] + 3 * arm + noise * rows[:, 1]
        rows[finishers:, -1] = np.nan
        return status(rows, model)

    assert [trial(5), trial(20)] == ["no maximum", "converged"]
    assert [trial(20, noise=0), trial(20, noise=1e-9)] == ["no maximum", "precision limit"]


def test_a_constant_column_leaves_a_model_in_other_units_without_a_maximum():
    model = mvn.Model(lambda p: (p[0], mvn.Diagonal(p[1])), (np.zeros(3), np.ones(3)))
    assert status(normal(150, 3) * [1e-7, 1e7, 0], model) == "no maximum"
