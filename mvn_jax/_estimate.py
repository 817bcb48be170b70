"""`summarize` and `closed_form`: what complete data give without an optimizer."""

from typing import Any

import jax
import numpy as np

from mvn_jax._core.gaussian import Gaussian
from mvn_jax._core.summary import Summary
from mvn_jax._data.placement import send_home
from mvn_jax._data.prepare import prepare
from mvn_jax._fitting.failures import summary_error
from mvn_jax._kernels.linalg import times_transpose
from mvn_jax._kernels.modes import is_traced, namespace
from mvn_jax._status import Status
from mvn_jax._types import Array


def summarize(data: Any, *, weights: Any = None, local: bool = False) -> Summary:
    """Reduce complete rows to their count, mean and covariance, in one pass.

    `data` is an array, nested lists, a frame, one or more paths, or an iterator of chunks.
    `weights` are frequencies: one per row, or the name of a column. Under `jax.distributed` the
    rows of all processes are joined, unless `local` is set.

    >>> summarize([[0.0], [2.0]]).mean.tolist()
    [1.0]
    """
    dataset = prepare(data, weights, complete_only=True, local=local, allow_empty=True)
    assert dataset.summary is not None
    return send_home(dataset.summary, dataset.home)


def closed_form(data: Any, *, weights: Any = None) -> Gaussian:
    """The maximum for complete data: the sample mean, and the covariance with divisor n.

    Raises `NoMaximumError` where there is none; under `jit` or `vmap` the result is then NaN.

    >>> closed_form([[0.0], [4.0]]).cov.tolist()
    [[4.0]]
    """
    dataset = prepare(data, weights, complete_only=True)
    summary = dataset.summary
    assert summary is not None
    estimate = _estimate if namespace(summary.root) is np else _compiled_estimate
    gaussian, status = estimate(summary.unnamed(), dataset.stored_as)
    if not is_traced(status) and int(status) in (Status.NO_MAXIMUM, Status.NON_FINITE):
        raise summary_error(Status(int(status)), summary, dataset.stored_as)
    return send_home(gaussian, dataset.home)


def _estimate(summary: Summary, stored_as: Any) -> tuple[Gaussian, Array]:
    status, xp = summary.obstacle(stored_as), namespace(summary.root)
    exists = (status != Status.NO_MAXIMUM.value) & (status != Status.NON_FINITE.value)
    mean, root = (xp.where(exists, part, xp.nan) for part in (summary.mean, summary.root))
    return Gaussian.tree_unflatten(None, (mean, times_transpose(root), root)), status


_compiled_estimate = jax.jit(_estimate, static_argnums=1)
