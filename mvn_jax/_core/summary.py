"""The sufficient statistics of complete rows."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._core.formula import log_density, log_det_cov
from mvn_jax._core.gaussian import mean_and_matrix
from mvn_jax._io import storage
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import (
    cholesky,
    diagonal,
    row_norms,
    solve_lower,
    times_transpose,
    triangular_root,
)
from mvn_jax._kernels.modes import is_traced, namespace
from mvn_jax._status import Status
from mvn_jax._types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """All that the likelihood needs to know about complete rows. A pytree.

    The covariance (divisor n) is held as a lower-triangular `root`, which keeps twice the digits
    of `cov` in the directions of small variance.

    >>> first = Summary.from_moments(10, [0.0], [[1.0]])
    >>> first.merge(Summary.from_moments(10, [2.0], [[1.0]])).cov.round(9).tolist()
    [[2.0]]
    """

    n: Array  # the total weight
    mean: Array
    root: Array
    rows: Array  # of positive weight: the rank of the covariance is below this
    empty_rows: Array = 0
    columns: tuple[Any, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def cov(self) -> Array:
        return times_transpose(self.root)

    @classmethod
    def from_moments(
        cls, n: Any, mean: Any, cov: Any, *, columns: Sequence[Any] | None = None
    ) -> Self:
        """The summary of n rows with this mean and this covariance (divisor n, not n - 1)."""
        mean, cov = mean_and_matrix(mean, cov, "cov")
        if np.shape(n) != () or not (is_traced(n) or 0 < float(n) < np.inf):
            raise ValueError(f"n must be a positive number, not {n}")
        if columns is not None and len(columns) != len(mean):
            raise ValueError(f"{len(columns)} names were given for {len(mean)} columns")
        if is_traced(cov):
            root = cholesky(cov)
        else:
            root = namespace(cov).asarray(_semidefinite_root(np.asarray(cov)), cov.dtype)
        return cls(n, mean, root, n, 0, None if columns is None else tuple(columns))

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows. Named columns are matched by name."""
        self.check_single()
        other.check_single()
        other = other.ordered_like(self)
        xp = namespace(self.mean, other.mean)
        n = self.n + other.n
        mine, theirs = (part.n / xp.where(n > 0, n, 1) for part in (self, other))
        gap = other.mean - self.mean
        stacked = [
            xp.sqrt(mine) * self.root.T,
            xp.sqrt(theirs) * other.root.T,
            xp.sqrt(mine * theirs) * gap[None],
        ]
        return Summary(
            n,
            xp.where(mine >= theirs, self.mean + theirs * gap, other.mean - mine * gap),
            triangular_root(xp.concatenate(stacked)),
            self.rows + other.rows,
            self.empty_rows + other.empty_rows,
            self.columns or other.columns,
        )

    def check_single(self) -> None:
        if self.mean.ndim != 1:
            raise ValueError("this Summary is a batch of summaries; apply jax.vmap to the call")

    def ordered_like(self, other: "Summary") -> "Summary":
        order = column_order(self.columns, len(self.mean), other.columns, len(other.mean))
        return self if order is None else self.select(order)

    def select(self, indices: Sequence[int]) -> "Summary":
        """The summary of these columns, in this order."""
        chosen = np.asarray(indices)
        return dataclasses.replace(
            self,
            mean=self.mean[chosen],
            root=triangular_root(self.root[chosen].T),
            columns=self.columns and tuple(self.columns[index] for index in indices),
        )

    def about(self, mean: Array) -> "Summary":
        """The second moments about a known mean, which costs the rows no degree of freedom."""
        xp = namespace(self.root, mean)
        root = triangular_root(xp.concatenate([self.root.T, (self.mean - mean)[None]]))
        return dataclasses.replace(self, mean=mean, root=root, rows=self.rows + 1)

    def unnamed(self) -> "Summary":
        """Without the names and integer counts that would make `jit` compile again or overflow."""
        n, rows = (
            count if isinstance(count, jax.Array) else float(count) for count in (self.n, self.rows)
        )
        return Summary(n, self.mean, self.root, rows, 0.0)

    def log_likelihood(self, mean: Array, scale_tril: Array) -> Array:
        spread = jnp.column_stack([self.mean - mean, self.root])
        z = solve_lower(scale_tril, spread)
        per_row = log_density(len(z), log_det_cov(scale_tril), (z * z).sum())
        return per_row * jnp.asarray(self.n, per_row.dtype)

    def obstacle(self, stored_as: Any = None) -> Array:
        """The status that no unstructured fit can get past; CONVERGED if there is none.

        `stored_as` is the dtype of the rows, where that is coarser than the summary's.
        """
        xp, limits = namespace(self.root), np.finfo(self.root.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            spread = row_norms(self.root)
            growth = rounding.amplification(self.root, rounding.magnitudes(self.mean, spread))
        underflows = (spread > 0) & (spread < np.sqrt(limits.tiny / limits.eps))
        resolution = rounding.resolution(self.root.dtype if stored_as is None else stored_as)
        status = xp.where(
            growth > 2 * rounding.WORST_TOLERANCE / limits.eps, Status.PRECISION_LIMIT.value, 0
        )
        singular = (self.rows <= len(spread)) | (growth > 1 / resolution)
        status = xp.where(singular, Status.NO_MAXIMUM.value, status)
        out_of_range = (~xp.isfinite(spread + self.mean) | underflows).any()
        return xp.where(out_of_range, Status.NON_FINITE.value, status)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file, atomically."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        epsilon = np.full(self.mean.shape, float(jnp.finfo(self.root.dtype).eps))
        storage.save(path, fields | {"epsilon": epsilon})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, as float64 NumPy arrays."""
        fields = storage.load(path)
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})


def column_order(
    names: tuple[Any, ...] | None, count: int, wanted: tuple[Any, ...] | None, wanted_count: int
) -> list[int] | None:
    """Where each wanted column is among `names`; None if they are in order or have no names."""
    if names is None or wanted is None or names == wanted:
        if count != wanted_count:
            raise ValueError(f"expected {wanted_count} columns, found {count}")
        return None
    if len(names) != len(wanted) or set(names) != set(wanted) or len(set(names)) < len(names):
        raise ValueError(f"expected the columns {list(wanted)}, found {list(names)}")
    return [names.index(name) for name in wanted]


def _semidefinite_root(cov: np.ndarray) -> np.ndarray:
    """A triangular root in which eigenvalues at the level of rounding are exactly zero."""
    rounding_error = 4 * len(cov) * rounding.epsilon(cov.dtype)
    cov = cov.astype(np.float64)
    spread = np.sqrt(np.abs(diagonal(cov)))
    root = cholesky(cov)
    if rounding.amplification(root, spread) < rounding_error**-0.5:
        return root
    scale = np.where(spread > 0, spread, 1)
    variances, axes = np.linalg.eigh(cov / np.outer(scale, scale))
    if variances[0] < -rounding_error * max(1, variances[-1]):
        raise ValueError("cov is not positive semidefinite")
    variances[variances < rounding_error] = 0
    return triangular_root((axes * np.sqrt(variances)).T * spread)
