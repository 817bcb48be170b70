"""What a model wants to know about the columns before it starts, in a few passes over the rows."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mvn_jax._data.likelihood import Data, Mask
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.blocks import sum_shards
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import numpy_or_program
from mvn_jax._runtime.threads import serial_blas
from mvn_jax._runtime.types import Array, Scalar, Vector

_FEW_COLUMNS = 48
# BLAS does fewer on one thread by itself. With more, its threads gain more than they cost.
_FEWEST_SERIAL_PRODUCTS, _MOST_SERIAL_PRODUCTS = 2**13, 2**29
_ALL_PAIRS = 128  # up to so many columns, a fingerprint sees every correlation by itself


class Marginals(NamedTuple):
    anchor: Vector  # what was subtracted from the rows: their mean, but for rounding
    offset: Vector  # the mean of what is left
    spread: Vector
    share: Vector  # of the total weight, that observes the column
    epsilon: Vector  # of the type that it was stored in
    rows: Scalar  # of positive weight

    @property
    def finest(self) -> Vector:
        """The smallest standard deviation that is more than the rounding of the stored values."""
        return rounding.resolution(self.epsilon) * rounding.magnitudes(self.anchor, self.spread)


def describe(data: Data, anchor: Vector, epsilon: Vector, rows: Scalar) -> Marginals:
    return constant(Marginals(anchor, *column_moments(constant(data)), epsilon, rows))


@numpy_or_program
def column_moments(data: Data) -> tuple[Vector, Vector, Vector]:
    """The mean, the spread and the observed share of each column."""
    data = unpadded(data)
    xp, shares = namespace(data), (data.weights / data.n)[:, None]
    share = xp.ones_like(data.values, shape=data.values.shape[1:])
    if data.mask is not None:
        share = observed_weight(shares[:, 0], data.mask)
    mean, second = _sums(data) / (data.n * xp.where(share > 0, share, 1))
    return mean, xp.sqrt(xp.maximum(second - mean**2, 0)), share


def observed_weight(weights: Float[Array, " m"], mask: Mask) -> Vector:
    """Of each column."""
    if namespace(weights, mask) is np:  # without a copy of the mask in floats
        return np.einsum("n,nd->d", weights, mask)
    return cross(weights[:, None], mask.astype(weights.dtype))[0]


def with_sums(data: Data) -> Data:
    """With the sums that let a structure pass over wide, complete rows by products alone."""
    is_worth_it = data.mask is None and data.design is None and data.values.shape[1] > _FEW_COLUMNS
    return dataclasses.replace(data, sums=_sums(data) if is_worth_it else None)


@numpy_or_program
def _sums(data: Data) -> Float[Array, "2 d"]:
    data = unpadded(data)
    xp, weights = namespace(data), data.weights[:, None]
    if xp is np:  # without a second array of their size
        squares = np.einsum("n,nd,nd->d", data.weights, data.values, data.values)
    else:
        squares = cross(weights, data.values**2)[0]
    return xp.stack([cross(weights * data.ones, data.values)[0], squares])


@numpy_or_program
def correlate(data: Data, spread: Vector, vectors: Float[Array, "d k"]) -> Float[Array, "d k"]:
    """The second moments of the standardized rows, with zeros in their gaps, times `vectors`."""
    data, units = unpadded(data), namespace(spread).where(spread > 0, spread, 1)[:, None]
    with _serial_unless_long(data.values.size * vectors.shape[1]):
        scores = data.values @ (vectors / units) * (data.weights / data.n)[:, None]
    return cross(data.values, scores) / units


@numpy_or_program
def seen_together(data: Data) -> Array:
    """For each pair of columns, whether any row observes both."""
    data = unpadded(data)
    assert data.mask is not None
    seen = data.mask.astype(data.values.dtype)
    # Stand-in weights may be negative, but those of one pattern add up to its weight.
    return cross(seen * data.weights[:, None], seen) > 0


def fingerprint(data: Data, marginals: Marginals) -> Float[Array, "d features"]:
    """Numbers for each column that follow it through any order of the rows and the columns.

    They depend on the rows only through sums that a summary keeps too.
    """
    xp, (anchor, offset, spread, share, *_) = namespace(marginals), marginals
    data, units = constant(data), xp.where(spread > 0, spread, 1)
    tags = 2 + xp.tanh(anchor / units) / 2 + xp.sin(xp.log(units)) / 2
    first = correlate(data, spread, tags[:, None]) / len(spread) ** 0.5
    features = [
        share,
        first[:, 0],
        correlate(data, spread, xp.sin(first))[:, 0] / len(spread) ** 0.5,
    ]
    if len(spread) <= _ALL_PAIRS:
        features.append(linalg.row_norms(correlate(data, spread, xp.diag(tags))))
    return xp.stack([anchor + offset, spread, marginals.epsilon, *features], axis=1)


def cross(left: Float[Array, "*m a"], right: Float[Array, "*m b"]) -> Float[Array, "a b"]:
    """left^T right, summed over all leading axes. Of sharded rows, only that crosses devices."""

    def product(pair: tuple[Array, Array], _: None) -> Array:
        left, right = (part.reshape(-1, part.shape[-1]) for part in pair)
        return left.T @ right

    if namespace(left, right) is not np:
        return sum_shards(product, (left, right), None)
    with _serial_unless_long(right.size * left.shape[-1]):
        return product((left, right), None)


def _serial_unless_long(multiplications: int) -> contextlib.AbstractContextManager[None]:
    is_middling = _FEWEST_SERIAL_PRODUCTS <= multiplications <= _MOST_SERIAL_PRODUCTS
    return serial_blas() if is_middling else contextlib.nullcontext()


def unpadded(data: Data) -> Data:
    """Without the padding, if leaving it out costs nothing."""
    used = getattr(data, "used", None)
    if used is None or namespace(data) is not np:
        return data
    fields = ("values", "weights", "mask", "design", "origins")
    cut = {name: part[:used] for name in fields if (part := getattr(data, name)) is not None}
    return dataclasses.replace(data, **cut)
