"""Value and gradient for structures, batches and gaps, each beside its fastest peer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

import mvn_jax as mvn
from benchmarks import data, harness, peers
from benchmarks.core import log_likelihood, moments_of, problem, raced
from benchmarks.harness import HEADER, Call, best_seconds, milliseconds, print_header, print_row
from benchmarks.peers import bind, installed
from mvn_jax._data.likelihood import log_density
from mvn_jax._kernels import gaps
from mvn_jax._kernels.sums import Residuals
from mvn_jax.covariance import Dense, _passes

Case = tuple[Call, dict[str, Call]]
TOLERANCE = 2e-3  # loose enough to admit the peers' plain float32 sums


def normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def gradients(ours: Any, theirs: dict[str, Any], *arguments: Any, in_torch: Any = None) -> Case:
    """Of summed densities, in all arguments but the first."""
    argnums = tuple(range(1, len(arguments)))

    def timed(density: Any) -> Call:
        return bind(jax.jit(jax.value_and_grad(peers.summed(density), argnums)), *arguments)

    calls = {name: timed(density) for name, density in theirs.items()}
    if in_torch and (torch := installed("torch")):
        density = functools.partial(in_torch, torch.distributions)
        calls["torch"] = peers.torch_gradient(density, arguments, argnums, tril=False)
    return timed(ours), calls


def with_numpyro(density: Callable[..., Any]) -> dict[str, Any]:
    numpyro = installed("numpyro.distributions")
    return {"NumPyro": functools.partial(density, numpyro)} if numpyro else {}


def low_rank(n: int, d: int, k: int) -> Case:
    def theirs(library: Any, x: Any, *params: Any) -> Any:
        return library.LowRankMultivariateNormal(*params, validate_args=False).log_prob(x)

    def ours(x: Any, mean: Any, *params: Any) -> Any:
        return mvn.log_likelihood(x, mean, mvn.LowRank(*params))

    x, mean, factor = normal((n, d), (d,), (d, k))
    return gradients(ours, with_numpyro(theirs), x, mean, factor / k, 1 + mean**2, in_torch=theirs)


def diagonal(n: int, d: int, is_scalar: bool = False) -> Case:
    def ours(x: Any, mean: Any, variances: Any) -> Any:
        return mvn.log_likelihood(x, mean, variances if is_scalar else mvn.Diagonal(variances))

    x, mean = normal((n, d), (d,))
    theirs = {"jax.scipy": lambda x, mean, v: jax.scipy.stats.norm.logpdf(x, mean, v**0.5)}
    return gradients(ours, theirs, x, mean, jnp.float32(3) if is_scalar else 1 + mean**2)


def kronecker(n: int, p: int, q: int) -> Case:
    def theirs(library: Any, x: Any, mean: Any, *roots: Any) -> Any:
        roots = tuple(map(jnp.linalg.cholesky, roots))
        matrix = library.MatrixNormal(mean.reshape(p, q), *roots, validate_args=False)
        return matrix.log_prob(x.reshape(n, p, q))

    def ours(x: Any, mean: Any, *params: Any) -> Any:
        return mvn.log_likelihood(x, mean, mvn.Kronecker(*params))

    roots = (jnp.asarray(data.scale_tril(size, 10), "float32") for size in (p, q))
    covs = (root @ root.T for root in roots)
    return gradients(ours, with_numpyro(theirs), *normal((n, p * q), (p * q,)), *covs)


def factor_per_row(n: int, d: int) -> Case:
    """As from a network's head. Each library makes the factor in its own way."""

    def theirs(library: Any, x: Any, mean: Any, raw: Any) -> Any:
        diagonal = jnp.exp(jnp.diagonal(raw, axis1=1, axis2=2))
        factor = jnp.tril(raw, -1) + diagonal[..., None] * jnp.eye(d, dtype=raw.dtype)
        return library.MultivariateNormal(mean, scale_tril=factor, validate_args=False).log_prob(x)

    def in_torch(library: Any, x: Any, mean: Any, raw: Any) -> Any:
        factor = raw.tril(-1) + raw.diagonal(0, 1, 2).exp().diag_embed()
        return library.MultivariateNormal(mean, scale_tril=factor, validate_args=False).log_prob(x)

    def ours(x: Any, mean: Any, raw: Any) -> Any:
        return log_likelihood(x, mean, mvn.to_scale_tril(raw))

    x, mean, raw = normal((n, d), (n, d), (n, d, d))
    return gradients(ours, with_numpyro(theirs), x, mean, raw / 10, in_torch=in_torch)


