"""`closed_form`, `impute`, and the methods of a `Gaussian`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data, peers
from benchmarks.harness import optional
from benchmarks.peers import bind
from benchmarks.sweep.draws import Draw, Job, described, formula, in_float64


def in_container(draw: Draw, rows: np.ndarray) -> tuple[str, Any]:
    name = draw.one("NumPy", "NumPy", "Fortran order", "pandas", "polars", "JAX")
    if name in ("pandas", "polars") and (library := optional(name)):
        return name, library.DataFrame(rows, **{"orient": "row"} if name == "polars" else {})
    convert = {"Fortran order": np.asfortranarray, "JAX": jnp.asarray}
    return (name, convert[name](rows)) if name in convert else ("NumPy", rows)


def moment_peers(given: Any, weights: Any) -> dict[str, Any]:
    def in_numpy() -> Any:
        rows = given.to_numpy() if hasattr(given, "to_numpy") else np.asarray(given)
        cov = np.cov(rows.T, bias=True, aweights=weights, dtype=rows.dtype)
        return np.average(rows, axis=0, weights=weights), cov

    is_plain = weights is None and not hasattr(given, "to_numpy")
    return peers.closed_form(given) if is_plain else {"NumPy": in_numpy}


def closed_form_job(draw: Draw) -> Job:
    dtype, mode = draw.one("float32", "float64"), draw.one("", "", "jitted", "vmap")
    d, condition = draw.columns(1, 32 if mode == "vmap" else 700), draw.condition(dtype)
    count = draw.size(2, 1000) if mode == "vmap" else 1
    n = draw.rows(2 * d + 10, d * count)
    rows = data.sample(n * count, d, condition).astype(dtype)
    weights = draw.random.uniform(0.5, 2, n).astype(dtype) if draw.chance(0.25) else None

    def ours(rows: Any, weights: Any) -> Any:
        found = mvn.closed_form(rows, weights=weights)
        return found.mean, found.cov

    def plain(rows: Any, weights: Any) -> Any:
        return jnp.average(rows, 0, weights), jnp.cov(rows.T, bias=True, aweights=weights)

    if mode:
        given = jnp.asarray(rows.reshape(count, n, d) if count > 1 else rows)
        shares = None if weights is None else jnp.asarray(weights)
        own, other = (jax.jit(jax.vmap(f, (0, None)) if count > 1 else f) for f in (ours, plain))
        theirs = {} if count > 1 else moment_peers(given, weights)
        call, theirs = bind(own, given, shares), theirs | {"jax.numpy": bind(other, given, shares)}
        mode = f"vmap of {count:,}" if count > 1 else mode
    else:
        mode, given = in_container(draw, rows)
        call, theirs = bind(ours, given, weights), moment_peers(given, weights)
    parts = [dtype, mode, weights is not None and "weights", f"condition {condition:.0e}"]

    def exact() -> Any:
        batch, shares = in_float64((rows.reshape(count, n, d), weights))
        return jax.vmap(plain, (0, None))(batch, shares)

    return formula("closed_form", described(n, d, parts), call, theirs, dtype, exact)


def gaussian_job(draw: Draw) -> Job:
    method = draw.one("impute", "impute", "mahalanobis", "condition", "kl")
    d = draw.columns(2, 64 if method == "impute" else 700)
    n, condition = draw.rows(10, 40 * d if method == "impute" else d), draw.condition("float64")
    root, mean = data.scale_tril(d, condition), np.ones(d)
    cov, rows, half = root @ root.T, data.sample(n, d, condition), d // 2
    gaussian = mvn.Gaussian(mean, cov)
    if method == "impute":
        gaps = data.with_gaps(rows, draw.random.uniform(0.02, 0.4))
        ours, theirs = bind(mvn.impute, gaps, gaussian), bind(_by_pattern, gaps, mean, cov)
    elif method == "mahalanobis":
        ours = bind(gaussian.mahalanobis, rows)

        def theirs() -> Any:  # as scikit-learn's models of mixtures do
            z = (rows - mean) @ np.linalg.inv(np.linalg.cholesky(cov)).T
            return np.einsum("ij,ij->i", z, z)
    elif method == "condition":
        seen = rows[:, :half].copy()

        def ours() -> Any:
            rest = gaussian.condition(range(half), seen)
            return rest.mean, rest.cov

        def theirs() -> Any:
            slopes = np.linalg.solve(cov[:half, :half], cov[:half, half:])
            left = cov[half:, half:] - cov[half:, :half] @ slopes
            return mean[half:] + (seen - mean[:half]) @ slopes, left
    else:
        n, other = 1, cov + np.eye(d)
        ours = bind(gaussian.kl, mvn.Gaussian(0 * mean, other))

        def theirs() -> Any:
            solved = np.linalg.solve(other, np.column_stack([cov, mean]))
            logs = np.linalg.slogdet(other)[1] - np.linalg.slogdet(cov)[1]
            return (np.trace(solved) + mean @ solved[:, -1] - d + logs) / 2

    details = described(n, d, [f"condition {condition:.0e}"])
    return formula(method, details, ours, {"NumPy": theirs}, "float64", exact=theirs)


def _by_pattern(rows: np.ndarray, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
    filled, missing = rows.copy(), np.isnan(rows)
    for members in data.rows_by_pattern(missing):
        gap = missing[members[0]]
        slopes = np.linalg.solve(cov[np.ix_(~gap, ~gap)], cov[np.ix_(~gap, gap)])
        filled[np.ix_(members, gap)] = (
            mean[gap] + (rows[np.ix_(members, ~gap)] - mean[~gap]) @ slopes
        )
    return filled
