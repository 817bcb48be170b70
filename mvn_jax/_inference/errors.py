"""`standard_errors`: check that a fit has them, and carry its uncertainty to every estimate."""

import dataclasses
from typing import NamedTuple, get_args

import jax
import numpy as np

from mvn_jax._audit.names import with_names
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._inference.delta import StandardErrors, Uncertainty
from mvn_jax._inference.information import (
    Information,
    expected_steps,
    observed_steps,
    sandwich_steps,
)
from mvn_jax._kernels import linalg, rounding
from mvn_jax._results import Fit, Report
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace, plain_rules, where_known
from mvn_jax._runtime.programs import python_or_program
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.curvature import Spectrum
from mvn_jax._solve.local import Local, flatten
from mvn_jax._solve.problem import Given, Problem, pose_at
from mvn_jax._solve.spread import spread_along
from mvn_jax._status import Verdict
from mvn_jax._verify import examined
from mvn_jax.models._base import Bound
from mvn_jax.models._built_in import Step

MAX_PARAMETERS = 6000
# A sandwich error is a spread of the rows' scores. So many rows give one, whatever the model.
_ENOUGH_ROWS = 30


class Spreads(NamedTuple):
    mean: Array
    cov: Array | None
    params: PyTree


@plain_rules
def standard_errors(
    data: object,
    fit: Fit,
    information: Information = "observed",
    *,
    weights: object = None,
    mask: object = None,
) -> StandardErrors:
    """Large-sample standard errors, by the delta method. Give the data that `fit` was made from.

    They come from the inverse of the "observed" or the "expected" information; with gaps the second
    holds only if entries are missing completely at random. "sandwich" errors hold even if the rows
    are not normal. A variance that ran to zero has the error NaN, and is held there for the others.
    Under `jit` and `vmap`, all are NaN where an eager call would raise.

    >>> import mvn_jax as mvn
    >>> rows = [[0.0], [0.0], [4.0], [4.0]]
    >>> errors = standard_errors(rows, mvn.fit(rows))
    >>> errors.mean.round(6).tolist(), errors.of(lambda p: 2 * p["mean"]).round(6).tolist()
    ([1.0], [2.0])
    """
    _check_arguments(data, fit, information)
    problem = pose_at(Given(data, weights, mask), fit, every_row=information == "sandwich")
    with problem.scope():
        report, local, spectrum = examined(problem, fit)
        holds = report.verdict <= Verdict.LOCAL_MAXIMUM.code
        _check_maximum(report, problem, fit, local, spectrum)
        if information == "sandwich":
            rows = problem.model.marginals.rows
            has_rows = (rows > fit.n_parameters) | (rows >= _ENOUGH_ROWS)
            _check_rows(has_rows, rows, fit.n_parameters)
            holds = holds & has_rows
        # The coordinates are only a means, but the errors have derivatives in all the rest.
        model = problem.model
        local = dataclasses.replace(local, params=problem.point, gaussian=model.gaussian)
        if report.gap is not None:  # at a closed form, both kinds of information invert by hand
            spreads, steps = _by_hand(model, problem.data, local, holds)
        else:
            _check_size(local.free.sum())
            _check_size(len(control.places(local.free)) // 2)  # a trace has to guess at that count
            spreads, steps = _by_autodiff(model, problem.live_data, local, holds, kind=information)
        _check_regular(steps, information)
        mean, cov, params = problem.home(spreads)
        return StandardErrors(mean, cov, params, fit, Uncertainty(model, local, steps))


def _check_arguments(data: object, fit: Fit, information: str) -> None:
    if information not in get_args(Information):
        raise ValueError(
            f"information must be 'observed', 'expected' or 'sandwich', not {information!r}"
        )
    if not isinstance(fit, Fit):
        raise TypeError(f"after the data, standard errors need a Fit, not {type(fit).__name__}")
    fit.check_unshrunk("standard errors")
    if information == "sandwich" and isinstance(data, Dataset) and data.shape[0] is None:
        raise ValueError(
            "sandwich errors need each row, and prepare has reduced these. Give standard_errors "
            "the data themselves, as you gave them to prepare"
        )


@where_known
def _check_size(size: Scalar) -> None:
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"standard errors are limited to {MAX_PARAMETERS:,} parameters, not {size:,}"
        )


