"""A model of the user's own: a function from parameters to a mean and a covariance."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jax.typing import DTypeLike

from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals, with_sums
from mvn_jax._data.needs import MOST_DENSE_COLUMNS, Needs
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, host_copy, namespace
from mvn_jax._runtime.programs import in_place, program
from mvn_jax._runtime.reuse import Snapshot
from mvn_jax._runtime.types import Array, PyTree, Scalar, Vector, pytree, static
from mvn_jax._solve import metric, optimizers
from mvn_jax._solve.landscape import Landscape
from mvn_jax._solve.local import Flat, GaussianOf, Local, Rounding, fixed, flatten, unflatten
from mvn_jax._solve.progress import Limits, begin
from mvn_jax._solve.search import ascend
from mvn_jax._solve.step_rule import Optimizer
from mvn_jax._status import Status
from mvn_jax.covariance import Structure, as_structure
from mvn_jax.models._base import Bound, Estimates, Init, rounding_at

Builder = Callable[[PyTree], tuple[PyTree, PyTree]]  # from parameters to (mean, cov)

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

    def __init__(self, build: Builder, init: PyTree) -> None:
        if not callable(build):
            raise TypeError("Model(build, init) takes a function from parameters to (mean, cov)")
        self.build, self.init = build, init

    def __repr__(self) -> str:
        return f"<mvn_jax.Model: {self.name}>"

    def centred(self) -> "Model":
        """The same covariance about a mean of zero."""
        return Model(functools.partial(_without_mean, self.build), self.init)

    def bound(self, init: PyTree, dtype: DTypeLike) -> Bound:
        """The model as it is now, with the arrays that it reads as leaves."""
        params = self.init if init is None else getattr(init, "params", init)  # a Fit will do
        if hasattr(params, "scale_tril") or params is None:
            raise TypeError("for a Model of your own, init= takes parameters, not a Gaussian")
        params = jax.tree.map(lambda leaf: host_copy(leaf, dtype), params)
        if not sum(leaf.size for leaf in jax.tree.leaves(params)):
            raise ValueError("the model has no parameters; use log_likelihood to evaluate it")
        snapshot = Snapshot(self.build, params)
        if not isinstance(snapshot.results, tuple | list) or len(snapshot.results) != 2:
            raise TypeError("build(params) must return the pair (mean, cov)")
        return UserDefined(Build(snapshot.take_constants(), snapshot, d=0), flatten(params))


@pytree
class Build:
    """The user's function of a flat vector, with its results in their usual shapes."""

    constants: list[Array]
    snapshot: Snapshot = static()
    d: int = static()  # once the data have told it

    def __call__(self, params: Flat) -> tuple[Array, Structure]:
        mean, cov = self.snapshot(self.constants, unflatten(params, self.snapshot.params))
        return _shaped(mean, cov, self.d, params.dtype)

    def shapes(self, d: int) -> tuple[jax.ShapeDtypeStruct, Structure]:
        leaves, structure = jax.tree.flatten(self.snapshot.results)
        return _shapes(structure, tuple(leaves), d, self.snapshot.dtype)


class Guide(NamedTuple):
    """An easier problem on the way to the real one, in which a part of the Gaussian is held."""

    holds_mean: Scalar  # at that of the columns
    holds_covariance: Scalar
    covariance: Structure


