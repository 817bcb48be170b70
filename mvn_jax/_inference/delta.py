"""What `standard_errors` returns, and the delta method for any function of the parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mvn_jax._display import error_table
from mvn_jax._kernels import linalg, rounding
from mvn_jax._results import Comparison, Fit
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import cast, is_single, namespace, plain_rules
from mvn_jax._runtime.programs import on_host
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import Local, flatten, unflatten
from mvn_jax._solve.spread import pulled_back
from mvn_jax.models._base import Bound

Function = Callable[[PyTree], PyTree]


class Uncertainty(NamedTuple):
    model: Bound
    local: Local
    # Steps whose outer products add up to the covariance of the estimates, or their diagonal.
    steps: Float[Array, "*k size"]


class Linearized(NamedTuple):
    """A function of the parameters. Its m values have the covariance `changes @ changes.T`."""

    values: PyTree
    changes: Float[Array, "m k"]
    undefined: Array  # for each value, whether it depends on a parameter that has no error


class StandardErrors(NamedTuple):
    """In the shapes of the fit's `mean`, `cov` and `params`. `print` adds intervals and tests.

    Each method takes a function of `fit.params`, which is written in `jax.numpy`. What depends on
    a parameter whose error is NaN is NaN too.
    """

    mean: Array
    cov: Array | None  # None for a structure of more than 2,000 columns
    params: PyTree
    fit: Fit
    uncertainty: Uncertainty

    def of(self, function: Function) -> PyTree:
        """The standard errors of `function(fit.params)`, in its shape."""
        return self._home(self._derived(_spread, function))

    def covariance(self, function: Function) -> Float[Array, "m m"]:
        """The covariance of the m values of `function(fit.params)`, taken as one vector."""
        return self._home(self._derived(_covariance, function))

    def test(self, function: Function) -> Comparison:
        """The Wald test that all values of `function(fit.params)` are zero.

        >>> import mvn_jax as mvn
        >>> rows = [[0.0], [0.0], [4.0], [4.0]]
        >>> print(mvn.standard_errors(rows, mvn.fit(rows)).test(lambda p: p["mean"] - 1))
        chi-square 1.000 on 1 degrees of freedom, p = 0.317
        """
        statistic, undefined = self._derived(_wald, function)
        df = undefined.size
        if namespace(statistic) is jnp:
            return Comparison(statistic, df, jax.scipy.stats.chi2.sf(statistic, df))
        if undefined.any():
            raise ValueError(
                f"value {np.argmax(undefined)} of the function cannot be tested: it is not finite, "
                "or depends on a parameter that has no standard error, as at a boundary"
            )
        if np.isnan(statistic):
            raise ValueError(
                f"the {df} values of the function have a singular covariance: one is fixed by the "
                "model or follows from the others, or a sandwich has too few rows. Test fewer"
            )
        return Comparison.of(statistic / 2, df)

    def _derived(self, result: Callable[[Linearized], PyTree], function: Function) -> PyTree:
        @on_host
        @plain_rules
        def derive(params: PyTree, errors: PyTree, uncertainty: Uncertainty) -> PyTree:
            return result(_linearized(function, params, errors, uncertainty))

        return derive(self.fit.params, self.params, self.uncertainty)

    def _home(self, results: PyTree) -> PyTree:
        if namespace(results) is jnp:
            return results
        home = placement.Home.of(self.mean) if isinstance(self.mean, jax.Array) else None
        return placement.send_home(results, home)

    def __repr__(self) -> str:
        if not is_single(self, self.fit.status):
            return f"StandardErrors(params={self.params!r}, ...)"
        return error_table.errors_text(self.fit, self.params)


def _linearized(
    function: Function, params: PyTree, errors: PyTree, uncertainty: Uncertainty
) -> Linearized:
    def as_arrays(params: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, function(params))

    model, local, steps = uncertainty
    values, pull_back = jax.vjp(as_arrays, jax.tree.map(jnp.asarray, params))
    flat = flatten(values)
    units = jnp.eye(flat.size, dtype=flat.dtype)
    slopes = jax.vmap(lambda unit: pull_back(unflatten(unit, values))[0])(units)
    in_steps = jnp.asarray(pulled_back(model, local, cast(slopes, local.origin().dtype)))
    changes = in_steps * steps if steps.ndim == 1 else in_steps @ steps.T
    is_involved = jax.vmap(flatten)(slopes) != 0
    return Linearized(values, changes, (is_involved & jnp.isnan(flatten(errors))).any(axis=1))


def _spread(line: Linearized) -> PyTree:
    return unflatten(jnp.where(line.undefined, jnp.nan, _norms(line.changes)), line.values)


def _covariance(line: Linearized) -> Float[Array, "m m"]:
    undefined = line.undefined[:, None] | line.undefined
    return jnp.where(undefined, jnp.nan, line.changes @ line.changes.T)


def _wald(line: Linearized) -> tuple[Scalar, Array]:
    """v^T C^-1 v, or NaN if C is singular; and which values are undefined."""
    values, (count, steps) = flatten(line.values), line.changes.shape
    if not count:
        raise ValueError("the function gives no values to test")
    spread = _norms(line.changes)
    standardized = jnp.pad(line.changes / spread[:, None], [(0, 0), (0, max(count - steps, 0))])
    root = linalg.triangular_root(standardized.T)  # of the values' correlations
    statistic = (linalg.whiten(root, values / spread) ** 2).sum()
    is_regular = linalg.diagonal(root).min() > rounding.epsilon(root.dtype) ** 0.5
    undefined = line.undefined | ~jnp.isfinite(values + spread)
    return jnp.where(is_regular & ~undefined.any(), statistic, jnp.nan), undefined


def _norms(changes: Float[Array, "m k"]) -> Float[Array, " m"]:
    """Of rows whose squares may overflow."""
    largest = jnp.abs(changes).max(axis=1, keepdims=True)
    return largest[:, 0] * linalg.row_norms(changes / jnp.where(largest > 0, largest, 1))
