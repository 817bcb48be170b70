"""Rows with gaps under a covariance that cannot leave columns out, by way of its dense matrix.

There are three ways. `_Listing` is the quickest to run and `_Padded` the quickest to compile, and
both square the condition number of the Cholesky factor. `_ByFactor` is slow, and does not.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._kernels import batches, gaps, linalg, rounding
from mvn_jax._kernels.blocks import exceeds
from mvn_jax._kernels.forms import Block, Pace, Sums
from mvn_jax._kernels.widths import usual_widths
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, pytree
from mvn_jax.covariance._base import Marginalizing, Mask, Rows, Structure, Terms, check_dense_size
from mvn_jax.covariance._dense import Dense

_LITTLE_WORK = 2**24  # n d^3: some milliseconds, where the quicker way takes a second to compile
_FEWEST_PADDED_ROWS = 256  # in a block, as the rows are what its elimination is vectorized over


class Ways(NamedTuple):
    """A quick way over the rows, and perhaps a careful one for where that is not accurate."""

    quick: Structure
    careful: Structure | None = None
    is_accurate: Scalar | None = None

    def run(self, function: Callable[[Structure], PyTree]) -> PyTree:
        if self.careful is None:
            return function(self.quick)
        branches = [functools.partial(function, way) for way in (self.quick, self.careful)]
        return control.either(self.is_accurate, *branches)


def for_a_pass(covariance: Structure, n: int, widths: tuple[int, ...] | None) -> Ways:
    """For n rows under one matrix. Planned `widths` take the quick way at any conditioning."""
    if isinstance(covariance, Marginalizing):
        return Ways(covariance.prepared_for_gaps())
    check_dense_size(covariance.width, "a row with gaps")
    root, d, compiles = covariance.scale_tril(), covariance.width, namespace(covariance) is jnp
    if widths is not None:
        return Ways(_Listing.of(root, widths))
    are_few = compiles and not exceeds(n * d**3, _LITTLE_WORK)
    quick = _Padded.of(covariance) if are_few else _Listing.of(root, usual_widths(d, compiles))
    if not isinstance(covariance, Dense):
        return Ways(quick, _ByFactor(root), _is_squarable(root))
    # It has no factor that would keep more digits than its own submatrices do.
    return Ways(quick) if are_few else Ways(quick, _Padded.of(covariance), _is_squarable(root))


def for_a_batch(covariance: Structure) -> Marginalizing:
    """For rows and matrices whose batch axes broadcast in any way."""
    if isinstance(covariance, Marginalizing):
        return covariance
    check_dense_size(covariance.width, "a row with gaps")
    return _Padded.of(covariance)


def for_filling(covariance: Structure, compiles: bool) -> Ways:
    """Ways whose `conditional` is that of this covariance."""
    check_dense_size(covariance.width, "filling gaps")
    root = covariance.scale_tril()
    if covariance.batch_shape:
        return Ways(_ByFactor(root))
    quick = _Listing.of(root, usual_widths(covariance.width, compiles, sides=1))
    return Ways(quick, _ByFactor(root), _is_squarable(root))


def _is_squarable(scale_tril: Matrix) -> Scalar:
    """Whether the covariance and its inverse keep enough of the factor's digits."""
    root = constant(scale_tril)
    growth = rounding.amplification(root, linalg.row_norms(root))
    return growth < rounding.squaring_limit(root.dtype)


@pytree
class _Listing(Marginalizing):
    """The tuned kernel, which inverts a submatrix of at most d / 2 listed columns for each row."""

    kernel: gaps.Listed

    @classmethod
    def of(cls, scale_tril: Matrix, widths: tuple[int, ...]) -> "_Listing":
        spread = constant(linalg.row_norms(scale_tril))
        root = scale_tril / spread[:, None]  # in standard units, derivatives cannot overflow
        corr = linalg.times_transpose(root)
        inverse = linalg.times_transpose(linalg.invert_lower(root).T)
        return cls(gaps.Listed.of(corr, inverse, linalg.log_det_of_root(root), spread, widths))

    @property
    def pace(self) -> Pace:
        kernel = self.kernel
        return Pace(kernel.values_per_row, kernel.cached_rows, kernel.efforts, kernel.effort)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        assert mask is not None
        return self.kernel.terms(residuals, mask)

    def summed(self, block: Block) -> Sums:
        return self.kernel.summed(block)

    def conditional(self, residuals: Rows, mask: Mask) -> tuple[Rows, Rows]:
        return self.kernel.conditional(residuals, mask)


