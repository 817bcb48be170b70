"""On which device, and in which precision, work is done and results are handed back."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from mvn_jax._runtime.modes import cast
from mvn_jax._runtime.types import Array, PyTree
from mvn_jax._runtime.values import read_only

Device = Any  # `jax.Device`, which type checkers do not take for a type


def host_device() -> Device:
    """The CPU, or the default device if JAX was told to use no CPU."""
    platforms = jax.config.values["jax_platforms"]
    has_cpu = not platforms or "cpu" in platforms
    return jax.local_devices(backend="cpu" if has_cpu else None)[0]


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Compute on known arrays now, apart from any transformation and any mesh of the caller."""
    with jax.core.eval_context():
        no_mesh: contextlib.AbstractContextManager[None]
        try:
            no_mesh = jax.set_mesh(None)
        except ValueError:  # JAX refuses that under a named axis, as in `shard_map`
            no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
        with no_mesh:
            yield


@contextlib.contextmanager
def eagerly(device: Device) -> Iterator[None]:
    """Compute at once on this device, in whatever precision the arrays have, and let NaN pass.

    No float64 JAX array made here may escape: with x64 off, it would be rounded.
    """
    with (
        at_once(),
        jax.enable_x64(True),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


def host_float64() -> contextlib.AbstractContextManager[None]:
    return eagerly(host_device())


def to_host(tree: PyTree) -> PyTree:
    """NumPy arrays, with floats as float64."""
    fetched = jax.tree.map(lambda x: np.array(x) if isinstance(x, jax.Array) else x, tree)
    return cast(fetched, np.float64)


def is_in_host_memory(array: Array) -> bool:
    """Whether NumPy can read all of it in place."""
    if not isinstance(array, jax.Array):
        return True
    platforms = [device.platform for device in array.devices()]
    return platforms == ["cpu"] and array.is_fully_addressable


def precisions(array: jax.Array) -> list[DTypeLike]:
    """In which to fit rows that stay on their devices, one after the other until one is enough."""
    platform = next(iter(array.devices())).platform
    if platform == "cpu" or array.dtype == np.float64:
        return [np.float64]
    return [np.float32] if platform == "tpu" else [np.float32, np.float64]


def with_auto_axes(array: jax.Array) -> jax.Array:
    """The same shards, on a mesh that leaves the placement of all else to the compiler."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    mesh = sharding.mesh
    auto = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))  # type: ignore[union-attr]
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, NamedSharding(auto, sharding.spec), shards
    )


class Home(NamedTuple):
    """The dtype and the devices of a user's JAX array, which results keep."""

    dtype: np.dtype
    device: Device  # one of this process
    sharding: Sharding | None  # None if the array merely lies on the default device

    @classmethod
    def of(cls, array: jax.Array) -> "Home":
        sharding: Sharding = array.sharding
        device = min(sharding.addressable_devices, key=operator.attrgetter("id"))
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh, PartitionSpec())
        default = jax.config.values["jax_default_device"] or jax.local_devices()[0]
        is_placed = array.committed or device != default
        return cls(float_type(array), device, sharding if is_placed else None)


def float_type(*arrays: Array) -> np.dtype:
    """What JAX computes with these in: at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(*arrays, float), np.float32)


def float_type_of(data: object) -> np.dtype:
    """The same for users' data, of which only a JAX array has a say."""
    return float_type(data) if isinstance(data, jax.Array) else float_type()


def send_home(tree: PyTree, home: Home | None) -> PyTree:
    """Host results as the data came: JAX arrays at `home`, or else read-only NumPy arrays."""
    leaves, structure = jax.tree.flatten(tree)
    places = [j for j, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.floating)]
    arrays = [leaves[place] for place in places]
    if home is None:
        arrays = read_only([array[()] for array in arrays])  # without axes, it becomes a scalar
    else:
        with at_once(), jax.default_device(home.device), np.errstate(over="ignore"):
            arrays = jax.device_put(cast(arrays, home.dtype), home.sharding)
    for place, array in zip(places, arrays, strict=True):
        leaves[place] = array
    return jax.tree.unflatten(structure, leaves)
