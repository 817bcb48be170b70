"""Condition a dense covariance S on the observed entries o of each row, which has the gaps g.

There are three forms. With few gaps the precision K is quickest, as only K_gg has to be inverted:

    the gaps have mean -K_gg^-1 (K r)_g and covariance K_gg^-1,   det S_oo = det S det K_gg

With few observed entries it is S_oo that is small. Both square the condition number of the
Cholesky factor, so the third form, which is slow, works on the factor alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from mvn_jax._kernels import control, linalg, rounding
from mvn_jax._kernels.modes import constant, namespace, plain_rules
from mvn_jax._types import Array, Matrix, Scalar, Vector, pytree, static

Table = Float[Array, "n d"]
Mask = Bool[Array, "n d"]
Terms = tuple[Float[Array, " n"], Float[Array, " n"]]  # log det S_oo and r_o^T S_oo^-1 r_o

_SWEPT_SIZE = 32  # up to here, a sweep over the whole block is quicker than LAPACK row by row


def forms(scale_tril: Matrix, widths: Sequence[int], safe: bool) -> tuple["Listed | ByFactor", ...]:
    """A form for each width: of so many gaps, or if negative, of so many observed entries.

    If `safe`, an ill-conditioned factor is used as it is.
    """
    spread = constant(linalg.row_norms(scale_tril))
    root = scale_tril / spread[:, None]  # in standard units, derivatives cannot overflow
    limit = rounding.squaring_limit(root.dtype)
    usable = rounding.amplification(constant(root), spread / spread) < limit if safe else True
    by_width: list[Any] = []
    if any(width >= 0 for width in widths):
        precision = linalg.times_transpose(linalg.invert_lower(root).T)
        log_det = linalg.log_det_of_root(root)
        by_width += [ByPrecision(precision, spread, log_det, usable, w) for w in widths if w >= 0]
    if any(width < 0 for width in widths):
        corr = linalg.times_transpose(root)
        # An invalid matrix gives NaN even where the mask hides it.
        nothing = 0 * constant(linalg.log_det_of_root(root))
        by_width += [ByCovariance(corr, spread, nothing, usable, -w) for w in widths if w < 0]
    return (*by_width, ByFactor(scale_tril)) if safe else tuple(by_width)


def usual_widths(d: int, traced: bool) -> tuple[int, ...]:
    """For a mask that is not known yet. Each width has to be compiled; NumPy's cost nothing."""
    ladder = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
    if traced:
        ladder = next((rungs for rungs in _LADDERS if 4 * rungs[-1] >= d), _LADDERS[-1])
    return (*(width for width in ladder if 2 * width <= d), -d)


_LADDERS: list[Any] = [(4,), (4, 8), (4, 8, 16), (8, 16, 32), (16, 32, 64)]


@pytree
class Listed:
    """A form that inverts, for each row, the submatrix of a list of at most `width` columns."""

    matrix: Matrix
    spread: Vector
    log_det: Scalar
    usable: Scalar
    width: int = static()

    @property
    def values_per_row(self) -> int:
        return self.width**2 + 2 * len(self.matrix)

    def _terms(self, residuals: Table, mask: Mask, lists_gaps: bool) -> Terms:
        xp, listed = namespace(self, residuals), ~mask if lists_gaps else mask
        terms = _listed_terms if xp is np else _differentiable_terms
        log_det, distance = terms(
            self.matrix, (residuals / self.spread).T, _lists(listed.T, self.width), lists_gaps
        )
        in_units = log_det + self.log_det + 2 * (mask * xp.log(self.spread)).sum(axis=1)
        return xp.where(mask.any(axis=1), in_units, 0 * self.log_det), distance


