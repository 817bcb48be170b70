"""Built-in models. Each has a free mean, unless a known `mean` of shape (d,) or (n, d) is given.

The search runs in coordinates scaled to the data; `fit.params` holds the natural parameters that
each docstring names, with `"mean"` where it is free.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mvn_jax._core.charts import Chart
from mvn_jax._core.model import Model, Pilot, Unstructured, chart_of, fixed_mean, starting_gaussian
from mvn_jax._kernels.linalg import cholesky, invert_lower, row_norms, times_transpose
from mvn_jax._kernels.modes import Arguments, namespace
from mvn_jax._types import Array, PyTree

__all__ = [
    "ar1",
    "compound_symmetry",
    "diagonal",
    "factor",
    "graphical",
    "isotropic",
    "unstructured",
]

# A structure maps (params, *constants) to the covariance and the natural parameters.
_Structure = Callable[..., tuple[Array, dict[str, Array]]]


class _Start(NamedTuple):
    params: PyTree
    constants: tuple[Any, ...]
    cov: Array  # roughly that of `params`: it scales the steps of the mean


def _built_in(make: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
    """Keep the call, to pickle the model by, and the labels of any pandas arguments."""

    @functools.wraps(make)
    def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        model = make(*args, **kwargs)
        model.recipe = functools.partial(public, *args, **kwargs)
        model.labels = tuple(
            tuple(axis)
            for value in (*args, *kwargs.values())
            for axis in getattr(value, "axes", ())
        )
        return model

    return public


@_built_in
def unstructured(*, mean: Any = None) -> Model:
    """Any covariance: `"cov"`. This is the default."""
    return Unstructured(_known(mean))


@_built_in
def diagonal(*, mean: Any = None) -> Model:
    """Independent columns: `"variances"`."""

    def start(spread: Array, corr: Array) -> _Start:
        return _Start(0 * spread + 0.5, (spread**2,), namespace(spread).diag(spread**2))

    return _BuiltIn("diagonal", _diagonal, start, mean, well_scaled=True)


def _diagonal(log_ratios: Array, units: Array) -> Any:
    variances = units * jnp.exp(log_ratios)
    return jnp.diag(variances), {"variances": variances}


@_built_in
def isotropic(*, mean: Any = None) -> Model:
    """Independent columns with one `"variance"`."""
    return _one_variance("isotropic", _isotropic, mean, correlated=False)


def _isotropic(params: Array, unit: Array, lags: Array) -> Any:
    variance = unit * jnp.exp(params[0])
    return variance * (lags == 0), {"variance": variance}


@_built_in
def compound_symmetry(*, mean: Any = None) -> Model:
    """One `"variance"`, and one correlation `"rho"` for all pairs of columns."""
    return _one_variance("compound symmetry", _compound_symmetry, mean, correlated=True)


def _compound_symmetry(params: Array, unit: Array, lags: Array) -> Any:
    variance, rho = unit * jnp.exp(params[0]), params[1]
    return variance * jnp.where(lags == 0, 1, rho), {"variance": variance, "rho": rho}


@_built_in
def ar1(*, mean: Any = None) -> Model:
    """One `"variance"`, and correlation `"rho"` to the power |i - j| between columns i and j."""
    return _one_variance("AR(1)", _ar1, mean, correlated=True)


def _ar1(params: Array, unit: Array, lags: Array) -> Any:
    variance, rho = unit * jnp.exp(params[0]), params[1]
    powers = jnp.cumprod(jnp.where(lags[0] == 0, 1, rho))  # unlike rho ** lags, smooth at zero
    return variance * powers[lags], {"variance": variance, "rho": rho}


def _one_variance(name: str, structure: _Structure, mean: Any, correlated: bool) -> Model:
    def start(spread: Array, corr: Array) -> _Start:
        index, unit = np.arange(len(spread)), (spread**2).mean()
        lags = np.abs(index[:, None] - index).astype(np.int32)
        return _Start(np.array([0.5, 0.0][: 1 + correlated]), (unit, lags), unit * (lags == 0))

    return _BuiltIn(name, structure, start, mean, free_variances=False)


@_built_in
def graphical(adjacency: Any, *, mean: Any = None) -> Model:
    """Zeros in the `"precision"` wherever the symmetric boolean `adjacency` (d, d) is False."""
    adjacency = _boolean_matrix(adjacency, "adjacency")
    if not np.array_equal(adjacency, adjacency.T):
        raise ValueError("adjacency must be a symmetric d x d matrix")
    edges = np.nonzero(np.tril(adjacency, -1))

    def start(spread: Array, corr: Array) -> _Start:
        _check_columns("adjacency", adjacency, spread)
        params = (np.full(len(spread), 0.5), np.zeros(len(edges[0])))
        return _Start(params, (spread, edges), namespace(spread).diag(spread**2))

    return _BuiltIn("graphical", _graphical, start, mean)


def _graphical(params: PyTree, spread: Array, edges: Any) -> Any:
    half = jnp.diag(params[0] / 2).at[edges].set(params[1])
    precision = (half + half.T) / jnp.outer(spread, spread)
    return times_transpose(invert_lower(cholesky(precision)).T), {"precision": precision}


@_built_in
def factor(factors: Any, *, mean: Any = None) -> Model:
    """Factor analysis: `"loadings"` (d, k) and `"unique_variances"`.

    A number k gives uncorrelated factors of variance one, rotated to the principal axes of the
    standardized loadings. A boolean (d, k) pattern of free loadings gives correlated factors
    with `"factor_cov"`, each scaled so that its first loading is one.
    """
    if np.ndim(factors) > 0:
        return _confirmatory(_boolean_matrix(factors, "the factor pattern"), mean)
    if not isinstance(factors, int | np.integer) or factors < 1:
        raise ValueError(f"factor takes a positive whole number or a pattern, not {factors!r}")
    k = int(factors)

    def start(spread: Array, corr: Array) -> _Start:
        xp, d = namespace(spread), len(spread)
        if k >= d:
            raise ValueError(f"{k} factors need more than {k} columns, but the data have {d}")
        # Principal axes of the correlations, relative to a guess at the unique variances.
        shrunk = 0.999 * corr + 0.001 * xp.eye(d, dtype=corr.dtype)
        unique = (1 - k / (2 * d)) / row_norms(invert_lower(cholesky(shrunk)).T) ** 2
        unique = unique * xp.maximum(
            1, xp.linalg.eigvalsh(shrunk / xp.sqrt(xp.outer(unique, unique)))[: d - k].mean()
        )
        values, axes = xp.linalg.eigh(shrunk / xp.sqrt(xp.outer(unique, unique)))
        common = xp.maximum(values[::-1][:k] - 1, 0.1)
        unique_spread = spread * xp.sqrt(unique)
        basis = unique_spread[:, None] * axes[:, ::-1] * xp.sqrt(1 + xp.pad(common, (0, d - k)))
        free = np.tril_indices(d, 0, k)  # zeros above the diagonal, in this basis, fix the rotation
        loadings = (xp.eye(d, k, dtype=corr.dtype) * xp.sqrt(common / (1 + common)))[free]
        constants = (basis, np.zeros((d, k), corr.dtype), free, unique_spread)
        return _Start((loadings, np.ones(d)), constants, times_transpose(basis))

    return _BuiltIn(f"{k}-factor", _exploratory_factors, start, mean, well_scaled=True)


def _exploratory_factors(
    params: PyTree, basis: Array, zeros: Array, free: Any, units: Array
) -> Any:
    loadings = basis @ jnp.asarray(zeros).at[free].set(params[0])
    unique = (units * params[1]) ** 2  # a square, so that a variance can come to rest at zero
    cov = times_transpose(loadings) + jnp.diag(unique)
    standardized = loadings / jnp.sqrt(jnp.diag(cov))[:, None]
    axes = jnp.linalg.eigh(standardized.T @ standardized)[1][:, ::-1]
    axes *= jnp.where((standardized @ axes).sum(axis=0) < 0, -1, 1)
    return cov, {"loadings": loadings @ axes, "unique_variances": unique}


def _confirmatory(pattern: np.ndarray, mean: Any) -> Model:
    if not pattern.any(axis=0).all():
        raise ValueError("every factor in the pattern needs at least one free loading")
    k, free, markers = pattern.shape[1], np.nonzero(pattern), pattern.argmax(axis=0)

    def start(spread: Array, corr: Array) -> _Start:
        _check_columns("the factor pattern", pattern, spread)
        xp = namespace(spread)
        # Each factor starts along the first principal axis of its own columns.
        axes = xp.stack(
            [xp.linalg.eigh(corr * np.outer(on, on))[1][:, -1] for on in pattern.T], axis=1
        )
        loadings = 0.6 * axes / xp.abs(axes).max(axis=0)
        params = (loadings[free], np.zeros(k * (k - 1) // 2), np.full(len(spread), 0.7))
        return _Start(params, (spread, free, markers), xp.diag(spread**2))

    return _BuiltIn(f"confirmatory {k}-factor", _confirmatory_factors, start, mean)


def _confirmatory_factors(params: PyTree, spread: Array, free: Any, markers: Array) -> Any:
    k = len(markers)
    loadings = spread[:, None] * jnp.zeros((len(spread), k), spread.dtype).at[free].set(params[0])
    half = (jnp.eye(k, dtype=spread.dtype) / 2).at[np.tril_indices(k, -1)].set(params[1])
    factor_corr, unique = half + half.T, (spread * params[2]) ** 2
    scale = loadings[markers, np.arange(k)]
    return loadings @ factor_corr @ loadings.T + jnp.diag(unique), {
        "loadings": (loadings / scale).at[markers, np.arange(k)].set(1),  # with no rounding
        "factor_cov": factor_corr * jnp.outer(scale, scale),
        "unique_variances": unique,
    }


class _BuiltIn(Model):
    """A covariance structure, with a start from the data's spreads and correlations."""

    def __init__(
        self,
        name: str,
        structure: _Structure,
        start: Callable[[Array, Array], _Start],
        mean: Any,
        free_variances: bool = True,
        well_scaled: bool = False,
    ) -> None:
        self.name, self.known_mean, self.free_variances = name, _known(mean), free_variances
        self._structure, self._start, self._well_scaled = structure, start, well_scaled

    def start(self, pilot: Pilot, init: PyTree) -> tuple[Chart, PyTree]:
        if init is not None:
            pilot = Pilot(*starting_gaussian(init, pilot))
        xp, spread = namespace(pilot.root), row_norms(pilot.root)
        corr = times_transpose(pilot.root / xp.where(spread > 0, spread, 1)[:, None])
        params, constants, cov = self._start(spread, corr)
        if self.known_mean is None:
            mean_basis, centre = cholesky(cov), pilot.mean
        else:
            mean_basis, centre = cov[:, :0], fixed_mean(self.known_mean, pilot)
        both = {"mean": np.zeros(mean_basis.shape[1]), "cov": params}
        arguments = (Partial(self._structure), centre, mean_basis, constants)
        return chart_of(_build, both, spread.dtype, arguments, _report, self._well_scaled)


def _build(
    params: PyTree, structure: _Structure, centre: Array, mean_basis: Array, constants: Any
) -> Any:
    return centre + mean_basis @ params["mean"], structure(params["cov"], *constants)[0]


def _report(
    params: PyTree, structure: _Structure, centre: Array, mean_basis: Array, constants: Any
) -> PyTree:
    natural = structure(params["cov"], *constants)[1]
    return natural | {"mean": centre + mean_basis @ params["mean"]} if mean_basis.size else natural


def _known(mean: Any) -> Array | None:
    if mean is None:
        return None
    mean = np.asarray(mean, np.float64)
    if not np.isfinite(mean).all():
        raise ValueError("the known mean must be finite")
    return mean


def _boolean_matrix(matrix: Any, name: str) -> np.ndarray:
    matrix = np.asarray(matrix)
    if matrix.ndim != 2 or not np.isin(matrix, (0, 1)).all():
        raise ValueError(f"{name} must be a matrix of True and False")
    return matrix.astype(bool)


def _check_columns(name: str, matrix: np.ndarray, spread: Array) -> None:
    if len(matrix) != len(spread):
        raise ValueError(f"{name} has {len(matrix)} rows, but the data have {len(spread)} columns")
