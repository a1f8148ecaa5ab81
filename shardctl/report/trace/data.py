"""A traced step as JSON, which `diff` reads back."""

from collections.abc import Sequence
from typing import Any

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.hlo.buffers import Buffer
from shardctl.hlo.collectives import Collective
from shardctl.hlo.lines import Source
from shardctl.report import findings as finding_items
from shardctl.tracing import Trace, verdict

_MOST_BUFFERS = 100


def as_json(trace: Trace, findings: Sequence[Diagnostic]) -> dict[str, Any]:
    arrays = trace.dump.arrays
    inputs = {path: _array(arrays[path]) for path in trace.inputs}

    outputs = None
    if trace.backend is not None:
        outputs = {path: _array(array) for path, array in arrays.items() if path not in inputs}

    collectives = None
    if trace.collectives is not None:
        collectives = [_collective(collective) for collective in trace.collectives]

    return {
        "verdict": verdict(trace),
        "model": trace.dump.model,
        "topology": str(trace.topology),
        "mesh": trace.dump.mesh.sizes,
        "jax": trace.jax,
        "backend": trace.backend,
        "findings": finding_items.as_json(findings),
        "inputs": inputs,
        "outputs": outputs,
        "collectives": collectives,
        "memory": _memory(trace),
    }


def _memory(trace: Trace) -> dict[str, Any]:
    memory = trace.memory
    buffers = None
    if memory is not None:
        buffers = [_buffer(buffer) for buffer in memory.buffers[:_MOST_BUFFERS]]
    return {
        "argument_bytes": trace.argument_bytes,
        "peak_bytes": memory.peak if memory else None,
        "usable_bytes": trace.topology.chip.memory,
        "allowed_bytes": trace.limits.device,
        "host_bytes": memory.host if memory else None,
        "usable_host_bytes": trace.limits.host,
        "estimated_peak_bytes": trace.estimate.estimate.peak_bytes if trace.estimate else None,
        "buffers": buffers,
    }


def _array(array: Array) -> dict[str, Any]:
    return {
        "shape": array.shape,
        "dtype": array.dtype,
        "spec": array.spec,
        "shard_shape": array.shard_shape,
        "bytes_per_device": array.bytes_per_device,
    }


def _source(source: Source) -> dict[str, Any]:
    return {
        "at": source.at._asdict() if source.at else None,
        "called_from": source.called_from._asdict() if source.called_from else None,
        "scope": source.scope or None,
    }


def _collective(collective: Collective) -> dict[str, Any]:
    return {
        "kind": collective.kind,
        "axes": collective.axes,
        "crosses_slices": collective.crosses_slices,
        **_source(collective.source),
        "exact": collective.exact,
        "calls": collective.calls,
        "bytes": collective.bytes,
        "seconds": round(collective.seconds, 9),
    }


def _buffer(buffer: Buffer) -> dict[str, Any]:
    return {
        "kind": buffer.kind,
        "name": buffer.name,
        "dtype": buffer.dtype,
        "shape": buffer.shape,
        **_source(buffer.source),
        "count": buffer.number,
        "bytes": buffer.bytes,
    }
