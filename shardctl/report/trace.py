"""The result of `trace`. The verdict comes first."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardctl.core.arrays import PARAMS, Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes
from shardctl.core.step_cost import Collective, LiveBuffer, SourceLine
from shardctl.core.wording import listed, plural, seconds, size
from shardctl.cost.timing import Timing
from shardctl.inspecting import View
from shardctl.report import notation
from shardctl.report.arrays import Entry, list_entries, wide_table
from shardctl.report.document import (
    Block,
    Document,
    Items,
    Paragraph,
    Row,
    Section,
    Table,
    caveat,
    simple_table,
)
from shardctl.report.findings import finding_item, finding_json, tally
from shardctl.report.spans import Line, dim, line
from shardctl.tracing import Trace, verdict
from shardctl.tracing.memory import Memory

_MOST_ROWS = 10
_BACKENDS = {
    "tpu": "compiled by libtpu",
    "gpu": "compiled by the CUDA plugin",
    "cpu": "compiled for CPU devices",
    None: "not compiled",
}
_ESTIMATE = "The arguments are exact, and the rest is estimated from the CPU compiler's buffers."
_ERRORS = {
    "gpu": "Against the CUDA compiler it has been from 9% too low to 79% too high.",
    "tpu": "Against libtpu it has been 11% off at the median, and at most 10% too low.",
}
_MOST_BUFFERS = 5
_LEAST_SHARE = 0.001  # of the peak, for --all to list a buffer
_SAVED = ("saved activation", "offloaded activation")
_MOST_LINES = 6
_MOST_STORED_BUFFERS = 100


def document(trace: Trace, findings: Sequence[Diagnostic], in_full: bool = False) -> Document:
    """Describe a traced step, with those of its findings that are not ignored."""
    body: list[Section] = [[Paragraph(verdict_line(trace))], header(trace)]
    if trace.memory is not None:
        body.append(list(_peak(trace, trace.memory)))
    if trace.memory is not None and trace.memory.buffers:
        body.append([largest_buffers(trace.memory, in_full)])
    if trace.timing is not None and trace.flops:
        body.append([Paragraph(step_time(trace, trace.timing))])
    if trace.collectives:
        body.append([traffic_by_axis(trace, trace.collectives)])
        by_line = traffic_by_line(trace.collectives, in_full)
        body.append([by_line, caveat(*traffic_caveats(trace, trace.collectives))])
    elif trace.collectives is not None:
        body.append([Paragraph(line("No collectives."))])
    # A framework's state is the business of `show`.
    if trace.dump.arrays and (in_full or not trace.framework):
        body.append(list(_arrays(trace, findings, in_full)))

    body.append([Items([finding_item(finding, None) for finding in findings])])
    counted = tally(findings, "the step", ignored=len(trace.findings) - len(findings))
    return Document("trace", body, [[Paragraph(counted)]])


def verdict_line(trace: Trace) -> Line:
    outcome = verdict(trace)
    limit = size(trace.limits.device)
    if outcome == "fails":
        errors = dict.fromkeys(each.code for each in trace.findings if each.severity == "error")
        if "refused" in errors:
            by = "XLA" if trace.step.xla_complaint else trace.framework or "JAX"
            return line(("It would not launch", "error"), f": {by} refuses it.")
        return line(("The step is at fault", "error"), f": {listed(errors)}.")

    if trace.step.answer["stopped"] and outcome == "lowers":
        return line(("It is unverified", "warning"), ": the trainer stopped before its step.")
    if trace.memory is None:
        arguments = f"the arguments take {size(trace.argument_bytes)} of {limit} per device"
        if outcome == "over":
            return line(("It does not fit", "error"), f": {arguments}.")
        done = "lowers" if trace.framework or trace.backend else "traces"
        return line((f"The step {done}", "good"), f". Its peak is not known; {arguments}.")

    at = "at an estimated" if trace.memory.is_estimate else "at"
    what = trace.memory.during or "the step"
    needs = f"{what} peaks {at} {size(trace.memory.peak)} of {limit} per device"
    if trace.memory.peak <= trace.limits.device < _set_up_bytes(trace):
        set_up = f"the set-up needs {size(_set_up_bytes(trace))} on one device"
        return line(("It does not fit", "error"), f": {set_up}, although {needs}.")
    if trace.memory.is_estimate and any(each.code == "tight-memory" for each in trace.findings):
        return line(("It may not fit", "warning"), f": {needs}.")
    if outcome == "fits" and any(each.code == "unverified" for each in trace.findings):
        return line(("It is unverified", "warning"), f": {needs}.")
    if outcome == "fits":
        return line(("It fits", "good"), f": {needs}.")
    if trace.memory.peak <= trace.limits.device:
        host = f"{size(trace.memory.host)} of {size(trace.limits.host or 0)} per device"
        return line(("It does not fit the host", "error"), f": the step offloads {host}.")
    return line(("It does not fit", "error"), f": {needs}.")


def _set_up_bytes(trace: Trace) -> int:
    return trace.set_up[-1].bytes if trace.set_up else 0


def header(trace: Trace) -> Section:
    # A user's inputs are not all state, and must not be summed up as if they were.
    described = trace.arguments.state if trace.framework else trace.dump._replace(arrays={})
    compiler = _BACKENDS[trace.backend]
    if trace.memory and not trace.memory.is_estimate and not trace.has_compiled_to_the_end:
        compiler += ", up to code generation"
    return notation.header(described, ("jax", line(trace.jax, notation.DOT, compiler)))


def _peak(trace: Trace, memory: Memory) -> Iterator[Block]:
    saved = sum(buffer.bytes for buffer in memory.buffers if buffer.kind in _SAVED)
    parts = {"state and batch" if trace.framework else "arguments": memory.arguments}
    if saved:
        parts["activations"] = saved
    parts["all else"] = max(memory.peak - memory.arguments - saved, 0)
    below = notation.host_rows(memory.host, trace.limits.host)
    if trace.estimate is not None:
        below.append(_estimate_row(trace.estimate.estimate.peak_bytes, memory.peak))
    limit_name = "for JAX" if trace.limits.share else "usable"
    yield notation.memory(parts, trace.limits.device, limit_name, below)
    if sentences := list(memory_caveats(trace)):
        yield caveat(*sentences)


def memory_caveats(trace: Trace) -> Iterator[str]:
    if trace.memory and trace.memory.is_estimate:
        yield _ESTIMATE
        yield _ERRORS[trace.topology.chip.platform]
    if not trace.donates:
        yield "No argument is donated, so the outputs take memory of their own."


def step_time(trace: Trace, timing: Timing) -> Line:
    limit = "compute" if timing.limit == "compute" else f"the traffic over {timing.limit}"
    time = f"about {seconds(timing.step)}" if timing.step >= 0.001 else "under 1 ms"
    return line(
        f"A step takes {time}, at {trace.mfu or 0:.0%} MFU with remat "
        f"counted. It is limited by {limit}."
    )


def _estimate_row(estimated: int, peak: int) -> Row:
    error = estimated / peak - 1
    remark = f"built in, and {abs(error):.0%} too {'high' if error > 0 else 'low'}"
    if abs(error) < 0.005:
        remark = "built in, and the same"
    return Row([[dim("estimate")], [dim(size(estimated))], [dim(remark)]])


def largest_buffers(memory: Memory, in_full: bool) -> Table:
    shown = memory.buffers[:_MOST_BUFFERS]
    if in_full:
        shown = [each for each in memory.buffers if each.bytes >= _LEAST_SHARE * memory.peak]
    rows = [Row([line(size(buffer.bytes)), _describe_buffer(buffer)]) for buffer in shown]
    return simple_table(["at the peak", ""], "><", rows)


def _describe_buffer(buffer: LiveBuffer) -> Line:
    name = buffer.name.removeprefix(PARAMS)
    if buffer.kind == "optimizer state" and buffer.name.startswith(PARAMS):
        name = f"of {name}"
    title = line(f"{buffer.kind} {name}".rstrip())
    if buffer.kind == "offloaded activation":
        title = line((f"device copy of offloaded {name or 'activation'}", "warning"))

    shape = "" if buffer.shape is None else notation.shape(buffer.shape)
    if shape and buffer.dtype:
        shape = f"{shape} {buffer.dtype}"
    if buffer.number > 1:
        shape = f"{buffer.number} of {shape or 'them'}"
    facts = [shape, _short_place(buffer.source)]
    return line(title, *[dim(f" · {fact}") for fact in facts if fact])


def _short_place(source: SourceLine) -> str:
    """Spell a source line short enough for a table. The JSON has the whole path."""
    place = source.telling
    if place is None:
        return source.scope
    if os.path.isabs(place.file) or "-packages/" in place.file:
        place = place._replace(file=os.path.basename(place.file))
    return str(place)


def _size(collectives: Sequence[Collective]) -> Line:
    total = size(sum(collective.sent_bytes for collective in collectives))
    if all(collective.exact for collective in collectives):
        return line(total)
    return line("~" + total)


def _seconds(collectives: Sequence[Collective]) -> float:
    return sum(collective.seconds for collective in collectives)


def _time(collectives: Sequence[Collective]) -> Line:
    return line(seconds(_seconds(collectives)))


def _over(collective: Collective) -> Line:
    return line(notation.axes(collective.axes), ("*" * collective.crosses_slices, "warning"))


def traffic_by_axis(trace: Trace, found: Sequence[Collective]) -> Table:
    groups: dict[tuple[Axes, bool], list[Collective]] = defaultdict(list)
    for collective in found:
        groups[collective.axes, collective.crosses_slices].append(collective)

    rows = []
    for group in sorted(groups.values(), key=_seconds, reverse=True):
        remark = []
        if group[0].crosses_slices:
            remark = [(f"crosses {trace.topology.slice_word}s", "warning")]
        rows.append(Row([_over(group[0]), _size(group), _time(group), remark]))
    return simple_table(["traffic over", "per step", "time", ""], "<>><", rows)


def traffic_by_line(found: Sequence[Collective], in_full: bool) -> Table:
    slowest = sorted(found, key=lambda collective: collective.seconds, reverse=True)
    shown = len(slowest) if in_full or len(slowest) <= _MOST_LINES + 1 else _MOST_LINES
    rows = []
    for collective in slowest[:shown]:
        calls = line(f"{collective.calls:,}")
        at = line(dim(_short_place(collective.source)))
        cells = [_over(collective), calls, _size([collective]), _time([collective]), at]
        rows.append(Row([line(collective.kind), *cells]))
    rest = slowest[shown:]
    if rest:
        rows.append(Row([line(dim(f"{len(rest)} more")), [], [], _size(rest), _time(rest), []]))
    return simple_table(["collective", "over", "calls", "per step", "time", "at"], "<<>>><", rows)


def traffic_caveats(trace: Trace, found: Sequence[Collective]) -> Iterator[str]:
    yield "Sizes are of the results on one device, and of what a reduce-scatter sends."
    yield "Times are modelled, with no overlap."
    if trace.estimate is not None and trace.estimate.timing is not None:
        compute = seconds(trace.estimate.timing.compute)
        yield f"The compute, which can hide them, takes about {compute}."
    if not all(collective.exact for collective in found):
        yield "~ is in a branch or in a loop of unknown length, and counts once."
    if trace.backend == "cpu":
        yield "A real compiler may turn an all-reduce into a smaller reduce-scatter."


def _arrays(trace: Trace, findings: Sequence[Diagnostic], in_full: bool) -> Iterator[Block]:
    """List the inputs, and then the outputs that are not just as one of them was."""
    inputs = _input_rows(trace, findings)
    outputs = _output_rows(trace, findings, in_full)
    rows = inputs + outputs
    left_out = 0
    if not in_full and len(rows) > _MOST_ROWS + 1:
        by_weight = sorted(
            rows, key=lambda row: (bool(row.findings), row.total_bytes), reverse=True
        )
        kept = {row.name for row in by_weight[:_MOST_ROWS]}
        left_out = len(rows) - len(kept)
        rows = [row for row in rows if row.name in kept]
    yield wide_table(rows, trace.dump.mesh, View(), noun="array")

    sentences = []
    if left_out:
        sentences.append(f"--all shows {plural(left_out, 'smaller row')}.")
    unchanged = len(trace.replacing) - len(trace.resharded)
    if unchanged:
        verb = "is sharded as its input is" if unchanged == 1 else "are sharded as their inputs are"
        sentences.append(f"{plural(unchanged, 'output')} {verb}.")
    if sentences:
        yield caveat(*sentences)


def _input_rows(trace: Trace, findings: Sequence[Diagnostic]) -> list[Entry]:
    """List the inputs under the paths of a dump, by which layers and slots fold."""
    dump = trace.arguments.together
    path_of = {own: path for path, own in trace.arguments.own_paths.items()}
    renamed = []
    for finding in findings:
        paths = tuple(path_of[path] for path in finding.paths if path in path_of)
        renamed.append(finding._replace(paths=paths))
    return list_entries(dump, list(dump.arrays.values()), View(), renamed, tags={})


def _output_rows(trace: Trace, findings: Sequence[Diagnostic], in_full: bool) -> list[Entry]:
    dump = trace.dump
    tags = {}
    for output, replaced in trace.resharded.items():
        earlier_shape = notation.shape(dump.arrays[replaced].shard_shape)
        tags[output] = (f"was {earlier_shape}", "warning")

    inputs = set(trace.inputs)
    marked = {path for finding in findings for path in finding.paths}
    shown = []
    for path, array in dump.arrays.items():
        is_new = path not in trace.replacing and (in_full or array.shape != ())
        if path not in inputs and (is_new or path in marked or path in tags):
            shown.append(array)
    return list_entries(dump, shown, View(slots=True), findings, tags)


def to_json(trace: Trace, findings: Sequence[Diagnostic]) -> dict[str, Any]:
    """Store a trace, as `sources.traces` reads it back."""
    arrays = trace.dump.arrays
    inputs = {path: _array_json(arrays[path]) for path in trace.inputs}

    outputs = None
    if trace.backend is not None:
        outputs = {path: _array_json(array) for path, array in arrays.items() if path not in inputs}

    collectives = None
    if trace.collectives is not None:
        collectives = [_collective_json(collective) for collective in trace.collectives]

    return {
        "verdict": verdict(trace),
        "model": trace.dump.model,
        "topology": str(trace.topology),
        "mesh": trace.dump.mesh.sizes,
        "jax": trace.jax,
        "backend": trace.backend,
        "step": trace.name,
        "flops": trace.flops,
        "step_seconds": round(trace.timing.step, 9) if trace.timing else None,
        "mfu": round(trace.mfu, 4) if trace.mfu else None,
        "findings": list(map(finding_json, findings)),
        "inputs": inputs,
        "outputs": outputs,
        "collectives": collectives,
        "memory": _memory_json(trace),
    }


def _memory_json(trace: Trace) -> dict[str, Any]:
    memory = trace.memory
    buffers = None
    if memory is not None:
        buffers = [_buffer_json(buffer) for buffer in memory.buffers[:_MOST_STORED_BUFFERS]]
    return {
        "argument_bytes": trace.argument_bytes,
        "peak_bytes": memory.peak if memory else None,
        "is_estimate": memory.is_estimate if memory else None,
        "set_up_bytes": _set_up_bytes(trace) or None,
        "usable_bytes": trace.topology.chip.memory,
        "allowed_bytes": trace.limits.device,
        "host_bytes": memory.host if memory else None,
        "usable_host_bytes": trace.limits.host,
        "estimated_peak_bytes": trace.estimate.estimate.peak_bytes if trace.estimate else None,
        "buffers": buffers,
    }


def _array_json(array: Array) -> dict[str, Any]:
    return {
        "shape": array.shape,
        "dtype": array.dtype,
        "spec": array.spec,
        "shard_shape": array.shard_shape,
        "bytes_per_device": array.bytes_per_device,
    }


def _source_json(source: SourceLine) -> dict[str, Any]:
    return {
        "at": source.at._asdict() if source.at else None,
        "called_from": source.called_from._asdict() if source.called_from else None,
        "scope": source.scope or None,
    }


def _collective_json(collective: Collective) -> dict[str, Any]:
    return {
        "kind": collective.kind,
        "axes": collective.axes,
        "crosses_slices": collective.crosses_slices,
        **_source_json(collective.source),
        "exact": collective.exact,
        "calls": collective.calls,
        "bytes": collective.bytes,
        "sent_bytes": collective.sent_bytes,
        "seconds": round(collective.seconds, 9),
    }


def _buffer_json(buffer: LiveBuffer) -> dict[str, Any]:
    return {
        "kind": buffer.kind,
        "name": buffer.name,
        "dtype": buffer.dtype,
        "shape": buffer.shape,
        **_source_json(buffer.source),
        "count": buffer.number,
        "bytes": buffer.bytes,
    }
