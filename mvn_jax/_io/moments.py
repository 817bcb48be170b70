"""Files that hold moments and no rows: a covariance or correlation matrix, or a stored summary."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mvn_jax._io.notation import BLANK, NUMBERS
from mvn_jax._io.source import FileSource
from mvn_jax._io.storage import load
from mvn_jax._io.text import Message, option

_TEXT_ROUNDING = 1e-13  # A computed matrix may differ from its mirror image in the last digits.
_MOST_EXTRAS = 4  # Rows or columns beside a matrix, such as these:
_EXTRAS = {"n": "n"} | dict.fromkeys(["m", "mean", "means", "average"], "mean")
_EXTRAS |= dict.fromkeys(["sd", "std", "stddev", "stdev"], "sd")


class FileMoments(NamedTuple):
    """Complete rows in brief. Their covariance, with divisor n, is `root @ root.T`."""

    n: float  # the total weight
    mean: np.ndarray  # (d,)
    root: np.ndarray  # (d, d), lower triangular
    rows: int  # of positive weight
    empty_rows: int
    epsilon: np.ndarray  # (d,)


class FileMatrix(NamedTuple):
    values: np.ndarray
    columns: list[int]  # Of the file.
    extras: dict[str, np.ndarray]  # The means or deviations that stand beside it.


def stored_moments(source: FileSource, columns: list[int]) -> FileMoments:
    fields = load(source.path, source.label)
    whole = FileMoments(*(fields[name] for name in FileMoments._fields))
    if columns == list(range(len(whole.mean))):
        return whole
    root = _triangular(whole.root[columns])
    return whole._replace(mean=whole.mean[columns], root=root, epsilon=whole.epsilon[columns])


def take_matrix(source: FileSource, n: int) -> FileMatrix:
    """The matrix in a file, whose columns are from now on its only numeric ones."""
    if (matrix := _find_matrix(source, least_triangle=2)) is None:
        needs = " is for a covariance or correlation matrix: square, symmetric or a triangle,"
        found = (
            f" with a row and a column for each variable. Those of {source.label} do not make one."
        )
        raise ValueError(Message(option(n=n), needs, found))
    source.kinds = ["beside the matrix" if kind == NUMBERS else kind for kind in source.kinds]
    for j in matrix.columns:
        source.kinds[j] = NUMBERS
    beside = " and ".join(name for name in ("mean", "sd") if name in matrix.extras) or "nothing"
    source.notes.append(f"{source.label}: read as a matrix, with {beside} beside it")
    return matrix


def matrix_moments(
    source: FileSource, whole: FileMatrix, columns: list[int], n: int
) -> FileMoments:
    """The moments of n rows, from their matrix with divisor n - 1."""
    if not set(columns) <= set(whole.columns):
        raise ValueError(f"{source.label}: choose among the columns of its matrix.")
    chosen = np.searchsorted(whole.columns, columns)
    matrix, epsilon = whole.values[np.ix_(chosen, chosen)], source.epsilon(columns)
    mean = whole.extras["mean"][chosen] if "mean" in whole.extras else np.zeros(len(chosen))
    spread = np.sqrt(matrix.diagonal())
    variances, axes = np.linalg.eigh(matrix / np.outer(spread, spread))
    if "sd" in whole.extras and (spread == 1).all():
        spread = whole.extras["sd"][chosen]
    if not np.isfinite(mean + spread).all():
        raise ValueError(f"{source.label} lacks a mean or a deviation. Give them all, or none.")
    if variances[0] < -4 * len(columns) * epsilon.max() * variances[-1]:
        raise ValueError(
            f"{source.label} is not positive semidefinite, so no rows have these covariances."
            " Look for a mistyped entry, or give more digits."
        )
    variances[variances < 4 * len(columns) * np.finfo(float).eps] = 0
    root = _triangular(spread[:, None] * axes * np.sqrt(variances * (n - 1) / n))
    return FileMoments(n, mean, root, n, 0, epsilon)


def refuse_matrix(source: FileSource) -> None:
    """Raise if the rows of a file are no observations."""
    matrix = None
    with suppress(ValueError):  # The pass reports a bad cell, if its column is used.
        matrix = _find_matrix(source, least_triangle=2 if source.is_triangle else 3)
    if matrix is not None and (d := len(matrix.values)) > 1:
        kind = "correlation" if np.allclose(matrix.values.diagonal(), 1) else "covariance"
        found = f"{source.label} is a {kind} matrix of {d:,} variables, not their rows."
        remedy = " To fit it, give the number of rows it was computed from, as in "
        raise ValueError(Message(found, remedy, option(n=100), "."))
    if source.is_triangle:
        raise ValueError(
            f"{source.label}: its rows grow by a cell each, but are not the lower triangle of a"
            " matrix with a positive diagonal. Give every row the same cells."
        )


def _find_matrix(source: FileSource, least_triangle: int) -> FileMatrix | None:
    numeric = [j for j, kind in enumerate(source.kinds) if kind in (NUMBERS, BLANK)]
    if not numeric or source.least_rows > len(numeric) + _MOST_EXTRAS:
        return None
    labels = {i: cells[0].strip() for i, cells in enumerate(source.first_rows) if numeric[0]}
    names = {j: source.names[j] for j in numeric}
    extra_rows, extra_columns = _extras(labels, names), _extras(names, labels) if labels else {}
    inner = [j for j in numeric if j not in extra_columns] or numeric
    rounding = max(_TEXT_ROUNDING, 4 * source.epsilon(numeric).max())
    for columns in inner[:3], inner:  # A corner rules out most wide tables, at little cost.
        table, rows = np.empty((0, len(columns))), np.arange(0)
        for block in source.blocks(columns):
            table = np.concatenate([table, source.numbers(block, columns)])
            rows = np.setdiff1d(np.arange(len(table)), list(extra_rows))
            filled = rows[~np.isnan(table[rows]).all(axis=1)]
            too_long = len(filled) > len(inner) + _MOST_EXTRAS
            if too_long or not _is_symmetric(table[filled], rounding):
                return None

    places = np.arange(len(inner))
    has_blank_diagonal = len(rows) == len(places) and np.isnan(table[rows].diagonal()).all()
    if len(rows) and not has_blank_diagonal:
        rows, places = filled, places[~np.isnan(table[rows]).all(axis=0)]
    d, surplus = min(len(rows), len(places)), abs(len(rows) - len(places))
    rows, places = rows[:d], places[:d]
    square = table[np.ix_(rows, places)]
    values = _completed(square, least_triangle)
    if values is None or not _is_symmetric(values, rounding):
        return None
    # Only correlations are plain enough to be told from rows or columns without a known name.
    if surplus or "" in [*extra_rows.values(), *extra_columns.values()]:
        has_ones = d > 2 and (square.diagonal() == 1).all() and np.abs(values).max() == 1
        if not (has_ones and (values % 1).any() and surplus <= _MOST_EXTRAS):
            return None
    if np.isnan(square).any() and (np.abs(values) < 1).all():  # Its diagonal may be left out.
        below_empty_row = rows[0] > 0 and rows[0] - 1 not in extra_rows
        if below_empty_row or len(inner) > d or labels.get(rows[0]) == names[inner[1]]:
            return None
    extras = {name: table[i, places] for i, name in extra_rows.items() if i < len(table)}
    for j, name in extra_columns.items():
        column = np.concatenate([source.numbers(block, [j]) for block in source.blocks([j])])
        extras[name] = column[rows, 0]
    return FileMatrix(values, [inner[j] for j in places], extras)


def _completed(square: np.ndarray, least_triangle: int) -> np.ndarray | None:
    """The whole matrix from one triangle, with ones on a blank diagonal of correlations."""
    gaps, below = np.isnan(square), np.tri(len(square), k=-1, dtype=bool)
    has_triangle = len(square) >= least_triangle and (gaps[below].all() or gaps.T[below].all())
    values = np.where(gaps, square.T, square) if has_triangle else square.copy()
    if len(square) >= least_triangle and gaps.diagonal().all() and not (np.abs(values) > 1).any():
        np.fill_diagonal(values, 1)
    is_whole = len(values) and np.isfinite(values).all() and (values.diagonal() > 0).all()
    return values if is_whole else None


def _extras(labels: dict[int, str], across: dict[int, str]) -> dict[int, str]:
    """The rows or columns that are no variables, as those are on both sides, and what they hold."""
    variables = set(across.values())
    others = {
        i: label.lower().replace(".", "") for i, label in labels.items() if label not in variables
    }
    are_all_here = len(variables) > 2 and variables <= set(labels.values())
    return {
        i: _EXTRAS.get(word, "")
        for i, word in others.items()
        if word in _EXTRAS or (are_all_here and word)
    }


def _is_symmetric(values: np.ndarray, rounding: float) -> bool:
    """Whether the largest square in the top left corner is, apart from its gaps."""
    square = values[: values.shape[1], : len(values)]
    spread = np.sqrt(np.fmax(np.abs(square.diagonal()), np.isnan(square.diagonal())))
    with np.errstate(all="ignore"):
        return not (np.abs(square - square.T) > rounding * np.outer(spread, spread)).any()


def _triangular(factor: np.ndarray) -> np.ndarray:
    """The lower-triangular root of factor @ factor.T, by QR: nothing is squared."""
    upper = np.asarray(np.linalg.qr(factor.T, mode="r"))
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)