def cov_per_row(n: int, d: int) -> Case:
    def in_torch(library: Any, x: Any, *params: Any) -> Any:
        return library.MultivariateNormal(*params, validate_args=False).log_prob(x)

    x, mean, root = normal((n, d), (n, d), (n, d, 2 * d))
    theirs = peers.jax_densities("cov")
    return gradients(mvn.log_likelihood, theirs, x, mean, root @ root.mT / d, in_torch=in_torch)


def components(n: int, count: int, d: int) -> tuple[jax.Array, ...]:
    rows = jnp.asarray(data.sample(n, d), "float32")
    factors = np.stack([data.scale_tril(d, 10, seed) for seed in range(count)])
    return rows, 0.7 + 0.3 * rows[:count], jnp.asarray(factors, "float32")


def broadcast(x: Any, means: Any, factors: Any) -> Any:
    return mvn.logpdf(x[:, None], means, scale_tril=factors)


def mixture(n: int, count: int, d: int, by_vmap: bool = False) -> Case:
    def theirs(library: Any, x: Any, means: Any, factors: Any) -> Any:
        normals = library.MultivariateNormal(means, scale_tril=factors, validate_args=False)
        return normals.log_prob(x[:, None])

    def mixed(density: Any) -> Any:
        return lambda x, means, factors: logsumexp(density(x, means, jnp.tril(factors)), axis=1)

    mapped = jax.vmap(lambda x, m, root: mvn.logpdf(x, m, scale_tril=root), (None, 0, 0), 1)
    others = {"our vmap": mapped} if by_vmap else with_numpyro(theirs)
    others = {name: mixed(density) for name, density in others.items()}
    return gradients(mixed(broadcast), others, *components(n, count, d))


def m_step(n: int, count: int, d: int) -> Case:
    def ours(x: Any, weights: Any) -> Any:
        return moments_of(functools.partial(mvn.closed_form, weights=weights), x)

    def theirs(x: Any, weights: Any) -> Any:
        return weights @ x / weights.sum(), jnp.cov(x.T, aweights=weights, bias=True)

    arguments = components(n, count, d)
    both = arguments[0], jax.nn.softmax(broadcast(*arguments), axis=1).T
    calls = [bind(jax.jit(jax.vmap(function, (None, 0))), *both) for function in (ours, theirs)]
    return calls[0], {"jax.numpy": calls[1]}


RACES = {
    "low rank (n, d, k)": (
        low_rank,
        [
            (10_007, 128, 8),
            (131_072, 128, 8),
            (100_003, 128, 16),
            (1_001, 2_048, 8),
            (8_192, 2_048, 16),
            (2_001, 8_192, 16),
            (101, 32_768, 8),
            (512, 32_768, 16),
        ],
    ),
    "diagonal (n, d)": (
        diagonal,
        [(1_000, 16), (1_000_003, 4), (10_007, 128), (131_072, 128), (512, 32_768)],
    ),
    "scalar (n, d)": (functools.partial(diagonal, is_scalar=True), [(10_007, 128), (8_192, 2_048)]),
    "Kronecker (n, p, q)": (
        kronecker,
        [(101, 32, 32), (1_001, 32, 32), (16_384, 32, 32), (20_011, 8, 12), (1_001, 100, 20)],
    ),
    "factor per row (n, d)": (
        factor_per_row,
        [(10_000, d) for d in (2, 6, 8, 9, 16, 17, 24, 32, 33)],
    ),
    "cov per row (n, d)": (cov_per_row, [(10_000, d) for d in (2, 6, 9, 16, 32, 33)]),
    "mixture (n, K, d)": (
        mixture,
        [(10_000, 16, 8), (100_000, 16, 8), (100_000, 4, 2), (20_000, 8, 16)],
    ),
    "mixture, against vmap": (
        functools.partial(mixture, by_vmap=True),
        [(10_000, 16, 8), (100_000, 16, 8), (100_000, 4, 2)],
    ),
    "M-step (n, K, d)": (m_step, [(n, 16, 8) for n in (2_000, 10_000, 30_000, 100_000)]),
}


