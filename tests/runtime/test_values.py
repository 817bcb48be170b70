"""Nothing that the caller does to a returned array changes a result."""

import contextlib
import copy
import pickle

import jax
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample

ROWS = sample(30, 3)


def arrays_of(result, *names):
    parts = [result, *(getattr(result, name) for name in names)]
    return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, np.ndarray)]


@pytest.mark.parametrize(
    "passed", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_the_arrays_of_results_are_read_only(passed):
    fit = mvn.fit(ROWS, history=True)
    np.testing.assert_allclose(fit.cov, np.cov(ROWS.T, bias=True), atol=1e-8)  # now it is kept
    arrays = [
        *arrays_of(passed(fit), "mean", "cov", "sd", "corr", "scale_tril"),
        *arrays_of(passed(mvn.verify(ROWS, fit, quick=True))),
        *arrays_of(passed(mvn.summarize(ROWS).merge(mvn.summarize(ROWS)))),
    ]
    assert len(arrays) > 10 and not any(array.flags.writeable for array in arrays)


def test_errors_and_closed_forms_do_not_change_with_what_they_returned():
    errors, estimate = mvn.standard_errors(ROWS, mvn.fit(ROWS)), mvn.closed_form(ROWS)

    def returned():
        of_errors = [errors.mean, errors.cov, errors.params["mean"]]
        return [*of_errors, estimate.mean, estimate.cov, estimate.scale_tril]

    before = copy.deepcopy(returned())
    for array in returned():
        with contextlib.suppress(ValueError):  # it is either read-only or a copy
            array *= 2
    np.testing.assert_equal(returned(), before)


def test_a_summary_does_not_follow_the_moments_that_it_was_made_of():
    mean, cov = np.ones(2), np.eye(2)
    summary = mvn.Summary.from_moments(10, mean, cov)
    mean *= 5
    cov *= 5
    assert (summary.mean.tolist(), summary.cov.tolist()) == ([1, 1], [[1, 0], [0, 1]])
