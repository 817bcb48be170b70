"""`logpdf` and `log_likelihood`: from users' arguments to residuals and a covariance."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mvn_jax._arrays import digits, labels
from mvn_jax._arrays.numbers import Numbers, as_numbers
from mvn_jax._data.likelihood import log_density
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.weights import check_weights, validity
from mvn_jax._runtime.modes import namespace, stored
from mvn_jax._runtime.programs import bounded_jit, refuse_forked_child
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar
from mvn_jax._summary import Summary
from mvn_jax.covariance import Structure, _broadcast, as_structure
from mvn_jax.covariance._passes import Formula

Matrices = PyTree  # a number, an array or a frame (..., d, d), or a covariance structure


def logpdf(
    x: Float[Array, "... d"],
    mean: Float[Array, "... d"],
    cov: Matrices | None = None,
    allow_singular: None = None,
    *,
    scale_tril: ArrayLike | None = None,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[jax.Array, "..."]:
    """The log-density at each row of `x`, from exactly one of `cov`, `scale_tril`, `precision`.

    The matrix has shape (..., d, d), and `cov` may also be a number or a structure such as
    `LowRank`. The arguments broadcast as in `jax.scipy.stats.multivariate_normal.logpdf`. Where
    `mask` is False an entry is marginalized out, whatever it holds.

    >>> round(float(logpdf(jnp.zeros(2), jnp.zeros(2), jnp.eye(2))), 4)
    -1.8379
    """
    if allow_singular is not None:
        raise NotImplementedError(
            "allow_singular must be None: a singular covariance has no density"
        )
    kind, matrix = _one_matrix(cov, scale_tril, precision)
    if mask is None and digits.are_safe(x, mean, matrix):  # as below, but microseconds sooner
        refuse_forked_child()
        return _each_row(log_density, kind, x, mean, matrix)
    return each_row(log_density, matched(x, mean, matrix, kind, mask))


def log_likelihood(
    data: Float[Array, "... d"] | Summary,
    mean: Float[Array, "... d"],
    cov: Matrices | None = None,
    *,
    scale_tril: ArrayLike | None = None,
    precision: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[jax.Array, ""]:
    """The sum of `logpdf` over all rows, each counted `weights` times.

    `data` may also be a column (n,) when d = 1, or a `Summary`. `mean` and the matrix are shared,
    or differ by row. The gradient in shared ones takes one pass and no memory per row.

    >>> round(float(log_likelihood(jnp.zeros((10, 2)), jnp.zeros(2), jnp.eye(2))), 3)
    -18.379
    """
    kind, matrix = _one_matrix(cov, scale_tril, precision)
    if mask is None and weights is None and digits.are_safe(data, mean, matrix):
        refuse_forked_child()
        return _log_likelihood(kind, data, mean, matrix)
    if not isinstance(data, Summary):
        arguments = matched(data, mean, matrix, kind, mask, weights)
        return _log_likelihood(*_for_jax(arguments, _summed_shapes))
    if weights is not None or mask is not None:
        raise ValueError("a Summary has no rows to weight or mask; give weights to summarize")
    return _of_summary(data, mean, matrix, kind)


def _of_summary(summary: Summary, mean: Array, matrix: Matrices, kind: str) -> jax.Array:
    summary.check_single()
    places = Numbers(np.arange(len(summary.mean))[None], None, summary.columns)
    arguments = matched(places, mean, matrix, kind, None)
    centre, root = summary.mean, summary.whole_root()
    if summary.columns is not None:
        order = arguments.rows[0]  # where the matching has put each column
        centre, root = centre[order], root[order]
    kind, centre, mean, matrix, *others = _for_jax(arguments._replace(rows=centre), _summary_shapes)
    dtype = _dtype((centre, mean, matrix))
    n, root = digits.rounded(summary.n * 1.0, dtype), digits.rounded(root, dtype)
    return _summary_log_likelihood(n, root, kind, centre, mean, matrix, *others)


class Arguments(NamedTuple):
    """Plain arrays, with their columns in one order."""

    rows: Array
    mean: Array
    matrix: Matrices
    kind: str
    mask: Array | None
    weights: Array | None = None


def matched(
    x: ArrayLike | Numbers,
    mean: ArrayLike | Numbers,
    matrix: Matrices,
    kind: str,
    mask: ArrayLike | None,
    weights: ArrayLike | None = None,
    names: Names = None,
) -> Arguments:
    """Take the labels off, and put the columns in the order of the matrix, or else of `names`."""
    if all(map(digits.is_plain, (x, mean, matrix, mask, weights))):
        return Arguments._make((x, mean, matrix, kind, mask, weights))
    rows, centre = as_numbers(x, "the data"), as_numbers(mean, "mean")
    seen = None if mask is None else as_numbers(mask, "mask")
    counts = None if weights is None else as_numbers(weights, "weights")
    matrix_names = getattr(matrix, "columns", None)
    if not hasattr(matrix, "log_det") and not isinstance(matrix, int | float):
        matrix, matrix_names = labels.square_matrix(matrix, kind)
    one_column = _width(matrix, centre.values) == 1  # then a series runs along the rows
    labels.check_same_rows(
        data=_row_labels(rows, one_column),
        mean=_row_labels(centre, one_column),
        mask=_row_labels(seen, one_column),
        weights=_row_labels(counts, True),
    )

    own, mean_names = _column_labels(rows, one_column), _column_labels(centre, one_column)
    wanted = matrix_names or mean_names or names
    values = labels.in_order(rows.values, own, wanted, "the data and the parameters")
    if values is not rows.values and not names:
        _check_labelled("mean", centre.values, mean_names)
        _check_labelled(kind, matrix, matrix_names)
    observed = None
    if seen is not None:
        mask_names = _column_labels(seen, one_column) or own
        observed = labels.in_order(seen.values, mask_names, wanted or own, "the mask")
    if rows.observed is not None:
        observed = rows.observed if observed is None else rows.observed & observed.astype(bool)
    means: Scalar = mean  # a Python number stays one, so that it has no say in the dtype
    if not isinstance(mean, int | float):
        means = labels.in_order(centre.values, mean_names, wanted, "the mean and the matrix")
    counted = None if counts is None else counts.values
    return Arguments(values, means, matrix, kind, observed, counted)


def _row_labels(numbers: Numbers | None, series_has_rows: bool) -> object:
    if numbers is None or (numbers.values.ndim != 2 and not series_has_rows):
        return None
    return numbers.index


def _column_labels(numbers: Numbers, series_has_rows: bool) -> Names:
    return None if series_has_rows and numbers.values.ndim < 2 else labels.last_labels(numbers)


def _check_labelled(name: str, parameter: Matrices, names: Names) -> None:
    """For data that had to be reordered: a parameter with columns has to say which they are."""
    if not names and (hasattr(parameter, "log_det") or np.ndim(parameter)):
        raise ValueError(
            "the columns of the data are in another order than those of the parameters, and "
            f"{name} has no labels to say which it follows. Reorder the data"
        )


def each_row(formula: Formula, arguments: Arguments) -> jax.Array:
    """The formula's value for each row, as JAX arrays."""
    return _each_row(formula, *_for_jax(arguments, _per_row_shapes))


