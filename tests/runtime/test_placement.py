import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from tests.support import assert_close

ROWS = sample(40, 2).astype(np.float32)
GAPS = with_gaps(ROWS, 0.1)
NORMAL = mvn.Gaussian([0.0, 0.0], [[1, 0.5], [0.5, 1]])
CALLS = {
    "summarize": (lambda rows: mvn.summarize(rows).mean, ROWS),
    "closed_form": (lambda rows: mvn.closed_form(rows).mean, ROWS),
    "impute": (lambda rows: mvn.impute(rows, NORMAL).sum(axis=0), GAPS),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_constants_works_inside_any_transformation(name):
    call, rows = CALLS[name]
    wanted, constants = call(rows), jnp.asarray(rows)

    def loss(direction):
        return call(constants) @ direction

    assert_close(jax.grad(loss)(jnp.ones(2)), wanted, 1e-5)
    for vmap in (jax.vmap, functools.partial(jax.vmap, axis_name="members")):
        assert_close(vmap(loss)(jnp.eye(2)), wanted, 1e-5)
