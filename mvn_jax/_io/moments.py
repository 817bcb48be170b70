"""Files that hold moments and no rows: a covariance or correlation matrix, or a stored summary."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mvn_jax._io.notation import BLANK, NUMBERS
from mvn_jax._io.source import Source
from mvn_jax._io.storage import load
from mvn_jax._io.text import Message, option

_TEXT_ROUNDING = 1e-13  # A computed matrix may differ from its mirror image in the last digits.


class Moments(NamedTuple):
    """Complete rows in brief. Their covariance, with divisor n, is `root @ root.T`."""

    n: float  # the total weight
    mean: np.ndarray  # (d,)
    root: np.ndarray  # (d, d), lower triangular
    rows: int  # of positive weight
    empty_rows: int
    epsilon: np.ndarray  # (d,)


def stored_moments(source: Source, columns: list[int]) -> Moments:
    fields = load(source.path, source.label)
    whole = Moments(*(fields[name] for name in Moments._fields))
    if columns == list(range(len(whole.mean))):
        return whole
    root = _triangular(whole.root[columns])
    return whole._replace(mean=whole.mean[columns], root=root, epsilon=whole.epsilon[columns])


def matrix_moments(source: Source, columns: list[int], n: int) -> Moments:
    """The moments of n rows with mean zero, from their matrix with divisor n - 1."""
    matrix, there = _read_matrix(source)
    position = {column: j for j, column in enumerate(there)}
    if matrix is None or not position.keys() >= set(columns):
        needs = " is for a covariance or correlation matrix: square, symmetric or a triangle,"
        found = f" with a positive diagonal. The columns of {source.label} do not make one."
        raise ValueError(Message(option("n", str(n)), needs, found))
    chosen = [position[column] for column in columns]
    matrix = matrix[np.ix_(chosen, chosen)]
    spread, epsilon = np.sqrt(matrix.diagonal()), source.epsilon(columns)
    variances, axes = np.linalg.eigh(matrix / np.outer(spread, spread))
    rounding = 4 * len(columns) * epsilon.max()
    if variances[0] < -rounding * variances[-1]:
        raise ValueError(
            f"{source.label} is not positive semidefinite, so no rows have these covariances."
            " Look for a mistyped entry, or give more digits."
        )
    variances[variances < 4 * len(columns) * np.finfo(float).eps] = 0
    root = _triangular(spread[:, None] * axes * np.sqrt(variances * (n - 1) / n))
    return Moments(n, np.zeros(len(columns)), root, n, 0, epsilon)


def refuse_matrix(source: Source) -> None:
    """Raise if the rows of a file are no observations."""
    matrix = None
    with suppress(ValueError):  # The pass reports a bad cell, if its column is used.
        matrix, _ = _read_matrix(source, least_triangle=2 if source.is_triangle else 3)
    if matrix is not None and len(matrix) > 1:
        kind = "correlation" if np.allclose(matrix.diagonal(), 1) else "covariance"
        found = f"{source.label} is a {kind} matrix of {len(matrix):,} variables, not their rows."
        remedy = " To fit it, give the number of rows it was computed from, as in "
        raise ValueError(Message(found, remedy, option("n", "100", "100"), "."))
    if source.is_triangle:
        raise ValueError(
            f"{source.label}: its rows grow by a cell each, but are not the lower triangle of a"
            " matrix with a positive diagonal. Give every row the same cells."
        )


def _read_matrix(source: Source, least_triangle: int = 2) -> tuple[np.ndarray | None, list[int]]:
    """The matrix that all numeric columns make, if they do, and those columns."""
    columns = [j for j, kind in enumerate(source.kinds) if kind in (NUMBERS, BLANK)]
    if not columns or source.least_rows > len(columns):
        return None, []
    rounding = max(_TEXT_ROUNDING, 4 * source.epsilon(columns).max())
    # A corner rules out most wide tables, at little cost.
    corner = next(_filled_rows(source, columns[:3]), np.empty((0, 0)))[:3]
    values = np.empty((0, len(columns)))
    for more in _filled_rows(source, columns) if _starts_symmetric(corner, rounding) else ():
        values = np.concatenate([values, more])
        if len(values) > len(columns) or not _starts_symmetric(values, rounding):
            return None, []
    filled = ~np.isnan(values).all(axis=0)
    values, d = values[:, filled], len(values)
    if values.shape != (d, d) or not _starts_symmetric(values, rounding) or np.isinf(values).any():
        return None, []
    gaps, below = np.isnan(values), np.tri(d, k=-1, dtype=bool)
    triangle = d >= least_triangle and ((gaps == below).all() or (gaps == below.T).all())
    if (gaps.any() and not triangle) or not (values.diagonal() > 0).all():
        return None, []
    return np.where(gaps, values.T, values), np.compress(filled, columns).tolist()


def _filled_rows(source: Source, columns: list[int]) -> Iterator[np.ndarray]:
    for block in source.blocks(columns):
        values = source.numbers(block, columns)
        yield values[~np.isnan(values).all(axis=1)]


def _starts_symmetric(values: np.ndarray, rounding: float) -> bool:
    """Whether the largest square in the top left corner is symmetric, apart from its gaps."""
    square = values[: values.shape[1], : len(values)]
    spread = np.sqrt(np.abs(square.diagonal()))
    with np.errstate(all="ignore"):
        return not (np.abs(square - square.T) > rounding * np.outer(spread, spread)).any()


def _triangular(factor: np.ndarray) -> np.ndarray:
    """The lower-triangular root of factor @ factor.T, by QR: nothing is squared."""
    upper = np.asarray(np.linalg.qr(factor.T, mode="r"))
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)
