"""Known rows with traced weights, as in a bootstrap under `vmap`.

Any row may turn out to have the weight zero, and may then hold anything. So the host looks only at
where the gaps are, and it is the traced program that centres the rows. Where that program is in
float32, each value travels as two of them, and keeps its digits until it is centred.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mvn_jax._arrays import digits
from mvn_jax._data import arrange, builders
from mvn_jax._data.chunks import Chunk, concatenate
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.devices import DeviceRows
from mvn_jax._data.likelihood import Rows
from mvn_jax._data.needs import Needs
from mvn_jax._data.patterns import distinct_patterns, shorten_traced
from mvn_jax._data.reader import NO_ROWS
from mvn_jax._data.sources import Source
from mvn_jax._kernels.blocks import members_in_turn
from mvn_jax._kernels.reduce import Reduction, summarize_rows
from mvn_jax._kernels.weights import nan_if_invalid
from mvn_jax._runtime.modes import constant, plain_rules
from mvn_jax._runtime.programs import device_program
from mvn_jax._runtime.types import Array, Matrix, Scalar, Vector
from mvn_jax._summary import Summary

# What `summarize_rows` gives for the rows less an origin, and that origin.
_Shifted = tuple[tuple[Reduction, Matrix | None], Vector]


class Reweighted(NamedTuple):
    rows: Chunk  # all of them, as they were given
    weights: Array
    needs: Needs
    order: np.ndarray  # of the rows that are not empty
    widths: tuple[int, ...] | None  # None if those are complete

    @classmethod
    def of(cls, source: Source, needs: Needs, dtype: DTypeLike) -> Self:
        source.check_indexes()
        weights = nan_if_invalid(jnp.asarray(source.weights, dtype))
        chunks = []
        with jax.core.eval_context():
            for chunk in source.with_weights(np.ones(len(weights))).pieces():
                assert isinstance(chunk, Chunk)  # a summary takes no weights
                needs.check_width(len(chunk.epsilon) - needs.leading, len(chunk.values))
                chunks.append(chunk.copy())
        if not chunks:
            raise ValueError(NO_ROWS)
        rows = concatenate(chunks)
        order, widths = arrange.sorted_by_gaps(~np.isnan(rows.values[:, needs.leading :]))
        if not len(order):
            raise ValueError(NO_ROWS)
        return cls(rows, weights, needs, order, widths)

    def summary(self) -> Summary:
        """It is NaN if a row of positive weight has a gap."""
        summary, origin = self._shifted_summary()
        return dataclasses.replace(summary, mean=summary.mean + origin)

    def dataset(self) -> Dataset:
        needs, dtype, leading = self.needs, self.weights.dtype, self.needs.leading
        gaps = np.isnan(self.rows.values[:, leading:])
        n, d = gaps.shape
        if self.widths is None and needs.takes_summary(len(self.order), d):
            summary, origin = self._shifted_summary()
            return builders.of_summary(summary, needs, dtype, origin)

        values = self.rows.values[self.order]
        coarse, rest = _split(values[:, leading:], dtype)
        rows = DeviceRows(
            values=coarse,
            mask=None if self.widths is None else ~gaps[self.order],
            weights=self._used_weights(),
            design=digits.rounded(values[:, :leading], dtype) if leading else None,
            fine=None if rest is None else -rest,
        )
        dataset = builders.of_device_rows(rows, needs, dtype, self.rows.epsilon, self.rows.columns)
        assert isinstance(dataset.data, Rows)
        origins = self.order.astype(np.int32) if needs.own_rows(d) else None
        whole = dataclasses.replace(dataset.data, origins=origins, widths=self.widths)
        shares_means = self.widths is not None and origins is None
        shortened = shorten_traced(whole, gaps[self.order]) if shares_means else None
        return dataclasses.replace(
            dataset,
            data=shortened or whole,
            fuller_data=None if shortened is None else whole,
            counts=dataset.counts._replace(empty_rows=self._empty_rows()),
            patterns=len(distinct_patterns(gaps)),
            length=n if needs.own_rows(d) else None,
        )

    def _shifted_summary(self) -> tuple[Summary, Vector]:
        """The summary of the rows less an origin, and that origin."""
        coarse, rest = _split(self.rows.values[self.order], self.weights.dtype)
        weights = self._used_weights()
        origin: Vector
        if rest is None:
            reduction, origin = summarize_rows(coarse, weights), np.zeros_like(coarse[0])
        else:
            reduction, origin = _summarize_split(coarse, rest, weights)
        moments, remainder = reduction
        epsilon, columns = self.rows.epsilon, self.rows.columns
        return Summary(*moments, self._empty_rows(), epsilon, columns, remainder=remainder), origin

    def _used_weights(self) -> Array:
        is_as_given = np.array_equal(self.order, np.arange(len(self.weights)))
        return self.weights if is_as_given else self.weights[self.order]

    def _empty_rows(self) -> Scalar:
        empty = np.delete(np.arange(len(self.weights)), self.order)
        return (self.weights[empty] > 0).sum(dtype=self.weights.dtype)


def _split(values: np.ndarray, dtype: DTypeLike) -> tuple[Array, Array | None]:
    with np.errstate(over="ignore", invalid="ignore"):
        coarse, rest = digits.split(values, dtype)
    return digits.rounded(coarse, dtype), rest


@plain_rules
def _about_heaviest_row(coarse: Array, rest: Array, weights: Array) -> _Shifted:
    """That row counts, so it is near enough to the mean for the others to keep their digits."""
    coarse, rest = lax.optimization_barrier((coarse, rest))  # or XLA would add these two first
    origin = coarse[constant(weights).argmax()]
    return summarize_rows((coarse - origin) + rest, weights), origin


@jax.custom_jvp
def _in_turn(coarse: Array, rest: Array, weights: Array) -> _Shifted:
    """So that `vmap` does not hold a centred copy of the rows for each member."""
    return members_in_turn(_about_heaviest_row)(coarse, rest, weights)


@_in_turn.defjvp
def _in_turn_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[_Shifted, _Shifted]:
    (coarse, rest, weights), (_, _, weights_dot) = primals, tangents  # the rows are constants
    return jax.jvp(functools.partial(_about_heaviest_row, coarse, rest), [weights], [weights_dot])


@device_program
def _summarize_split(coarse: Array, rest: Array, weights: Array) -> _Shifted:
    return _in_turn(coarse, rest, weights)
