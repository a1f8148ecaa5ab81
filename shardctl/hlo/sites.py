"""Finds each collective in a compiled program, and how often a step runs it."""

from collections.abc import Iterator
from typing import NamedTuple

from shardctl.hlo import loops
from shardctl.hlo.flow import Flow, called_by
from shardctl.hlo.parser import Instruction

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


def find(flow: Flow) -> list[Site]:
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
            length = loops.length(flow, instruction)
            if length is None:
                inner_exact = False
            else:
                inner_trips *= length
        for called in called_by(instruction):
            yield from _sites_in(flow, called, (*callers, instruction), inner_trips, inner_exact)
