"""How a GPU or a TPU arranges a pass over complete rows.

What counts there is how often the rows are written and read, and how many kernels are launched.
So the blocks are few and large, and narrow rows need none.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._kernels.blocks import accelerator_rows, over_blocks
from mvn_jax._kernels.gradients import joined, unopened
from mvn_jax._kernels.layouts import Layout, Moments, abreast, column_tiles, pad_rows, unfolded
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.types import Array, PyTree

_REDUCED_COLUMNS = 8  # up to here, all sums of a pass fit in the registers of one reduction
_PRODUCT_COLUMNS = 64  # narrower rows are put side by side, to fill the tile of a product
_ALIGNMENT = 8  # columns: the fast products need rows that start at a multiple of 32 bytes
_TILED_COLUMNS = 512  # smaller tiles would be limited by memory traffic, not by arithmetic
_LANE_ROWS = 256  # a float32 sum of more loses digits, as the roundings of repeated values add up
_LANE_ROWS_PER_COLUMN = 8  # with fewer, the partial products would not be small beside the rows
_MOST_LANES = 2**14


class AcceleratorLayout(Layout):
    """A block is cut into lanes of rows, whose products are independent and then added up."""

    unrolled_width = 16

    def __init__(self, residuals: Residuals) -> None:
        self.d = residuals.rows.shape[1]
        self.tiles = column_tiles(self.d) if self.d >= _TILED_COLUMNS else [slice(None)]
        self.block_rows = _block_rows(residuals, self.d, copies=3)

    def moments(self, residuals: Residuals, whitener: Array | None) -> Moments:
        if jax.export.is_symbolic_dim(residuals.rows.size):
            return super().moments(residuals, whitener)
        if self.d <= _REDUCED_COLUMNS:
            return _by_reduction(residuals, whitener)
        return _by_products(residuals, whitener)

    def fold(self, residuals: Residuals, whitener: Array | None) -> int:
        return 1


def _by_products(residuals: Residuals, whitener: Array | None) -> Moments:
    """One kernel centres a block, stores it and adds it up. A product then gives its scatter."""
    d = residuals.rows.shape[1]
    fold = max(1, _PRODUCT_COLUMNS // d)
    count = 2 if d >= _TILED_COLUMNS else 1  # of tiles, which are alike, and so are their products
    width = _ALIGNMENT * math.ceil(fold * d / count / _ALIGNMENT)

    def on_block(block: Residuals, shared: PyTree, skip: Array | None) -> PyTree:
        rows, whitener = joined(block, shared[0]), shared[1]
        lanes = _lane_count(len(rows.rows) // fold, width)

        def tile(index: int) -> Array:
            columns = rows.columns(slice(index * width, min((index + 1) * width, d)))
            return _arranged(columns.without(skip).formed(), lanes, fold, width)

        weights = rows.weights
        if weights is not None:  # one for each cell, as folded rows differ in theirs
            cells = jnp.broadcast_to(weights[:, None], (len(weights), min(d, width)))
            weights = _arranged(cells, lanes, fold, width)
        return _tile_moments([tile(index) for index in range(count)], weights, whitener), None

    per_row, common = residuals.split()
    if whitener is not None:
        whitener = jnp.pad(abreast(whitener, fold), (0, count * width - fold * d))
    copies = 1 + (whitener is not None or residuals.weights is not None)
    limit = _block_rows(residuals, count * width / fold, copies)
    both, _ = over_blocks(on_block, per_row, (common, whitener), limit)
    total = both[-1] if whitener is None else both[-1] @ whitener
    return unfolded(total, both[:-1], fold, d)


def _arranged(table: Array, lanes: int, fold: int, width: int) -> Array:
    """As (lanes, rows, width), with `fold` rows abreast, and zeros in what is left over."""
    folded = pad_rows(table, lanes * fold * _ALIGNMENT).reshape(lanes, -1, fold * table.shape[1])
    return jnp.pad(folded, ((0, 0), (0, 0), (0, width - folded.shape[2])))


def _tile_moments(tiles: list[Array], weights: Array | None, whitener: Array | None) -> Array:
    """sum w z z^T, with sum w r as one more row."""
    count = len(tiles)

    def weighted(tiles: list[Array]) -> list[Array]:
        return tiles if weights is None else [weights * tile for tile in tiles]

    totals = lax.optimization_barrier([tile.sum(axis=1) for tile in weighted(tiles)])
    # The barriers make XLA store the tiles, and keep it from merging the lanes into one long sum.
    if whitener is not None:
        tiles = _whitened(tiles, whitener)
    if weights is None:
        left = right = lax.optimization_barrier(tiles)
    else:
        left, right = lax.optimization_barrier((weighted(tiles), tiles))

    @functools.cache
    def product(i: int, j: int) -> Array:
        if j > i:
            return product(j, i).mT
        return lax.optimization_barrier(left[i].mT @ right[j])

    products = [[product(i, j) for j in range(count)] for i in range(count)]
    return jnp.block([*products, [total[:, None] for total in totals]]).sum(axis=0)


def _whitened(tiles: list[Array], whitener: Array) -> list[Array]:
    """The barriers keep the reshapes out of the products, where jax 0.10 may fail to tile them."""
    count, (lanes, length, width) = len(tiles), tiles[0].shape
    flat = lax.optimization_barrier([tile.reshape(-1, width) for tile in tiles])
    parts = whitener.reshape(count, width, count, width)
    terms = [[flat[i] @ parts[i, :, j] for i in range(j + 1)] for j in range(count)]
    whitened = lax.optimization_barrier([functools.reduce(jnp.add, column) for column in terms])
    return [tile.reshape(lanes, length, width) for tile in whitened]


def _by_reduction(residuals: Residuals, whitener: Array | None) -> Moments:
    """All sums and products from one kernel, which loads each row once."""
    (n, d), (per_row, common) = residuals.rows.shape, residuals.split()

    def on_block(block: Residuals, shared: PyTree, skip: Array | None) -> PyTree:
        common, whitener = shared
        length, sums = len(block.rows), []
        # The last rows are a lane of their own, which spares all others a check of their place.
        in_whole_lanes = length - length % _LANE_ROWS
        for start, stop in [(0, in_whole_lanes), (in_whole_lanes, length)]:
            if start < stop:
                rows = joined(_between(block, start, stop), common)
                sums.append(
                    _lane_sums(rows.without(None if skip is None else skip - start), whitener)
                )
        return functools.reduce(jnp.add, sums), None

    # XLA stores rows that are whitened or weighted, so those need blocks.
    copies = (whitener is not None) + (residuals.weights is not None)
    limit = _block_rows(residuals, d, copies) if copies else n
    sums, _ = over_blocks(on_block, per_row, (common, whitener), limit)
    lower, upper = np.tril_indices(d)
    place = np.zeros((d, d), np.int32)
    place[lower, upper] = place[upper, lower] = d + np.arange(len(lower))
    return sums[:d], sums[place]


def _between(per_row: Residuals, start: int, stop: int) -> Residuals:
    return jax.tree.map(lambda array: lax.slice_in_dim(array, start, stop), per_row)


def _lane_sums(rows: Residuals, whitener: Array | None) -> Array:
    """sum w z, and then the lower triangle of sum w z z^T."""
    n, d = rows.rows.shape
    shape = (-1, min(n, _LANE_ROWS))
    z = [rows.columns(slice(j, j + 1)).formed().reshape(shape) for j in range(d)]
    if whitener is not None:
        terms = [[z[i] * whitener[i, j] for i in range(j + 1)] for j in range(d)]
        z = [functools.reduce(jnp.add, entry) for entry in terms]
    weighted = z if rows.weights is None else [rows.weights.reshape(shape) * entry for entry in z]
    products = [weighted[i] * z[j] for i, j in zip(*np.tril_indices(d), strict=True)]
    return _sums_together(*weighted, *products).sum(axis=1)


def _reduced_together(*tables: Array) -> Array:
    zeros = (np.zeros((), tables[0].dtype),) * len(tables)
    sums = lax.reduce(tables, zeros, lambda some, more: tuple(map(lax.add, some, more)), (1,))
    return jnp.stack(sums)


# The sums along each lane of several tables. Autodiff would unroll a reduction of a tuple.
_sums_together = unopened(
    _reduced_together, lambda *tables: jnp.stack([table.sum(axis=1) for table in tables])
)


def _block_rows(residuals: Residuals, width: float, copies: int) -> int:
    """So many copies of a block, and its partial products, fit in the memory of a pass."""
    row_bytes = (copies + 2 / _LANE_ROWS_PER_COLUMN) * width * residuals.mean.dtype.itemsize
    return accelerator_rows(residuals.rows, row_bytes)


def _lane_count(n: int, width: int) -> int:
    length = max(_LANE_ROWS, _LANE_ROWS_PER_COLUMN * width)
    return min(max(1, -(-n // length)), _MOST_LANES)