@pytree
class UserDefined(Bound):
    build: Build
    first: Flat  # the parameters to start from
    marginals: Marginals = None  # type: ignore[assignment]
    guide: Guide = None  # type: ignore[assignment]

    name = Model.name

    def needs(self) -> Needs:
        def own_rows(d: int) -> bool:
            mean, covariance = self.build.shapes(d)
            return mean.ndim > 1 or bool(covariance.batch_shape)

        cov = self.build.snapshot.results[1]
        is_dense = not hasattr(cov, "log_det") and np.ndim(cov) > 1
        return Needs(own_rows, MOST_DENSE_COLUMNS, is_dense, padded=operator.not_)

    def adapted(self, dataset: Dataset) -> Self:
        n, d = dataset.shape
        mean, covariance = self.build.shapes(d)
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

    def start(self, data: Data, init: Init | None, may_climb: Scalar) -> Flat:
        """`first`, brought to the scale and the place of the data.

        From a start in the wrong units, a plain climb spends the covariance on the misfit of the
        mean or of one column, and strands there. So the covariance first follows the data from the
        start's units to their own, with the mean left out of it. Then the mean moves.
        """
        xp, marginals = namespace(self.first, self.marginals), self.marginals
        there = _look(self.build, self.first, data, marginals.finest)
        log_ratios = xp.where(marginals.spread > 0, xp.log(there.spread / marginals.spread), 0)
        distance = xp.abs(log_ratios).max() / math.log(_NEAR)
        stages = xp.minimum(xp.ceil(distance), _MOST_STAGES)

        reach = _NEAR * xp.maximum(marginals.spread, there.spread)
        is_far = (distance > 1) | (xp.abs(there.average - marginals.anchor) > reach).any()
        can_follow = xp.isfinite(distance) & (marginals.rows >= _FEWEST_ROWS) & may_climb

        # Of the stages that are `left`, the last is for the mean and the others for the covariance.
        def stage(state: tuple[Scalar, Flat]) -> tuple[Scalar, Flat]:
            left, params = state
            units = xp.exp(log_ratios * xp.maximum(left - 2, 0) / xp.maximum(stages, 1))
            return left - 1, self._climbed(params, data, units, holds_mean=left > 1)

        left = xp.where(is_far & can_follow, stages + 1, 0).astype(self.first.dtype)
        _, params = control.repeat(lambda state: state[0] > 0, stage, (left, self.first))

        def unless_collapsed(params: Flat) -> Flat:
            """A constant column draws its variance down until no step can be taken from there."""
            singularity = _look(self.build, params, data, marginals.finest).rounding.singularity
            return control.choose(singularity < 1, params, self.first)

        has_constant = (marginals.spread <= marginals.finest).any()
        return control.when((left > 0) & has_constant, unless_collapsed, params)

    def _climbed(self, params: Flat, data: Data, units: Vector, holds_mean: Scalar) -> Flat:
        """Roughly, on the data in other units, with either the mean or the covariance held."""
        covariance = _look(self.build, params, data, self.marginals.finest).covariance
        guided = dataclasses.replace(self, guide=Guide(holds_mean, ~holds_mean, covariance))
        limits = Limits(params.dtype.type(_ROUGHLY), np.int32(_STEPS_IN_A_STAGE), np.False_)
        optimizer = Optimizer.ours(optimizers.quasi_newton)
        start = begin(params, optimizer, None, 0)
        end = ascend(guided, _rescaled(data, units), start, limits, optimizer)
        return control.choose(namespace(end.value).isfinite(end.value), end.params, params)

    @property
    def gaussian(self) -> GaussianOf:
        return Partial(_gaussian, self.build, self.marginals.anchor, self.guide)

    def local(self, params: Flat, data: Data) -> Local:
        exact = not self.landscape(data).is_rough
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

    def landscape(self, data: Data) -> Landscape:
        mean, _ = self.build.shapes(self.build.d)
        rows = data.values.shape[0] if mean.ndim > 1 else 0
        is_cheap = metric.is_cheap(self.first.shape[-1], (rows + 16) * self.build.d)
        return Landscape(is_rough=not is_cheap)

    def estimates(self, params: Flat) -> Estimates:
        mean, covariance = _evaluate(self.build, params)
        return Estimates(unflatten(params, self.build.snapshot.params), fixed(mean), covariance)


def _without_mean(build: Builder, params: PyTree) -> tuple[float, PyTree]:
    _, cov = build(params)
    return 0.0, cov


def _shaped(mean: PyTree, cov: PyTree, d: int, dtype: DTypeLike) -> tuple[Array, Structure]:
    def as_floats(leaf: Array) -> Array:
        """But a structure of the user's own may hold indices."""
        is_index = not jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return leaf if is_index and not isinstance(cov, Structure) else jnp.asarray(leaf, dtype)

    mean = jnp.asarray(mean, dtype)
    cov = jax.tree.map(as_floats, cov) if hasattr(cov, "log_det") else jnp.asarray(cov, dtype)
    if mean.ndim == 0:
        mean = jnp.broadcast_to(mean, (d,))
    if d == 1:  # a vector then runs along the rows
        mean = mean[:, None] if mean.ndim == 1 and len(mean) > 1 else mean
        if getattr(cov, "ndim", 0) == 1:
            cov = cov[:, None, None] if len(cov) > 1 else cov[0]
    covariance = as_structure(cov, d)
    return mean[0] if mean.shape == (1, d) else mean, covariance


@functools.lru_cache(64)
def _shapes(
    structure: PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...], d: int, dtype: DTypeLike
) -> tuple[jax.ShapeDtypeStruct, Structure]:
    mean, cov = structure.unflatten(leaves)
    return jax.eval_shape(functools.partial(_shaped, d=d, dtype=dtype), mean, cov)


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
