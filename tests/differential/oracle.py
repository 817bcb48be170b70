"""The plain formulas, in NumPy and mpmath, and how much rounding can explain.

A covariance S is given by a root B, with S = B B'. It may have more columns than rows.
"""

import mpmath
import numpy as np
from scipy.linalg import solve_triangular

ROUNDINGS = 16  # that an answer may be off, times the growth that its problem explains


class Undecidable(Exception):
    """Rounding explains any answer, or the answer is outside the range of the dtype."""


def allowance(dtype, growth=1.0):
    """The relative error that is explained, where the problem magnifies roundings by `growth`."""
    explained = ROUNDINGS * float(np.finfo(dtype).eps) * growth
    if not explained < 0.05:
        raise Undecidable
    return explained


def require_range(variances, dtype):
    """These, and their rounding errors, must be numbers that the dtype can hold."""
    limits, sizes = np.finfo(dtype), np.abs(variances)[np.asarray(variances) != 0]
    if (sizes < limits.tiny / limits.eps).any() or (sizes > limits.max * 1e-5).any():
        raise Undecidable


def assert_within(name, found, wanted, limit):
    found = np.asarray(found, float)
    assert found.shape == np.shape(wanted), f"{name} has the shape {found.shape}"
    error = np.abs(found - wanted)
    with np.errstate(divide="ignore", invalid="ignore"):
        assert (error <= limit).all(), (
            f"{name} is off by {np.max(np.where(error == 0, 0, error / limit)):.2g} times the limit"
        )


def cholesky(matrix):
    """The factor of the matrix as it is stored; in 40 digits where float64 is too coarse."""
    matrix = np.asarray(matrix, float)
    sd = np.sqrt(np.diag(matrix))
    eigenvalues = np.linalg.eigvalsh(matrix / np.outer(sd, sd))
    if eigenvalues[0] < 1e-14:
        raise Undecidable
    if eigenvalues[0] > 1e-3:
        return np.linalg.cholesky(matrix)
    with mpmath.workdps(40):
        return np.array(mpmath.cholesky(mpmath.matrix(matrix.tolist()), tol=0).tolist(), float)


def triangular(root):
    """The Cholesky factor of B B'."""
    lower = np.linalg.qr(root.T, mode="r").T
    return lower * np.where(np.diag(lower) < 0, -1, 1)


def spread(root):
    return np.linalg.norm(root, axis=1)


def amplification(root, sizes=None):
    """How far whitening magnifies errors of these sizes: the root of the condition number."""
    sizes = spread(root) if sizes is None else sizes
    if root.shape[1] < len(root) or not (sizes > 0).all():
        return np.inf
    smallest = np.linalg.svd(root / sizes[:, None], compute_uv=False)[-1]
    return np.sqrt(len(root)) / max(smallest, 1e-100)


def whiten(factor, columns):
    return solve_triangular(factor, columns, lower=True, check_finite=False)


def moments(rows, weights):
    """The mean, and a root of the covariance."""
    shares = weights / weights.sum()
    rough = shares @ rows
    correction = shares @ (rows - rough)
    return rough + correction, (rows - rough - correction).T * np.sqrt(shares)


def patterns(rows):
    """For each pattern of gaps: which rows have it, and which columns they show."""
    seen = ~np.isnan(rows)
    for pattern in np.unique(seen, axis=0):
        if pattern.any():
            yield np.flatnonzero((seen == pattern).all(axis=1)), np.flatnonzero(pattern)


def logpdf(residuals, root):
    """The density of each row's observed entries, and its quadratic form."""
    densities, distances = np.zeros(len(residuals)), np.zeros(len(residuals))
    for rows, seen in patterns(residuals):
        factor = triangular(root[seen])
        distances[rows] = (whiten(factor, residuals[np.ix_(rows, seen)].T) ** 2).sum(axis=0)
        constant = len(seen) * np.log(2 * np.pi) + 2 * np.log(np.diag(factor)).sum()
        densities[rows] = -(constant + distances[rows]) / 2
    return densities, distances


def scores(residuals, weights, root):
    """The gradient in each row's mean, S^-1 r, and the sum of (S^-1 r r' S^-1 - S^-1) / 2."""
    in_means, in_cov = np.zeros(residuals.shape), np.zeros((len(root), len(root)))
    for rows, seen in patterns(residuals):
        whitener = whiten(triangular(root[seen]), np.eye(len(seen)))
        score = residuals[np.ix_(rows, seen)] @ whitener.T @ whitener
        weighted = weights[rows, None] * score
        in_means[np.ix_(rows, seen)] = weighted
        inverses = weights[rows].sum() * whitener.T @ whitener
        in_cov[np.ix_(seen, seen)] += (weighted.T @ score - inverses) / 2
    return in_means, in_cov


def conditional(root, given, residuals):
    """The shift of the other columns' mean, and their factor, given these residuals."""
    rest, count = np.setdiff1d(np.arange(len(root)), given), len(given)
    factor = triangular(root[np.concatenate([given, rest])])
    whitened = whiten(factor[:count, :count], residuals.T)
    return (factor[count:, :count] @ whitened).T, factor[count:, count:]


def divergence(shift, root, other_root):
    """KL(N(shift, root) || N(0, other root)), as a sum of terms that are each positive."""
    frame = triangular(other_root)
    stretch = whiten(frame, triangular(root))
    logarithms = 2 * np.log(np.diag(stretch))
    squares = (whiten(frame, shift) ** 2).sum() + (np.tril(stretch, -1) ** 2).sum()
    return (squares + (np.expm1(logarithms) - logarithms).sum()) / 2