@pytree
class ByPrecision(Listed):
    def suits(self, missing: Any, observed: Any) -> Any:
        return self.usable & (missing <= self.width)

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        return self._terms(residuals, mask, lists_gaps=True)

    def conditional(self, residuals: Table, mask: Mask) -> tuple[Table, Table]:
        """The residuals with their gaps filled, and the variances of those."""
        xp, lists = namespace(self, residuals), _lists(~mask.T, self.width)
        filled, inverse, _ = _solve_listed(self.matrix, (residuals / self.spread).T, lists, True)
        on_diagonal = np.flatnonzero(np.equal(*np.tril_indices(self.width)))
        variances = _scatter(xp.zeros_like(filled), lists, inverse[on_diagonal])
        return filled.T * self.spread, variances.T * self.spread**2


@pytree
class ByCovariance(Listed):
    def suits(self, missing: Any, observed: Any) -> Any:
        return self.usable & (observed <= self.width)

    def terms(self, residuals: Table, mask: Mask) -> Terms:
        return self._terms(residuals, mask, lists_gaps=False)


@pytree
class ByFactor:
    """Put each row's observed columns first, and make the factor triangular again."""

    scale_tril: Float[Array, "*n d d"]

    @property
    def values_per_row(self) -> int:
        return 4 * self.scale_tril.size

    def suits(self, missing: Any, observed: Any) -> Any:
        return True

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


# Below, the rows of the data come last, so that every operation runs along them.


def _lists(chosen: Bool[Array, "d n"], width: int) -> Array:
    """The first `width` chosen columns of each row. A short list is padded with d + position."""
    xp, d = namespace(chosen), len(chosen)
    position = np.arange(width, dtype=np.int32)[:, None]
    if xp is np:
        order = np.argsort(~chosen, axis=0, stable=True)[:width]
        return np.where(position < chosen.sum(axis=0), order, d + position)
    so_far = jnp.tri(d, dtype=jnp.float32) @ chosen.astype(jnp.float32)
    column = (so_far[:, None] <= position).sum(axis=0, dtype=jnp.int32)
    return jnp.where(column < d, column, d + position)


def _pairs(matrix: Matrix, lists: Array, padding: float) -> Array:
    """The packed lower triangle of each row's submatrix."""
    xp, d, width = namespace(matrix, lists), len(matrix), len(lists)
    lower, upper = np.tril_indices(width)
    extra = np.diag(np.where(np.arange(d + width) < d, 0, padding)).astype(matrix.dtype)
    padded = (xp.pad(matrix, (0, width)) + extra).ravel()
    return _take(padded, lists[lower] * (d + width) + lists[upper])


def _take(values: Array, places: Array) -> Array:
    if namespace(values, places) is np:
        return values.take(places)
    unchecked: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jnp.asarray(values).at[places].get(**unchecked)


def _cells(table: Array, lists: Array) -> Array:
    """Where the listed cells are in the flat table, with one more place for all padding."""
    d, n = table.shape
    xp = namespace(lists)
    return xp.where(lists < d, lists * n + xp.arange(n, dtype=lists.dtype), d * n)


def _gather(table: Array, lists: Array) -> Array:
    cells = _cells(table, lists)
    if isinstance(cells, np.ndarray):
        return np.append(table, 0).take(cells)
    return jnp.ravel(table).at[cells].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _scatter(table: Array, lists: Array, values: Array) -> Array:
    cells = _cells(table, lists)
    if isinstance(cells, np.ndarray):
        return linalg.put(np.append(table, 0), cells, values)[:-1].reshape(table.shape)
    flat = jnp.ravel(table).at[cells].set(values, mode="drop", wrap_negative_indices=False)
    return flat.reshape(table.shape)


def _solve_listed(
    matrix: Matrix, residuals: Array, lists: Array, lists_gaps: bool
) -> tuple[Array, Array, Array]:
    """The filled residuals or else S_oo^-1 r, and the submatrices' inverses and log dets."""
    if not len(lists):
        return residuals, residuals[:0], 0 * residuals[0]
    right = _gather(-(matrix @ residuals) if lists_gaps else residuals, lists)
    invert = _sweep if len(lists) <= _SWEPT_SIZE else _factorize
    inverse, solution, log_det = invert(_pairs(matrix, lists, 1.0), right)
    return _scatter(residuals, lists, solution), inverse, log_det


