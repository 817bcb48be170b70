"""On which device, and in which precision, work is done and results are handed back."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mvn_jax._types import PyTree


def worth_sending_to_accelerator(n: int, d: int) -> bool:
    """Whether a GPU would summarize these host rows sooner, transfer and compilation included.

    A value takes about 1 ns to send and d / 400 ns to reduce on a many-core host, and compiling
    takes seconds. TPUs have no float64. These are estimates from data sheets.
    """
    return d >= 1024 and n * d * d >= 2e12 and 8 * n * d < 2**33 and jax.default_backend() == "gpu"


@contextlib.contextmanager
def host_float64() -> Iterator[None]:
    """Compute in float64 on the CPU. No JAX array made here may escape: it would be rounded."""
    platforms = jax.config.values["jax_platforms"]
    device = jax.local_devices(backend="cpu")[0] if not platforms or "cpu" in platforms else None
    with jax.enable_x64(True), jax.default_device(device):
        yield


def to_host(tree: PyTree) -> PyTree:
    """NumPy arrays, with floats as float64."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        return np.array(leaf, np.float64 if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    return jax.tree.map(convert, tree)


class Home(NamedTuple):
    """The dtype and the devices of a user's JAX array, which results keep."""

    dtype: Any
    sharding: Any

    @property
    def device(self) -> Any:
        """One device of this process, or None for the default."""
        return self.sharding and min(
            self.sharding.addressable_devices, key=lambda device: device.id
        )

    @classmethod
    def of(cls, array: jax.Array) -> "Home":
        sharding = array.sharding if array.committed else None
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh, PartitionSpec())
        return cls(jnp.result_type(jnp.result_type(array, float), jnp.float32), sharding)


def send_home(tree: PyTree, home: Home | None) -> PyTree:
    """Host results as the data came: JAX arrays at `home`, or else NumPy."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.floating):
            return leaf
        if home is None:
            return np.asarray(leaf)[()]
        return jax.device_put(
            leaf.astype(home.dtype) if leaf.dtype.kind == "f" else leaf, home.sharding
        )

    return jax.tree.map(convert, tree)
