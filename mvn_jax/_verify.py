"""`verify`: is this point really a maximum? It retraces the steps of `reference.py`.

1. Standardize the data, as the fit did.
2. Parameters: take coordinates without units around the point.
3. Climb: at the end of one, the gradient vanishes.
4. Compare the point with the closed form, if there is one.
5. Hessian: all its eigenvalues are negative.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mvn_jax._audit.checks import with_checks
from mvn_jax._audit.gradient import LiteralGradient
from mvn_jax._audit.names import with_names
from mvn_jax._data.likelihood import Data
from mvn_jax._fit import fit
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import rounding
from mvn_jax._results import Fit, Report
from mvn_jax._runtime.modes import (
    constant,
    is_single,
    is_staging,
    is_traced,
    namespace,
    plain_rules,
)
from mvn_jax._runtime.placement import to_host
from mvn_jax._runtime.programs import python_or_program
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve.curvature import Spectrum, curvature, derivatives, flatness
from mvn_jax._solve.local import Local
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Given, Problem, obstacle, pose_at, prepare
from mvn_jax._solve.search import coordinates
from mvn_jax._status import Status, Verdict
from mvn_jax.models._base import Bound, rounding_at

_STATIONARY = 1e-7
_LOOSEST_OWN_TOLERANCE = 1e-5  # a converged fit is held to its own `tol`, up to this


@plain_rules
def verify(
    data: object,
    at: Fit | Gaussian | None = None,
    *,
    weights: object = None,
    mask: object = None,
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
        if not (is_staging() or is_traced(given)):  # so that the data are read only once
            given = Given(prepare(data, weights=weights, mask=mask), None, None)
        at = fit(given.data, weights=given.weights, mask=given.mask)
    # The literal gradient sees the rows while they are read.
    is_one_point = isinstance(at, Fit | Gaussian) and is_single(at, getattr(at, "status", 0))
    literal = LiteralGradient.at(at) if is_one_point and not quick else None

    # 1. Standardize.
    problem = pose_at(given, at, sample=not quick, tap=literal.add if literal else None)
    with problem.scope():
        report, local, spectrum = examined(problem, at)
        if problem.is_traced:
            return report
        report = with_names(report, problem, local, spectrum)
        return report if quick else with_checks(report, problem, at, local, literal, options)


def examined(problem: Problem, at: Fit | Gaussian) -> tuple[Report, Local, Spectrum]:
    """The report in numbers, with the coordinates and the spectrum that it rests on."""
    model, data, point = constant((problem.model, problem.data, problem.point))
    return _examine(model, data, point, _allowance(problem, at))


@python_or_program
def _examine(
    model: Bound, data: Data, point: PyTree, allowance: Scalar
) -> tuple[Report, Local, Spectrum]:
    xp = namespace(point)

    # 2. Parameters.
    local = coordinates(model, data, point, sharp=model.landscape(data).is_rough)

    # 3. Climb. The tolerance is what rounding explains, ours and that of the estimates.
    _, gradient, _ = derivatives(local, data, local.origin())
    norm, noise = xp.abs(gradient).max(), local.rounding(point).noise
    of_rounding = 2 * rounding.default_tolerance(noise, norm.dtype)
    tolerance = xp.fmax(xp.fmax(_STATIONARY, allowance), of_rounding)
    is_stationary = (norm <= tolerance) & (obstacle(model, data) == Status.CONVERGED.value)

    # 4. Compare.
    maximum, distance, gap = Verdict.LOCAL_MAXIMUM, None, None
    if (separation := model.separation(point, data)) is not None:
        distance, divergence = separation
        maximum, gap = Verdict.GLOBAL_MAXIMUM, data.n * divergence
        is_stationary &= distance <= 2 * tolerance

    # 5. Hessian.
    zero = flatness(xp.minimum(norm, tolerance), noise)
    spectrum = curvature(local, data, zero)
    cases = {
        Verdict.NOT_STATIONARY.code: ~is_stationary | ~xp.isfinite(spectrum.highest),
        Verdict.SADDLE.code: spectrum.highest > zero,
        Verdict.FLAT.code: spectrum.highest >= -zero,
    }
    report = Report(
        verdict=xp.select(list(cases.values()), list(cases), maximum.code),
        gradient_norm=norm,
        tolerance=tolerance,
        hessian_min=spectrum.lowest,
        hessian_max=spectrum.highest,
        hessian_eigenvalues=spectrum.eigenvalues,
        closed_form_distance=distance,
        gap=gap,
    )
    return report, local, spectrum


def _allowance(problem: Problem, at: Fit | Gaussian) -> Scalar:
    """The gradient that the rounding of the estimates explains, or a converged fit's own `tol`."""
    allowance = 2 * rounding.default_tolerance(_storage_noise(problem, at), problem.dtype)
    if isinstance(at, Fit):
        xp = namespace(at.tolerance, at.status, allowance)
        own = 1.01 * xp.fmin(at.tolerance, _LOOSEST_OWN_TOLERANCE)
        allowance = xp.fmax(allowance, at.converged * own)
    return constant(allowance) if problem.is_traced else np.asarray(allowance)


def _storage_noise(problem: Problem, at: Fit | Gaussian) -> Scalar:
    """The rounding error in the gradient from the estimates as stored, or from a JAX summary."""
    marginals, home = problem.model.marginals, problem.dataset.home
    covariance = at.structure if isinstance(at, Gaussian) else at._covariance
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(covariance)]
    dtypes.append(home.dtype if home else np.float64)
    eps = max(rounding.epsilon(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))

    covariance = constant(covariance) if problem.is_traced else to_host(covariance)
    # A fit is examined at its own parameters, and not at the matrix that it shows.
    is_formed = isinstance(at, Gaussian) and covariance.rounding_power == 2
    magnitude = rounding.magnitudes(marginals.anchor, 0 * marginals.spread)
    noise = rounding_at(covariance, magnitude, marginals.finest, is_formed, eps).noise
    return noise if problem.is_traced else np.asarray(noise)
