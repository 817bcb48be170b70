"""A scikit-learn estimator. It needs the `sklearn` extra."""

from typing import Any, Self

import numpy as np

import mvn_jax as mvn
from mvn_jax._data.placement import host_float64
from mvn_jax._extras import require
from mvn_jax._kernels.linalg import invert_lower, times_transpose

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, DensityMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["GaussianMLE"]


class GaussianMLE(DensityMixin, BaseEstimator):
    """The maximum-likelihood normal distribution, in which NaN means missing.

    The parameters are those of `mvn_jax.fit`. Fitting sets `location_`, `covariance_`,
    `precision_`, `n_iter_`, and `result_`, the `Fit` itself.

    >>> GaussianMLE().fit([[0.0], [4.0]]).mahalanobis([[6.0]]).round(9).tolist()
    [4.0]
    """

    def __init__(
        self,
        model: mvn.Model | None = None,
        *,
        tol: float | None = None,
        max_steps: int | None = None,
        starts: int = 1,
    ) -> None:
        self.model = model
        self.tol = tol
        self.max_steps = max_steps
        self.starts = starts

    def fit(self, X: Any, y: Any = None) -> Self:
        rows = self._rows(X, reset=True, ensure_min_samples=2)
        result = mvn.fit(
            rows, self.model, tol=self.tol, max_steps=self.max_steps, starts=self.starts
        )
        self.result_, self.n_iter_ = result, result.steps
        self.location_, self.covariance_ = result.mean, result.cov
        self.precision_ = times_transpose(invert_lower(result.scale_tril).T)
        return self

    def get_precision(self) -> np.ndarray:
        check_is_fitted(self)
        return self.precision_

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of the observed entries of each row."""
        check_is_fitted(self)
        rows = self._rows(X, reset=False)
        observed = ~np.isnan(rows)
        mask = None if observed.all() else observed
        with host_float64():
            return np.array(
                mvn.logpdf(rows, self.location_, scale_tril=self.result_.scale_tril, mask=mask)
            )

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def mahalanobis(self, X: Any) -> np.ndarray:
        """The squared Mahalanobis distance of the observed entries of each row."""
        check_is_fitted(self)
        # A gap filled by its conditional mean adds nothing to the distance.
        filled = mvn.impute(self._rows(X, reset=False), self.result_)
        z = (filled - self.location_) @ invert_lower(self.result_.scale_tril).T
        return np.einsum("ij,ij->i", z, z)

    def _rows(self, X: Any, **options: Any) -> np.ndarray:
        return validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan", **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
