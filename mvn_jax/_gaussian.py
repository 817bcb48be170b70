"""A normal distribution: its density, draws, divergences, marginals and conditionals."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from mvn_jax import _density
from mvn_jax._arrays import digits, labels
from mvn_jax._arrays.moments import checked_moments
from mvn_jax._arrays.numbers import Numbers, as_numbers
from mvn_jax._arrays.wording import listing
from mvn_jax._data.likelihood import log_density
from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import is_traced, namespace, plain_rules
from mvn_jax._runtime.placement import host_float64, to_host
from mvn_jax._runtime.programs import in_place, program
from mvn_jax._runtime.threads import by_blocks
from mvn_jax._runtime.types import Array, Names, PyTree
from mvn_jax.covariance import Structure, as_structure
from mvn_jax.covariance._base import log_densities, squared_distances

Result = TypeVar("Result")
Columns = Sequence[Any] | np.ndarray | int | str


@jax.tree_util.register_pytree_node_class
class Gaussian:
    """A mean (..., d) with a covariance, given as `cov` or as its Cholesky factor. A pytree.

    `cov` is a matrix (..., d, d), a number, or a structure such as `LowRank`, which `covariance`
    keeps; `cov` and `scale_tril` are dense, and formed on demand. Labels on the arguments become
    `columns`. With NumPy arrays alone, every method computes in float64 and gives NumPy arrays.

    >>> both = Gaussian([0.0, 0.0], [[4.0, 1.0], [1.0, 1.0]])
    >>> first = both.condition([1], [2.0])
    >>> first.mean.round(9).tolist(), first.cov.round(9).tolist()
    ([2.0], [[3.0]])
    """

    mean: Float[Array, "*batch d"]
    structure: Structure
    columns: Names
    index: labels.Index | None  # of a mean for each row of a frame

    @plain_rules
    def __init__(self, mean: Any, cov: Any = None, *, scale_tril: Any = None) -> None:
        if (cov is None) == (scale_tril is None):
            raise ValueError("give exactly one of cov and scale_tril")
        kind, matrix = ("scale_tril", scale_tril) if cov is None else ("cov", cov)
        self.mean, matrix, self.columns, _ = checked_moments(mean, matrix, kind)
        if cov is None and matrix.ndim:
            matrix = matrix * namespace(matrix).sign(linalg.diagonal(matrix))[..., None, :]
        self.structure = as_structure(matrix, self.mean.shape[-1], kind)
        index = labels.row_index(mean) if self.mean.ndim == 2 else None
        self.index = None if index is None else labels.Index(index)
        if self.structure.width != self.width:
            raise ValueError(
                f"the mean has {self.width} columns, but {kind} has {self.structure.width}"
            )
        if not is_traced(log_det := _apply(_log_det, self)) and not np.isfinite(log_det).all():
            raise ValueError("the covariance is not positive definite")

    @classmethod
    def of(
        cls, mean: Array, structure: Structure, columns: Names = None, index: Any = None
    ) -> Self:
        """Without any checks."""
        return cls.tree_unflatten((columns, index), (mean, structure))

    def tree_flatten(self) -> tuple[tuple[Array, Structure], Any]:
        return (self.mean, self.structure), (self.columns, self.index)

    @classmethod
    def tree_unflatten(cls, names: Any, leaves: tuple[Array, Structure]) -> Self:
        gaussian = object.__new__(cls)
        (gaussian.mean, gaussian.structure), (gaussian.columns, gaussian.index) = leaves, names
        return gaussian

    def __repr__(self) -> str:
        names = "" if self.columns is None else f", columns={listing(self.columns)}"
        return f"Gaussian(mean={self.mean!r}, covariance={self.covariance!r}{names})"

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.mean.shape[:-1], self.structure.batch_shape)

    @property
    def covariance(self) -> Any:
        """The structure."""
        return getattr(self.structure, "own", self.structure)

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        held = getattr(self.structure, "matrix", None)
        return _apply(_dense, self) if held is None else held

    @property
    def scale_tril(self) -> Float[Array, "*batch d d"]:
        return _apply(_scale_tril, self)

    @property
    def sd(self) -> Float[Array, "*batch d"]:
        """The standard deviations, which need no dense matrix."""
        return _apply(_sd, self)

    def logpdf(self, x: Float[Array, "... d"], mask: Any = None) -> Float[Array, "..."]:
        """The log-density of each row, in the columns where `mask` is True."""
        return self._each_row(log_densities, x, mask)

    def mahalanobis(self, x: Float[Array, "... d"], mask: Any = None) -> Float[Array, "..."]:
        """The squared Mahalanobis distance of each row from the mean."""
        return self._each_row(squared_distances, x, mask)

    def sample(self, key: jax.Array, shape: int | Sequence[int] = ()) -> Float[Array, "... d"]:
        """Draws of shape (*shape, *batch, d), differentiable in the mean and the covariance."""
        sizes = (*np.atleast_1d(np.array(shape, int)).tolist(), *self.batch_shape)
        return scoped(
            lambda self: self.mean + draw(self.structure, key, sizes, self.mean.dtype),
            self,
            traced=key,
        )

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats."""
        return _apply(_entropy, self)

    def kl(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """The Kullback-Leibler divergence KL(self || other), in nats."""
        other = getattr(other, "gaussian", other)  # of a Fit
        order = labels.column_order(other.columns, other.width, self.columns, self.width)
        labels.check_same_rows(
            first=self.index and self.index.labels, other=other.index and other.index.labels
        )
        return _apply(_kl, self, other if order is None else other.marginal(self.columns or ()))

    def marginal(self, columns: Columns) -> "Gaussian":
        """The distribution of these columns, given by name or by position, in this order."""
        kept = self._places(columns)
        parts = scoped(lambda self: (self.mean[..., kept], self.structure.take(kept)), self)
        return Gaussian.of(*parts, self._names(kept), self.index)

    def condition(self, columns: Columns, values: Float[Array, "... k"]) -> "Gaussian":
        """The distribution of the other columns, where these k have the `values`.

        With values of shape (n, k), it has a mean for each of the n rows.
        """
        seen, given = self._places(columns), as_numbers(values, "the values")
        rest = np.setdiff1d(np.arange(self.width), seen)
        known, names = given.values, labels.last_labels(given)
        if len(seen) == 1 and known.shape[-1:] != (1,):  # one column, as a number or a vector
            known, names = known[..., None], None
        if known.shape[-1:] != seen.shape or not len(rest):
            raise ValueError(
                f"condition needs some columns left, and values of shape (..., {len(seen)}); "
                f"it got {len(seen)} of the {self.width} columns, and {known.shape}"
            )
        known = labels.in_order(known, names, self._names(seen), "the values")
        index = given.index if known.ndim == 2 else None
        labels.check_same_rows(mean=self.index and self.index.labels, values=index)
        if not is_traced(known) and not np.isfinite(known).all():
            raise ValueError("the values must be finite; for rows with gaps, use impute")

        def given_values(self: Gaussian, known: Array) -> tuple[Array, Structure]:
            regress, covariance = self.structure.given(seen, rest)
            base, centre = self.mean[..., rest], self.mean[..., seen]

            def expected(rows: Any) -> Array:
                return base + regress(residuals(known[rows], centre))

            is_table = namespace(self, known) is np and known.ndim == 2 and not self.batch_shape
            return by_blocks(expected, known) if is_table else expected(...), covariance

        index = self.index if index is None else labels.Index(index)
        return Gaussian.of(*scoped(given_values, self, known), self._names(rest), index)

    def _each_row(self, function: Any, x: Any, mask: Any) -> Array:
        mean: Any = self.mean
        if self.index is not None:
            mean = Numbers(mean, self.index.labels, self.columns)
        arguments = _density.matched(x, mean, self.structure, "cov", mask, names=self.columns)
        if self.width == 1 and arguments.rows.shape[-1:] != (1,):  # a vector is one column
            rows, mask = jax.tree.map(lambda a: a[..., None], (arguments.rows, arguments.mask))
            arguments = arguments._replace(rows=rows, mask=mask)
        if namespace(arguments) is not np:
            return _density.each_row(function, arguments)
        return scoped(lambda: _density.each_host_row(function, arguments))

    def _places(self, columns: Any) -> np.ndarray:
        is_one = isinstance(columns, str) or not hasattr(columns, "__len__")
        wanted = [columns] if is_one else list(columns)
        wanted = [column.item() if hasattr(column, "item") else column for column in wanted]
        if len(wanted) == self.width and all(isinstance(column, bool) for column in wanted):
            return np.flatnonzero(wanted)
        by_position = {j - back: j for back in (self.width, 0) for j in range(self.width)}
        by_name = {name: j for j, name in enumerate(self.columns or ())}
        known = by_name if by_name.keys() >= set(wanted) else by_position
        if unknown := sorted((c for c in wanted if c not in known), key=by_name.__contains__):
            there = listing(self.columns) if self.columns else f"0 to {self.width - 1}"
            raise ValueError(f"there is no column {unknown[0]!r}; the columns are {there}")
        places = np.array([known[column] for column in wanted], int)
        if not 0 < len(set(places.tolist())) == len(places):
            raise ValueError(f"give at least one column, and none twice, not {listing(wanted)}")
        return places

    def _names(self, places: np.ndarray) -> Names:
        return self.columns and tuple(self.columns[place] for place in places)


@plain_rules
def scoped(function: Callable[..., Result], *arguments: PyTree, traced: Any = None) -> Result:
    """Host arguments give float64 NumPy results, even if a user's structure computes in JAX."""
    if namespace(arguments) is not np or is_traced(traced):
        return function(*arguments)
    with host_float64():
        return to_host(function(*arguments))


def residuals(rows: Array, mean: Array) -> Array:
    """rows - mean, with the digits of whichever is on the host."""
    if namespace(rows, mean) is np:
        return np.subtract(rows, mean, dtype=np.float64)
    dtype = jax.numpy.result_type(rows, mean, np.float32)
    return _density.Residuals(*digits.centring(rows, mean, dtype)).formed().astype(dtype)


def draw(covariance: Structure, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if not isinstance(key, jax.Array):
        raise TypeError("key must be a JAX random key, such as jax.random.key(0)")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return covariance.draw(lambda count: _normal(key, shape=(*shape, count), dtype=dtype))


@program
def _normal(key: jax.Array, *, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(key, shape, dtype)


def _apply(function: Callable[..., Array], *gaussians: Gaussian) -> Array:
    unnamed = (Gaussian.of(gaussian.mean, gaussian.structure) for gaussian in gaussians)
    return scoped(_compiled(function), *unnamed)


_compiled = functools.cache(in_place)


def _dense(gaussian: Gaussian) -> Array:
    return gaussian.structure.dense()


def _scale_tril(gaussian: Gaussian) -> Array:
    return gaussian.structure.scale_tril()


def _log_det(gaussian: Gaussian) -> Array:
    return gaussian.structure.log_det()


def _sd(gaussian: Gaussian) -> Array:
    return gaussian.structure.diagonal() ** 0.5


def _entropy(gaussian: Gaussian) -> Array:
    entropy = -log_density(gaussian.width, gaussian.structure.log_det(), gaussian.width)
    return namespace(entropy).broadcast_to(entropy, gaussian.batch_shape)[()]


def _kl(first: Gaussian, second: Gaussian) -> Array:
    ours, theirs = first.structure, second.structure
    spread = ours.trace_against(theirs) - first.width + theirs.log_det() - ours.log_det()
    return (spread + theirs.distances(first.mean - second.mean)) / 2
