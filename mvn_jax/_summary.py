"""The sufficient statistics of complete rows."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._arrays.moments import checked_moments
from mvn_jax._arrays.numbers import epsilon_of
from mvn_jax._io import storage
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import is_traced, namespace, plain_rules
from mvn_jax._runtime.types import Matrix, Names, Scalar, Vector, pytree, static


@pytree
class Summary:
    """All that the likelihood needs to know about complete rows. A pytree.

    The covariance (divisor n) is held as a lower-triangular `root`, which keeps twice the digits
    of `cov` in the directions of small variance.

    >>> first = Summary.from_moments(10, [0.0], [[1.0]])
    >>> first.merge(Summary.from_moments(10, [2.0], [[1.0]])).cov.round(9).tolist()
    [[2.0]]
    """

    n: Scalar  # the total weight
    mean: Vector
    root: Matrix
    rows: Scalar  # of positive weight: the rank of the covariance is below this
    empty_rows: Scalar
    epsilon: Vector  # the machine epsilon of the coarsest type that each column was stored in
    columns: Names = static(default=None)

    @property
    def cov(self) -> Matrix:
        return linalg.formed(self.root)

    @classmethod
    @plain_rules
    def from_moments(
        cls, n: Scalar, mean: Any, cov: Any, *, columns: Sequence[Any] | None = None
    ) -> Self:
        """The summary of n rows with this mean and this covariance (divisor n, not n - 1)."""
        mean, cov, names, epsilon = checked_moments(mean, cov, "cov")
        cov = cov.dense() if hasattr(cov, "dense") else cov
        if mean.ndim != 1 or cov.ndim != 2:
            raise ValueError(
                f"a Summary has one mean and one cov, not {mean.shape} and {cov.shape}"
            )
        if np.shape(n) != () or not (is_traced(n) or 0 < float(n) < np.inf):
            raise ValueError(f"n must be a positive number, not {n}")
        columns = None if columns is None else tuple(columns)
        if columns is not None and len(columns) != len(mean):
            raise ValueError(f"{len(columns)} names were given for {len(mean)} columns")
        for axis in (0, 1):
            cov = labels.in_order(cov, names, columns, "the moments and `columns`", axis)
        mean = labels.in_order(mean, names, columns, "the moments and `columns`")
        xp = namespace(cov)
        if is_traced(cov):
            root = linalg.cholesky(cov)
        else:
            root = xp.asarray(_semidefinite_root(np.asarray(cov), epsilon), cov.dtype)
        stored = xp.full(len(mean), epsilon_of(cov.dtype), cov.dtype)
        return cls(n, mean, root, n, 0, stored, columns or names)

    @plain_rules
    def merge(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows. Named columns are matched by name."""
        self.check_single()
        other.check_single()
        other = other.with_columns(self.columns, len(self.mean))
        xp, n = namespace(self.mean, other.mean), self.n + other.n
        mine, theirs = (part.n / xp.where(n > 0, n * 1.0, 1) for part in (self, other))
        gap = other.mean - self.mean
        stacked = [
            xp.sqrt(mine) * self.root.T,
            xp.sqrt(theirs) * other.root.T,
            xp.sqrt(mine * theirs) * gap[None],
        ]
        root = linalg.triangular_root(xp.concatenate(stacked))
        coarser = xp.maximum(self.epsilon * (mine > 0), other.epsilon * (theirs > 0))
        return Summary(
            n,
            xp.where(mine >= theirs, self.mean + theirs * gap, other.mean - mine * gap),
            root,
            self.rows + other.rows,
            self.empty_rows + other.empty_rows,
            xp.maximum(coarser, epsilon_of(root.dtype)),
            self.columns or other.columns,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file, atomically."""
        storage.save(path, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, as float64 NumPy arrays."""
        return cls(**storage.load(path))

    def check_single(self) -> None:
        if self.mean.ndim != 1:
            raise ValueError("this Summary is a batch of summaries; apply jax.vmap to the call")

    def with_columns(self, columns: Names, count: int) -> "Summary":
        """With its columns in this order."""
        order = labels.column_order(self.columns, len(self.mean), columns, count)
        return self if order is None else self.select(order)

    def select(self, indices: Sequence[int]) -> "Summary":
        """The summary of these columns, in this order."""
        chosen = np.asarray(indices)
        return dataclasses.replace(
            self,
            mean=self.mean[chosen],
            root=linalg.triangular_root(self.root[chosen].T),
            epsilon=self.epsilon[chosen],
            columns=self.columns and tuple(self.columns[index] for index in indices),
        )

    def unnamed(self) -> "Summary":
        """Without the names and integer counts that would make `jit` compile again or overflow."""
        n, rows = (x if isinstance(x, jax.Array) else float(x) for x in (self.n, self.rows))
        return Summary(n, self.mean, self.root, rows, 0.0, self.epsilon)


def _semidefinite_root(cov: np.ndarray, eps: float) -> np.ndarray:
    """A triangular root in which eigenvalues at the level of rounding are exactly zero."""
    rounding_error = 4 * len(cov) * eps
    cov = cov.astype(np.float64)
    spread = np.sqrt(np.abs(linalg.diagonal(cov)))
    root = linalg.cholesky(cov)
    if rounding.amplification(root, spread) < rounding_error**-0.5:
        return np.asarray(root)
    scale = np.where(spread > 0, spread, 1)
    variances, axes = np.linalg.eigh(cov / np.outer(scale, scale))
    if variances[0] < -rounding_error * max(1, variances[-1]):
        raise ValueError("cov is not positive semidefinite")
    variances[variances < rounding_error] = 0
    return np.asarray(linalg.triangular_root((axes * np.sqrt(variances)).T * spread))
