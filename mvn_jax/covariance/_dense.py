"""A covariance given as a matrix, or as its inverse."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Float

from mvn_jax._data.likelihood import Pooled, log_density
from mvn_jax._kernels import batches, gaps, linalg, marginals
from mvn_jax._kernels.forms import Either, Form
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace, plain_rules
from mvn_jax._runtime.types import Array, pytree
from mvn_jax.covariance._base import (
    Cholesky,
    Indices,
    Mask,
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

    def factored(self) -> Structure:
        return self if self.batch_shape else Cholesky(self.scale_tril())

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        if mask is not None:
            return super().terms(residuals, mask)
        if self.batch_shape:
            return batches.of_matrices(self.matrix, residuals)
        inverse, log_det = invert(self.matrix)
        return log_det, (self._solve(constant(inverse), residuals) * residuals).sum(axis=-1)

    def pooled_total(self, residuals: Pooled) -> Array | None:
        """For a few long rows, as of a Gaussian process, with no product of two large matrices."""
        data = residuals.data
        if self.batch_shape or 4 * len(data.values) > self.width:
            return None
        log_det, distances = self.terms(data.values - data.ones * residuals.mean)
        return log_density(data.n * self.width, data.n * log_det, data.weights @ distances)

    def form(self) -> Form:
        return _Inverse(*_inverse_and_log_det(self.matrix))

    def form_with_gaps(self, n: int, widths: Sequence[int] | None) -> Form:
        """It has no factor that would keep more digits than its own submatrices do."""
        quick = self._quick_form(n) if widths is None else self.listed(widths)
        if widths is not None or isinstance(quick, marginals.Padded):
            return quick
        return Either(marginals.is_squarable(self.scale_tril()), quick, self._padded())

    def listed(self, widths: Sequence[int]) -> gaps.Listed:
        spread = constant(self.diagonal()) ** 0.5
        corr = (self.matrix + self.matrix.T) / (2 * spread[:, None] * spread)
        return gaps.Listed.of(corr, *_inverse_and_log_det(corr), spread, widths)

    def solve(self, rows: Rows) -> Rows:
        return self._solve(invert(constant(self.matrix))[0], rows)

    def _solve(self, inverse: Array, rows: Rows) -> Rows:
        """Its derivatives cost d^2 for each row. Those of the inverse cost d^3, and more digits."""
        if namespace(self, rows) is not jax.numpy:
            return linalg.rows_times(rows, inverse)
        symmetric = (self.matrix + self.matrix.mT) / 2
        shape = jax.numpy.broadcast_shapes(rows.shape, inverse.shape[:-1])
        return jax.lax.custom_linear_solve(
            lambda rows: linalg.rows_times(rows, symmetric),
            control.varying_like(
                jax.numpy.broadcast_to(rows, shape).astype(inverse.dtype), inverse
            ),
            lambda _, rows: linalg.rows_times(rows, inverse),
            symmetric=True,
        )


@pytree
class Precision(Structure):
    inverse: Float[Array, "*batch d d"]

    ranks = (2,)

    def dense(self) -> Array:
        return invert(self.inverse)[0]

    def scale_tril(self) -> Array:
        # Factoring with the axes reversed gives S^-1 = U U^T with U upper, and L = U^-T.
        backward = ((self.inverse + self.inverse.mT) / 2)[..., ::-1, ::-1]
        return linalg.invert_lower(linalg.cholesky(backward)[..., ::-1, ::-1].mT)

    def factored(self) -> Structure:
        return Cholesky(self.scale_tril())

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        if mask is not None:
            return super().terms(residuals, mask)
        return self.form().terms(residuals, None)

    def form(self) -> Form:
        return _Inverse(self.inverse, -invert(self.inverse)[1])

    def pooled_total(self, residuals: Pooled) -> Array | None:
        if self.batch_shape:
            return None
        n, symmetric = residuals.data.n, (self.inverse + self.inverse.T) / 2
        distance = (symmetric * residuals.scatter()).sum()
        return log_density(n * self.width, -n * invert(self.inverse)[1], distance)

    def inverse_diagonal(self) -> Array:
        return linalg.diagonal(self.inverse)

    def solve(self, rows: Rows) -> Rows:
        return linalg.rows_times(rows, self.inverse)


class FromEntries(Structure):
    """A structure that can give the covariance of some columns without forming that of all."""

    def entries(self, kept: Indices) -> Array:
        raise NotImplementedError

    def dense(self) -> Array:
        return self.entries(namespace().arange(self.width))

    def take(self, kept: Indices) -> Structure:
        check_dense_size(len(kept), "a marginal distribution")
        return Dense(self.entries(kept))


@pytree
class _Inverse(Structure):
    inverse: Float[Array, "*batch d d"]
    log_determinant: Array

    ranks = (2, 0)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        pull = linalg.rows_times(residuals, self.inverse)
        return self.log_determinant, (pull * residuals).sum(axis=-1)


def _inverse_and_log_det(matrix: Array) -> tuple[Array, Array]:
    """As `invert`, for sums over rows, with derivatives through the Cholesky factor.

    Those cost more. But the rounding of K dS K grows with the condition number to the power 1.5.
    """
    return _invert((matrix + matrix.mT) / 2)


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
def _invert_jvp(primals: Any, tangents: Any) -> Any:
    (inverse, _), (change,) = both = _differentiable(*primals), tangents
    return both[0], (-inverse @ change @ inverse, (inverse * change).sum(axis=(-2, -1)))
