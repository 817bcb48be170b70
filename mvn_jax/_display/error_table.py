"""The table of standard errors, with 95% intervals and z tests."""

import enum
import functools
import math

import jax
import numpy as np

from mvn_jax._arrays.wording import entry_names
from mvn_jax._display import tables
from mvn_jax._results import Fit
from mvn_jax._runtime.types import Array, PyTree

_Z_95 = 1.959963984540054
_MOST_LOG = 230  # an interval of a hundred powers of ten says all that a wider one does
_HEADS = ["parameter", "estimate", "standard error", "95% interval from", "to", "z", "p"]


class _Range(enum.IntEnum):
    """The values that a parameter can take."""

    ANY = 0
    POSITIVE = 1
    CORRELATION = 2


def errors_text(fit: Fit, errors: PyTree) -> str:
    is_built_in = fit.model != "custom"
    estimates, spreads = (tables.flat(tree).astype(float) for tree in (fit.params, errors))
    ranges = jax.tree.map_with_path(functools.partial(_ranges, is_built_in), fit.params)
    shown = np.ones(len(estimates), bool)
    if is_built_in:  # what the model fixes has no error, and half a matrix is enough
        shown = (spreads != 0) & tables.lower_halves(fit.params)
    places = np.flatnonzero(shown)[: tables.ALL_ROWS]
    names = entry_names(fit.params, fit._model.naming(fit.params, fit.columns).axis_labels, places)
    rows = list(map(_row, names, estimates[places], spreads[places], tables.flat(ranges)[places]))
    if hidden := shown.sum() - len(places):
        rows.append([f"({hidden:,} more)"])
    padded = (row + [""] * (len(_HEADS) - len(row)) for row in rows)
    text = tables.table([_HEADS, *padded])
    if fit.zero_variances:
        held = tables.some(fit.zero_variances)
        text += f"\n\nAt a boundary, and held there for the other errors: {held}"
    return text


def _ranges(is_built_in: bool, path: jax.tree_util.KeyPath, value: Array) -> np.ndarray:
    name = jax.tree_util.keystr(path[-1:], simple=True)
    if name in ("variance", "variances", "unique_variances"):
        return np.where(np.asarray(value) > 0, _Range.POSITIVE, _Range.ANY)
    if is_built_in and name in tables.SYMMETRIC:
        return np.where(np.eye(len(value), dtype=bool), _Range.POSITIVE, _Range.ANY)
    is_correlation = is_built_in and name == "rho"
    return np.full(np.shape(value), _Range.CORRELATION if is_correlation else _Range.ANY)


def _row(name: str, estimate: float, error: float, kind: int) -> list[str | float]:
    """A variance gets no test, as zero is the end of its range."""
    if not error > 0:
        return [name, estimate, error]
    row: list[str | float] = [name, estimate, error, *_interval(estimate, error, kind)]
    if kind == _Range.POSITIVE:
        return row
    z = estimate / error
    return [*row, f"{z:.3f}", tables.p_text(math.erfc(abs(z) / math.sqrt(2)))]


def _interval(estimate: float, error: float, kind: int) -> np.ndarray:
    """It is symmetric on a scale that has no ends, and so stays within the parameter's range."""
    reach = np.array([-_Z_95, _Z_95]) * error
    if kind == _Range.POSITIVE:
        return estimate * np.exp((reach / estimate).clip(-_MOST_LOG, _MOST_LOG))
    if kind == _Range.CORRELATION:
        return np.tanh(np.arctanh(estimate) + reach / (1 - estimate**2))
    return estimate + reach
