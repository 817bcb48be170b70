"""The passes over all rows: whiten a block, z = L^-1 (x - m), reduce it, and keep nothing of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mvn_jax._kernels.blocks import over_blocks, over_shards
from mvn_jax._kernels.layouts import AcceleratorLayout, Layout, pad_rows
from mvn_jax._kernels.linalg import diagonal, invert_lower, solve_lower
from mvn_jax._kernels.triangular import invert_by_halves
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._types import PyTree


def sum_blocks(function: Any, per_row: PyTree, shared: PyTree, limit: int) -> PyTree:
    def on_block(block: PyTree, shared: PyTree, skip: Any) -> PyTree:
        return function((*block, skip), shared), None

    return over_shards(lambda *both: over_blocks(on_block, *both, limit), per_row, shared)[0]


def map_blocks(function: Any, per_row: PyTree, shared: PyTree, limit: int) -> PyTree:
    def on_block(block: PyTree, shared: PyTree, _: Any) -> PyTree:
        return None, function(block, shared)

    return over_shards(lambda *both: over_blocks(on_block, *both, limit), per_row, shared)[1]


def _by_platform(kernel: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Give `kernel` the layout of the platform that the program is compiled for."""

    @functools.wraps(kernel)
    def dispatch(rows: Array, *args: Any, **options: Any) -> PyTree:
        return lax.platform_dependent(
            cpu=lambda: kernel(Layout(*rows.shape), rows, *args, **options),
            default=lambda: kernel(AcceleratorLayout(*rows.shape), rows, *args, **options),
        )

    return dispatch


def whitener_for(rows: Array, scale_tril: Array) -> Array:
    """W = L^-T, so that z = (x - m) W."""
    if len(scale_tril) < 32 or rows.size < 2**20:
        return invert_lower(scale_tril).T
    # LAPACK would wake its threads, which then spin through the pass and take a third of the CPU.
    return lax.platform_dependent(scale_tril, cpu=invert_by_halves, default=invert_lower).T


@_by_platform
def moments(
    layout: Layout,
    rows: Array,
    weights: Array | None,
    mean: Array,
    matrix: Array | None,
    *,
    solve: bool = False,
) -> tuple[Array, Array]:
    """sum w z and sum w z z^T. `matrix` is W, or None for z = x - m.

    With `solve` it is L: substitution is slower, but stable even for a singular factor.
    """

    def block_moments(block: PyTree, shared: PyTree) -> PyTree:
        weighted, tiles = _whiten_block(layout, block, shared, solve)
        products = [
            [layout.product(left, right) for right in tiles[: row + 1]]
            for row, left in enumerate(weighted)
        ]
        return [left.sum(axis=0) for left in weighted], products

    shared = _folded(layout, mean, matrix)
    sums, products = sum_blocks(block_moments, (rows, weights), shared, layout.block_rows)
    tiles, fold, d = range(len(sums)), layout.fold, layout.d
    scatter = jnp.block(
        [[products[i][j] if j <= i else products[j][i].T for j in tiles] for i in tiles]
    )
    total = jnp.concatenate(sums).reshape(fold, d).sum(axis=0)
    on_diagonal = (scatter[k : k + d, k : k + d] for k in range(0, fold * d, d))
    return total, functools.reduce(jnp.add, on_diagonal)


@_by_platform
def sum_of_squares(
    layout: Layout, rows: Array, weights: Array | None, mean: Array, whitener: Array
) -> Array:
    """sum w |z|^2."""

    def block_sum(block: PyTree, shared: PyTree) -> Any:
        weighted, tiles = _whiten_block(layout, block, shared)
        return sum((left * right).sum() for left, right in zip(weighted, tiles, strict=True))

    shared = _folded(layout, mean, whitener)
    return sum_blocks(block_sum, (rows, weights), shared, layout.block_rows)


@_by_platform
def squared_norms(layout: Layout, rows: Array, mean: Array, whitener: Array) -> Array:
    """|z|^2 for each row, of more than `NARROW` columns."""

    def block_norms(block: PyTree, shared: PyTree) -> Any:
        _, tiles = _whiten_block(layout, (*block, None, None), shared)
        return sum((z * z).sum(axis=1) for z in tiles)

    return map_blocks(block_norms, (rows,), (mean, whitener), layout.block_rows)


def unrolled_norms(x: Array, mean: Array, scale_tril: Array) -> Array:
    """|z|^2 by forward substitution, entry by entry, over any batch axes.

    For few columns this fuses into one loop that reads each row once and stores nothing.
    """
    z: list[Array] = []
    reciprocals = 1 / diagonal(scale_tril)
    for i in range(scale_tril.shape[-1]):
        rest = x[..., i] - mean[..., i]
        for j in range(i):
            rest -= scale_tril[..., i, j] * z[j]
        z.append(rest * reciprocals[..., i])
    return functools.reduce(jnp.add, (entry * entry for entry in z))


def _folded(layout: Layout, mean: Array, matrix: Array | None) -> tuple[Array, Array | None]:
    """The mean and the matrix for rows that lie `fold` abreast."""
    if layout.fold > 1 and matrix is not None:
        matrix = jnp.kron(np.eye(layout.fold, dtype=matrix.dtype), matrix)
    return jnp.tile(mean, layout.fold), matrix


def _whiten_block(
    layout: Layout, block: PyTree, shared: PyTree, solve: bool = False
) -> tuple[list[Array], list[Array]]:
    """The tiles of w z and of z."""
    (rows, weights, skip), (mean, matrix) = block, shared
    size, d, fold = len(rows), layout.d, layout.fold
    rows = pad_rows(rows, fold).reshape(-1, fold * d)
    if weights is not None:
        weights = pad_rows(weights, fold).reshape(-1, fold)
        weights = jnp.repeat(weights, d, axis=1) if fold > 1 else weights

    def residual(columns: slice) -> Array:
        values = rows[:, columns] - mean[columns]
        if weights is not None:
            values = without_void_rows(values, weights)
        if skip is None and size % fold == 0:
            return values
        place = np.arange(fold * d, dtype=np.int32)[columns] // d
        row = fold * jnp.arange(len(rows), dtype=jnp.int32)[:, None] + (place if fold > 1 else 0)
        return jnp.where(row < size if skip is None else row >= skip, values, 0)

    if matrix is None:
        tiles = [residual(tile) for tile in layout.tiles]
    elif solve:
        # From the left: solving from the right makes XLA copy all rows to column-major order.
        z = solve_lower(matrix, residual(slice(None)).T).T
        tiles = [z[:, tile] for tile in layout.tiles]
    else:
        tiles = layout.whiten(residual, matrix)
    return (tiles if weights is None else [weights * z for z in tiles]), tiles