def each_host_row(formula: Formula, arguments: Arguments) -> Array:
    """The same in NumPy's float64."""
    rows, mean, matrix, kind, mask, _ = _per_row_shapes(arguments)
    residuals = Residuals(rows, np.asarray(mean, np.float64), mask=mask)
    return _broadcast.each_row(formula, residuals, as_structure(matrix, rows.shape[-1], kind))


@functools.partial(bounded_jit, static_argnums=(0, 1))
def _each_row(formula: Formula, kind: str, *parts: PyTree) -> jax.Array:
    return stored(_broadcast.each_row(formula, *_typed(_per_row_shapes, kind, *parts)))


@functools.partial(bounded_jit, static_argnums=(0,))
def _log_likelihood(kind: str, *parts: PyTree) -> jax.Array:
    residuals, covariance = _typed(_summed_shapes, kind, *parts)
    shape = _broadcast.shape_of(residuals, covariance)
    if math.prod(shape) != residuals.rows.size:
        raise ValueError(
            f"the mean and the {kind} must be shared or have one entry per row, but data of shape "
            f"{residuals.rows.shape} come with {residuals.mean.shape} and "
            f"{(*covariance.batch_shape, shape[-1], shape[-1])}"
        )
    if (weights := residuals.weights) is None:
        return _broadcast.total(log_density, residuals, covariance)
    if weights.shape != (shape[:-1] or (1,)):
        raise ValueError(f"weights must have shape {shape[:-1]}, one per row, not {weights.shape}")
    weights = weights.astype(residuals.mean.dtype)
    total = _broadcast.total(log_density, residuals._replace(weights=weights), covariance)
    return total * validity(weights)


@functools.partial(bounded_jit, static_argnums=(2,))
def _summary_log_likelihood(n: Scalar, root: Array, kind: str, *parts: PyTree) -> jax.Array:
    residuals, covariance = _typed(_summary_shapes, kind, *parts)
    if _broadcast.shape_of(residuals, covariance) != (len(root),):
        raise ValueError(
            f"the rows of a Summary share one mean of shape ({len(root)},) and one {kind}"
        )
    deviations = jnp.concatenate([residuals.formed()[None], root.T])
    log_det, distances = covariance.prepared().terms(deviations)
    return jnp.asarray(n, distances.dtype) * log_density(len(root), log_det, distances.sum())


