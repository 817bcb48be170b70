"""How this machine's accelerator does: answers against float64, and times against the peers.

Each job has a process of its own, so that its first call finds nothing compiled, and so that one
that fails or aborts does not end the others. Without an accelerator it runs on the CPU.
"""

import os

# JAX never gives back what it has taken of a card, and torch needs some of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.harness import Call, milliseconds

CONDITION = 100.0
TOLERANCE = 1e-3  # of a float32 answer, relative to its largest entry; a peer's too
COLUMNS = "job", "n", "d", "error", "first call, s", "ms", "reads"
PEER_COLUMNS = "fastest peer", "its error", "first call, s", "ms", "ratio"


class Contest(NamedTuple):
    rows: jax.Array
    ours: Call
    peers: dict[str, Call]
    exact: Call  # it runs with 64-bit types enabled


class Timing(NamedTuple):
    error: float
    first: float
    warm: float

    def cells(self) -> list[str]:
        return [f"{self.error:.0e}", f"{self.first:.1f}", milliseconds(self.warm)]


def problem(n: int, d: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rows on the device, and a mean and a Cholesky factor away from their maximum."""
    factor = data.scale_tril(d, CONDITION).astype(np.float32)
    rows = 1 + np.random.default_rng(0).standard_normal((n, d), np.float32) @ factor.T
    return jax.device_put((rows, np.full(d, 0.7, np.float32), 1.3 * factor))


def formulas(ours: Any, peers: dict[str, Any], *arguments: jax.Array) -> Contest:
    """Jitted functions of the same arguments. The first peer, in float64, is the exact one."""

    def exact() -> Any:
        wide = [part if part.dtype == bool else part.astype(np.float64) for part in arguments]
        return jax.jit(next(iter(peers.values())))(*wide)

    def bound(function: Any) -> Call:
        return functools.partial(jax.jit(function), *arguments)

    calls = {name: bound(function) for name, function in peers.items()}
    return Contest(arguments[0], bound(ours), calls, exact)


def densities(use: Callable[[Any], Any], *arguments: jax.Array) -> Contest:
    """`use(density)` of ours and of the peers'. torch's takes seconds on millions of rows."""
    from benchmarks import peers

    def ours(rows: Any, mean: Any, root: Any) -> Any:
        return mvn.logpdf(rows, mean, scale_tril=root)

    theirs = {name: use(density) for name, density in peers.jax_densities("scale_tril").items()}
    return formulas(use(ours), theirs, *arguments)


def with_gradient(total: Any) -> Any:
    def both(*arguments: Any) -> Any:
        value, (in_mean, in_root) = jax.value_and_grad(total, (1, 2))(*arguments)
        return value, in_mean, jnp.tril(in_root)

    return both


def of_sum(density: Any) -> Any:
    return with_gradient(lambda *arguments: density(*arguments).sum())


def gradient(n: int, d: int) -> Contest:
    def total(rows: Any, mean: Any, root: Any) -> Any:
        return mvn.log_likelihood(rows, mean, scale_tril=root)

    arguments = problem(n, d)
    ours = functools.partial(jax.jit(with_gradient(total)), *arguments)
    return densities(of_sum, *arguments)._replace(ours=ours)


def logpdf(n: int, d: int) -> Contest:
    return densities(lambda density: density, *problem(n, d))


def own_matrices(n: int, d: int) -> Contest:
    rows, mean, root = problem(n, d)
    return densities(of_sum, rows, mean, root * jnp.linspace(1, 2, n)[:, None, None])


def mixture(n: int, d: int) -> Contest:
    def of_mixture(density: Any) -> Any:
        def total(rows: Any, means: Any, roots: Any) -> Any:
            each = jax.vmap(density, (None, 0, 0))(rows, means, roots)
            return jax.nn.logsumexp(each, axis=0).sum()

        return with_gradient(total)

    (rows, mean, root), scales = problem(n, d), jnp.linspace(1, 1.5, 8)[:, None]
    return densities(of_mixture, rows, scales * mean, scales[..., None] * root)


def gradient_with_gaps(n: int, d: int) -> Contest:
    def ours(rows: Any, mean: Any, root: Any, mask: Any) -> Any:
        return mvn.log_likelihood(rows, mean, scale_tril=root, mask=mask)

    def padded(rows: Any, mean: Any, root: Any, mask: Any) -> Any:
        cov = jnp.tril(root) @ jnp.tril(root).T

        @jax.checkpoint
        def one(pair: Any) -> Any:
            row, seen = pair
            own = jnp.where(seen[:, None] & seen, cov, jnp.eye(d, dtype=cov.dtype))
            density = jax.scipy.stats.multivariate_normal.logpdf(row * seen, mean * seen, own)
            return density + (~seen).sum() * np.log(2 * np.pi) / 2

        return lax.map(one, (rows, mask), batch_size=2**16).sum()

    mask = jnp.asarray(np.random.default_rng(1).random((n, d)) > 0.1)
    peers = {"a padded Cholesky factor": with_gradient(padded)}
    return formulas(with_gradient(ours), peers, *problem(n, d), mask)


def mean_and_cov(rows: Any) -> Any:
    return rows.mean(axis=0), jnp.cov(rows.T, bias=True)


def estimates(result: Any) -> Any:
    return result.mean, result.cov


def estimator(estimate: Any) -> Callable[[int, int], Contest]:
    def contest(n: int, d: int) -> Contest:
        from benchmarks import peers

        rows = problem(n, d)[0]
        return Contest(
            rows,
            lambda: estimates(estimate(rows)),
            peers.closed_form(rows),
            lambda: mean_and_cov(rows.astype(np.float64)),
        )

    return contest


def batch_of_fits(n: int, d: int) -> Contest:
    members = max(2, n // 1000)
    rows = problem(n - n % members, d)[0].reshape(members, -1, d)
    ours = jax.vmap(lambda member: estimates(mvn.fit(member)))
    return formulas(ours, {"jax.numpy's closed form": jax.vmap(mean_and_cov)}, rows)


def against_the_host(fit: Callable[..., Any], *arrays: np.ndarray) -> Contest:
    """No peer fits these on a card. The same call on NumPy arrays runs in float64 on the host."""
    on_card = jax.device_put([array.astype(np.float32) for array in arrays])
    on_host = functools.partial(fit, *(np.asarray(array, np.float64) for array in on_card))
    return Contest(on_card[0], functools.partial(fit, *on_card), {"the host": on_host}, on_host)


def fit_with_gaps(n: int, d: int) -> Contest:
    rows = data.with_gaps(1 + data.sample(n, d, CONDITION), 0.1)
    return against_the_host(lambda rows: estimates(mvn.fit(rows)), rows)


def factor_model(n: int, d: int) -> Contest:
    rows = data.factor_rows(n, np.random.default_rng(0).standard_normal((d, 3)), 0)
    return against_the_host(lambda rows: mvn.fit(rows, mvn.models.factor(3)).cov, rows)


def regression(n: int, d: int) -> Contest:
    def fit(rows: Any, design: Any) -> Any:
        result = mvn.fit(rows, mvn.models.unstructured(mean=mvn.Linear(design)))
        return result.params["coefficients"], result.cov

    design = np.random.default_rng(1).standard_normal((n, 10))
    return against_the_host(fit, data.sample(n, d, CONDITION) + design @ np.ones((10, d)), design)


class Job(NamedTuple):
    contest: Callable[[int, int], Contest]
    widths: tuple[int, ...]
    share: float = 1.0  # of the values, for jobs that need more memory or time for each


JOBS = {
    "gradient": Job(gradient, (4, 16, 100)),
    "logpdf": Job(logpdf, (32,)),
    "closed_form-jitted": Job(estimator(jax.jit(mvn.closed_form)), (64, 1024)),
    "closed_form": Job(estimator(mvn.closed_form), (8,)),
    "fit": Job(estimator(mvn.fit), (9,)),
    "gradient-gaps": Job(gradient_with_gaps, (30,), 0.12),
    "mixture": Job(mixture, (16,), 0.06),
    "own-matrices": Job(own_matrices, (8,), 0.03),
    "batch-of-fits": Job(batch_of_fits, (8,), 0.03),
    "regression": Job(regression, (6,), 0.03),
    "factor-model": Job(factor_model, (100,), 0.04),
    "fit-gaps": Job(fit_with_gaps, (20,), 0.008),
}


def run(case: str, values: float, budget: float) -> list[Any]:
    """The cells of `job:d`, in this process."""
    from benchmarks import peers  # it starts the device, which the parent process must not hold

    name, width = case.split(":")
    job, d = JOBS[name], int(width)
    n = max(int(values * job.share) // d, 10 * d) | 1  # an odd number is the hard case
    contest = job.contest(n, d)
    runs = {"ours": _timed(contest.ours, budget)}
    with jax.default_matmul_precision("highest"):
        for peer, call in contest.peers.items():
            with peers.tolerated(peer):
                runs[peer] = _timed(call, budget)
            peers.release()
    with jax.enable_x64(True):
        exact = jax.device_get(contest.exact())
    timings = {
        name: Timing(harness.difference(result, exact), first, warm)
        for name, (result, first, warm) in runs.items()
    }
    ours = timings.pop("ours")
    if not ours.error <= TOLERANCE:
        raise AssertionError(f"the answer is off by {ours.error:.0e}")
    one_read = _timed(functools.partial(jax.jit(jnp.sum), contest.rows), budget)[2]
    cells = [f"{n:,}", d, *ours.cells(), f"{ours.warm / one_read:.1f}"]
    if not (right := [peer for peer in timings if timings[peer].error <= TOLERANCE]):
        return [*cells, "none agrees"]
    best = min(right, key=lambda peer: timings[peer].warm)
    return [*cells, best, *timings[best].cells(), f"{timings[best].warm / ours.warm:.2f}x"]


def _timed(call: Call, budget: float) -> tuple[Any, float, float]:
    first, result = harness.timed(call)
    return jax.tree.map(harness.to_numpy, result), first, harness.best_seconds(call, budget)


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("cases", nargs="*", help=f"as job:d; the jobs are {', '.join(JOBS)}")
    parser.add_argument("--values", type=float, default=2.5e8, help="n times d, in float32")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all jobs together")
    parser.add_argument("--here", action="store_true", help="in this process, with any traceback")
    options = parser.parse_args(argv)
    cases = options.cases or [f"{name}:{d}" for name, job in JOBS.items() for d in job.widths]
    if unknown := [case for case in cases if case.split(":")[0] not in JOBS or ":" not in case]:
        parser.error(f"{unknown[0]} is not job:d, with one of {', '.join(JOBS)}")
    values, budget = (2000, 0.0) if options.smoke else (options.values, 0.3)
    if options.here:
        print(harness.machine())
        for case in cases:
            harness.print_row([case.split(":")[0], *run(case, values, budget)])
        return

    flags = ["--here", f"--values={values}", *["--smoke"] * options.smoke]
    harness.print_header("Float32 rows; a read is the time of jnp.sum", *COLUMNS, *PEER_COLUMNS)
    deadline, failed, machine = time.monotonic() + 60 * options.minutes, 0, ""
    for place, case in enumerate(cases):
        left = max(0, deadline - time.monotonic())
        seconds = min(left, 3 * left / (len(cases) - place))  # one slow job leaves the rest time
        printed, failure = harness.in_own_process("benchmarks.gpu", [*flags, case], seconds)
        lines = printed.splitlines()
        machine = lines[0] if lines else machine
        print(f"| {case} | FAILED: {failure} |" if failure else lines[-1], flush=True)
        failed += failure is not None
    print(f"\n{machine}")
    sys.exit(f"{failed} of {len(cases)} jobs failed" if failed else 0)


if __name__ == "__main__":
    main()
