"""Any function of residuals, row by row or summed, in blocks that stay in a core's cache.

A covariance offers one or more `Form`s of itself, and each block takes the first that suits its
gaps. The gradient of a sum is added up in the same pass as its value, so nothing is kept per row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float

from mvn_jax._kernels import control
from mvn_jax._kernels.blocks import map_blocks, over_blocks
from mvn_jax._kernels.modes import namespace, plain_rules
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._types import Array, PyTree, Scalar

_BLOCK_VALUES = 2**15
_FEWEST_ROWS = 32  # fewer would not fill the vector registers, nor pay for adding up a gradient
_MOST_VALUES = 2**23  # unless one row alone takes more


class Form(Protocol):
    @property
    def values_per_row(self) -> int:
        """About how many numbers it holds for each row while it works."""

    def suits(self, missing: Any, observed: Any) -> Any:
        """Whether it can take rows with at most this many missing and observed cells."""


RowFunction = Callable[[Any, Array, Array | None], PyTree]  # of a form, residuals and their mask


class Residuals(NamedTuple):
    """rows - mean - fine, which a pass forms one block at a time."""

    rows: Float[Array, "n d"]
    mean: Float[Array, "*n d"]
    fine: Float[Array, "*n d"] | None = None  # the digits of host values that float32 drops
    weights: Float[Array, " n"] | None = None
    mask: Bool[Array, "n d"] | None = None  # True where observed
    used: Scalar | None = None  # the rows after this many are padding, of weight zero

    def formed(self) -> Array:
        residuals = self.rows - self.mean
        if self.fine is not None:  # without the barrier, XLA would add up the constants first
            residuals = lax.optimization_barrier(residuals) - self.fine
        if self.mask is not None:
            residuals = namespace(self).where(self.mask, residuals, 0)
        return residuals if self.weights is None else without_void_rows(residuals, self.weights)

    def split(self) -> tuple["Residuals", "Residuals"]:
        """The fields with an entry for each row, and the others."""
        own = Residuals(True, self.mean.ndim == 2, np.ndim(self.fine) == 2, True, True, False)  # type: ignore[arg-type]
        pairs = [(x, None) if is_own else (None, x) for x, is_own in zip(self, own, strict=True)]
        per_row, shared = zip(*pairs, strict=True)
        return Residuals(*per_row), Residuals(*shared)


def each_row(function: RowFunction, forms: Sequence[Form], residuals: Residuals) -> PyTree:
    if namespace(forms, residuals) is np:
        return _each_host_row(function, forms, residuals.formed(), residuals.mask)

    def on_block(block: Residuals, shared: Any) -> PyTree:
        forms, block = shared[0], _joined(block, shared[1])
        branches = [
            jax.checkpoint(functools.partial(_apply, function, index), prevent_cse=False)
            for index in range(len(forms))
        ]
        return control.switch(_suitable(forms, block.mask), branches, forms, block)

    per_row, shared = residuals.split()
    return map_blocks(on_block, per_row, (forms, shared), _block_rows(forms))


def total(function: RowFunction, forms: Sequence[Form], residuals: Residuals) -> Array:
    """The sum of `function` over the rows, each counted as often as its weight says."""
    return _total(function, *residuals.split(), tuple(forms))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(function: RowFunction, *arguments: PyTree) -> Array:
    return _value_and_gradient(function, arguments, jax.tree.map(lambda _: None, arguments))[0]


@functools.partial(_total.defjvp, symbolic_zeros=True)
@plain_rules
def _total_jvp(function: RowFunction, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    moving = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    value, gradient = _value_and_gradient(function, primals, moving)
    products = jax.tree.map(lambda g, t: (g * t).sum(dtype=value.dtype), gradient, moving)
    return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))


@plain_rules
def _value_and_gradient(function: RowFunction, arguments: PyTree, moving: PyTree) -> PyTree:
    """The total, and its gradient in those leaves of `arguments` that are not None in `moving`."""

    def on_block(block: Residuals, shared: PyTree, skip: Any) -> PyTree:
        def with_form(index: int, arguments: PyTree) -> PyTree:
            def block_total(moved: PyTree) -> Array:
                own, common, forms = _joined(moved, arguments)
                rows = _joined(own, common)
                if skip is not None:
                    kept = jnp.arange(len(rows.rows)) >= skip
                    rows = rows._replace(
                        weights=kept if rows.weights is None else kept * rows.weights
                    )
                values = _apply(function, index, forms, rows)
                return (values if rows.weights is None else rows.weights * values).sum()

            moved = jax.tree.map(lambda a, t: None if t is None else a, arguments, moving)
            value, (own, *common) = jax.value_and_grad(block_total)(moved)
            return (value, common), own

        forms = shared[1]
        branches = [functools.partial(with_form, index) for index in range(len(forms))]
        return control.switch(_suitable(forms, block.mask), branches, (block, *shared))

    per_row, *shared = arguments
    limit = _block_rows(shared[1])
    (value, common), own = over_blocks(on_block, per_row, shared, limit, shared[0].used)
    return value, (own, *common)


def _apply(function: RowFunction, index: int, forms: Sequence[Form], block: Residuals) -> PyTree:
    return function(forms[index], block.formed(), block.mask)


def _joined(some: PyTree, others: PyTree) -> PyTree:
    """`some`, with what is None in it taken from `others`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, some, others, is_leaf=lambda a: a is None
    )


def _block_rows(forms: Sequence[Form]) -> int:
    sizes = [form.values_per_row for form in forms]
    rows = min(max(_BLOCK_VALUES // sizes[0], _FEWEST_ROWS), max(1, _MOST_VALUES // max(sizes)))
    return 1 << (rows.bit_length() - 1)


def _suitable(forms: Sequence[Form], mask: Any) -> Any:
    """The first form that suits all rows of a block. The last suits any."""
    if len(forms) == 1:
        return 0
    observed = mask.sum(axis=1, dtype=jnp.int32)
    missing = jnp.where(observed > 0, mask.shape[1] - observed, 0)  # empty rows need no work
    most = control.batch_max(jnp.stack([missing.max(initial=0), observed.max(initial=0)]))
    suits = [jnp.asarray(form.suits(*most)) for form in forms[:-1]]
    unsuited = control.batch_max(~jnp.stack([*suits, jnp.asarray(True)]))
    return jnp.argmin(unsuited)


def _each_host_row(
    function: RowFunction, forms: Sequence[Form], residuals: Any, mask: Any
) -> PyTree:
    """NumPy can pick out the rows that suit each form."""
    n, d = residuals.shape
    observed = np.full(n, d) if mask is None else count_by_row(mask)
    left, places, parts = np.ones(n, bool), [], []
    for form in forms:
        taken = left & (form is forms[-1] or form.suits(d - observed, observed))
        left &= ~taken
        members, size = np.flatnonzero(taken), 4 * _block_rows([form])
        for start in range(0, len(members) or (n == 0), size):
            places.append(rows := members[start : start + size])
            parts.append(function(form, residuals[rows], None if mask is None else mask[rows]))
    order = np.empty(n, np.intp)
    order[np.concatenate(places)] = np.arange(n)
    return jax.tree.map(lambda *blocks: np.concatenate(blocks).take(order, axis=0), *parts)


def count_by_row(flags: np.ndarray) -> np.ndarray:
    """Several times faster than `count_nonzero` along short rows."""
    dtype = np.int16 if flags.shape[1] < 2**15 else np.int32
    return np.einsum("ij->i", flags.view(np.uint8), dtype=dtype).astype(np.int64)
