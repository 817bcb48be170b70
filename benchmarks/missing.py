"""Fits of incomplete data, preparation included, against EM in NumPy and in R's norm."""

import functools

import numpy as np

import mvn_jax as mvn
from benchmarks import data, fitters, harness
from benchmarks.models import Job, table

# rows, columns, share missing, correlation of neighbours
CASES = [
    (15_000, 13, 0.15, 0.5),
    (20_000, 20, 0.2, 0.5),
    (5_000, 20, 0.6, 0.95),
    (100_000, 30, 0.1, 0.5),
    (1_000_000, 8, 0.1, 0.5),
    (25_000, 100, 0.1, 0.5),
    (100_000, 100, 0.1, 0.5),
]
_BATCHED_VALUES = 2**24  # EM in NumPy holds a d x d matrix for each pattern, several times over


def gaps_job(n: int, d: int, share: float, rho: float) -> Job:
    rows = data.with_gaps(data.autoregressive(n, d, rho), share)
    rows = rows[~np.isnan(rows).all(axis=1)]
    peers = fitters.norm(rows)
    if min(n, 2**d) * d * d <= _BATCHED_VALUES:
        peers |= fitters.expectation_maximization(rows)
    return Job(f"{n:,} x {d}, {share:.0%} missing", functools.partial(mvn.fit, rows), peers)


def main(argv: list[str] | None = None) -> None:
    smoke = harness.options(__doc__).parse_args(argv).smoke
    cases = [(200, 3, 0.2, 0.5), (200, 3, 0.4, 0.9)] if smoke else CASES
    table("Gaps", (gaps_job(*case) for case in cases), smoke)


if __name__ == "__main__":
    main()
