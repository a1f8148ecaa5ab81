"""Meshes that do not suit the hardware."""

from collections.abc import Iterator

from shardctl.checks.context import CheckContext
from shardctl.checks.finding import check, finding
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.mesh import Mesh, physical_axes, unplaceable_axis
from shardctl.core.topology import Topology
from shardctl.core.wording import listed, plural
from shardctl.search.meshes import is_tensor_axis, needs_no_placing, requested_mesh


@check("unplaceable", "error")
def unplaceable(context: CheckContext) -> Iterator[Diagnostic]:
    """JAX cannot lay this mesh on the slice.

    `create_device_mesh` gives each mesh axis, last to first, whole sides of the grid of chips. So
    tensor=2 fails on a v5e-16, which is 4x4. `allow_split_physical_axes` lifts that, at some cost
    in bandwidth.
    """
    dump = context.dump
    mesh = dump.mesh
    layout = dump.layout
    if dump.topology is None or needs_no_placing(context.framework, layout, mesh):
        return
    index = unplaceable_axis(dump.topology, [mesh.ici(axis) for axis in mesh.sizes])
    if index is None:
        return
    axis = list(mesh.sizes)[index]
    message = _why_unplaceable(axis, mesh.ici(axis), dump.topology)
    advice = "set allow_split_physical_axes=true"
    fix = Fix(splits_physical_axes=True)
    if context.wants_advice and context.framework.has_train_step:
        completed = context.completed(fix)
        if completed:
            advice = context.offer(completed)
            fix = completed
    other = context.first_that_launches(context.mesh_fixes(context.neighbours(list(mesh.active))))
    if other:
        advice = "; or ".join(dict.fromkeys([context.offer(other), advice]))
        fix = other
    yield finding(message, advice, (), layout.mesh_origin, fix=fix)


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


@check("slow-axis", "warning")
def slow_axis(context: CheckContext) -> Iterator[Diagnostic]:
    """A tensor axis crosses slices or nodes.

    Tensor parallelism exchanges activations in every layer, and the network between slices is some
    ten times slower than the links within one. An axis counts as a tensor axis by its name: tensor,
    model, tp, mp and the like.
    """
    dump = context.dump
    mesh = dump.mesh
    slow = _slow_axes(mesh)
    if dump.topology is None or not slow:
        return
    chip = dump.topology.chip
    axis = slow[0]
    message = f"{axis}={mesh.sizes[axis]} spans {plural(mesh.dcn(axis), dump.topology.slice_word)}"
    if chip.network and chip.link:
        message += f", where each device has {chip.network:g} GB/s in place of {chip.link:g} GB/s"
    fast = [other for other in context.neighbours(slow) if not _slow_axes(other)]
    if fast:
        fixes = context.mesh_fixes(fast)
        fix = context.first_that_clears(fixes, lambda fixed: not _slow_axes(fixed.mesh))
        fix = fix or context.first_that_launches(fixes) or Fix(mesh=fast[0])
        advice = context.offer(fix)
    else:
        order = sorted(mesh.sizes, key=is_tensor_axis)
        reordered = mesh._replace(sizes={name: mesh.sizes[name] for name in order})
        fix = Fix(mesh=requested_mesh(context.launch, reordered))
        devices = dump.topology.slice_devices
        advice = f"put {axis} last in the mesh, and keep it within {devices} devices"
    yield finding(message, advice, (), dump.layout.mesh_origin, fix=fix)


def _slow_axes(mesh: Mesh) -> list[str]:
    return [axis for axis in mesh.sizes if is_tensor_axis(axis) and mesh.dcn(axis) > 1]
