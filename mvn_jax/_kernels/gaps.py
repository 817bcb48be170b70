"""Condition a dense covariance S on the observed entries o of each row, which has the gaps g.

With few gaps the precision K is quickest, as only K_gg has to be inverted:

    the gaps have mean -K_gg^-1 (K r)_g and covariance K_gg^-1,   det S_oo = det S det K_gg

With few observed entries it is S_oo that is small. So a row needs the inverse of at most d / 2
listed columns. Both ways square the condition number of the Cholesky factor; `covariance/_gaps.py`
has a slower way that does not.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mvn_jax._kernels import lists
from mvn_jax._kernels.forms import Block, Sums, weighted_scatter
from mvn_jax._kernels.gradients import with_gradient
from mvn_jax._kernels.widths import block_rows
from mvn_jax._kernels.widths import plan as plan
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, Vector, pytree, static

Table = Float[Array, "n d"]
Mask = Bool[Array, "n d"]
Terms = tuple[Float[Array, " n"], Float[Array, " n"]]  # log det S_oo and r_o^T S_oo^-1 r_o


class _System(NamedTuple):
    """The equations of each row, in standard units. Their solution, added to `rows`, is v."""

    choice: lists.Choice
    places: Array  # of the matrix in `Listed.padded`
    matrix: lists.Packed
    right: Float[Array, "width n"]
    rows: Float[Array, "d n"]


@pytree
class Listed:
    """Inverts a submatrix of K or of S for each row. A block takes the least width that it can."""

    matrices: Float[Array, "sides d d"]  # K and perhaps S, in units of `spread`
    padded: Float[Array, " cells"]  # the same, each continued by the identity, and flat
    spread: Vector
    logs: Float[Array, " columns"]  # of the variances, continued by zeros
    log_det: Scalar  # of S in its own units
    widths: tuple[int, ...] = static()

    @classmethod
    def of(
        cls, cov: Matrix, inverse: Matrix, log_det: Scalar, spread: Vector, widths: tuple[int, ...]
    ) -> Self:
        """If the widths are negative, a row lists its observed columns where those are fewer."""
        xp, most = namespace(cov), abs(widths[-1])
        matrices = xp.stack([inverse, cov] if widths[-1] < 0 else [inverse])
        identity = np.diag(np.arange(len(cov) + most) >= len(cov)).astype(cov.dtype)
        padded = xp.pad(matrices, ((0, 0), (0, most), (0, most))) + identity
        logs, widths = xp.pad(2 * xp.log(spread), (0, most)), tuple(map(abs, widths))
        return cls(matrices, padded.ravel(), spread, logs, log_det + logs.sum(), widths)

    @property
    def values_per_row(self) -> int:
        return 2 * (self.widths[-1] + 2) ** 2 + 4 * len(self.spread)

    @property
    def cached_rows(self) -> int:
        return block_rows(self.widths[0], len(self.spread))

    @property
    def efforts(self) -> int:
        return len(self.widths)

    def effort(self, mask: Mask) -> Array:
        return self._width_for(lists.lengths(mask, len(self.matrices))[1])

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        def finish(system: _System) -> Terms:
            log_det, distance = lists.terms(system.matrix, system.right, system.choice.longest)
            return self.in_own_units(log_det, system.choice), distance

        (log_det, distance), of_gaps, pull = self.eliminate(finish, residuals, None, mask)
        with_gaps = ((residuals / self.spread).T * pull).sum(axis=0)
        return log_det, namespace(pull).where(of_gaps, with_gaps - distance, distance)

    def summed(self, block: Block) -> Sums:
        assert block.mask is not None
        return block.sum(lists.count(block.mask)), 0, _summed(self, block)

    def conditional(self, residuals: Table, mask: Mask) -> tuple[Table, Table]:
        """The residuals with their gaps filled, and the variances of those. It lists only gaps."""

        def finish(system: _System) -> tuple[Table, Table]:
            _, longest, columns = system.choice
            solved = lists.solve(system.matrix, system.right, longest)
            zeros = namespace(system.rows).zeros_like(system.rows)
            variances = lists.scatter(zeros, columns, solved.inverse_diagonal())
            return lists.scatter(system.rows, columns, solved.solution), variances

        filled, variances = self.eliminate(finish, residuals, None, mask)[0]
        return filled.T * self.spread, variances.T * self.spread**2

    def eliminate(
        self, finish: Callable[..., PyTree], table: Table, shift: Vector | None, mask: Mask
    ) -> tuple[PyTree, Array, Array]:
        """`finish(system)` for the rows table - shift, which of them list gaps, and K table.

        What a gap holds does not matter to the result, so the shift may fall on it too.
        """
        xp, stride = namespace(self, table, mask), len(self.spread) + self.widths[-1]
        choice = lists.choose(xp.asarray(mask), len(self.matrices), self.widths[-1])
        table = lists.rows_last(table) * (1 / self.spread)[:, None]
        pull = self.matrices[0] @ table

        def with_width(width: int) -> PyTree:
            columns = choice.columns[:width]
            rows = table if shift is None else table - (shift / self.spread)[:, None]
            places, right = lists.pairs(columns, stride), -lists.gather(pull, columns)
            if shift is not None:
                right += lists.take_shared(
                    xp.pad(self.matrices[0] @ (shift / self.spread), (0, width)), columns
                )
            if len(self.matrices) == 2:
                places += ~choice.of_gaps * np.int32(stride**2)
                right = xp.where(choice.of_gaps, right, lists.gather(rows, columns))
                rows = choice.of_gaps * rows
            matrix = lists.take_shared(self.padded, places)
            return finish(_System(choice._replace(columns=columns), places, matrix, right, rows))

        if xp is np:
            return with_width(choice.longest), choice.of_gaps, pull
        branches = [functools.partial(with_width, width) for width in self.widths]
        return control.switch(self._width_for(choice.longest), branches), choice.of_gaps, pull

    def in_own_units(self, log_det: Array, choice: lists.Choice) -> Array:
        """log det S_oo, from that of the listed submatrix."""
        xp = namespace(log_det)
        listed, whole = lists.take(self.logs, choice.columns).sum(axis=0), self.log_det
        return log_det + xp.where(choice.of_gaps, whole - listed, listed + 0 * whole)

    def _width_for(self, lengths: Array) -> Array:
        return sum((lengths > width for width in self.widths[:-1]), 0 * lengths)


@with_gradient
def _summed(moving: PyTree, form: Listed, block: Block) -> tuple[Array, PyTree]:
    """The sum of both terms. The filled gaps minimize the distance, so their change does not enter.

    With v the filled row, or else S_oo^-1 r, the distance is v^T K v, or else v^T S v.
    """
    assert block.mask is not None
    sides, d, _ = form.matrices.shape
    weights = block.weights if block.weights is not None else jnp.ones_like(block.table[:, 0])

    def finish(system: _System) -> PyTree:
        choice, places, matrix, right, rows = system
        solved = lists.solve(matrix, right, choice.longest, block.forward_only)
        inverses = lists.add_at(len(form.padded), places, weights * solved.inverse)
        v = lists.scatter(rows, choice.columns, solved.solution)
        return v, form.in_own_units(solved.log_det, choice), inverses

    (v, log_dets, inverses), of_gaps, _ = form.eliminate(
        finish, block.table, block.shift, block.mask
    )
    by_side = [weights * of_gaps, weights * ~of_gaps][:sides]
    scatters = jnp.stack([weighted_scatter(v, part) for part in by_side])
    lower = inverses.reshape(sides, d + form.widths[-1], -1)[:, :d, :d]
    signs = np.array([1, -1], np.int8)[:sides, None, None]
    twice_off_diagonal = 2 - jnp.eye(d, dtype=v.dtype)  # the lower triangle stands for both
    in_matrices = signs * scatters + lower * twice_off_diagonal
    in_shift = form.matrices[0] @ (v @ by_side[0]) + sum(v @ part for part in by_side[1:])
    fixed: Any = None  # stands for a gradient of zero
    in_block = dataclasses.replace(
        block, table=fixed, shift=-2 * in_shift / form.spread, weights=None, mask=None
    )
    if moving[1].table or moving[1].weights:
        pull = jnp.where(of_gaps, form.matrices[0] @ v, v).T  # S_oo^-1 r
        in_block = dataclasses.replace(
            in_block,
            table=2 * weights[:, None] * pull / form.spread,
            weights=log_dets + (pull * block.residuals() / form.spread).sum(axis=1),
        )
    in_form = Listed(in_matrices, fixed, fixed, fixed, by_side[0].sum(), form.widths)
    return weights @ log_dets + (form.matrices * scatters).sum(), (in_form, in_block)