def _for_jax(arguments: Arguments, shaped: Callable[[Arguments], Arguments]) -> tuple[PyTree, ...]:
    """The arguments of `_typed`, with what is on the host centred and rounded."""
    refuse_forked_child()
    rows, mean, matrix, kind, mask, weights = arguments
    if weights is not None:
        check_weights(weights)
    if digits.are_safe(rows, mean, matrix, weights):
        return kind, rows, mean, matrix, mask, weights, None
    dtype = _dtype((rows, mean, matrix))
    rows, mean, matrix, _, mask, _ = shaped(arguments)
    rows, mean, fine = digits.centring(rows, namespace(mean).asarray(mean), dtype)
    rounded = functools.partial(digits.rounded, dtype=dtype)
    mean, matrix, weights = jax.tree.map(rounded, (mean, matrix, weights))
    return kind, rows, mean, matrix, mask, weights, fine


def _typed(
    shaped: Callable[[Arguments], Arguments],
    kind: str,
    rows: Array,
    mean: Array,
    matrix: Matrices,
    mask: Array | None = None,
    weights: Array | None = None,
    fine: Array | None = None,
) -> tuple[Residuals, Structure]:
    """The rows keep their dtype: a pass converts one block at a time."""
    dtype = _dtype((rows, mean, matrix))
    rows, mean, matrix, _, mask, _ = shaped(Arguments(rows, mean, matrix, kind, mask))
    matrix = jax.tree.map(lambda a: a if _is_index(a, matrix) else a.astype(dtype), matrix)
    residuals = Residuals(rows, mean.astype(dtype), fine, weights, mask)
    return residuals, as_structure(matrix, mean.shape[-1], kind)


def _is_index(leaf: Array, matrix: Matrices) -> bool:
    """A structure of the user's own may hold integers for a reason."""
    own = hasattr(matrix, "log_det") and not isinstance(matrix, Structure)
    return own and not jnp.issubdtype(leaf.dtype, jnp.floating)


def _dtype(tree: PyTree) -> np.dtype:
    return digits.common_float(jax.tree.leaves(tree))


def _per_row_shapes(arguments: Arguments) -> Arguments:
    """As in jax.scipy, a scalar mean says that each entry of x is a row of one column."""
    rows, mean, matrix, _, mask, _ = arguments
    if np.ndim(mean):
        return arguments._replace(mask=_boolean(mask))
    if hasattr(matrix, "log_det"):
        return _summary_shapes(arguments)._replace(mask=_boolean(mask))
    if np.ndim(matrix):
        matrix = matrix[..., None, None]
    mean, mask = namespace(mean).asarray(mean)[None], None if mask is None else mask[..., None]
    return arguments._replace(rows=rows[..., None], mean=mean, matrix=matrix, mask=_boolean(mask))


def _summed_shapes(arguments: Arguments) -> Arguments:
    arguments = _summary_shapes(arguments)
    rows, mean, matrix, _, mask, _ = arguments
    if _width(matrix, mean) == 1:
        rows, mean, mask = jax.tree.map(_as_column, (rows, mean, mask))
    return arguments._replace(rows=rows, mean=mean, mask=_boolean(mask))


def _summary_shapes(arguments: Arguments) -> Arguments:
    """A scalar mean is that of every column."""
    rows, mean, matrix = arguments[:3]
    if np.ndim(mean):
        return arguments
    d = _width(matrix, rows if rows.ndim > 1 else mean)
    return arguments._replace(mean=namespace(mean).full(d, mean))


def _as_column(array: Array) -> Array:
    return array.reshape(-1, 1) if array.ndim < 2 and array.shape != (1,) else array


def _width(matrix: Matrices, mean: Array) -> int:
    if hasattr(matrix, "log_det"):
        return as_structure(matrix, None).width
    return (np.shape(matrix) or np.shape(mean) or (1,))[-1]


def _boolean(mask: Array | None) -> Array | None:
    if mask is not None and (mask.ndim == 0 or mask.dtype.kind not in "biu"):
        raise ValueError(
            f"mask must be boolean, of shape (..., d); got {mask.dtype}{list(mask.shape)}"
        )
    return mask if mask is None or mask.dtype == bool else mask.astype(bool)


def _one_matrix(
    cov: Matrices | None, scale_tril: ArrayLike | None, precision: ArrayLike | None
) -> tuple[str, Matrices]:
    if (cov is None) + (scale_tril is None) + (precision is None) != 2:
        raise ValueError("give exactly one of cov, scale_tril and precision")
    if cov is not None:
        return "cov", cov
    return ("scale_tril", scale_tril) if precision is None else ("precision", precision)
