"""A normal distribution: its density, draws, divergences, marginals and conditionals."""

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from mvn_jax import _density
from mvn_jax._arrays import digits, labels
from mvn_jax._arrays.moments import checked_moments
from mvn_jax._arrays.numbers import Numbers, as_numbers
from mvn_jax._arrays.wording import listing
from mvn_jax._data.likelihood import log_density
from mvn_jax._kernels import linalg
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.modes import namespace, plain_rules, where_known
from mvn_jax._runtime.programs import device_program, host_or_jax, in_place, program
from mvn_jax._runtime.threads import by_blocks
from mvn_jax._runtime.types import Array, Names
from mvn_jax._runtime.values import Value, read_only
from mvn_jax.covariance import Cholesky, Covariance, Dense, Structure, as_structure
from mvn_jax.covariance._base import CoarseCholesky, RowMap
from mvn_jax.covariance._custom import UsersStructure
from mvn_jax.covariance._divergence import twice_divergence
from mvn_jax.covariance._passes import Formula

Columns = Sequence[Hashable] | np.ndarray | int | str
Labels = tuple[Names, labels.Index | None]


class _Parts(NamedTuple):
    """A Gaussian without its labels, which would make a program compile again."""

    mean: Float[Array, "*batch d"]
    structure: Structure

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.mean.shape[:-1], self.structure.batch_shape)


