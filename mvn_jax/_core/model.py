"""Models: what is free in the mean and the covariance, and where the search starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mvn_jax._core.charts import Chart, CholeskyChart, ModelChart
from mvn_jax._core.gaussian import Gaussian, Point
from mvn_jax._core.snapshot import Snapshot
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._kernels.modes import is_traced, namespace
from mvn_jax._types import Array, PyTree

CUSTOM = "custom"  # the name of every model that is not built in


class Pilot(NamedTuple):
    """Rough moments of the data, for starting values and units. The root may be singular."""

    mean: Array
    root: Array


class Model:
    """A mean and a covariance as functions of parameters.

    `build(params)` returns `(mean, cov)` with shapes (d,) or (n, d), and (d, d). `init` is a
    pytree of starting values at which `cov` is positive definite.

    >>> import jax.numpy as jnp, mvn_jax as mvn
    >>> model = Model(lambda p: (p["level"], p["var"] * jnp.eye(2)), {"level": 0, "var": 1})
    >>> round(float(mvn.fit([[1, 3], [3, 5]], model).params["level"]), 6)
    3.0
    """

    name = CUSTOM
    known_mean: Array = None
    recipe: Callable[[], "Model"] | None = None  # makes a built-in model again
    labels: tuple[tuple[Any, ...], ...] = ()  # the column names on any labelled argument
    free_variances = True  # whether a constant column means that there is no maximum

    def __init__(self, build: Callable[[PyTree], tuple[Any, Any]], init: PyTree) -> None:
        if not callable(build):
            raise TypeError("Model(build, init) takes a function from parameters to (mean, cov)")
        self.build, self.init = build, init

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self.recipe, ()) if self.recipe else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<mvn_jax.Model: {self.name}>"

    @property
    def is_custom(self) -> bool:
        return self.name == CUSTOM

    def has_row_means(self) -> bool:
        if not self.is_custom:
            return np.ndim(self.known_mean) == 2
        init = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), np.float64), self.init
        )
        moments = jax.eval_shape(lambda params: self.build(params), init)
        if not isinstance(moments, tuple | list) or len(moments) != 2:
            raise TypeError("build(params) must return the pair (mean, cov)")
        mean, cov = moments
        return np.ndim(mean) == 2 or np.size(mean) > np.size(cov) == 1

    def start(self, pilot: Pilot, init: PyTree) -> tuple[Chart, PyTree]:
        """The chart and the first point. `init` is what the caller gave to `fit`, or None."""
        if isinstance(init, Gaussian):
            raise TypeError("for a Model of your own, init= takes parameters, not a Gaussian")
        params = self.init if init is None else getattr(init, "params", init)  # a Fit will do
        if namespace(pilot.root) is not np:  # the caller's jit does the caching
            return chart_of(lambda params: self.build(params), params, pilot.root.dtype)
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        snapshot = Snapshot(self.build, params)
        return chart_of(snapshot, params, np.float64, snapshot.constants)


class Unstructured(Model):
    name = "unstructured"

    def __init__(self, known_mean: Array = None) -> None:
        self.known_mean = known_mean

    def start(self, pilot: Pilot, init: PyTree) -> tuple[Chart, PyTree]:
        xp = namespace(pilot.root)
        # Twice the variances, so that not even a single column starts at its closed form.
        point = Point(pilot.mean, xp.diag(2**0.5 * row_norms(pilot.root)))
        if init is not None:
            point = starting_gaussian(init, pilot)
        if self.known_mean is None:
            return CholeskyChart(), point
        return CholeskyChart(free_mean=False), point._replace(
            mean=fixed_mean(self.known_mean, pilot)
        )


def starting_gaussian(init: Any, pilot: Pilot) -> Point:
    if not hasattr(init, "scale_tril"):
        raise TypeError(f"init must be a Gaussian or a Fit, not {type(init).__name__}")
    if init.mean.shape != pilot.mean.shape:
        raise ValueError(
            f"init has a mean of shape {init.mean.shape}, but there are {len(pilot.mean)} columns"
        )
    return Point(*(part.astype(pilot.root.dtype) for part in (init.mean, init.scale_tril)))


def fixed_mean(mean: Array, pilot: Pilot) -> Array:
    d = len(pilot.mean)
    if mean.ndim > 2 or mean.shape[-1:] not in [(), (d,)]:
        raise ValueError(f"the known mean must have shape ({d},) or (n, {d}), not {mean.shape}")
    return (mean + np.zeros(d, np.float32)).astype(pilot.root.dtype)


def chart_of(
    build: Callable[..., Any],
    params: PyTree,
    dtype: Any,
    constants: tuple[Any, ...] = (),
    report: Callable[..., PyTree] | None = None,
    well_scaled: bool = False,
) -> tuple[ModelChart, Array]:
    """The chart of `build(params, *constants)`, and `params` as a point in it."""
    leaves, structure = jax.tree.flatten(params)
    if not sum(np.size(leaf) for leaf in leaves):
        raise ValueError("the model has no parameters; use log_likelihood to evaluate it")
    xp = jax.numpy if is_traced(leaves) else np
    point = xp.concatenate([xp.ravel(xp.asarray(leaf, dtype)) for leaf in leaves])
    return ModelChart(
        constants, build, report, structure, tuple(map(np.shape, leaves)), well_scaled
    ), point
