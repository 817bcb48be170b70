"""`summarize` and `closed_form`: what complete data give without an optimizer."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mvn_jax._data.devices import fetched_if_small
from mvn_jax._data.prepare import summary_of
from mvn_jax._data.reader import NO_ROWS
from mvn_jax._data.shrinkage import oas_strength, shrunk_root
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import constant, namespace, plain_rules, where_known
from mvn_jax._runtime.placement import send_home
from mvn_jax._runtime.programs import bounded_jit
from mvn_jax._runtime.types import Array, Scalar
from mvn_jax._solve import failures
from mvn_jax._solve.problem import checked_objective
from mvn_jax._status import Status
from mvn_jax._summary import Summary
from mvn_jax.covariance import Cholesky


@plain_rules
def summarize(data: Any, *, weights: Any = None, local: bool = False) -> Summary:
    """Reduce complete rows to their count, mean and covariance, in one pass.

    `data` is an array, nested lists, a frame, one or more paths, or an iterator of chunks.
    `weights` are frequencies: one per row, or the name of a column. Under `jax.distributed` the
    rows of all processes are joined, unless `local` is set.

    >>> summarize([[0.0], [2.0]]).mean.tolist()
    [1.0]
    """
    return send_home(*summary_of(data, weights, local))


@plain_rules
def closed_form(data: Any, shrinkage: Scalar | str = 0.0, *, weights: Any = None) -> Gaussian:
    """The maximum for complete data: the sample mean, and the covariance with divisor n.

    With `shrinkage` s the covariance C becomes (1 - s) C + s t I, where t is the average variance.
    s is a number in [0, 1), or "oas" for the oracle approximating choice. Then n may be below d.

    Raises `NoMaximumError` where there is none; under `jit` or `vmap` the result is then NaN.

    >>> closed_form([[0.0], [4.0]]).cov.tolist()
    [[4.0]]
    """
    strength = checked_objective(shrinkage).shrinkage
    summary, home = summary_of(data, weights)
    if home is not None:
        summary = fetched_if_small(summary)
    summary = summary if strength is None else _shrunk(summary, strength)
    estimate = _estimate if namespace(summary.root) is np else _compiled_estimate
    mean, root, status = estimate(summary.unnamed())
    _check_maximum(status, summary)
    mean, root = send_home((mean, root), home)
    return Gaussian.of(mean, Cholesky(root), summary.columns)


def _shrunk(summary: Summary, strength: Scalar | str) -> Summary:
    """The summary of rows whose plain maximum is the shrunk one."""
    d, plain = len(summary.root), summary.unnamed()
    if isinstance(strength, str):
        deviations = summary.whole_root().T
        strength = oas_strength(deviations, np.ones(len(deviations), deviations.dtype), plain.n)
    rows = plain.rows + d * ((strength > 0) & (plain.rows > 0))  # the made-up ones lift the rank
    root = shrunk_root(summary.root, strength, summary.remainder)
    return dataclasses.replace(summary, root=root, rows=rows)


def _estimate(summary: Summary) -> tuple[Array, Array, Scalar]:
    xp, (mean, root) = namespace(summary.root), constant((summary.mean, summary.root))
    with np.errstate(over="ignore", invalid="ignore"):
        status = rounding.rank_obstacle(
            mean, root, summary.rows - 1, summary.epsilon, linalg.row_norms(root)
        )
    exists = (status != Status.NO_MAXIMUM.value) & (status != Status.NON_FINITE.value)
    mean, root = (xp.where(exists, part, np.nan) for part in (summary.mean, summary.root))
    return mean, root, status


_compiled_estimate = bounded_jit(_estimate)


@where_known
def _check_maximum(status: Scalar, summary: Summary) -> None:
    if int(status) in (Status.NO_MAXIMUM, Status.NON_FINITE):
        raise _error(Status(int(status)), jax.device_get(summary))


def _error(status: Status, summary: Summary) -> ValueError:
    if not summary.rows:
        return ValueError(NO_ROWS)
    if status == Status.NON_FINITE:
        return failures.rounding_error(status, summary.root.dtype)
    magnitude = rounding.magnitudes(summary.mean, linalg.row_norms(summary.root))
    finest = rounding.resolution(summary.epsilon) * magnitude
    error = failures.singular_error(summary.root, summary.rows, 1, finest, summary.columns)
    has_target = (linalg.row_norms(summary.root) > finest).any()
    return failures.advising_shrinkage(error) if has_target else error
