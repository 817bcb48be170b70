"""What a fit maximizes: a share of the log-likelihood, plus a term of the covariance."""

from typing import NamedTuple

import numpy as np

from tests.differential import oracle

STRENGTH = 0.125
OPTIONS = {"": {}, "shrinkage": {"shrinkage": STRENGTH}, "reml": {"reml": True}}


class Term(NamedTuple):
    share: float = 1.0  # of the log-likelihood
    value: float = 0.0
    gradient: np.ndarray | float = 0.0  # in the covariance
    reported: float = 0.0  # the part of it that `fit.log_likelihood` includes


def term(objective, rows, weights, design, root):
    if objective == "shrinkage":
        return shrinkage(rows, weights, root)
    return reml(rows, weights, design, root) if objective == "reml" else Term()


def average_variance(rows, weights):
    seen = ~np.isnan(rows)
    if not seen.any(axis=0).all():
        return 0.0
    columns = zip(rows.T, seen.T, strict=True)
    roots = [oracle.moments(column[own, None], weights[own])[1] for column, own in columns]
    return np.mean([(root**2).sum() for root in roots])


def shrunk_amplification(rows, weights):
    """No direction has less variance than about s t."""
    least = STRENGTH * average_variance(rows, weights)
    return np.sqrt(rows.shape[1] * np.nanmean(rows**2, axis=0).max() / least) if least else np.inf


def shrinkage(rows, weights, root):
    target, half = average_variance(rows, weights), STRENGTH * weights @ ~np.isnan(rows).all(1) / 2
    whitener = oracle.whiten(root, np.eye(len(root)))
    inverse = whitener.T @ whitener
    value = -half * (2 * np.log(np.diag(root)).sum() + target * np.trace(inverse))
    return Term(1 - STRENGTH, value, half * (target * inverse @ inverse - inverse))


def reml(rows, weights, design, root):
    """For a design that all columns share, with the coefficients in units of the root."""
    (d, q), parts = (len(root), design.shape[1]), []
    for own, seen in oracle.patterns(rows):
        axes = np.linalg.qr(root[seen].T)[0]
        parts.append((design[own].T @ (weights[own, None] * design[own]), axes @ axes.T))
    information = sum(np.kron(moments, projection) for moments, projection in parts)
    inverse = np.linalg.inv(information).reshape(q, d, q, d)
    whitened = sum(
        projection @ np.einsum("jk,jakb->ab", moments, inverse) @ projection
        for moments, projection in parts
    )
    whitener = oracle.whiten(root, np.eye(d))
    log_det = np.linalg.slogdet(information)[1] - 2 * q * np.log(np.diag(root)).sum()
    value = (q * d * np.log(2 * np.pi) - log_det) / 2
    return Term(1.0, value, whitener.T @ whitened @ whitener / 2, value)
