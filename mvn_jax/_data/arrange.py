"""A summary, host rows or device rows as the centred `Data` of the likelihood."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mvn_jax._data.chunks import Chunk
from mvn_jax._data.devices import DeviceRows
from mvn_jax._data.likelihood import Data, Moments, Rows
from mvn_jax._data.marginals import cross, observed_weight
from mvn_jax._kernels import gaps
from mvn_jax._kernels.roots import Root
from mvn_jax._kernels.sums import Residuals, count_by_row
from mvn_jax._kernels.weights import nan_if_invalid, without_void_rows
from mvn_jax._runtime.modes import cast, constant, namespace
from mvn_jax._runtime.programs import device_program
from mvn_jax._runtime.types import Array, Scalar, Vector
from mvn_jax._summary import Summary

_FEWEST_PADDED_VALUES = 2**10  # below which all data of one width share their programs


class Centred(NamedTuple):
    data: Data
    anchor: Vector  # exact in the dtype of the data


def from_summary(summary: Summary, root: Root, leading: int, dtype: DTypeLike) -> Centred:
    """The rows of `Moments`: the mean, and then the columns of this root of the covariance."""
    xp = namespace(summary.mean, summary.root)
    anchor = constant(summary.mean[leading:]).astype(dtype)
    offset = summary.mean - xp.pad(anchor, (leading, 0))  # covariates are not centred
    joint = xp.concatenate([offset[None], root.T])
    n = namespace(summary.n).asarray(summary.n * 1.0, dtype)
    moments = Moments(
        n=n[()],
        values=joint[:, leading:].astype(dtype),
        weights=n * np.ones(len(joint), dtype),
        design=joint[:, :leading] if leading else None,
    )
    return Centred(moments, anchor)


def from_shifted_summary(
    summary: Summary, root: Root, origin: Vector, leading: int, dtype: DTypeLike
) -> Centred:
    """From the summary of the rows less `origin`, whose mean has more digits than theirs."""
    is_covariate = np.arange(len(origin)) < leading  # these are not centred
    summary = dataclasses.replace(summary, mean=summary.mean + is_covariate * origin)
    data, anchor = from_summary(summary, root, leading, dtype)
    total = anchor + origin[leading:]
    # The anchor is exact in its dtype, so what this sum has dropped stays with the rows.
    dropped = anchor - (jax.lax.optimization_barrier(total) - origin[leading:])
    return Centred(dataclasses.replace(data, values=data.values + data.ones * dropped), total)


def sorted_by_gaps(observed: np.ndarray) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """The places of the rows that are not empty, and their `Rows.widths` if they have gaps."""
    counts = count_by_row(observed)
    used = np.flatnonzero(counts)
    if (counts[used] == observed.shape[1]).all():
        return used, None
    order, widths = gaps.plan(observed if len(used) == len(observed) else observed[used])
    return used[order], widths


def from_host(
    chunk: Chunk, leading: int, dtype: DTypeLike, padded: bool, in_place: bool
) -> Centred:
    """Sorted by their gaps and without empty rows."""
    observed = ~np.isnan(chunk.values[:, leading:])
    n, d = observed.shape
    order, widths = sorted_by_gaps(observed)
    used, has_gaps = len(order), widths is not None
    size = _padded_length(used, d) if padded else used

    def arranged(rows: np.ndarray) -> np.ndarray:
        result = np.zeros((size, *rows.shape[1:]), rows.dtype)
        rows.take(order, axis=0, out=result[:used], mode="clip")
        return result

    values, weights = arranged(chunk.values[:, leading:]), arranged(chunk.counts)
    mask = arranged(observed) if has_gaps else None
    missing = None if mask is None else ~mask[:used]
    anchor = _centre_in_place(values[:used], weights[:used], missing, dtype)

    weights = weights.astype(dtype, copy=False)
    is_moved = has_gaps or not n == used == size
    rows = Rows(
        n=weights.sum(),
        values=cast(values, dtype),
        weights=weights,
        mask=mask,
        design=arranged(chunk.values[:, :leading]) if leading else None,
        origins=arranged(np.arange(n, dtype=np.int32)) if in_place and is_moved else None,
        used=np.array(used, np.int32) if padded else None,
        widths=widths,
    )
    return Centred(rows, anchor)


def _padded_length(n: int, d: int) -> int:
    """A power of two, so that data of a similar size share their programs."""
    least = max(n, _FEWEST_PADDED_VALUES // d)
    return 2 ** math.ceil(math.log2(least))


def _centre_in_place(
    values: np.ndarray, weights: np.ndarray, missing: np.ndarray | None, dtype: DTypeLike
) -> Vector:
    """Subtract the mean of each column, as `dtype` holds it, and put zeros in the gaps."""
    if missing is None:
        anchor = (cross(weights[:, None], values)[0] / weights.sum()).astype(dtype)
        values -= anchor
        return anchor
    np.putmask(values, missing, 0)
    totals = observed_weight(weights, ~missing)
    anchor = (cross(weights[:, None], values)[0] / np.where(totals > 0, totals, 1)).astype(dtype)
    values -= anchor
    np.putmask(values, missing, 0)
    return anchor


class Counts(NamedTuple):
    rows_used: Scalar
    empty_rows: Scalar
    missing_cells: Scalar


@device_program
def from_device(rows: DeviceRows, *, dtype: DTypeLike) -> tuple[Centred, Counts]:
    """The rows stay in their places. Those without a value get the weight zero."""
    values, mask, d = rows.values.astype(dtype), rows.mask, rows.values.shape[1]
    ones = jnp.ones_like(values[:, 0])
    given = ones if rows.weights is None else nan_if_invalid(rows.weights.astype(dtype))
    cells = d * ones if mask is None else mask.sum(axis=1, dtype=dtype)
    weights = jnp.where(cells > 0, given, 0 * constant(given))

    def residuals(centre: Vector) -> Array:
        return Residuals(values, centre, rows.fine, weights, mask).formed()

    fixed = constant(weights)[:, None]
    totals = fixed.sum() if mask is None else observed_weight(fixed[:, 0], mask)
    anchor = jnp.zeros(d, dtype)
    for _ in range(2):  # the second turn removes the rounding of a long sum far from zero
        anchor += cross(fixed, constant(residuals(anchor)))[0] / jnp.where(totals > 0, totals, 1)

    design = None if rows.design is None else without_void_rows(rows.design.astype(dtype), weights)
    centred = residuals(anchor)
    if rows.weights is not None:
        centred = _without_far_junk(centred, weights)
    data = Rows(weights.sum(), centred, weights, mask, design)
    whole = jax.dtypes.canonicalize_dtype(np.float64)
    counts = Counts(
        rows_used=(weights > 0).sum(dtype=whole),
        empty_rows=((given > 0) & (cells == 0)).sum(dtype=whole),
        missing_cells=((weights > 0) * (d - cells)).sum(dtype=whole),
    )
    return Centred(data, anchor), counts


def _without_far_junk(residuals: Array, weights: Array) -> Array:
    """Zero what has the weight zero and, in units of its column, might overflow: 0 x inf is NaN."""
    sizes, fixed = jnp.abs(constant(residuals)), constant(weights)[:, None]
    usual = cross(fixed / fixed.sum(), sizes)[0]
    limit = jnp.where(usual > 0, usual, usual.max()) * jnp.finfo(sizes.dtype).max ** 0.25
    return jnp.where((fixed == 0) & (sizes > limit), 0, residuals)
