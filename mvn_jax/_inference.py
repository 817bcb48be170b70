"""Standard errors and likelihood-ratio tests."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._arrays import labels
from mvn_jax._audit import checks
from mvn_jax._data.likelihood import Data
from mvn_jax._display import tables
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.sums import Residuals
from mvn_jax._results import Comparison, Fit
from mvn_jax._runtime import control, placement
from mvn_jax._runtime.modes import constant, is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.placement import to_host
from mvn_jax._runtime.programs import program, python_or_program
from mvn_jax._runtime.types import Array, PyTree
from mvn_jax._solve.curvature import dense_matrix, derivatives
from mvn_jax._solve.local import Flat, Local, flatten, unflatten
from mvn_jax._solve.problem import Given, pose_at
from mvn_jax._solve.spread import pulled_back, spread_along
from mvn_jax._status import Status, Verdict
from mvn_jax._verify import examined
from mvn_jax.covariance import Dense
from mvn_jax.covariance._base import log_densities
from mvn_jax.models._base import Bound

MAX_PARAMETERS = 6000
Information = Literal["observed", "expected", "sandwich"]


class _Uncertainty(NamedTuple):
    model: Bound
    local: Local
    # Steps whose outer products add up to the covariance of the estimates, or their diagonal.
    steps: Float[Array, "*k size"]


class StandardErrors(NamedTuple):
    """In the shapes of the fit's `mean`, `cov` and `params`. `print` gives 95% intervals too."""

    mean: Array
    cov: Array | None  # None for a structure of more than 2,000 columns
    params: PyTree
    fit: Fit
    uncertainty: _Uncertainty

    def of(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """The standard errors of `function(fit.params)`, which is written in `jax.numpy`."""
        parts = (self.fit.params, self.params, self.uncertainty)
        if is_staging() or is_traced(parts):
            return plain_rules(_delta_method)(function, *parts)
        home = placement.Home.of(self.mean) if isinstance(self.mean, jax.Array) else None
        with placement.host_float64():
            errors = to_host(plain_rules(_delta_method)(function, *to_host(parts)))
        return placement.send_home(errors, home)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"StandardErrors(params={self.params!r}, ...)"
        return tables.errors_text(self)


@plain_rules
def standard_errors(
    data: Any,
    fit: Fit,
    information: Information = "observed",
    *,
    weights: Any = None,
    mask: Any = None,
) -> StandardErrors:
    """Large-sample standard errors, by the delta method. Give the data that `fit` was made from.

    They come from the inverse of the "observed" or the "expected" information; with gaps the second
    holds only if entries are missing completely at random. "sandwich" errors hold even if the rows
    are not normal. Under `jit` and `vmap`, they are NaN where an eager call would raise.

    >>> import mvn_jax as mvn
    >>> rows = [[0.0], [0.0], [4.0], [4.0]]
    >>> errors = standard_errors(rows, mvn.fit(rows))
    >>> errors.mean.round(6).tolist(), errors.of(lambda p: 2 * p["mean"]).round(6).tolist()
    ([1.0], [2.0])
    """
    if information not in get_args(Information):
        raise ValueError(
            f"information must be 'observed', 'expected' or 'sandwich', not {information!r}"
        )
    if not isinstance(fit, Fit):
        raise TypeError(f"standard errors need a Fit, not {type(fit).__name__}")
    problem = pose_at(Given(data, weights, mask), fit, every_row=information == "sandwich")
    with problem.scope():
        report, local, spectrum = examined(problem, fit)
        holds = (report.verdict <= Verdict.LOCAL_MAXIMUM.code) & ~local.boundary.any()
        if not problem.is_traced and not holds:
            raise _refusal(checks.with_names(report, problem, fit, local, spectrum))
        by_hand = report.gap is not None  # both kinds of information agree, and invert by hand
        if not by_hand:
            _check_size(local)
        # The coordinates are only a means, but the errors have derivatives in all the rest.
        model, data = problem.model, problem.data
        local = dataclasses.replace(local, params=problem.point, gaussian=model.gaussian)
        errors, steps = (_by_hand if by_hand else _errors)(
            model, data, local, holds, information=information
        )
        if not problem.is_traced and not np.isfinite(steps).all():
            raise ValueError(f"the {information} information is singular here")
        mean, cov, params = problem.home(errors)
        return StandardErrors(mean, cov, params, fit, _Uncertainty(model, local, steps))


def _check_size(local: Local) -> None:
    """While it is not known which entries of a step are parameters, half of them are."""
    size = len(local.origin()) // 2 if is_traced(local) else int(local.free.sum())
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"standard errors are limited to {MAX_PARAMETERS:,} parameters, not {size:,}"
        )


