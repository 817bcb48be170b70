"""The extreme eigenvalues of a Hessian that is known only by its products with vectors."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal

Product = Callable[[np.ndarray], np.ndarray]

MAX_LANCZOS_STEPS = 1000


class Spectrum(NamedTuple):
    lowest: float
    highest: float
    direction: Callable[[], np.ndarray]  # computes the eigenvector of `highest`
    eigenvalues: np.ndarray | None = None


UNKNOWN = Spectrum(np.nan, np.nan, lambda: np.empty(0))


def dense_hessian(product: Product, size: int) -> np.ndarray:
    columns = np.stack([product(unit) for unit in np.eye(size)])
    return (columns + columns.T) / 2


def dense_spectrum(product: Product, size: int) -> Spectrum:
    hessian = dense_hessian(product, size)
    if not np.isfinite(hessian).all():
        return UNKNOWN
    values, vectors = np.linalg.eigh(hessian)
    # A mixture of the eigenvectors that share the top eigenvalue involves all their parameters.
    top = vectors[:, values >= values[-1] - 1e-7]
    mixture = top @ np.random.default_rng(0).uniform(1, 2, top.shape[1])
    return Spectrum(
        float(values[0]), float(values[-1]), lambda: mixture / np.linalg.norm(mixture), values
    )


def lanczos_spectrum(product: Product, size: int, below: float | None = None) -> Spectrum:
    """Both ends of the spectrum, to about 1e-7 of its width.

    With `below`, stop as soon as it is all but certain that no eigenvalue reaches that value.
    """
    diagonal: list[float] = []
    couplings: list[float] = []
    for _, alpha, beta in itertools.islice(_lanczos(product, size), MAX_LANCZOS_STEPS):
        if not np.isfinite(alpha):
            return UNKNOWN
        diagonal.append(alpha)
        values, vectors = eigh_tridiagonal(diagonal, couplings)
        couplings.append(beta)
        residuals = beta * np.abs(vectors[-1, [0, -1]])
        if residuals.max() <= 1e-7 * np.abs(values).max():
            break
        if below is not None and values[-1] < below:
            # This bounds the start's share in any eigenvector at or above `below`. A random
            # start has a share of about size^-1/2, and 1e-4 of that once in 10,000 times.
            log_share = np.log(couplings).sum() - np.log(below - values).sum()
            if log_share < np.log(1e-4 / np.sqrt(size)):
                break

    def direction() -> np.ndarray:
        # The basis is computed again rather than kept: it would be the largest array here.
        terms = zip(vectors[:, -1], _lanczos(product, size), strict=False)
        vector = sum((weight * basis for weight, (basis, _, _) in terms), np.zeros(size))
        return vector / np.linalg.norm(vector)

    return Spectrum(float(values[0]), float(values[-1]), direction)


def _lanczos(product: Product, size: int) -> Iterator[tuple[np.ndarray, float, float]]:
    """Each basis vector, with its diagonal and off-diagonal entry of the tridiagonal matrix.

    With k distinct eigenvalues the k-th off-diagonal entry is zero, and the caller stops there.
    Lost orthogonality only repeats eigenvalues that have converged, so it is not repaired.
    """
    vector = np.random.default_rng(0).standard_normal(size)
    vector /= np.linalg.norm(vector)
    previous, beta = np.zeros(size), 0.0
    while True:
        remainder = product(vector) - beta * previous
        alpha = float(remainder @ vector)
        remainder -= alpha * vector
        beta = float(np.linalg.norm(remainder))
        yield vector, alpha, beta
        previous, vector = vector, remainder / beta
