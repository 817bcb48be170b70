"""How each platform arranges the two products of a pass: z = r W and z^T z.

W = L^-T is upper triangular. All layouts give the same numbers.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._kernels.blocks import exceeds, over_blocks
from mvn_jax._kernels.gradients import joined
from mvn_jax._kernels.linalg import NARROW
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.types import Array, PyTree

Moments = tuple[Array, Array]  # sum w z and sum w z z^T

_REGISTER_BYTES = 64
_FOLDED_VALUES = 2**15  # fewer are not worth arranging
_TILED_WIDTH = 56  # from here on, the quarter that tiles skip pays for their smaller products


class Layout:
    """For CPUs. Few columns are folded, and many are tiled.

    Folding puts rows side by side, to fill the vector registers; W becomes block diagonal.
    Tiles of columns skip the zero half of W and the mirrored half of z^T z.
    """

    unrolled_width = NARROW  # up to here, substitution entry by entry beats a matrix product

    def __init__(self, residuals: Residuals) -> None:
        self.d = residuals.rows.shape[1]
        self.block_rows, self.tiles = 256 * max(4, 2**10 // self.d), column_tiles(self.d)

    def whiten(self, rows: Residuals, matrix: Array | None) -> list[Array]:
        """The tiles of z. `matrix` is W, or None for z = r."""
        if matrix is None:
            return [rows.columns(tile).formed() for tile in self.tiles]
        if len(matrix) <= NARROW:  # this fuses with what follows
            terms = (rows.columns(slice(j, j + 1)).formed() * matrix[j] for j in range(len(matrix)))
            return [functools.reduce(jnp.add, terms)]
        return [rows.columns(slice(t.stop)).formed() @ matrix[: t.stop][:, t] for t in self.tiles]

    def unwhiten(self, z: Array, whitener: Array) -> Array:
        """z W^T, which is S^-1 r."""
        parts = [z[:, t.start :] @ whitener[t, t.start :].T for t in self.tiles]
        return jnp.concatenate(parts, axis=1)

    def moments(self, residuals: Residuals, matrix: Array | None) -> Moments:
        d, (per_row, common), fold = self.d, residuals.split(), self._fold(residuals, matrix)
        common, matrix = _abreast((common, matrix), fold)

        def on_block(block: Residuals, shared: PyTree, skip: Any) -> PyTree:
            rows = joined(_folded(block, fold), shared[0])
            tiles = self.whiten(rows, shared[1])
            if skip is not None or block.rows.shape[0] % fold:
                tiles = [jnp.where(_kept(len(block.rows), skip, fold, d), z, 0) for z in tiles]
            weights = rows.weights
            weighted = tiles if weights is None else [weights * z for z in tiles]
            products = [
                [self.product(left, right) for right in tiles[: row + 1]]
                for row, left in enumerate(weighted)
            ]
            return ([left.sum(axis=0) for left in weighted], products), None

        (sums, products), _ = over_blocks(on_block, per_row, (common, matrix), self.block_rows)
        tiles = range(len(sums))
        scatter = jnp.block(
            [[products[i][j] if j <= i else products[j][i].T for j in tiles] for i in tiles]
        )
        on_diagonal = (scatter[k : k + d, k : k + d] for k in range(0, fold * d, d))
        total = jnp.concatenate(sums).reshape(fold, d).sum(axis=0)
        return total, functools.reduce(jnp.add, on_diagonal)

    def quadratic(
        self, residuals: Residuals, whitener: Array | None, matrix: Array, vector: Array
    ) -> Array:
        """z . (z matrix + vector) for each row. In reverse, that is a pass for the moments."""
        (per_row, common), fold = residuals.split(), self._fold(residuals, whitener)

        def on_block(block: Residuals, shared: PyTree, _: Any) -> PyTree:
            common, whitener, matrix, vector = shared
            z = jnp.concatenate(self.whiten(joined(_folded(block, fold), common), whitener), axis=1)
            products = (z * (z @ matrix + vector)).reshape(-1, self.d)
            return None, products.sum(axis=1)[: block.rows.shape[0]]

        shared = _abreast((common, whitener, matrix, vector), fold)
        return over_blocks(on_block, per_row, shared, self.block_rows)[1]

    def _fold(self, residuals: Residuals, matrix: Array | None) -> int:
        if not exceeds(residuals.rows.size, _FOLDED_VALUES) or (
            matrix is not None and self.d > NARROW
        ):
            return 1
        lanes = _REGISTER_BYTES / residuals.mean.dtype.itemsize
        return 2 ** max(0, math.ceil(math.log2(lanes / self.d)))

    def product(self, left: Array, right: Array) -> Array:
        """left^T right."""
        if self.d == 1:  # folded rows do not interact, so only the diagonal is read
            return jnp.diag((left * right).sum(axis=0))
        if len(self.tiles) == 1 or left.dtype != jnp.float64:
            return left.T @ right
        # XLA's fastest float64 product needs the transpose as a real copy, made from a cached tile.
        return lax.optimization_barrier(lax.optimization_barrier(left).T) @ right


class AcceleratorLayout(Layout):
    """For GPUs and TPUs, where what counts is how often the rows are written and read."""

    unrolled_width = 16

    _FUSED_WHITENING = 5  # up to here, XLA keeps the whitening inside the one reduction
    _TILED_WIDTH = 512  # smaller tiles would be limited by memory traffic, not by arithmetic
    _BLOCKS = 12  # for each copy of a block: this keeps extra memory under a tenth of the input
    _FEWEST_VALUES = 2**21  # in a block, or launching it would take longer than running it
    _LANE_VALUES = 2**20  # in all partial products

    def __init__(self, residuals: Residuals) -> None:
        self.d, self.block_rows = residuals.rows.shape[1], self._rows(residuals, copies=2)
        self.tiles = column_tiles(self.d) if self.d >= self._TILED_WIDTH else [slice(None)]

    def moments(self, residuals: Residuals, matrix: Array | None) -> Moments:
        """With a column of ones beside z, a single product gives both sums."""
        d, (per_row, common) = self.d, residuals.split()
        if d <= (NARROW if matrix is None else self._FUSED_WHITENING):
            return _in_one_reduction(residuals, matrix)
        if len(self.tiles) > 1:
            return super().moments(residuals, matrix)

        def on_block(block: Residuals, shared: PyTree, skip: Any) -> PyTree:
            rows, matrix = joined(block, shared[0]), shared[1]
            z: Array = jnp.pad(rows.formed(), ((0, 0), (0, 1)), constant_values=1)
            if skip is not None:
                z = jnp.where(_kept(len(z), skip, 1, d), z, 0)
            if matrix is not None:
                z = z @ matrix
            return self.product(z if rows.weights is None else rows.weights[:, None] * z, z), None

        if matrix is not None:
            matrix = jnp.eye(d + 1, dtype=matrix.dtype).at[:d, :d].set(matrix)
        copies = 1 + (matrix is not None) + (residuals.weights is not None)
        limit = self._rows(residuals, max(copies, 1.5) * (d + 1) / d)
        both = over_blocks(on_block, per_row, (common, matrix), limit)[0]
        return both[d, :d], both[:d, :d]

    def product(self, left: Array, right: Array) -> Array:
        """As many independent partial products, which also keeps float32 sums short."""
        n, d = left.shape[0], left.shape[1]
        if not isinstance(n, int):
            return left.T @ right
        lanes = 2 ** int(math.log2(max(1, min(256, n // (4 * d), self._LANE_VALUES // d**2))))

        def split(tile: Array) -> Array:
            return _pad_rows(tile, lanes).reshape(lanes, -1, tile.shape[1])

        # The barriers keep XLA from merging the lanes into one long reduction again.
        if left is right:
            left = right = lax.optimization_barrier(split(left))
        else:
            left, right = lax.optimization_barrier((split(left), split(right)))
        return lax.optimization_barrier(jnp.einsum("lni,lnj->lij", left, right)).sum(axis=0)

    def _fold(self, residuals: Residuals, matrix: Array | None) -> int:
        return 1

    def _rows(self, residuals: Residuals, copies: float) -> int:
        n, d = residuals.rows.shape
        if not exceeds(n * d, self._FEWEST_VALUES):
            return n
        blocks = math.ceil(self._BLOCKS * copies * residuals.widening)
        return 256 * math.ceil(max(n / blocks, self._FEWEST_VALUES / d) / 256)


def column_tiles(d: int) -> list[slice]:
    if d < _TILED_WIDTH:
        return [slice(None)]
    tiles = min(4, max(2, round(d / 192)))
    edges = [-(-d * tile // (8 * tiles)) * 8 for tile in range(tiles)] + [d]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _in_one_reduction(residuals: Residuals, whitener: Array | None) -> Moments:
    """Each entry of [z, 1]^T [z, 1] is computed from the rows afresh, so nothing is stored."""
    d = residuals.rows.shape[1]

    def entries(places: np.ndarray) -> Array:
        columns = np.minimum(places, d - 1)
        if whitener is None:
            z = residuals.columns(columns).formed()
        else:
            parts = (residuals.columns(slice(j, j + 1)).formed() for j in range(d))
            z = functools.reduce(jnp.add, map(jnp.multiply, parts, whitener[:, columns]))
        return jnp.where(places < d, z, 1)

    lower, upper = np.tril_indices(d + 1)
    products = entries(lower) * entries(upper)
    if residuals.weights is not None:
        products *= residuals.weights[:, None]
    place = np.zeros((d + 1, d + 1), np.int32)
    place[lower, upper] = place[upper, lower] = np.arange(len(lower))
    both = products.sum(axis=0)[place]
    return both[d, :d], both[:d, :d]


def _abreast(shared: PyTree, fold: int) -> PyTree:
    """Vectors and matrices for folded rows."""

    def widen(part: Array) -> Array:
        if part.ndim == 1:
            return jnp.tile(part, fold)
        return jnp.kron(np.eye(fold, dtype=part.dtype), part)

    return shared if fold == 1 else jax.tree.map(widen, shared)


def _folded(block: Residuals, fold: int) -> Residuals:
    """With `fold` rows abreast, and weights that broadcast against them."""
    d, weights = block.rows.shape[1], block.weights
    if fold == 1:
        return block._replace(weights=None if weights is None else weights[:, None])
    if weights is not None:
        weights = jnp.repeat(_pad_rows(weights, fold).reshape(-1, fold), d, axis=1)
    folded = block.each_part(lambda part: _pad_rows(part, fold).reshape(-1, fold * d))
    return folded._replace(weights=weights)


def _kept(size: int, skip: Any, fold: int, d: int) -> Array:
    """Which entries of a folded block are neither padding nor another block's to count."""
    row = jnp.arange(-(-size // fold), dtype=jnp.int32)[:, None]
    place = np.arange(fold * d, dtype=np.int32) // d if fold > 1 else 0
    edge = ((size if skip is None else skip) + (fold - 1) - place) // fold
    return row < edge if skip is None else row >= edge


def _pad_rows(array: Array, multiple: int) -> Array:
    extra = -len(array) % multiple
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1)) if extra else array
