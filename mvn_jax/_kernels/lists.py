"""For each row, list a few columns and invert their submatrix. Serves NumPy and JAX alike.

The rows of the data come last, so that every step is one vector operation along them, where LAPACK
would take one call for each small matrix. A symmetric matrix is held as its packed lower triangle.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from mvn_jax._kernels import control, linalg
from mvn_jax._kernels.modes import namespace, plain_rules
from mvn_jax._types import Array, Scalar

Table = Float[Array, "n d"]
Lists = Int[Array, "width n"]  # of columns; a short list is padded with d + position
Packed = Float[Array, "pairs n"]

_WORD = 31  # the bits of a positive int32
_SWEPT_SIZE = 64  # beyond this, LAPACK is quicker even row by row
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_FORWARD: Any = {"allow_negative_indices": False}


def first_columns(chosen: Bool[Array, "n d"], width: int, longest: Scalar) -> Lists:
    """The chosen columns of each row, of which none has more than `longest`."""
    n, d = chosen.shape
    padding = d + np.arange(width, dtype=np.int32)[:, None]
    if isinstance(chosen, np.ndarray):
        order = np.argsort(~chosen, axis=1, stable=True)[:, :width].T
        return np.where(np.take_along_axis(chosen.T, order, axis=0), order, padding)

    # As bits, the first column is the lowest one that is set, and x & (x - 1) clears it.
    starts = np.arange(0, d, _WORD, dtype=np.int32)[:, None]
    bits = jnp.pad(chosen, ((0, 0), (0, -d % _WORD * (d > _WORD)))).reshape(n, len(starts), -1)
    words = (bits << np.arange(bits.shape[2], dtype=np.int32)).sum(axis=2, dtype=np.int32).T

    def add(position: Any, state: Any) -> Any:
        words, lists = state
        lowest = starts + lax.population_count(~words & (words - 1))
        column = jnp.where(words > 0, lowest, d + position).min(axis=0)
        lists = lax.dynamic_update_index_in_dim(lists, column, position, 0, **_FORWARD)
        return jnp.where(column >= starts, words & (words - 1), words), lists

    start = words, jnp.broadcast_to(padding, (width, n))
    return control.fori_loop(jnp.asarray(longest, np.int32), add, start)[1]


def pairs(lists: Lists, stride: int) -> Int[Array, "pairs n"]:
    """Where each row's submatrix is in a flat matrix with rows of `stride` entries."""
    lower, upper = np.tril_indices(len(lists))
    return take(lists, lower) * stride + take(lists, upper)


def take(values: Array, places: Array) -> Array:
    if namespace(values, places) is np:
        return values.take(places, axis=0)
    return jnp.asarray(values).at[places].get(**_UNCHECKED)


def add_at(size: int, places: Array, values: Array) -> Array:
    return jnp.zeros(size, values.dtype).at[places].add(values, **_UNCHECKED)


def gather(table: Table, lists: Lists) -> Float[Array, "width n"]:
    """The listed cells of each row, and zero for the padding."""
    xp, (n, d) = namespace(table, lists), table.shape
    cells = d * xp.arange(n, dtype=lists.dtype) + xp.minimum(lists, d - 1)
    return xp.where(lists < d, take(table.ravel(), cells), 0)


def scatter(table: Table, lists: Lists, values: Float[Array, "width n"]) -> Table:
    """`table`, with the listed cells replaced."""
    xp, (n, d) = namespace(table, lists), table.shape
    cells = xp.where(lists < d, d * xp.arange(n, dtype=lists.dtype) + lists, n * d)
    if xp is np:
        return linalg.put(np.append(table, 0), cells, values)[:-1].reshape(n, d)
    flat = jnp.ravel(table).at[cells].set(values, mode="drop", wrap_negative_indices=False)
    return flat.reshape(n, d)


