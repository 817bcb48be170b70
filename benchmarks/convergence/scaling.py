"""How the default fit's time and statistical error change with the size of the data."""

import functools
from collections.abc import Sequence

import numpy as np

import mvn_jax as mvn
from benchmarks import data
from benchmarks.harness import best_seconds, timed

ERROR_COLUMNS = 4


def fit_time(n: int, d: int) -> dict[str, float]:
    call = functools.partial(mvn.fit, data.sample(n, d, 100))
    first = timed(call)[0]
    warm = best_seconds(call, 0.1)
    return {"n": n, "d": d, "seconds": warm, "compile seconds": max(0.0, first - warm)}


def statistical_error(sizes: Sequence[int], repeats: int) -> list[dict[str, float]]:
    """Root mean square errors in whitened units, beside their large-sample values."""
    d, results = ERROR_COLUMNS, []
    for n in sizes:
        errors = []
        for seed in range(repeats):
            fit = mvn.fit(data.sample(n, d, 100, seed))
            whitener = np.linalg.inv(data.scale_tril(d, 100, seed))
            errors.append(
                [
                    np.mean((whitener @ (fit.mean - 1)) ** 2),
                    np.mean((whitener @ fit.cov @ whitener.T - np.eye(d)) ** 2),
                ]
            )
        mean, cov = np.sqrt(np.mean(errors, axis=0))
        results.append(
            {
                "n": n,
                "mean": mean,
                "mean, theory": n**-0.5,
                "cov": cov,
                "cov, theory": np.sqrt((1 + 1 / d) / n),
            }
        )
    return results
