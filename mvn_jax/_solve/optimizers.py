"""The step rules that are this package's own, as optax transformations.

They read the current coordinates, and the step that the loop really took, off their `value_fn`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import LocalLoss, flatten, unflatten

_ANDERSON_MEMORY = 12
_ANDERSON_REACH = 0.5  # beyond the plain step, in any coordinate
_MOST_PAIRS, _FEWEST_PAIRS, _VALUES_IN_PAIRS = 24, 4, 2**18  # of L-BFGS, which reads them each step
_FAR = 0.2  # above this gradient, the curvature changes too fast for L-BFGS to learn it


def scoring() -> optax.GradientTransformationExtraArgs:
    """The natural gradient at the full rate: Fisher scoring, which for rows with gaps is EM."""

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, *, value_fn: LocalLoss, **_: object
    ) -> tuple[PyTree, PyTree]:
        return value_fn.local.natural_step(gradient, 1.0), state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


class _Pairs(NamedTuple):
    """The last steps, and how each changed what the optimizer was given; the newest is last."""

    last: Array
    steps: Array  # (memory, size); zero where there is none
    changes: Array

    @classmethod
    def empty(cls, params: PyTree, memory: int) -> "_Pairs":
        zeros = jnp.zeros_like(flatten(params))
        none = jnp.zeros((memory, len(zeros)), zeros.dtype)
        return cls(zeros, none, none)

    def after(self, step: Array, given: Array, add: Scalar, keep: Scalar) -> "_Pairs":
        """With this step if it is to `add`, scaled so that its change has length one."""
        change = given - self.last
        length = jnp.maximum(linalg.row_norms(change), jnp.finfo(step.dtype).tiny)
        scale = jnp.where(add, 1 / length, 0)

        def appended(old: Array, new: Array) -> Array:
            return jnp.where(keep, jnp.concatenate([old[1:], (new * scale)[None]]), 0)

        return _Pairs(given, appended(self.steps, step), appended(self.changes, change))


def accelerated_scoring() -> optax.GradientTransformationExtraArgs:
    """Anderson acceleration: extrapolate the scoring steps to where they would vanish."""

    def update(
        gradient: PyTree, pairs: _Pairs, params: PyTree = None, *, value_fn: LocalLoss, **_: object
    ) -> tuple[PyTree, _Pairs]:
        plain, step = flatten(value_fn.local.natural_step(gradient, 1.0)), value_fn.last_step
        # A long step changes the local coordinates too much for its history to carry over.
        length = jnp.abs(step).max()
        pairs = pairs.after(step, plain, add=length > 0, keep=length <= 2 * _ANDERSON_REACH)
        identity = jnp.eye(_ANDERSON_MEMORY, dtype=plain.dtype)
        ridge = rounding.epsilon(plain.dtype) ** 0.625 * identity
        root = jnp.linalg.cholesky(pairs.changes @ pairs.changes.T + ridge)
        mix = jax.scipy.linalg.cho_solve((root, True), pairs.changes @ plain)
        jump = -mix @ (pairs.steps + pairs.changes)
        # Where that points uphill the loss curves downward, and the way on is a longer step.
        slope = flatten(gradient)
        onward = jnp.where(step @ slope < 0, 2 * step, 0)
        jump = jnp.where((plain + jump) @ slope < 0, jump, onward)
        taken = plain + jump * _ANDERSON_REACH / jnp.maximum(jnp.abs(jump).max(), _ANDERSON_REACH)
        return unflatten(taken, gradient), pairs

    return optax.GradientTransformationExtraArgs(
        lambda params: _Pairs.empty(params, _ANDERSON_MEMORY), update
    )


def quasi_newton() -> optax.GradientTransformationExtraArgs:
    """Plain gradient steps while the gradient is large, and then L-BFGS.

    It is the compact form of Byrd, Nocedal and Schnabel (1994), a few matrix products, which
    compile several times sooner than the usual recursion. Steps are bounded, because one long one
    can make a variance underflow, from where no gradient leads back.
    """

    def init(params: PyTree) -> _Pairs:
        affordable = _VALUES_IN_PAIRS // flatten(params).size
        return _Pairs.empty(params, min(max(affordable, _FEWEST_PAIRS), _MOST_PAIRS))

    def update(
        tree: PyTree, pairs: _Pairs, params: PyTree = None, *, value_fn: LocalLoss, **_: object
    ) -> tuple[PyTree, _Pairs]:
        gradient, step = flatten(tree), value_fn.last_step
        convex = step @ (gradient - pairs.last) > 0
        near = jnp.abs(gradient).max() <= _FAR
        pairs = pairs.after(step, gradient, add=convex, keep=near)
        steps, changes = pairs.steps, pairs.changes

        products = changes @ steps.T
        curvatures = linalg.diagonal(products)  # the changes have length one
        lower = jnp.tril(products) + jnp.diag(curvatures == 0)
        scale = jnp.where(curvatures[-1] > 0, curvatures[-1], 1)
        inverse = linalg.invert_lower(lower)
        first = (steps @ gradient) @ inverse
        rest = scale * (gradient - first @ changes)
        newton = rest + (inverse @ (curvatures * first - changes @ rest)) @ steps
        # Where the loss curves downward no pair is of use, and the way on is a longer step.
        newton = jnp.where(near & ~convex & (step @ gradient < 0), newton - 2 * step, newton)

        limit = 2 + 2 * linalg.row_norms(gradient)
        newton *= limit / jnp.maximum(linalg.row_norms(newton), limit)
        return unflatten(-jnp.where(newton @ gradient > 0, newton, gradient), tree), pairs

    return optax.GradientTransformationExtraArgs(init, update)
