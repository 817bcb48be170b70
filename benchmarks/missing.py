"""Fits of incomplete data, preparation included, against R's norm and pystatistics."""

import functools
from typing import Any

import numpy as np

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.external import run_r
from benchmarks.harness import best_seconds, difference, print_header, print_row, timed

# rows, columns, share missing, correlation of neighbours
CASES = [
    (20_000, 20, 0.2, 0.5),
    (5_000, 20, 0.6, 0.95),
    (100_000, 30, 0.1, 0.5),
    (1_000_000, 8, 0.1, 0.5),
    (25_000, 100, 0.1, 0.5),
    (100_000, 100, 0.1, 0.5),
]
NORM = """
    prepared <- prelim.norm(x)
    theta <- em.norm(prepared, showits = FALSE, criterion = 1e-10, maxits = 100000)
    getparam.norm(prepared, theta)$sigma
"""
NORM_COLUMNS = 30  # its own stated limit


def against(peer: tuple[Any, ...] | None, seconds: float, fit: mvn.Fit) -> list[str]:
    if peer is None:
        return ["", ""]
    if (error := difference(peer[1], fit.cov)) > 1e-4:
        raise AssertionError(f"the peer's covariance differs by {error:.1e}")
    return [f"{peer[0]:.2f}", f"{peer[0] / seconds:.1f}x"]


def main(argv: list[str] | None = None) -> None:
    options = harness.options(__doc__).parse_args(argv)
    pystatistics = None if options.smoke else harness.optional("pystatistics.mvnmle")
    print(harness.machine())
    print_header(
        "Seconds",
        "data",
        "missing",
        "steps",
        "first call",
        "warm",
        "norm",
        "ratio",
        "pystatistics",
        "ratio",
    )
    for case, (n, d, share, rho) in enumerate([(200, 3, 0.2, 0.5)] if options.smoke else CASES):
        rows = data.with_gaps(data.autoregressive(n, d, rho), share)
        rows = rows[~np.isnan(rows).all(axis=1)]
        call = functools.partial(mvn.fit, rows)
        first, fit = timed(call)
        warm = best_seconds(call, 0 if options.smoke else 3)
        norm = run_r("norm", NORM, rows) if d <= NORM_COLUMNS else None
        other = None
        if pystatistics and case == 0:
            seconds, result = timed(functools.partial(pystatistics.mlest, rows))
            other = (seconds, result.sigmahat)
        cells = [f"{n:,} x {d}", f"{share:.0%}", fit.steps, f"{first:.1f}", f"{warm:.3f}"]
        print_row([*cells, *against(norm, warm, fit), *against(other, warm, fit)])


if __name__ == "__main__":
    main()
