"""The ways in which one call can be run, and the thresholds that choose its kernels."""

import contextlib
import dataclasses
import importlib
import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax
from mvn_jax._runtime import programs

# Each of these sizes only chooses between two ways to one number. At these values, small data
# take the way that is meant for large data.
LOWERED = {
    "BLOCK_VALUES": 256, "_VALUES_PER_THREAD": 256, "_SMALL": 0, "_MANY_GAPS": 0,
    "_MOST_VALUES": 2048, "_VECTORIZED_SIZE": 2, "_VECTORIZED_SUBSTITUTION": 2,
    "_FOLDED_VALUES": 64, "_TILED_WIDTH": 16, "_PILOT_SHARE": 4, "_FEW_VALUES": 16,
    "_CACHED_VALUES": 512, "_SWEPT_SIZE": 3, "_LITTLE_WORK": 0, "_STORED_VALUES": 64,
    "_QUICK_PASS": 0, "_LONG_PASS": 64, "_STORED_ROWS": 16, "_PRODUCT_ROWS": 32,
    "_SUMMED_WIDTH": 4, "_STREAMED_VALUES": 1024, "_UNBLOCKED_VALUES": 64, "_FREQUENT": 2,
    "_BLAS_COLUMNS": 4, "_FEW_COLUMNS": 3, "CHUNK_VALUES": 512, "_FEWEST_SAMPLED": 20,
    "_ROWS_FOR_A_PASS": 4, "_VALUES_IN_A_PART": 256, "_FEWEST_PARTS": 1,
    "_FACTORED_RUN": 16,
    "_BLOCK_ROWS_PER_COLUMN": 5, "_FEWEST_REPLACED_ROWS": 8, "_FEWEST_FOR_COPIES": 32,
}  # fmt: skip


def modules_with(name):
    found = pkgutil.walk_packages(mvn_jax.__path__, "mvn_jax.")
    names = [each.name for each in found if not each.name.endswith(("__main__", "sklearn"))]
    return [module for module in map(importlib.import_module, names) if name in vars(module)]


def forget_programs():
    jax.clear_caches()
    programs._jitted.cache_clear()


@contextlib.contextmanager
def kernels(lowered, accelerator):
    """Lower these thresholds, and perhaps run the accelerator's algorithms on this CPU."""
    changes = {name: LOWERED[name] for name in lowered}
    if accelerator:
        changes["by_platform"] = lambda run, rows: run(False)
    with contextlib.ExitStack() as stack:
        if changes:
            forget_programs()
            stack.callback(forget_programs)
        for name, value in changes.items():
            for module in modules_with(name):
                stack.enter_context(mock.patch.object(module, name, value))
        yield


@dataclasses.dataclass(frozen=True)
class Route:
    """`how` is one of `HOWS`. x64 is on if the data are stored as float64."""

    how: str
    dtype: type

    def __str__(self):
        return f"{self.how} {np.dtype(self.dtype)}"

    @property
    def is_eager(self):
        return self.how in ("host", "device")

    def runner(self, call, read=lambda result: result):
        """A function of NumPy arrays by name. It gives what `read` takes from the call's result."""
        run = HOWS[self.how](call, read)

        def with_precision(**arrays):
            stored = {
                name: np.array(array, bool if array.dtype == bool else self.dtype)
                for name, array in arrays.items()
            }
            with jax.enable_x64(self.dtype == np.float64):
                return jax.tree.map(np.asarray, run(stored))

        return with_precision


def host(call, read):
    def run(arrays):
        result = call(**arrays)
        for array in arrays.values():  # the caller reuses its buffers before it reads the result
            array[...] = 0
        return read(result)

    return run


def device(call, read):
    return lambda arrays: read(call(**jax.tree.map(jnp.array, arrays)))


def jit(call, read):
    return jax.jit(lambda arrays: read(call(**arrays)))


def vmap(call, read):
    """The second member of a batch. The first is the case before, which must not leak into it."""
    batched, earlier = jax.jit(jax.vmap(lambda arrays: read(call(**arrays)))), []

    def run(arrays):
        batch = jax.tree.map(lambda *pair: np.stack(pair), (earlier or [arrays])[0], arrays)
        earlier[:] = [arrays]
        return jax.tree.map(lambda both: np.asarray(both)[1], batched(batch))

    return run


def traced_weights(call, read):
    def run(arrays):
        weights = arrays.pop("weights")
        return jax.jit(lambda weights: read(call(weights=weights, **arrays)))(weights)

    return run


HOWS = {"host": host, "device": device, "jit": jit, "vmap": vmap, "traced weights": traced_weights}
