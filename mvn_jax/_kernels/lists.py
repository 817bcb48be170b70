"""For each row, list a few columns and invert their submatrix. Serves NumPy and JAX alike.

The rows of the data come last, so that every step is one vector operation along them, where LAPACK
would take one call for each small matrix. A symmetric matrix is held as its packed lower triangle.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from mvn_jax._kernels import linalg
from mvn_jax._kernels.blocks import exceeds
from mvn_jax._kernels.forms import count_by_row
from mvn_jax._kernels.gradients import unopened
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace, plain_rules
from mvn_jax._runtime.types import Array, Scalar

Table = Float[Array, "d n"]
Lists = Int[Array, "width n"]  # of columns; a short list is padded with d + position
Packed = Float[Array, "pairs n"]

_WORD = 31  # the bits of a positive int32
_SWEPT_SIZE = 64  # beyond this, LAPACK is quicker even row by row
_FEWEST_FOR_COPIES = 1024  # rows, which is more than the block of a CPU has
_ROWS_PER_COPY = 32  # that add to one copy of a table
_CELLS_IN_COPIES = 2**22  # in all copies, so that they stay in a GPU's cache
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_FORWARD: Any = {"allow_negative_indices": False}


class Choice(NamedTuple):
    of_gaps: Bool[Array, " n"]  # whether a row lists its gaps, or else its observed columns
    longest: Scalar
    columns: Lists


def count(mask: Bool[Array, "n d"]) -> Int[Array, " n"]:
    """The observed cells of each row. XLA shares the bits with `choose`."""
    if isinstance(mask, np.ndarray):
        return count_by_row(mask)
    return lax.population_count(_as_bits(mask)).sum(axis=0, dtype=np.int32)


def lengths(mask: Bool[Array, "n d"], sides: int) -> tuple[Array, Array]:
    """Whether each row lists its gaps, and how long its list is. An empty row lists none."""
    observed, d = count(mask), mask.shape[1]
    of_gaps = 2 * observed >= (d if sides == 2 else 1)
    return of_gaps, namespace(observed).where(of_gaps, d - observed, observed)


def choose(mask: Bool[Array, "n d"], sides: int, width: int) -> Choice:
    """The list of each row. With two sides it is the shorter one."""
    (n, d), (of_gaps, length) = mask.shape, lengths(mask, sides)
    padding = d + np.arange(width, dtype=np.int32)[:, None]
    if isinstance(mask, np.ndarray):
        longest = int(length.max(initial=1))
        order = np.argsort(mask == of_gaps[:, None], axis=1, stable=True)[:, :longest].T
        is_listed = np.arange(longest)[:, None] < length
        return Choice(of_gaps, longest, np.where(is_listed, order, padding[:longest]))

    # As bits, the first column is the lowest one that is set, and x & (x - 1) clears it.
    starts, words = np.arange(0, d, _WORD, dtype=np.int32)[:, None], _as_bits(mask)
    longest = control.batch_max(length.max(initial=0))

    def add(position: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        words, lists = state
        lowest = starts + lax.population_count(~words & (words - 1))
        column = jnp.where(words > 0, lowest, d + position).min(axis=0)
        lists = lax.dynamic_update_index_in_dim(lists, column, position, 0, **_FORWARD)
        return jnp.where(column >= starts, words & (words - 1), words), lists

    chosen = jnp.where(of_gaps, words ^ _as_bits(np.ones((1, d), bool)), words)
    start: tuple[Array, Array] = chosen, jnp.broadcast_to(padding, (width, n))
    return Choice(of_gaps, longest, control.fori_loop(longest, add, start)[1])


def _as_bits(flags: Bool[Array, "n d"]) -> Int[Array, "words n"]:
    parts = (flags[:, start : start + _WORD] for start in range(0, flags.shape[1], _WORD))
    shifted = (part << np.arange(part.shape[1], dtype=np.int32) for part in parts)
    return namespace(flags).stack([part.sum(axis=1, dtype=np.int32) for part in shifted])


def rows_last(table: Float[Array, "n d"]) -> Table:
    """A real transpose. XLA would only relabel the axes, which slows each product with it."""
    if isinstance(table, np.ndarray):
        return table.T
    return lax.optimization_barrier(table.T.ravel()).reshape(table.shape[::-1])


def pairs(lists: Lists, stride: int) -> Int[Array, "pairs n"]:
    """Where each row's submatrix is in a flat matrix with rows of `stride` entries."""
    lower, upper = np.tril_indices(len(lists))
    return take(lists, lower) * stride + take(lists, upper)


