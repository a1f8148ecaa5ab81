"""The collectives of a compiled program, with its loops multiplied out."""

import math
from collections import Counter
from functools import cache

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.core.step_cost import Amount, Collective, Payload, SourceLine
from shardctl.hlo import devices, parser
from shardctl.hlo.devices import GroupAxes
from shardctl.hlo.flow import Flow, Site, walk
from shardctl.hlo.lines import Lines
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


def _is_collective(instruction: Instruction) -> bool:
    is_one = instruction.opcode.removesuffix("-start") in _COLLECTIVES
    return is_one or transfer_kind(instruction) is not None


def find_sites(flow: Flow) -> list[Site]:
    # A TPU repeats one all-gather in each fusion that overlaps it, even inside loops. The copies
    # share a chain and a channel, and the outermost is the real one.
    sites: dict[object, Site] = {}
    found = walk(flow, _is_collective)
    for number, site in enumerate(found):
        key: object = number
        chain = site.instruction.attribute(r'chain_id="?(\d+)')
        if chain:
            key = (chain, site.instruction.attribute(r"channel_id=(\d+)"))
        if key not in sites or site.trips < sites[key].trips:
            sites[key] = site
    return list(sites.values())


# The attribute that names the devices, up to the next attribute. `device_ids` is a part of it.
_GROUPS = r"((?:replica_groups|source_target_pairs)=.*?)(?:, (?!device_ids)\w+=|$)"
_GROUPED = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all")


def find_collectives(
    flow: Flow, mesh: Mesh, backend: Backend | None, batch_axes: Axes
) -> list[Collective]:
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
        # On a TPU, the part within a slice is a collective of its own.
        also_within = backend != "tpu" and kind in _GROUPED
        entry = Collective(
            kind=kind,
            axes=group.axes,
            payload=_payload(kind, group.axes, batch_axes),
            within_slices=also_within or not group.crosses_slices,
            crosses_slices=group.crosses_slices,
            source=_source(flow, lines, site),
            exact=site.exact,
        )
        calls[entry] += site.trips
        sizes[entry] += site.trips * parser.type_bytes(result_type)

    found = []
    for entry, size in sizes.most_common():
        whole = size * _group_size(entry, mesh) if entry.kind == "reduce-scatter" else size
        found.append(entry._replace(size=Amount.fixed(whole), calls=calls[entry], bytes=size))
    return found


def _payload(kind: str, axes: Axes, batch_axes: Axes) -> Payload:
    """FSDP's all-gathers and the sums of gradients can run beside the compute."""
    if not set(axes) <= set(batch_axes):
        return "activations"
    if kind in ("all-reduce", "reduce-scatter"):
        return "gradients"
    return "weights" if kind == "all-gather" else "activations"


def _group_size(collective: Collective, mesh: Mesh) -> int:
    devices = 1
    if collective.within_slices:
        devices *= math.prod(map(mesh.ici, collective.axes))
    if collective.crosses_slices:
        devices *= math.prod(map(mesh.dcn, collective.axes))
    return devices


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


def _source(flow: Flow, lines: Lines, site: Site) -> SourceLine:
    """A collective that the compiler has made up has no line, so it takes its operand's."""
    nearby = [site.instruction, *reversed(site.callers)]
    for operand in flow.operands(site.instruction)[:1]:
        nearby += flow.trail(operand)
    for instruction in nearby:
        source = lines.source(instruction)
        if source.is_known:
            return source
    return SourceLine()
