"""Rows that are JAX arrays: reduce them where they lie, and fetch only what is asked for."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._arrays.numbers import epsilon_of
from mvn_jax._data.chunks import Chunk, chunk_rows, concatenate
from mvn_jax._data.patterns import distinct_patterns
from mvn_jax._data.reader import NO_ROWS, sample_rows, usable_rows
from mvn_jax._data.sources import Source, as_table, check_length
from mvn_jax._kernels.reduce import summarize_rows
from mvn_jax._runtime.modes import cast, is_traced
from mvn_jax._runtime.placement import at_once, is_in_host_memory, with_auto_axes
from mvn_jax._runtime.programs import device_program
from mvn_jax._runtime.types import Array, PyTree
from mvn_jax._summary import Summary

_BLAS_COLUMNS = 48  # from here on BLAS wins by its product for half of r^T r, which XLA lacks
_SMALL_VALUES = 128**2


class DeviceRows(NamedTuple):
    values: Array
    mask: Array | None
    weights: Array | None
    design: Array | None
    fine: Array | None = None  # as in `Residuals`: what rounding has added to host values

    @classmethod
    def of(cls, source: Source) -> "DeviceRows":
        source.check_indexes()
        values = as_table(source.data).values
        if source.covariates or source.weights_column is not None:
            raise ValueError(
                "a JAX array has no column names; give the weights or the design as arrays"
            )
        if not values.shape[0]:
            raise ValueError(NO_ROWS)
        mask = None if source.mask is None else source.mask.values
        for name, part in {
            "mask": mask,
            "weights": source.weights,
            "design": source.design,
        }.items():
            if part is not None:
                check_length(name, len(part), len(values))
        if mask is not None and mask.shape != values.shape:
            raise ValueError(f"mask has shape {mask.shape}, but the data {values.shape}")
        return cls(values, mask, _host_as_float(source.weights), _host_as_float(source.design))

    @property
    def spans_hosts(self) -> bool:
        return isinstance(self.values, jax.Array) and not self.values.is_fully_addressable

    def with_auto_axes(self) -> "DeviceRows":
        return jax.tree.map(
            lambda part: with_auto_axes(part) if isinstance(part, jax.Array) else part, self
        )

    def epsilon(self) -> np.ndarray:
        parts = [part for part in (self.design, self.values) if part is not None]
        return np.concatenate([np.full(part.shape[1], epsilon_of(part.dtype)) for part in parts])

    def summarized(self) -> Summary:
        """Of the design and the values. It is NaN if a row of positive weight is not finite."""
        values = self.values if self.design is None else _beside(self.design, self.values)
        if self._suits_blas(values) and (summary := self._summarized_by_blas(values)):
            return summary
        (n, mean, root, rows), remainder = summarize_rows(values, self.weights)
        epsilon = np.maximum(self.epsilon(), epsilon_of(root.dtype)).astype(root.dtype)
        return Summary(n, mean, root, rows, 0, epsilon, remainder=remainder)

    def _suits_blas(self, values: Array) -> bool:
        if values.shape[1] < _BLAS_COLUMNS or values.dtype.name not in ("float32", "float64"):
            return False
        return not is_traced((values, self.weights)) and is_in_host_memory(values)

    def _summarized_by_blas(self, values: Array) -> Summary | None:
        weights = None if self.weights is None else np.asarray(self.weights, float)
        summary = Chunk(np.asarray(values), weights, self.epsilon()).summarized(values.dtype)
        if summary is None:
            return None
        with np.errstate(over="ignore"):
            return cast(dataclasses.replace(summary, n=np.float64(summary.n)), values.dtype)

    def with_gaps_masked(self) -> "DeviceRows":
        return self._replace(mask=_observed(self.values, self.mask))

    def chunks(self, step: int = 1) -> Iterator[Chunk]:
        """This process's rows on the host, or every so many of them, a few megabytes at a time."""
        size = step * chunk_rows(self.values.shape[1])
        for start, stop in _spans(self.values):
            aligned_start = math.ceil(start / step) * step
            for first in range(aligned_start, stop, size):
                yield self._fetched(slice(first, min(first + size, stop), step))

    def _fetched(self, rows: slice) -> Chunk:
        values = _fetch(self.values, rows).astype(np.float64)
        if self.mask is not None:
            values[~_fetch(self.mask, rows)] = np.nan
        if self.design is not None:
            values = np.concatenate([_fetch(self.design, rows), values], axis=1, dtype=np.float64)
        weights = None if self.weights is None else _fetch(self.weights, rows).astype(np.float64)
        return Chunk(values, weights, self.epsilon())

    def sample(self, values: int) -> Chunk | None:
        if not values or self.spans_hosts:
            return None
        n, d = self.values.shape
        step = math.ceil(n / sample_rows(values, d))
        leading = 0 if self.design is None else self.design.shape[1]
        return usable_rows(concatenate(list(self.chunks(step))), leading)

    def patterns(self) -> np.ndarray:
        """The distinct ones in this process's rows. Only their bits come to the host."""
        assert self.mask is not None
        bits = _packed_gaps(self.mask, self.weights)
        local = np.concatenate([_fetch(bits, slice(*span, 1)) for span in _spans(bits)])
        missing = np.unpackbits(local, axis=1, count=self.values.shape[1]).view(bool)
        return distinct_patterns(missing)


def fetched_if_small(tree: PyTree) -> PyTree:
    """As NumPy arrays, if they are small and on an accelerator.

    The host does small algebra sooner than a card starts it. All copies share one wait, and JAX
    keeps them for any later request.
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if not arrays or is_traced(arrays) or is_in_host_memory(arrays[0]):
        return tree
    if any(array.size > _SMALL_VALUES for array in arrays):
        return tree
    return jax.device_get(tree)


def _host_as_float(array: Array | None) -> Array | None:
    """JAX would wrap host integers around to 32 bits."""
    return array.astype(float) if isinstance(array, np.ndarray) else array


@device_program
def _beside(design: Array, values: Array) -> Array:
    return jnp.concatenate([design, values], axis=1)


@device_program
def _observed(values: Array, mask: Array | None) -> Array:
    return ~jnp.isnan(values) if mask is None else mask & ~jnp.isnan(values)


@device_program
def _packed_gaps(mask: Array, weights: Array | None) -> jax.Array:
    """A row of weight zero counts as empty."""
    gaps = ~mask if weights is None else ~mask | (weights == 0)[:, None]
    return jnp.packbits(gaps, axis=1)


def _spans(array: Array) -> list[tuple[int, int]]:
    """The runs of rows that this process's devices hold."""
    assert isinstance(array, jax.Array)
    return sorted({shard.index[0].indices(len(array))[:2] for shard in array.addressable_shards})


def _fetch(array: Array, rows: slice) -> np.ndarray:
    """array[rows], from each device's own shard."""
    if not isinstance(array, jax.Array):
        return array[rows]
    wanted = np.arange(rows.start, rows.stop, rows.step)
    result = np.empty((len(wanted), *array.shape[1:]), array.dtype)
    for shard in array.addressable_shards:
        start, stop, _ = shard.index[0].indices(len(array))
        low, high = np.searchsorted(wanted, [start, stop])
        if low < high:
            own = slice(wanted[low] - start, wanted[high - 1] - start + 1, rows.step)
            held = np.asarray(shard.data) if is_in_host_memory(shard.data) else shard.data
            with at_once():
                result[(slice(low, high), *shard.index[1:])] = held[own]
    return result
