"""How a CPU arranges the two products of a pass: z = r W and z^T z.

W = L^-T is upper triangular. `accelerator.py` has the other layout, with the same numbers.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._kernels.blocks import exceeds, over_blocks
from mvn_jax._kernels.forms import BLOCKED_WIDTH
from mvn_jax._kernels.gradients import joined
from mvn_jax._kernels.linalg import NARROW
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.types import Array, PyTree

Moments = tuple[Array, Array]  # sum w z and sum w z z^T

_REGISTER_BYTES = 64
_FOLDED_VALUES = 2**15  # fewer are not worth arranging
_LONGEST_RUN = 256  # rows in a product that is narrower than `BLOCKED_WIDTH`
_TILED_WIDTH = 56  # from here on, the quarter that tiles skip pays for their smaller products


class Layout:
    """Few columns are folded, and many are tiled.

    Folding puts rows side by side, to fill the vector registers; W becomes block diagonal.
    Tiles of columns skip the zero half of W and the mirrored half of z^T z.
    """

    unrolled_width = NARROW  # up to here, substitution entry by entry beats a matrix product

    def __init__(self, residuals: Residuals) -> None:
        self.d = residuals.rows.shape[1]
        self.block_rows, self.tiles = 256 * max(4, 2**10 // self.d), column_tiles(self.d)

    def whiten(self, rows: Residuals, whitener: Array | None) -> list[Array]:
        """The tiles of z. Without a whitener, z = r."""
        if whitener is None:
            return [rows.columns(tile).formed() for tile in self.tiles]
        if len(whitener) <= NARROW:  # this fuses with what follows
            terms = (
                rows.columns(slice(j, j + 1)).formed() * whitener[j] for j in range(len(whitener))
            )
            return [functools.reduce(jnp.add, terms)]
        return [rows.columns(slice(t.stop)).formed() @ whitener[: t.stop][:, t] for t in self.tiles]

    def unwhiten(self, z: Array, whitener: Array) -> Array:
        """z W^T, which is S^-1 r."""
        parts = [z[:, t.start :] @ whitener[t, t.start :].T for t in self.tiles]
        return jnp.concatenate(parts, axis=1)

    def moments(self, residuals: Residuals, whitener: Array | None) -> Moments:
        d, (per_row, common), fold = self.d, residuals.split(), self.fold(residuals, whitener)
        common, whitener = abreast((common, whitener), fold)

        def on_block(block: Residuals, shared: PyTree, skip: Array | None) -> PyTree:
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

        (sums, products), _ = over_blocks(on_block, per_row, (common, whitener), self.block_rows)
        tiles = range(len(sums))
        scatter = jnp.block(
            [[products[i][j] if j <= i else products[j][i].T for j in tiles] for i in tiles]
        )
        return unfolded(jnp.concatenate(sums), scatter, fold, d)

    def quadratic(
        self, residuals: Residuals, whitener: Array | None, matrix: Array, vector: Array
    ) -> Array:
        """z . (z matrix + vector) for each row. In reverse, that is a pass for the moments."""
        (per_row, common), fold = residuals.split(), self.fold(residuals, whitener)

        def on_block(block: Residuals, shared: PyTree, _: Array | None) -> PyTree:
            common, whitener, matrix, vector = shared
            z = jnp.concatenate(self.whiten(joined(_folded(block, fold), common), whitener), axis=1)
            products = (z * (z @ matrix + vector)).reshape(-1, self.d)
            return None, products.sum(axis=1)[: block.rows.shape[0]]

        shared = abreast((common, whitener, matrix, vector), fold)
        return over_blocks(on_block, per_row, shared, self.block_rows)[1]

    def fold(self, residuals: Residuals, whitener: Array | None) -> int:
        """How many rows to put side by side."""
        needs_product = whitener is not None and self.d > NARROW
        is_one_run = 1 < self.d < BLOCKED_WIDTH and exceeds(residuals.rows.shape[0], _LONGEST_RUN)
        if needs_product or not (is_one_run or exceeds(residuals.rows.size, _FOLDED_VALUES)):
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


def column_tiles(d: int) -> list[slice]:
    if d < _TILED_WIDTH:
        return [slice(None)]
    tiles = min(4, max(2, round(d / 192)))
    edges = [-(-d * tile // (8 * tiles)) * 8 for tile in range(tiles)] + [d]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def unfolded(total: Array, scatter: Array, fold: int, d: int) -> Moments:
    """The moments of rows, from those of `fold` rows abreast."""
    starts = range(0, fold * d, d)
    on_diagonal = (scatter[k : k + d, k : k + d] for k in starts)
    return total[: fold * d].reshape(fold, d).sum(axis=0), functools.reduce(jnp.add, on_diagonal)


def abreast(shared: PyTree, fold: int) -> PyTree:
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
        weights = jnp.repeat(pad_rows(weights, fold).reshape(-1, fold), d, axis=1)
    folded = block.each_part(lambda part: pad_rows(part, fold).reshape(-1, fold * d))
    return folded._replace(weights=weights)


def _kept(size: int, skip: Array | None, fold: int, d: int) -> Array:
    """Which entries of a folded block are neither padding nor another block's to count."""
    row = jnp.arange(-(-size // fold), dtype=jnp.int32)[:, None]
    place = np.arange(fold * d, dtype=np.int32) // d if fold > 1 else 0  # within a folded row

    def folded_rows_before(edge: Array | int) -> Array | int:
        return (edge + (fold - 1) - place) // fold

    return row < folded_rows_before(size) if skip is None else row >= folded_rows_before(skip)


def pad_rows(array: Array, multiple: int) -> Array:
    extra = -len(array) % multiple
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1)) if extra else array
