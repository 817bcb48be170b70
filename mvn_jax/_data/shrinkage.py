"""Shrinkage: the log-likelihood, mixed with that of made-up rows of the covariance t I.

With the strength s, and t the average variance of the columns, the objective is

    (1 - s) l - s n / 2 (log det S + t tr S^-1)

For complete rows with the sample covariance C, its maximum over all S is (1 - s) C + s t I.
"""

import jax
import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import cross, observed_weight, unpadded
from mvn_jax._kernels import linalg, triangular
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.programs import in_place, numpy_or_program
from mvn_jax._runtime.threads import serial_unless_large
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, Vector, pytree
from mvn_jax.covariance import Structure

_QR_BLOCK = 32


@pytree
class Shrinkage:
    strength: Scalar
    target: Scalar  # t
    n: Scalar

    def __call__(self, log_likelihood: Scalar, covariance: Structure) -> Scalar:
        log_det, _ = covariance.terms(np.zeros(covariance.width, self.target.dtype))
        # In the data's own units, the derivatives of 1 / variance could leave float32's range.
        unit = constant(self.target) ** 0.5
        trace = self.target / unit**2 * covariance.in_unit(unit).inverse_diagonal().sum()
        penalty = self.n / 2 * (log_det + trace)
        return (1 - self.strength) * log_likelihood - self.strength * penalty


@numpy_or_program
def average_variance(data: Data) -> Scalar:
    """Of the columns, each over its observed cells. The rows are centred, so nothing cancels."""
    data = unpadded(data)
    xp, shares = namespace(data), (data.weights / data.n)[:, None]
    share = 1 if data.mask is None else observed_weight(shares[:, 0], data.mask)
    share = xp.where(share > 0, share, 1).astype(shares.dtype)
    mean = cross(shares * data.ones, data.values)[0] / share
    return (cross(shares, data.values**2)[0] / share - mean**2).mean()


@numpy_or_program
def oas_strength(rows: Float[Array, "m d"], shares: Float[Array, " m"], n: Scalar) -> Scalar:
    """The oracle approximating strength of Chen, Wiesel, Eldar and Hero, as scikit-learn has it.

    The covariance C of the n observations is the sum of share * row row^T.
    """
    xp, (m, d) = namespace(rows, shares, n), rows.shape
    variance = shares @ linalg.squared_norms(rows) / d
    rows = rows / xp.sqrt(xp.where(variance > 0, variance, 1))  # which makes t one
    if m < d:  # then the products of the rows are the smaller matrix with the same tr C^2
        squares = shares @ (rows @ rows.T) ** 2 @ shares
    else:
        squares = (cross(shares[:, None] * rows, rows) ** 2).sum()
    above, below = squares / d**2 + 1, (n + 1) * (squares / d**2 - 1 / d)
    return above / xp.maximum(above, below)


@in_place
def shrunk_root(root: Matrix, strength: Scalar, remainder: Matrix | float = 0.0) -> Matrix:
    """The Cholesky factor of (1 - s) C + s t I, from the root and the remainder of a `Summary`."""
    xp = namespace(root, strength)
    strength = xp.asarray(strength, root.dtype)
    return _by_qr(root, strength) if xp is np else _differentiable(root, strength, remainder)


def shrunk_spread(spread: Vector, term: Shrinkage) -> Vector:
    strength, target = constant((term.strength, term.target))
    return namespace(spread, term).sqrt((1 - strength) * spread**2 + strength * target)


def _by_qr(root: Matrix, strength: Scalar) -> Matrix:
    """Forming the sum would lose twice the digits, which matters for a weak strength."""
    xp, d = namespace(root, strength), len(root)
    made_up = xp.sqrt(strength * linalg.squared_norms(root).mean()) * xp.eye(d, dtype=root.dtype)
    kept = (1 - strength) ** 0.5 * root.T
    if xp is not np:
        return linalg.triangular_root(xp.concatenate([kept, made_up]))
    with serial_unless_large(root.size):  # LAPACK's QR of two triangles takes a fifth of the work
        upper, *_ = lapack.get_lapack_funcs("tpqrt", [root])(d, min(d, _QR_BLOCK), kept, made_up)
    return upper.T * np.where(np.diag(upper) < 0, -1, 1).astype(root.dtype)


def _formed(root: Matrix, strength: Scalar, remainder: Matrix) -> Matrix:
    cov = root @ root.T + remainder
    target = linalg.diagonal(cov).mean() * np.eye(len(root), dtype=root.dtype)
    return (1 - strength) * cov + strength * target


@jax.custom_jvp
def _differentiable(root: Matrix, strength: Scalar, remainder: Matrix) -> Matrix:
    return _by_qr(root, strength)


@_differentiable.defjvp
@plain_rules
def _shrunk_root_jvp(primals: PyTree, tangents: PyTree) -> tuple[Matrix, Matrix]:
    """Through the sum itself, as the square root of the strength has no slope at zero."""
    factor, (_, change) = _differentiable(*primals), jax.jvp(_formed, primals, tangents)
    return factor, triangular.cholesky_change(factor, change)
