"""JAX's Cholesky factorization and triangular solve, with their own rule for batches on a CPU.

jaxlib spreads a batch of LAPACK calls over its thread pool and waits inside that pool, so as many
such batches at once as there are cores deadlock. It is slow for small matrices too. Here those
are vectorized over the batch, and larger ones are taken one at a time.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._kernels.blocks import exceeds, matrices_in_turn
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.programs import bounded_jit
from mvn_jax._runtime.types import Array

_VECTORIZED_SIZE = 16
_VECTORIZED_SUBSTITUTION = 32  # with one right-hand side
_VECTORIZED_ROWS = 32


def _batched_on_cpu(
    native: Callable[..., Array], small: Callable[..., Array]
) -> Callable[..., Array]:
    """`native` takes single matrices or batches; `small` takes batches along the last axis."""
    function = jax.custom_batching.custom_vmap(native)

    @plain_rules
    def on_cpu(*batches: Array) -> Array:
        limit = _VECTORIZED_SUBSTITUTION if batches[-1].shape[-1] == 1 else _VECTORIZED_SIZE
        rows, columns = batches[0].shape[-2:]
        if (columns > limit or exceeds(rows, _VECTORIZED_ROWS)) and not control.is_sharded(batches):
            return lax.map(lambda matrices: function(*matrices), batches)
        return jnp.moveaxis(small(*(jnp.moveaxis(batch, 0, -1) for batch in batches)), -1, 0)

    @function.def_vmap
    def rule(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        if not batched[0]:  # one factor, so more right-hand sides
            lower, right = arrays
            solved = function(lower, jnp.moveaxis(right, 0, 1).reshape(len(lower), -1))
            return jnp.moveaxis(solved.reshape(len(lower), size, right.shape[-1]), 1, 0), True
        pairs = zip(arrays, batched, strict=True)
        batches = [
            array if has_axis else lax.broadcast(array, (size,)) for array, has_axis in pairs
        ]
        return lax.platform_dependent(*batches, cpu=on_cpu, default=native), True

    return function


def _small_cholesky(matrices: Array) -> Array:
    size = len(matrices)
    index = jnp.arange(size)[:, None]

    def eliminate(j: Array, table: Array) -> Array:
        column = jnp.where(index >= j, table[:, j], 0) * lax.rsqrt(table[j, j])
        column = lax.optimization_barrier(column)
        updated = jnp.where(index > j, table - column[:, None] * column, table)
        return jnp.where(index == j, column[:, None], updated)

    table = lax.fori_loop(0, size, eliminate, matrices)
    return table + 0 * table[-1, -1]  # all NaN if it failed


def _small_solve(lower: Array, right: Array, transposed: bool) -> Array:
    size = len(lower)
    index = jnp.arange(size)[:, None, None]

    def substitute(step: Array, right: Array) -> Array:
        j = size - 1 - step if transposed else step
        row = lax.optimization_barrier(right[j] / lower[j, j])
        coefficients, unsolved = (lower[j], index < j) if transposed else (lower[:, j], index > j)
        return jnp.where(
            index == j, row, jnp.where(unsolved, right - coefficients[:, None] * row, right)
        )

    return lax.fori_loop(0, size, substitute, right)


def _small_upper(rows: Array) -> Array:
    """The R of a QR factorization by modified Gram-Schmidt, for which it is as stable as any."""

    def remove(rows: Array, j: Array) -> tuple[Array, Array]:
        norm = jnp.sqrt((rows[:, j] ** 2).sum(axis=0))
        axis = rows[:, j, None] / jnp.where(norm > 0, norm, 1)
        along = jnp.where(index[:, None] >= j, (axis * rows).sum(axis=0), 0)
        return rows - axis * along, along

    index = jnp.arange(rows.shape[1])
    largest = jnp.abs(rows).max(axis=0)  # in these units, no square underflows
    return lax.scan(remove, rows / jnp.where(largest > 0, largest, 1), index)[1] * largest


def _solver(transposed: bool) -> Callable[..., Array]:
    def native(lower: Array, right: Array) -> Array:
        return lax.linalg.triangular_solve(
            lower, right, left_side=True, lower=True, transpose_a=transposed
        )

    return _batched_on_cpu(native, functools.partial(_small_solve, transposed=transposed))


_factor = _batched_on_cpu(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), _small_cholesky)
_upper = _batched_on_cpu(lambda rows: jnp.linalg.qr(rows, mode="r"), _small_upper)
_solve, _solve_transposed = map(_solver, (False, True))
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def solve_lower(lower: Array, right: Array, transposed: bool = False) -> Array:
    """lower^-1 right, or lower^-T right."""
    return _solve_lower(lower, right, transposed)


@functools.partial(bounded_jit, static_argnums=(2,))
def _solve_lower(lower: Array, right: Array, transposed: bool) -> Array:
    if lower.ndim > 2:
        return jax.vmap(functools.partial(solve_lower, transposed=transposed))(lower, right)
    lower, right = control.varying_like((lower, right), ())
    solvers = (_solve_transposed, _solve) if transposed else (_solve, _solve_transposed)
    return lax.custom_linear_solve(
        lambda x: _product(jnp.tril(lower).T if transposed else jnp.tril(lower), x),
        right,
        solve=lambda _, b: solvers[0](lower, b),
        transpose_solve=lambda _, b: solvers[1](lower, b),
    )


@jax.custom_jvp
def invert_by_halves(lower: Array) -> Array:
    """lower^-1 from matrix products: [[A, 0], [C, B]] has the inverse [[A', 0], [-B' C A', B']].

    All blocks of one size are taken together, from the smallest up.
    """
    d = len(lower)
    count = 2 ** max(0, math.ceil(math.log2(d / _VECTORIZED_SIZE)))
    size = -(-d // count)
    padded = jnp.eye(count * size, dtype=lower.dtype).at[:d, :d].set(lower)

    def blocks(count: int, rows: np.ndarray, columns: np.ndarray) -> Array:
        return padded.reshape(count, -1, count, len(padded) // count)[rows, :, columns]

    identity = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), (count, size, size))
    inverses = solve_lower(blocks(count, np.arange(count), np.arange(count)), identity)
    while (count := len(inverses)) > 1:
        first, second, even = inverses[::2], inverses[1::2], np.arange(0, count, 2)
        corner = -_product(_product(second, blocks(count, even + 1, even)), first)
        inverses = jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    return inverses[0, :d, :d]


@invert_by_halves.defjvp
@plain_rules
def _invert_by_halves_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert_by_halves(*primals)
    return inverse, -_product(_product(inverse, jnp.tril(*tangents)), inverse)


@bounded_jit
def cholesky(matrix: Array) -> Array:
    return jax.vmap(cholesky)(matrix) if matrix.ndim > 2 else _cholesky((matrix + matrix.T) / 2)


@jax.custom_jvp
def _cholesky(symmetric: Array) -> Array:
    return _factor(symmetric)


@_cholesky.defjvp
@plain_rules
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    lower = _cholesky(*primals)
    return lower, cholesky_change(lower, *tangents)


def cholesky_change(lower: Array, change: Array) -> Array:
    """dL for a symmetric dS: L times the lower half of L^-1 dS L^-T.

    A constant column has only zeros in L, so its own row of dL has to carry all that dS holds for
    it. That row is full, and dL L^T + L dL^T = dS still holds.
    """
    identity, is_constant = jnp.eye(len(lower), dtype=lower.dtype), ~jnp.any(lower, axis=1)
    lower += identity * is_constant
    whitened = solve_lower(lower, solve_lower(lower, change).T)
    half = jnp.tri(len(lower), dtype=lower.dtype) - identity / 2
    return _product(lower, whitened * jnp.where(is_constant[:, None], 1, half) * ~is_constant)


@matrices_in_turn
def householder(table: Array) -> Array:
    """A QR factorization as LAPACK packs it: R, and below that the axes of the reflections."""
    return jnp.linalg.qr(table, mode="raw")[0].mT


def upper_factor(packed: Array) -> Array:
    """The R of `householder`, with no negative pivot. It has no more rows than columns."""
    upper = jnp.triu(packed[: packed.shape[1]])
    pivots = jnp.tril(upper).sum(axis=1, keepdims=True)
    return jnp.where(pivots < 0, -upper, upper)


def upper_of_rows(rows: Array) -> Array:
    """The R of a QR factorization. It has no derivative."""
    length, width = rows.shape
    if length < width:  # Gram-Schmidt would not leave the last rows of R empty
        return upper_factor(householder(rows))
    return upper_factor(_upper(rows))


@bounded_jit
def root_of_rows(rows: Array) -> Array:
    """The Cholesky factor of rows^T rows, by QR, for at least as many rows as columns."""
    return jax.vmap(root_of_rows)(rows) if rows.ndim > 2 else _root_of_rows(rows)


@jax.custom_jvp
@plain_rules
def _root_of_rows(rows: Array) -> Array:
    return upper_of_rows(rows).T


@_root_of_rows.defjvp
@plain_rules
def _root_of_rows_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule for QR leaves its products at default precision.
    lower, half = _root_of_rows(*primals), _product(primals[0].T, tangents[0])
    return lower, cholesky_change(lower, half + half.T)
