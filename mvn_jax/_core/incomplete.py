"""The likelihood of rows with gaps: each contributes the density of its observed entries.

A gap is filled by its conditional mean, and the row is whitened as usual. By Fisher's identity
the gradient is that of complete data with the expected moments E[z] and E[z z^T].
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._core.formula import log_density, log_det_cov
from mvn_jax._kernels.distances import whitened_change
from mvn_jax._kernels.linalg import invert_lower
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """Blocks of rows with about as many gaps each, which lets them share one compiled shape.

    `listed` names each row's missing columns or, if those are the majority, its observed ones.
    A short list is padded with d + (its position), and a short block with rows of weight zero.
    The rows come last, so that every operation runs along them.
    """

    values: Array  # (blocks, d, rows), NaN in the gaps
    weights: Array  # (blocks, rows)
    listed: Array  # (blocks, width, rows)
    origins: Array | None  # (blocks, rows): the place of each row in the data, for its own mean
    used_blocks: Array
    lists_observed: bool = dataclasses.field(metadata={"static": True})


class Rows(NamedTuple):
    """Prepared rows, which may have gaps or a mean of their own. It grows with the data."""

    groups: tuple[Group, ...]
    n: Array  # the total weight
    cells: Array  # the total weight of the observed cells

    def log_likelihood(self, mean: Array, scale_tril: Array) -> Array:
        return _log_likelihood(self, mean, scale_tril)


@jax.custom_jvp
def _log_likelihood(rows: Rows, mean: Array, scale_tril: Array) -> Array:
    return _expected_moments(rows, mean, scale_tril)[0]


@functools.partial(_log_likelihood.defjvp, symbolic_zeros=True)
@plain_rules
def _log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rows, _, scale_tril = primals
    value, total, scatter = _expected_moments(*primals)
    excess = scatter - rows.n * jnp.eye(len(scatter))
    return value, whitened_change(total, excess, invert_lower(scale_tril).T, *tangents[1:])


@jax.jit
@plain_rules
def _expected_moments(rows: Rows, mean: Array, scale_tril: Array) -> tuple[Array, Array, Array]:
    """The log-likelihood, sum w E[z] (row by row if the mean is) and sum w E[z z^T]."""
    d = len(scale_tril)
    whitener = invert_lower(scale_tril).T
    log_det = distance = jnp.zeros(())
    total, scatter = jnp.zeros_like(mean), jnp.zeros_like(scale_tril)
    for group in rows.groups:
        root = scale_tril if group.lists_observed else whitener
        sums, outer, inverses, log_dets = _group_sums(group, mean, root @ root.T)
        outer, uncertainty = root.T @ jnp.stack([outer, inverses]) @ root
        weight = group.weights.sum()
        if group.lists_observed:
            uncertainty = weight * jnp.eye(d) - uncertainty
        else:  # log det S_oo = log det S + log det K_MM
            log_dets += weight * log_det_cov(scale_tril)
        log_det += log_dets
        distance += jnp.trace(outer)
        total += sums @ root
        scatter += outer + uncertainty
    return log_density(rows.cells, log_det, distance), total, scatter


def _group_sums(group: Group, mean: Array, matrix: Array) -> tuple[Array, ...]:
    """Weighted sums of v, of v v^T, and of the listed submatrices' inverses and log dets.

    Where missing columns are listed, `matrix` is the precision K, and v is the residual with its
    gaps filled. Where observed ones are, it is the covariance S, and v = S_oo^-1 r_o.
    """
    d, (_, width, size) = len(matrix), group.listed.shape
    padded = jnp.eye(d + width).at[:d, :d].set(matrix).ravel()
    lower, upper = np.tril_indices(width)
    unchecked: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    skip_padding: Any = unchecked | {"mode": "drop"}

    def add_block(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        total, outer, inverses, log_dets = sums
        values, weights = group.values[index], group.weights[index]
        origins = None if group.origins is None or mean.ndim == 1 else group.origins[index]
        centre = mean[:, None] if origins is None else mean[origins].T
        v = jnp.where(jnp.isnan(values), 0, values - centre)
        if width:
            listed = group.listed[index].astype(jnp.int32)
            pairs = listed[lower] * (d + width) + listed[upper]
            cells = jnp.where(
                listed < d, listed * size + jnp.arange(size, dtype=jnp.int32), d * size
            )
            right = v if group.lists_observed else -matrix @ v
            right = right.ravel().at[cells].get(fill_value=0, **skip_padding)
            inverse, solution, log_det = _sweep(padded.at[pairs].get(**unchecked), right)
            v = v.ravel().at[cells].set(solution, **skip_padding).reshape(d, size)
            inverses = inverses.at[pairs].add(weights * inverse, **unchecked)
            log_dets += weights @ log_det
        weighted = v * weights
        total = total + v @ weights if origins is None else total.at[origins].add(weighted.T)
        return total, outer + weighted @ v.T, inverses, log_dets

    start = (jnp.zeros_like(mean), jnp.zeros_like(matrix), jnp.zeros_like(padded), jnp.zeros(()))
    total, outer, inverses, log_dets = lax.fori_loop(0, group.used_blocks, add_block, start)
    inverses = inverses.reshape(d + width, d + width)[:d, :d]
    return total, outer, inverses + jnp.tril(inverses, -1).T, log_dets


def _sweep(triangles: Array, right: Array) -> tuple[Array, Array, Array]:
    """A^-1, A^-1 b and log det A by the sweep operator, for positive-definite A.

    A and its inverse are packed lower triangles, (k (k + 1) / 2, batch), and b is (k, batch).
    With the batch last every step is one vector operation, where LAPACK would take one call for
    each small matrix.
    """
    size = len(right)
    lower, upper = np.tril_indices(size)
    place = np.zeros((size, size), np.int32)
    place[lower, upper] = place[upper, lower] = np.arange(len(lower))

    def pivot_on(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        table, right, log_det = state
        here = (jnp.arange(size) == index)[:, None]
        column = table[jnp.asarray(place)[index]]
        pivot, column = column[index], jnp.where(here, -1, column)
        column, scaled = lax.optimization_barrier((column, column / pivot))
        table = jnp.where(here[lower] | here[upper], 0, table) - column[lower] * scaled[upper]
        return table, jnp.where(here, 0, right) - scaled * right[index], log_det + jnp.log(pivot)

    table, solution, log_det = lax.fori_loop(0, size, pivot_on, (triangles, right, 0 * right[0]))
    return -table, solution, log_det
