"""Each built-in model in plain NumPy: its covariance, and the directions in which that can move."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from tests.differential.structures import sides


def symmetric_units(allowed):
    for j, k in zip(*np.nonzero(np.tril(allowed)), strict=True):
        unit = np.zeros(allowed.shape)
        unit[j, k] = unit[k, j] = 1
        yield unit


def free_directions(matrix):
    factor = np.linalg.cholesky(matrix)
    return [factor @ unit @ factor.T for unit in symmetric_units(np.ones(matrix.shape))]


def lags(d):
    return np.abs(np.subtract.outer(np.arange(d), np.arange(d)))


def ring(d):
    return np.isin(lags(d), [0, 1, d - 1])


def unstructured(params, d):
    return params["cov"], free_directions(params["cov"])


def scaled(params, correlations, changes):
    """A matrix of correlations and its changes, with one variance or one for each column."""
    d = len(correlations)
    sd = np.broadcast_to(np.sqrt(params.get("variances", params.get("variance"))), d)
    cov = np.outer(sd, sd) * correlations
    stretches = np.eye(d) if "variances" in params else np.ones((1, d))
    directions = [cov * np.add.outer(stretch, stretch) for stretch in stretches]
    return cov, directions + [np.outer(sd, sd) * change for change in changes]


def independent(params, d):
    return scaled(params, np.eye(d), [])


def compound_symmetry(params, d):
    return scaled(params, np.where(lags(d) == 0, 1, params["rho"]), [lags(d) > 0])


def ar1(params, d):
    rho, lag = params["rho"], lags(d)
    return scaled(params, rho**lag, [lag * rho ** np.maximum(lag - 1, 0)])


def toeplitz(params, d):
    correlations = np.append(1, params["rho"])[lags(d)]
    return scaled(params, correlations, [lags(d) == lag for lag in range(1, d)])


def kronecker(params, d):
    left, right = params["left"], params["right"]
    in_left = [np.kron(change, right) for change in free_directions(left)]
    in_right = [np.kron(left, change) for change in free_directions(right)]
    return np.kron(left, right), in_left + in_right


def graphical(params, d):
    cov = np.linalg.inv(np.where(ring(d), params["precision"], 0))
    return cov, [cov @ unit @ cov for unit in symmetric_units(ring(d))]


def factor(params, d):
    loadings, variances = params["loadings"], params["unique_variances"]
    cov = loadings @ loadings.T + np.diag(variances)
    halves = [np.outer(unit, column) for unit in np.eye(d) for column in loadings.T]
    # A variance at its boundary may well have a gradient, which points out of the model.
    inside = variances * np.diag(np.linalg.inv(cov)) > 1e-3
    return cov, [half + half.T for half in halves] + [np.diag(unit) for unit in np.eye(d)[inside]]


@dataclasses.dataclass(frozen=True)
class Family:
    model: Callable  # of d and the mean
    plain: Callable  # of fit.params and d
    mixed_units: bool = True  # whether each column may change its unit by itself
    exchangeable: bool = False  # whether the columns may be shuffled; all may be reversed
    widths: tuple = (3, 4, 6, 9)


def plainly(name, **options):
    return lambda d, mean: getattr(mvn.models, name)(mean=mean, **options)


def own_model(d, mean):
    """Heterogeneous compound symmetry once more, as a user would write it."""

    def build(params):
        sd, rho = jnp.exp(params["log_sd"]), valid_rho(jnp.exp(params["log_ratio"]), d)
        return params["mean"], sd[:, None] * jnp.where(lags(d) == 0, 1, rho) * sd

    return mvn.Model(build, {"mean": np.zeros(d), "log_sd": np.zeros(d), "log_ratio": 0.0})


def valid_rho(ratio, d):
    """From the ratio of the two eigenvalues of the correlations."""
    return (ratio - 1) / (ratio + d - 1)


def own(params, d):
    rho = valid_rho(np.exp(params["log_ratio"]), d)
    return compound_symmetry({"variances": np.exp(2 * params["log_sd"]), "rho": rho}, d)


WIDE = (3, 4, 6, 9, 52)
FAMILIES = {
    "unstructured": Family(plainly("unstructured"), unstructured, True, True, (1, 2, 3, 5, 9, 17)),
    "diagonal": Family(plainly("diagonal"), independent, True, True, WIDE),
    "isotropic": Family(plainly("isotropic"), independent, False, True, WIDE),
    "compound symmetry": Family(plainly("compound_symmetry"), compound_symmetry, False, True, WIDE),
    "heterogeneous compound symmetry": Family(
        plainly("compound_symmetry", heterogeneous=True), compound_symmetry, True, True
    ),
    "own": Family(own_model, own, True, True, (3, 4, 6)),
    "ar1": Family(plainly("ar1"), ar1, False, False, WIDE),
    "heterogeneous ar1": Family(plainly("ar1", heterogeneous=True), ar1),
    "toeplitz": Family(plainly("toeplitz"), toeplitz, False),
    "kronecker": Family(
        lambda d, mean: mvn.models.kronecker(*sides(d), mean=mean), kronecker, False,
        widths=(4, 6, 12),
    ),
    "graphical": Family(lambda d, mean: mvn.models.graphical(ring(d), mean=mean), graphical),
    "factor": Family(
        lambda d, mean: mvn.models.factor(1 + (d > 6), mean=mean), factor, True, True, (4, 6, 9, 52)
    ),
}  # fmt: skip
