import numpy as np
import pandas as pd
import pytest
from sklearn.covariance import EmpiricalCovariance
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax.sklearn import GaussianMLE
from tests.support import assert_close, observed_logpdf

ROWS = sample(100, 3)


def test_passes_the_estimator_checks():
    results = check_estimator(GaussianMLE(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize("centred", [False, True])
def test_agrees_with_empirical_covariance(centred):
    def outputs(estimator):
        estimator.fit(ROWS)
        return (
            estimator.location_,
            estimator.covariance_,
            estimator.precision_,
            estimator.score(2 * ROWS),
            estimator.mahalanobis(2 * ROWS),
            estimator.get_precision(),
            estimator.error_norm(np.eye(3)),
            estimator.error_norm(np.eye(3), "spectral", scaling=False, squared=False),
        )

    ours, theirs = (kind(assume_centered=centred) for kind in (GaussianMLE, EmpiricalCovariance))
    assert_close(outputs(ours), outputs(theirs), 1e-10)


def test_scores_a_regression_on_named_covariates():
    frame = pd.DataFrame(ROWS, columns=list("axb"))
    estimator = GaussianMLE(mvn.models.diagonal(mean=mvn.Linear(["x"], intercept=True))).fit(frame)
    assert estimator.score(frame) * 100 == pytest.approx(estimator.result_.log_likelihood, 1e-12)


def test_scores_only_the_observed_entries():
    rows = with_gaps(ROWS, 0.2)
    estimator = GaussianMLE().fit(rows)
    mean, cov = estimator.location_, estimator.covariance_
    densities, peaks = (
        observed_logpdf(x, mean, cov) for x in (rows, np.where(np.isnan(rows), np.nan, mean))
    )
    assert_close(estimator.score_samples(rows), densities, 1e-12)
    assert_close(estimator.mahalanobis(rows), 2 * (peaks - densities), 1e-12)


def test_a_failed_fit_leaves_the_estimator_unfitted():
    collinear = pd.DataFrame({"x": ROWS[:, 0], "y": 2 * ROWS[:, 0]})
    for estimator in (GaussianMLE(), GaussianMLE().fit(pd.DataFrame(ROWS, columns=list("abc")))):
        with pytest.raises(mvn.NoMaximumError):
            estimator.fit(collinear)
        with pytest.raises(NotFittedError):
            estimator.score(collinear)
        assert vars(estimator) == vars(GaussianMLE())