@pytree
class _Padded(Marginalizing):
    """The gaps become independent columns of variance one, which add nothing to either term."""

    corr: Float[Array, "*batch d d"]  # S in units of `spread`, where no derivative overflows
    spread: Float[Array, "*batch d"]
    invalid: Float[Array, "*batch"]  # zero, or NaN if S is no covariance, whatever the mask hides

    @classmethod
    def of(cls, covariance: Structure) -> "_Padded":
        invalid = 0 * constant(linalg.log_det_of_root(covariance.scale_tril()))
        spread = constant(covariance.diagonal()) ** 0.5
        corr = covariance.dense() * (1 / spread[..., :, None]) * (1 / spread[..., None, :])
        return cls(corr, spread, invalid)

    @property
    def pace(self) -> Pace:
        return Pace.of(4 * (len(self.spread) + 1) ** 2, fewest_rows=_FEWEST_PADDED_ROWS)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        assert mask is not None
        xp, both = namespace(self, mask), mask[..., :, None] & mask[..., None, :]
        padded = xp.where(both, self.corr, np.eye(mask.shape[-1], dtype=bool))
        log_det, distance = batches.of_matrices(padded, residuals * (1 / self.spread))
        of_units = 2 * (mask * xp.log(self.spread)).sum(axis=-1)
        return log_det + of_units + self.invalid, distance

    def summed(self, block: Block) -> Sums:
        """Each row has a gradient before it has a weight, and 0 x infinity would spoil the sum."""
        if block.weights is not None:
            may_overflow = ~jnp.isfinite(constant(block.table / self.spread) ** 4)
            is_void = (block.weights[:, None] == 0) & may_overflow
            block = dataclasses.replace(block, table=jnp.where(is_void, 0, block.table))
        return super().summed(block)


class _Reordered(NamedTuple):
    """For each row, with its observed columns first."""

    order: Array
    seen: Mask
    root: Float[Array, "n d d"]
    whitened: Rows


@pytree
class _ByFactor(Marginalizing):
    """Put each row's observed columns first, and make the factor triangular again."""

    factor: Float[Array, "*n d d"]

    @property
    def pace(self) -> Pace:
        return Pace.of(6 * (self.factor.shape[-1] + 1) ** 2)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        assert mask is not None
        _, seen, root, whitened = self._reordered(residuals, mask)
        logs = namespace(root).log(linalg.diagonal(root))
        invalid = 0 * logs[:, 0]  # NaN even where the mask hides it
        return 2 * (seen * logs).sum(axis=1) + invalid, linalg.squared_norms(whitened)

    def conditional(self, residuals: Rows, mask: Mask) -> tuple[Rows, Rows]:
        xp = namespace(self, residuals)
        order, seen, root, whitened = self._reordered(residuals, mask)
        filled = linalg.rows_times(whitened, root.mT)
        variances = linalg.squared_norms(root * ~seen[:, None])
        back = xp.argsort(order, axis=1)
        return xp.take_along_axis(filled, back, axis=1), xp.take_along_axis(variances, back, axis=1)

    def _reordered(self, residuals: Rows, mask: Mask) -> _Reordered:
        xp = namespace(self, residuals)
        order = xp.argsort(~mask, axis=1, stable=True)
        residuals, seen = (xp.take_along_axis(part, order, axis=1) for part in (residuals, mask))
        factors = xp.broadcast_to(self.factor, (*order.shape, order.shape[1]))
        root = linalg.triangular_root(xp.take_along_axis(factors, order[..., None], axis=1).mT)
        return _Reordered(order, seen, root, xp.where(seen, linalg.whiten(root, residuals), 0))
