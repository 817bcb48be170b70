"""Where a climb is, and how far it may go."""

from typing import NamedTuple

import jax
import numpy as np

from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import Flat, Local, unflatten
from mvn_jax._solve.step_rule import Optimizer

RUNNING = -1  # as a status; when the loop returns it, the coordinates have to be made afresh


class History(NamedTuple):
    """An entry for the start and for each step. Under `jit`, NaN pads it to `max_steps + 1`."""

    log_likelihood: Array
    gradient_norm: Array


class Limits(NamedTuple):
    tolerance: Scalar  # negative for the default, which follows rounding
    max_steps: Scalar
    polish: Scalar = False  # go on below the tolerance, as far as rounding allows


class Memory(NamedTuple):
    """What a user's optimizer carries from one set of local coordinates to the next."""

    has_begun: Scalar  # until it has, the state is only a placeholder
    state: PyTree
    travelled: Flat  # the sum of its steps


class Progress(NamedTuple):
    """Where a climb is. The numbers are those of the last point that it accepted."""

    params: PyTree
    value: Scalar  # the negative log-likelihood per row
    gradient_norm: Scalar  # its largest entry
    noise: Scalar
    singularity: Scalar
    tolerance: Scalar
    steps: Scalar
    status: Scalar
    idle: Scalar  # steps in a row that gained nothing
    best_norm: Scalar
    history: History
    memory: Memory | None


def begin(
    params: PyTree, optimizer: Optimizer, local: Local | None, history_length: int
) -> Progress:
    """The progress before the first evaluation."""
    number = jax.tree.leaves(params)[0].dtype.type
    unknown = np.full(history_length, number(np.nan))
    return Progress(
        params,
        value=number(np.nan),
        gradient_norm=number(np.nan),
        noise=number(np.nan),
        singularity=number(np.inf),
        tolerance=number(np.nan),
        steps=np.int32(0),
        status=np.int32(RUNNING),
        idle=np.int32(0),
        best_norm=number(np.inf),
        history=History(unknown, unknown),
        memory=None if local is None or optimizer.is_ours else _blank_memory(optimizer, local),
    )


def _blank_memory(optimizer: Optimizer, local: Local) -> Memory:
    """Of the right shapes. `climb` calls `init`, which would else be a program of its own."""

    def first_state(inputs: PyTree, params: PyTree) -> PyTree:
        return protocol.as_numbers(optimizer.given(inputs).init(params))

    origin = local.origin()
    shapes = jax.eval_shape(first_state, optimizer.inputs, unflatten(origin, local.information))
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return Memory(np.False_, blank, origin)