def _refusal(report: Any) -> ValueError:
    if report.verdict.is_maximum:
        return ValueError(f"standard errors do not hold at a boundary\n{report}")
    return ValueError(
        f"standard errors need a maximum, but the verdict is '{report.verdict}'. Check that "
        f"these are the data and weights of the fit, and that the model is identified\n{report}"
    )


def _by_hand(
    model: Bound, data: Data, local: Local, holds: Any, information: str
) -> tuple[PyTree, Array]:
    xp, root = namespace(local.params, holds), local.params.covariance
    scale = xp.where(holds, data.n**-0.5, np.nan).astype(root.dtype)
    sd = linalg.row_norms(root)
    corr = linalg.times_transpose(root / sd[:, None])
    errors = {"mean": scale * sd, "cov": scale * xp.outer(sd, sd) * xp.sqrt(1 + corr**2)}
    return (errors["mean"], errors["cov"], errors), scale * xp.maximum(
        flatten(local.information), 1
    ).astype(root.dtype) ** -0.5


@python_or_program
def _errors(
    model: Bound, data: Data, local: Local, holds: Any, *, information: str
) -> tuple[PyTree, Array]:
    xp = namespace(local.params)
    product = (
        _expected_product if information == "expected" else lambda *args: derivatives(*args)[2]
    )
    hessian, places = dense_matrix(lambda step: product(local, data, step), local)
    root = linalg.invert_lower(linalg.cholesky(-hessian))
    if information == "sandwich":
        meat, _ = dense_matrix(lambda step: _score_product(local, data, step), local)
        root = _semidefinite_root(root @ meat @ root.T).T @ root
    steps = xp.zeros((len(places), len(local.origin())), root.dtype)
    steps = linalg.put(steps, (slice(None), places), root * xp.where(holds, data.n**-0.5, np.nan))
    mean, cov, named = spread_along(model, local, steps)
    blank = xp.where(holds, 1, np.nan).astype(root.dtype)
    errors = jax.tree.map(lambda error: error * blank, (mean, cov, named))
    if (undefined := model.undefined(local.free)) is not None:
        named = jax.tree.map(lambda error, out: xp.where(out, np.nan, error), errors[2], undefined)
        errors = (*errors[:2], named)
    return errors, steps


def _semidefinite_root(matrix: Array) -> Array:
    """Through eigenvectors that are held constant, as those of a repeated value have no slope."""
    xp, (values, axes) = namespace(matrix), linalg.eigh(constant(matrix))
    kept = values > len(values) * rounding.epsilon(values.dtype) * values[-1]
    whitener = kept * axes / xp.sqrt(xp.where(kept, values, 1))
    near_identity = whitener.T @ matrix @ whitener + xp.diag(~kept)
    return matrix @ whitener @ linalg.invert_lower(linalg.cholesky(near_identity)).T


@program
def _expected_product(local: Local, data: Data, direction: Flat) -> Flat:
    """E[H] times `direction`, for rows with the same gaps as the data.

    Take rows that equal their mean, and make the mean and the covariance linear in the step. The
    Hessian is then minus the information in the mean, and plus the information in the covariance.
    """
    at_zero = dataclasses.replace(data, values=jnp.zeros_like(data.values), sums=None)
    origin, direction = control.varying_like((local.here(data), direction), ())

    def moments(step: Flat) -> tuple[Array, Array]:
        mean, covariance = local.gaussian(local.moved(step).params, data)
        return mean, covariance.dense()

    (mean, cov), change = jax.linearize(moments, origin)

    def surrogate(step: Flat) -> Array:
        mean_change, cov_change = change(step)
        in_cov = at_zero.log_likelihood(jnp.zeros_like(mean), Dense(cov + cov_change))
        return (at_zero.log_likelihood(mean_change, Dense(cov)) - in_cov) / data.n

    return jax.jvp(jax.grad(surrogate), (origin,), (direction,))[1]


@program
def _score_product(local: Local, data: Data, direction: Flat) -> Flat:
    """The average of s s^T over the rows' scores s, times `direction`."""

    def densities(step: Flat) -> Array:
        mean, covariance = local.gaussian(local.moved(step).params, data)
        residuals = Residuals(data.values, mean[0] if len(mean) == 1 else mean, mask=data.mask)
        if covariance.batch_shape:
            return log_densities(covariance.factored(), residuals.formed(), data.mask)
        return covariance.each(log_densities, residuals)

    origin, direction = control.varying_like((local.here(data), direction), ())
    _, scores = jax.linearize(densities, origin)
    along = jnp.where(data.weights > 0, data.weights * scores(direction), 0)
    return jax.linear_transpose(scores, origin)(along / data.n)[0]


