"""A model of the user's own: a function from parameters to a mean and a covariance."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mvn_jax._arrays.wording import entry_names
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import with_sums
from mvn_jax._data.needs import MOST_DENSE_COLUMNS, Needs
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, is_traced, namespace
from mvn_jax._runtime.programs import in_place, program
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.snapshot import Snapshot
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar, Vector, pytree, static
from mvn_jax._solve import metric, optimizers
from mvn_jax._solve.local import Flat, Local, Rounding, fixed, flatten, unflatten
from mvn_jax._solve.loop import Limits, begin
from mvn_jax._solve.search import ascend
from mvn_jax._status import Status
from mvn_jax.covariance import Structure, as_structure
from mvn_jax.models._base import (
    Bound,
    Estimates,
    rounding_at,
)

_NEAR = 3.0  # as a ratio of spreads, and in standard deviations; also the ratio between stages
_MOST_STAGES, _STEPS_IN_A_STAGE, _ROUGHLY = 40, 50, 0.03
_FEWEST_ROWS = 8  # whose spreads are worth following


class Model:
    """A mean and a covariance as functions of parameters.

    `build(params)` returns `(mean, cov)`. The mean has shape (d,), or (n, d) with a row for each
    observation. `cov` has shape (d, d) or (n, d, d), or is a number or a structure such as
    `LowRank`. `init` is a pytree of starting values at which it is positive definite.

    >>> import mvn_jax as mvn
    >>> model = Model(lambda p: (p["level"], p["variance"]), {"level": 0, "variance": 1})
    >>> round(float(mvn.fit([[1, 3], [3, 5]], model).params["level"]), 6)
    3.0
    """

    name = "custom"

    def __init__(self, build: Callable[[PyTree], tuple[Any, Any]], init: PyTree) -> None:
        if not callable(build):
            raise TypeError("Model(build, init) takes a function from parameters to (mean, cov)")
        self.build, self.init = build, init

    def __repr__(self) -> str:
        return f"<mvn_jax.Model: {self.name}>"

    def centred(self) -> "Model":
        """The same covariance about a mean of zero."""
        return Model(functools.partial(_without_mean, self.build), self.init)

    def bound(self, init: Any, dtype: Any) -> Bound:
        """The model as it is now, with the arrays that it reads as leaves."""
        params = self.init if init is None else getattr(init, "params", init)  # a Fit will do
        if hasattr(params, "scale_tril") or params is None:
            raise TypeError("for a Model of your own, init= takes parameters, not a Gaussian")
        xp = jnp if is_traced(params) else np
        params = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), params)
        if not sum(leaf.size for leaf in jax.tree.leaves(params)):
            raise ValueError("the model has no parameters; use log_likelihood to evaluate it")
        snapshot = Snapshot(self.build, params)
        if not isinstance(snapshot.results, tuple | list) or len(snapshot.results) != 2:
            raise TypeError("build(params) must return the pair (mean, cov)")
        return Custom(Build(snapshot.take_constants(), snapshot, 0), flatten(params))


@pytree
class Build:
    """The user's function of a flat vector, with its results in their usual shapes."""

    constants: list[Any]
    snapshot: Snapshot = static()
    d: int = static()

    def __call__(self, params: Flat) -> tuple[Array, Structure]:
        mean, cov = self.snapshot(self.constants, unflatten(params, self.snapshot.params))
        return _shaped(mean, cov, self.d, params.dtype)

    def shapes(self, d: int) -> tuple[Any, Structure]:
        leaves, structure = jax.tree.flatten(self.snapshot.results)
        return _shapes(structure, tuple(leaves), d, self.snapshot.dtype)


class Guide(NamedTuple):
    """An easier problem on the way to the real one, in which a part of the Gaussian is held."""

    holds_mean: Scalar  # at that of the columns
    holds_covariance: Scalar
    covariance: Structure