def _listed_terms(matrix: Matrix, residuals: Array, lists: Array, lists_gaps: bool) -> Terms:
    solved, _, log_det = _solve_listed(matrix, residuals, lists, lists_gaps)
    return log_det, (solved * (matrix @ solved if lists_gaps else residuals)).sum(axis=0)


_differentiable_terms = jax.custom_jvp(plain_rules(_listed_terms), nondiff_argnums=(3,))


@functools.partial(_differentiable_terms.defjvp, symbolic_zeros=True)
@plain_rules
def _listed_terms_jvp(lists_gaps: bool, primals: Any, tangents: Any) -> tuple[Terms, Terms]:
    """The filled gaps minimize the distance, so their own change does not enter."""
    (matrix, residuals, lists), (matrix_dot, residuals_dot, _) = primals, tangents
    solved, inverse, log_det = _solve_listed(matrix, residuals, lists, lists_gaps)
    pull = matrix @ solved if lists_gaps else solved
    distance = (pull * (solved if lists_gaps else residuals)).sum(axis=0)
    log_det_dot = distance_dot = jnp.zeros_like(distance)
    if not isinstance(residuals_dot, jax.custom_derivatives.SymbolicZero):
        distance_dot += 2 * (pull * residuals_dot).sum(axis=0)
    if not isinstance(matrix_dot, jax.custom_derivatives.SymbolicZero):
        sign = 1 if lists_gaps else -1
        distance_dot += sign * (solved * (matrix_dot @ solved)).sum(axis=0)
        if len(lists):
            both_halves = matrix_dot + matrix_dot.T - jnp.diag(linalg.diagonal(matrix_dot))
            log_det_dot += (inverse * _pairs(both_halves, lists, 0.0)).sum(axis=0)
    return (log_det, distance), (log_det_dot, distance_dot)


def _places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix is in its packed lower triangle."""
    lower, upper = np.tril_indices(size)
    place = np.zeros((size, size), np.int32)
    place[lower, upper] = place[upper, lower] = np.arange(len(lower))
    return place


def _sweep(triangles: Array, right: Array) -> tuple[Array, Array, Array]:
    """A^-1, A^-1 b and log det A by the sweep operator, for positive-definite A.

    A and its inverse are packed lower triangles, (k (k + 1) / 2, n), and b is (k, n). Every step
    is one vector operation, where LAPACK would take one call for each small matrix.
    """
    xp, size = namespace(triangles, right), len(right)
    lower, upper = np.tril_indices(size)

    def pivot_on(index: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        table, right, log_det = state
        here = (xp.arange(size) == index)[:, None]
        column = table[xp.asarray(_places(size))[index]]
        pivot, column = column[index], xp.where(here, -1, column)
        scaled = column / pivot
        if xp is jnp:
            column, scaled = lax.optimization_barrier((column, scaled))
        table = xp.where(here[lower] | here[upper], 0, table) - column[lower] * scaled[upper]
        return table, xp.where(here, 0, right) - scaled * right[index], log_det + xp.log(pivot)

    state: Any = (triangles, right, xp.zeros_like(right[0]))
    if xp is jnp:
        table, solution, log_det = control.fori_loop(size, pivot_on, state)
    else:
        table, solution, log_det = functools.reduce(lambda s, i: pivot_on(i, s), range(size), state)
    return -table, solution, log_det


def _factorize(triangles: Array, right: Array) -> tuple[Array, Array, Array]:
    """As `_sweep`, for large matrices."""
    xp = namespace(triangles, right)
    root = linalg.cholesky(xp.moveaxis(triangles[_places(len(right))], -1, 0))
    inverse = linalg.times_transpose(linalg.invert_lower(root).mT)
    packed = xp.moveaxis(inverse, 0, -1)[np.tril_indices(len(right))]
    return packed, linalg.rows_times(right.T, inverse).T, linalg.log_det_of_root(root)
