"""Run by test_sharding.py, in a process of its own: the device count is fixed at start-up."""

import contextlib
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax import reference
from tests.support import assert_close, largest_exchange

N, D = 8 * 9_001, 33  # a shard has more rows than a collective may carry numbers


def check(mesh, axis):
    rows, weights = sample(N, D), 1.0 + np.arange(N) % 3
    mean, cov = np.zeros(D), np.eye(D) + 0.3
    x, w = jax.device_put((rows, weights), NamedSharding(mesh, PartitionSpec(axis)))
    wanted_cov = np.cov(rows.T, bias=True)
    literal = jax.value_and_grad(reference.log_likelihood, (1, 2))

    def masked(x, w):
        def total(mean, factor):
            return mvn.log_likelihood(x, mean, scale_tril=factor, weights=w, mask=x > 0)

        point = mean[:12], np.linalg.cholesky(cov[:12, :12])
        return jax.jvp(jax.grad(total, (0, 1)), point, point)

    def each_masked(x):  # above 16 columns, unsharded batches of factors go through a loop
        return mvn.logpdf(x, mean[:17], cov[:17, :17], mask=x > 0)

    cases = [
        (
            lambda x, w: jax.value_and_grad(mvn.log_likelihood, (1, 2))(x, mean, cov),
            literal(rows, mean, cov),
        ),
        (
            lambda x, w: mvn.log_likelihood(x, mean, cov, weights=w),
            reference.log_likelihood(rows, mean, cov, weights),
        ),
        (
            lambda x, w: jax.grad(mvn.log_likelihood)(x, mean, cov),
            -(rows - mean) @ np.linalg.inv(cov),
        ),
        (
            lambda x, w: mvn.logpdf(x, mean, cov),
            jax.scipy.stats.multivariate_normal.logpdf(rows, mean, cov),
        ),
        (lambda x, w: each_masked(x[:, :17]), each_masked(rows[:, :17])),
        (lambda x, w: masked(x[:, :12], w), masked(rows[:, :12], weights)),
        (
            lambda x, w: mvn.closed_form(x, weights=w).cov,
            np.cov(rows.T, bias=True, fweights=weights),
        ),
        (
            lambda x, w: jax.grad(lambda x: mvn.closed_form(x).cov.trace())(x),
            2 * (rows - rows.mean(0)) / N,
        ),
        (lambda x, w: mvn.fit(x).cov, wanted_cov),
    ]
    for case, (function, wanted) in enumerate(cases):
        program = jax.jit(function).lower(x, w).compile()
        assert_close(program(x, w), wanted, 1e-10)
        assert largest_exchange(program) <= 8 * (D + 1) ** 2, case

    # Singular rows are factored where they lie. So are batches, with more members than devices.
    repeated = rows[:4000, [0, 1, 0]]
    summary = mvn.summarize(jax.device_put(repeated, x.sharding))
    assert_close(summary.cov, np.cov(repeated.T, bias=True), 1e-12)
    members = jax.device_put(rows[:64, :3].reshape(16, 4, 3), x.sharding)
    merged = jax.vmap(lambda x: mvn.summarize(x[:2]).merge(mvn.summarize(x[2:])).cov)(members)
    assert_close(np.asarray(merged)[-1], np.cov(rows[60:64, :3].T, bias=True), 1e-12)

    fit = mvn.fit(x, weights=np.ones(N))
    assert_close(fit.cov, wanted_cov, 1e-10)
    assert fit.cov.sharding.device_set == x.sharding.device_set
    assert mvn.verify(x[:, :3]).verdict == "global maximum"
    gaps = with_gaps(rows[:80, :2], 0.1)
    assert_close(mvn.fit(jax.device_put(gaps, x.sharding)).cov, mvn.fit(gaps).cov, 1e-12)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_x64", True)
    # sharded_fits.py has meshes of one axis, and the other pairings of kind and `set_mesh`.
    kind = AxisType[sys.argv[1]]
    mesh = jax.make_mesh((2, 4), ("model", "rows"), axis_types=(kind, kind))
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        check(mesh, "rows")
    print("checked")
