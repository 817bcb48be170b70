"""A covariance given as a matrix, or as its inverse."""

import jax
import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import batches, linalg
from mvn_jax._kernels.forms import Pooled, Sums
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.types import Array, pytree
from mvn_jax.covariance._base import (
    Cholesky,
    Indices,
    Rows,
    Structure,
    Terms,
    check_dense_size,
)


@pytree
class Dense(Structure):
    """Its `terms` go through the inverse, whose derivatives are the cheapest."""

    matrix: Float[Array, "*batch d d"]

    ranks = (2,)

    def dense(self) -> Array:
        return self.matrix

    def scale_tril(self) -> Array:
        return linalg.cholesky((self.matrix + self.matrix.mT) / 2)

    def prepared(self) -> Structure:
        return self if self.batch_shape else Cholesky(self.scale_tril())

    def terms(self, residuals: Rows) -> Terms:
        if self.batch_shape:
            return batches.of_matrices(self.matrix, residuals)
        inverse, log_det = invert(self.matrix)
        return log_det, (self._solve(constant(inverse), residuals) * residuals).sum(axis=-1)

    def pooled(self, rows: Pooled) -> Sums | None:
        """For a few long rows, as of a Gaussian process, with no product of two large matrices."""
        if 4 * len(rows.values) > self.width:
            return None
        log_det, distances = self.terms(rows.residuals())
        return rows.n * self.width, rows.n * log_det, rows.weights @ distances

    def solve(self, rows: Rows) -> Rows:
        return self._solve(invert(constant(self.matrix))[0], rows)

    def take(self, kept: Indices) -> Structure:
        return Dense(self.matrix[..., kept, :][..., kept])

    def _solve(self, inverse: Array, rows: Rows) -> Rows:
        """Its derivatives cost d^2 for each row. Those of the inverse cost d^3, and more digits."""
        if namespace(self, rows) is not jax.numpy:
            return linalg.rows_times(rows, inverse)
        symmetric = (self.matrix + self.matrix.mT) / 2
        shape = jax.numpy.broadcast_shapes(rows.shape, inverse.shape[:-1])
        right = jax.numpy.broadcast_to(rows, shape).astype(inverse.dtype)
        return jax.lax.custom_linear_solve(
            lambda rows: linalg.rows_times(rows, symmetric),
            control.varying_like(right, inverse),
            lambda _, rows: linalg.rows_times(rows, inverse),
            symmetric=True,
        )


@pytree
class Precision(Structure):
    """The covariance whose inverse this is."""

    inverse: Float[Array, "*batch d d"]

    ranks = (2,)

    def dense(self) -> Array:
        return invert(self.inverse)[0]

    def scale_tril(self) -> Array:
        # Factoring with the axes reversed gives S^-1 = U U^T with U upper, and L = U^-T.
        backward = ((self.inverse + self.inverse.mT) / 2)[..., ::-1, ::-1]
        return linalg.invert_lower(linalg.cholesky(backward)[..., ::-1, ::-1].mT)

    def prepared(self) -> Structure:
        return self if self.batch_shape else Cholesky(self.scale_tril())

    def terms(self, residuals: Rows) -> Terms:
        distances = (linalg.rows_times(residuals, self.inverse) * residuals).sum(axis=-1)
        if not self.batch_shape:
            return -invert(self.inverse)[1], distances
        log_det, _ = batches.of_matrices(self.inverse, 0 * constant(self.inverse[..., 0]))
        return -log_det, distances

    def pooled(self, rows: Pooled) -> Sums:
        symmetric = (self.inverse + self.inverse.T) / 2
        distance = (symmetric * rows.scatter()).sum()
        return rows.n * self.width, -rows.n * invert(self.inverse)[1], distance

    def in_unit(self, unit: Array) -> Structure:
        return Precision(self.inverse * unit**2)

    def inverse_diagonal(self) -> Array:
        return linalg.diagonal(self.inverse)

    def solve(self, rows: Rows) -> Rows:
        return linalg.rows_times(rows, self.inverse)


class FromEntries(Structure):
    """A structure that can give the covariance of some columns without forming that of all."""

    def entries(self, kept: Indices) -> Array:
        raise NotImplementedError

    def dense(self) -> Array:
        return self.entries(np.arange(self.width))

    def take(self, kept: Indices) -> Structure:
        check_dense_size(len(kept), "a marginal distribution")
        return Dense(self.entries(kept))


def invert(matrix: Float[Array, "*batch d d"]) -> tuple[Array, Array]:
    """The inverse and the log-determinant of a positive-definite matrix."""
    symmetric = (matrix + matrix.mT) / 2
    return _differentiable(symmetric) if isinstance(matrix, jax.Array) else _invert(symmetric)


@plain_rules
def _invert(matrix: Array) -> tuple[Array, Array]:
    root = linalg.cholesky(matrix)
    inverse_root = linalg.invert_lower(root)
    return inverse_root.mT @ inverse_root, linalg.log_det_of_root(root)


_differentiable = jax.custom_jvp(_invert)


@_differentiable.defjvp
@plain_rules
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Terms, Terms]:
    inverse, log_det = _differentiable(*primals)
    (change,) = tangents
    return (inverse, log_det), (-inverse @ change @ inverse, (inverse * change).sum(axis=(-2, -1)))
