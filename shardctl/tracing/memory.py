"""A compiled step's memory, against the device's limit and beside the built-in estimate."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardctl.checks import compiled
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.step_cost import LiveBuffer
from shardctl.core.wording import MIB, size
from shardctl.cost.limits import LARGEST_SHARE, SHARE_VARIABLE, Limits
from shardctl.hlo import assignment, buffers
from shardctl.hlo.flow import Flow
from shardctl.sources.live.answers import RealStep

_LEAST_OFFLOAD = MIB  # the compiler keeps a little on the host for itself


class Memory(NamedTuple):
    """Bytes for each device."""

    peak: int
    host: int
    arguments: int  # with the padding that the device's layouts need
    buffers: list[LiveBuffer]  # the largest first; none where the compiler does not say


def read_memory(step: RealStep, flow: Flow | None, arguments: Dump) -> Memory | None:
    reports = step.reports
    backend = step.answer["backend"]
    totals = assignment.totals(reports.memory or "", reports.buffers or "", backend)
    if totals is None:
        return None
    host = totals.host if totals.host >= _LEAST_OFFLOAD else 0
    if flow is None or reports.buffers is None:
        return Memory(totals.device, host, min(arguments.bytes_per_device or 0, totals.device), [])

    lifetimes = reports.lifetimes or reports.buffers  # an older XLA writes both in one file
    peak = assignment.peak(reports.buffers, lifetimes, backend)
    found = buffers.Namer(flow, peak, arguments, step.answer["named_values"]).buffers()
    found += buffers.argument_buffers(arguments)
    found.sort(key=lambda buffer: buffer.bytes, reverse=True)
    return Memory(totals.device, host, peak.arguments, found)


def memory_findings(memory: Memory, step: RealStep, limits: Limits) -> Iterator[Diagnostic]:
    if memory.peak > limits.device:
        advice = _how_to_fit(memory, step, limits)
        yield compiled.exceeds_memory("the step peaks at", memory.peak, limits.device, advice)
    if limits.host and memory.host > limits.host:
        advice = "offload less, or lower the batch"
        yield compiled.exceeds_memory("the host has to hold", memory.host, limits.host, advice)


def _how_to_fit(memory: Memory, step: RealStep, limits: Limits) -> str:
    share = memory.peak / step.topology.chip.memory
    if limits.share and share < LARGEST_SHARE:
        return (
            f"it needs {math.ceil(share * 100)}% of the card, and JAX takes {limits.share:.0%}; "
            f"export {SHARE_VARIABLE}={LARGEST_SHARE}"
        )

    largest = next(iter(memory.buffers), None)
    if largest is not None and largest.kind == "offloaded activation":
        name = largest.name or "that activation"
        return (
            f"the compiler copies {name} on the device although it is offloaded, "
            f"which takes {size(largest.bytes)}; recompute it instead"
        )
    advice = "shard or rematerialize more, or lower the batch"
    if not step.answer["donates"]:
        advice += "; and donate the state"
    if step.built_in is not None:
        advice += "; `shardctl plan --compile` finds a launch that fits"
    return advice
