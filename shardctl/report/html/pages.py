"""The two pages: `show` for a design review, and `plan` with every launch in one chart.

They take their facts, tables and items from the builders, and add charts of their own.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from shardctl.core import fold
from shardctl.core.arrays import PARAMS
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.wording import listed, size
from shardctl.cost.memory import STATE
from shardctl.inspecting import Review, ShowResult, state_part, state_parts
from shardctl.planning import Assessment, Plan
from shardctl.planning.meshes import Search
from shardctl.report import advice, notation, text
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
from shardctl.report.check import closing
from shardctl.report.document import Document, Facts, Item, Paragraph, caveat
from shardctl.report.explain import explain_row
from shardctl.report.findings import finding_item
from shardctl.report.html import charts, chips, css_class, render_page
from shardctl.report.plan import header as plan_header
from shardctl.report.plan import launch_table, legend, mesh_label, timing_facts
from shardctl.report.show import ACTIVATIONS_CAVEAT, header, state_caveats
from shardctl.report.spans import Line, line
from shardctl.search.candidates import Candidate

_MOST_LINKS = 6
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
    axes = axis_titles(dump.mesh, view)
    tally = closing(checked) if checked else line("There is no mesh to check.")
    return render_page(
        "show.html",
        name=notation.launch_name(dump),
        header=header(dump, view),
        verdict=_verdict(candidate, findings),
        tally=Paragraph(tally),
        command=command,
        notes=checked.notes if checked else dump.notes,
        parts=_parts(dump, result.review, row_of),
        tiles=charts.tiles,
        limit=candidate.variant.estimator.limits.device if candidate else None,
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
    return parts + [part for part in charts.peak_parts(review.peak) if part.name != STATE]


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
    if candidate.host_bytes:
        sentences.append(f"Another {size(candidate.host_bytes)} per device is in host memory.")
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
    return {"axes": axes, "kinds": kinds, "rows": rows}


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
    needed: int
    arguments: str
    facts: Facts
    parts: list[charts.Part]


def plan_page(plan: Plan, command: str) -> str:
    search = plan.search
    launches = [*plan.listed, *plan.others]
    candidates = [launch.candidate for launch in launches]
    best = search.launches[0] if search.launches else search.current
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
        launches=[_panel(search, launch) for launch in launches],
        picked=next(number for number, each in enumerate(candidates) if each.is_same_launch(best)),
        has_best=bool(search.launches),
        styles=advice.STYLES,
        caveats=caveat("On the configured launch:", *advice.caveats(plan)),
    )


def _panel(search: Search, launch: Assessment) -> _Panel:
    candidate = launch.candidate
    return _Panel(
        mesh=mesh_label(candidate.mesh),
        verdict=launch.verdict,
        is_configured=launch.is_configured,
        needed=candidate.needed,
        arguments=advice.arguments(search, candidate),
        facts=Facts([]) if launch.verdict == "fails" else timing_facts(candidate),
        parts=charts.peak_parts(launch.peak),
    )
