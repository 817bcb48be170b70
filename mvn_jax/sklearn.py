"""A scikit-learn estimator. It needs the `sklearn` extra."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import mvn_jax as mvn
from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import FLOAT64_EPSILON, as_numbers
from mvn_jax._data.chunks import Chunk
from mvn_jax._kernels.linalg import invert_lower, times_transpose
from mvn_jax._runtime.extras import require
from mvn_jax._runtime.types import Array, Names

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, DensityMixin  # noqa: E402
from sklearn.utils import Tags  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["GaussianMLE"]


class GaussianMLE(DensityMixin, BaseEstimator):
    """The maximum-likelihood normal distribution, in which NaN or a mask means missing.

    The parameters are those of `mvn_jax.fit`, and `assume_centered` holds the mean at zero. Fitting
    sets `location_`, `covariance_`, `precision_`, `n_iter_`, and `result_`, the `Fit` itself. The
    two matrices are formed on demand; `precision_` is None unless `store_precision`.

    >>> GaussianMLE().fit([[0.0], [4.0]]).mahalanobis([[6.0]]).round(9).tolist()
    [4.0]
    """

    def __init__(
        self,
        model: mvn.Model | None = None,
        *,
        shrinkage: float | str = 0.0,
        assume_centered: bool = False,
        store_precision: bool = True,
        tol: float | None = None,
        max_steps: int | None = None,
        starts: int | None = None,
    ) -> None:
        self.model = model
        self.shrinkage = shrinkage
        self.assume_centered = assume_centered
        self.store_precision = store_precision
        self.tol = tol
        self.max_steps = max_steps
        self.starts = starts

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """If it fails, the estimator is left unfitted."""
        try:
            result = self._fitted(X)
        except BaseException:  # validation has noted the new names already
            for name in ("result_", "n_iter_", "location_", "n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
            raise
        self.result_, self.n_iter_, self.location_ = result, result.steps, result.mean
        return self

    def _fitted(self, X: ArrayLike) -> mvn.Fit:
        rows = self._rows(X, reset=True, ensure_min_samples=2)
        # What validation drops: the names, and the precision that each column was stored in.
        names = getattr(self, "feature_names_in_", None)
        epsilon = np.full(rows.shape[1], FLOAT64_EPSILON)
        if hasattr(X, "dtypes") or isinstance(X, np.ndarray):
            epsilon = np.maximum(epsilon, as_numbers(X, "X").epsilon)
        chunk = Chunk(rows, None, epsilon, None if names is None else tuple(names))
        model = self.model or mvn.models.unstructured()
        model = model.centred() if self.assume_centered else model
        return mvn.fit(
            chunk,
            model,
            shrinkage=self.shrinkage,
            tol=self.tol,
            max_steps=self.max_steps,
            starts=self.starts,
        )

    @property
    def shrinkage_(self) -> float:
        """The strength that was used, as "oas" chose it."""
        return float(self.result_.shrinkage or 0)

    @property
    def covariance_(self) -> np.ndarray:
        return np.asarray(self.result_.cov)

    @property
    def precision_(self) -> np.ndarray | None:
        scale_tril = self.result_.scale_tril
        return _precision(scale_tril) if self.store_precision else None

    def get_precision(self) -> np.ndarray:
        check_is_fitted(self)
        return _precision(self.result_.scale_tril)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log-density of the observed entries of each row."""
        rows, mask = self._observed(X)
        return np.asarray(self.result_.gaussian.logpdf(rows, mask))

    def score(self, X: ArrayLike, y: object = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def mahalanobis(self, X: ArrayLike) -> np.ndarray:
        """The squared Mahalanobis distance of the observed entries of each row."""
        rows, mask = self._observed(X)
        return np.asarray(self.result_.gaussian.mahalanobis(rows, mask))

    def error_norm(
        self,
        comp_cov: ArrayLike,
        norm: str = "frobenius",
        scaling: bool = True,
        squared: bool = True,
    ) -> float:
        """The "frobenius" or "spectral" norm of `comp_cov - covariance_`.

        With `scaling`, its square is divided by the number of columns.
        """
        check_is_fitted(self)
        if norm not in ("frobenius", "spectral"):
            raise NotImplementedError(f"norm must be 'frobenius' or 'spectral', not {norm!r}")
        error = _in_order(comp_cov, self.result_.columns) - self.covariance_
        square = np.linalg.norm(error, 2 if norm == "spectral" else "fro") ** 2
        square /= len(error) if scaling else 1
        return float(square if squared else np.sqrt(square))

    def _observed(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray | None]:
        check_is_fitted(self)
        rows, fit = self._rows(X, reset=False), self.result_
        if fit._slopes is not None:  # as if each row had the average covariates
            mean, names = fit._model.mean, list(self.feature_names_in_)
            places = [names.index(name) for name in mean.names]
            effect = (rows.take(places, axis=1) - mean.centre) @ fit._slopes
            rows = np.delete(rows, places, axis=1) - effect
        observed = ~np.isnan(rows)
        return rows, None if observed.all() else observed

    def _rows(self, X: ArrayLike, **options: bool | int) -> np.ndarray:
        if np.ma.isMaskedArray(X) or isinstance(X, list | tuple):  # validation would drop a mask
            X = as_numbers(X, "X").values
        return validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan", **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _precision(scale_tril: Array) -> np.ndarray:
    return np.asarray(times_transpose(invert_lower(scale_tril).T))


def _in_order(matrix: ArrayLike, columns: Names) -> Array:
    values, names = labels.square_matrix(matrix, "comp_cov")
    for axis in (0, 1):
        values = labels.in_order(values, names, columns, "comp_cov", axis)
    return values
