"""A boolean matrix with a row for each column of the data, which says what is free in a model."""

import dataclasses
import functools

import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import as_numbers
from mvn_jax._runtime.types import Array, Names


@dataclasses.dataclass(frozen=True)
class Pattern:
    bits: bytes
    shape: tuple[int, ...]
    rows: Names = None
    columns: Names = None

    @classmethod
    def given(cls, matrix: object, name: str, square: bool = False) -> "Pattern":
        values, index, columns, *_ = as_numbers(matrix, name)
        rows = None if index is None else tuple(index)
        if square:
            values, rows = labels.square_matrix(matrix, name)
        if values.ndim != 2 or not np.isin(values, (0, 1)).all():
            raise ValueError(f"{name} must be a matrix of True and False")
        bits = np.asarray(values, bool).tobytes()
        return cls(bits, values.shape, rows, None if square else columns)

    @functools.cached_property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.bits, bool).reshape(self.shape)

    def matched(self, d: int, columns: Names, name: str, square: bool = False) -> "Pattern":
        if self.shape[0] != d:
            raise ValueError(f"{name} has {self.shape[0]} rows, but the data have {d} columns")
        values: Array = self.array
        for axis in (0, 1) if square else (0,):
            values = labels.in_order(values, self.rows, columns, name, axis)
        return Pattern(values.tobytes(), self.shape, None, self.columns)
