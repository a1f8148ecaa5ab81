"""A train step as the user's own JAX has lowered it and its compiler has compiled it."""

from pathlib import Path
from typing import NamedTuple

from shardctl.core.chips import CHIPS
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh
from shardctl.core.topology import Topology
from shardctl.probe.protocol import Compiling, Depth, Hardware, StepAnswer

_MOST_CPU_DEVICES = 2048  # past this XLA takes them for several processes, and refuses
_CPU_DEVICES_TO_TRACE = 64  # where the CPU compiles nothing, a larger mesh can repeat them


class Reports(NamedTuple):
    """The text of each file of a `Compilation`, or None where the compiler did not write it."""

    program: str | None = None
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


def compiling(topology: Topology, depth: Depth, mesh: Mesh | None = None) -> Compiling:
    return Compiling(
        hardware=hardware(topology, mesh), depth=depth, most_cpu_devices=_MOST_CPU_DEVICES
    )


def hardware(topology: Topology, mesh: Mesh | None = None) -> Hardware:
    mesh = mesh or Mesh({})
    return Hardware(
        platform=topology.chip.platform,
        chip=topology.chip.name,
        memory=CHIPS[topology.chip.name].memory,
        slice_devices=topology.slice_devices,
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
