"""Is there no maximum, or is it only beyond our arithmetic? The data decide.

A climb stops where its covariance can no longer be told from a singular one. Forming a covariance
squares the rounding errors, so that happens long before the columns are collinear as stored. The
rows themselves tell the two cases apart, as nothing needs to be squared to find their rank.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.moment_root import root_of_moments
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.programs import numpy_or_program, program
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, Vector
from mvn_jax._solve.local import GaussianOf
from mvn_jax._solve.progress import Progress
from mvn_jax._status import Status
from mvn_jax.models._base import Bound

_ROUNDING_ONLY = 2  # a spread of less than this, in units of the rounding, is none
_ROUNDINGS_IN_A_COVARIATE = 4
_AT_SUSPECTS, _AT_ALL_COLUMNS, _AT_INVOLVED = range(3)  # the looks at rows with gaps, in order


def judged(end: Progress, model: Bound, data: Data, *, is_ours: bool) -> Scalar:
    """The status of a climb. If it ran into a singular covariance, the data say what that means."""
    xp = namespace(end)
    if model.landscape(data).is_bounded:
        has_collapsed = end.status == Status.NO_MAXIMUM.value
        return xp.where(has_collapsed, Status.PRECISION_LIMIT.value, end.status).astype(np.int32)

    suspicious = [Status.NO_MAXIMUM, Status.PRECISION_LIMIT]
    if is_ours:  # a user's optimizer may break down of itself
        suspicious += [Status.NON_FINITE, Status.STALLED]
    is_suspicious = (end.status == np.array(suspicious, np.int32)).any()
    has_started = xp.isfinite(end.value)

    def look_at_data(status: Scalar) -> Scalar:
        evaluate = program(_reached, to_numpy=namespace(data) is np)  # beside the rows
        return _status(status, evaluate(model.gaussian, end.params, data), data, model.marginals)

    return control.when(is_suspicious & has_started, look_at_data, end.status)


class _Reached(NamedTuple):
    """What matters here of the Gaussian at which a climb ended."""

    mean: Float[Array, "#m d"]
    spread: Vector
    sensitivity: Float[Array, "#m d"]  # one over the spread that the other columns leave to each


def _reached(gaussian: GaussianOf, params: PyTree, data: Data) -> _Reached:
    mean, covariance = gaussian(params, data)
    d = data.values.shape[1]
    spread = jnp.sqrt(covariance.diagonal()).reshape(-1, d).mean(axis=0)
    return _Reached(mean, spread, jnp.sqrt(covariance.inverse_diagonal()).reshape(-1, d))


@numpy_or_program
def _status(status: Scalar, reached: _Reached, data: Data, stored: Marginals) -> Scalar:
    xp, (mean, spread, sensitivity) = namespace(reached, data, stored), reached
    units = xp.maximum(stored.spread, spread)
    growth = xp.where(xp.isnan(sensitivity), np.inf, sensitivity * units)

    is_below_storage = (sensitivity * rounding.above_zero(stored.finest)).max() > 1
    is_unbounded = is_below_storage | _are_collinear(mean, data, stored, growth, units)

    has_collapsed = status == Status.NO_MAXIMUM.value
    # A climb can break down well before the limit, as one step may square the growth.
    is_near_limit = growth.max() ** 2 * rounding.singularity_limit(mean.dtype) > 1
    cases = [is_unbounded & (has_collapsed | is_near_limit), has_collapsed]
    causes = [Status.NO_MAXIMUM.value, Status.PRECISION_LIMIT.value]
    return xp.select(cases, causes, status).astype(np.int32)


class _Finding(NamedTuple):
    """About some columns, in some rows that see them all."""

    is_singular: Scalar  # a mean can pass through a combination of them, to their rounding
    are_too_few: Scalar  # the rows, which are then collinear in any case
    involved: Bool[Array, " d"]  # the columns with a part in the narrowest combination


def _are_collinear(
    mean: Array, data: Data, stored: Marginals, growth: Float[Array, "#m d"], units: Vector
) -> Scalar:
    """Whether the columns in which the covariance has become singular really are.

    With gaps, a column whose part in the combination is small may not be among the suspects. The
    complete rows then tell which columns take part, and all rows that see those have the last word.
    """
    examine = functools.partial(_examine, mean, data, stored, growth, units)
    suspects = _suspects(data, growth)
    if data.mask is None:
        return examine(*suspects).is_singular
    xp, mask = namespace(mean, data, stored, growth), data.mask

    # The three looks are turns of one loop, so that `_examine` is compiled only once.
    def is_open(state: tuple[Scalar, _Finding]) -> Scalar:
        look, found = state
        has_lead = found.is_singular & ~found.are_too_few
        return (
            (look == _AT_SUSPECTS)
            | ((look == _AT_ALL_COLUMNS) & ~found.is_singular)
            | ((look == _AT_INVOLVED) & has_lead)
        )

    def one_look(state: tuple[Scalar, _Finding]) -> tuple[Scalar, _Finding]:
        look, last = state
        columns = last.involved | (look == _AT_ALL_COLUMNS)
        rows = (mask | ~columns).all(axis=1) & (data.weights != 0)
        return look + 1, examine(*control.choose(look == _AT_SUSPECTS, suspects, (columns, rows)))

    nothing = _Finding(np.False_, np.False_, xp.zeros_like(suspects[0]))
    next_look, found = control.repeat(is_open, one_look, (np.int32(_AT_SUSPECTS), nothing))
    is_of_suspects = next_look == _AT_ALL_COLUMNS
    return found.is_singular & (is_of_suspects | ~found.are_too_few)


def _examine(
    mean: Array,
    data: Data,
    stored: Marginals,
    growth: Float[Array, "#m d"],
    units: Vector,
    suspect_columns: Bool[Array, " d"],
    suspect_rows: Bool[Array, " m"],
) -> _Finding:
    xp, eps = namespace(mean, data, stored, growth), rounding.epsilon(data.values.dtype)
    worst = _worst_columns(growth.max(axis=0), len(data.values))
    chosen, units = suspect_columns[worst], units[worst]

    magnitude = rounding.magnitudes(stored.anchor[worst], units)
    finest = rounding.resolution(xp.maximum(stored.epsilon[worst], eps)) * magnitude
    values = data.values[:, worst] * chosen / finest
    covariates = _covariates(data, mean[:, worst] * chosen / magnitude)
    root, spent = _residual_root(values, covariates, chosen, data.weights * suspect_rows)
    axes, spreads, _ = linalg.thin_svd(root)
    has_part = xp.abs(axes[:, -1]) * units / finest > 1
    involved = linalg.put(xp.zeros_like(suspect_columns), worst, chosen & has_part)

    # Too few rows are always collinear. Then ask whether something else explains the failure: a
    # spread that is more than rounding, but as narrow as the covariance was at its narrowest.
    rows = xp.minimum(suspect_rows.sum(), stored.rows)
    are_too_few = rows < chosen.sum() + spent
    crowding = xp.sqrt(xp.maximum(chosen.sum() / xp.maximum(rows, 1), 1))
    narrowest = 2 * crowding * xp.where(chosen, units / finest, 0).max() / growth.max()
    is_explained = ((spreads > _ROUNDING_ONLY) & (spreads < narrowest)).any()

    # Values that we had to round ourselves, as under `jit` without x64, prove nothing.
    are_as_stored = (~chosen | (stored.epsilon[worst] >= eps)).all()
    is_flat = are_as_stored & (spreads.min() <= _ROUNDING_ONLY)
    return _Finding(xp.where(are_too_few, ~is_explained, is_flat), are_too_few, involved)


def _worst_columns(growth: Vector, rows: int) -> slice | Array:
    """One more column than there are rows is collinear in any case, so no more need be seen."""
    if len(growth) <= rows + 1:
        return slice(None)
    return namespace(growth).argsort(-growth)[: rows + 1]


def _suspects(
    data: Data, growth: Float[Array, "#m d"]
) -> tuple[Bool[Array, " d"], Bool[Array, " m"]]:
    """The columns in which the covariance has become singular, and the rows that see them all.

    Any other column that all those rows see joins them, as it costs no row.
    """
    # A column with only a small part in the singular combination still stands far above the rest.
    cells = growth >= growth.max() ** 0.25
    xp = namespace(cells, data)
    columns, rows = xp.any(cells, axis=0), cells.any(axis=1) & (data.weights != 0)
    if data.mask is None:
        return xp.ones_like(columns), rows
    rows &= (data.mask | ~columns).all(axis=1)
    seen_throughout = (data.mask | ~rows[:, None]).all(axis=0) & rows.any()
    return columns | seen_throughout, rows


def _covariates(data: Data, standardized_mean: Float[Array, "#m k"]) -> Float[Array, "m p"]:
    """Columns that span what the mean can do, in units of their rounding."""
    xp = namespace(data, standardized_mean)
    if data.design is not None and data.design.ndim == 2:
        covariates = data.design
    else:
        covariates = data.ones * xp.ones_like(data.values[:, :1])
        if len(standardized_mean) > 1:  # with no design for all columns, their means stand in
            means = standardized_mean + 0 * covariates  # in this way they lie where the rows do
            covariates = xp.concatenate([covariates, means], axis=1)
    return covariates / (_ROUNDINGS_IN_A_COVARIATE * rounding.epsilon(covariates.dtype))


def _residual_root(
    values: Float[Array, "m k"],
    covariates: Float[Array, "m p"],
    chosen: Bool[Array, " k"],
    weights: Float[Array, " m"],
) -> tuple[Matrix, Scalar]:
    """The root of the covariance of the least-squares residuals, and how many rows those cost.

    Every column is in units of its rounding, and counts as having that much noise of its own. One
    that is not `chosen` is zero, and gets a spread that passes for ordinary.
    """
    xp, count = namespace(values, covariates, weights), covariates.shape[1]
    shares = xp.abs(weights)[:, None]
    shares = shares / xp.where(shares.sum() > 0, shares.sum(), 1)
    joint = xp.where(shares > 0, xp.concatenate([covariates, values], axis=1), 0)

    ordinary = 1 / rounding.epsilon(values.dtype)
    noise = xp.pad(xp.where(chosen, 1, ordinary), (count, 0), constant_values=1).astype(joint.dtype)
    root = root_of_moments(joint, shares, noise)
    spent = (linalg.diagonal(root)[:count] > 10 * _ROUNDING_ONLY).sum()
    return root[count:, count:], spent
