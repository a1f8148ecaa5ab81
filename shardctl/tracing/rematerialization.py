"""Reads the compiler's warnings of an involuntary full rematerialization."""

import re
from collections.abc import Iterator

from shardctl.checks.compiled import Gathering
from shardctl.core.diagnostics import Origin
from shardctl.core.mesh import Mesh
from shardctl.core.step_cost import SourceLine
from shardctl.hlo import devices, parser
from shardctl.hlo.flow import Flow
from shardctl.hlo.lines import Lines
from shardctl.hlo.parser import Instruction

_WARNING = "involuntary full rematerialization"
_SHARDINGS = re.compile(r"from sharding \{(.*?)\} to \{(.*?)\} (?:efficiently|without)")
_INSTRUCTION = re.compile(r"for HLO operation:? %?(\S+) = (\S+) [\w-]+\((.*)")


def find_rematerializations(log: str, unpartitioned: str | None, mesh: Mesh) -> Iterator[Gathering]:
    """`unpartitioned` is the program just before partitioning, with its global shapes."""
    warnings = [line for line in log.splitlines() if _WARNING in line.lower()]
    if not warnings:
        return
    flow = Flow(parser.parse(unpartitioned or ""))
    lines = Lines(flow.program)
    for warning in warnings:
        shardings = _SHARDINGS.search(warning)
        before = devices.spec_of(shardings[1], mesh) if shardings else None
        after = devices.spec_of(shardings[2], mesh) if shardings else None
        for_one_device = shardings is not None and shardings[2].startswith("maximal")
        gathering = Gathering(before=before, after=after, for_one_device=for_one_device)

        quoted = _INSTRUCTION.search(warning)
        if quoted is not None:
            instruction = Instruction(quoted[1], type=quoted[2], opcode="", rest=quoted[3])
            gathering = _identify_array(gathering, instruction, flow, mesh)
            gathering = gathering._replace(origins=_origins(lines.source(instruction)))
        yield gathering


def _identify_array(gathering: Gathering, quoted: Instruction, flow: Flow, mesh: Mesh) -> Gathering:
    """The warning quotes the type of one shard."""
    whole = flow.instructions.get(quoted.name)
    array = parser.array_of((whole or quoted).type)
    if array is None:
        return gathering
    dtype, shape = array
    if whole is None:
        if gathering.before is None:
            return gathering
        spec = [*gathering.before, *[()] * len(shape)]
        shape = tuple(size * mesh.ways(axes) for size, axes in zip(shape, spec, strict=False))
    name = quoted.operation.replace("\\", "").rpartition("/")[2]
    return gathering._replace(name=name, dtype=dtype, shape=shape)


def _origins(source: SourceLine) -> tuple[Origin, ...]:
    return tuple(place for place in (source.called_from, source.at) if place is not None)
