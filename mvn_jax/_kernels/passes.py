"""The passes over complete rows: whiten a block, z = L^-1 r, reduce it, and keep nothing of it."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from mvn_jax._kernels import lists
from mvn_jax._kernels.accelerator import AcceleratorLayout
from mvn_jax._kernels.blocks import by_platform, exceeds, over_blocks, over_shards
from mvn_jax._kernels.gradients import joined
from mvn_jax._kernels.layouts import Layout, Moments
from mvn_jax._kernels.linalg import diagonal, invert_lower
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.triangular import invert_by_halves
from mvn_jax._runtime.modes import stored
from mvn_jax._runtime.types import Array, PyTree

_LONG_PASS = 10**6  # values, which take longer than a second way to pass over them takes to choose
_STORED_ROWS = 2**22  # for so many, a number each is not worth blocks
_PRODUCT_ROWS = 1024  # whose products of pairs of columns stay in a cache
_ROWS_PER_COLUMN = 8  # with fewer, the d^3 work of choosing is not small beside the pass


def is_long(rows: Array) -> bool:
    n, d = rows.shape
    return exceeds(n * d, _LONG_PASS) and n >= _ROWS_PER_COLUMN * d


def whitener_for(rows: Array, scale_tril: Array) -> Array:
    """W = L^-T, so that z = r W."""
    if len(scale_tril) < 32 or not exceeds(rows.size, _LONG_PASS):
        return invert_lower(scale_tril).T
    # LAPACK would wake its threads, which then spin through the pass and take a third of the CPU.
    return by_platform(lambda cpu: (invert_by_halves if cpu else invert_lower)(scale_tril), rows).T


def moments(residuals: Residuals, matrix: Array | None) -> Moments:
    """sum w z and sum w z z^T. `matrix` is W, or None for z = r."""

    def kernel(layout: Layout, shard: Residuals, matrix: Array | None) -> PyTree:
        return layout.moments(shard, matrix), None

    return _on_each_shard(kernel, residuals, matrix)[0]


def moments_by_weights(rows: Array, centre: Array, weights: Array) -> Moments:
    """sum w r and sum w r r^T for each row of `weights`, from products that they all share."""
    d = len(centre)

    def on_block(block: PyTree, centre: Array, skip: Array | None) -> PyTree:
        residuals = Residuals(block[0], centre).without(skip).formed()
        with_ones = lists.rows_last(jnp.pad(residuals, ((0, 0), (0, 1)), constant_values=1))
        return lists.outer(with_ones, with_ones) @ block[1], None

    def on_shard(shard: PyTree, centre: Array) -> PyTree:
        def run(on_cpu: bool) -> PyTree:
            limit = _PRODUCT_ROWS if on_cpu else max(2**16, len(shard[0]) // (8 * d))
            return over_blocks(on_block, shard, centre, limit)

        return by_platform(run, shard[0])

    packed, _ = over_shards(on_shard, (rows, weights.T), centre)
    both = jnp.moveaxis(lists.unpacked(packed), -1, 0)
    return both[:, d, :d], both[:, :d, :d]


def squared_norms(residuals: Residuals, scale_tril: Array, summed: bool) -> Array:
    """|z|^2 for each row, or their weighted sum."""

    def kernel(layout: Layout, shard: Residuals, matrices: tuple[Array, Array]) -> PyTree:
        def by_substitution(block: Residuals, shared: PyTree, skip: Array | None) -> PyTree:
            rows, scale_tril = joined(block, shared[0]), shared[1][0]
            columns = [rows.columns(slice(j, j + 1)).formed().ravel() for j in range(layout.d)]
            norms = unrolled_norms(columns, scale_tril)
            if not summed:
                return None, norms
            weights = rows.kept_weights(skip)
            return stored(norms if weights is None else weights * norms).sum(), None

        def by_product(block: Residuals, shared: PyTree, skip: Array | None) -> PyTree:
            rows, whitener = joined(block, shared[0]), shared[1][1]
            if not summed:
                return None, sum((z * z).sum(axis=1) for z in layout.whiten(rows, whitener))
            weights = 1 if rows.weights is None else rows.weights[:, None]
            tiles = layout.whiten(rows.without(skip), whitener)
            return sum((weights * z * z).sum() for z in tiles), None

        per_row, common = shard.split()
        on_block = by_substitution if layout.d <= layout.unrolled_width else by_product
        # Without blocks it is one read, which stores nothing but a number for each row.
        stores_too_many = summed and exceeds(shard.rows.shape[0], _STORED_ROWS)
        if on_block is by_substitution and not stores_too_many:
            return on_block(per_row, (common, matrices), None)
        return over_blocks(on_block, per_row, (common, matrices), layout.block_rows)

    matrices = scale_tril, whitener_for(residuals.rows, scale_tril)
    total, each = _on_each_shard(kernel, residuals, matrices)
    return total if summed else each


def quadratic(residuals: Residuals, whitener: Array | None, matrix: Array, vector: Array) -> Array:
    """z . (z matrix + vector) for each row."""

    def kernel(
        layout: Layout, shard: Residuals, shared: tuple[Array | None, Array, Array]
    ) -> PyTree:
        return None, layout.quadratic(shard, *shared)

    return _on_each_shard(kernel, residuals, (whitener, matrix, vector))[1]


def pulls(residuals: Residuals, whitener: Array) -> tuple[Array, Array]:
    """|z|^2 and w S^-1 r for each row."""

    def kernel(layout: Layout, shard: Residuals, whitener: Array) -> PyTree:
        def on_block(block: Residuals, shared: PyTree, _: Array | None) -> PyTree:
            z = jnp.concatenate(layout.whiten(joined(block, shared[0]), shared[1]), axis=1)
            weighted = z if block.weights is None else block.weights[:, None] * z
            return None, ((z * z).sum(axis=1), layout.unwhiten(weighted, shared[1]))

        per_row, common = shard.split()
        return over_blocks(on_block, per_row, (common, whitener), layout.block_rows)

    return _on_each_shard(kernel, residuals, whitener)[1]


def unrolled_norms(columns: Sequence[Array], scale_tril: Array) -> Array:
    """|z|^2 by forward substitution, entry by entry, over any batch axes."""
    z: list[Array] = []
    reciprocals = 1 / diagonal(scale_tril)
    for i in range(scale_tril.shape[-1]):
        rest = columns[i]
        for j in range(i):
            rest -= scale_tril[..., i, j] * z[j]
        z.append(rest * reciprocals[..., i])
    return functools.reduce(jnp.add, (entry * entry for entry in z))


def _on_each_shard(kernel: Callable[..., PyTree], residuals: Residuals, shared: PyTree) -> PyTree:
    """`kernel(layout, shard, shared)`, with the layout of the platform that it is compiled for."""

    def on_shard(shard: Residuals, both: PyTree) -> PyTree:
        def run(on_cpu: bool) -> PyTree:
            whole = joined(shard, both[0])
            return kernel((Layout if on_cpu else AcceleratorLayout)(whole), whole, both[1])

        return by_platform(run, shard.rows)

    per_row, common = residuals.split()
    return over_shards(on_shard, per_row, (common, shared))
