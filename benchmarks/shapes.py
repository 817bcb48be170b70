"""Every public call beside its fastest peer, on shapes and layouts that nothing is tuned to."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data, harness, peers
from benchmarks.core import moments_of, problem
from benchmarks.harness import HEADER, Call, print_header, print_row, race
from benchmarks.peers import bind, differentiated, summed

Case = tuple[str, Call, dict[str, Call]]
SIZES = [
    (9_999_991, 1),
    (20, 3),
    (3_000_017, 3),
    (1_009, 7),
    (1_000, 8),
    (100_003, 33),
    (211, 100),
    (50_021, 100),
    (5_003, 700),
]


def ours(function: Any, kind: str = "scale_tril") -> peers.Density:
    return lambda x, mean, matrix: function(x, mean, **{kind: matrix})


def jitted(name: str, transform: Any, function: Any, kind: str, *arguments: Any) -> Case:
    """The same transform of ours and of each JAX peer's summed or per-row density."""
    reduce = summed if function is mvn.log_likelihood else lambda density: density
    theirs = {
        peer: bind(jax.jit(transform(reduce(density))), *arguments)
        for peer, density in peers.jax_densities(kind).items()
    }
    return name, bind(jax.jit(transform(ours(function, kind))), *arguments), theirs


def in_float64(*arguments: Any) -> dict[str, Call]:
    """Over millions of rows, every peer's float32 gradient can be off by a percent."""
    precisely = jax.enable_x64(True)
    gradient = jax.jit(differentiated(summed(peers.jax_densities("scale_tril")["jax.scipy"])))
    doubles = precisely(jax.device_put)([np.asarray(array, np.float64) for array in arguments])
    return {"jax.scipy, float64": bind(precisely(gradient), *doubles)}


def by_size(n: int, d: int) -> Iterator[Case]:
    arguments = rows, *_ = problem(n, d, "float32")
    yield (
        "logpdf",
        bind(jax.jit(ours(mvn.logpdf)), *arguments),
        peers.logpdf("scale_tril", *arguments),
    )
    gradient = jax.jit(differentiated(ours(mvn.log_likelihood)))
    yield (
        "value and gradient",
        bind(gradient, *arguments),
        peers.value_and_gradient("scale_tril", *arguments) | in_float64(*arguments),
    )
    yield (
        "closed_form, jitted",
        bind(moments_of, jax.jit(mvn.closed_form), rows),
        peers.closed_form(rows),
    )
    host = np.asarray(rows, np.float64)
    yield "closed_form, NumPy", bind(moments_of, mvn.closed_form, host), peers.closed_form(host)


def by_transform(n: int, d: int) -> Iterator[Case]:
    arguments = rows, mean, factor = problem(n, d, "float32")
    for kind, matrix in {
        "cov": factor @ factor.T,
        "precision": jnp.linalg.inv(factor @ factor.T),
    }.items():
        gradient = jax.jit(differentiated(ours(mvn.log_likelihood, kind)))
        yield (
            f"gradient, {kind}=",
            bind(gradient, rows, mean, matrix),
            peers.value_and_gradient(kind, rows, mean, matrix),
        )
    in_data = jax.jit(differentiated(ours(mvn.log_likelihood), (0,)))
    yield (
        "gradient in the data",
        bind(in_data, *arguments),
        peers.value_and_gradient("scale_tril", *arguments, argnums=(0,)),
    )
    of_sum = jax.jit(differentiated(summed(ours(mvn.logpdf))))
    yield (
        "grad of logpdf(...).sum()",
        bind(of_sum, *arguments),
        peers.value_and_gradient("scale_tril", *arguments),
    )

    def hessian_product(function: Any) -> Any:
        def product(x: Any, *params: Any) -> Any:
            return jax.jvp(lambda *params: differentiated(function)(x, *params)[1], params, params)[
                1
            ]

        return product

    yield jitted(
        "Hessian-vector product", hessian_product, mvn.log_likelihood, "scale_tril", *arguments
    )
    cov = factor @ factor.T
    eager = {
        name: bind(density, rows, mean, cov) for name, density in peers.jax_densities("cov").items()
    }
    theirs = peers.logpdf("cov", rows, mean, cov) | eager
    yield "logpdf, eager", bind(mvn.logpdf, rows, mean, cov), theirs


