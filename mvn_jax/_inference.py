"""Standard errors and likelihood-ratio tests."""

from typing import Any, Literal, NamedTuple

import numpy as np

from mvn_jax._core import curvature
from mvn_jax._core.spectrum import dense_hessian
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import host_float64, send_home, to_host
from mvn_jax._fitting.problem import product_with
from mvn_jax._kernels.linalg import cholesky, invert_lower
from mvn_jax._results import Fit, Verdict
from mvn_jax._types import Array, PyTree
from mvn_jax._verify import Examination, examine, prepare_for

MAX_PARAMETERS = 6000


class StandardErrors(NamedTuple):
    """In the shapes of the fit's `mean`, `cov` and `params`."""

    mean: Array
    cov: Array
    params: PyTree


class Comparison(NamedTuple):
    statistic: float
    df: int
    p_value: float


def standard_errors(
    data: Any,
    fit: Fit,
    information: Literal["observed", "expected"] = "observed",
    *,
    weights: Any = None,
) -> StandardErrors:
    """Large-sample standard errors from the inverse information, by the delta method.

    Give the `data` and `weights` that `fit` was made from. With missing entries the expected
    information is valid only if they are missing completely at random.

    >>> import mvn_jax as mvn
    >>> rows = [[0.0], [0.0], [4.0], [4.0]]
    >>> standard_errors(rows, mvn.fit(rows)).mean.round(6).tolist()
    [1.0]
    """
    if information not in ("observed", "expected"):
        raise ValueError(f"information must be 'observed' or 'expected', not {information!r}")
    dataset = prepare_for(data, fit, weights)
    return errors_after(examine(dataset, fit), dataset, fit, information)


def errors_after(
    examination: Examination, dataset: Dataset, fit: Fit, information: str
) -> StandardErrors:
    report, objective, position = examination
    if not report.verdict.is_maximum:
        raise ValueError(
            f"standard errors need a maximum, but the verdict is '{report.verdict}'. Check that "
            f"these are the data and weights of the fit, and that the model is identified\n{report}"
        )
    if report.zero_variances:
        raise ValueError(f"standard errors do not hold at a boundary\n{report}")
    n = float(objective.evidence.n)
    if report.verdict == Verdict.GLOBAL_MAXIMUM:  # both kinds agree, and invert by hand
        cov = to_host(fit.cov)
        variances = np.diag(cov)
        errors = {
            "mean": np.sqrt(variances / n),
            "cov": np.sqrt((np.outer(variances, variances) + cov**2) / n),
        }
        return send_home(StandardErrors(errors["mean"], errors["cov"], errors), dataset.home)

    size = curvature.parameter_count(objective, position)
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"standard errors are limited to {MAX_PARAMETERS:,} parameters, not {size:,}"
        )
    hessian = (
        curvature.hessian_product
        if information == "observed"
        else curvature.expected_hessian_product
    )
    with host_float64():
        root = cholesky(-n * dense_hessian(product_with(hessian, objective, position), size))
        if np.isnan(root).any():
            raise ValueError(f"the {information} information is singular here")
        spread = to_host(curvature.spread_along(objective, position, invert_lower(root)))
    return send_home(StandardErrors(*spread), dataset.home)


def compare(restricted: Fit, full: Fit) -> Comparison:
    """The likelihood-ratio test of `restricted` against `full`, a model that contains it.

    Both must be fitted to the same data, and be identified for `df` to be right.

    >>> import mvn_jax as mvn
    >>> rows = [[0, 1], [1, 0], [2, 4], [3, 3]]
    >>> compare(mvn.fit(rows, mvn.models.diagonal()), mvn.fit(rows)).df
    1
    """
    from scipy.special import chdtrc

    for name, result in [("restricted", restricted), ("full", full)]:
        if not result.converged:
            raise ValueError(f"the {name} fit did not converge: {result.status}")
    sizes = [(float(f.n), len(f.cov), int(f.missing_cells)) for f in (restricted, full)]
    names = {frozenset(f.columns) for f in (restricted, full) if f.columns is not None}
    means = [np.sort(f.column_means) for f in (restricted, full)]
    slack = 1e-5 * np.sqrt(np.diag(full.cov))[np.argsort(full.column_means)]
    if (
        not np.allclose(sizes[0], sizes[1], rtol=1e-6)
        or len(names) > 1
        or not np.allclose(means[0], means[1], 1e-6, slack)
    ):
        raise ValueError(
            "the two fits are not of the same data: their rows, columns, gaps or means differ"
        )
    df = full.n_parameters - restricted.n_parameters
    if df <= 0:
        raise ValueError(
            f"the restricted model must have fewer parameters than the full one, but they have "
            f"{restricted.n_parameters} and {full.n_parameters}"
        )
    statistic = 2 * (float(full.log_likelihood) - float(restricted.log_likelihood))
    rounding_error = (
        100 * np.finfo(full.cov.dtype).eps * (abs(float(full.log_likelihood)) + sizes[1][0])
    )
    if statistic < -max(rounding_error, 1e-6):
        raise ValueError(
            "the restricted model fits better than the full one, so it is not contained in it, "
            "or the full fit is only a local maximum (try starts=)"
        )
    statistic = max(statistic, 0.0)
    return Comparison(statistic, df, float(chdtrc(df, statistic)))