class Solved(NamedTuple):
    """For a positive-definite matrix A and a vector b."""

    log_det: Float[Array, " n"]
    distance: Float[Array, " n"]  # b^T A^-1 b
    solution: Float[Array, "width n"]
    inverse: Packed

    def inverse_diagonal(self) -> Float[Array, "width n"]:
        return take(self.inverse, _places(len(self.solution)).diagonal())


def solve(matrix: Packed, right: Float[Array, "width n"], longest: Scalar | None = None) -> Solved:
    """Past the first `longest` rows, A is the identity. Reverse mode needs that to be None."""
    if len(right) > _SWEPT_SIZE:
        return _factorize(matrix, right)
    return _sweep(matrix, right, len(right) if longest is None else longest)


def terms(matrix: Packed, right: Float[Array, "width n"]) -> tuple[Array, Array]:
    """log det A and b^T A^-1 b, with derivatives that do not go through the elimination."""
    return (_terms if namespace(matrix, right) is np else _differentiable_terms)(matrix, right)


@plain_rules
def _terms(matrix: Packed, right: Array) -> tuple[Array, Array]:
    return solve(matrix, right)[:2]


_differentiable_terms = jax.custom_jvp(_terms)


@_differentiable_terms.defjvp
@plain_rules
def _terms_jvp(primals: Any, tangents: Any) -> Any:
    (log_det, distance, solution, inverse), (matrix_dot, right_dot) = solve(*primals), tangents
    lower, upper = np.tril_indices(len(solution))
    matrix_dot = matrix_dot * (1 + (lower != upper)).astype(inverse.dtype)[:, None]
    products = take(solution, lower) * take(solution, upper)
    distance_dot = 2 * (solution * right_dot).sum(axis=0) - (products * matrix_dot).sum(axis=0)
    return (log_det, distance), ((inverse * matrix_dot).sum(axis=0), distance_dot)


def _sweep(matrix: Packed, right: Array, steps: Scalar) -> Solved:
    """The sweep operator turns [[A, b], [b^T, 0]] into [[-A^-1, A^-1 b], [., -b^T A^-1 b]]."""
    xp, size = namespace(matrix, right), len(right) + 1
    lower, upper = (index.astype(np.int32)[:, None] for index in np.tril_indices(size))
    # XLA's float64 logarithm takes as long as the sweep, and that type has room for a product.
    multiplies = matrix.dtype == np.float64

    def pivot_on(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, so_far = state
        column = take(table, _row(_places(size), index))
        pivot = _row(column, index)
        column = xp.where(xp.arange(size)[:, None] == index, -1, column)
        scaled = column * (1 / pivot)
        if xp is jnp:
            column, scaled = lax.optimization_barrier((column, scaled))
        table = xp.where((lower == index) | (upper == index), 0, table)
        table = table - take(column, lower[:, 0]) * take(scaled, upper[:, 0])
        return table, so_far * xp.sqrt(pivot) if multiplies else so_far + xp.log(pivot)

    state = xp.concatenate([matrix, right, 0 * right[:1]]), xp.full_like(right[0], multiplies)
    if xp is jnp:
        table, so_far = control.fori_loop(steps, pivot_on, state)
    else:
        table, so_far = functools.reduce(lambda s, index: pivot_on(index, s), range(steps), state)
    log_det = 2 * xp.log(so_far) if multiplies else so_far
    return Solved(log_det, -table[-1], table[-size:-1], -table[:-size])


def _factorize(matrix: Packed, right: Array) -> Solved:
    xp = namespace(matrix, right)
    root = linalg.cholesky(xp.moveaxis(take(matrix, _places(len(right))), -1, 0))
    inverse = linalg.times_transpose(linalg.invert_lower(root).mT)
    solution = linalg.rows_times(right.T, inverse).T
    packed = xp.moveaxis(inverse, 0, -1)[np.tril_indices(len(right))]
    return Solved(linalg.log_det_of_root(root), (solution * right).sum(axis=0), solution, packed)


def _row(table: Array, index: Any) -> Array:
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
