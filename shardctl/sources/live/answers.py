"""Turns the probe's answers into shardctl's own records, such as a step that was compiled."""

from pathlib import Path
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.chips import CHIPS
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh
from shardctl.core.topology import Topology
from shardctl.core.wording import parse_dtype
from shardctl.probe.protocol import ArrayEntry, Compiling, Depth, Hardware, Place, StepAnswer


def array(entry: ArrayEntry) -> Array:
    """An array with its spec as declared. The caller settles its names."""
    declared = None
    if entry["spec"] is not None:
        declared = tuple(tuple(axes) for axes in entry["spec"])
    return Array(
        path=_printable(entry["path"]),
        shape=tuple(entry["shape"]),
        dtype=parse_dtype(entry["dtype"]),
        declared=declared,
        trainable=entry["trainable"],
        host=entry["host"],
    )


def _printable(path: str) -> str:
    """Masks what cannot be printed, since a dictionary's key can hold control codes."""
    for character in set(path):
        if not character.isprintable():
            path = path.replace(character, "?")
    return path


def origin(place: Place | None) -> Origin | None:
    if place is None:
        return None
    return Origin.in_source(place["file"], place["line"])


_MOST_CPU_DEVICES = 2048  # past this XLA takes them for several processes, and refuses
_CPU_DEVICES_TO_TRACE = 64  # where the CPU compiles nothing, a larger mesh can repeat them


class Reports(NamedTuple):
    """The text of each file of a `Compilation`, or None where the compiler did not write it."""

    program: str | None = None
    scheduled: str | None = None
    memory: str | None = None
    buffers: str | None = None
    lifetimes: str | None = None
    shardings: str | None = None
    log: str | None = None


class RealStep(NamedTuple):
    answer: StepAnswer
    reports: Reports
    topology: Topology
    mesh: Mesh
    framework: str = ""  # whose step it is, if not the user's own
    state: Dump | None = None  # a framework's, which is not among the answer's inputs
    built_in: Launch | None = None  # the same launch as shardctl models it, where it can


def compiling(
    topology: Topology, depth: Depth, mesh: Mesh | None = None, processes: int | None = None
) -> Compiling:
    return Compiling(
        hardware=hardware(topology, mesh, processes),
        depth=depth,
        most_cpu_devices=_MOST_CPU_DEVICES,
    )


def hardware(
    topology: Topology, mesh: Mesh | None = None, processes: int | None = None
) -> Hardware:
    """With one process for each host, unless `processes` says otherwise."""
    if processes is not None and (processes < 1 or topology.devices % processes):
        raise ShardctlError(
            f"{processes} processes cannot share the {topology.devices} devices of {topology}",
            help="give --processes a divisor of that",
        )
    mesh = mesh or Mesh({})
    return Hardware(
        platform=topology.chip.platform,
        chip=topology.chip.name,
        memory=CHIPS[topology.chip.name].memory,
        slice_devices=topology.slice_devices,
        process_devices=topology.devices // processes if processes else topology.host_devices,
        shape=list(topology.shape),
        slices=topology.slices,
        ici=[mesh.ici(axis) for axis in mesh.sizes],
        dcn=[mesh.dcn(axis) for axis in mesh.sizes],
    )


def cpu_devices(topology: Topology, depth: Depth) -> int:
    """Enough for the CPU's compiler to stand in for the real one, where it can."""
    if depth == "lowered" or topology.devices > _MOST_CPU_DEVICES:
        return min(topology.devices, _CPU_DEVICES_TO_TRACE)
    return topology.devices


def reports(answer: StepAnswer) -> Reports:
    compilation = answer["compilation"]
    if compilation is None:
        return Reports()
    return Reports(
        program=_read(compilation["program"]),
        scheduled=_read(compilation["scheduled"]),
        memory=_read(compilation["memory"]),
        buffers=_read(compilation["buffers"]),
        lifetimes=_read(compilation["lifetimes"]),
        shardings=_read(compilation["shardings"]),
        log=_read(compilation["log"]),
    )


def _read(path: str | None) -> str | None:
    if path is None:
        return None
    return Path(path).read_text(errors="replace")
