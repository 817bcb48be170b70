"""Fits of models against their peers, warm, to an equal or higher likelihood."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data, fitters, harness
from benchmarks.harness import best_seconds, milliseconds, print_header, print_row, timed


class Job(NamedTuple):
    name: str
    ours: Callable[[], mvn.Fit]
    peers: dict[str, fitters.Fitter]


def factor_job(n: int, d: int, k: int) -> Job:
    rows = data.factor_rows(n, np.random.default_rng(1).standard_normal((d, k)), 0.0)
    call = functools.partial(mvn.fit, rows, mvn.models.factor(k))
    peers = fitters.factor_analysis(rows, k) | fitters.profiled_factors(rows, k)
    return Job(f"factor({k}), {n:,} x {d:,}", call, peers)


def confirmatory_job(n: int, d: int, share: float) -> Job:
    pattern = np.repeat(np.eye(3, dtype=bool), d // 3, axis=0)
    loadings = pattern * np.random.default_rng(1).uniform(0.6, 1.2, (d, 1))
    rows = data.with_gaps(data.factor_rows(n, loadings, 0.4), share)
    call = functools.partial(mvn.fit, rows, mvn.models.factor(pattern))
    return Job(f"3 factors, {n:,} x {d}, {share:.0%} missing", call, fitters.lavaan(rows))


def diagonal_job(n: int, d: int) -> Job:
    rows = np.random.default_rng(0).standard_normal((n, d)) * np.linspace(1, 5, d)
    call = functools.partial(mvn.fit, rows, mvn.models.diagonal())
    return Job(f"diagonal, {n:,} x {d:,}", call, fitters.variances(rows))


def graphical_job(n: int, d: int, edges: int) -> Job:
    rows, adjacency = data.graph_rows(n, d, edges)
    call = functools.partial(mvn.fit, rows, mvn.models.graphical(adjacency))
    name = f"graphical, {n:,} x {d}, {edges} edges"
    return Job(name, call, fitters.neighbourhood_regressions(rows, adjacency))


def regression_job(n: int, d: int, p: int) -> Job:
    random = np.random.default_rng(0)
    design = random.standard_normal((n, p))
    rows = design @ random.standard_normal((p, d)) + data.sample(n, d) - 1

    def call() -> mvn.Fit:
        return mvn.fit(rows, mvn.models.unstructured(mean=mvn.Linear(design)))

    return Job(f"regression, {n:,} x {d} on {p}", call, fitters.least_squares(rows, design))


def trial_job(n: int, d: int) -> Job:
    rows, arm, baseline, design = data.trial(n, d)

    def call() -> mvn.Fit:
        return mvn.fit(rows, mvn.models.unstructured(mean=mvn.Linear(design)))

    return Job(f"repeated measures, {n:,} x {d}, dropout", call, fitters.mmrm(rows, arm, baseline))


def process_job(d: int) -> Job:
    places = np.sort(np.random.default_rng(0).uniform(0, 10, d))
    squares = np.subtract.outer(places, places) ** 2

    def build(logs: Any) -> Any:
        signal, length, noise = jnp.exp(logs)
        return 0.0, signal * jnp.exp(-squares / (2 * length**2)) + noise * jnp.eye(d)

    root = np.linalg.cholesky(2 * np.exp(-squares / (2 * 0.7**2)) + 0.1 * np.eye(d))
    row = root @ np.random.default_rng(1).standard_normal(d)
    call = functools.partial(mvn.fit, row[None], mvn.Model(build, np.zeros(3)))
    return Job(f"Model: Gaussian process, d = {d}", call, fitters.gaussian_process(row, places))


def growth_job(n: int, d: int) -> Job:
    random, lags = np.random.default_rng(0), np.abs(np.subtract.outer(range(d), range(d)))
    ages = random.uniform(0, 1, (n, 1)) + np.linspace(0, 4, d)
    rows = 3 * (1 - np.exp(-0.8 * ages)) + 0.5 * data.autoregressive(n, d, 0.5)

    def build(p: Any) -> Any:
        return p[0] * (1 - jnp.exp(-p[1] * ages)), jnp.exp(p[2] - jnp.exp(p[3]) * lags)

    return _own_model(
        f"Model: growth curve, {n:,} x {d}, 4 parameters", rows, build, np.array([1.0, 1, 0, 0])
    )


def intercepts_job(groups: int, size: int, d: int) -> Job:
    random, group = np.random.default_rng(0), np.arange(groups).repeat(size)
    rows = random.standard_normal((groups, d))[group] + data.sample(groups * size, d)

    def build(params: Any) -> Any:
        root = mvn.to_scale_tril(params[1])
        return params[0][group], root @ root.T

    name = f"Model: group means, {len(rows):,} x {d}, {groups * d + d * (d + 1) // 2:,} parameters"
    return _own_model(name, rows, build, (np.zeros((groups, d)), np.zeros((d, d))))


def _own_model(name: str, rows: np.ndarray, build: Any, init: Any) -> Job:
    call = functools.partial(mvn.fit, rows, mvn.Model(build, init))
    return Job(name, call, fitters.lbfgs(rows, build, init))


JOBS: list[tuple[Any, ...]] = [
    (factor_job, 100_000, 100, 5),
    (factor_job, 500, 500, 5),
    (factor_job, 300, 784, 10),
    (factor_job, 300, 5000, 10),
    (factor_job, 200, 50_000, 10),
    (confirmatory_job, 10_000, 30, 0.1),
    (diagonal_job, 200, 1000),
    (graphical_job, 1000, 150, 300),
    (regression_job, 100_000, 6, 10),
    (trial_job, 1000, 10),
    (process_job, 600),
    (growth_job, 20_000, 6),
    (growth_job, 50_000, 8),
    (intercepts_job, 1000, 10, 3),
]


def cells(job: Job, budget: float) -> Iterator[Any]:
    first, fit = timed(job.ours)
    warm = best_seconds(job.ours, budget)
    yield from (job.name, fit.steps, f"{first:.1f}", milliseconds(warm))
    results = {name: found for name, peer in job.peers.items() if (found := peer(budget))}
    if not results:
        yield from ("none here", "", "", "")
        return
    peer = min(results, key=lambda name: results[name].seconds)
    gain = fit.log_likelihood - results[peer].result
    if gain < -1e-9 * abs(fit.log_likelihood):
        raise AssertionError(f"{job.name}: {peer} found a likelihood higher by {-gain}")
    seconds = results[peer].seconds
    yield from (peer, milliseconds(seconds), f"{seconds / warm:.2f}x", f"{gain:+.0e}")


def table(title: str, jobs: Iterable[Job], smoke: bool) -> None:
    print(harness.machine())
    print_header(title, "fit", "steps", "first call, s", *harness.HEADER, "our gain, nats")
    for job in jobs:
        print_row(list(cells(job, 0 if smoke else 1.0)))
        jax.clear_caches()


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument(
        "--only", default="", help="only the jobs whose kind holds this, such as factor"
    )
    options = parser.parse_args(argv)
    chosen = [(factor_job, 300, 6, 1), (regression_job, 50, 2, 2)] if options.smoke else JOBS
    jobs = (make(*sizes) for make, *sizes in chosen if options.only in make.__name__)
    table("Models", jobs, options.smoke)


if __name__ == "__main__":
    main()
