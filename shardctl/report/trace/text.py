"""A traced step for the terminal. The verdict comes first."""

from collections.abc import Iterator, Sequence

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.units import size
from shardctl.core.wording import listed, plural
from shardctl.report import findings as finding_items
from shardctl.report import notation, report, show
from shardctl.report.spans import Line, dim, line, wrapped
from shardctl.report.trace import peak, traffic
from shardctl.tracing import Trace, verdict

_MOST_ROWS = 10
_BACKENDS = {
    "tpu": "compiled by libtpu",
    "gpu": "compiled by the CUDA plugin",
    "cpu": "partitioned for CPU devices",
    None: "not compiled",
}


def text(
    trace: Trace, findings: Sequence[Diagnostic], ignored: int, in_full: bool, columns: int
) -> Iterator[Line]:
    yield from wrapped(_verdict(trace), columns)
    yield []
    yield from _header(trace, columns)
    yield []
    if trace.memory is not None:
        yield from peak.text(trace, trace.memory, in_full, columns)
        yield []
    if trace.collectives is not None:
        yield from traffic.text(trace, trace.collectives, in_full, columns)
        yield []
    # A framework's state is the business of `show`.
    if trace.dump.arrays and (in_full or not trace.framework):
        yield from _arrays(trace, findings, in_full, columns)
        yield []
    items = [finding_items.item(finding, None) for finding in findings]
    tally = finding_items.tally(findings, "the step", ignored)
    yield from report.text(report.Report("trace", items, tally), columns)


def _verdict(trace: Trace) -> Line:
    outcome = verdict(trace)
    limit = size(trace.limits.device)
    if outcome == "fails":
        errors = dict.fromkeys(each.code for each in trace.findings if each.severity == "error")
        if "refused" in errors and trace.framework:
            return line(("It would not launch", "error"), f": {trace.framework} refuses it.")
        return line(("The step is at fault", "error"), f": {listed(errors)}.")

    if trace.memory is None:
        arguments = f"the arguments take {size(trace.argument_bytes)} of {limit} per device"
        if outcome == "over":
            return line(("It does not fit", "error"), f": {arguments}.")
        done = "lowers" if trace.framework or trace.backend else "traces"
        return line((f"The step {done}", "good"), f". Its peak is not known; {arguments}.")

    needs = f"the step peaks at {size(trace.memory.peak)} of {limit} per device"
    if outcome == "fits":
        return line(("It fits", "good"), f": {needs}.")
    if trace.memory.peak <= trace.limits.device:
        host = f"{size(trace.memory.host)} of {size(trace.limits.host or 0)} per device"
        return line(("It does not fit the host", "error"), f": the step offloads {host}.")
    return line(("It does not fit", "error"), f": {needs}.")


def _header(trace: Trace, columns: int) -> Iterator[Line]:
    # A user's inputs are not all state, and must not be summed up as if they were.
    described = trace.arguments.state if trace.framework else trace.dump._replace(arrays={})
    yield from notation.header(described, columns)
    compiler = _BACKENDS[trace.backend]
    if trace.memory is not None and not trace.has_compiled_to_the_end:
        compiler += ", up to code generation"
    yield from notation.labelled("jax", line(trace.jax, dim(" · "), compiler), columns)


def _arrays(
    trace: Trace, findings: Sequence[Diagnostic], in_full: bool, columns: int
) -> Iterator[Line]:
    """The inputs, and then the outputs that are not just as one of them was."""
    inputs = _input_rows(trace, findings)
    outputs = _output_rows(trace, findings, in_full)
    rows = inputs + outputs
    left_out = 0
    if not in_full and len(rows) > _MOST_ROWS + 1:
        by_weight = sorted(rows, key=_weight, reverse=True)
        kept = {row.name for row in by_weight[:_MOST_ROWS]}
        left_out = len(rows) - len(kept)
        rows = [row for row in rows if row.name in kept]
    yield from show.table_of(rows, columns, noun="array")

    sentences = []
    if left_out:
        sentences.append(f"--all shows {plural(left_out, 'smaller row')}.")
    unchanged = len(trace.replacing) - len(trace.resharded)
    if unchanged:
        verb = "is sharded as its input is" if unchanged == 1 else "are sharded as their inputs are"
        sentences.append(f"{plural(unchanged, 'output')} {verb}.")
    if sentences:
        yield from wrapped([dim(" ".join(sentences))], columns)


def _weight(row: show.Entry) -> tuple[bool, int]:
    return bool(row.marks), (row.bytes or 0) + (row.slot_bytes or 0)


def _input_rows(trace: Trace, findings: Sequence[Diagnostic]) -> list[show.Entry]:
    """Under the paths of a dump, by which layers and slots fold."""
    dump = trace.arguments.together
    path_of = {own: path for path, own in trace.arguments.own_paths.items()}
    renamed = []
    for finding in findings:
        paths = tuple(path_of[path] for path in finding.paths if path in path_of)
        renamed.append(finding._replace(paths=paths))
    return show.entries(dump, show.View(list(dump.arrays.values())), renamed, tags={})


def _output_rows(trace: Trace, findings: Sequence[Diagnostic], in_full: bool) -> list[show.Entry]:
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
    return show.entries(dump, show.View(shown, slots=True), findings, tags)
