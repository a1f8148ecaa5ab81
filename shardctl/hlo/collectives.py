"""The collectives of a compiled program, with its loops multiplied out."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.cost.timing import Clock
from shardctl.hlo import devices, notations, parser, sites
from shardctl.hlo.devices import Reach
from shardctl.hlo.flow import Flow
from shardctl.hlo.lines import Lines, Source
from shardctl.hlo.sites import Site
from shardctl.probe.protocol import Backend

# The attribute that names the devices, up to the next attribute. `device_ids` is a part of it.
_GROUPS = r"((?:replica_groups|source_target_pairs)=.*?)(?:, (?!device_ids)\w+=|$)"
_PATTERNS = {
    "all-gather": "gather",
    "all-reduce": "gather",
    "reduce-scatter": "gather",
    "all-to-all": "shuffle",
    "ragged-all-to-all": "shuffle",
}


class Collective(NamedTuple):
    kind: str
    axes: Axes
    crosses_slices: bool
    source: Source
    # False inside a loop of unknown length, which counts once, and inside a branch, which counts
    # as taken.
    exact: bool
    calls: int = 0
    bytes: int = 0  # of the results on one device, per step
    seconds: float = 0  # modelled, if nothing ran beside it


def per_step(flow: Flow, mesh: Mesh, backend: Backend | None, clock: Clock) -> list[Collective]:
    """One entry per kind, axes and source line, the largest first."""
    lines = Lines(flow.program)
    program_mesh = mesh
    if backend == "tpu":  # its program is that of one slice
        program_mesh = Mesh({axis: mesh.ici(axis) for axis in mesh.sizes})

    @cache  # a program repeats a few groupings, which may list thousands of devices
    def reach_of(attribute: str) -> Reach:
        groups = notations.groups(attribute, program_mesh.devices)
        return devices.reach_of_groups(groups, program_mesh)

    calls: Counter[Collective] = Counter()
    sizes: Counter[Collective] = Counter()
    for site in sites.find(flow):
        if sites.transfer_kind(site.instruction):
            target = site.instruction.attribute(r"_xla_megascale_target=(\S+)") or ""
            reach = devices.reach_of_transfer(target, mesh)
        else:
            reach = reach_of(site.instruction.attribute(_GROUPS) or "")
        if not reach.axes:  # each device is a group of its own, so nothing moves
            continue

        kind, result_type = _kind_and_result(site)
        entry = Collective(
            kind=kind,
            axes=reach.axes,
            crosses_slices=reach.crosses_slices,
            source=_source(flow, lines, site),
            exact=site.exact,
        )
        calls[entry] += site.trips
        sizes[entry] += site.trips * parser.type_bytes(result_type)

    found = []
    for entry, size in sizes.most_common():
        entry = entry._replace(calls=calls[entry], bytes=size)
        found.append(entry._replace(seconds=_seconds(entry, mesh, backend, clock)))
    return found


def _seconds(collective: Collective, mesh: Mesh, backend: Backend | None, clock: Clock) -> float:
    within = math.prod(mesh.ici(axis) for axis in collective.axes)
    across = 1
    if collective.crosses_slices:
        across = math.prod(mesh.dcn(axis) for axis in collective.axes)
        if backend == "tpu" or collective.kind not in _PATTERNS:
            within = 1  # on a TPU, the part within a slice is a collective of its own

    # The model goes by the size of the whole array, and a sum is a scatter and then a gather.
    size = collective.bytes
    if collective.kind == "reduce-scatter":
        size *= within * across
    elif collective.kind == "all-reduce":
        size *= 2
    pattern = _PATTERNS.get(collective.kind, "pass on")
    return sum(clock.transfer(pattern, size, within, across))


def _kind_and_result(site: Site) -> tuple[str, str]:
    """What the collective is, and the type of its result."""
    instruction = site.instruction
    transfer = sites.transfer_kind(instruction)
    if transfer:
        received, *_bookkeeping = parser.members(instruction.type)
        return transfer, received

    kind = instruction.opcode.removesuffix("-start")
    if kind == "all-reduce":
        # A TPU spells a reduce-scatter as a fusion around an all-reduce.
        if site.callers and site.callers[-1].attribute(r"calls=%?(all-reduce-scatter)"):
            return "reduce-scatter", site.callers[-1].type
        return kind, instruction.type

    if instruction.opcode.endswith("-start") and instruction.type.startswith("("):
        _operands, results, *_bookkeeping = parser.members(instruction.type)
        return kind, results
    return kind, instruction.type


def _source(flow: Flow, lines: Lines, site: Site) -> Source:
    """A collective that the compiler has made up has no line, so it takes its operand's."""
    nearby = [site.instruction, *reversed(site.callers)]
    for operand in flow.operands(site.instruction)[:1]:
        nearby += flow.trail(operand)
    for instruction in nearby:
        source = lines.of(instruction)
        if source.is_known:
            return source
    return Source()
