"""A structure of the user's own, and any `cov` argument as a `Structure`."""

from collections.abc import Callable
from typing import Protocol, Self, runtime_checkable

import jax
from jax.typing import ArrayLike
from jaxtyping import Float

from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, pytree
from mvn_jax.covariance._base import Cholesky, Rows, Structure, Terms
from mvn_jax.covariance._dense import Dense, Precision
from mvn_jax.covariance._diagonal import Diagonal


@runtime_checkable
class Covariance(Protocol):
    """Any pytree with these three methods can stand for a covariance S."""

    def distances(self, residuals: Float[Array, "... d"]) -> Float[Array, "..."]:
        """r^T S^-1 r for each row: its squared Mahalanobis distance."""

    def log_det(self) -> Float[Array, "..."]:
        """log det S."""

    def dense(self) -> Float[Array, "... d d"]:
        """S itself, for what the other two cannot answer, such as rows with gaps."""


@pytree
class UsersStructure(Structure):
    """Gives a `Covariance` the other methods."""

    own: Covariance

    @property
    def width(self) -> int:
        return self._shape()[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._shape()[:-2]

    def map_batch(self, function: Callable[[Array, int], Array]) -> Self:
        batch = self.batch_shape

        def on_batched(leaf: Array) -> Array:
            batched = batch and leaf.shape[: len(batch)] == batch
            return function(leaf, leaf.ndim - len(batch)) if batched else leaf

        return jax.tree.map(on_batched, self)

    def dense(self) -> Array:
        return self.own.dense()

    def terms(self, residuals: Rows) -> Terms:
        return self.own.log_det(), self.own.distances(residuals)

    def _shape(self) -> tuple[int, ...]:
        return jax.eval_shape(lambda own: own.dense(), self.own).shape


def as_structure(matrix: ArrayLike | Covariance, d: int | None, kind: str = "cov") -> Structure:
    """`matrix` is a structure, an array, or a number for that multiple of the d x d identity.

    `kind` says whether it is the "cov", its "scale_tril" or its inverse, the "precision".
    """
    if hasattr(matrix, "log_det"):
        if kind != "cov":
            raise ValueError(f"a covariance structure is given as cov, not as {kind}")
        if isinstance(matrix, Structure):
            return matrix.checked()
        if not isinstance(matrix, Covariance) or jax.tree_util.all_leaves([matrix]):
            raise TypeError(
                f"{type(matrix).__name__} must be a pytree, such as a NamedTuple, with the "
                "methods distances, log_det and dense"
            )
        return UsersStructure(matrix)
    xp = namespace(matrix)
    matrix = xp.asarray(matrix)
    if matrix.ndim == 0:
        variance = matrix ** {"cov": 1, "scale_tril": 2, "precision": -1}[kind]
        return Diagonal(xp.broadcast_to(variance, (d or 1,)))
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        advice = "; for variances, use mvn.Diagonal" * (matrix.ndim == 1)
        raise ValueError(f"{kind} must have shape (..., d, d), not {matrix.shape}{advice}")
    if kind == "scale_tril":
        return Cholesky(xp.tril(matrix))
    return Dense(matrix) if kind == "cov" else Precision(matrix)
