"""The collectives of a compiled program, with its loops multiplied out."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.cost.timing import Clock
from shardctl.hlo import devices, parser
from shardctl.hlo.devices import GroupAxes
from shardctl.hlo.flow import Flow, called_by, trip_count
from shardctl.hlo.lines import Lines, Source
from shardctl.hlo.parser import Instruction
from shardctl.probe.protocol import Backend

_COLLECTIVES = {
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
    "collective-broadcast",
}


class Site(NamedTuple):
    instruction: Instruction
    callers: tuple[Instruction, ...]  # outermost first
    trips: int  # how often a step runs it
    exact: bool  # false inside a branch, or a loop of unknown length


def transfer_kind(instruction: Instruction) -> str | None:
    """The kind of collective that this receives from other slices, if it does.

    A TPU program is one slice's, and what crosses slices is a send and a recv.
    """
    if instruction.opcode != "recv":
        return None
    kind = instruction.attribute(r'_xla_megascale_transfer_type="(\w+)"')
    if kind is None:
        return None
    return kind.replace("ONE_TO_ONE", "collective-permute").replace("_", "-").lower()


def find_sites(flow: Flow) -> list[Site]:
    # A TPU repeats one gather in each fusion that overlaps it, even inside loops. The copies share
    # a chain and a channel, and the outermost is the real one.
    sites: dict[object, Site] = {}
    found = _sites_in(flow, flow.program.entry, callers=(), trips=1, exact=True)
    for number, site in enumerate(found):
        key: object = number
        chain = site.instruction.attribute(r'chain_id="?(\d+)')
        if chain:
            key = (chain, site.instruction.attribute(r"channel_id=(\d+)"))
        if key not in sites or site.trips < sites[key].trips:
            sites[key] = site
    return list(sites.values())


def _sites_in(
    flow: Flow, computation: str, callers: tuple[Instruction, ...], trips: int, exact: bool
) -> Iterator[Site]:
    for instruction in flow.program.computations.get(computation, ()):
        opcode = instruction.opcode
        if opcode.removesuffix("-start") in _COLLECTIVES or transfer_kind(instruction):
            yield Site(instruction, callers, trips, exact)
            continue
        if opcode.endswith(("-done", "-update")):  # what it calls was counted at its start
            continue

        inner_trips = trips
        inner_exact = exact and opcode != "conditional"
        if opcode == "while":
            length = trip_count(flow, instruction)
            if length is None:
                inner_exact = False
            else:
                inner_trips *= length
        for called in called_by(instruction):
            yield from _sites_in(flow, called, (*callers, instruction), inner_trips, inner_exact)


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
    def group_axes(attribute: str) -> GroupAxes:
        groups = devices.groups(attribute, program_mesh.devices)
        return devices.axes_of_groups(groups, program_mesh)

    calls: Counter[Collective] = Counter()
    sizes: Counter[Collective] = Counter()
    for site in find_sites(flow):
        if transfer_kind(site.instruction):
            target = site.instruction.attribute(r"_xla_megascale_target=(\S+)") or ""
            group = devices.axes_of_transfer(target, mesh)
        else:
            group = group_axes(site.instruction.attribute(_GROUPS) or "")
        if not group.axes:  # each device is a group of its own, so nothing moves
            continue

        kind, result_type = _kind_and_result(site)
        entry = Collective(
            kind=kind,
            axes=group.axes,
            crosses_slices=group.crosses_slices,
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
    transfer = transfer_kind(instruction)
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
        source = lines.source(instruction)
        if source.is_known:
            return source
    return Source()
