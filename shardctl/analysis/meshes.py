"""Trying a dump on other meshes and topologies, without placing every array each time."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from shardctl.core import frameworks, limits
from shardctl.core.dump import Dump, place
from shardctl.core.mesh import Mesh, MeshPlan, divisors
from shardctl.core.placement import unplaceable_axis
from shardctl.core.topology import Topology, slices_of

_DATA_AXES = {"data", "dp", "ddp", "batch", "replica", "replicas", "replica_dcn", "diloco", "dcn", "slice", "slices"}
_STAGE_AXES = {"stage", "stages", "pipeline", "pp"}
_TENSOR_AXES = {"tensor", "model", "tp", "mp", "mdl", "autoregressive"}


def holds_copies(axis: str) -> bool:
    """Whether weights are meant to be repeated along this axis."""
    return axis.lower() in _DATA_AXES | _STAGE_AXES or axis.lower().startswith(("data_", "batch_"))


def is_tensor_axis(axis: str) -> bool:
    return axis.lower() in _TENSOR_AXES or axis.lower().startswith(("tensor_", "model_"))


def is_placeable(topology: Topology | None, mesh: Mesh) -> bool:
    return topology is None or unplaceable_axis(topology, [mesh.ici(axis) for axis in mesh.sizes]) is None


class Sample:
    """One array of each layout in a dump, and how many it stands for."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        keys = {path: (*a[1:7], a.path_rule, path.partition("/")[0]) for path, a in dump.arrays.items()}
        counts, first = Counter(keys.values()), {key: path for path, key in reversed(keys.items())}
        self.counts = {path: counts[key] for key, path in first.items()}
        self.arrays = [dump.arrays[path] for path in self.counts]

    def on(self, mesh: Mesh) -> Dump:
        return self.dump._replace(mesh=mesh, arrays=place(self.arrays, self.dump.layout, mesh))

    def bytes_per_device(self, placed: Dump, prefix: str = "") -> int:
        return sum(a.device_bytes * self.counts[path] for path, a in placed.arrays.items() if path.startswith(prefix))

    def accepts(self, mesh: Mesh) -> bool:
        """Whether the framework takes this mesh, and every dimension divides on it."""
        if frameworks.refusal(self.dump.layout, mesh, self.dump.mesh):
            return False
        arrays = self.on(mesh).arrays.values()
        return not any(
            size % mesh.ways(axes) for a in arrays for size, axes in zip(a.shape or (), a.spec or (), strict=False)
        )


def with_sizes(mesh: Mesh, ici: Mapping[str, int], dcn: Mapping[str, int]) -> Mesh:
    sizes = {axis: ici.get(axis, 1) * dcn.get(axis, 1) for axis in mesh.sizes}
    return Mesh(sizes, None if mesh.across_slices is None else {axis: size for axis, size in dcn.items() if size > 1})


def neighbours(dump: Dump, givers: Sequence[str]) -> Iterator[Mesh]:
    """Meshes in which one of `givers` hands a factor of its size to another axis; the smallest change first."""
    mesh = dump.mesh
    if not any(axis.lower() in _DATA_AXES for axis in mesh.sizes) and not dump.layout.framework:
        mesh = mesh._replace(sizes={"data": 1, **mesh.sizes})
    weight_axes = [axis for axis in mesh.sizes if axis == "fsdp" or (mesh.sizes[axis] > 1 and not holds_copies(axis))]
    takers = sorted(weight_axes, key=is_tensor_axis) + [
        axis for axis in mesh.sizes if axis.lower() in _DATA_AXES - {"diloco"}
    ]
    moves = [
        (factor, takers.index(taker), giver, taker)
        for giver in givers
        for factor in divisors(mesh.sizes[giver])[1:]
        for taker in takers
        if taker != giver
    ]
    for factor, _, giver, taker in sorted(moves):
        ici, dcn = {axis: mesh.ici(axis) for axis in mesh.sizes}, {axis: mesh.dcn(axis) for axis in mesh.sizes}
        slow = math.gcd(factor, dcn[giver])
        for sizes, share in ((dcn, slow), (ici, factor // slow)):
            sizes[giver], sizes[taker] = sizes[giver] // share, sizes[taker] * share
        yield as_given(dump, with_sizes(mesh, ici, dcn))


def as_given(dump: Dump, mesh: Mesh) -> Mesh:
    """What a mesh becomes when passed as `--mesh`, which cannot say which axes cross slices."""
    if dump.layout.framework == "maxtext" or dump.topology is None:
        return mesh
    return MeshPlan(mesh.sizes).on(dump.topology)


def larger_topologies(topology: Topology) -> Iterator[Topology]:
    """The same chip in larger numbers: bigger slices, then more of the biggest."""
    single = list(slices_of(topology.chip))
    yield from (each for each in single if each.devices > topology.devices)
    for count in (2**power for power in range(1, 13)):
        if topology.devices < single[-1].devices * count <= limits.DEVICES:
            yield single[-1].times(count)


def topology_arguments(topology: Topology) -> str:
    if topology.chip.platform == "gpu":
        return f"-t {topology.devices}x{topology.chip.name}"
    return f"-t {topology.name}" + (f" --slices {topology.slices}" if topology.slices > 1 else "")
