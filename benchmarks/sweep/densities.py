"""`logpdf`, and the value and gradient of `log_likelihood`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import mvn_jax as mvn
from benchmarks import data
from benchmarks.harness import Call, optional
from benchmarks.sweep.draws import Draw, Job, described, formula, in_float64

DENSE = {"cov": "covariance_matrix", "scale_tril": "scale_tril", "precision": "precision_matrix"}
STRUCTURES = {"Diagonal": mvn.Diagonal, "LowRank": mvn.LowRank, "Kronecker": mvn.Kronecker}
_COMPONENTS = 8


def density_job(draw: Draw, gradient: bool) -> Job:
    kind, dtype = draw.one(*DENSE, *STRUCTURES), draw.one("float32", "float64")
    layout = draw.one("", "", "gaps", "a matrix per row", "mixture" * (not gradient))
    layout = layout if kind in DENSE or layout == "gaps" else ""
    d = draw.columns(1, 48 if layout else 700 if kind in DENSE else 4096)
    # No plain formula is right beyond this for a precision that it has to invert.
    condition = draw.condition("float32" if kind == "precision" and layout else dtype)
    params = _parameters(draw, kind, d, condition)
    d = _dense(kind, params).shape[0] if kind == "Kronecker" else d
    n = draw.rows(10, {"": d, "mixture": d * _COMPONENTS, "gaps": 4 * d * d}.get(layout, 4 * d * d))
    rows, mean = 1 + draw.random.standard_normal((n, d)), np.full(d, 0.9)
    if kind in DENSE:
        rows = data.sample(n, d, condition)
    if layout in ("mixture", "a matrix per row"):
        count = _COMPONENTS if layout == "mixture" else n
        params = [params[0] * np.linspace(1, 2, count)[:, None, None]]
        rows = rows[:, None] if layout == "mixture" else rows
    mask = draw.random.random((n, d)) > draw.random.uniform(0.02, 0.4) if layout == "gaps" else None
    weights = draw.random.uniform(0.5, 2, n) if gradient and draw.chance(0.25) else None
    rows, mean, params, weights = jax.tree.map(
        lambda array: jnp.asarray(array, dtype), (rows, mean, params, weights)
    )
    arguments = (mean, params), rows, None if mask is None else jnp.asarray(mask), weights
    is_eager = not gradient and draw.chance(0.3)

    def ours(point: Any, rows: Any, mask: Any, weights: Any) -> Any:
        mean, params = point
        matrix = {kind: params[0]} if kind in DENSE else {"cov": STRUCTURES[kind](*params)}
        if gradient:
            return mvn.log_likelihood(rows, mean, weights=weights, mask=mask, **matrix)
        return mvn.logpdf(rows, mean, mask=mask, **matrix)

    def bound(function: Callable[..., Any], jit: bool = True) -> Call:
        function = _with_gradient(function, kind) if gradient else function
        return functools.partial(jax.jit(function) if jit else function, *arguments)

    densities, reduced = _jax_peers(kind, layout, gradient), _summed if gradient else _per_row
    peers = {name: bound(reduced(density)) for name, density in densities.items()}

    def exact() -> Any:
        density = densities.get("plain JAX") or next(iter(densities.values()))
        return bound(reduced(density)).func(*in_float64(arguments))

    if mask is None and kind != "Kronecker" and (torch := optional("torch")):
        peers["torch"] = _in_torch(torch, kind, gradient, *arguments)
    if kind == "cov" and not layout and not gradient:
        host = jax.device_get((rows, mean, params[0]))
        peers["SciPy"] = functools.partial(scipy.stats.multivariate_normal.logpdf, *host)
    parts = [kind, dtype, layout, weights is not None and "weights", is_eager and "eager"]
    details = described(n, d, [*parts, kind in DENSE and f"condition {condition:.0e}"])
    call = "value and gradient" if gradient else "logpdf"
    return formula(call, details, bound(ours, jit=not is_eager), peers, dtype, exact)


def _parameters(draw: Draw, kind: str, d: int, condition: float) -> list[np.ndarray]:
    if kind == "Kronecker":
        p = draw.size(1, d**0.5)
        roots = (data.scale_tril(size, 10) for size in (p, max(d // p // 4, 1)))
        return [root @ root.T for root in roots]
    if kind in STRUCTURES:
        factor = draw.random.standard_normal((d, draw.size(1, min(d, 16)))) / 4
        return [factor] * (kind == "LowRank") + [draw.random.uniform(0.5, 2, d)]
    root = data.scale_tril(d, condition)
    return [{"cov": root @ root.T, "precision": np.linalg.inv(root @ root.T)}.get(kind, root)]


def _dense(kind: str, params: Any) -> Any:
    return {
        "cov": lambda cov: cov,
        "scale_tril": lambda root: jnp.tril(root) @ jnp.tril(root).mT,
        "precision": jnp.linalg.inv,
        "Diagonal": jnp.diag,
        "LowRank": lambda factor, variances: factor @ factor.T + jnp.diag(variances),
        "Kronecker": jnp.kron,
    }[kind](*params)


def _distribution(library: Any, kind: str, mean: Any, params: Any) -> Any:
    """NumPyro and torch have the same names."""
    if kind == "LowRank":
        return library.LowRankMultivariateNormal(mean, *params, validate_args=False)
    if kind == "Diagonal":
        normal = library.Normal(mean, params[0] ** 0.5, validate_args=False)
        return library.Independent(normal, 1, validate_args=False)
    return library.MultivariateNormal(mean, validate_args=False, **{DENSE[kind]: params[0]})


def _jax_peers(kind: str, layout: str, gradient: bool) -> dict[str, Callable[..., Any]]:
    normal = jax.scipy.stats.multivariate_normal

    def scipy_like(rows: Any, mean: Any, params: Any, mask: Any) -> Any:
        if kind == "Diagonal":
            cells = jax.scipy.stats.norm.logpdf(rows, mean, params[0] ** 0.5)
            return cells.sum(axis=-1, where=mask)
        cov = _dense(kind, params)
        if mask is None:
            return normal.logpdf(rows, mean, cov)

        def padded(pair: Any) -> Any:
            own = jnp.where(jnp.outer(pair[1], pair[1]), cov, jnp.eye(len(cov)) / (2 * jnp.pi))
            return normal.logpdf(jnp.where(pair[1], pair[0], mean), mean, own.astype(cov.dtype))

        return jax.lax.map(padded, (rows, mask), batch_size=32)

    def in_numpyro(rows: Any, mean: Any, params: Any, mask: Any) -> Any:
        if kind != "Kronecker":
            return _distribution(numpyro, kind, mean, params).log_prob(rows)
        shape, roots = [len(part) for part in params], map(jnp.linalg.cholesky, params)
        normal = numpyro.MatrixNormal(mean.reshape(shape), *roots, validate_args=False)
        return normal.log_prob(rows.reshape(-1, *shape))

    def plain(rows: Any, mean: Any, params: Any, mask: Any) -> Any:
        """Multiply by the inverse of the factor, which is quicker than to solve with it."""
        if kind == "precision":
            whitener = jnp.linalg.cholesky(params[0])
        else:
            root = jnp.linalg.cholesky(params[0]) if kind == "cov" else params[0]
            identity = jnp.eye(len(mean), dtype=mean.dtype)
            whitener = jax.scipy.linalg.solve_triangular(root, identity, lower=True).T
        constant = jnp.log(jnp.diag(whitener)).sum() - len(mean) / 2 * math.log(2 * math.pi)
        return constant - (((rows - mean) @ whitener) ** 2).sum(axis=-1) / 2

    peers = {"jax.scipy": scipy_like} if kind in (*DENSE, "Diagonal") or layout else {}
    if kind in DENSE and not layout:
        peers["plain JAX"] = plain
    if layout != "gaps" and (numpyro := optional("numpyro.distributions")):
        peers["NumPyro"] = in_numpyro
    if layout == "a matrix per row" and gradient:  # all at once, batched LAPACK can deadlock
        return {name: _in_batches(density) for name, density in peers.items()}
    return peers or {"jax.scipy": scipy_like}


def _in_batches(density: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, mean, params, mask: jax.lax.map(
        lambda one: density(one[0], mean, one[1], None), (rows, params), batch_size=32
    )


def _per_row(density: Callable[..., Any]) -> Callable[..., Any]:
    return lambda point, rows, mask, weights: density(rows, *point, mask)


def _summed(density: Callable[..., Any]) -> Callable[..., Any]:
    def total(point: Any, rows: Any, mask: Any, weights: Any) -> Any:
        densities = density(rows, *point, mask)
        return densities.sum() if weights is None else weights @ densities

    return total


def _with_gradient(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def both(*arguments: Any) -> Any:
        value, (in_mean, in_params) = jax.value_and_grad(function)(*arguments)
        return value, in_mean, [jnp.tril(*in_params)] if kind == "scale_tril" else in_params

    return both


def _in_torch(torch: Any, kind: str, gradient: bool, *arguments: Any) -> Call:
    (mean, params), rows, _, weights = jax.tree.map(torch.from_dlpack, arguments)
    leaves = [leaf.requires_grad_(gradient) for leaf in (mean, *params)]

    def call() -> Any:
        densities = _distribution(torch.distributions, kind, mean, params).log_prob(rows)
        if not gradient:
            return densities
        value = densities.sum() if weights is None else weights @ densities
        in_mean, *in_params = torch.autograd.grad(value, leaves)
        return value, in_mean, [in_params[0].tril()] if kind == "scale_tril" else in_params

    return call
