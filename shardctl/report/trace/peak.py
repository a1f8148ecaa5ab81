"""Why is it out of memory? The peak of a traced step, and the largest buffers alive at it."""

from collections.abc import Iterator

from shardctl.core.arrays import PARAMS
from shardctl.core.units import size
from shardctl.hlo.buffers import Buffer
from shardctl.report import memory as bars
from shardctl.report import notation
from shardctl.report.spans import Line, dim, headings, line, table, wrapped
from shardctl.report.trace.places import short
from shardctl.tracing import Trace
from shardctl.tracing.memory import Memory

_MOST_BUFFERS = 5
_LEAST_SHARE = 0.001  # of the peak, for --all to list a buffer
_SAVED = ("saved activation", "offloaded activation")


def text(trace: Trace, memory: Memory, in_full: bool, columns: int) -> Iterator[Line]:
    limit = "for JAX" if trace.limits.share else "usable"
    below = [*bars.on_the_host(memory.host, trace.limits.host), *_estimate(trace, memory)]
    yield from bars.bars(_parts(trace, memory), trace.limits.device, columns, limit, below)
    if not trace.donates:
        note = dim("No argument is donated, so the outputs take memory of their own.")
        yield from wrapped([note], columns)
    if memory.buffers:
        yield []
        yield from _largest(memory, in_full, columns)


def _parts(trace: Trace, memory: Memory) -> list[bars.Part]:
    saved = sum(buffer.bytes for buffer in memory.buffers if buffer.kind in _SAVED)
    parts = [("state and batch" if trace.framework else "arguments", memory.arguments)]
    if saved:
        parts.append(("activations", saved))
    return [*parts, ("all else", max(memory.peak - memory.arguments - saved, 0))]


def _estimate(trace: Trace, memory: Memory) -> list[list[Line]]:
    """One row, or none where the launch is not built in."""
    if trace.estimate is None:
        return []
    estimated = trace.estimate.estimate.peak_bytes
    error = estimated / memory.peak - 1
    remark = f"built in, and {abs(error):.0%} too {'high' if error > 0 else 'low'}"
    if abs(error) < 0.005:
        remark = "built in, and the same"
    return [[line(dim("estimate")), line(dim(size(estimated))), line(dim(remark))]]


def _largest(memory: Memory, in_full: bool, columns: int) -> Iterator[Line]:
    shown = memory.buffers[:_MOST_BUFFERS]
    if in_full:
        shown = [each for each in memory.buffers if each.bytes >= _LEAST_SHARE * memory.peak]
    rows = [headings("at the peak", "")]
    for buffer in shown:
        rows.append([line(size(buffer.bytes)), _description(buffer)])
    return table(rows, "><", columns)


def _description(buffer: Buffer) -> Line:
    name = buffer.name.removeprefix(PARAMS)
    if buffer.kind == "optimizer state" and buffer.name.startswith(PARAMS):
        name = f"of {name}"
    title = line(f"{buffer.kind} {name}".rstrip())
    if buffer.kind == "offloaded activation":
        title = line((f"device copy of offloaded {name or 'activation'}", "warning"))

    shape = notation.shape(buffer.shape)
    if buffer.number > 1:
        shape = f"{buffer.number} of {shape}"
    facts = [shape, short(buffer.source)]
    return line(title, *[dim(f" · {fact}") for fact in facts if fact])
