"""How each platform arranges the two products of a block: z = r W and z^T z.

W = L^-T is upper triangular. All layouts give the same numbers.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mvn_jax._kernels.linalg import NARROW


class Layout:
    """For CPUs. Few columns are folded, and many are tiled.

    Folding puts `fold` rows side by side, to fill the vector registers; W becomes block diagonal.
    Tiles of columns skip the zero half of W and the mirrored half of z^T z.
    """

    def __init__(self, n: int, d: int) -> None:
        self.d = d
        self.fold = 2 ** math.ceil(math.log2(16 / d)) if d <= NARROW and n * d >= 2**15 else 1
        self.block_rows = 256 * max(4, 2**10 // d)
        width = d * self.fold
        tiles = 1 if d < 48 else min(4, max(2, round(d / 192)))
        edges = [-(-width * tile // (8 * tiles)) * 8 for tile in range(tiles)] + [width]
        self.tiles = [slice(*pair) for pair in itertools.pairwise(edges)]

    def whiten(self, residual: Callable[[slice], Array], whitener: Array) -> list[Array]:
        """The tiles of z, given a function from a range of columns to those of r."""
        if len(whitener) <= NARROW:  # this fuses with what follows, into one read of the rows
            terms = (residual(slice(j, j + 1)) * whitener[j] for j in range(self.d))
            return [functools.reduce(jnp.add, terms)]
        return [residual(slice(tile.stop)) @ whitener[: tile.stop, tile] for tile in self.tiles]

    def unwhiten(self, z: Array, whitener: Array) -> Array:
        """z W^T, which is S^-1 r."""
        parts = [z[:, tile.start :] @ whitener[tile, tile.start :].T for tile in self.tiles]
        return jnp.concatenate(parts, axis=1)

    def product(self, left: Array, right: Array) -> Array:
        """left^T right."""
        if self.d == 1:  # folded rows do not interact, so only the diagonal is read
            return jnp.diag((left * right).sum(axis=0))
        if len(self.tiles) == 1 or left.dtype != jnp.float64:
            return left.T @ right
        # XLA's fastest float64 product needs the transpose as a real copy, made from a cached tile.
        return lax.optimization_barrier(lax.optimization_barrier(left).T) @ right


class AcceleratorLayout(Layout):
    """For GPUs and TPUs: large blocks, and z^T z as many independent partial products."""

    def __init__(self, n: int, d: int) -> None:
        super().__init__(n, d)
        self.fold = 1
        # A few temporaries of 1/64 of the input keep extra memory under a tenth of it.
        self.block_rows = 256 * math.ceil(min(max(n * d / 64, 2**21), 2**26) / (256 * d))
        if d < 512:  # smaller tiles would be limited by memory traffic, not by arithmetic
            self.tiles = [slice(0, d)]

    def product(self, left: Array, right: Array) -> Array:
        if self.d <= NARROW:
            return (left[:, :, None] * right[:, None, :]).sum(axis=0)
        most = max(1, min(256, len(left) // (4 * self.d), 2**22 // self.d**2))
        lanes = 2 ** int(math.log2(most))

        def split(tile: Array) -> Array:
            return pad_rows(tile, lanes).reshape(lanes, -1, tile.shape[1])

        # The barriers keep XLA from merging the lanes into one long reduction again.
        operands = lax.optimization_barrier((split(left), split(right)))
        return lax.optimization_barrier(jnp.einsum("lni,lnj->lij", *operands)).sum(axis=0)


def pad_rows(array: Array, multiple: int) -> Array:
    extra = -len(array) % multiple
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1)) if extra else array
