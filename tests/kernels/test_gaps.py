"""The pass over rows with gaps, against one SciPy density for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.data import sample, scale_tril, with_gaps
from mvn_jax._data.likelihood import log_density
from mvn_jax._kernels import gaps, lists
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.modes import plain_rules
from mvn_jax.covariance import Cholesky, Dense, _passes
from tests.support import assert_close, observed_gradients

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    ("structure", "widths"),
    [(Dense, (2, 4, 9)), (lambda cov: Cholesky(jnp.linalg.cholesky(cov)), (-2, -4))],
)
def test_planned_rows_with_padding_and_negative_weights(structure, widths):
    rows, factor = with_gaps(sample(700, 9), np.linspace(0, 0.8, 700)[:, None]), scale_tril(9, 20)
    rows = rows[~np.isnan(rows).all(axis=1)]
    point, signs = (np.ones(9), factor @ factor.T), np.where(np.arange(len(rows)) % 3, 1.0, -1)
    values, weights, mask = (
        np.concatenate([part, np.zeros_like(part)])
        for part in (np.nan_to_num(rows), signs, ~np.isnan(rows))
    )

    @jax.jit
    def derivatives(used):
        def total(mean, cov):
            residuals = Residuals(values, mean, None, weights, mask, used)
            return _passes.total(log_density, structure(cov), residuals, widths)

        return jax.jvp(jax.grad(total, (0, 1)), point, point)

    def wanted(scale):
        parts = [
            observed_gradients(rows[signs == sign], scale * point[0], scale * point[1])
            for sign in (1, -1)
        ]
        return jax.tree.map(np.subtract, *parts)

    gradient, product = derivatives(len(rows))
    assert_close(gradient, wanted(1), 1e-11)
    assert_close(product, jax.tree.map(lambda part: part.imag * 1e20, wanted(1 + 1e-20j)), 1e-11)


@pytest.mark.parametrize(("n", "d", "share"), [(50, 7, 0.5), (20_000, 30, 0.1), (9_000, 40, 0.8)])
def test_the_plan_covers_every_row_and_suits_similar_data(n, d, share):
    plans = set()
    for seed in range(4):
        mask = np.random.default_rng(seed).random((n + 9 * seed, d)) > share
        mask[:, 0] = True
        order, widths = gaps.plan(mask)
        missing = (~mask[order]).sum(axis=1)
        lengths = missing if widths[-1] > 0 else np.minimum(missing, d - missing)
        assert sorted(order) == list(range(len(mask))) and (np.diff(lengths) >= 0).all()
        assert lengths[-1] <= abs(widths[-1]) and len(widths) <= 3
        plans.add(widths)
    assert len(plans) == 1


@pytest.mark.parametrize("width", [8, lists._SWEPT_SIZE + 1])
def test_the_filled_gaps_have_the_least_distance_where_one_direction_is_stiff(width):
    random = np.random.default_rng(0)
    stiff, wanted = 1e5 * random.standard_normal(width), random.standard_normal(width)
    matrix = np.eye(width) + np.outer(stiff, stiff)
    packed, right = matrix[np.tril_indices(width)], matrix @ wanted
    error = lists.solve(packed[:, None], right[:, None]).solution[:, 0] - wanted
    assert error @ error + (stiff @ error) ** 2 < 1e-5


@pytest.mark.parametrize("n", [lists._FEWEST_FOR_COPIES, 3001])
def test_many_rows_add_to_one_table_forward_and_in_reverse(n):
    random = np.random.default_rng(0)
    places, values = random.integers(0, 7, (3, n), np.int32), random.standard_normal((3, n))
    sums, table = np.bincount(places.ravel(), values.ravel()), jnp.arange(7.0)
    np.testing.assert_allclose(lists.add_at(7, places, values), sums, rtol=1e-11)

    @jax.jit
    @plain_rules
    def squares(table):
        return (values * lists.take_shared(table, places) ** 2).sum() / 2

    with jax.numpy_rank_promotion("raise"):
        hessian = jax.jacrev(jax.grad(squares))(table)
    np.testing.assert_allclose(hessian, np.diag(sums), rtol=1e-11)
