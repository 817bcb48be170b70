"""The passes over all rows: whiten a block, z = (x - m) W with W = L^-T, and reduce it.

Each platform has one `Layout`, which says how to arrange those products. All give the same
numbers, and none keeps more than a block of z.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mvn_jax._core.blocks import PerRow, map_blocks, sum_blocks
from mvn_jax._core.linalg import PyTree, invert_lower

NARROW = 8  # up to this many columns, a matrix product with rows first wastes its registers


class Layout:
    """Tiles of columns, which skip the zero half of W and the mirrored half of z^T z."""

    def __init__(self, n: int, d: int) -> None:
        self.n, self.d = n, d
        tiles = 1 if d < 48 else min(4, max(2, round(d / 192)))
        edges = [-(-d * tile // (8 * tiles)) * 8 for tile in range(tiles)] + [d]
        self.tiles = [slice(*pair) for pair in itertools.pairwise(edges)]

    def block_rows(self) -> int:
        return max(1024, 2**18 // self.d)

    def whiten(self, residual: Callable[[slice], Array], whitener: Array) -> list[Array]:
        return [residual(slice(tile.stop)) @ whitener[: tile.stop, tile] for tile in self.tiles]

    def product(self, left: Array, right: Array) -> Array:
        """left^T right."""
        if len(self.tiles) == 1:
            return left.T @ right
        return lax.optimization_barrier(left.T) @ right  # XLA's fast product needs a real copy

    def moments(self, weighted: list[Array], tiles: list[Array]) -> PyTree:
        sums = [left.sum(axis=0) for left in weighted]
        products = [
            [self.product(left, right) for right in tiles[: row + 1]]
            for row, left in enumerate(weighted)
        ]
        return sums, products

    def squared_norms(self, weighted: list[Array], tiles: list[Array]) -> Array:
        pairs = zip(weighted, tiles, strict=True)
        return functools.reduce(jnp.add, ((left * right).sum(axis=1) for left, right in pairs))


class NarrowLayout(Layout):
    """Few columns on a CPU: the rows run along the vector registers."""

    def block_rows(self) -> int:
        return 2**15 // self.d

    def whiten(self, residual: Callable[[slice], Array], whitener: Array) -> list[Array]:
        return [lax.optimization_barrier(whitener.T @ residual(slice(None)).T).T]

    def moments(self, weighted: list[Array], tiles: list[Array]) -> PyTree:
        left, right = lax.optimization_barrier((weighted[0].T, tiles[0].T))
        return [left.sum(axis=1)], [[left @ right.T]]


class AcceleratorLayout(Layout):
    """Large blocks, and z^T z as many independent partial products, to fill a GPU or TPU."""

    def __init__(self, n: int, d: int) -> None:
        super().__init__(n, d)
        if d < 512:  # smaller tiles would be limited by memory traffic, not arithmetic
            self.tiles = [slice(0, d)]

    def block_rows(self) -> int:
        # A few temporaries of 1/64 of the input keep extra memory under a tenth of it.
        rows = min(max(self.n // 64, 2**21 // self.d), 2**26 // self.d)
        return -(-rows // 256) * 256

    def whiten(self, residual: Callable[[slice], Array], whitener: Array) -> list[Array]:
        if self.d > NARROW:
            return super().whiten(residual, whitener)
        # Elementwise operations fuse with the reduction, into one read of the rows.
        terms = (residual(slice(j, j + 1)) * whitener[j] for j in range(self.d))
        return [functools.reduce(jnp.add, terms)]

    def product(self, left: Array, right: Array) -> Array:
        if self.d <= NARROW:
            return (left[:, :, None] * right[:, None, :]).sum(axis=0)
        lanes = max(1, min(256, len(left) // (4 * self.d), 2**22 // self.d**2))
        lanes = 2 ** int(math.log2(lanes))

        def split(tile: Array) -> Array:
            padded = jnp.pad(tile, ((0, -len(tile) % lanes), (0, 0)))
            return padded.reshape(lanes, -1, tile.shape[1])

        partial_products = jnp.einsum(
            "lni,lnj->lij", *lax.optimization_barrier((split(left), split(right)))
        )
        return lax.optimization_barrier(partial_products).sum(axis=0)


def cpu_layout(n: int, d: int) -> Layout:
    return NarrowLayout(n, d) if d <= NARROW else Layout(n, d)


def _by_platform(kernel: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Give `kernel` the layout of the platform that the program is compiled for."""

    @functools.wraps(kernel)
    def dispatch(rows: Array, *args: Any, **options: Any) -> PyTree:
        return lax.platform_dependent(
            cpu=lambda: kernel(cpu_layout(*rows.shape), rows, *args, **options),
            default=lambda: kernel(AcceleratorLayout(*rows.shape), rows, *args, **options),
        )

    return dispatch