def batched(count: int, d: int) -> Iterator[Case]:
    rows, mean, factor = problem(count * 50, d, "float32")
    covs = (factor @ factor.T) * jnp.linspace(1, 2, count, dtype=rows.dtype)[:, None, None]
    one_each = (rows[:count], mean, covs)
    yield (
        "logpdf, a covariance per row",
        bind(jax.jit(mvn.logpdf), *one_each),
        peers.logpdf("cov", *one_each),
    )
    rows, means = rows.reshape(count, 50, d), jnp.tile(mean, (count, 1))

    def in_total(gradient: Any) -> Call:
        def total(*arguments: Any) -> Any:
            values, gradients = gradient(*arguments)
            return values.sum(), gradients

        return bind(jax.jit(total), rows, means, covs)

    # One vmap of the JAX peers can deadlock in jaxlib's batched LAPACK, so they take 32 at a time.
    def in_batches(density: peers.Density) -> Any:
        gradient = differentiated(summed(density))
        return lambda *arguments: jax.lax.map(lambda one: gradient(*one), arguments, batch_size=32)

    theirs = peers.value_and_gradient("cov", rows, means[:, None], covs[:, None])
    theirs |= {
        name: in_total(in_batches(density)) for name, density in peers.jax_densities("cov").items()
    }
    yield (
        "vmap of gradient, 50 rows",
        in_total(jax.vmap(differentiated(mvn.log_likelihood))),
        theirs,
    )
    with_numpy = jax.jit(jax.vmap(lambda x: (x.mean(0), jnp.cov(x.T, bias=True))))
    yield (
        "vmap of closed_form, 50 rows",
        bind(moments_of, jax.jit(jax.vmap(mvn.closed_form)), rows),
        {"jax.numpy": bind(with_numpy, rows)},
    )


def by_layout(n: int, d: int) -> Iterator[Case]:
    rows = data.sample(n, d)
    layouts = {
        "Fortran order": np.asfortranarray(rows),
        "strided": np.repeat(rows, 2, axis=1)[:, ::2],
    }
    for name, x in layouts.items():
        yield f"closed_form, {name}", bind(moments_of, mvn.closed_form, x), peers.closed_form(x)
    for library in ("pandas", "polars"):
        if module := harness.optional(library):
            frame = module.DataFrame(rows)
            yield (
                f"closed_form, {library}",
                bind(moments_of, mvn.closed_form, frame),
                {"NumPy": bind(_frame_moments, frame)},
            )
    yield "fit, NumPy", bind(moments_of, mvn.fit, rows), peers.closed_form(rows)

    gaps, fit = data.with_gaps(rows[: n // 20], 0.1), mvn.fit(rows)
    observed = ~np.isnan(gaps)
    yield (
        "impute",
        bind(mvn.impute, gaps, fit),
        {"NumPy, by pattern": bind(_impute_by_pattern, gaps, fit)},
    )
    arguments = [jnp.asarray(array) for array in (gaps, fit.mean, fit.cov, observed)]
    masked = jax.jit(lambda x, mean, cov, mask: mvn.logpdf(x, mean, cov, mask=mask))
    yield (
        "logpdf, mask=",
        bind(masked, *arguments),
        {"jax.scipy, padded": bind(_padded_logpdf, *arguments)},
    )


def _frame_moments(frame: Any) -> Any:
    rows = frame.to_numpy()
    return rows.mean(axis=0), np.cov(rows.T, bias=True)


def _impute_by_pattern(rows: np.ndarray, fit: mvn.Fit) -> np.ndarray:
    filled = rows.copy()
    patterns, which = np.unique(np.isnan(rows), axis=0, return_inverse=True)
    for index, gap in enumerate(patterns):
        members = np.flatnonzero(which == index)
        slopes = np.linalg.solve(fit.cov[np.ix_(~gap, ~gap)], fit.cov[np.ix_(~gap, gap)])
        filled[np.ix_(members, gap)] = (
            fit.mean[gap] + (rows[np.ix_(members, ~gap)] - fit.mean[~gap]) @ slopes
        )
    return filled


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None, 0))
def _padded_logpdf(x: Any, mean: Any, cov: Any, mask: Any) -> Any:
    cov = jnp.where(jnp.outer(mask, mask), cov, jnp.eye(len(cov)) / (2 * jnp.pi))
    return jax.scipy.stats.multivariate_normal.logpdf(jnp.where(mask, x, mean), mean, cov)


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", default="", help="only the calls whose name holds this")
    options = parser.parse_args(argv)
    groups = {
        by_size: SIZES,
        by_transform: [(1_009, 7), (100_003, 33), (5_003, 700)],
        batched: [(10_000, 3), (10_000, 7)],
        by_layout: [(500_009, 7), (100_003, 33)],
    }
    if options.smoke:
        groups = {by_size: [(20, 3)], by_layout: [(200, 3)]}
    print(harness.machine())
    print_header("JAX arrays are float32, and host data float64", "call", "n", "d", *HEADER)
    for cases, sizes in groups.items():
        for n, d in sizes:
            for name, call, theirs in cases(n, d):
                if options.only in name:
                    result = race(call, theirs, 2e-3, budget=0 if options.smoke else 0.2)
                    print_row([name, f"{n:,}", d, *result.cells()])


if __name__ == "__main__":
    main()
