"""Seeded data with a chosen spectrum."""

import numpy as np


def scale_tril(d: int, condition: float, seed: int = 0) -> np.ndarray:
    """The Cholesky factor of a covariance with random axes and this condition number."""
    axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((d, d)))[0]
    upper = np.linalg.qr(np.geomspace(1, condition**-0.5, d)[:, None] * axes, mode="r")
    return upper.T * np.sign(np.diag(upper))


def sample(n: int, d: int, condition: float = 10.0, seed: int = 0) -> np.ndarray:
    """Rows with mean 1 and the covariance of `scale_tril`."""
    noise = np.random.default_rng([seed, n]).standard_normal((n, d))
    return 1 + noise @ scale_tril(d, condition, seed).T


def with_gaps(rows: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    return np.where(np.random.default_rng([seed, 1]).random(rows.shape) < share, np.nan, rows)


def autoregressive(n: int, d: int, rho: float, seed: int = 0) -> np.ndarray:
    cov = rho ** np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    return np.random.default_rng(seed).standard_normal((n, d)) @ np.linalg.cholesky(cov).T
