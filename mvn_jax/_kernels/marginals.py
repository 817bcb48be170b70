"""Marginal densities at d^3 operations for each row: quick to compile, or accurate at any cost."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mvn_jax._kernels import batches, linalg, rounding
from mvn_jax._kernels.blocks import exceeds
from mvn_jax._kernels.forms import Block, Form, Sums
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Matrix, Scalar, pytree

Table = Float[Array, "n d"]
Mask = Bool[Array, "n d"]
Terms = tuple[Float[Array, " n"], Float[Array, " n"]]  # log det S_oo and r_o^T S_oo^-1 r_o

_LITTLE_WORK = 2**24  # n d^3: some milliseconds, where the quicker form takes a second to compile


def are_few(n: int, d: int) -> bool:
    return not exceeds(n * d**3, _LITTLE_WORK)


def is_squarable(scale_tril: Matrix) -> Scalar:
    """Whether the covariance and its inverse keep enough of the factor's digits."""
    root = constant(scale_tril)
    growth = rounding.amplification(root, linalg.row_norms(root))
    return growth < rounding.squaring_limit(root.dtype)


@pytree
class Padded(Form):
    """The gaps become independent columns of variance one, which add nothing to either term."""

    corr: Float[Array, "*batch d d"]  # S in units of `spread`, where no derivative overflows
    spread: Float[Array, "*batch d"]
    invalid: Float[Array, "*batch"]  # zero, or NaN if S is no covariance, whatever the mask hides

    @classmethod
    def of(cls, cov: Float[Array, "*batch d d"], invalid: Float[Array, "*batch"]) -> "Padded":
        spread = linalg.diagonal(constant(cov)) ** 0.5
        return cls(cov * (1 / spread[..., :, None]) * (1 / spread[..., None, :]), spread, invalid)

    @property
    def values_per_row(self) -> int:
        return 4 * (self.corr.shape[-1] + 1) ** 2

    @property
    def cached_rows(self) -> int:
        return max(super().cached_rows, 256)

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        xp, both = namespace(self, mask), mask[..., :, None] & mask[..., None, :]
        padded = xp.where(both, self.corr, np.eye(mask.shape[-1], dtype=bool))
        log_det, distance = batches.of_matrices(padded, residuals * (1 / self.spread))
        of_units = 2 * (mask * xp.log(self.spread)).sum(axis=-1)
        return log_det + of_units + self.invalid, distance

    def summed(self, block: Block) -> Sums:
        """Without the cells of weight zero that are so far out that a derivative would overflow."""
        if block.weights is None:
            return super().summed(block)
        is_far = ~jnp.isfinite((block.table / self.spread) ** 4)
        table = jnp.where(is_far & (block.weights == 0)[:, None], 0, block.table)
        return super().summed(dataclasses.replace(block, table=table))


@pytree
class ByFactor(Form):
    """Put each row's observed columns first, and make the factor triangular again."""

    scale_tril: Float[Array, "*n d d"]

    @property
    def values_per_row(self) -> int:
        return 6 * (self.scale_tril.shape[-1] + 1) ** 2

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        xp, (root, z, seen, _) = namespace(self, residuals), self._whiten(residuals, mask)
        logs = xp.log(linalg.diagonal(root))
        invalid = 0 * logs[:, 0]  # NaN even where the mask hides it
        return 2 * (seen * logs).sum(axis=1) + invalid, linalg.squared_norms(z)

    def conditional(self, residuals: Table, mask: Mask) -> tuple[Table, Table]:
        xp, (root, z, seen, order) = namespace(self, residuals), self._whiten(residuals, mask)
        in_order = (linalg.rows_times(z, root.mT), linalg.squared_norms(root * ~seen[:, None]))
        back = xp.argsort(order, axis=1)
        filled, variances = (xp.take_along_axis(part, back, axis=1) for part in in_order)
        return filled, variances

    def _whiten(self, residuals: Table, mask: Mask) -> tuple[Array, ...]:
        xp = namespace(self, residuals)
        order = xp.argsort(~mask, axis=1, stable=True)
        residuals, seen = (xp.take_along_axis(part, order, axis=1) for part in (residuals, mask))
        factors = xp.broadcast_to(self.scale_tril, (*order.shape, order.shape[1]))
        root = linalg.triangular_root(xp.take_along_axis(factors, order[..., None], axis=1).mT)
        return root, xp.where(seen, linalg.whiten(root, residuals), 0), seen, order
