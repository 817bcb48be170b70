"""Condition a dense covariance S on the observed entries o of each row, which has the gaps g.

With few gaps the precision K is quickest, as only K_gg has to be inverted:

    the gaps have mean -K_gg^-1 (K r)_g and covariance K_gg^-1,   det S_oo = det S det K_gg

With few observed entries it is S_oo that is small. So a row needs the inverse of at most d / 2
listed columns. Both ways square the condition number of the Cholesky factor, and `ByFactor`, which
is slow, does not.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mvn_jax._kernels import control, linalg, lists, rounding
from mvn_jax._kernels.forms import Block, Form, Sums, count_by_row, weighted_scatter
from mvn_jax._kernels.gradients import with_gradient
from mvn_jax._kernels.modes import constant, namespace
from mvn_jax._kernels.widths import BLOCK_ROWS
from mvn_jax._kernels.widths import plan as plan
from mvn_jax._types import Array, Matrix, PyTree, Scalar, Vector, pytree, static

Table = Float[Array, "n d"]
Mask = Bool[Array, "n d"]
Terms = tuple[Float[Array, " n"], Float[Array, " n"]]  # log det S_oo and r_o^T S_oo^-1 r_o


_FEW_ROWS_WORK = 2**22  # n d^3, up to which lists would take longer to compile than they save


def are_few(n: int, d: int) -> bool:
    return not jax.export.is_symbolic_dim(n) and n * d**3 <= _FEW_ROWS_WORK


def is_squarable(scale_tril: Matrix) -> Scalar:
    """Whether the covariance and its inverse keep enough of the factor's digits."""
    root = constant(scale_tril)
    growth = rounding.amplification(root, linalg.row_norms(root))
    return growth < rounding.squaring_limit(root.dtype)


@pytree
class Listed(Form):
    """Inverts a submatrix of K or of S for each row. A block takes the least width that it can."""

    matrices: Float[Array, "sides d d"]  # K and perhaps S, in units of `spread`
    padded: Float[Array, " cells"]  # the same, each continued by the identity, and flat
    spread: Vector
    log_det: Scalar  # of S in those units
    widths: tuple[int, ...] = static()

    @classmethod
    def of(cls, cov: Matrix, inverse: Matrix, log_det: Scalar, spread: Vector, widths: Any) -> Any:
        """If the widths are negative, a row lists its observed columns where those are fewer."""
        xp, most = namespace(cov), abs(widths[-1])
        matrices = xp.stack([inverse, cov] if widths[-1] < 0 else [inverse])
        identity = np.diag(np.arange(len(cov) + most) >= len(cov)).astype(cov.dtype)
        padded = xp.pad(matrices, ((0, 0), (0, most), (0, most))) + identity
        return cls(matrices, padded.ravel(), spread, log_det, tuple(map(abs, widths)))

    @property
    def values_per_row(self) -> int:
        return 2 * self.widths[-1] ** 2 + 6 * len(self.spread)

    @property
    def cached_rows(self) -> int:
        return BLOCK_ROWS

    @property
    def efforts(self) -> int:
        return len(self.widths)

    def effort(self, mask: Mask) -> Array:
        return self._width_for(self.sides(mask)[1])

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        def finish(_: Any, columns: Array, places: Array, *system: Array) -> Terms:
            log_det, distance = lists.terms(*system)
            return self.in_own_units(log_det, columns, mask), distance

        xp, rows = namespace(self, residuals), residuals / self.spread
        log_det, distance = self.eliminate(finish, rows, mask)
        with_gaps = (rows @ self.matrices[0] * rows).sum(axis=1)
        return log_det, xp.where(self.sides(mask)[0], with_gaps - distance, distance)

    def summed(self, block: Block) -> Sums:
        return block.sum(count_by_row(block.mask)), 0, _summed(self, block)

    def conditional(self, residuals: Table, mask: Mask) -> tuple[Table, Table]:
        """The residuals with their gaps filled, and the variances of those. It lists only gaps."""
        xp, rows = namespace(self, residuals), residuals / self.spread

        def fill(_: Any, columns: Array, places: Array, *system: Array) -> tuple[Table, Table]:
            solved = lists.solve(*system)
            variances = lists.scatter(xp.zeros_like(rows), columns, solved.inverse_diagonal())
            return lists.scatter(rows, columns, solved.solution), variances

        filled, variances = self.eliminate(fill, rows, mask)
        return filled * self.spread, variances * self.spread**2

    def sides(self, mask: Mask) -> tuple[Bool[Array, " n"], Array]:
        """Whether each row lists its gaps, and the length of its list. An empty row lists none."""
        d, observed = mask.shape[1], count_by_row(mask)
        of_gaps = 2 * observed >= (d if len(self.matrices) == 2 else 1)
        return of_gaps, namespace(mask).where(of_gaps, d - observed, observed)

    def in_own_units(self, log_det: Array, columns: Array, mask: Mask) -> Array:
        """log det S_oo, from that of the listed submatrix."""
        xp = namespace(self, columns)
        logs = 2 * xp.log(self.spread)
        listed = lists.take(xp.pad(logs, (0, len(columns))), columns).sum(axis=0)
        whole = self.log_det + logs.sum()
        return log_det + xp.where(self.sides(mask)[0], whole - listed, listed + 0 * whole)

    def _width_for(self, lengths: Array) -> Array:
        return sum((lengths > width for width in self.widths[:-1]), 0 * lengths)

    def eliminate(self, finish: Callable[..., PyTree], rows: Table, mask: Mask) -> PyTree:
        """`finish(longest, columns, places in padded, submatrices, right-hand sides)`."""
        xp, (of_gaps, lengths) = namespace(self, rows, mask), self.sides(mask)
        longest, stride = lengths.max(initial=0), len(self.spread) + self.widths[-1]
        pull = rows @ self.matrices[0]

        def with_width(width: int, columns: Array) -> PyTree:
            columns = columns[:width]
            places, right = lists.pairs(columns, stride), -lists.gather(pull, columns)
            if len(self.matrices) == 2:
                places += ~of_gaps * np.int32(stride**2)
                right = xp.where(of_gaps, right, lists.gather(rows, columns))
            return finish(longest, columns, places, lists.take(self.padded, places), right)

        chosen = xp.asarray(mask ^ of_gaps[:, None])
        if xp is np:
            return with_width(max(longest, 1), lists.first_columns(chosen, max(longest, 1), 0))
        longest = control.batch_max(longest)
        branches = [functools.partial(with_width, width) for width in self.widths]
        columns = lists.first_columns(chosen, self.widths[-1], longest)
        return control.switch(self._width_for(longest), branches, columns)


