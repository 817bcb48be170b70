"""A fit is a value: nothing that happens later changes it, or its model behind its back."""

import copy
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from benchmarks.data import autoregressive
from mvn_jax import models
from tests.support import assert_close, python

ROWS = autoregressive(200, 4, 0.5) + 1
INIT = {"level": 0.0, "variance": 1.0}
DOSE = 2.0


def dosed(params):
    return params["level"] * DOSE, jax.nn.softplus(params["variance"])


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def pickled(fit):
    return pickle.loads(pickle.dumps(fit))


@pytest.mark.parametrize("kind", ["design", "frame", "cells", "known mean"])
def test_the_caller_may_overwrite_what_a_model_was_given(kind):
    given = normal(*{"cells": (200, 4, 2), "known mean": (200, 4)}.get(kind, (200, 2)))
    mean = pd.DataFrame(given, copy=False) if kind == "frame" else given
    model = models.diagonal(mean=mean if kind == "known mean" else mvn.Linear(mean))
    wanted, fit = np.array(mvn.fit(ROWS, model).mean), mvn.fit(ROWS, model)
    given[:] = 0
    np.testing.assert_array_equal(fit.mean, wanted)
    assert mvn.verify(ROWS, fit, quick=True).verdict == "local maximum"


def test_prepared_data_notice_that_their_design_was_overwritten():
    design = normal(200, 2)
    model = models.diagonal(mean=mvn.Linear(design))
    prepared = mvn.prepare(ROWS, model)
    assert mvn.fit(prepared, model).converged
    design *= 2
    with pytest.raises(ValueError, match="prepared for another mean"):
        mvn.fit(prepared, model)


def test_the_numbers_of_a_lambda_survive_pickling():
    fit = mvn.fit(ROWS, mvn.Model(lambda params: dosed(params), INIT))
    loaded = pickled(pickled(fit))
    assert str(loaded) == str(fit)
    assert_close((loaded.mean, loaded.cov, loaded.params), (fit.mean, fit.cov, fit.params), 0)
    for call in (mvn.verify, mvn.standard_errors):
        with pytest.raises(ValueError, match="did not survive pickling"):
            call(ROWS, loaded)
    assert mvn.fit(ROWS, mvn.Model(dosed, INIT), init=loaded).steps == 0
    assert mvn.verify(ROWS, copy.deepcopy(fit), quick=True).verdict == "local maximum"


def test_a_model_that_has_changed_or_gone_says_so(monkeypatch):
    fit = mvn.fit(ROWS, mvn.Model(dosed, INIT))
    stored, unchanged = pickle.dumps(fit), pickled(fit)
    monkeypatch.setattr(sys.modules[__name__], "DOSE", 5.0)
    assert mvn.verify(ROWS, unchanged, quick=True).verdict == "local maximum"
    with pytest.raises(ValueError, match="has changed"):
        mvn.verify(ROWS, pickle.loads(stored))
    monkeypatch.delattr(sys.modules[__name__], "dosed")
    np.testing.assert_array_equal(pickle.loads(stored).mean, fit.mean)
    with pytest.raises(ValueError, match="is gone"):
        mvn.verify(ROWS, pickle.loads(stored))


@pytest.mark.slow
def test_another_process_knows_an_unchanged_model(tmp_path):
    (tmp_path / "fit").write_bytes(pickle.dumps(mvn.fit(ROWS, mvn.Model(dosed, INIT))))
    script = f"""
import pickle, sys, mvn_jax as mvn, {__name__} as here
print(mvn.verify(here.ROWS, pickle.load(open(sys.argv[1], "rb")), quick=True).verdict)
"""
    assert python("-c", script, tmp_path / "fit") == "local maximum\n"


def test_reverse_only_derivatives_are_refused_where_parameters_need_them():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, slope: (2 * x * slope,))
    with pytest.raises(ValueError, match="custom_vjp.*custom_jvp"):
        mvn.fit(ROWS, mvn.Model(lambda p: (p[0], jax.jit(square)(p[1])), np.ones(2)))
    fit = mvn.fit(ROWS, mvn.Model(lambda p: (p[0] * square(jnp.ones(4) * 2), p[1]), np.ones(2)))
    assert fit.params[0] == pytest.approx(ROWS.mean() / 4)
