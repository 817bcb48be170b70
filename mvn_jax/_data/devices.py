"""Rows that are JAX arrays: reduce them where they lie, and fetch only what is asked for."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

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
from mvn_jax._runtime.types import Array
from mvn_jax._summary import Summary

_BLAS_COLUMNS = 48  # from here on BLAS wins by its product for half of r^T r, which XLA lacks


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
        wide = values.shape[1] >= _BLAS_COLUMNS and values.dtype.name in ("float32", "float64")
        if wide and not is_traced((values, self.weights)) and is_in_host_memory(values):
            weights = None if self.weights is None else np.asarray(self.weights, float)
            if summary := Chunk(np.asarray(values), weights, self.epsilon()).summarized(
                values.dtype
            ):
                with np.errstate(over="ignore"):
                    return cast(dataclasses.replace(summary, n=np.float64(summary.n)), values.dtype)
        n, mean, root, rows = summarize_rows(values, self.weights)
        dtype = root.dtype
        epsilon = np.maximum(self.epsilon(), epsilon_of(dtype)).astype(dtype)
        return Summary(n, mean, root, rows, 0, epsilon)

    def with_gaps_masked(self) -> "DeviceRows":
        return self._replace(mask=_observed(self.values, self.mask))

    def chunks(self, step: int = 1) -> Iterator[Chunk]:
        """This process's rows on the host, or every so many of them, a few megabytes at a time."""
        size = step * chunk_rows(self.values.shape[1])
        for start, stop in _spans(self.values):
            for first in range(start + -start % step, stop, size):
                wanted = slice(first, min(first + size, stop), step)
                values, mask, weights, design, _ = (_fetch(part, wanted) for part in self)
                values = values if mask is None else np.where(mask, values, np.nan)
                parts = [part for part in (design, values) if part is not None]
                joint = np.concatenate(parts, axis=1, dtype=np.float64)
                yield Chunk(
                    joint, weights if weights is None else weights.astype(float), self.epsilon()
                )

    def sample(self, values: int) -> Chunk | None:
        if not values or self.spans_hosts:
            return None
        step = -(-len(self.values) // sample_rows(values, self.values.shape[1]))
        return usable_rows(
            concatenate(list(self.chunks(step))), len(self.epsilon()) - self.values.shape[1]
        )

    def patterns(self) -> np.ndarray:
        """The distinct ones in this process's rows. Only their bits come to the host."""
        bits = _packed_gaps(self.mask, self.weights)
        local = np.concatenate([_fetch(bits, slice(*span, 1)) for span in _spans(bits)])
        missing = np.unpackbits(local, axis=1, count=self.values.shape[1]).view(bool)
        return distinct_patterns(missing)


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
def _packed_gaps(mask: Any, weights: Array | None) -> jax.Array:
    return jnp.packbits(~mask if weights is None else ~mask | (weights == 0)[:, None], axis=1)


def _spans(array: jax.Array) -> list[tuple[int, int]]:
    """The runs of rows that this process's devices hold."""
    return sorted({shard.index[0].indices(len(array))[:2] for shard in array.addressable_shards})


def _fetch(array: Any, rows: slice) -> Any:
    """array[rows], from each device's own shard."""
    if not isinstance(array, jax.Array):
        return None if array is None else array[rows]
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
