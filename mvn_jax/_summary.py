"""The sufficient statistics of complete rows."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mvn_jax._arrays import labels
from mvn_jax._arrays.moments import checked_moments
from mvn_jax._arrays.numbers import epsilon_of
from mvn_jax._io import storage
from mvn_jax._kernels import linalg, merging, roots, rounding
from mvn_jax._kernels.reduce import Reduction
from mvn_jax._runtime.modes import cast, is_traced, namespace, plain_rules
from mvn_jax._runtime.types import Matrix, Names, Scalar, Vector, pytree, static
from mvn_jax._runtime.values import Value


@pytree
class Summary(Value):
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
    # What rounding has kept out of the first four fields. It is zero until `merge` runs in JAX.
    lost: Reduction = dataclasses.field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]
    # A matrix of zeros, with that part of the derivative of `cov` which a singular root lacks.
    remainder: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.remainder is None:  # in no memory, and known even under `jit`
            zero = self.root.dtype.type(0)
            object.__setattr__(self, "remainder", np.broadcast_to(zero, self.root.shape))
        if self.lost is None:
            xp, dtype = jnp if is_traced(self.root) else np, self.root.dtype
            zeros = xp.zeros(self.mean.shape, dtype), xp.zeros(self.root.shape, dtype)
            object.__setattr__(self, "lost", Reduction(0.0, *zeros, 0.0))
        super().__post_init__()

    @property
    def cov(self) -> Matrix:
        formed = linalg.formed(self.root)
        return formed + self.remainder if is_traced(self.remainder) else formed

    def whole_root(self) -> roots.Root:
        """`root`, with the further columns that give its square all the derivative of `cov`."""
        if not is_traced(self.remainder):
            return self.root
        return jnp.concatenate([self.root, roots.faint_columns(self.root, self.remainder)], axis=1)

    @classmethod
    def empty(cls, d: int, dtype: DTypeLike | None = None) -> Self:
        """The summary of no rows, in JAX arrays, with which a loop of `merge` can start.

        >>> float(Summary.empty(3).n)
        0.0
        """
        if not isinstance(d, int | np.integer) or d < 1:
            raise ValueError(f"d must be a positive number of columns, not {d!r}")
        dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"a Summary is held in float32 or float64, not {dtype}")
        zero, epsilon = jnp.zeros((), dtype), jnp.full(d, epsilon_of(dtype), dtype)
        return cls(zero, jnp.zeros(d, dtype), jnp.zeros((d, d), dtype), zero, 0, epsilon)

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
    def merge(self, other: "Summary", decay: Scalar = 1.0) -> "Summary":
        """The summary of both sets of rows. Named columns are matched by name.

        The weight of this summary is first multiplied by `decay`, so that old rows fade.
        """
        self.check_single()
        other.check_single()
        if np.shape(decay) != () or not (is_traced(decay) or 0 <= float(decay) < np.inf):
            raise ValueError(f"decay must be a finite number that is not negative, not {decay}")
        other = other.with_columns(self.columns, len(self.mean))
        decay = decay if is_traced(decay) else float(decay)
        if namespace(self, other, decay) is np:
            moments, epsilon = _merged_on_host(self, other, decay)
            lost = Reduction(0.0, np.zeros(moments.mean.shape), np.zeros(moments.root.shape), 0.0)
            remainder = None
        else:
            moments, lost, remainder, epsilon = merging.merged(
                self._running(), other._running(), decay, 1 - decay
            )
        empty_rows, columns = self.empty_rows + other.empty_rows, self.columns or other.columns
        return Summary(*moments, empty_rows, epsilon, columns, lost=lost, remainder=remainder)

    def _running(self) -> merging.Running:
        plain = self.unnamed()
        moments = Reduction(plain.n, self.mean, self.root, plain.rows)
        return merging.Running(moments, self.lost, self.remainder, self.epsilon)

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
        if isinstance(self.root, np.ndarray):
            root, remainder = linalg.triangular_root(self.root[chosen].T), None
        else:
            root, remainder = roots.triangulated(
                self.root[chosen], self.remainder[chosen][:, chosen]
            )
        names = self.columns and tuple(self.columns[index] for index in indices)
        moments = self.n, self.mean[chosen], root, self.rows
        return Summary(*moments, self.empty_rows, self.epsilon[chosen], names, remainder=remainder)

    def unnamed(self) -> "Summary":
        """Without the names and integer counts that would make `jit` compile again or overflow."""
        n, rows = (x if isinstance(x, jax.Array) else float(x) for x in (self.n, self.rows))
        return dataclasses.replace(self, n=n, rows=rows, empty_rows=0.0, columns=None)


def _merged_on_host(first: Summary, second: Summary, decay: float) -> tuple[Reduction, Vector]:
    """In float64, where what rounding loses does not add up to anything."""
    first, second = cast((first, second), np.float64)
    kept = first.n if decay == 1 else decay * first.n  # a count stays an integer
    n = kept + second.n
    mine, theirs = (kept / n, second.n / n) if n else (0.0, 0.0)
    gap = second.mean - first.mean
    mean = first.mean + theirs * gap if mine >= theirs else second.mean - mine * gap
    stacked = [
        np.sqrt(mine) * first.root.T,
        np.sqrt(theirs) * second.root.T,
        np.sqrt(mine * theirs) * gap[None],
    ]
    root = linalg.triangular_root(np.concatenate(stacked))
    rows = second.rows + (first.rows if decay else 0)
    coarser = np.maximum(first.epsilon * (mine > 0), second.epsilon * (theirs > 0))
    return Reduction(n, mean, root, rows), np.maximum(coarser, epsilon_of(root.dtype))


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
