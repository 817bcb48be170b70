"""The likelihood of rows with gaps: each contributes the density of its observed entries.

A gap is filled by its conditional mean, and the row is whitened as usual. By Fisher's identity
the gradient is that of complete data with the expected moments E[z] and E[z z^T].
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mvn_jax._core.distances import whitened_change
from mvn_jax._core.formula import log_density, log_det_cov
from mvn_jax._core.linalg import Array, full_precision, invert_lower


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """Blocks of rows with about as many gaps each, which lets them share one compiled shape.

    `listed` names each row's missing columns or, if those are the majority, its observed ones.
    A short list is padded with d + (its position), and a short block with rows of weight zero.
    """

    values: Array  # (blocks, rows, d), NaN in the gaps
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
@full_precision
def _log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rows, _, scale_tril = primals
    value, total, scatter = _expected_moments(*primals)
    excess = scatter - rows.n * jnp.eye(len(scatter))
    return value, whitened_change(total, excess, scale_tril, *tangents[1:])


@jax.jit
@full_precision
def _expected_moments(rows: Rows, mean: Array, scale_tril: Array) -> tuple[Array, Array, Array]:
    """The log-likelihood, sum w E[z] (row by row if the mean is) and sum w E[z z^T]."""
    d = len(scale_tril)
    whitener = invert_lower(scale_tril).T
    log_det = distance = 0.0
    total, scatter = jnp.zeros_like(mean), jnp.zeros_like(scale_tril)
    for group in rows.groups:
        root = scale_tril if group.lists_observed else whitener
        sums, outer, inverses, log_dets = _group_sums(group, mean, root)
        total += sums
        weight, uncertainty = group.weights.sum(), root.T @ inverses @ root
        if group.lists_observed:
            uncertainty = weight * jnp.eye(d) - uncertainty
        else:  # log det S_oo = log det S + log det K_mm
            log_dets += weight * log_det_cov(scale_tril)
        log_det += log_dets
        distance += jnp.trace(outer)
        scatter += outer + uncertainty
    return log_density(rows.cells, log_det, distance), total, scatter


def _group_sums(group: Group, mean: Array, root: Array) -> tuple[Array, ...]:
    """Weighted sums of E[z], of E[z] E[z]^T, of the listed submatrices' inverses and log dets.

    The submatrices are of root root^T: the covariance S where observed columns are listed, and
    the precision K where missing ones are.
    """
    d, (_, width, size) = len(root), group.listed.shape
    matrix = root @ root.T
    padded = jnp.eye(d + width).at[:d, :d].set(matrix).ravel()
    unchecked: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

    def add_block(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        total, outer, inverses, log_dets = sums
        values, weights = group.values[index], group.weights[index]
        origins = None if group.origins is None or mean.ndim == 1 else group.origins[index]
        centre = mean if origins is None else mean[origins]
        residual = jnp.where(jnp.isnan(values), 0, values - centre)
        if width:
            listed = group.listed[index].astype(jnp.int32)
            pairs = listed[:, None] * (d + width) + listed
            cells = jnp.where(listed < d, listed + d * jnp.arange(size, dtype=jnp.int32), size * d)
            right = residual if group.lists_observed else residual @ -matrix
            right = right.ravel().at[cells].get(mode="fill", fill_value=0)
            inverse, solution, log_det = _eliminate(padded.at[pairs].get(**unchecked), right)
            # Observed listed: S_oo^-1 r_o, with zeros in the gaps. Else: r with its gaps filled.
            residual = residual.ravel().at[cells].set(solution, mode="drop").reshape(size, d)
            inverses = inverses.at[pairs].add(weights * inverse, **unchecked)
            log_dets += weights @ log_det
        z = residual @ root
        weighted = lax.optimization_barrier(z.T * weights)
        total = (
            total + weighted.sum(axis=1) if origins is None else total.at[origins].add(weighted.T)
        )
        return total, outer + weighted @ z, inverses, log_dets

    start = (jnp.zeros_like(mean), jnp.zeros_like(root), jnp.zeros_like(padded), jnp.zeros(()))
    total, outer, inverses, log_dets = lax.fori_loop(0, group.used_blocks, add_block, start)
    return total, outer, inverses.reshape(d + width, d + width)[:d, :d], log_dets


def _eliminate(matrices: Array, right: Array) -> tuple[Array, Array, Array]:
    """A^-1, A^-1 b and log det A by Gauss-Jordan, for positive-definite A (k, k, batch).

    With the batch last every step is one vector operation, where LAPACK would take one call for
    each small matrix.
    """
    size = len(matrices)

    def pivot_on(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        table, right, log_det = state
        here = (jnp.arange(size) == index)[:, None]
        pivot = table[index, index]
        row = jnp.where(here, 1, table[index]) / pivot
        column = jnp.where(here, -1, table[:, index])
        row, column, ratio = lax.optimization_barrier((row, column, right[index] / pivot))
        table = jnp.where(here | here[:, None], 0, table) - column[:, None] * row
        return table, jnp.where(here, 0, right) - column * ratio, log_det + jnp.log(pivot)

    return lax.fori_loop(0, size, pivot_on, (matrices, right, jnp.zeros_like(right[0])))
