"""Run by test_sharding.py, in a process of its own: the device count is fixed at start-up."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
from mvn_jax._runtime import placement
from tests.support import assert_close, largest_exchange

N, D = 4 * 1501, 3
DESIGN = np.random.default_rng(1).standard_normal((N, D, 2)).astype(np.float32)
EFFECTS = [0.5, -0.3]  # without any, a relative error of the coefficients would mean nothing
ROWS = with_gaps(autoregressive(N, D, 0.5) + DESIGN @ EFFECTS, 0.1).astype(np.float32)


def regression(design):
    return mvn.models.ar1(mean=mvn.Linear(design))


def check_rows_stay(kind):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    rows, design = jax.device_put((ROWS, DESIGN), NamedSharding(mesh, PartitionSpec("rows")))
    wanted = mvn.fit(ROWS, regression(DESIGN))
    program = jax.jit(lambda x, z: mvn.fit(x, regression(z), mask=x == x).params)
    program = program.lower(rows, design).compile()
    assert_close(program(rows, design), wanted.params, 1e-4)
    assert largest_exchange(program) <= 8 * D * D

    assert isinstance(mvn.prepare(rows).data.values, jax.Array)
    with jax.set_mesh(mesh):
        fit = mvn.fit(rows)
    on_host = mvn.fit(ROWS)
    assert_close(fit.cov, on_host.cov, 2e-7)
    assert (fit.patterns, fit.missing_cells, fit.n) == (
        on_host.patterns,
        on_host.missing_cells,
        on_host.n,
    )
    assert fit.cov.sharding.device_set == rows.sharding.device_set
    return rows


def check_a_model_with_a_mean_for_each_row():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))
    model = mvn.Model(lambda p: (DESIGN @ p[:2], p[2] ** 2), np.ones(3))
    rows = np.nan_to_num(ROWS)
    sharded = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("rows")))
    found = jax.jit(lambda rows: mvn.fit(rows, model).params)(sharded)
    assert_close(found, mvn.fit(rows, model).params, 1e-4)


def check_float32_goes_on_in_float64(sharding):
    """As on an accelerator."""
    placement.precisions = lambda array: [np.float32, np.float64]
    nearly_collinear = ROWS + 0 * ROWS[:, :1]
    nearly_collinear[:, 1] = ROWS[:, 0] + 1e-3 * ROWS[:, 1]
    for rows, precision in [(ROWS, np.float32), (nearly_collinear, np.float64)]:
        sharded = jax.device_put(rows, sharding)
        fit = mvn.fit(sharded)
        assert fit._point.mean.dtype == precision
        assert_close(fit.cov, mvn.fit(rows).cov, 1e-4)
        assert mvn.verify(sharded, fit).verdict == "local maximum"


def check_shard_map():
    def outcome(rows):
        fit = mvn.fit(rows, mask=rows == rows)
        errors = mvn.standard_errors(rows, fit, mask=rows == rows)
        return jax.tree.map(lambda leaf: leaf[None], (fit.cov, errors.mean, mvn.impute(rows, fit)))

    split = PartitionSpec("rows")
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))
    found = jax.jit(jax.shard_map(outcome, mesh=mesh, in_specs=split, out_specs=split))(ROWS)
    assert_close(jax.tree.map(lambda leaf: leaf[3:], found), outcome(ROWS[-1501:]), 1e-4)


def check_results_come_back_on_the_device_of_the_data():
    first, second = jax.devices()[:2]
    with jax.default_device(second):
        rows = jax.numpy.asarray(ROWS)
    with jax.default_device(first):
        fit = mvn.fit(rows)
        results = [fit.mean, fit.cov, mvn.impute(rows, fit), mvn.standard_errors(rows, fit).cov]
    assert [result.devices() for result in results] == 4 * [{second}]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    check_results_come_back_on_the_device_of_the_data()
    check_rows_stay(AxisType.Explicit)
    sharded = check_rows_stay(AxisType.Auto)
    check_a_model_with_a_mean_for_each_row()
    check_shard_map()
    check_float32_goes_on_in_float64(sharded.sharding)
    print("checked")