def ill_conditioned(n: int, d: int, condition: float) -> list[Call]:
    """`closed_form`, and the pass for one gradient."""
    arguments = problem(n, d, "float32", condition)
    gradient = jax.jit(peers.differentiated(log_likelihood))
    return [bind(moments_of, jax.jit(mvn.closed_form), arguments[0]), bind(gradient, *arguments)]


@jax.enable_x64(True)
def incomplete(n: int, d: int, share: float) -> list[Call]:
    """The gradient of a traced mask; of rows that are sorted for a fit; and its Hessian product."""
    rows = data.with_gaps(data.autoregressive(n, d, 0.5), share)
    rows = rows[~np.isnan(rows).all(axis=1)]
    order, widths = gaps.plan(~np.isnan(rows))

    def traced(x: Any, mask: Any, *params: Any) -> Any:
        return jax.grad(lambda *params: mvn.log_likelihood(x, *params, mask=mask), (0, 1))(*params)

    def planned(x: Any, mask: Any, *params: Any) -> Any:
        def total(mean: Any, cov: Any) -> Any:
            residuals = Residuals(x, mean, mask=mask, used=len(x))
            return _passes.total(log_density, Dense(cov), residuals, widths)

        return jax.grad(total, (0, 1))(*params)

    def product(x: Any, mask: Any, *params: Any) -> Any:
        return jax.jvp(functools.partial(planned, x, mask), params, params)[1]

    def timed(function: Any, rows: np.ndarray) -> Call:
        arguments = np.nan_to_num(rows), ~np.isnan(rows), np.full(d, 0.1), np.eye(d) + 0.3
        return bind(jax.enable_x64(True)(jax.jit(function)), *jax.device_put(arguments))

    calls = [timed(traced, rows), timed(planned, rows[order]), timed(product, rows[order])]
    assert harness.difference(calls[0](), calls[1]()) < 1e-10
    return calls


COSTS = {
    "ill-conditioned float32 (n, d, condition)": (
        ill_conditioned,
        ["closed_form", "value and gradient"],
        [(2**24 // d, d, condition) for condition in (1e4, 1e8) for d in (5, 12, 32, 50)],
    ),
    "gaps, float64 (n, d, share missing)": (
        incomplete,
        ["mask=", "sorted rows", "their Hessian product"],
        [(20_000, 20, 0.2), (5_000, 20, 0.6), (100_000, 30, 0.1), (25_000, 100, 0.1)],
    ),
}


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of tables")
    options = parser.parse_args(argv)
    budget = 0 if options.smoke else 0.2

    def chosen(tables: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        for name, (*parts, shapes) in tables.items():
            if any(word in name for word in options.only):
                yield name, *parts, [(300, *shapes[0][1:])] if options.smoke else shapes

    print(harness.machine())
    for name, make, shapes in chosen(RACES):
        print_header(f"float32, {name}", "shape", *HEADER)
        for shape in shapes:
            print_row([shape, *raced(*make(*shape), TOLERANCE, budget)])
    for name, make, labels, shapes in chosen(COSTS):
        print_header(name, "shape", *(f"{label}, ms" for label in labels), "first over second")
        for shape in shapes:
            calls = make(*shape)
            rounds = [[best_seconds(call, budget) for call in calls] for _ in range(4)]
            times = np.min(rounds, axis=0)
            print_row([shape, *map(milliseconds, times), f"{times[0] / times[1]:.2f}x"])


if __name__ == "__main__":
    main()
