"""The pages of `show`, `plan` and `trace`.

They take their facts, tables and items from the builders, and add charts of their own.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardctl.checking import CheckResult
from shardctl.core import fold
from shardctl.core.arrays import PARAMS
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.wording import listed, size
from shardctl.cost.limits import Limits
from shardctl.cost.memory import GRADIENTS, SAVED, WORKING
from shardctl.inspecting import Review, ShowResult, state_part, state_parts
from shardctl.planning import Assessment, Plan
from shardctl.planning.comparison import Comparison
from shardctl.report import advice, notation, sizing, text
from shardctl.report.arrays import (
    Entry,
    axis_cell,
    axis_titles,
    coloured_shape,
    figures,
    list_entries,
    size_title,
    sized_for,
    split_by,
)
from shardctl.report.document import Document, Facts, Item, Paragraph, caveat
from shardctl.report.explain import explain_row
from shardctl.report.findings import finding_item, tally
from shardctl.report.html import charts, chips, css_class, render_page
from shardctl.report.plan import header as plan_header
from shardctl.report.plan import launch_table, legend, mesh_label, step_facts, timing_facts
from shardctl.report.show import ACTIVATIONS_CAVEAT, header, state_caveats
from shardctl.report.spans import Line, dim, line
from shardctl.search.candidates import Candidate

if TYPE_CHECKING:
    from shardctl.tracing import Trace
    from shardctl.tracing.memory import Memory

_MOST_LINKS = 6
_BUFFER_PARTS = {
    "parameter": "parameters",
    "optimizer state": "optimizer state",
    "input": "arguments",
    "gradient": GRADIENTS,
    "saved activation": SAVED,
    "offloaded activation": SAVED,
}
_ERROR_VERDICTS = {"exceeds-memory": "It does not fit", "unverified": "It is unverified"}
_STEP_VERDICTS = {
    "fits": "It fits",
    "tight": "It is tight",
    "over": "It does not fit",
    "unknown": "Only the compiler can tell whether it fits",
}
_EXPLANATION_COLUMNS = 104


class _Linked(NamedTuple):
    item: Item
    rows: list[str]  # the first few
    positions: list[int]  # of all its rows


def show_page(result: ShowResult, command: str) -> str:
    assert result.review is not None, "a page has the verdict of `check`"
    dump = result.launch.dump
    view = result.view
    checked, candidate, _ = result.review
    findings = checked.findings if checked else []
    entries = list_entries(dump, result.arrays, view, findings)
    position_of = {}
    for position, entry in enumerate(entries):
        for array in entry.row.arrays + entry.row.slots:
            position_of[array.path] = position
    linked = [_link(finding, dump, entries, position_of) for finding in findings]
    row_of = {path: entries[position].name for path, position in position_of.items()}
    titles = axis_titles(dump.mesh, view)
    axes = {axis: titles[axis] for axis in (*dump.mesh.active, *titles)}
    heading, summary = header(dump, view)
    step = step_facts(candidate) if candidate else []
    return render_page(
        "show.html",
        name=notation.launch_name(dump),
        header=(heading, Facts([*summary.facts, *step])),
        verdicts=list(map(Paragraph, _verdicts(checked, candidate))),
        command=command,
        notes=checked.notes if checked else dump.notes,
        parts=_parts(dump, result.review, row_of),
        tiles=charts.tiles,
        limit=candidate.variant.estimator.limits.device if candidate else None,
        host=_host(candidate.host_bytes, candidate.variant.estimator.limits) if candidate else [],
        caveats=caveat(*_caveats(dump, candidate)),
        picture=chips.picture(result.launch),
        findings=linked,
        view=view,
        axes=axes,
        size_title=size_title(dump.mesh),
        has_optimizer=any(entry.row.slots for entry in entries),
        table_caveats=caveat(ACTIVATIONS_CAVEAT if view.activations else ""),
        data=_table_data(dump, entries, list(axes))
        | {"findings": [each.positions for each in linked]},
    )


def _link(
    finding: Diagnostic, dump: Dump, entries: Sequence[Entry], position_of: dict[str, int]
) -> _Linked:
    positions = sorted({position_of[path] for path in finding.paths if path in position_of})
    item = finding_item(finding, dump)
    if positions:  # the links take the place of the list of arrays
        details = [detail for detail in item.details if detail[0] not in ("arrays", "")]
        item = item._replace(details=details)
    return _Linked(item, [entries[each].name for each in positions[:_MOST_LINKS]], positions)


def _verdicts(checked: CheckResult | None, candidate: Candidate | None) -> Iterator[Line]:
    """That of `check`, and a count of the findings that follow."""
    findings = checked.findings if checked else []
    yield _verdict(candidate, findings)
    if checked is None:
        yield line("There is no mesh to check.")
    elif findings or checked.ignored:
        counted = tally(findings, "", len(checked.ignored))
        yield [(words, "" if style == "good" else style) for words, style in counted]


def _host(count: int, limits: Limits) -> Line:
    if not count:
        room = f", which has {size(limits.host)} for each device" if limits.host else ""
        return line(dim(f"Nothing is offloaded to the host{room}."))
    ((_, total, share),) = (row.cells for row in notation.host_rows(count, limits.host))
    return line("On the host ", total, ": ", share, ".")


def _verdict(candidate: Candidate | None, findings: Sequence[Diagnostic]) -> Line:
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:
        lead = _ERROR_VERDICTS.get(errors[0].code, "It would not launch")
        return line((lead, "error"), f": {errors[0].message}.")
    if candidate is None:
        return line("The memory per device is not known, or there is no topology to hold it to.")

    limits = candidate.variant.estimator.limits
    whose = "that JAX takes of" if limits.share else "on"
    share = f"{size(candidate.needed)} of the {size(limits.device)} {whose} each device"
    if candidate.is_over and candidate.needed <= limits.device:  # and that finding is ignored
        return line(
            ("It does not fit the host", "error"), ". ", _host(candidate.host_bytes, limits)
        )
    if candidate.variant.work is not None:
        words = (_STEP_VERDICTS[candidate.verdict], advice.STYLES[candidate.verdict])
        assert candidate.estimate.options is not None
        batch = candidate.estimate.options.batch
        tokens = f"{batch:g} × {candidate.variant.work.length:,} tokens per device"
        return line(words, f": a step of {tokens} needs an estimated {share}.")
    if candidate.is_over:  # and that finding is ignored
        return line(("It does not fit", "error"), f": the state alone takes {share}.")
    return line(f"The state takes {share}. What a step adds is not known.")


def _parts(dump: Dump, review: Review, row_of: dict[str, str]) -> list[charts.Part]:
    """List the parts of the whole launch, whatever the table is filtered to."""
    if dump.bytes_per_device is None:
        return []
    items: dict[str, list[charts.Piece]] = defaultdict(list)
    for row in fold.rows(dump, dump.arrays.values()):
        name = row.name.removeprefix(PARAMS)
        for arrays in (row.arrays, row.slots):
            if arrays:
                count = sum(array.device_bytes for array in arrays)
                item = charts.Piece(name, count, row_of.get(arrays[0].path, ""))
                items[state_part(arrays[0])].append(item)
    parts = [charts.Part(name, count, items[name]) for name, count in state_parts(dump).items()]
    work = review.candidate.variant.work if review.candidate else None
    if work is None or review.peak is None:
        return parts
    if work.adapters:
        parts.append(charts.Part("adapters", work.adapters))
    return parts + charts.peak_parts(review.peak)


def _caveats(dump: Dump, candidate: Candidate | None) -> list[str]:
    if candidate is None:
        return state_caveats(dump)
    share = list(advice.share_caveats(candidate.variant.estimator.limits))
    work = candidate.variant.work
    if work is None:
        return state_caveats(dump) + share
    sentences = ["The state is exact, and the rest an estimate of the step at its peak."]
    if candidate.estimate.peak_bytes > candidate.needed:
        sentences.append(advice.prefetch_caveat(candidate))
    if work.missing:
        sentences.append(f"Not counted: {listed(work.missing)}.")
    if work.uncalibrated:
        sentences.append(f"Memory is not calibrated for {listed(work.uncalibrated, 'or')}.")
    return sentences + share


def _table_data(dump: Dump, entries: Sequence[Entry], axes: Sequence[str]) -> dict[str, Any]:
    """Give table.js its rows. Those that are alike share one kind."""
    numbers: dict[Hashable, int] = {}
    kinds: list[dict[str, Any]] = []
    rows = []
    for entry in entries:
        array = entry.row.first
        counts = (len(entry.row.arrays), len(entry.row.slots), entry.slot_bytes)
        key = (array.likeness, array.origin, counts, tuple(entry.findings))
        if key not in numbers:
            numbers[key] = len(kinds)
            kinds.append(_kind(dump, entry, axes))
        rows.append([entry.name, numbers[key]])
    return {"axes": axes, "splitting": len(dump.mesh.active), "kinds": kinds, "rows": rows}


def _kind(dump: Dump, entry: Entry, axes: Sequence[str]) -> dict[str, Any]:
    array = entry.row.first
    entry = sized_for(entry, dump.mesh)
    copies, per_device, optimizer = figures(entry)
    why = Document("explain", explain_row(dump, entry.row))
    return {
        "remarks": _classed([*entry.tags, *entry.findings]),
        "shape": _classed(coloured_shape(array, dump.mesh)),
        "cells": [_classed(axis_cell(array, axis)) for axis in axes],
        "copied": [axis for axis in axes if not split_by(array, axis)],
        "names": " ".join(array.name_of(index) for index in range(len(array.logical or ()))),
        "figures": {
            "copies": [entry.copies or 0, copies],
            "bytes": [entry.bytes or 0, per_device],
            "optimizer": [entry.slot_bytes or 0, optimizer],
        },
        "why": list(map(_classed, text.lines(why, _EXPLANATION_COLUMNS))),
    }


def _classed(spans: Line) -> Line:
    return [(words, css_class(style)) for words, style in spans if words]


class _Panel(NamedTuple):
    mesh: Line
    verdict: str
    is_configured: bool
    is_advised: bool
    needed: int
    need: str  # what its verdict rests on
    host: Line
    arguments: str
    facts: Facts
    parts: list[charts.Part]
    caveats: Paragraph


def plan_page(plan: Plan, command: str) -> str:
    search = plan.search
    launches = [*plan.listed, *plan.others]
    candidates = [launch.candidate for launch in launches]
    shown = search.advised or search.current
    chart = None
    any_launches = any(launch.verdict != "fails" for launch in launches)
    if any_launches and all(candidate.seconds for candidate in candidates):
        chart = charts.scatter(candidates, search.limits.device)

    return render_page(
        "plan.html",
        name=f"A plan for {notation.launch_name(search.dump)}",
        header=plan_header(search),
        verdicts=list(advice.verdicts(plan)),
        command=command,
        notes=search.dump.notes,
        chart=chart,
        tiles=charts.tiles,
        limit=search.limits.device,
        launch_table=launch_table(plan),
        legend=legend(plan),
        launches=[_panel(plan, launch) for launch in launches],
        picked=next(number for number, each in enumerate(candidates) if each.is_same_launch(shown)),
        styles=advice.STYLES,
    )


def _panel(plan: Plan, launch: Assessment) -> _Panel:
    search = plan.search
    candidate = launch.candidate
    need = f"and needs {size(candidate.needed)}"
    if candidate.is_over and candidate.needed <= search.limits.device:
        need = f"with {size(candidate.host_bytes)} on the host"
    has_speed = launch.verdict != "fails" and not candidate.is_far_over
    return _Panel(
        mesh=mesh_label(candidate.mesh),
        verdict=launch.verdict,
        is_configured=launch.is_configured,
        is_advised=search.advised is not None and candidate.is_same_launch(search.advised),
        needed=candidate.needed,
        need=need,
        host=_host(candidate.host_bytes, search.limits),
        arguments=advice.arguments(search, candidate),
        facts=timing_facts(candidate) if has_speed else Facts([]),
        parts=[*_state_parts(candidate), *charts.peak_parts(launch.peak)],
        caveats=caveat(*advice.caveats(plan, candidate)),
    )


def _state_parts(candidate: Candidate) -> list[charts.Part]:
    sample = candidate.variant.estimator.sample
    sizes: Counter[str] = Counter()
    for path, array in sample.on(candidate.mesh).arrays.items():
        sizes[state_part(array)] += array.device_bytes * sample.counts[path]
    sizes["adapters"] = candidate.variant.work.adapters if candidate.variant.work else 0
    return [charts.Part(name, count) for name, count in sizes.items() if count]


def comparison_page(comparison: Comparison, command: str) -> str:
    return render_page(
        "comparison.html",
        name=f"Topologies for {comparison.launch.dump.model}",
        header=sizing.header(comparison),
        verdicts=[*sizing.verdicts(comparison), *sizing.on_chips(comparison)],
        command=command,
        notes=comparison.notes,
        chart=charts.run_chart(comparison),
        offers=sizing.table(comparison, comparison.offers),
        caveats=caveat(*sizing.caveats(comparison)),
        launches=list(sizing.launches(comparison.offers)),
    )


def trace_page(traced: "Trace", findings: Sequence[Diagnostic], command: str) -> str:
    from shardctl.report import trace  # the other pages need nothing of the compiler's

    memory = traced.memory
    verdicts = [trace.verdict_line(traced)]
    if traced.timing is not None and traced.flops:
        verdicts.append(trace.step_time(traced, traced.timing))
    found = traced.collectives or []
    tables = [trace.traffic_by_axis(traced, found), trace.traffic_by_line(found, in_full=True)]
    return render_page(
        "trace.html",
        name=f"A trace of {notation.launch_name(traced.dump)}",
        header=trace.header(traced),
        verdicts=list(map(Paragraph, verdicts)),
        command=command,
        notes=traced.dump.notes,
        findings=[finding_item(finding, None) for finding in findings],
        parts=_buffer_parts(memory) if memory else [],
        tiles=charts.tiles,
        limit=traced.limits.device,
        host=_host(memory.host if memory else 0, traced.limits),
        memory_caveats=caveat(*trace.memory_caveats(traced)),
        buffers=trace.largest_buffers(memory, in_full=True) if memory else None,
        traffic=tables if found else [],
        traffic_caveats=caveat(*trace.traffic_caveats(traced, found)),
    )


def _buffer_parts(memory: "Memory") -> list[charts.Part]:
    pieces: dict[str, list[charts.Piece]] = defaultdict(list)
    for buffer in memory.buffers:
        title = f"{buffer.kind} {buffer.name.removeprefix(PARAMS)}".strip()
        pieces[_BUFFER_PARTS.get(buffer.kind, WORKING)].append(charts.Piece(title, buffer.bytes))
    parts = [
        charts.Part(name, sum(piece.size for piece in each), each) for name, each in pieces.items()
    ]
    rest = memory.peak - sum(part.size for part in parts)
    return [*parts, charts.Part("all else", rest)] if rest > 0 else parts