def unpacked(matrix: Packed) -> Float[Array, "width width n"]:
    return take(matrix, _places(math.isqrt(2 * len(matrix))))


def take(values: Array, places: Array) -> Array:
    if namespace(values, places) is np:
        return values.take(places, axis=0)
    return jnp.asarray(values).at[places].get(**_UNCHECKED)


def take_shared(table: Float[Array, " size"], places: Int[Array, "k n"]) -> Array:
    """`take` from a table that all rows share, with `add_at` as its reverse derivative."""
    if namespace(table, places) is np or _copy_count(len(table), places) == 1:
        return take(table, places)
    return _take_shared(table, places)


_take_shared = jax.custom_jvp(take)


@_take_shared.defjvp
@plain_rules
def _take_shared_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (table, places), (table_dot, _) = primals, tangents
    copies = _copy_count(len(table), places)
    return _take_shared(table, places), take(table_dot.repeat(copies), _in_copies(places, copies))


def add_at(size: int, places: Int[Array, "k n"], values: Float[Array, "k n"]) -> Array:
    """Many rows add to copies of the table, as a GPU's threads would queue up for each cell."""
    copies = _copy_count(size, places)
    sums = jnp.zeros(size * copies, values.dtype)
    sums = sums.at[_in_copies(places, copies)].add(values, **_UNCHECKED)
    return sums if copies == 1 else sums.reshape(size, copies).sum(axis=1)


