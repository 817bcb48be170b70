"""Local coordinates: what a step means, near the current point, in terms that have no units.

A chart gives the Gaussian at a point (`gaussian`), a zero step (`origin`), the point that a step
leads to (`move`), and the local basis and gradient at a point (`survey`).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._core.gaussian import Point, to_scale_tril
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import cholesky, probes, solve_lower, times_transpose
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import Array, PyTree

Loss = Callable[[Point], Array]

# Within these the metric of a model is a full matrix, and beyond them only its diagonal.
_ALWAYS_DENSE = 128  # parameters
_SOMETIMES_DENSE, _DENSE_WORK = 1000, 1e9  # parameters, and operations for each step


class Survey(NamedTuple):
    """What a chart finds at a point."""

    basis: PyTree
    value: Array
    gradient: PyTree  # in local coordinates
    noise: Array  # the rounding error that the parameters add to the gradient
    at_boundary: Array | None  # per parameter: it has lost its effect, as s does in s^2 at zero


class Step(NamedTuple):
    """(u, A) in m + L u and L T(A), where T is `to_scale_tril`."""

    mean: Array
    factor: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CholeskyChart:
    """Any covariance, with a free or a known mean. A point is the mean and the Cholesky factor."""

    free_mean: bool = dataclasses.field(default=True, metadata={"static": True})

    def gaussian(self, point: Point) -> Point:
        return point

    def params(self, point: Point) -> PyTree:
        cov = {"cov": times_transpose(point.scale_tril)}
        return {"mean": point.mean} | cov if self.free_mean else cov

    def estimates(self, point: Point) -> tuple[Point, Array, PyTree]:
        """The Gaussian, its covariance and the parameters."""
        params = self.params(point)
        return point, params["cov"], params

    def origin(self, point: Point) -> Step:
        return Step(jnp.zeros_like(point.scale_tril[0]), jnp.zeros_like(point.scale_tril))

    def free(self, point: Point) -> np.ndarray:
        """Which entries of a flattened step are parameters."""
        d = len(point.scale_tril)
        return np.concatenate([np.full(d, self.free_mean), np.tri(d, dtype=bool).ravel()])

    def information(self, point: Point) -> np.ndarray:
        """The Fisher information of a complete row, which is diagonal, for each parameter."""
        d = len(point.scale_tril)
        return np.concatenate([np.ones(d), 1 + np.eye(d).ravel()])[self.free(point)]

    def nudge(self, point: Point, basis: None, vector: np.ndarray) -> Point:
        """`move` to first order, in NumPy, for a step given by its free entries."""
        free, d = self.free(point), len(point.scale_tril)
        step = np.zeros(len(free))
        step[free] = vector
        mean, scale_tril = point
        return Point(mean + scale_tril @ step[:d], scale_tril + scale_tril @ step[d:].reshape(d, d))

    def move(self, point: Point, basis: None, step: Step) -> Point:
        mean = point.mean + point.scale_tril @ step.mean if self.free_mean else point.mean
        return Point(mean, point.scale_tril @ to_scale_tril(step.factor))

    def survey(self, point: Point, loss: Loss) -> Survey:
        local_loss = jax.value_and_grad(lambda step: loss(self.move(point, None, step)))
        value, gradient = local_loss(self.origin(point))
        return Survey(None, value, gradient, jnp.zeros_like(value), None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelChart:
    """The parameters of a model. A point is all of them in one vector.

    Steps are whitened by the Fisher information, so the gradient is the Fisher scoring step.
    """

    constants: tuple[Any, ...]
    build: Callable[..., tuple[Array, Array]] = dataclasses.field(metadata={"static": True})
    report: Callable[..., PyTree] | None = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    well_scaled: bool = dataclasses.field(metadata={"static": True})  # a diagonal metric will do

    def unflatten(self, point: Array) -> PyTree:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        parts = zip([0, *ends], ends, self.shapes, strict=False)
        return self.structure.unflatten(
            point[start:end].reshape(shape) for start, end, shape in parts
        )

    def moments(self, point: Array) -> tuple[Array, Array]:
        mean, cov = (
            jnp.asarray(part, point.dtype)
            for part in self.build(self.unflatten(point), *self.constants)
        )
        cov = jnp.atleast_2d(cov)
        mean = jnp.broadcast_to(mean, cov.shape[:1]) if mean.ndim == 0 else mean
        mean = mean[:, None] if mean.ndim == len(cov) == 1 < len(mean) else mean  # one column
        return mean, (cov + cov.T) / 2

    def gaussian(self, point: Array) -> Point:
        mean, cov = self.moments(point)
        return Point(mean, cholesky(cov))

    def params(self, point: Array) -> PyTree:
        params = self.unflatten(point)
        return params if self.report is None else self.report(params, *self.constants)

    @jax.jit
    @plain_rules
    def estimates(self, point: Array) -> tuple[Point, Array, PyTree]:
        return self.gaussian(point), self.moments(point)[1], self.params(point)

    def origin(self, point: Array) -> Array:
        return jnp.zeros_like(point)

    def free(self, point: Array) -> np.ndarray:
        return np.ones(len(point), bool)

    def move(self, point: Array, basis: Array, step: Array) -> Array:
        return point + _apply(basis, step)

    nudge = move

    def information(self, point: Array) -> np.ndarray:
        return np.ones(len(point))

    def survey(self, point: Array, loss: Loss) -> Survey:
        def moment_loss(moments: tuple[Array, Array]) -> tuple[Array, Array]:
            scale_tril = cholesky(moments[1])
            return loss(Point(moments[0], scale_tril)), scale_tril

        moments, pull_back = jax.vjp(self.moments, point)
        (value, scale_tril), slope = jax.value_and_grad(moment_loss, has_aux=True)(moments)
        metric = self._fisher(point, moments[0].shape, scale_tril, pull_back)
        information = metric if metric.ndim == 1 else jnp.diag(metric)
        bend = self._bend(point, slope, _inverse_root(information), exact=metric.ndim == 2)
        if metric.ndim == 1:
            basis = scale = _inverse_root(jnp.maximum(information, jnp.abs(bend)))
            growth, own_bend = 1.0, jnp.abs(bend)
        else:
            own_bend = jnp.abs(jnp.diag(bend))
            # On the diagonal only where it dominates: a little would blur correlated parameters.
            metric += jnp.diag(jnp.maximum(own_bend - 30 * information, 0))
            scale = _inverse_root(jnp.diag(metric))
            values, axes = jnp.linalg.eigh(metric * jnp.outer(scale, scale))
            # Directions that the model cannot tell apart keep their length.
            stretch = _inverse_root(values, floor=8 * len(point) * rounding.epsilon(point.dtype))
            basis, growth = scale[:, None] * (axes * stretch) @ axes.T, stretch.max()
            values, axes = jnp.linalg.eigh(basis.T @ bend @ basis)
            basis = basis @ (axes * lax.rsqrt(jnp.maximum(1, jnp.abs(values)))) @ axes.T
        underflowed = (information == 0) & (point < -30)  # a logarithm whose exponential is lost
        at_boundary = underflowed | (information < 1e-8 * own_bend)
        noise = rounding.epsilon(point.dtype) * jnp.maximum(
            growth, jnp.abs(jnp.where(at_boundary, 0, point / scale)).max() / 4
        )
        return Survey(basis, value, _apply(basis.T, pull_back(slope)[0]), noise, at_boundary)

    def _fisher(
        self,
        point: Array,
        mean_shape: tuple[int, ...],
        scale_tril: Array,
        pull_back: Callable[..., Any],
    ) -> Array:
        """The information of one complete row; for many parameters, an estimate of its diagonal."""
        d, mean_size = len(scale_tril), int(np.prod(mean_shape))
        whitener = solve_lower(scale_tril, jnp.eye(d, dtype=point.dtype))
        precision = whitener.T @ whitener
        batch = max(1, 2**20 // (mean_size + d * d))

        def times_fisher(direction: Array) -> Array:
            mean, cov = jax.jvp(self.moments, (point,), (direction,))[1]
            slope = (mean @ precision * (d / mean_size), precision @ cov @ precision / 2)
            return pull_back(slope)[0]

        def random_score(key: Array) -> Array:
            signs = jax.random.rademacher(key, (mean_size + d * d,), point.dtype)
            mean = signs[:mean_size].reshape(mean_shape) @ whitener * (d / mean_size) ** 0.5
            cov = whitener.T @ signs[mean_size:].reshape(d, d) @ whitener / 2**0.5
            return pull_back((mean, cov))[0]

        affordable = (
            len(point) <= _SOMETIMES_DENSE and len(point) * d * (d * d + mean_size) <= _DENSE_WORK
        )
        if len(point) <= _ALWAYS_DENSE or (affordable and not self.well_scaled):
            return _map(times_fisher, jnp.eye(len(point), dtype=point.dtype), batch)
        scores = _map(random_score, jax.random.split(jax.random.key(0), 24), batch)
        return (scores**2).mean(axis=0)

    def _bend(self, point: Array, slope: PyTree, scale: Array, exact: bool) -> Array:
        """The curvature that comes from `build` not being linear, or an estimate of its diagonal.

        The information alone vanishes where a variance written as s^2 or exp(t) runs to zero,
        and would stretch steps without bound there.
        """

        def pulled_back(point: Array) -> Array:
            return jax.vjp(self.moments, point)[1](slope)[0]

        def along(direction: Array) -> Array:
            return jax.jvp(pulled_back, (point,), (direction,))[1]

        batch = max(1, 2**20 // sum(part.size for part in slope))
        if exact:
            return _map(along, jnp.eye(len(point), dtype=point.dtype), batch)
        signs = probes(len(point)).T.astype(point.dtype)
        return (signs * _map(along, scale * signs, batch)).sum(axis=0) / scale


Chart = CholeskyChart | ModelChart


def _map(function: Callable[[Array], Array], inputs: Array, batch: int) -> Array:
    if batch >= len(inputs):
        return jax.vmap(function)(inputs)
    return lax.map(function, inputs)


def _apply(basis: Array, vector: Array) -> Array:
    return basis * vector if basis.ndim == 1 else basis @ vector


def _inverse_root(values: Array, floor: float = 0.0) -> Array:
    return jnp.where(values > floor, lax.rsqrt(values), 1)
