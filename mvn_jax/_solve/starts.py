"""Several starts: how many to try, where, and which maximum to keep."""

import numpy as np

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import cast, namespace
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.landscape import Climbable, Landscape, Noise
from mvn_jax._solve.progress import Limits
from mvn_jax._solve.search import Method, Solution, solve, step_while

_SAME_VALUE = 1e-11  # per row, within which two starts have found maxima of the same height
_FEW_STARTS = 8


def solve_from_each(
    model: Climbable, data: Data, first: PyTree, limits: Limits, method: Method, starts: int | None
) -> tuple[Solution, Scalar]:
    """The stacked solutions from `first` and from seeded other starts, and how many there are."""
    landscape = model.landscape(data)
    most = starts or landscape.most_starts

    def from_start(index: Scalar) -> Solution:
        def noise(size: int) -> Array:
            return control.look_up(lambda start: _normals(start, size), index, most)

        def another(first: PyTree) -> PyTree:
            if landscape.other_start is None:
                return _a_step_away(model, data, first, noise)
            return cast(landscape.other_start(first, noise), data.values.dtype)

        start = control.when(index > 0, another, first) if most > 1 else first
        return solve(model, data, start, limits, method)

    def wanted(index: Scalar, latest: Solution, earliest: Solution) -> Scalar:
        return starts or _wanted(landscape, index, latest, earliest)

    return control.collect(from_start, wanted, most)


def highest(solutions: Solution) -> Solution:
    """The first of the highest maxima or, if there is none, the end of the first start."""
    xp = namespace(solutions)
    losses = xp.where(solutions.converged, solutions.progress.value, np.inf)
    return control.pick(solutions, xp.argmax(losses <= losses.min() + _SAME_VALUE))


def _wanted(landscape: Landscape, index: Scalar, latest: Solution, earliest: Solution) -> Scalar:
    """A few starts if the first leaves a doubt, and all that are cheap once two disagree."""

    def has_doubt(_: Scalar) -> Scalar:
        # The curvature may be only a bound, of just the weak curvature.
        is_weak = latest.converged & (latest.curvature > -0.999 * landscape.weak_curvature)
        is_weak &= landscape.weak_curvature > 0
        return is_weak | landscape.leaves_doubt(latest.progress.status, latest.boundary)

    doubt = control.when(index == 0, has_doubt, np.False_)
    apart = abs(latest.progress.value - earliest.progress.value)
    agrees = latest.converged & (apart < _SAME_VALUE + latest.progress.noise)
    xp = namespace(index, latest)
    return xp.where((index > 0) & ~agrees, landscape.most_starts, _FEW_STARTS * doubt)


def _a_step_away(model: Climbable, data: Data, first: PyTree, noise: Noise) -> PyTree:
    """A valid point about a standard deviation from the first."""
    local = model.local(first, data)
    origin = local.origin()
    direction = noise(len(origin)) * local.free.sum() ** -0.25
    params, _ = step_while(local, data, direction.astype(origin.dtype), below=np.inf)
    return cast(params, data.values.dtype)


def _normals(start: int, size: int) -> np.ndarray:
    """The same on every call."""
    return np.random.default_rng([size, start]).standard_normal(size)
