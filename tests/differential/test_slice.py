"""A fixed slice of the differential test. `python -m tests.differential` runs the long form."""

import itertools

import pytest

from tests.differential import routes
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


def test_every_threshold_that_is_lowered_exists():
    assert [
        name for name in [*routes.LOWERED, "by_platform"] if not routes.modules_with(name)
    ] == []
