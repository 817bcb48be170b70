"""Pool the moments of two sets of rows in JAX, so that a long stream does not drift.

Late in a stream, a batch moves the moments by less than float32 resolves. So each sum keeps what
its rounding lost, and adds that to the next step (Kahan's compensated sum).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mvn_jax._kernels import roots
from mvn_jax._kernels.reduce import Reduction
from mvn_jax._runtime import control
from mvn_jax._runtime.programs import bounded_jit
from mvn_jax._runtime.types import Array, Matrix, Scalar, Vector


class Running(NamedTuple):
    moments: Reduction
    lost: Reduction  # what rounding has kept out of each of them
    remainder: Matrix  # see `roots.py`
    epsilon: Vector  # of the coarsest type that each column was stored in


@bounded_jit
def merged(first: Running, second: Running, decay: Scalar, forgotten: Scalar) -> Running:
    """The weight of `first` is multiplied by `decay`. `forgotten` is 1 - decay, to more digits."""
    dtype = jnp.result_type(first.moments.root, second.moments.root)
    first, second, decay, forgotten = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype), (first, second, decay, forgotten)
    )
    first = _decayed(first, decay, forgotten)
    heavy, light = control.choose(
        first.moments.n >= second.moments.n, (first, second), (second, first)
    )
    n = heavy.moments.n + light.moments.n
    share = light.moments.n / jnp.where(n == 0, 1, n)
    gap = (light.moments.mean - heavy.moments.mean) + (light.lost.mean - heavy.lost.mean)
    remainder = (1 - share) * heavy.remainder + share * light.remainder
    root_step, remainder = roots.pooling_step(
        heavy.moments.root, light.moments.root, gap, share, remainder
    )
    step = Reduction(
        n=light.moments.n + light.lost.n,
        mean=share * gap,
        root=root_step,
        rows=light.moments.rows + light.lost.rows,
    )
    moments, lost = zip(*map(_add, heavy.moments, heavy.lost, step), strict=True)
    coarser = jnp.maximum(heavy.epsilon * (n > 0), light.epsilon * (share > 0))
    epsilon = jnp.maximum(coarser, jnp.finfo(dtype).eps)
    return Running(Reduction(*moments), Reduction(*lost), remainder, epsilon)


def _decayed(part: Running, decay: Array, forgotten: Array) -> Running:
    moments, lost = part.moments, part.lost
    slightly = _add(moments.n, lost.n, -forgotten * moments.n)
    n, lost_n = control.choose(decay > 0.5, slightly, (decay * moments.n, decay * lost.n))
    is_valid = ((decay >= 0) & (decay < jnp.inf)).astype(n.dtype)
    n *= is_valid / is_valid  # NaN for a traced decay that could not be checked
    return part._replace(
        moments=moments._replace(n=n, rows=moments.rows * (decay > 0)),
        lost=lost._replace(n=lost_n, rows=lost.rows * (decay > 0)),
    )


def _add(total: Array, lost: Array, step: Array) -> tuple[Array, Array]:
    """The new total, and what its rounding lost."""
    step += lost
    new_total = total + step
    return new_total, jax.lax.stop_gradient(step - (new_total - total))
