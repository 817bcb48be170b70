"""What an eager `verify` adds to a verdict: the names of what stands in the way of a maximum."""

import dataclasses

import jax
import numpy as np

from mvn_jax._arrays.wording import entry_names
from mvn_jax._kernels import linalg
from mvn_jax._results import Report
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import causes
from mvn_jax._solve.curvature import Spectrum
from mvn_jax._solve.local import Flat, Local
from mvn_jax._solve.problem import Problem, obstacle
from mvn_jax._solve.spread import spread_along
from mvn_jax._status import Status, Verdict
from mvn_jax.models._base import Bound

_INVOLVED = 1e-4  # a parameter that moves by this share of its usual amount is part of a direction


def with_names(report: Report, problem: Problem, local: Local, spectrum: Spectrum) -> Report:
    """With those names, a `Verdict` for its code, and Python's floats for its numbers."""
    model, verdict = problem.model, list(Verdict)[int(report.verdict)]
    if verdict == Verdict.NOT_STATIONARY and (status := Status(int(obstacle(model, problem.data)))):
        raise causes.obstacle_error(status, problem)

    named = model.estimates(problem.point).named
    naming = model.naming(named, problem.dataset.columns)
    vanished = np.flatnonzero(local.boundary)
    unused = _places(naming.unused(local.free))
    flat = _places(_moved_by(spectrum.direction, model, local) if verdict == Verdict.FLAT else None)

    numbers: dict[str, Scalar] = {
        name: float(value)
        for name, value in vars(report).items()
        if getattr(value, "shape", None) == ()
    }
    numbers["verdict"] = verdict
    return dataclasses.replace(
        report,
        **numbers,
        zero_variances=naming.boundary_names(vanished),
        unused_parameters=tuple(entry_names(named, None, unused)),
        flat_parameters=tuple(entry_names(named, naming.axis_labels, flat)),
    )


def _moved_by(direction: Flat, model: Bound, local: Local) -> PyTree:
    """Which entries of the estimates take part in a direction."""
    probes = linalg.probes(len(direction)).T.astype(direction.dtype)
    only_this = np.zeros_like(probes)  # as many steps, so that one program serves both
    only_this[0] = direction
    _, _, along = spread_along(model, local, only_this, with_moments=False)
    _, _, usual = spread_along(model, local, probes, with_moments=False)
    return jax.tree.map(lambda part, whole: (part > _INVOLVED * whole) & (whole > 0), along, usual)


def _places(flags: PyTree) -> np.ndarray:
    """Of the entries that are True, in the flat form of a pytree, which may be empty."""
    return np.flatnonzero(np.concatenate([[], *map(np.ravel, jax.tree.leaves(flags))]))