@pytree
class Custom(Bound):
    build: Build
    first: Flat
    marginals: Any = None  # these two until it is `adapted`
    guide: Any = None

    name = Model.name

    @property
    def gaussian(self) -> Callable[[Flat, Data], tuple[Array, Structure]]:
        return Partial(_gaussian, self.build, self.marginals.anchor, self.guide)

    def needs(self) -> Needs:
        def own_rows(d: int) -> bool:
            mean, covariance = self.build.shapes(d)
            return mean.ndim > 1 or bool(covariance.batch_shape)

        cov = self.build.snapshot.results[1]
        is_dense = not hasattr(cov, "log_det") and np.ndim(cov) > 1
        return Needs(own_rows, MOST_DENSE_COLUMNS, is_dense, padded=operator.not_)

    def adapted(self, dataset: Any) -> Self:
        (n, d), (mean, covariance) = dataset.shape, self.build.shapes(dataset.shape[1])
        found = (*covariance.batch_shape, covariance.width, covariance.width)
        if mean.shape not in [(d,), (n, d)] or found not in [(d, d), (n, d, d)]:
            raise ValueError(
                f"the data need a mean of shape ({d},) or ({n or 'n'}, {d}) and a covariance "
                f"of shape ({d}, {d}) or ({n or 'n'}, {d}, {d}), but the model gives "
                f"{mean.shape} and {found}"
            )
        held = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), covariance)
        build = dataclasses.replace(self.build, d=d)
        return type(self)(build, self.first, dataset.marginals, Guide(np.False_, np.False_, held))

    def obstacle(self, data: Data) -> Scalar:
        return (self.marginals.share <= 0).any() * Status.NO_MAXIMUM.value

    def constant_columns(self, data: Data) -> Array:
        return (self.marginals.spread <= self.marginals.finest) & (self.marginals.rows > 1)

    def initial(self, init: Any, columns: Names) -> None:
        return None  # it is `first` already

    def start(self, data: Data, init: None, may_climb: Scalar) -> Flat:
        """`first`, brought to the scale and the place of the data.

        From a start in the wrong units, a plain climb spends the covariance on the misfit of the
        mean or of one column, and strands there. So the covariance first follows the data from the
        start's units to their own, with the mean left out of it. Then the mean moves.
        """
        xp, (anchor, _, spread, *_) = namespace(self.first, self.marginals), self.marginals
        there = _look(self.build, self.first, data, self.marginals.finest)
        log_ratios = xp.where(spread > 0, xp.log(there.spread / spread), 0)
        distance = xp.abs(log_ratios).max() / math.log(_NEAR)
        stages = xp.minimum(xp.ceil(distance), _MOST_STAGES)
        far = (distance > 1) | (
            xp.abs(there.average - anchor) > _NEAR * xp.maximum(spread, there.spread)
        ).any()
        far &= xp.isfinite(distance) & (self.marginals.rows >= _FEWEST_ROWS) & may_climb

        def stage(state: Any) -> Any:
            left, params = state
            units = xp.exp(log_ratios * xp.maximum(left, 0) / xp.maximum(stages, 1))
            held = _look(self.build, params, data, self.marginals.finest).covariance
            guided = self.replace(guide=Guide(left >= 0, left < 0, held))
            limits = Limits(params.dtype.type(_ROUGHLY), np.int32(_STEPS_IN_A_STAGE), np.False_)
            optimizer = Optimizer.ours(self.optimizer(data))
            start = begin(params, optimizer, None, 0)
            reached = ascend(guided, _rescaled(data, units), start, limits, optimizer)
            return left - 1, control.choose(xp.isfinite(reached.value), reached.params, params)

        left = xp.where(far, stages - 1, -2).astype(self.first.dtype)
        return control.repeat(lambda state: state[0] >= -1, stage, (left, self.first))[1]

    def local(self, params: Flat, data: Data) -> Local:
        exact = not self.is_rough(data)
        eps = max(rounding.epsilon(params.dtype), rounding.epsilon(self.build.snapshot.dtype))
        found = metric.coordinates(self.gaussian, params, data, exact, eps)
        noise, singularity = _look(self.build, params, data, self.marginals.finest).rounding
        noise = noise * (eps / rounding.epsilon(params.dtype)) + eps * found.stretch
        return Local(
            params,
            Partial(metric.shift, found.basis),
            self.gaussian,
            fixed(Rounding(noise, singularity * ~self.guide.holds_mean)),
            found.moves.astype(np.int8),
            found.boundary,
            radius=params.dtype.type(metric.RADIUS),
            exact=exact,
        )

    def is_rough(self, data: Data) -> bool:
        rows = data.values.shape[0] if self.build.shapes(self.build.d)[0].ndim > 1 else 0
        return not metric.is_cheap(self.first.shape[-1], (rows + 16) * self.build.d)

    def optimizer(self, data: Data) -> Any:
        return optimizers.quasi_newton

    def estimates(self, params: Flat) -> Estimates:
        mean, covariance = _evaluate(self.build, params)
        return Estimates(unflatten(params, self.build.snapshot.params), fixed(mean), covariance)

    def undefined(self, free: Array) -> PyTree:
        return unflatten(~free, self.build.snapshot.params)

    def at_boundary(self, named: PyTree, boundary: Array) -> PyTree:
        return unflatten(boundary, named)

    def boundary_names(self, named: PyTree, columns: Names) -> list[str]:
        return entry_names(named)


