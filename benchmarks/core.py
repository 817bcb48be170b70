"""The likelihood, `logpdf` and `closed_form` against their peers, on the CPU."""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # `benchmarks.gpu` is for accelerators

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data, harness, peers
from benchmarks.harness import HEADER, best_seconds, milliseconds, print_header, print_row, race
from benchmarks.peers import bind

TOLERANCE = {"float32": 2e-3, "float64": 1e-9}  # loose enough to admit the peers' plain sums


def problem(
    n: int, d: int, dtype: str, condition: float = 10.0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rows, and a mean and a Cholesky factor away from their maximum."""
    factor = jnp.asarray(data.scale_tril(d, condition), dtype)
    draw = jax.jit(
        lambda factor: 1 + jax.random.normal(jax.random.key(0), (n, d), dtype) @ factor.T
    )
    return draw(factor), jnp.full(d, 0.7, dtype), 1.3 * factor


def log_likelihood(rows: Any, mean: Any, scale_tril: Any) -> jax.Array:
    return mvn.log_likelihood(rows, mean, scale_tril=scale_tril)


def moments_of(estimate: Any, rows: Any) -> Any:
    result = estimate(rows)
    return result.mean, result.cov


def raced(
    ours: harness.Call, theirs: dict[str, harness.Call], tolerance: float, budget: float
) -> list[str]:
    """The cells of a race. If no peer works and agrees, they hold our own time."""
    cells = None
    with peers.tolerated("every peer"):
        cells = race(ours, peers.working(theirs), tolerance, budget).cells()
    peers.release()
    return cells or [milliseconds(best_seconds(ours, budget)), "none", "", ""]


def races(arguments: Any, budget: float) -> dict[str, Any]:
    """Each entry sets up and runs one race, so that only one holds memory at a time."""
    rows = arguments[0]
    tolerance = TOLERANCE[rows.dtype.name]
    gradient = jax.jit(peers.differentiated(log_likelihood))
    logpdf = jax.jit(lambda x, mean, factor: mvn.logpdf(x, mean, scale_tril=factor))

    def against(ours: harness.Call, theirs: dict[str, harness.Call]) -> list[str]:
        return raced(ours, theirs, tolerance, budget)

    def estimate(function: Any, rows: Any) -> Any:
        return lambda: against(bind(moments_of, function, rows), peers.closed_form(rows))

    return {
        "value and gradient": lambda: against(
            bind(gradient, *arguments), peers.value_and_gradient("scale_tril", *arguments)
        ),
        "logpdf": lambda: against(bind(logpdf, *arguments), peers.logpdf("scale_tril", *arguments)),
        "closed_form": estimate(mvn.closed_form, rows),
        "closed_form, jitted": estimate(jax.jit(mvn.closed_form), rows),
    }


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--values", type=float, default=2**24, help="n times d")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 4, 16, 64, 256, 1024])
    parser.add_argument("--condition", type=float, default=10.0, help="of the covariance")
    parser.add_argument("--dtypes", nargs="+", default=list(TOLERANCE), choices=TOLERANCE)
    parser.add_argument("--only", default="", help="only the calls whose name holds this")
    options = parser.parse_args(argv)
    values, widths, budget = (
        (2000, [3], 0.0) if options.smoke else (int(options.values), options.widths, 0.3)
    )
    print(harness.machine())

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        print_header(f"{values:,} values", "call", "dtype", "d", *HEADER, "one read, ms")
        for dtype in ["float32"] if options.smoke else options.dtypes:
            for d in widths:
                arguments = problem(values // d, d, dtype, options.condition)
                read = bind(jax.jit(jnp.sum), arguments[0])
                harness.timed(read)
                one_read = milliseconds(best_seconds(read, budget))
                for name, run in races(arguments, budget).items():
                    if options.only in name:
                        print_row([name, dtype, d, *run(), one_read])
        if options.only:
            return

        print_header(
            "Memory beyond the input, float64",
            "d",
            "input, MB",
            "value and gradient, MB",
            "summarize, MB",
        )
        for d in widths:
            shapes = [
                jax.ShapeDtypeStruct(shape, "float64")
                for shape in [(16 * values // d, d), (d,), (d, d)]
            ]
            programs = [
                jax.jit(peers.differentiated(log_likelihood)).lower(*shapes),
                jax.jit(mvn.summarize).lower(shapes[0]),
            ]
            sizes = [program.compile().memory_analysis().temp_size_in_bytes for program in programs]
            print_row([d, *(f"{size / 1e6:,.1f}" for size in [8 * shapes[0].size, *sizes])])

        n = 500 if options.smoke else 1_000_000
        print_header(f"A warm fit of {n:,} x 16", "data", "fit, ms", "closed_form, ms", "cost")
        rows = data.sample(n, 16)
        for name, x in {"NumPy": rows, "JAX float32": jnp.asarray(rows, np.float32)}.items():
            result = race(
                bind(moments_of, mvn.fit, x),
                {"": bind(moments_of, mvn.closed_form, x)},
                1e-4,
                budget,
            )
            print_row(
                [
                    name,
                    milliseconds(result.ours),
                    milliseconds(result.theirs),
                    f"{1 / result.ratio:.2f}x",
                ]
            )


if __name__ == "__main__":
    main()
