"""What an eager `verify` adds to the verdict: names, and a test of every claim behind it.

Each claim is tested against something that shares no code with it.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax import reference
from mvn_jax._arrays.wording import entry_names
from mvn_jax._audit.literal import LiteralGradient, literal_run
from mvn_jax._audit.terms import LiteralTerm, literal_term
from mvn_jax._density import log_likelihood
from mvn_jax._display import tables
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import linalg, rounding
from mvn_jax._results import Check, Fit, LiteralRun, Report
from mvn_jax._runtime.modes import constant, is_traced
from mvn_jax._runtime.placement import host_float64, to_host
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, Scalar
from mvn_jax._solve import failures
from mvn_jax._solve.curvature import Spectrum
from mvn_jax._solve.local import Local
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem, obstacle
from mvn_jax._solve.spread import spread_along
from mvn_jax._status import Status, Verdict
from mvn_jax.models._base import rounding_at

_EXACT = 1e-10  # relative, for formulas at well-conditioned points
_POINTS, _COLUMNS = 3, 5  # random ones, at which the formulas are checked
_TEXTBOOK_COLUMNS = 12
_LITERAL_COLUMNS = 1000  # above which a structure is not written out, unless it is dense anyway
_INVOLVED = 1e-4  # a parameter that moves by this share of its usual amount is part of a direction


def storage_noise(problem: Problem, at: Fit | Gaussian) -> Scalar:
    """The gradient that rounding explains: that of the estimates as stored, or of a JAX summary."""
    marginals, home = problem.model.marginals, problem.dataset.home
    covariance = at.structure if isinstance(at, Gaussian) else at._covariance
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(covariance)] + [
        home.dtype if home else np.float64
    ]
    eps = max(rounding.epsilon(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
    covariance = constant(covariance) if problem.is_traced else to_host(covariance)
    squared = isinstance(at, Gaussian) and covariance.rounding_power == 2
    magnitude = rounding.magnitudes(marginals.anchor, 0 * marginals.spread)
    noise = rounding_at(covariance, magnitude, marginals.finest, squared, eps).noise
    return noise if problem.is_traced else np.asarray(noise)


def literal_gradient(at: Any) -> LiteralGradient | None:
    """Ready to see the rows, unless the estimates are traced, or no single matrix of some size."""
    if not isinstance(at, Fit | Gaussian) or is_traced(at) or np.ndim(getattr(at, "status", 0)):
        return None
    covariance = at.structure if isinstance(at, Gaussian) else at._covariance
    is_dense = jax.tree.leaves(covariance)[0].size >= at.width**2
    if covariance.batch_shape or (at.width > _LITERAL_COLUMNS and not is_dense):
        return None
    slopes, centre, term = np.zeros((0, at.width)), np.zeros(0), LiteralTerm()
    if isinstance(at, Gaussian):
        gaussian = to_host(at)
    elif at._model is None:
        return None
    else:
        with host_float64():
            model = to_host(at._model)
            _, mean, covariance, own = model.estimates(to_host(at._point))
            gaussian = Gaussian.of(np.asarray(mean()), covariance)
        slopes, centre = (slopes, centre) if own is None else (own, model.mean.centre)
        term = literal_term(model)
    return LiteralGradient(gaussian.mean, gaussian.scale_tril, slopes, centre, term)


def with_names(
    report: Report, problem: Problem, at: Fit | Gaussian, local: Local, spectrum: Spectrum
) -> Report:
    """With a `Verdict` for its code, and the names of what stands in the way of a plain maximum."""
    model, verdict = problem.model, list(Verdict)[int(report.verdict)]
    if verdict == Verdict.NOT_STATIONARY and (status := Status(int(obstacle(model, problem.data)))):
        raise failures.obstacle_error(status, problem)
    named = model.estimates(problem.point).named
    label = model.axis_labels(problem.dataset.columns)
    unused = model.undefined(local.free)
    names: dict[str, Any] = {
        "verdict": verdict,
        "zero_variances": _chosen(
            lambda: model.boundary_names(named, problem.dataset.columns), local.boundary
        ),
        "unused_parameters": _chosen(lambda: entry_names(named), unused),
    }
    if verdict == Verdict.FLAT:
        probes = linalg.probes(len(spectrum.direction)).T.astype(problem.dtype)
        along, anywhere = (
            spread_along(model, local, directions, with_moments=False)[2]
            for directions in (
                np.eye(len(probes), 1, dtype=problem.dtype) * spectrum.direction,
                probes,
            )
        )
        moves = jax.tree.map(
            lambda part, whole: (part > _INVOLVED * whole) & (whole > 0), along, anywhere
        )
        names["flat_parameters"] = _chosen(lambda: entry_names(named, label), moves)
    numbers: dict[str, Any] = {
        name: float(value)
        for name, value in vars(report).items()
        if getattr(value, "shape", None) == ()
    }
    return dataclasses.replace(report, **numbers | names)


def with_checks(
    report: Report,
    problem: Problem,
    at: Fit | Gaussian,
    local: Local,
    literal: LiteralGradient | None,
    options: Options,
) -> Report:
    has_run = report.verdict == Verdict.GLOBAL_MAXIMUM
    run = literal_run(problem, options) if has_run else None
    checks = (*_formula_checks(), *_point_checks(report, problem, at, local, literal, run))
    failed = report.verdict.is_maximum and any(check.passed is False for check in checks)
    verdict = Verdict.NOT_VERIFIED if failed else report.verdict
    return dataclasses.replace(report, verdict=verdict, checks=checks, literal=run)


def _chosen(names: Callable[[], list[str]], flags: Any) -> tuple[str, ...]:
    places = np.flatnonzero(np.concatenate([[], *map(np.ravel, jax.tree.leaves(flags))]))
    return tuple(np.array(names(), object)[places]) if len(places) else ()


def _point_checks(
    report: Report,
    problem: Problem,
    at: Fit | Gaussian,
    local: Local,
    literal: LiteralGradient | None,
    run: LiteralRun | None,
) -> Iterator[Check]:
    tolerance = report.tolerance
    if isinstance(at, Fit):
        status = Status(int(at.status))
        yield Check(
            "the optimizer converges", bool(at.converged), f"{status} after {at.steps} steps"
        )
    if report.closed_form_distance is not None:
        yield _at_most("it lands on the closed form", report.closed_form_distance, 2 * tolerance)
        claim = "so does an independent run on the literal formula"
        if run is not None:
            landed = run.status == Status.CONVERGED and run.distance <= 4 * tolerance
            yield Check(claim, landed, tables.literal_text(run))
        elif report.verdict != Verdict.GLOBAL_MAXIMUM:
            yield Check(claim, None, "this is no maximum")
        elif problem.dataset.sample is None:
            yield Check(claim, None, "the rows are not at hand")
        else:
            yield Check(claim, None, "in the rows that it takes, a column is constant or collinear")
    yield _at_most("the gradient vanishes there", report.gradient_norm, tolerance)
    claim = "so does the literal gradient, over all rows"
    if literal is None:
        yield Check(claim, None, "it needs one covariance matrix, of a size to write out")
    elif (norm := literal.norm(problem, local)) is None:
        yield Check(claim, None, "the rows cannot be read again")
    else:
        yield _at_most(claim, norm, 4 * tolerance)
    yield Check(
        "the Hessian is negative definite",
        report.hessian_max < 0 and report.verdict != Verdict.FLAT,
        f"eigenvalues {report.hessian_min:.6g} to {report.hessian_max:.6g}",
    )
    if report.gap is not None:
        yield _textbook_hessian(problem)
        limit = float(problem.data.n) * local.free.sum() * tolerance**2
        yield _at_most("the gap to the global maximum, n KL, is zero", report.gap, limit)


_FORMULAS = (
    "d(a'Ba)/da = (B + B')a",
    "d(log det A)/dA = inv(A)'",
    "d(a' inv(B) a)/dB = -(inv(B) a a' inv(B))'",
    "autodiff equals the analytic gradient in the mean",
    "autodiff equals the analytic gradient in the covariance",
    "the form with S for inv(S) is not the gradient",
    "the fast likelihood has the literal value and gradients",
)


def _formula_checks() -> Iterator[Check]:
    random, d = np.random.default_rng(0), _COLUMNS
    roots = random.standard_normal((_POINTS, d, 2 * d)) / np.sqrt(d)
    rows, means = (
        random.standard_normal((_POINTS, 4 * d + 3, d)),
        random.standard_normal((_POINTS, d)),
    )
    covs = roots @ roots.mT + 2 * np.eye(d)
    matrices = random.standard_normal((_POINTS, d, d)) / np.sqrt(d) + 4 * np.eye(d)  # not symmetric
    errors = []
    for point in zip(rows, means, covs, matrices, strict=True):
        pairs = [
            (np.concatenate([*map(np.ravel, jax.tree.leaves(side))]) for side in pair)
            for pair in _formula_sides(*point)
        ]
        errors.append(
            [np.abs(found - wanted).max() / np.abs(wanted).max() for found, wanted in pairs]
        )
    for claim, error in zip(_FORMULAS, np.transpose(errors), strict=True):
        if claim.endswith("is not the gradient"):
            yield Check(claim, bool(error.min() > 1e-3), f"differs by {error.min():.1e}")
        else:
            yield _at_most(claim, error.max(), _EXACT)


@program
def _formula_sides(rows: Any, mean: Any, cov: Any, matrix: Any) -> list[tuple[Any, Any]]:
    """Both sides of each of `_FORMULAS`."""
    literal, fast = (
        jax.value_and_grad(function, argnums=(1, 2))(rows, mean, cov)
        for function in (reference.log_likelihood, log_likelihood)
    )
    in_mean, in_cov = literal[1]
    inverse_form = jax.grad(lambda b: mean @ jnp.linalg.inv(b) @ mean)(matrix)
    return [
        (jax.grad(lambda a: a @ matrix @ a)(mean), reference.quadratic_form_gradient(mean, matrix)),
        (jax.grad(reference.log_det)(matrix), reference.log_det_gradient(matrix)),
        (inverse_form, reference.inverse_quadratic_form_gradient(mean, matrix)),
        (in_mean, reference.mean_gradient(rows, mean, cov)),
        (in_cov, reference.cov_gradient(rows, mean, cov)),
        (cov @ (rows - mean).sum(axis=0), in_mean),
        (fast, literal),
    ]


def _textbook_hessian(problem: Problem) -> Check:
    claim, (mean, scale_tril) = "it is so in the mean and the entries of S too", problem.point
    if len(mean) > _TEXTBOOK_COLUMNS:
        return Check(claim, None, f"only checked up to {_TEXTBOOK_COLUMNS} columns")
    # The eigenvalues keep their signs in other variables, in which rounding does not hide them.
    spread = linalg.row_norms(scale_tril)
    frame = np.diag(spread) if rounding.amplification(scale_tril, spread) < 100 else scale_tril
    # With a term, the objective is the likelihood of other moments, up to positive factors.
    root = problem.model.closed_root(problem.data.values[1:].T, problem.data.n)
    centre, reach = problem.data.values[0] - mean, np.sqrt(len(mean)) * root.T
    rows = linalg.whiten(frame, centre + np.concatenate([reach, -reach]))  # with the data's moments
    cov = linalg.times_transpose(linalg.solve_lower(frame, scale_tril))
    values = linalg.eigh(_hessian_in_entries(rows, cov))[0]
    return Check(
        claim,
        bool(values[-1] < 0),
        f"eigenvalues {values[0]:.3g} to {values[-1]:.3g}, standardized",
    )


@program
def _hessian_in_entries(rows: Any, cov: Any) -> Array:
    d = len(cov)
    lower = np.tril_indices(d)
    place = np.zeros((d, d), int)
    place[lower] = place.T[lower] = d + np.arange(len(lower[0]))

    def per_row(entries: jax.Array) -> jax.Array:
        return reference.log_likelihood(rows, entries[:d], entries[place]) / len(rows)

    return jax.hessian(per_row)(jnp.concatenate([jnp.zeros(d), cov[lower]]))


def _at_most(claim: str, value: float, limit: float) -> Check:
    return Check(claim, bool(value <= limit), f"{value:.1e} (limit {limit:.0e})")
