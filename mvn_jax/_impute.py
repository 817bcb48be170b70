"""Fill gaps from their conditional distribution given the rest of the row."""

from typing import Any

import jax
import numpy as np

from mvn_jax._core.gaussian import Gaussian
from mvn_jax._data.arrays import as_table, column_label, is_frame, like
from mvn_jax._data.patterns import count_by_row
from mvn_jax._data.placement import to_host
from mvn_jax._data.sources import is_path
from mvn_jax._kernels.linalg import invert_lower, row_norms, times_transpose
from mvn_jax._results import Fit

_BLOCK_VALUES = 2**20


def impute(
    data: Any, fit: Fit | Gaussian, *, return_sd: bool = False, key: jax.Array | None = None
) -> Any:
    """`data` with each gap filled by its conditional mean or, given a JAX `key`, a random draw.

    A frame keeps its labels and the columns that the fit does not have. With `return_sd`, also
    returns the conditional standard deviations, which are zero in observed cells.

    >>> impute([[2.0, np.nan]], Gaussian([0, 0], [[1, 0.5], [0.5, 1]])).round(9).tolist()
    [[2.0, 1.0]]
    """
    if is_path(data):
        raise TypeError(
            "impute takes an array or a frame; for a file, run mvn-jax impute FILE -o OUT"
        )
    if isinstance(fit, Fit) and not fit.converged:
        raise ValueError(f"the fit did not converge: {fit.status}")
    if is_frame(data) and len(set(data.columns)) < len(data.columns):
        raise ValueError("the frame has two columns of the same name; rename one")
    fitted = data
    if is_frame(data) and (names := getattr(fit, "columns", None)) is not None:
        if absent := [name for name in names if name not in data.columns]:
            raise ValueError(f"the data lack the columns {absent} of the fit")
        fitted = data[list(names)]
    values, columns = as_table(fitted)
    values, mean, scale_tril = to_host((np.asarray(values, np.float64), fit.mean, fit.scale_tril))
    if values.shape[1] != len(scale_tril) or mean.shape not in [values.shape, values.shape[1:]]:
        raise ValueError(
            f"the data have shape {values.shape}, but the fit's mean has shape {mean.shape}"
        )
    for row, column in np.argwhere(np.isinf(values))[:1]:
        raise ValueError(
            f"the value at row index {row}, column {column_label(columns, column)}, is infinite"
        )

    if key is not None and not isinstance(key, jax.Array):
        raise TypeError("key must be a JAX random key, such as jax.random.key(0)")
    random = None if key is None else np.random.default_rng(np.asarray(jax.random.key_data(key)))
    spread = _fill(values, mean, scale_tril, random, return_sd)
    filled = like(data, values, columns)
    return (filled, like(fitted, spread, columns)) if return_sd else filled


def _fill(
    values: np.ndarray,
    mean: np.ndarray,
    scale_tril: np.ndarray,
    random: np.random.Generator | None,
    with_spread: bool,
) -> np.ndarray:
    """Fill `values` in place. With K = S^-1, the gaps M are N(m_M - K_MM^-1 (K r)_M, K_MM^-1)."""
    d, units = len(scale_tril), row_norms(scale_tril)
    precision = times_transpose(invert_lower(scale_tril / units[:, None]).T)
    gaps, means = np.isnan(values), np.broadcast_to(mean, values.shape)
    counts = count_by_row(gaps)
    spread = np.zeros(values.shape)
    for count in (np.flatnonzero(np.bincount(counts)[1:]) + 1).tolist():
        members = np.flatnonzero(counts == count)
        blocks = min(len(members), 1 + len(members) * (count**2 + d) // _BLOCK_VALUES)
        for rows in np.array_split(members, blocks):
            missing = (np.flatnonzero(gaps[rows]) % d).reshape(-1, count)
            residual = np.where(gaps[rows], 0, (values[rows] - means[rows]) / units)
            pull = -np.take_along_axis(residual @ precision, missing, axis=1)[..., None]
            block = precision[missing[:, :, None], missing[:, None, :]]
            if random is not None:  # K_MM^-1 chol(K_MM) noise has the covariance K_MM^-1
                pull += np.linalg.cholesky(block) @ random.standard_normal(pull.shape)
            cells = (rows[:, None], missing)
            values[cells] = means[cells] + units[missing] * np.linalg.solve(block, pull)[..., 0]
            if with_spread:
                spread[cells] = units[missing] * np.sqrt(np.linalg.inv(block).diagonal(0, 1, 2))
    return spread
