"""What the probe asks of a sharding."""

from typing import Any, NamedTuple

import jax

from . import compat
from .entries import HOST_MEMORY
from .hollow import HollowArray, internal


class Placing(NamedTuple):
    sharding: Any
    committed: bool  # JAX's word for an array that may not move to suit an operation
    is_placed: bool  # the code has chosen its sharding, or it is split


def named(sharding: Any) -> Any:
    """The sharding, if it is a NamedSharding on a mesh that has axes; else None."""
    if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.axis_names:
        return sharding
    return None


def of_array(array: Any) -> Any:
    """None for one that is whole only because nothing has placed it."""
    if isinstance(array, HollowArray) and not array.is_placed:
        return None
    return named(getattr(array, "sharding", None))


def has_devices(sharding: Any) -> bool:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return isinstance(sharding.mesh, jax.sharding.Mesh)
    return isinstance(sharding, jax.sharding.Sharding)


def is_settled(sharding: Any) -> bool:
    """Whether it leaves nothing to the compiler."""
    if named(sharding):
        open_entry = jax.sharding.PartitionSpec.UNCONSTRAINED
        return all(entry is not open_entry for entry in compat.partitions(sharding.spec))
    return isinstance(sharding, jax.sharding.Sharding)


def splits(sharding: Any) -> bool:
    """An axis of size 1 counts, since the dump can be put on another mesh."""
    if isinstance(sharding, jax.sharding.NamedSharding):
        return any(compat.spec_entries(sharding.spec))
    return has_devices(sharding) and not sharding.is_fully_replicated


def is_on_the_host(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == HOST_MEMORY


def matters(sharding: Any) -> bool:
    return splits(sharding) or is_on_the_host(sharding)


def on_the_first_device() -> Any:
    return jax.sharding.SingleDeviceSharding(compat.cpu_devices()[0])


def can_compute_on(sharding: Any) -> bool:
    """A large mesh repeats the CPU's devices, and a real compiler's run nothing."""
    distinct = sharding.device_set
    if named(sharding) and len(distinct) < sharding.mesh.size:
        return False
    return bool(distinct <= set(compat.cpu_devices()))


def by_name(sharding: Any, mesh: Any) -> Any:
    """As a NamedSharding on devices, where the mesh allows it."""
    if mesh is None or (named(sharding) and has_devices(sharding)):
        return sharding
    if named(sharding):
        return jax.sharding.NamedSharding(mesh, sharding.spec)
    if hasattr(sharding, "_hlo_sharding") and len(sharding._device_assignment) == mesh.size:
        parse = internal("sharding_impls").parse_flatten_op_sharding
        (spec,) = parse(sharding._hlo_sharding, mesh)
        if hasattr(spec, "get_partition_spec"):  # in an older JAX
            spec = spec.get_partition_spec()
        return jax.sharding.NamedSharding(mesh, spec, memory_kind=sharding.memory_kind)
    return sharding


def after_device_put(array: Any, destination: Any) -> Placing:
    """`destination` is a sharding, a layout with one, a device, a kind of memory, or None."""
    destination = getattr(destination, "sharding", destination)
    if isinstance(destination, jax.sharding.Sharding):
        return Placing(destination, committed=True, is_placed=True)
    if isinstance(destination, jax.Device):
        return Placing(jax.sharding.SingleDeviceSharding(destination), True, is_placed=False)

    sharding = getattr(array, "sharding", None) or on_the_first_device()
    if destination is None:
        return Placing(sharding, getattr(array, "_committed", False), of_array(array) is not None)
    memory_kind = getattr(destination, "memory_kind", None)
    if memory_kind is None:
        memory_kind = HOST_MEMORY if destination.name == "Host" else "device"
    return Placing(sharding.with_memory_kind(memory_kind), committed=True, is_placed=True)