@_by_platform
def moments(
    layout: Layout,
    rows: Array,
    weights: Array | None,
    mean: Array,
    scale_tril: Array | None,
    *,
    solve: bool = False,
) -> tuple[Array, Array]:
    """sum w z and sum w z z^T. Without `scale_tril`, z = x - m.

    `solve` whitens by substitution, which is slower but stable even for a singular factor.
    """

    def block_moments(block: PerRow, shared: PyTree) -> PyTree:
        return layout.moments(*_whiten_block(layout, block, *shared, solve=solve))

    matrix = scale_tril if scale_tril is None or solve else invert_lower(scale_tril).T
    sums, products = sum_blocks(block_moments, (rows, weights), (mean, matrix), layout.block_rows())
    tiles = range(len(sums))
    scatter = jnp.block(
        [[products[i][j] if j <= i else products[j][i].T for j in tiles] for i in tiles]
    )
    return jnp.concatenate(sums), scatter


@_by_platform
def sum_of_squares(
    layout: Layout, rows: Array, weights: Array | None, mean: Array, scale_tril: Array
) -> Array:
    """sum w |z|^2."""

    def block_sum(block: PerRow, shared: PyTree) -> Array:
        weighted, tiles = _whiten_block(layout, block, *shared)
        return sum((left * right).sum() for left, right in zip(weighted, tiles, strict=True))

    shared = (mean, invert_lower(scale_tril).T)
    return sum_blocks(block_sum, (rows, weights), shared, layout.block_rows())


@_by_platform
def squared_norms(layout: Layout, rows: Array, mean: Array, scale_tril: Array) -> Array:
    """|z|^2 for each row."""

    def block_norms(block: PerRow, shared: PyTree) -> Array:
        return layout.squared_norms(*_whiten_block(layout, (*block, None, None), *shared))

    return map_blocks(block_norms, (rows,), (mean, invert_lower(scale_tril).T), layout.block_rows())


def without_void_rows(values: Array, weights: Array) -> Array:
    """Zero what is not finite, or overflows when squared, in rows of weight zero.

    Ordinary values stay, because the derivative in a weight at zero depends on them.
    """
    return jnp.where((weights == 0)[:, None] & ~jnp.isfinite(values * values), 0, values)


def _whiten_block(
    layout: Layout, block: PerRow, mean: Array, matrix: Array | None, solve: bool = False
) -> tuple[list[Array], list[Array]]:
    """The tiles of w z and of z."""
    rows, weights, fresh = block

    def residual(columns: slice) -> Array:
        values = rows[:, columns] - mean[columns]
        values = values if weights is None else without_void_rows(values, weights)
        return values if fresh is None else jnp.where(fresh[:, None], values, 0)

    if matrix is None:
        tiles = [residual(tile) for tile in layout.tiles]
    elif solve:
        z = lax.linalg.triangular_solve(matrix, residual(slice(None)), lower=True, transpose_a=True)
        tiles = [z[:, tile] for tile in layout.tiles]
    else:
        tiles = layout.whiten(residual, matrix)
    return (tiles if weights is None else [weights[:, None] * z for z in tiles]), tiles
