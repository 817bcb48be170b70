"""Local coordinates for any function from a vector of parameters to a Gaussian, by autodiff.

Let J be the change of the mean and the covariance with each parameter, in units of that Gaussian.
The Fisher information is J^T J, but forming it would square the condition number, so the
coordinates come from the singular values of J itself.

J alone vanishes where a variance written as s^2 or exp(t) runs to zero, and would stretch steps
without bound there. So where the second derivative is far larger, that sets the scale instead.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from mvn_jax._data.likelihood import Data, Rows
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.blocks import sum_shards
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import Flat, GaussianOf, Local, Rounding, flatten, unflatten
from mvn_jax.covariance import Structure

MOST_EXACT = 2000  # parameters, for which the exact coordinates take some seconds
RADIUS = 0.5  # a step this long changes the information by a factor of up to about four
_ALWAYS_EXACT, _EXACT_WORK = 12, 2**21  # parameters, and values in all of J
_CACHED_WORK = 2**19  # with more values, the columns of J are found in turn
_ALL_PROBES, _PROBES = 32, 16  # above so many columns, J sees the covariance in a few directions
_SKETCH = 2**13  # longer columns of J are folded to this length, with random signs
_SKETCHED_ROWS = 2**11  # before that, so are the means of rows that share a covariance
_SCORES = 12  # random scores that estimate the information's diagonal, each to about 40%
_BEND_DOMINATES = 30  # times the information; a little of it would blur correlated parameters
_NULL = 100  # roundings, within which a singular value of J is zero
_BOUNDARY = 1e-8  # of the second derivative: a parameter with less information has lost its effect


class Coordinates(NamedTuple):
    basis: Float[Array, "*size size"]  # a matrix, or its diagonal
    moves: Bool[Array, " size"]  # whether an entry moves any observed cell
    boundary: Bool[Array, " size"]
    stretch: Scalar  # how far it magnifies rounding errors


def is_cheap(size: int, values: int) -> bool:
    """Whether exact coordinates cost about as little as a few steps. J has `values` rows."""
    return size <= _ALWAYS_EXACT or size * max(values, size * size / 16) <= _EXACT_WORK


def coordinates(
    gaussian: GaussianOf, at: Flat, data: Data, exact: bool, eps: float, null: float = _NULL
) -> Coordinates:
    """`eps` is the rounding error of `gaussian`. Within `null` of those, J counts as singular."""
    units, changes, bend = _measured(gaussian, at, data, exact)
    xp, information = namespace(at, changes), linalg.squared_norms(changes)
    extra = xp.maximum(bend - _BEND_DOMINATES * information, 0)
    scale = xp.where(information + extra > 0, information + extra, 1) ** -0.5
    scale = xp.where(information == np.inf, np.nan, scale)  # steps of zero would pass for flatness
    underflowed = (information == 0) & (at < np.log(eps))  # a logarithm whose exponential is lost
    boundary = underflowed | (information < _BOUNDARY * bend)
    moves = (information != 0) | boundary
    moves = control.when(~moves.all(), lambda sure: sure | _moves(gaussian, at, data), moves)
    # A parameter that is many of its own steps away from zero is rounded to a coarse grid.
    coarseness = xp.abs(xp.where(boundary | ~moves, 0, at / units / scale)).max() / 4
    if not exact:
        return Coordinates(units * scale, moves, boundary, xp.maximum(coarseness, 1))

    extra = xp.where(moves, extra, 1)
    rows = xp.concatenate([changes.T, xp.diag(extra**0.5)]) * scale
    root = linalg.triangular_root(xp.where(xp.isfinite(rows), rows, 0))
    axes, strengths, _ = linalg.thin_svd(root)
    # Directions that the data cannot tell apart keep their length, and the Hessian finds them.
    lengths = 1 / xp.where(strengths > null * eps, strengths, 1)

    def shorten(lengths: Array) -> Array:
        directions = (axes * lengths).T * (units * scale)
        _, bend = _changes(gaussian, at, data, directions)
        return lengths / xp.maximum(1, bend / _BEND_DOMINATES) ** 0.5

    lengths = control.when(lengths.max() ** 2 > _BEND_DOMINATES, shorten, lengths)
    basis = (moves * units * scale)[:, None] * (axes * lengths) @ axes.T
    return Coordinates(basis, moves, boundary, xp.maximum(coarseness, lengths.max()))


class _Measured(NamedTuple):
    """How the Gaussian changes with one unit of each parameter."""

    units: Flat
    changes: Float[Array, "size m"]  # the columns of J, or a few numbers with about their lengths
    bend: Flat  # the size of the second derivative


def _measured(gaussian: GaussianOf, at: Flat, data: Data, exact: bool) -> _Measured:
    """The units are one, unless the squares of the bends would then leave the range of floats."""

    def in_units(units: Flat) -> _Measured:
        if exact:
            return _Measured(units, *_changes(gaussian, at, data, namespace(units).diag(units)))
        return _Measured(units, *_scores(gaussian, at, data, units))

    first = in_units(np.ones(len(at), at.dtype))
    xp, limit = namespace(first), float(np.finfo(at.dtype).max) ** 0.2
    largest = xp.abs(first.changes).max(axis=1)
    # Where even the change is out of range, the size of the parameter is all there is to go by.
    is_lost = (largest == 0) | ~xp.isfinite(largest)
    sizes = xp.where(is_lost, xp.abs(at), 1 / xp.where(is_lost, 1, largest))
    # An effect that has faded to nothing is no matter of units, and its bend is as large as it.
    has_faded = ~is_lost & (first.bend > largest / limit**0.5)
    is_small = (sizes > 0) & (sizes < 1 / limit) & (largest != 0)
    is_extreme = is_small | ((sizes > limit) & ~has_faded)
    units = xp.where(is_extreme, sizes, 1)
    return control.when(is_extreme.any(), lambda _: in_units(units), first)


def of_covariance(
    covariance_of: Callable[[Flat], Structure], at: Flat, d: int, exact: bool, null: float = _NULL
) -> Coordinates:
    """For the parameters of a covariance alone, as one complete row sees them."""
    row = Rows(at.dtype.type(1), np.zeros((1, d), at.dtype), np.ones(1, at.dtype))
    eps = rounding.epsilon(at.dtype)
    return coordinates(Partial(_centred, covariance_of), at, row, exact, eps, null)


def _centred(
    covariance_of: Callable[[Flat], Structure], params: Flat, data: Data
) -> tuple[Array, Structure]:
    return data.values, covariance_of(params)


def shift(basis: Array, params: Flat, step: Flat) -> Flat:
    return params + (basis * step if basis.ndim == 1 else basis @ step)


def sharpened(local: Local, data: Data) -> Local:
    """The same point in exact coordinates, if those are not too many."""
    origin = control.varying_like(local.origin(), (local, data))
    if local.exact or len(origin) > MOST_EXACT:
        return local
    noise = local.rounding(local.params).noise
    eps = rounding.epsilon(origin.dtype)
    found = coordinates(Partial(_gaussian_after, local), origin, data, exact=True, eps=eps)
    return dataclasses.replace(
        local,
        move=Partial(_move_along, local.move, found.basis, local.information),
        rounding=Partial(_magnified, local.rounding, noise * found.stretch),
        radius=RADIUS,
        exact=True,
    )


def _gaussian_after(local: Local, step: Flat, data: Data) -> tuple[Array, Structure]:
    return local.gaussian(local.moved(step).params, data)


def _move_along(
    move: Callable[[PyTree, PyTree], PyTree],
    basis: Array,
    information: PyTree,
    params: PyTree,
    step: PyTree,
) -> PyTree:
    is_free = flatten(information) > 0
    return move(params, unflatten(is_free * (basis @ flatten(step)), information))


def _magnified(
    rounding_at: Callable[[PyTree], Rounding], noise: Scalar, params: PyTree
) -> Rounding:
    found = rounding_at(params)
    return found._replace(noise=namespace(found, noise).maximum(found.noise, noise))


def _whitened(gaussian: GaussianOf, at: Flat, data: Data) -> Callable[[Flat], Flat]:
    """A function of the parameters whose Jacobian at `at` is J."""
    covariance = constant(gaussian(at, data)[1])
    d, root = covariance.width, covariance.root()
    probes = linalg.probes(d, d if d <= _ALL_PROBES else _PROBES).T.astype(at.dtype)
    own_rows = bool(covariance.batch_shape)
    probes = root(probes[:, None] if own_rows else probes)
    shares = jnp.sqrt(jnp.abs(data.weights) / data.n)[:, None]

    def times_root(rows: Array) -> Array:
        """C^T r for each row, by transposing the map z to C z."""
        _, transposed = jax.vjp(root, rows)
        return transposed(rows)[0]

    def whitened(params: Flat) -> Flat:
        mean, moved = gaussian(params, data)
        if own_rows or len(mean) > 1:
            mean = mean if data.mask is None else jnp.where(data.mask, mean, 0)
            most = len(shares) if own_rows else max(_SKETCHED_ROWS, _SKETCH // d, 4 * len(at))
            mean = _folded(shares * mean, most)
        in_cov = times_root(moved.solve(probes)) * (shares if own_rows else 1) / math.sqrt(2)
        # Folded together, the two would seem related, and a step in one would disturb the other.
        parts = times_root(covariance.solve(mean)), in_cov
        return flatten([_folded(part.ravel(), max(_SKETCH, 4 * len(at))) for part in parts])

    return whitened


def _folded(rows: Array, most: int) -> Array:
    """At most so many sums of rows with random signs. They keep lengths and angles, roughly."""
    if len(rows) <= most:
        return rows

    def on_shard(signed: Array, _: None) -> Array:
        padded = jnp.pad(signed, [(0, -len(signed) % most)] + [(0, 0)] * (signed.ndim - 1))
        layers = padded.reshape(-1, most, *signed.shape[1:])
        ones = lax.optimization_barrier(jnp.ones(len(layers), rows.dtype))  # XLA's sum is slower
        return jnp.tensordot(ones, layers, 1)

    return sum_shards(on_shard, (rows.T * _signs(rows.shape[:1])).T, None)


@program
def _moves(gaussian: GaussianOf, at: Flat, data: Data) -> Array:
    """Which entries move a cell at a generic point nearby. At zero, a product of two is still."""
    random = np.random.default_rng(0)

    def mixture(params: Flat) -> Scalar:
        mean, covariance = gaussian(params, data)
        if len(mean) > 1:
            mean = data.weights[:, None] * (mean if data.mask is None else data.mask * mean)
        parts = [part for part in jax.tree.leaves((mean, covariance)) if part.dtype == at.dtype]
        return sum((part * (1.5 + _signs(part.shape) / 3)).sum() for part in parts)

    nudge = (1e-3 * random.uniform(1, 2, len(at))).astype(at.dtype)
    return jax.grad(mixture)(at + nudge * jnp.where(at == 0, 1, at)) != 0


@program
def _changes(gaussian: GaussianOf, at: Flat, data: Data, directions: Array) -> tuple[Array, ...]:
    """J times each direction, and the size of the second derivative along it."""
    whitened = _whitened(gaussian, at, data)
    mean, covariance = jax.eval_shape(gaussian, at, data)
    length = mean.size + math.prod(covariance.batch_shape) * covariance.width * _PROBES

    def along(direction: Flat) -> tuple[Array, Array]:
        def change(params: Flat) -> Array:
            return jax.jvp(whitened, (params,), (direction,))[1]

        first, second = jax.jvp(change, (at,), (direction,))
        return first, linalg.row_norms(second)

    together = len(at) * length <= _CACHED_WORK
    return jax.vmap(along)(directions) if together else lax.map(along, directions)


@program
def _scores(gaussian: GaussianOf, at: Flat, data: Data, units: Flat) -> tuple[Array, ...]:
    """Random sums of each column of J, and an estimate of its own second derivative."""
    whitened = _whitened(gaussian, at, data)
    values, pull_back = jax.vjp(whitened, at)

    def signs(seed: Scalar) -> Array:
        return _signs(values.shape, seed).astype(values.dtype)

    scores = lax.map(lambda seed: pull_back(signs(seed))[0], jnp.arange(_SCORES))
    changes = (scores * units).T / math.sqrt(_SCORES)
    information = linalg.squared_norms(changes)
    scale = jnp.where(information > 0, information, 1) ** -0.5
    slope = jax.grad(lambda params: whitened(params) @ signs(0))
    _, bend = jax.jvp(slope, (at,), (units * scale * _signs(at.shape, 1),))
    return changes, jnp.abs(bend * units / scale) / math.sqrt(len(at))


def _signs(shape: tuple[int, ...], seed: Scalar = 0) -> Array:
    """Signs that pass for random, from a hash: `jax.random` would take longer to compile."""
    bits = lax.iota(np.uint32, math.prod(shape)) + jnp.uint32(seed + 1) * np.uint32(0x9E3779B9)
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return jnp.where(bits >> 31 == 0, np.float32(1), np.float32(-1)).reshape(shape)
