"""The other meshes and topologies that a dump could be on."""

import math
from collections.abc import Iterator, Mapping, Sequence

from shardctl.core import limits
from shardctl.core.dump import Layout
from shardctl.core.framework import Framework, Launch
from shardctl.core.mesh import Mesh, MeshPlan, divisors, unplaceable_axis
from shardctl.core.topology import Topology, slices_of

_DATA_AXES = {
    "data", "dp", "ddp", "batch", "replica", "replicas", "replica_dcn", "diloco", "dcn", "slice",
    "slices",
}  # fmt: skip
_STAGE_AXES = {"stage", "stages", "pipeline", "pp"}
_TENSOR_AXES = {"tensor", "model", "tp", "mp", "mdl", "autoregressive"}


def is_data_axis(axis: str) -> bool:
    return axis.lower() in _DATA_AXES


def holds_copies(axis: str) -> bool:
    """Whether weights are meant to be repeated along this axis."""
    name = axis.lower()
    return name in _DATA_AXES or name in _STAGE_AXES or name.startswith(("data_", "batch_"))


def is_tensor_axis(axis: str) -> bool:
    name = axis.lower()
    return name in _TENSOR_AXES or name.startswith(("tensor_", "model_"))


_MOST_SLICES = 4096


def is_placeable(topology: Topology | None, mesh: Mesh) -> bool:
    if topology is None:
        return True
    return unplaceable_axis(topology, [mesh.ici(axis) for axis in mesh.sizes]) is None


def needs_no_placing(framework: Framework, layout: Layout, mesh: Mesh) -> bool:
    return layout.allow_split_physical_axes or framework.places_mesh_itself(layout, mesh)


def resize_mesh(mesh: Mesh, ici: Mapping[str, int], dcn: Mapping[str, int]) -> Mesh:
    """The same axes in the same order, with other sizes."""
    sizes = {axis: ici.get(axis, 1) * dcn.get(axis, 1) for axis in mesh.sizes}
    if mesh.across_slices is None:
        return Mesh(sizes)
    return Mesh(sizes, {axis: size for axis, size in dcn.items() if size > 1})


def neighbours(launch: Launch, givers: Sequence[str], takers: Sequence[str] = ()) -> Iterator[Mesh]:
    """Meshes in which a giver hands a factor of its size to another axis; small changes first."""
    mesh = launch.dump.mesh
    has_data_axis = any(is_data_axis(axis) for axis in mesh.sizes)
    if not has_data_axis and not launch.framework.has_fixed_axes:
        mesh = mesh._replace(sizes={"data": 1, **mesh.sizes})
    takers = takers or _takers(mesh)
    moves = []
    for giver in givers:
        for factor in divisors(mesh.sizes[giver])[1:]:
            for preference, taker in enumerate(takers):
                if taker != giver:
                    moves.append((factor, preference, giver, taker))
    for factor, _, giver, taker in sorted(moves):
        yield requested_mesh(launch, _moved(mesh, factor, giver, taker))


def _takers(mesh: Mesh) -> list[str]:
    """The axes that may grow, best first: those that split weights, and then those for data."""
    weight_axes = []
    data_axes = []
    for axis, size in mesh.sizes.items():
        if axis == "fsdp" or (size > 1 and not holds_copies(axis)):
            weight_axes.append(axis)
        elif is_data_axis(axis) and axis.lower() != "diloco":  # that one changes the training
            data_axes.append(axis)
    return sorted(weight_axes, key=is_tensor_axis) + data_axes


def _moved(mesh: Mesh, factor: int, giver: str, taker: str) -> Mesh:
    """As much of the factor as possible is taken from what crosses slices."""
    ici = {axis: mesh.ici(axis) for axis in mesh.sizes}
    dcn = {axis: mesh.dcn(axis) for axis in mesh.sizes}
    across = math.gcd(factor, dcn[giver])
    within = factor // across
    dcn[giver] //= across
    dcn[taker] *= across
    ici[giver] //= within
    ici[taker] *= within
    return resize_mesh(mesh, ici, dcn)


def requested_mesh(launch: Launch, mesh: Mesh) -> Mesh:
    """What a mesh becomes when it is asked for. `--mesh` cannot say which axes cross slices."""
    dump, framework = launch
    if dump.topology is None:
        return mesh
    plan = dump.layout.mesh_plan
    if framework.has_mesh_settings and (plan is None or plan.dcn is not None):
        return mesh
    return MeshPlan(mesh.sizes).on(dump.topology)


def larger_topologies(launch: Launch, topology: Topology) -> Iterator[Topology]:
    """The same chip in larger numbers: bigger slices, then more of the biggest."""
    if launch.has_another_kind_of_step:  # it would not hold these arrays there
        return
    single_slices = list(slices_of(topology.chip))
    for single in single_slices:
        if single.devices > topology.devices:
            yield single
    biggest = single_slices[-1]
    count = 2
    while count <= _MOST_SLICES:
        if topology.devices < biggest.devices * count <= limits.DEVICES:
            yield biggest.times(count)
        count *= 2
