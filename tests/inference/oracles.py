"""The objectives as they are defined, with one dense matrix for all observed cells."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.linalg import block_diag

import mvn_jax as mvn
from tests.support import observed_logpdf

LAGS = np.abs(np.subtract.outer(range(4), range(4)))


def shrunk_objective(rows, weights, strength, mean, cov):
    seen = ~np.isnan(rows) * weights[:, None]
    centre = (seen * np.nan_to_num(rows)).sum(axis=0) / seen.sum(axis=0)
    target = np.mean((seen * np.nan_to_num(rows - centre) ** 2).sum(axis=0) / seen.sum(axis=0))
    penalty = np.linalg.slogdet(cov)[1] + target * np.trace(np.linalg.inv(cov))
    n = weights @ seen.any(axis=1)
    return (1 - strength) * weights @ observed_logpdf(rows, mean, cov) - strength * n / 2 * penalty


def restricted(rows, design, cov):
    """The restricted log-likelihood, the coefficients and their covariance."""
    seen = ~np.isnan(rows)
    y, x = rows[seen], design[seen]
    v = block_diag(*(cov[np.ix_(own, own)] for own in seen if own.any()))
    information = x.T @ np.linalg.solve(v, x)
    coefficients = np.linalg.solve(information, x.T @ np.linalg.solve(v, y))
    r = y - x @ coefficients
    log_dets = np.linalg.slogdet(v)[1] + np.linalg.slogdet(information)[1]
    value = -((len(y) - x.shape[1]) * np.log(2 * np.pi) + log_dets + r @ np.linalg.solve(v, r)) / 2
    return value, coefficients, np.linalg.inv(information)


def largest_slope(function, point, step=1e-5):
    """By central differences in the logarithm of each entry, as a variance may rest at zero."""
    with jax.enable_x64(True):
        flat, unflatten = ravel_pytree(point)
        values = [
            [
                function(jax.tree.map(np.asarray, unflatten(flat * (1 + way))))
                for way in (unit, -unit)
            ]
            for unit in step * np.eye(len(flat))
        ]
    return np.abs(np.diff(values)).max() / (2 * step)


def _factor(p):
    return p["loadings"] @ p["loadings"].T + np.diag(p["unique_variances"])


def _symmetric(matrix):
    return (matrix + matrix.T) / 2


CHAIN = LAGS <= 1
FAMILIES = {
    "unstructured": ((), lambda p: _symmetric(p["cov"])),
    "ar1": ((), lambda p: p["variance"] * p["rho"] ** LAGS),
    "diagonal": ((), lambda p: np.diag(p["variances"])),
    "isotropic": ((), lambda p: p["variance"] * np.eye(4)),
    "compound_symmetry": ((), lambda p: p["variance"] * np.where(LAGS, p["rho"], 1)),
    "toeplitz": ((), lambda p: p["variance"] * np.append(1, p["rho"])[LAGS]),
    "kronecker": ((2, 2), lambda p: _symmetric(np.kron(p["left"], p["right"]))),
    "factor": ((1,), _factor),
    "graphical": ((CHAIN,), lambda p: np.linalg.inv(CHAIN * _symmetric(p["precision"]))),
}


def family(name, **options):
    """The model, and the function from its named parameters to their covariance."""
    arguments, covariance = FAMILIES[name]
    return getattr(mvn.models, name)(*arguments, **options), covariance


# Each compiles programs of its own, so only the first runs by default.
NAMES = [
    name if name == "unstructured" else pytest.param(name, marks=pytest.mark.slow)
    for name in FAMILIES
]
