"""A fixed slice of the differential test. `python -m tests.differential` runs the long form."""

import itertools

import numpy as np
import pytest

import mvn_jax as mvn
from tests.differential import families, fits, routes
from tests.differential.settings import CALLS, draw_setting, run_cases


def first_seed(call, is_eager):
    """Of a small setting; a fit with a model is left to the long form."""
    for seed in itertools.count():
        setting = draw_setting(seed)
        is_small = setting.d <= 9 and setting.route.how != "traced weights"
        is_plain = call != "fit" or setting.subject == "unstructured"
        if (setting.call, setting.route.is_eager) == (call, is_eager) and is_small and is_plain:
            return seed


def assert_right(seed):
    outcomes, errors = run_cases(draw_setting(seed), seed, range(12))
    for error in errors.values():
        raise error
    assert outcomes["right"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_an_eager_route(call):
    assert_right(first_seed(call, is_eager=True))


@pytest.mark.slow
@pytest.mark.parametrize("call", [call for call in CALLS if call != "stream"])
def test_a_traced_route(call):
    assert_right(first_seed(call, is_eager=False))


@pytest.mark.slow
def test_steps_that_are_halved_to_noise_do_not_go_on_for_ever():
    """Near the singular matrix, each step of this fit is taken only after some 50 halvings."""
    seed, case = 85532012, 9
    setting = draw_setting(seed)
    sample = fits.draw_job(np.random.default_rng([seed, case]), setting).sample
    model = families.FAMILIES["kronecker"].model(setting.d, None)
    with routes.kernels(setting.lowered, False):
        fit = mvn.fit(sample.rows, model, mask=sample.mask, starts=1, max_steps=200, throw=False)
    assert fit.status == mvn.Status.NO_MAXIMUM


def test_every_threshold_that_is_lowered_exists():
    assert [
        name for name in [*routes.LOWERED, "by_platform"] if not routes.modules_with(name)
    ] == []