def _copy_count(size: int, places: Int[Array, "k n"]) -> int:
    n = places.shape[1]
    if not exceeds(n, _FEWEST_FOR_COPIES):
        return 1
    return max(1, min(n // _ROWS_PER_COPY, _CELLS_IN_COPIES // size))


def _in_copies(places: Int[Array, "k n"], copies: int) -> Int[Array, "k n"]:
    if copies == 1:
        return places
    return copies * places + jnp.arange(places.shape[1], dtype=places.dtype) % copies


def gather(table: Table, lists: Lists) -> Float[Array, "width n"]:
    """The listed cells of each row, and zero for the padding."""
    xp, (d, n) = namespace(table, lists), table.shape
    cells = n * xp.minimum(lists, d - 1) + xp.arange(n, dtype=lists.dtype)
    return xp.where(lists < d, take(table.ravel(), cells), 0)


def scatter(table: Table, lists: Lists, values: Float[Array, "width n"]) -> Table:
    """`table`, with these values added to the listed cells."""
    xp, (d, n) = namespace(table, lists), table.shape
    cells = xp.where(lists < d, n * lists + xp.arange(n, dtype=lists.dtype), n * d)
    if xp is np:
        flat = np.append(table, 0)
        return linalg.put(flat, cells, flat[cells] + values)[:-1].reshape(d, n)
    added = jnp.ravel(table).at[cells].add(values, mode="drop", wrap_negative_indices=False)
    return added.reshape(d, n)


class Solved(NamedTuple):
    """For a positive-definite matrix A and a vector b."""

    log_det: Float[Array, " n"]
    distance: Float[Array, " n"]  # b^T A^-1 b
    solution: Float[Array, "width n"]
    inverse: Packed

    def inverse_diagonal(self) -> Float[Array, "width n"]:
        return take(self.inverse, _places(len(self.solution)).diagonal())


def solve(
    matrix: Packed,
    right: Float[Array, "width n"],
    longest: Scalar | None = None,
    forward_only: bool = False,
) -> Solved:
    """Past its first `longest` rows A is the identity, and the elimination stops there.

    Reverse mode cannot go through that. So a derivative takes all steps, unless `forward_only`.
    """
    if len(right) > _SWEPT_SIZE:
        return _factorize(matrix, right)
    if longest is None or forward_only or namespace(matrix, right) is np:
        return _sweep(matrix, right, longest)
    return unopened(_sweep, lambda matrix, right, _: _sweep(matrix, right))(matrix, right, longest)


def terms(matrix: Packed, right: Float[Array, "width n"], longest: Scalar) -> tuple[Array, Array]:
    """log det A and b^T A^-1 b, with derivatives that do not go through the elimination."""
    function = _terms if namespace(matrix, right) is np else _differentiable_terms
    return function(matrix, right, longest)


@plain_rules
def _terms(matrix: Packed, right: Array, longest: Scalar) -> tuple[Array, Array]:
    return solve(matrix, right, longest)[:2]


_differentiable_terms = jax.custom_jvp(_terms)


@_differentiable_terms.defjvp
@plain_rules
def _terms_jvp(
    primals: tuple[Packed, Array, Scalar], tangents: tuple[Packed, Array, Scalar]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (log_det, distance, solution, inverse), (matrix_dot, right_dot, _) = solve(*primals), tangents
    counts = 1 + np.not_equal(*np.tril_indices(len(solution))).astype(inverse.dtype)
    matrix_dot, products = counts[:, None] * matrix_dot, outer(solution, solution)
    distance_dot = 2 * (solution * right_dot).sum(axis=0) - (products * matrix_dot).sum(axis=0)
    return (log_det, distance), ((inverse * matrix_dot).sum(axis=0), distance_dot)


def _sweep(matrix: Packed, right: Array, longest: Scalar | None = None) -> Solved:
    """The sweep operator turns [[A, b], [b^T, 0]] into [[-A^-1, A^-1 b], [., -b^T A^-1 b]]."""
    xp, size = namespace(matrix, right), len(right) + 1
    steps = len(right) if longest is None else longest
    lower, upper = (index.astype(np.int32)[:, None] for index in np.tril_indices(size))
    # XLA's float64 logarithm takes as long as the sweep, and that type has room for a product.
    multiplies = matrix.dtype == np.float64

    def pivot_on(index: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, so_far = state
        column = take(table, _row(_places(size), index))
        pivot = _row(column, index)
        column = xp.where(xp.arange(size)[:, None] == index, -1, column)
        scaled = column * (1 / pivot)
        if xp is jnp:
            column, scaled = lax.optimization_barrier((column, scaled))
        table = xp.where((lower == index) | (upper == index), 0, table)
        table = table - (outer if xp is np else _differentiable_outer)(column, scaled)
        return table, so_far * xp.sqrt(pivot) if multiplies else so_far + xp.log(pivot)

    state = xp.concatenate([matrix, right, 0 * right[:1]]), xp.full_like(right[0], multiplies)
    if xp is jnp:
        table, so_far = control.fori_loop(steps, pivot_on, state)
    else:
        for index in range(steps):
            state = pivot_on(index, state)
        table, so_far = state
    log_det = 2 * xp.log(so_far) if multiplies else so_far
    return Solved(log_det, -table[-1], table[-size:-1], -table[:-size])


def outer(column: Array, multiple: Array) -> Packed:
    """Of a vector and a multiple of it, for each row."""
    lower, upper = np.tril_indices(len(column))
    return take(column, lower) * take(multiple, upper)


_differentiable_outer = jax.custom_jvp(outer)


@_differentiable_outer.defjvp
def _outer_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Packed, Packed]:
    """The product is symmetric. Swapped, it shares no gather, which XLA would have to store."""
    _, change = jax.jvp(lambda column, multiple: outer(multiple, column), primals, tangents)
    return _differentiable_outer(*primals), change


def _factorize(matrix: Packed, right: Array) -> Solved:
    xp = namespace(matrix, right)
    root = linalg.cholesky(xp.moveaxis(unpacked(matrix), -1, 0))
    whitener = linalg.invert_lower(root)
    # In two steps, as a product with A^-1 would leave large errors where A is the stiffest.
    whitened = linalg.rows_times(right.T, whitener.mT)
    solution = linalg.rows_times(whitened, whitener).T
    inverse = xp.moveaxis(linalg.times_transpose(whitener.mT), 0, -1)[np.tril_indices(len(right))]
    return Solved(linalg.log_det_of_root(root), linalg.squared_norms(whitened), solution, inverse)


def _row(table: Array, index: Array | int) -> Array:
    if isinstance(index, int):
        return table[index]
    return lax.dynamic_index_in_dim(table, index, keepdims=False, **_FORWARD)


@functools.lru_cache(maxsize=128)
def _places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix is in its packed lower triangle."""
    lower, upper = np.tril_indices(size)
    place = np.zeros((size, size), np.int32)
    place[lower, upper] = place[upper, lower] = np.arange(len(lower))
    return place