@where_known
def _check_maximum(
    report: Report, problem: Problem, fit: Fit, local: Local, spectrum: Spectrum
) -> None:
    if report.verdict <= Verdict.LOCAL_MAXIMUM.code:
        return
    report = with_names(report, problem, local, spectrum)
    raise ValueError(
        f"standard errors need a maximum, but the verdict is '{report.verdict}'. Check that "
        f"these are the data and weights of the fit, and that the model is identified\n{report}"
    )


@where_known
def _check_regular(steps: Array, information: Information) -> None:
    if not np.isfinite(steps).all():
        raise ValueError(f"the {information} information is singular here")


@where_known
def _check_rows(has_rows: Scalar, rows: Scalar, parameters: Scalar) -> None:
    if has_rows:
        return
    raise ValueError(
        f"too few rows for sandwich errors, which come from how the rows differ: {parameters} "
        f"parameters take at least {min(parameters + 1, _ENOUGH_ROWS)} independent rows, not "
        f"{int(rows)}. Use the 'observed' information"
    )


def _by_hand(model: Bound, data: Data, local: Local, holds: Scalar) -> tuple[Spreads, Array]:
    """The textbook formulas for complete rows and no structure. The steps are a diagonal."""
    root = local.params.covariance
    xp, dtype = namespace(root, holds), root.dtype
    # REML spends a row on the mean.
    counts = Step(data.n, data.n - 1 if model.reml else data.n)
    scales = Step(*(xp.where(holds, count**-0.5, np.nan).astype(dtype) for count in counts))
    sd = linalg.row_norms(root)
    corr = linalg.times_transpose(root / sd[:, None])
    of_mean = scales.mean * sd * local.information.mean
    of_cov = scales.covariance * xp.outer(sd, sd) * xp.sqrt(1 + corr**2)
    pairs = zip(scales, local.information, strict=True)
    steps = flatten([scale / xp.sqrt(xp.maximum(own, 1).astype(dtype)) for scale, own in pairs])
    return Spreads(of_mean, of_cov, {"mean": of_mean, "cov": of_cov}), steps


@python_or_program
def _by_autodiff(
    model: Bound, data: Data, local: Local, holds: Scalar, *, kind: Information
) -> tuple[Spreads, Array]:
    xp = namespace(local.params)
    steps = (expected_steps if kind == "expected" else observed_steps)(local, data)
    spreads = Spreads(*spread_along(model, local, steps))
    if kind == "sandwich":
        steps = sandwich_steps(local, data, steps)
        spreads = jax.tree.map(_unless_lost, Spreads(*spread_along(model, local, steps)), spreads)
    naming = model.naming(spreads.params, None)
    params = _blanked(spreads.params, naming.at_boundary(local.boundary))
    if (unused := naming.unused(local.free)) is not None:
        params = _blanked(params, unused)
    # A product, so that the derivatives are NaN too.
    factor = xp.where(holds, 1, np.nan).astype(steps.dtype)
    return jax.tree.map(lambda part: part * factor, (spreads._replace(params=params), steps))


def _unless_lost(sandwich: Array, observed: Array) -> Array:
    """NaN where the scores do not vary: a row that alone fixes an estimate has no residual."""
    rounding_share = rounding.epsilon(observed.dtype) ** (1 / 3)
    return _blanked(sandwich, sandwich < rounding_share * observed)


def _blanked(errors: PyTree, flags: PyTree) -> PyTree:
    xp = namespace(errors, flags)
    return jax.tree.map(lambda error, flag: xp.where(flag, np.nan, error), errors, flags)
