"""Meshes that do not suit the hardware."""

import math
from collections.abc import Iterable, Iterator

from shardctl.analysis.axes import holds_copies, is_tensor_axis
from shardctl.analysis.checks.finding import Finding, check, finding
from shardctl.analysis.fix import Fix
from shardctl.analysis.meshes import (
    as_given,
    larger_topologies,
    needs_no_placing,
    with_sizes,
)
from shardctl.analysis.subject import Subject
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.placement import physical_axes, unplaceable_axis
from shardctl.core.topology import Topology
from shardctl.core.units import size
from shardctl.core.wording import listed, plural


@check("unplaceable", "error")
def unplaceable(subject: Subject) -> Iterator[Finding]:
    """JAX cannot lay this mesh on the slice.

    `create_device_mesh` gives each mesh axis, last to first, whole sides of the grid of chips. So
    tensor=2 fails on a v5e-16, which is 4x4. `allow_split_physical_axes` lifts that, at some cost
    in bandwidth.
    """
    dump = subject.dump
    mesh = dump.mesh
    layout = dump.layout
    if dump.topology is None or needs_no_placing(layout, mesh):
        return
    index = unplaceable_axis(dump.topology, [mesh.ici(axis) for axis in mesh.sizes])
    if index is None:
        return
    axis = list(mesh.sizes)[index]
    message = _why_unplaceable(axis, mesh.ici(axis), dump.topology)
    advice = "set allow_split_physical_axes=true"
    fix = Fix().splitting_physical_axes(dump)
    completed = subject.completed(fix) if subject.wants_advice and dump.step else None
    if completed:
        advice = subject.offer(completed)
        fix = completed
    other = subject.best_of(_placeable(subject, subject.neighbours(list(mesh.active))))
    if other:
        advice = f"{subject.offer(other)}; or {advice}"
        fix = other
    yield finding(message, advice, (), layout.mesh_origin, fix=fix)


def _placeable(subject: Subject, meshes: Iterable[Mesh]) -> list[Fix]:
    """The fixes that move to one of these meshes, and need no physical axis split for it."""
    fixes = [subject.on_mesh(mesh) for mesh in meshes]
    return [fix for fix in fixes if fix.layout is None]


def _why_unplaceable(axis: str, wanted: int, topology: Topology) -> str:
    sides = physical_axes(topology)
    products = {1}
    for side in sides:
        products |= {product * side for product in products}
    units = "chips" if topology.chip.devices_per_chip == 1 else "devices"
    grid = "x".join(str(side) for side in sides)
    message = (
        f"JAX cannot place {axis}={wanted} on a {topology.name}: "
        f"its {units} form a {grid} grid, and a mesh axis must take whole sides of it"
    )
    if wanted in products:
        return f"{message} that the axes after it have left"
    return f"{message} ({listed(sorted(products - {1}), 'or')})"


@check("exceeds-memory", "error")
def exceeds_memory(subject: Subject) -> Iterator[Finding]:
    """The parameters and optimizer state alone are over a device's usable memory.

    Gradients and activations come on top, so passing this check does not mean that the job fits:
    `shardctl plan` estimates that.
    """
    dump = subject.dump
    held = dump.bytes_per_device
    if dump.topology is None or held is None:
        return
    memory = dump.topology.chip.memory
    if held <= memory:
        return
    message = (
        f"the state takes {size(held)} per device, "
        f"{size(held - memory)} more than the {size(memory)} usable"
    )
    advice = "shard the largest arrays (`shardctl show --sort bytes`)"
    fix = _room_for_the_state(subject, dump.topology) if subject.wants_advice else None
    if fix and fix.mesh:
        then = size(subject.state_bytes(fix.mesh))
        advice = f"{subject.offer(fix)}: the state then takes {then}"
    yield finding(message, advice, (), dump.layout.mesh_origin, cost=held - memory, fix=fix)


def _room_for_the_state(subject: Subject, topology: Topology) -> Fix | None:
    memory = topology.chip.memory
    copying_axes = [axis for axis in subject.dump.mesh.active if holds_copies(axis)]
    roomy = [
        mesh for mesh in subject.neighbours(copying_axes) if subject.state_bytes(mesh) <= memory
    ]
    fix = subject.best_of(_placeable(subject, roomy))
    if fix:
        return fix
    # A topology on which it launches is better, but there is not always one.
    large_enough = []
    for larger in larger_topologies(subject.dump, topology):
        grown = _grown(subject.dump, larger)
        if grown is None or subject.state_bytes(grown) > memory:
            continue
        fix = Fix(mesh=grown, topology=larger)
        if not subject.faults(fix):
            return fix
        large_enough.append(fix)
    if not large_enough:
        return None
    return subject.best_of(large_enough) or large_enough[0]


def _grown(dump: Dump, topology: Topology) -> Mesh | None:
    """The mesh in which FSDP, or else the largest axis of the weights, takes the new devices."""
    mesh = dump.mesh
    weight_axes = [axis for axis in mesh.sizes if not holds_copies(axis)]
    if not weight_axes:
        return None
    growing = "fsdp" if "fsdp" in weight_axes else max(weight_axes, key=mesh.sizes.__getitem__)
    ici = {axis: mesh.sizes[axis] for axis in weight_axes if axis != growing}
    if "stage" in mesh.sizes:
        ici["stage"] = mesh.sizes["stage"]
    rest, left_over = divmod(topology.slice_devices, math.prod(ici.values()))
    if left_over:
        return None
    ici[growing] = rest
    grown = with_sizes(mesh._replace(across_slices={}), ici, {growing: topology.slices})
    return as_given(dump._replace(topology=topology), grown)


@check("slow-axis", "warning")
def slow_axis(subject: Subject) -> Iterator[Finding]:
    """A tensor axis crosses slices or nodes.

    Tensor parallelism exchanges activations in every layer, and the network between slices is some
    ten times slower than the links within one. An axis counts as a tensor axis by its name: tensor,
    model, tp, mp and the like.
    """
    dump = subject.dump
    mesh = dump.mesh
    slow = _slow_axes(mesh)
    if dump.topology is None or not slow:
        return
    chip = dump.topology.chip
    axis = slow[0]
    message = f"{axis}={mesh.sizes[axis]} spans {plural(mesh.dcn(axis), dump.topology.slice_word)}"
    if chip.network and chip.link:
        message += f", where each device has {chip.network:g} GB/s in place of {chip.link:g} GB/s"
    fast = [other for other in subject.neighbours(slow) if not _slow_axes(other)]
    if fast:
        fix = subject.best_of(_placeable(subject, fast)) or Fix(mesh=fast[0])
        advice = subject.offer(fix)
    else:
        order = sorted(mesh.sizes, key=is_tensor_axis)
        other = as_given(dump, mesh._replace(sizes={name: mesh.sizes[name] for name in order}))
        fix = Fix(mesh=other)
        devices = dump.topology.slice_devices
        advice = f"put {axis} last in the mesh, and keep it within {devices} devices"
    yield finding(message, advice, (), dump.layout.mesh_origin, fix=fix)


def _slow_axes(mesh: Mesh) -> list[str]:
    return [axis for axis in mesh.sizes if is_tensor_axis(axis) and mesh.dcn(axis) > 1]
