"""A summary, host rows or device rows as the centred `Data` of the likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._data.chunks import Chunk
from mvn_jax._data.likelihood import Data, Moments, Rows
from mvn_jax._data.marginals import cross
from mvn_jax._kernels import gaps
from mvn_jax._kernels.sums import count_by_row
from mvn_jax._kernels.weights import nan_if_invalid, without_void_rows
from mvn_jax._runtime.modes import cast, constant, namespace
from mvn_jax._runtime.placement import aligned_zeros
from mvn_jax._runtime.programs import device_program
from mvn_jax._runtime.types import Array, Scalar, Vector
from mvn_jax._summary import Summary

_FEWEST_PADDED_VALUES = 2**10  # below which all data of one width share their programs


class Centred(NamedTuple):
    data: Data
    anchor: Vector  # exact in the dtype of the data


def from_summary(summary: Summary, leading: int, dtype: Any) -> Centred:
    xp = namespace(summary.mean, summary.root)
    anchor = constant(summary.mean[leading:]).astype(dtype)
    joint = xp.concatenate([(summary.mean - xp.pad(anchor, (leading, 0)))[None], summary.root.T])
    n = namespace(summary.n).asarray(summary.n * 1.0, dtype)
    weights = n * np.ones(len(joint), dtype)
    design = joint[:, :leading] if leading else None
    return Centred(Moments(n[()], joint[:, leading:].astype(dtype), weights, None, design), anchor)


def from_host(
    chunk: Chunk,
    leading: int,
    dtype: Any,
    padded: bool,
    in_place: bool,
    weights: Array | None = None,
) -> Centred:
    """Sorted by their gaps and without empty rows. `weights`, if given, are traced."""
    d = chunk.values.shape[1] - leading
    observed = ~np.isnan(chunk.values[:, leading:])
    counts = count_by_row(observed)
    order, widths = np.flatnonzero(counts), None
    if has_gaps := bool((counts[order] < d).any()):
        by_gaps, widths = gaps.plan(observed if len(order) == len(counts) else observed[order])
        order = order[by_gaps]
    used = len(order)
    size = 1 << (max(used, _FEWEST_PADDED_VALUES // d) - 1).bit_length() if padded else used
    if size >= 16 and not has_gaps and padded and used <= d:  # products cannot skip the padding
        size -= (size - used) // (size // 16) * (size // 16)

    def arranged(rows: np.ndarray) -> np.ndarray:
        result = aligned_zeros((size, *rows.shape[1:]), rows.dtype)
        rows.take(order, axis=0, out=result[:used], mode="clip")
        return result

    values, shares = arranged(chunk.values[:, leading:]), arranged(chunk.counts)
    mask, live = arranged(observed) if has_gaps else None, values[:used]
    missing = None if mask is None else ~mask[:used]
    if missing is None:
        anchor = cross(shares[:used, None], live)[0] / shares.sum()
    else:
        np.putmask(live, missing, 0)
        total = cross(shares[:used, None], (~missing).astype(np.float64))[0]
        anchor = cross(shares[:used, None], live)[0] / np.where(total > 0, total, 1)
    anchor = anchor.astype(dtype)
    live -= anchor
    if missing is not None:
        np.putmask(live, missing, 0)

    counted = shares.astype(dtype, copy=False) if weights is None else weights[order]
    design = arranged(chunk.values[:, :leading]) if leading else None
    is_moved = has_gaps or size != len(counts) or used != size
    origins = arranged(np.arange(len(counts), dtype=np.int32)) if in_place and is_moved else None
    used_rows = np.array(used, np.int32) if padded else None
    rows = Rows(
        counted.sum(), cast(values, dtype), counted, mask, design, origins, used_rows, widths
    )
    return Centred(rows, anchor)


class Counts(NamedTuple):
    rows_used: Scalar
    empty_rows: Scalar
    missing_cells: Scalar


@device_program
def from_device(
    rows: Array, mask: Array | None, weights: Array | None, design: Array | None, *, dtype: Any
) -> tuple[Centred, Counts]:
    """The rows stay in their places. Those without a value get the weight zero."""
    values, d = rows.astype(dtype), rows.shape[1]
    given = (
        jnp.ones_like(values[:, 0]) if weights is None else nan_if_invalid(weights.astype(dtype))
    )
    cells = jnp.full_like(given, d) if mask is None else mask.sum(axis=1, dtype=dtype)
    shares = jnp.where(cells > 0, given, 0 * constant(given))

    def observed(values: Array) -> Array:
        return values if mask is None else jnp.where(mask, values, 0)

    values = without_void_rows(observed(values), shares)
    fixed = constant(shares)[:, None]
    total = fixed.sum() if mask is None else cross(fixed, mask.astype(dtype))[0]
    anchor = cross(fixed, constant(values))[0] / jnp.where(total > 0, total, 1)
    if design is not None:
        design = without_void_rows(design.astype(dtype), shares)
    counts = [shares > 0, (given > 0) & (cells == 0), (shares > 0) * (d - cells)]
    whole = jax.dtypes.canonicalize_dtype(np.float64)
    centred = Centred(Rows(shares.sum(), observed(values - anchor), shares, mask, design), anchor)
    return centred, Counts(*(count.sum(dtype=whole) for count in counts))
