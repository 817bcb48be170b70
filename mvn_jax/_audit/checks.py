"""The checks of an eager `verify`: each claim against something that shares no code with it."""

import dataclasses
from collections.abc import Iterator

from mvn_jax._audit.formulas import at_most, formula_checks, textbook_hessian
from mvn_jax._audit.gradient import LiteralGradient
from mvn_jax._audit.literal import literal_run
from mvn_jax._display import tables
from mvn_jax._gaussian import Gaussian
from mvn_jax._results import Check, Fit, LiteralRun, Report
from mvn_jax._solve.local import Local
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._status import Status, Verdict


def with_checks(
    report: Report,
    problem: Problem,
    at: Fit | Gaussian,
    local: Local,
    literal: LiteralGradient | None,
    options: Options,
) -> Report:
    """A maximum that fails any of them is not verified."""
    run = literal_run(problem, options) if report.verdict == Verdict.GLOBAL_MAXIMUM else None
    checks = (*formula_checks(), *_point_checks(report, problem, at, local, literal, run))
    failed = report.verdict.is_maximum and any(check.passed is False for check in checks)
    verdict = Verdict.NOT_VERIFIED if failed else report.verdict
    return dataclasses.replace(report, verdict=verdict, checks=checks, literal=run)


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
        detail = f"{Status(int(at.status))} after {at.steps} steps"
        yield Check("the optimizer converges", bool(at.converged), detail)
    if report.closed_form_distance is not None:
        yield at_most("it lands on the closed form", report.closed_form_distance, 2 * tolerance)
        yield _of_run(report, problem, run)
    yield at_most("the gradient vanishes there", report.gradient_norm, tolerance)
    yield _of_literal_gradient(problem, local, literal, 4 * tolerance)
    yield Check(
        "the Hessian is negative definite",
        report.hessian_max < 0 and report.verdict != Verdict.FLAT,
        f"eigenvalues {report.hessian_min:.6g} to {report.hessian_max:.6g}",
    )
    if report.gap is not None:
        yield textbook_hessian(problem)
        limit = float(problem.data.n) * local.free.sum() * tolerance**2
        yield at_most("the gap to the global maximum, n KL, is zero", report.gap, limit)


def _of_run(report: Report, problem: Problem, run: LiteralRun | None) -> Check:
    claim = "so does an independent run on the literal formula"
    if run is not None:
        landed = run.status == Status.CONVERGED and run.distance <= 4 * report.tolerance
        return Check(claim, landed, tables.literal_text(run))
    if report.verdict != Verdict.GLOBAL_MAXIMUM:
        return Check(claim, None, "this is no maximum")
    if problem.dataset.sample is None:
        return Check(claim, None, "the rows are not at hand")
    return Check(
        claim, None, "the rows that it takes are too few, or have a constant or collinear column"
    )


def _of_literal_gradient(
    problem: Problem, local: Local, literal: LiteralGradient | None, limit: float
) -> Check:
    claim = "so does the literal gradient, over all rows"
    if literal is None:
        return Check(claim, None, "it needs one covariance matrix, of a size to write out")
    norm = literal.norm(problem, local)
    if norm is None:
        return Check(claim, None, "the rows cannot be read again")
    return at_most(claim, norm, limit)
