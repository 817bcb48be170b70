"""`verify`: is this point really a maximum?"""

from typing import Any

import numpy as np
import optax

from mvn_jax._audit import checks
from mvn_jax._data.likelihood import Data
from mvn_jax._fit import fit
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import rounding
from mvn_jax._results import Fit, Report
from mvn_jax._runtime.modes import constant, is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.programs import python_or_program
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve.curvature import Spectrum, curvature, derivatives, flatness
from mvn_jax._solve.local import Local
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Given, Problem, obstacle, pose_at, prepare
from mvn_jax._solve.search import coordinates
from mvn_jax._status import Verdict
from mvn_jax.models._base import Bound

_STATIONARY = 1e-7
_LOOSEST_OWN_TOLERANCE = 1e-5  # a converged fit is held to its own `tol`, up to this


@plain_rules
def verify(
    data: Any,
    at: Fit | Gaussian | None = None,
    *,
    weights: Any = None,
    mask: Any = None,
    quick: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
) -> Report:
    """Check that `at` maximizes the likelihood of `data`. By default, fit first.

    The gradient must vanish and the Hessian be negative definite, and for complete data and no
    model the closed form must agree; only then is the verdict "global maximum".

    Unless `quick`, an eager call goes on to check the library itself against the literal formula:
    its gradient over all rows, and an independent run on them, with `optimizer` and `max_steps`.
    A maximum that fails any of `report.checks` is "not verified".

    >>> str(verify([[0.0], [4.0]], Gaussian([2.5], [[4.0]])).verdict)
    'not stationary'
    """
    options = Options.checked(optimizer, None, max_steps, 1, history=True, has_init=False)
    given = Given(data, weights, mask)
    if at is None:
        if not (is_staging() or is_traced(given)):
            given = Given(prepare(data, weights=weights, mask=mask), None, None)
        at = fit(given.data, weights=given.weights, mask=given.mask)
    literal = None if quick else checks.literal_gradient(at)
    problem = pose_at(given, at, sample=not quick, tap=literal and literal.add)
    with problem.scope():
        report, local, spectrum = examined(problem, at)
        if problem.is_traced:
            return report
        report = checks.with_names(report, problem, at, local, spectrum)
        return report if quick else checks.with_checks(report, problem, at, local, literal, options)


def examined(problem: Problem, at: Fit | Gaussian) -> tuple[Report, Local, Spectrum]:
    model, data, point = constant((problem.model, problem.data, problem.point))
    own = 0.0
    if isinstance(at, Fit):
        own = (
            at.converged * 1.01 * namespace(at.tolerance).fmin(at.tolerance, _LOOSEST_OWN_TOLERANCE)
        )
    stored = rounding.default_tolerance(checks.storage_noise(problem, at), problem.dtype)
    allowance = constant(namespace(own, stored).fmax(own, 2 * stored))
    return examine(model, data, point, allowance if problem.is_traced else np.asarray(allowance))


@python_or_program
def examine(
    model: Bound, data: Data, point: PyTree, allowance: Scalar
) -> tuple[Report, Local, Spectrum]:
    """`allowance` is the gradient that the rounding of the estimates, or their `tol`, explains."""
    xp, local = namespace(point), coordinates(model, data, point, sharp=model.is_rough(data))
    norm = xp.abs(derivatives(local, data, local.origin())[1]).max()
    noise = local.rounding(point).noise
    tolerance = xp.fmax(
        xp.fmax(_STATIONARY, allowance), 2 * rounding.default_tolerance(noise, norm.dtype)
    )
    zero = flatness(xp.minimum(norm, tolerance), noise)
    spectrum = curvature(local, data, zero)

    distance, divergence = model.separation(point, data) or (None, None)
    stationary = (norm <= tolerance) & (obstacle(model, data) == 0) & xp.isfinite(spectrum.highest)
    if distance is not None:
        stationary &= distance <= 2 * tolerance
    maximum = Verdict.LOCAL_MAXIMUM if distance is None else Verdict.GLOBAL_MAXIMUM
    verdict = xp.select(
        [~stationary, spectrum.highest > zero, spectrum.highest >= -zero],
        [Verdict.NOT_STATIONARY.code, Verdict.SADDLE.code, Verdict.FLAT.code],
        maximum.code,
    )
    gap = None if divergence is None else data.n * divergence
    report = Report(
        verdict,
        norm,
        tolerance,
        spectrum.lowest,
        spectrum.highest,
        spectrum.eigenvalues,
        distance,
        gap,
    )
    return report, local, spectrum