def _without_mean(build: Callable[[PyTree], tuple[Any, Any]], params: PyTree) -> tuple[float, Any]:
    return 0.0, build(params)[1]


def _shaped(mean: Any, cov: Any, d: int, dtype: Any) -> tuple[Array, Structure]:
    def floats(leaf: Any) -> Any:
        is_index = hasattr(cov, "log_det") and not isinstance(cov, Structure)
        is_index = is_index and not jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return leaf if is_index else jnp.asarray(leaf, dtype)

    mean, cov = (
        jnp.asarray(mean, dtype),
        jax.tree.map(floats, cov) if hasattr(cov, "log_det") else floats(cov),
    )
    if mean.ndim == 0:
        mean = jnp.broadcast_to(mean, (d,))
    if d == 1:  # a vector then runs along the rows
        mean = mean[:, None] if mean.ndim == 1 and len(mean) > 1 else mean
        if getattr(cov, "ndim", 0) == 1:
            cov = cov[:, None, None] if len(cov) > 1 else cov[0]
    covariance = as_structure(cov, d)
    return mean[0] if mean.shape == (1, d) else mean, covariance


@functools.lru_cache(64)
def _shapes(structure: Any, leaves: Any, d: int, dtype: Any) -> tuple[Any, Structure]:
    return jax.eval_shape(
        lambda pair: _shaped(pair[0], pair[1], d, dtype), structure.unflatten(leaves)
    )


def _gaussian(
    build: Build, anchor: Vector, guide: Guide, params: Flat, data: Data
) -> tuple[Array, Structure]:
    mean, covariance = build(params)
    mean = jnp.where(guide.holds_mean, 0, mean - anchor)
    covariance = control.choose(jnp.asarray(guide.holds_covariance), guide.covariance, covariance)
    return data.in_order(mean) if mean.ndim == 2 else mean[None], _in_order(covariance, data)


def _in_order(covariance: Structure, data: Data) -> Structure:
    if not covariance.batch_shape:
        return covariance
    return covariance.map_batch(lambda a, rank: data.in_order(a) if a.ndim > rank else a)


@program
def _evaluate(build: Build, params: Flat) -> tuple[Array, Structure]:
    return build(params)


class _Look(NamedTuple):
    covariance: Structure
    average: Vector  # of the mean, over the rows
    spread: Vector
    rounding: Rounding


@program
def _look(build: Build, params: Flat, data: Data, finest: Vector) -> _Look:
    mean, covariance = constant(build(params))
    seen = _in_order(covariance, data)
    if mean.ndim == 2:
        counts = (data.weights != 0)[:, None] & (True if data.mask is None else data.mask)
        mean = jnp.where(counts, data.in_order(mean), jnp.nan)
    mean = mean.reshape(-1, build.d)
    spread = jnp.sqrt(seen.diagonal().reshape(-1, build.d).mean(axis=0))
    magnitude, eps = 0.4 * jnp.nanmax(jnp.abs(mean), axis=0), rounding.epsilon(params.dtype)
    found = rounding_at(seen, magnitude, finest, seen.rounding_power == 2, eps)
    return _Look(covariance, jnp.nanmean(mean, axis=0), spread, found)


@in_place
def _rescaled(data: Data, units: Vector) -> Data:
    return with_sums(dataclasses.replace(data, values=data.values * units))