@jax.tree_util.register_pytree_node_class
class Gaussian(Value):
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
    _carried: Structure  # what stands for the covariance among the leaves of the pytree

    @plain_rules
    def __init__(
        self,
        mean: ArrayLike,
        cov: ArrayLike | Covariance | None = None,
        *,
        scale_tril: ArrayLike | None = None,
    ) -> None:
        if (cov is None) == (scale_tril is None):
            raise ValueError("give exactly one of cov and scale_tril")
        kind, given = ("scale_tril", scale_tril) if cov is None else ("cov", cov)
        centre, matrix, columns, _ = checked_moments(mean, given, kind)
        if cov is None and matrix.ndim:
            matrix = matrix * namespace(matrix).sign(linalg.diagonal(matrix))[..., None, :]
        d = centre.shape[-1]
        structure = as_structure(matrix, d, kind)
        if structure.width != d:
            raise ValueError(f"the mean has {d} columns, but {kind} has {structure.width}")
        rows = labels.row_index(mean) if centre.ndim == 2 else None
        index = None if rows is None else labels.Index(rows)
        self._fill(centre, structure, _carried(structure), (columns, index))
        _check_definite(_apply(_log_det, self._carried))

    @classmethod
    def of(
        cls,
        mean: Array,
        structure: Structure,
        columns: Names = None,
        index: labels.Index | None = None,
    ) -> Self:
        """Without any checks."""
        gaussian = object.__new__(cls)
        gaussian._fill(mean, structure, _carried(structure), (columns, index))
        return gaussian

    def tree_flatten(self) -> tuple[tuple[Array, Structure], Labels]:
        return (self.mean, self._carried), (self.columns, self.index)

    @classmethod
    def tree_unflatten(cls, names: Labels, leaves: tuple[Array, Structure]) -> Self:
        mean, structure = leaves
        gaussian = object.__new__(cls)
        gaussian._fill(mean, structure, structure, names)
        return gaussian

    def _fill(self, mean: Array, structure: Structure, carried: Structure, names: Labels) -> None:
        self.mean, self.structure, self._carried = read_only((mean, structure, carried))
        self.columns, self.index = names

    def __repr__(self) -> str:
        names = "" if self.columns is None else f", columns={listing(self.columns)}"
        return f"Gaussian(mean={self.mean!r}, covariance={self.covariance!r}{names})"

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._parts.batch_shape

    @property
    def covariance(self) -> Covariance:
        """The structure."""
        structure = self.structure
        return structure.own if isinstance(structure, UsersStructure) else structure

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        if isinstance(self.structure, Dense | Cholesky):  # at hand, or one product away
            return self.structure.dense()
        return _apply(_dense, self.structure)

    @property
    def scale_tril(self) -> Float[Array, "*batch d d"]:
        return _apply(_scale_tril, self._carried)

    @property
    def sd(self) -> Float[Array, "*batch d"]:
        """The standard deviations, which need no dense matrix."""
        return _apply(_sd, self.structure)

    def logpdf(
        self, x: Float[Array, "... d"], mask: Bool[Array, "... d"] | None = None
    ) -> Float[Array, "..."]:
        """The log-density of each row, in the columns where `mask` is True."""
        return self._each_row(log_density, x, mask)

    def mahalanobis(
        self, x: Float[Array, "... d"], mask: Bool[Array, "... d"] | None = None
    ) -> Float[Array, "..."]:
        """The squared Mahalanobis distance of each row from the mean."""
        return self._each_row(_distance, x, mask)

    def sample(self, key: jax.Array, shape: int | Sequence[int] = ()) -> Float[Array, "... d"]:
        """Draws of shape (*shape, *batch, d), differentiable in the mean and the covariance."""
        sizes = (*np.atleast_1d(np.array(shape, int)).tolist(), *self.batch_shape)
        if namespace(self) is np:
            return host_or_jax(lambda: self.mean + draw(self.structure, key, sizes, float), key=key)
        _check_key(key)
        like = jax.ShapeDtypeStruct((*sizes, self.width), self.mean.dtype)
        return _compiled_draws(self._parts, key, like=like)

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats."""
        return _apply(_entropy, self._parts)

    def kl(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """The Kullback-Leibler divergence KL(self || other), in nats."""
        other = getattr(other, "gaussian", other)  # of a Fit
        order = labels.column_order(other.columns, other.width, self.columns, self.width)
        labels.check_same_rows(first=self._row_labels, other=other._row_labels)
        if order is not None:
            other = other._in_places(np.array(order))
        return _apply(_kl, self._parts, other._parts)

    def marginal(self, columns: Columns) -> "Gaussian":
        """The distribution of these columns, given by name or by position, in this order.

        Where columns are named by numbers, a number is a name.
        """
        return self._in_places(self._places(columns))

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
        rows = given.index if known.ndim == 2 else None
        labels.check_same_rows(mean=self._row_labels, values=rows)
        _check_finite(known)
        conditioned = functools.partial(_conditioned, seen, rest)
        mean, structure = host_or_jax(conditioned, self._parts, known)
        index = self.index if rows is None else labels.Index(rows)
        return Gaussian.of(mean, structure, self._names(rest), index)

    @property
    def _parts(self) -> _Parts:
        return _Parts(self.mean, self.structure)

    @property
    def _row_labels(self) -> object:
        return None if self.index is None else self.index.labels

    def _in_places(self, kept: np.ndarray) -> "Gaussian":
        def take(mean: Array, structure: Structure) -> tuple[Array, Structure]:
            return mean[..., kept], structure.take(kept)

        mean, structure = host_or_jax(take, self.mean, self.structure)
        return Gaussian.of(mean, structure, self._names(kept), self.index)

    def _each_row(self, formula: Formula, x: Array, mask: Array | None) -> Array:
        mean: Array | Numbers = self.mean
        if self.index is not None:
            mean = Numbers(self.mean, self.index.labels, self.columns)
        arguments = _density.matched(x, mean, self.structure, "cov", mask, names=self.columns)
        if self.width == 1 and arguments.rows.shape[-1:] != (1,):  # a vector is one column
            rows, mask = jax.tree.map(lambda a: a[..., None], (arguments.rows, arguments.mask))
            arguments = arguments._replace(rows=rows, mask=mask)
        if namespace(arguments) is not np:
            return _density.each_row(formula, arguments)
        return host_or_jax(lambda: _density.each_host_row(formula, arguments))

    def _places(self, columns: Columns) -> np.ndarray:
        """The positions of columns that are given by name, by position, or by a boolean mask."""
        wanted = _as_list(columns)
        if len(wanted) == self.width and all(isinstance(column, bool) for column in wanted):
            return np.flatnonzero(np.array(wanted))
        known = {name: place for place, name in enumerate(self.columns or ())}
        if _numbers_are_positions(self.columns):
            known |= {place: place % self.width for place in range(-self.width, self.width)}
        if unknown := [column for column in wanted if column not in known]:
            there = listing(self.columns) if self.columns else f"0 to {self.width - 1}"
            raise ValueError(f"there is no column {unknown[0]!r}; the columns are {there}")
        places = [known[column] for column in wanted]
        if not places or len(set(places)) < len(places):
            raise ValueError(f"give at least one column, and none twice, not {listing(wanted)}")
        return np.array(places, int)

    def _names(self, places: np.ndarray) -> Names:
        return self.columns and tuple(self.columns[place] for place in places)


def residuals(rows: Array, mean: Array) -> Array:
    """rows - mean, with the digits of whichever is on the host."""
    if namespace(rows, mean) is np:
        return np.subtract(rows, mean, dtype=np.float64)
    dtype = jax.numpy.result_type(rows, mean, np.float32)
    return _formed(Residuals(*digits.centring(rows, mean, dtype)), dtype=dtype)


@device_program
def _formed(parts: Residuals, *, dtype: DTypeLike) -> Array:
    return parts.formed().astype(dtype)


def draw(covariance: Structure, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    _check_key(key)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return covariance.draw(lambda k: _normal(key, like=jax.ShapeDtypeStruct((*shape, k), dtype)))


@program
def _normal(key: jax.Array, *, like: jax.ShapeDtypeStruct) -> Array:
    return jax.random.normal(key, like.shape, like.dtype)


@device_program
def _compiled_draws(gaussian: _Parts, key: jax.Array, *, like: jax.ShapeDtypeStruct) -> Array:
    return gaussian.mean + draw(gaussian.structure, key, like.shape[:-1], like.dtype)


def _check_key(key: jax.Array) -> None:
    if not isinstance(key, jax.Array):
        raise TypeError("key must be a JAX random key, such as jax.random.key(0)")


def _carried(structure: Structure) -> Structure:
    """Every dense covariance travels as its factor, so that all such Gaussians are one pytree."""
    if isinstance(structure, Cholesky):
        return CoarseCholesky(structure.factor)
    if isinstance(structure, Dense):
        return CoarseCholesky(_apply(_scale_tril, structure))
    return structure


def _as_list(columns: Columns) -> list[Hashable]:
    is_one = isinstance(columns, str) or not hasattr(columns, "__len__")
    given = [columns] if is_one else list(columns)  # type: ignore[arg-type]
    return [column.item() if hasattr(column, "item") else column for column in given]


def _numbers_are_positions(names: Names) -> bool:
    """Where a column is named by a number other than its position, every number is a name."""
    pairs = enumerate(names or ())
    return all(name == place for place, name in pairs if isinstance(name, numbers.Number))


@where_known
def _check_definite(log_det: Array) -> None:
    if not np.isfinite(log_det).all():
        raise ValueError("the covariance is not positive definite")


@where_known
def _check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise ValueError("the values must be finite; for rows with gaps, use impute")


def _conditioned(
    seen: np.ndarray, rest: np.ndarray, gaussian: _Parts, values: Array
) -> tuple[Array, Structure]:
    regress, covariance = gaussian.structure.given(seen, rest)
    base, centre = gaussian.mean[..., rest], gaussian.mean[..., seen]

    if namespace(gaussian, values) is np and values.ndim == 2 and not gaussian.batch_shape:
        means = by_blocks(lambda rows: base + regress(residuals(values[rows], centre)), values)
        return means, covariance
    return _regressed(base, regress, residuals(values, centre)), covariance


@in_place
def _regressed(base: Array, regress: RowMap, shifts: Array) -> Array:
    return base + regress(shifts)


def _apply(function: Callable[..., Array], *arguments: _Parts | Structure) -> Array:
    return host_or_jax(_compiled(function), *arguments)


_compiled = functools.cache(in_place)


def _distance(cells: Array, log_det: Array, distance: Array) -> Array:
    return distance


def _dense(structure: Structure) -> Array:
    return structure.dense()


def _scale_tril(structure: Structure) -> Array:
    return structure.scale_tril()


def _log_det(structure: Structure) -> Array:
    return structure.log_det()


def _sd(structure: Structure) -> Array:
    return structure.diagonal() ** 0.5


def _entropy(gaussian: _Parts) -> Array:
    d = gaussian.mean.shape[-1]
    entropy = -log_density(d, gaussian.structure.log_det(), d)
    return namespace(entropy).broadcast_to(entropy, gaussian.batch_shape)[()]


def _kl(first: _Parts, second: _Parts) -> Array:
    distance = second.structure.distances(first.mean - second.mean)
    return (twice_divergence(first.structure, second.structure) + distance) / 2
