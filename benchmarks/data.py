"""Seeded data with a chosen spectrum."""

import numpy as np

from mvn_jax._benchmark.problems import sample as sample
from mvn_jax._benchmark.problems import scale_tril as scale_tril


def with_gaps(rows: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    return np.where(np.random.default_rng([seed, 1]).random(rows.shape) < share, np.nan, rows)


def rows_by_pattern(missing: np.ndarray) -> list[np.ndarray]:
    order = np.lexsort(np.packbits(missing, axis=1).T)
    return np.split(order, 1 + np.flatnonzero(np.diff(missing[order], axis=0).any(axis=1)))


def autoregressive(n: int, d: int, rho: float, seed: int = 0) -> np.ndarray:
    cov = rho ** np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    return np.random.default_rng(seed).standard_normal((n, d)) @ np.linalg.cholesky(cov).T


def factor_rows(n: int, loadings: np.ndarray, factor_corr: float) -> np.ndarray:
    random, (d, k) = np.random.default_rng(0), loadings.shape
    factors = random.multivariate_normal(
        np.zeros(k), factor_corr + (1 - factor_corr) * np.eye(k), n
    )
    return factors @ loadings.T + random.standard_normal((n, d)) * random.uniform(0.5, 1.5, d)


def graph_rows(n: int, d: int, edges: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose precision has this many random edges, and its adjacency matrix."""
    random, precision = np.random.default_rng(0), np.zeros((d, d))
    chosen = random.permutation(np.transpose(np.tril_indices(d, -1)))[:edges].T
    precision[*chosen] = random.uniform(0.3, 1, edges) * random.choice([-1, 1], edges)
    adjacency = (precision + precision.T) != 0
    precision += precision.T + (0.2 - np.linalg.eigvalsh(precision + precision.T)[0]) * np.eye(d)
    return np.linalg.solve(
        np.linalg.cholesky(precision).T, random.standard_normal((d, n))
    ).T, adjacency


def trial(n: int, d: int) -> tuple[np.ndarray, ...]:
    """Visits with dropout, each patient's arm and baseline, and the design of those by visit."""
    random = np.random.default_rng(0)
    arm, baseline, visits = random.integers(0, 2, n), random.standard_normal(n), np.eye(d)
    design = np.concatenate(
        [
            np.broadcast_to(visits, (n, d, d)),
            arm[:, None, None] * visits,
            baseline[:, None, None] * np.ones((d, 1)),
        ],
        axis=2,
    )
    rows = design @ random.standard_normal(2 * d + 1) + autoregressive(n, d, 0.7) * np.linspace(
        1, 2, d
    )
    rows[np.arange(d) >= random.geometric(0.5 / d, n)[:, None]] = np.nan
    return rows, arm, baseline, design
