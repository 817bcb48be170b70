"""Rows that are p x q matrices, with one covariance down them and another across."""

from typing import Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays.labels import strip_labels
from mvn_jax._kernels import linalg
from mvn_jax._kernels.forms import Block, Pace, Sums
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, pytree
from mvn_jax.covariance._base import Indices, RowMap, Rows, Structure, Terms
from mvn_jax.covariance._dense import Dense, FromEntries


@pytree
class Kronecker(FromEntries):
    """The covariance kron(left, right), of shapes (..., p, p) and (..., q, q).

    Column i q + j belongs to row i of `left` and row j of `right`. A row costs O(p q (p + q)).

    >>> Kronecker([[2.0]], [[1.0, 0.5], [0.5, 1.0]]).dense().tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """

    left: Float[Array, "*batch p p"]
    right: Float[Array, "*batch q q"]

    ranks = (2, 2)

    def __post_init__(self) -> None:
        strip_labels(self, left=None, right=None)

    def checked(self) -> Self:
        shapes = np.shape(self.left), np.shape(self.right)
        if any(len(shape) < 2 or shape[-1] != shape[-2] for shape in shapes):
            raise ValueError(f"Kronecker takes two square matrices, not {shapes[0]}, {shapes[1]}")
        return self

    @property
    def width(self) -> int:
        return self.left.shape[-1] * self.right.shape[-1]

    def entries(self, kept: Indices) -> Array:
        down, across = np.divmod(kept, self.right.shape[-1])
        return self.left[..., down[:, None], down] * self.right[..., across[:, None], across]

    def terms(self, residuals: Rows) -> Terms:
        return self.prepared().terms(residuals)

    def prepared(self) -> Structure:
        left, right = self._roots()
        log_det = right.shape[-1] * linalg.log_det_of_root(left)
        log_det = log_det + left.shape[-1] * linalg.log_det_of_root(right)
        return _Whiteners(linalg.invert_lower(left), linalg.invert_lower(right), log_det)

    def scale_tril(self) -> Array:
        return Kronecker(*self._roots()).dense()

    def diagonal(self) -> Array:
        return _outer(*(part.diagonal() for part in self._parts()))

    def in_unit(self, unit: Array) -> Structure:
        return Kronecker(self.left, self.right / unit**2)

    def inverse_diagonal(self) -> Array:
        return _outer(*(part.inverse_diagonal() for part in self._parts()))

    def times(self, rows: Rows) -> Rows:
        return _both_sides(self.left, self.right, rows)

    def solve(self, rows: Rows) -> Rows:
        left, right = map(linalg.invert_lower, self._roots())
        return _both_sides(left.mT, right.mT, _both_sides(left, right, rows))

    def root(self) -> RowMap:
        return Partial(_both_sides, *self._roots())

    def take(self, kept: Indices) -> Structure:
        if (grid := self._grid(kept)) is None:
            return super().take(kept)
        down, across = grid
        return Kronecker(
            self.left[..., down[:, None], down], self.right[..., across[:, None], across]
        )

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, Structure]:
        """The structure survives if whole rows, or whole columns, of the p x q matrix are seen."""
        seen_grid, other_grid = self._grid(seen), self._grid(rest)
        if seen_grid is None or other_grid is None:
            return super().given(seen, rest)
        xp, maps, remaining = namespace(self), [], []
        for part, known, others in zip(self._parts(), seen_grid, other_grid, strict=True):
            if set(known) == set(others):
                maps.append((others[:, None] == known).astype(part.matrix.dtype))
                remaining.append(part.matrix[..., others[:, None], others])
                continue
            regress, left_over = part.given(known, others)
            units = np.eye(len(known), dtype=part.matrix.dtype)
            units = units.reshape(len(known), *(1,) * len(part.batch_shape), -1)
            maps.append(xp.moveaxis(regress(units), 0, -1))
            remaining.append(left_over.dense())
        return Partial(_both_sides, *maps), Kronecker(*remaining)

    def _parts(self) -> tuple[Dense, Dense]:
        return Dense(self.left), Dense(self.right)

    def _roots(self) -> list[Array]:
        return [part.scale_tril() for part in self._parts()]

    def _grid(self, columns: Indices) -> tuple[Indices, Indices] | None:
        """The rows and the columns of the p x q matrix whose crossings these are, in order."""
        q = self.right.shape[-1]
        down, across = (np.array(list(dict.fromkeys(part)), int) for part in np.divmod(columns, q))
        is_grid = np.array_equal((down[:, None] * q + across).ravel(), columns)
        return (down, across) if is_grid else None


@pytree
class _Whiteners(Structure):
    """A `Kronecker` by the inverses of its two Cholesky factors."""

    left: Array
    right: Array
    log_determinant: Array

    @property
    def pace(self) -> Pace:
        return Pace.of(4 * len(self.left) * len(self.right))

    def summed(self, block: Block) -> Sums:
        """Each product takes the last axis and puts its result first, so nothing is transposed."""
        p, q = len(self.left), len(self.right)

        def whiten(rows: Array) -> Array:
            across = self.right @ rows.reshape(-1, q).T
            return (self.left @ across.reshape(-1, p).T).reshape(p * q, -1)

        z = whiten(block.table) - whiten(block.shift)
        return block.sum(p * q), block.sum(self.log_determinant), block.sum((z * z).sum(axis=0))

    def terms(self, residuals: Rows) -> Terms:
        z = _both_sides(self.left, self.right, residuals)
        return self.log_determinant, linalg.squared_norms(z)


def _both_sides(left: Array, right: Array, rows: Array) -> Array:
    """kron(left, right) r for each row."""
    matrices = rows.reshape(*rows.shape[:-1], left.shape[-1], right.shape[-1])
    product = left @ (matrices @ right.mT)
    return product.reshape(*product.shape[:-2], left.shape[-2] * right.shape[-2])


def _outer(left: Array, right: Array) -> Array:
    product = left[..., :, None] * right[..., None, :]
    return product.reshape(*product.shape[:-2], -1)