def _delta_method(
    function: Any, params: PyTree, errors: PyTree, uncertainty: _Uncertainty
) -> PyTree:
    model, local, steps = uncertainty
    params = jax.tree.map(jnp.asarray, params)
    values, pull_back = jax.vjp(lambda params: jax.tree.map(jnp.asarray, function(params)), params)
    units = jnp.eye(flatten(values).size, dtype=flatten(values).dtype)
    slopes = jax.vmap(lambda unit: pull_back(unflatten(unit, values))[0])(units)
    in_steps = jnp.asarray(
        pulled_back(model, local, jax.tree.map(lambda s: s.astype(local.origin().dtype), slopes))
    )
    changes = in_steps * steps if steps.ndim == 1 else in_steps @ steps.T
    largest = jnp.abs(changes).max(axis=1, keepdims=True)
    spread = largest[:, 0] * linalg.row_norms(changes / jnp.where(largest > 0, largest, 1))
    undefined = ((jax.vmap(flatten)(slopes) != 0) & jnp.isnan(flatten(errors))).any(axis=1)
    return unflatten(jnp.where(undefined, jnp.nan, spread), values)


def compare(restricted: Fit, full: Fit) -> Comparison:
    """The likelihood-ratio test of `restricted` against `full`, a model that contains it.

    Both must be fitted to the same data, though in any order of the rows and the columns.

    >>> import mvn_jax as mvn
    >>> rows = [[0, 1], [1, 0], [2, 4], [3, 3]]
    >>> compare(mvn.fit(rows, mvn.models.diagonal()), mvn.fit(rows)).df
    1
    """
    for name, result in [("restricted", restricted), ("full", full)]:
        result.check_single("compare")
        if not result.converged:
            raise ValueError(f"the {name} fit did not converge: {Status(int(result.status))}")
    if not _same_data(restricted, full):
        raise ValueError(
            "the two fits are not of the same data: their rows, columns or gaps differ"
        )
    df = int(full.n_parameters) - int(restricted.n_parameters)
    if df <= 0:
        raise ValueError(
            f"the restricted model must have fewer parameters than the full one, but they have "
            f"{restricted.n_parameters} and {full.n_parameters}"
        )
    gain = float(full.log_likelihood) - float(restricted.log_likelihood)
    eps = max(np.finfo(result.log_likelihood.dtype).eps for result in (restricted, full))
    if gain < -max(50 * eps * (abs(float(full.log_likelihood)) + float(full.n)), 5e-7):
        raise ValueError(
            "the restricted model fits better than the full one, so it is not contained in it, "
            "or the full fit is only a local maximum (try starts=)"
        )
    return Comparison.of(gain, df)


def _same_data(one: Fit, other: Fit) -> bool:
    """Whether their fingerprints agree, to within the rounding of the stored values."""
    try:
        order = labels.column_order(one.columns, one.width, other.columns, other.width)
    except ValueError:
        return False
    prints = to_host([one._fingerprint[order or slice(None)], other._fingerprint])
    eps = max(
        *(each[:, 2].max() for each in prints),
        *(np.finfo(fit._fingerprint.dtype).eps for fit in (one, other)),
    )
    if one.columns is None or other.columns is None or set(one.columns) != set(other.columns):
        prints = [each[np.argsort(_sorting_key(each))] for each in prints]
    (mean, sd, _, *features), (other_mean, other_sd, _, *other_features) = (
        each.T for each in prints
    )
    slack = 1e-11 + 30 * eps * (1 + np.abs(mean) / np.where(sd > 0, sd, np.inf))
    pairs = [(mean, other_mean, slack * sd + 4 * eps * np.abs(mean)), (sd, other_sd, slack * sd)]
    pairs += [
        (features, other_features, 10 * slack.max()),
        (one.n, other.n, 30 * eps * one.n + 1e-12 * one.n),
    ]
    return all((np.abs(np.subtract(a, b)) <= limit).all() for a, b, limit in pairs)


def _sorting_key(fingerprint: np.ndarray) -> np.ndarray:
    mean, sd, _, *features = fingerprint.T
    sd = np.where(sd > 0, sd, 1)
    return np.sqrt(np.arange(2, len(features) + 4)) @ [np.arcsinh(mean / sd), np.log(sd), *features]
