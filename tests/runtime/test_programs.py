import gc

import jax
import numpy as np
import pytest

import mvn_jax as mvn
from mvn_jax._runtime import programs


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def test_only_the_latest_shapes_keep_their_programs(monkeypatch, compilations):
    monkeypatch.setattr(programs, "_MOST_SHAPES", 2)
    double = programs.bounded_jit(lambda rows: 2 * rows)
    before = live_programs()
    for n in (1, 2, 1, 3, 1, 4, 1, 5):
        assert double(np.ones(n, np.float32)).tolist() == [2] * n
    assert len(compilations) == 5
    assert live_programs() == before + 2


CALLS = {
    "closed_form": lambda rows, weights, _: mvn.closed_form(rows, weights=weights),
    "logpdf": lambda rows, _, gaussian: gaussian.logpdf(rows),
    "log_likelihood": lambda rows, weights, gaussian: mvn.log_likelihood(
        rows, gaussian.mean, gaussian.cov, weights=weights
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_number_of_rows_compiles_only_bounded_programs(name, compilations):
    """An eager operation of JAX on the rows would keep its program for good."""
    random = np.random.default_rng(0)
    gaussian = mvn.Gaussian(*jax.device_put((np.zeros(2, np.float32), np.eye(2, dtype=np.float32))))
    for n in (1013, 1019):
        compilations.clear()
        CALLS[name](*jax.device_put((random.random((n, 2)), random.random(n))), gaussian)
    bounded = {"summarize_rows", "_each_row", "_log_likelihood", "_all_valid"}
    assert compilations
    assert {name.removeprefix("jit(").removesuffix(")") for name in compilations} <= bounded


def test_only_the_latest_programs_are_kept():
    negative = programs.program(lambda rows: -rows)
    programs._jitted.cache_clear()
    before = live_programs()
    for n in range(programs._MOST_PROGRAMS + 5):
        negative(np.ones(n, np.float32))
    assert live_programs() == before + programs._MOST_PROGRAMS
