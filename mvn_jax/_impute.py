"""Fill gaps from their conditional distribution given the rest of the row."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import Numbers, as_frame
from mvn_jax._arrays.wording import column_label
from mvn_jax._data.patterns import pattern_keys
from mvn_jax._data.sources import as_table, is_path
from mvn_jax._gaussian import Gaussian, draw, residuals
from mvn_jax._io.table import Table
from mvn_jax._results import Fit
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import namespace, plain_rules, where_known
from mvn_jax._runtime.programs import beside_rows, in_place
from mvn_jax._runtime.types import Array, Names
from mvn_jax._status import Status
from mvn_jax.covariance import Structure, _passes
from mvn_jax.covariance._serial import Serial

_FREQUENT = 100  # rows of a pattern, for which a regression of its own is worth its overhead


class _Covariates(NamedTuple):
    """Of each row, by which its mean differs from that at the average covariates."""

    design: Array
    centre: Array
    slopes: Array

    def effect(self) -> Array:
        return (self.design - self.centre) @ self.slopes


@plain_rules
def impute(
    data: Any, fit: Fit | Gaussian, *, return_sd: bool = False, key: jax.Array | None = None
) -> Any:
    """`data` with each gap filled by its conditional mean or, given a JAX `key`, a random draw.

    A frame keeps its labels and the columns that the fit does not have. With `return_sd`, also
    returns the conditional standard deviations, which are zero in observed cells. The parameters
    are held fixed, so for multiple imputation give each draw a fit of its own.

    >>> impute([[2.0, np.nan]], Gaussian([0, 0], [[1, 0.5], [0.5, 1]])).round(9).tolist()
    [[2.0, 1.0]]
    """
    if is_path(data) or isinstance(data, Table):
        raise TypeError(
            "impute takes an array or a frame; for a file, run mvn-jax impute FILE -o OUT"
        )
    if isinstance(fit, Fit):
        _check_usable(fit)
    gaussian = fit.gaussian if isinstance(fit, Fit) else fit
    table = _columns_of(data, gaussian.columns, "columns")
    labels.check_same_rows(fit=gaussian.index and gaussian.index.labels, data=table.index)
    values, (n, d) = table.values, table.values.shape
    if gaussian.width != d or gaussian.batch_shape not in [(), (n,)]:
        raise ValueError(
            f"the data have shape {(n, d)}, but the fit's mean has shape {gaussian.mean.shape}"
        )

    covariates = _covariates_of(data, fit, values)
    dtype = placement.float_type(values) if isinstance(values, jax.Array) else np.float64
    fill = functools.partial(_conditional, table.columns, key, dtype)
    parts = (gaussian.mean, gaussian.structure, covariates)
    filled, spread = beside_rows(fill, values, *parts, key=key)
    if not return_sd:
        return _like(data, filled, table, whole=True)
    return _like(data, filled, table, whole=True), _like(data, spread, table, whole=False)


@where_known
def _check_usable(fit: Fit) -> None:
    if not fit.converged:
        raise ValueError(f"the fit did not converge: {Status(int(fit.status))}")
    if fit._flat and fit.missing_cells and (fit._slopes is not None or fit.mean.ndim == 2):
        raise ValueError(
            "the observed cells do not identify this regression, so the means of its gaps may be "
            "arbitrary. verify names the flat parameters; leave those out of the model"
        )


@where_known
def _check_not_infinite(values: Array, columns: Names) -> None:
    infinite = namespace(values).isinf(values)
    if infinite.any():
        row, column = np.argwhere(infinite)[0]
        raise ValueError(
            f"the value at row index {row}, column {column_label(columns, column)}, is infinite"
        )


@where_known
def _check_covariates(design: Array, values: Array) -> None:
    unknown = ~np.isfinite(design).all(axis=-1).reshape(len(values), -1) & np.isnan(values)
    if unknown.any():
        row = np.argwhere(unknown)[0, 0]
        raise ValueError(
            f"a gap in row index {row} cannot be filled, as its covariates are missing"
        )


def _conditional(
    columns: Names,
    key: jax.Array | None,
    dtype: DTypeLike,
    values: Array,
    mean: Array,
    covariance: Structure,
    covariates: _Covariates | None,
) -> tuple[Array, Array]:
    """The filled rows, and their spreads.

    A draw is a free one, plus the regression on how far that is from the observed cells.
    """
    _check_not_infinite(values, columns)
    if covariates is not None:
        mean = mean + covariates.effect()
    noise = None if key is None else draw(covariance, key, (len(values),), dtype)
    centre = mean if noise is None else mean + noise
    if namespace(values, centre, covariance) is np and _shares_regressions(covariance):
        return _by_pattern(np.asarray(values), np.asarray(centre), covariance)
    shifted = residuals(values, mean) - (0 if noise is None else noise)
    return _filled(values, shifted, centre, covariance)


def _shares_regressions(covariance: Structure) -> bool:
    """Whether rows with the same gaps gain from one regression, which may be a dense matrix."""
    return not covariance.batch_shape and not isinstance(covariance, Serial)


def _by_pattern(values: np.ndarray, mean: np.ndarray, covariance: Structure) -> tuple[Array, Array]:
    """On the host, the rows of a frequent pattern share one regression."""
    keys = pattern_keys(np.isnan(values))
    order = np.argsort(keys, kind="stable")
    keys, rows, spread = keys[order], values.take(order, axis=0), np.zeros(values.shape)
    mean = mean.take(order, axis=0) if mean.ndim == 2 else np.broadcast_to(mean, values.shape)
    edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    is_left = np.ones(len(rows), bool)
    for group in np.flatnonzero(np.diff(edges) >= _FREQUENT):
        own = slice(edges[group], edges[group + 1])
        is_gap = np.isnan(rows[own.start])
        gaps, seen = np.flatnonzero(is_gap), np.flatnonzero(~is_gap)
        is_left[own] = is_gap.all()
        if len(gaps) and len(seen):
            regress, left = covariance.given(seen, gaps)
            rows[own, gaps] = mean[own, gaps] + regress(rows[own, seen] - mean[own, seen])
            spread[own, gaps] = left.diagonal() ** 0.5
    if is_left.any():
        rare = np.flatnonzero(is_left)
        shifted = rows[rare] - mean[rare]
        rows[rare], spread[rare] = _filled(rows[rare], shifted, mean[rare], covariance)
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return rows.take(back, axis=0), spread.take(back, axis=0)


@in_place
def _filled(
    values: Array, residuals: Array, mean: Array, covariance: Structure
) -> tuple[Array, Array]:
    xp = namespace(values, residuals, covariance)
    observed = ~xp.isnan(values)
    known = xp.where(observed, residuals, 0)
    expected, variances = _passes.conditional(covariance, known, observed)
    spread = xp.sqrt(xp.where(observed, 1, xp.maximum(variances, 0)))
    return xp.where(observed, values, mean + expected), xp.where(observed, 0, spread)


def _covariates_of(data: Any, fit: Fit | Gaussian, values: Array) -> _Covariates | None:
    """Those that the fit names. Any other design is part of its mean already."""
    if not isinstance(fit, Fit):
        return None
    mean = getattr(fit._model, "mean", None)
    if fit._slopes is None:
        if (design := getattr(mean, "design", None)) is not None:
            _check_covariates(design, values)
        return None
    assert mean is not None
    design = _columns_of(data, mean.names, "covariates", required=True).values
    _check_covariates(design, values)
    return _Covariates(design, mean.centre, fit._slopes)


def _columns_of(data: Any, names: Names, what: str, required: bool = False) -> Numbers:
    """Those columns of a frame, or all of anything else."""
    frame = as_frame(data)
    if frame is None or names is None:
        if required:
            raise ValueError(
                f"the fit has the {what} {list(names or ())}, so the data must be a frame"
            )
        return as_table(data)
    there = tuple(frame.columns)
    if not hasattr(data, "columns") and (len(names) > 1 or not getattr(data, "name", None)):
        return as_table(data)  # a series without a name is the one column
    if absent := [name for name in names if name not in set(there)]:
        if required or not labels.only_numbered(there, names):
            raise ValueError(f"the data lack the {what} {absent} of the fit")
        return as_table(data)
    return as_table(frame[:, [there.index(name) for name in names]].to_native())


def _like(data: Any, values: Array, table: Numbers, whole: bool) -> Any:
    """`values` in place of the columns of `table`, as the same kind of object as `data`."""
    frame = as_frame(data)
    if frame is None:
        return values.reshape(-1) if table.values.shape[1] == 1 and np.ndim(data) == 1 else values
    if isinstance(values, jax.Array):  # from a traced fit, and no frame can hold those
        return values
    import narwhals as nw

    names = table.columns or tuple(frame.columns)
    changed = np.flatnonzero((table.values != values).any(axis=0))  # the others keep their dtype
    if not whole:
        frame = frame[:, [frame.columns.index(name) for name in names]]
        changed = np.arange(len(names))
    if table.index is None:
        backend = nw.get_native_namespace(frame)
        frame = frame.with_columns(
            nw.new_series(names[j], values[:, j], backend=backend) for j in changed
        )
    else:  # pandas, whose labels need not be text
        native = frame.to_native().copy()
        for j in changed:
            native[names[j]] = values[:, j]
        frame = nw.from_native(native)
    if hasattr(data, "columns"):
        return frame.to_native()
    series = frame.get_column(names[0]).to_native()
    return series if table.index is None else series.rename(data.name)
