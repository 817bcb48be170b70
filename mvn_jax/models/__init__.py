"""Built-in models. `fit.params` holds the parameters that each docstring names.

Each has a free `"mean"`, unless it is given `mean=`: a known one of shape (d,) or (n, d), or a
`Linear` one, which has `"coefficients"`.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from mvn_jax._runtime.types import PyTree
from mvn_jax.models._base import Bound
from mvn_jax.models._built_in import BuiltIn
from mvn_jax.models._confirmatory import Confirmatory
from mvn_jax.models._custom import Model
from mvn_jax.models._factor import Exploratory
from mvn_jax.models._family import Family
from mvn_jax.models._graphical import Graphical
from mvn_jax.models._independent import Independent, Isotropic
from mvn_jax.models._kronecker import Separable
from mvn_jax.models._linear import Linear
from mvn_jax.models._means import Free, Known
from mvn_jax.models._patterns import Pattern
from mvn_jax.models._stationary import AR1, CompoundSymmetry, Toeplitz
from mvn_jax.models._unstructured import Unstructured

__all__ = [
    "ar1",
    "compound_symmetry",
    "diagonal",
    "factor",
    "graphical",
    "isotropic",
    "kronecker",
    "toeplitz",
    "unstructured",
]

_Mean = ArrayLike | Linear | None


def unstructured(*, mean: _Mean = None) -> Model:
    """Any covariance: `"cov"`. This is the default."""
    return _Named(Unstructured(), mean)


def diagonal(*, mean: _Mean = None) -> Model:
    """Independent columns: `"variances"`."""
    return _Named(Independent(), mean)


def isotropic(*, mean: _Mean = None) -> Model:
    """Independent columns with one `"variance"`."""
    return _Named(Isotropic(), mean)


def compound_symmetry(*, mean: _Mean = None, heterogeneous: bool = False) -> Model:
    """One correlation `"rho"`, with one `"variance"` or, if heterogeneous, `"variances"`."""
    return _Named(CompoundSymmetry(bool(heterogeneous)), mean)


def ar1(*, mean: _Mean = None, heterogeneous: bool = False) -> Model:
    """The correlation `"rho"` to the power |i - j|, with a `"variance"` or `"variances"`."""
    return _Named(AR1(bool(heterogeneous)), mean)


def toeplitz(*, mean: _Mean = None, heterogeneous: bool = False) -> Model:
    """A correlation `"rho"` for each lag from 1 on, with a `"variance"` or `"variances"`."""
    return _Named(Toeplitz(bool(heterogeneous)), mean)


def kronecker(p: int, q: int, *, mean: _Mean = None) -> Model:
    """kron(`"left"`, `"right"`), for rows that are p x q matrices. The trace of `"left"` is p."""
    if not all(isinstance(size, int | np.integer) and size > 0 for size in (p, q)):
        raise ValueError(f"kronecker takes two positive whole numbers, not {p!r} and {q!r}")
    return _Named(Separable(int(p), int(q)), mean)


def graphical(adjacency: ArrayLike, *, mean: _Mean = None) -> Model:
    """Zeros in the `"precision"` wherever the symmetric boolean `adjacency` (d, d) is False."""
    pattern = Pattern.given(adjacency, "adjacency", square=True)
    if not np.array_equal(pattern.array, pattern.array.T):
        raise ValueError("adjacency must be a symmetric d x d matrix")
    return _Named(Graphical(pattern), mean)


def factor(
    factors: int | ArrayLike, *, mean: _Mean = None, markers: Sequence[int] | None = None
) -> Model:
    """Factor analysis: `"loadings"` (d, k) and `"unique_variances"`.

    A number k gives uncorrelated factors of variance one, rotated to the principal axes of the
    standardized loadings. A boolean (d, k) pattern of free loadings gives correlated factors
    with `"factor_cov"`, each scaled so that its first loading is one. `markers` chooses another: it
    has a row index of the pattern for each factor.
    """
    if np.ndim(factors) == 0:
        if not isinstance(factors, int | np.integer) or factors < 1:
            raise ValueError(f"factor takes a positive whole number or a pattern, not {factors!r}")
        if markers is not None:
            raise ValueError("markers are for a pattern of loadings, not for a number of factors")
        return _Named(Exploratory(int(factors)), mean)
    pattern = Pattern.given(factors, "the factor pattern")
    if not pattern.array.any(axis=0).all():
        raise ValueError("every factor in the pattern needs at least one free loading")
    marked = None if markers is None else _marked(pattern, markers)
    return _Named(Confirmatory(pattern, marked), mean)


def _marked(pattern: Pattern, markers: Sequence[int]) -> Pattern:
    d, k = pattern.shape
    marked = np.arange(d)[:, None] == np.ravel(markers)
    if marked.shape != (d, k) or not (marked & pattern.array).any(axis=0).all():
        raise ValueError(
            f"markers must give the row index of a free loading for each of the {k} factors, "
            f"not {markers!r}"
        )
    return dataclasses.replace(pattern, bits=marked.tobytes())


class _Named(Model):
    def __init__(self, family: Family, mean: _Mean) -> None:
        self.name, self._family = family.name, family
        self._mean = mean if mean is None or isinstance(mean, Linear) else Known.given(mean)

    def centred(self) -> Model:
        return _Named(self._family, 0.0)

    def bound(self, init: PyTree, dtype: DTypeLike) -> Bound:
        mean = self._mean.bound() if isinstance(self._mean, Linear) else self._mean
        return BuiltIn(mean or Free(), self._family)
