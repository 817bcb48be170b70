"""Compile the library's calls with XLA's GPU compiler for an H100, which needs no GPU.

That compiler can abort, so each call gets a process of its own. A case is written `call:d`, or
`call:d:n:dtype`. It fails if it does not compile, or if a pass over rows launches more kernels or
takes more memory than the manual says. It needs what `benchmarks.traffic` needs.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import traffic  # isort: skip  # it chooses the platform before JAX is loaded

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import harness
from mvn_jax import models

Function = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any]  # rows, mean, root, mask

GIGABYTE = 10**9
FEW_ROWS = 1001
SECONDS = 600  # for one case
QUICK = ["fit:9", "gradient:8", "summarize:129", "logpdf:17", "gradient-gaps:30:1000000"]


class Call(NamedTuple):
    function: Function
    widths: tuple[int, ...]  # on both sides of each threshold that it meets
    is_pass: bool = False  # then it gets 1 GB of rows, and must keep the promise of memory
    most_launches: int | None = None


def total(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    return mvn.log_likelihood(rows, mean, scale_tril=root)


def total_with_gaps(rows: Any, mean: Any, root: Any, mask: Any) -> Any:
    return mvn.log_likelihood(rows, mean, scale_tril=root, mask=mask)


def total_with_weights(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    return mvn.log_likelihood(rows, mean, root @ root.T, weights=rows[:, 0])


def total_of_own_matrices(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    return mvn.log_likelihood(rows, mean, root @ root.T * jnp.exp(rows[:, :1, None]))


def total_of_low_rank(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    return mvn.log_likelihood(rows, mean, mvn.LowRank(root[:, :2], jnp.exp(mean)))


def total_of_mixture(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    each = jax.vmap(lambda k: mvn.logpdf(rows, k * mean, scale_tril=k * root))(jnp.arange(1.0, 4))
    return jax.nn.logsumexp(each, axis=0).sum()


def total_of_stream(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    summary = mvn.summarize(rows[:5]).merge(mvn.summarize(rows[5:]), decay=mean[0])
    return mvn.log_likelihood(summary, mean, scale_tril=root)


def curvature(function: Function) -> Function:
    def along_itself(rows: Any, mean: Any, root: Any, mask: Any) -> Any:
        gradient = jax.grad(lambda mean, root: function(rows, mean, root, mask), (0, 1))
        return jax.jvp(gradient, (mean, root), (mean, root))

    return along_itself


def fit(model: Callable[[int], Any], gaps: bool = False) -> Function:
    def call(rows: Any, _: Any, __: Any, mask: Any) -> Any:
        return mvn.fit(rows, model(rows.shape[1]), mask=mask if gaps else None).cov

    return call


def regression(rows: Any, *_: Any) -> Any:
    mean = mvn.Linear(rows[:, :2], intercept=True)
    return mvn.fit(rows[:, 2:], models.unstructured(mean=mean)).cov


def errors(rows: Any, *_: Any) -> Any:
    return mvn.standard_errors(rows, mvn.fit(rows)).cov


def impute(rows: Any, mean: Any, root: Any, _: Any) -> Any:
    return mvn.impute(rows, mvn.Gaussian(mean, scale_tril=root), return_sd=True)


MODELS: dict[str, Callable[[int], Any]] = {
    "diagonal": lambda d: models.diagonal(),
    "isotropic": lambda d: models.isotropic(),
    "compound": lambda d: models.compound_symmetry(heterogeneous=True),
    "ar1": lambda d: models.ar1(),
    "toeplitz": lambda d: models.toeplitz(),
    "kronecker": lambda d: models.kronecker(3, d // 3),
    "graphical": lambda d: models.graphical(np.eye(d, k=1) + np.eye(d, k=-1) > 0),
    "factor": lambda d: models.factor(2),
    "confirmatory": lambda d: models.factor(np.arange(d)[:, None] % 3 == np.arange(3)),
}
LAYOUTS = (1, 8, 9, 16, 17, 32, 33, 128, 129, 511, 512)
CALLS = {
    "gradient": Call(traffic.gradient(total), LAYOUTS, True, 80),
    "summarize": Call(lambda rows, *_: mvn.summarize(rows), LAYOUTS, True, 80),
    "logpdf": Call(lambda x, mean, root, _: mvn.logpdf(x, mean, scale_tril=root), (16, 17), True),
    "gradient-weights": Call(traffic.gradient(total_with_weights), (8, 9), True),
    "gradient-gaps": Call(traffic.gradient(total_with_gaps), (8, 31, 32, 130), True),
    "gradient-rows": Call(jax.grad(total), (8, 9)),
    "gradient-matrices": Call(traffic.gradient(total_of_own_matrices), (9, 32, 33)),
    "gradient-low-rank": Call(traffic.gradient(total_of_low_rank), (9, 64)),
    "gradient-mixture": Call(traffic.gradient(total_of_mixture), (8, 9)),
    "gradient-stream": Call(jax.grad(total_of_stream), (9,)),
    "curvature": Call(curvature(total), (8, 9)),
    "curvature-gaps": Call(curvature(total_with_gaps), (9,)),
    "fit": Call(fit(lambda d: None), (7, 8, 9, 14, 15, 17, 33)),
    "fit-gaps": Call(fit(lambda d: None, gaps=True), (4, 9)),
    **{f"fit-{name}": Call(fit(model), (9,)) for name, model in MODELS.items()},
    "fit-regression": Call(regression, (11,)),
    "fit-batch": Call(lambda x, *_: jax.vmap(mvn.fit)(x.reshape(7, -1, x.shape[1])).cov, (9,)),
    "verify": Call(lambda rows, *_: mvn.verify(rows, quick=True).hessian_max, (9,)),
    "errors": Call(errors, (9,)),
    "impute": Call(impute, (9, 17)),
}
# The promise of launches with gaps is for this shape.
GAPS_CASE, GAPS_LAUNCHES = QUICK[-1], 1500


def check(case: str) -> str:
    """Compile one case in this process, and return its cells."""
    name, width, *rest = case.split(":")
    call, d, dtype = CALLS[name], int(width), rest[1] if len(rest) > 1 else "float32"
    row_bytes = d * jnp.dtype(dtype).itemsize
    n = int(rest[0]) if rest else (GIGABYTE // row_bytes | 1 if call.is_pass else FEW_ROWS)
    if (card := traffic.h100()) is None:
        raise ImportError("jax-cuda13-plugin is not installed")
    executable = traffic.compiled(call.function, n, d, dtype, card)
    if not call.is_pass:
        return f"{n:,} | - | -"
    # Well-conditioned rows take the cheapest branches. No row lists more than d / 2 columns.
    count = traffic.Program(executable.as_text(), inner_turns=d // 2).count(min)
    memory = executable.memory_analysis().temp_size_in_bytes
    most_launches = GAPS_LAUNCHES if case == GAPS_CASE else call.most_launches
    if most_launches and count.launches > most_launches:
        raise AssertionError(f"{count.launches} launches, where {most_launches} are allowed")
    if memory > max(GIGABYTE, n * row_bytes / 4):
        raise AssertionError(f"it takes {memory / GIGABYTE:.2f} GB beside the rows")
    return f"{n:,} | {count.launches:,} | {memory / GIGABYTE:.2f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"by default all; the calls are {', '.join(CALLS)}"
    )
    parser.add_argument("--quick", action="store_true", help="only " + ", ".join(QUICK))
    parser.add_argument("--here", action="store_true", help="in this process, with any traceback")
    options = parser.parse_args(argv)
    everything = [f"{name}:{d}" for name, call in CALLS.items() for d in call.widths]
    cases = options.cases or (QUICK if options.quick else [*everything, GAPS_CASE])
    if unknown := [case for case in cases if case.split(":")[0] not in CALLS or ":" not in case]:
        parser.error(f"{unknown[0]} is not call:d, with one of {', '.join(CALLS)}")
    if options.here:
        for case in cases:
            print(check(case), flush=True)
        return

    columns = "case", "seconds", "n", "launches", "memory, GB"
    harness.print_header(f"Compiled for an H100, jax {jax.__version__}", *columns)
    failed = 0
    for case in cases:
        start = time.perf_counter()
        cells, failure = harness.in_own_process("benchmarks.gpu_compile", ["--here", case], SECONDS)
        seconds = f"{time.perf_counter() - start:.0f}"
        harness.print_row([case, seconds, f"FAILED: {failure}" if failure else cells.strip()])
        failed += failure is not None
    print(f"\n{len(cases) - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
