"""Factor models against scikit-learn and lavaan, to an equal or higher likelihood."""

import functools

import numpy as np

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.external import run_r
from benchmarks.harness import best_seconds, print_header, print_row, timed

LAVAAN = """
    frame <- as.data.frame(x)
    indicators <- split(names(frame), rep(1:3, each = ncol(x) / 3))
    model <- paste0("f", 1:3, " =~ ", sapply(indicators, paste, collapse = " + "), collapse = "\\n")
    fit <- cfa(model, frame, missing = "ml", se = "none", test = "none",
               h1 = FALSE, baseline = FALSE)
    fit@loglik$loglik
"""


def factor_rows(n: int, loadings: np.ndarray, factor_corr: float) -> np.ndarray:
    random, (d, k) = np.random.default_rng(0), loadings.shape
    factors = random.multivariate_normal(
        np.zeros(k), factor_corr + (1 - factor_corr) * np.eye(k), n
    )
    return factors @ loadings.T + random.standard_normal((n, d)) * random.uniform(0.5, 1.5, d)


def report(
    name: str, rows: np.ndarray, model: mvn.Model, peer: str, result: tuple[float, float] | None
) -> None:
    call = functools.partial(mvn.fit, rows, model)
    first, fit = timed(call)
    warm = best_seconds(call, min(first / 3, 2))
    cells = [name, fit.steps, f"{first:.1f}", f"{warm:.3f}", peer]
    if result is None:
        print_row([*cells, "not installed", "", ""])
        return
    seconds, gain = result[0], fit.log_likelihood - result[1]
    if gain < -1e-9 * len(rows):
        raise AssertionError(f"{peer} found a likelihood higher by {-gain}")
    print_row([*cells, f"{seconds:.2f}", f"{seconds / warm:.1f}x", f"{gain:+.1e}"])


def main(argv: list[str] | None = None) -> None:
    smoke = harness.options(__doc__).parse_args(argv).smoke
    random = np.random.default_rng(1)
    print(harness.machine())
    print_header(
        "Seconds",
        "model",
        "steps",
        "first call",
        "warm",
        "peer",
        "its time",
        "ratio",
        "our gain, nats",
    )

    n, d, k = (300, 6, 1) if smoke else (100_000, 100, 5)
    rows, result = factor_rows(n, random.standard_normal((d, k)), 0.0), None
    if sklearn := harness.optional("sklearn.decomposition"):
        estimators = [
            sklearn.FactorAnalysis(k, svd_method=method) for method in ("randomized", "lapack")
        ]
        times = [
            best_seconds(functools.partial(estimator.fit, rows), 0) for estimator in estimators
        ]
        result = (min(times), n * estimators[int(np.argmin(times))].score(rows))
    report(f"factor({k}), {n:,} x {d}", rows, mvn.models.factor(k), "scikit-learn", result)
    if smoke:
        return

    pattern = np.repeat(np.eye(3, dtype=bool), 10, axis=0)
    rows = data.with_gaps(
        factor_rows(10_000, pattern * random.uniform(0.6, 1.2, (30, 1)), 0.4), 0.1
    )
    lavaan = run_r("lavaan", LAVAAN, rows)
    result = lavaan and (lavaan[0], lavaan[1][0])
    report(
        "3 factors, 10,000 x 30, 10% missing", rows, mvn.models.factor(pattern), "lavaan", result
    )


if __name__ == "__main__":
    main()
