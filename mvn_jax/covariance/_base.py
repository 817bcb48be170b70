"""What a covariance has to supply, and what follows from that by way of its Cholesky factor."""

from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from mvn_jax._data.needs import MOST_DENSE_COLUMNS
from mvn_jax._kernels import batches, linalg
from mvn_jax._kernels.forms import Block, Pace, Pooled, Sums, count_by_row
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names, pytree

Rows = Float[Array, "... d"]
Mask = Bool[Array, "... d"]  # True where observed
Terms = tuple[Float[Array, "..."], Float[Array, "..."]]
Indices = np.ndarray  # of columns
RowMap = Callable[[Array], Array]  # a linear map of each row


class Structure:
    """A covariance S of shape (*batch, d, d). Its methods serve NumPy and JAX arrays alike.

    A subclass is a `@pytree` that gives `ranks`, `dense` and `terms`. Everything else is derived
    from those, and is overridden only where the structure makes it cheaper.
    """

    ranks: ClassVar[tuple[int, ...]]  # of its arrays, without their batch axes
    # 2 if it is held as S or its inverse, whose rounding counts with the square of the factor's.
    rounding_power: ClassVar[int] = 2
    columns: Names = None

    def dense(self) -> Float[Array, "*batch d d"]:
        """S itself."""
        raise NotImplementedError

    def terms(self, residuals: Rows) -> Terms:
        """log det S, and r^T S^-1 r for each row."""
        raise NotImplementedError

    # Shapes.

    @property
    def width(self) -> int:
        """d, taken from the first axis of the first array that is no batch axis."""
        return jax.tree.leaves(self)[0].shape[-self.ranks[0]]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        pairs = zip(jax.tree.leaves(self), self.ranks, strict=True)
        return jnp.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs))

    def map_batch(self, function: Callable[[Array, int], Array]) -> Self:
        """Apply `function(array, rank)` to each array."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, map(function, leaves, self.ranks))

    def checked(self) -> Self:
        """Raise unless the shapes of its arrays fit together."""
        return self

    # Many rows.

    def prepared(self) -> "Structure":
        """The same matrix, with the work done that all rows share.

        The result is asked only for `terms`, `summed` and `pace`.
        """
        return self

    def summed(self, block: Block) -> Sums:
        """The terms added up over a block of rows, in the way whose gradient is the cheapest."""
        log_det, distances = self.terms(block.residuals())
        return block.sum(block.table.shape[1]), block.sum(log_det), block.sum(distances)

    def pooled(self, rows: Pooled) -> Sums | None:
        """The same for all rows of a fit at once, or None if that would save nothing."""
        return None

    @property
    def pace(self) -> Pace:
        """How many rows make a block."""
        return Pace.of(4 * self.width)

    # Algebra.

    def distances(self, residuals: Rows) -> Float[Array, "..."]:
        return self.prepared().terms(namespace(self, residuals).asarray(residuals))[1]

    def log_det(self) -> Float[Array, "*batch"]:
        return self.prepared().terms(np.zeros(self.width, np.float32))[0]

    def scale_tril(self) -> Float[Array, "*batch d d"]:
        return linalg.cholesky(self.dense())

    def diagonal(self) -> Float[Array, "*batch d"]:
        return linalg.diagonal(self.dense())

    def inverse_diagonal(self) -> Float[Array, "*batch d"]:
        return linalg.squared_norms(linalg.invert_lower(self.scale_tril()).mT)

    def in_unit(self, unit: Array) -> "Structure":
        """S / unit^2, for one number `unit`."""
        return Cholesky(self.scale_tril() / unit)

    def times(self, rows: Rows) -> Rows:
        """S r for each row."""
        return linalg.rows_times(rows, self.dense())

    def solve(self, rows: Rows) -> Rows:
        """S^-1 r for each row."""
        inverse_root = linalg.invert_lower(self.scale_tril())
        return linalg.rows_times(linalg.rows_times(rows, inverse_root.mT), inverse_root)

    def root(self) -> RowMap:
        """z to C z, for a square C with C C^T = S. The map is a pytree."""
        return Partial(_times_matrix, self.scale_tril())

    def draw(self, normal: Callable[[int], Array]) -> Rows:
        """Rows of this covariance, from `normal(k)`, which gives k standard normals for each."""
        return self.root()(normal(self.width))

    def take(self, kept: Indices) -> "Structure":
        """The covariance of these columns."""
        check_dense_size(self.width, "a marginal distribution")
        return Cholesky(linalg.triangular_root(self.scale_tril()[..., kept, :].mT))

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, "Structure"]:
        """The map from residuals in `seen` to those expected in `rest`, and what is left of S."""
        check_dense_size(self.width, "conditioning")
        root, count = self.take(np.concatenate([seen, rest])).scale_tril(), len(seen)
        gain = root[..., count:, :count] @ linalg.invert_lower(root[..., :count, :count])
        return Partial(_times_matrix, gain), Cholesky(root[..., count:, count:])


class Marginalizing(Structure):
    """A structure that can leave out other columns for each row, so that gaps need no matrix."""

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        """In the columns where `mask` is True. The residuals are zero in the others."""
        raise NotImplementedError

    def conditional(self, residuals: Rows, mask: Mask) -> tuple[Rows, Rows]:
        """The expected residuals of each row's gaps, and their variances, given its other cells."""
        raise NotImplementedError

    def prepared_for_gaps(self) -> "Marginalizing":
        return self

    def summed(self, block: Block) -> Sums:
        if block.mask is None:
            return super().summed(block)
        log_dets, distances = self.terms(block.residuals(), block.mask)
        return block.sum(count_by_row(block.mask)), block.sum(log_dets), block.sum(distances)


@pytree
class Cholesky(Structure):
    """S = L L^T, which keeps twice the digits of S in the directions of small variance."""

    factor: Float[Array, "*batch d d"]

    ranks: ClassVar[tuple[int, ...]] = (2,)
    rounding_power = 1

    def dense(self) -> Array:
        return linalg.formed(self.scale_tril())

    def terms(self, residuals: Rows) -> Terms:
        return batches.of_factors(self.factor, residuals)

    def scale_tril(self) -> Array:
        return self.factor

    def diagonal(self) -> Array:
        return linalg.squared_norms(self.scale_tril())


@pytree
class CoarseCholesky(Cholesky):
    """A factor that is trusted only as far as S itself, which it or its slopes may come from."""

    rounding_power = 2

    def scale_tril(self) -> Array:
        """So that a gradient in this pytree has nothing above the diagonal."""
        return namespace(self).tril(self.factor)


def check_dense_size(width: int, what: str) -> None:
    """Refuse to form a huge matrix that the caller has not asked for."""
    if width > MOST_DENSE_COLUMNS:
        raise ValueError(
            f"with this covariance, {what} needs a dense {width:,} x {width:,} matrix, and those "
            f"are limited to {MOST_DENSE_COLUMNS:,} columns"
        )


def with_batch_axis(array: Array, rank: int) -> Array:
    """For `map_batch`: a last batch axis of length one, if there are any."""
    return namespace(array).expand_dims(array, -rank - 1) if array.ndim > rank else array


def _times_matrix(matrix: Array, rows: Array) -> Array:
    return linalg.rows_times(rows, matrix.mT)
