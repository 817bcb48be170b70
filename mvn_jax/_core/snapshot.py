"""A user's function as it is now, for use as a static argument of `jit`."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import PyTree


class Snapshot:
    """Traces `function(params)` once, in float64. Call it with `params` and then its `constants`.

    As a static argument the function itself would be cached by identity, and go on using the
    covariates that it first saw. Snapshots are equal if their programs are, and the arrays that
    the function reads become arguments.
    """

    @plain_rules
    def __init__(self, function: Callable[[PyTree], Any], params: PyTree) -> None:
        self._recipe = (function, params)
        with jax.enable_x64(True):
            traced, shapes = jax.make_jaxpr(lambda params: function(params), return_shape=True)(
                params
            )
            self._jaxpr, self._outputs = traced.jaxpr, jax.tree.structure(shapes)
            self.constants = tuple(np.array(constant) for constant in traced.consts)
            program = jax.jit(lambda *arguments: self(*arguments)).lower(params, *self.constants)
        self._key = (self._outputs, hashlib.sha256(program.as_text().encode()).digest())

    def __call__(self, params: PyTree, *constants: Any) -> Any:
        results = jax.core.eval_jaxpr(self._jaxpr, constants, *jax.tree.leaves(params))
        return jax.tree.unflatten(self._outputs, results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, self._recipe