@with_gradient
def _summed(moving: PyTree, form: Listed, block: Block) -> tuple[Array, PyTree]:
    """The sum of both terms. The filled gaps minimize the distance, so their change does not enter.

    With v the filled row, or else S_oo^-1 r, the distance is v^T K v, or else v^T S v.
    """
    rows, (sides, d, _) = block.residuals() / form.spread, form.matrices.shape
    weights = block.weights if block.weights is not None else jnp.ones_like(rows[:, 0])

    def finish(longest: Any, columns: Array, places: Array, *system: Array) -> PyTree:
        solved = lists.solve(*system, longest if block.forward_only else None)
        inverses = lists.add_at(len(form.padded), places, weights * solved.inverse)
        log_dets = form.in_own_units(solved.log_det, columns, block.mask)
        return lists.scatter(rows, columns, solved.solution), log_dets, inverses

    v, log_dets, inverses = form.eliminate(finish, rows, block.mask)
    of_gaps = form.sides(block.mask)[0]
    by_side = [weights * of_gaps, weights * ~of_gaps][:sides]
    scatters = jnp.stack([weighted_scatter(v, part) for part in by_side])
    lower = inverses.reshape(sides, d + form.widths[-1], -1)[:, :d, :d]
    in_matrices = np.int8([1, -1])[:sides, None, None] * scatters + lower + jnp.tril(lower, -1).mT
    in_shift = by_side[0] @ v @ form.matrices[0] + sum(part @ v for part in by_side[1:])
    in_block = Block(None, -2 * in_shift / form.spread, None, None, block.forward_only)
    if moving[1].table or moving[1].weights:
        pull = jnp.where(of_gaps[:, None], v @ form.matrices[0], v)  # S_oo^-1 r
        in_block = dataclasses.replace(
            in_block,
            table=2 * weights[:, None] * pull / form.spread,
            weights=log_dets + (pull * rows).sum(axis=1),
        )
    in_form = Listed(in_matrices, None, None, by_side[0].sum(), form.widths)
    return weights @ log_dets + (form.matrices * scatters).sum(), (in_form, in_block)


@pytree
class Padded(Form):
    """The gaps become independent columns of variance one, which add nothing to either term."""

    cov: Float[Array, "*batch d d"]
    invalid: Float[
        Array, "*batch"
    ]  # zero, or NaN if S is not a covariance, whatever the mask hides

    @property
    def values_per_row(self) -> int:
        return 3 * self.cov.shape[-1] ** 2

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        xp, both = namespace(self, mask), mask[..., :, None] & mask[..., None, :]
        root = linalg.cholesky(xp.where(both, self.cov, np.eye(mask.shape[-1], dtype=bool)))
        distance = linalg.squared_norms(linalg.whiten(root, residuals))
        return linalg.log_det_of_root(root) + self.invalid, distance


@pytree
class ByFactor(Form):
    """Put each row's observed columns first, and make the factor triangular again."""

    scale_tril: Float[Array, "*n d d"]

    @property
    def values_per_row(self) -> int:
        return 4 * self.scale_tril.size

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
