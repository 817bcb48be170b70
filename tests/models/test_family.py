"""A new family needs four methods. Gaps, covariates, `verify` and standard errors then work."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import mvn_jax as mvn
from benchmarks.data import with_gaps
from mvn_jax._runtime.modes import namespace
from mvn_jax.covariance import Dense
from mvn_jax.models import _Named
from mvn_jax.models._family import Family, frame_by_autodiff
from tests.support import assert_close

STEPS = np.minimum.outer(np.arange(1, 5), np.arange(1, 5))


def noisy_walk(steps, logs):
    xp = namespace(steps, logs)
    walk, noise = xp.exp(logs)
    return Dense(walk * steps + noise * xp.eye(len(steps), dtype=logs.dtype))


@dataclasses.dataclass(frozen=True)
class NoisyWalk(Family):
    def start(self, pilot):
        xp = namespace(pilot.spread)
        return xp.log(xp.stack([pilot.spread[0], pilot.spread[0]]) ** 2)

    def covariance(self, d):
        return Partial(noisy_walk, STEPS.astype(np.int8))

    def frame(self, params, marginals):
        return frame_by_autodiff(self.covariance(4), params, 4)

    def estimates(self, params, d):
        return {"variances": namespace(params).exp(params)}, self.covariance(d)(params)


@pytest.mark.slow
def test_a_family_of_four_methods_agrees_with_the_same_model_written_by_hand():
    rows = np.random.default_rng(0).multivariate_normal(np.ones(4), STEPS + 2 * np.eye(4), 300)
    frame = pd.DataFrame(with_gaps(rows, 0.2), columns=list("abcd"))
    fit = mvn.fit(frame, _Named(NoisyWalk(), None))
    errors = mvn.standard_errors(frame, fit)

    by_hand = mvn.Model(
        lambda p: (p["mean"], p["variances"][0] * STEPS + p["variances"][1] * jnp.eye(4)),
        {"mean": np.zeros(4), "variances": np.ones(2)},
    )
    wanted = mvn.fit(frame, by_hand)
    assert_close(fit.params, wanted.params, 1e-8)
    assert_close(errors.params, mvn.standard_errors(frame, wanted).params, 1e-7)
    assert mvn.verify(frame, fit).verdict == "local maximum"
    assert "NoisyWalk" in str(fit) and "variances[1]" in str(errors) and "mean[b]" in str(errors)
