"""`show` as a page for a design review."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardctl.checks.run import CheckResult
from shardctl.core import fold
from shardctl.core.arrays import PARAMS
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.units import size
from shardctl.core.wording import listed
from shardctl.cost.memory import STATE
from shardctl.report import by_axis, memory, notation, show
from shardctl.report import findings as finding_items
from shardctl.report.html import chips, filled, table, treemap
from shardctl.report.plan import advice
from shardctl.report.report import Item
from shardctl.report.spans import Line, line
from shardctl.search.candidates import Candidate
from shardctl.search.room import configured

_MOST_LINKS = 6
_OF_AN_ERROR = {"exceeds-memory": "It does not fit", "unverified": "It is unverified"}
_OF_THE_STEP = {
    "fits": "It fits",
    "tight": "It is tight",
    "over": "It does not fit",
    "unknown": "Only the compiler can tell whether it fits",
}


class _Linked(NamedTuple):
    item: Item
    rows: list[str]  # the first few
    positions: list[int]  # of all its rows


def page(
    launch: Launch, view: show.View, result: CheckResult | None, command: str, pattern: str | None
) -> str:
    """With no mesh there is no `result`."""
    dump = launch.dump
    findings = result.findings if result else []
    entries = show.entries(dump, view, findings)
    position_of = {}
    for position, entry in enumerate(entries):
        for array in entry.row.arrays + entry.row.slots:
            position_of[array.path] = position
    linked = [_linked(finding, dump, entries, position_of) for finding in findings]

    candidate = result.usage.candidate if result and result.usage else configured(launch)
    parts = _parts(
        dump, candidate, {path: entries[each].name for path, each in position_of.items()}
    )
    axes = by_axis.shown_axes(dump.mesh, view.size_one)
    return filled(
        "show.html",
        name=notation.model_on_topology(dump),
        title=notation.title(dump),
        verdict=_verdict(candidate, findings),
        tally=finding_items.closing(result) if result else line("There is no mesh to check."),
        command=command,
        notes=result.notes if result else dump.notes,
        facts=show.facts(dump, view),
        parts=parts,
        tiles=list(treemap.tiles(parts)),
        limit=candidate.model.estimator.limits.device if candidate else None,
        caveats=_caveats(dump, candidate),
        picture=chips.picture(launch),
        findings=linked,
        view=view,
        pattern=pattern,
        axes={axis: by_axis.heading(axis, dump.mesh) for axis in axes},
        size_title=show.size_title(dump),
        has_optimizer=any(entry.row.slots for entry in entries),
        table_caveats=show.caveats(dump, view) if view.activations else [],
        data=table.data(dump, view, entries) | {"findings": [each.positions for each in linked]},
    )


def _linked(
    finding: Diagnostic, dump: Dump, entries: Sequence[show.Entry], position_of: dict[str, int]
) -> _Linked:
    positions = sorted({position_of[path] for path in finding.paths if path in position_of})
    item = finding_items.item(finding, dump)
    if positions:  # the links take the place of the list of arrays
        details = [detail for detail in item.details if detail[0] not in ("arrays", "")]
        item = item._replace(details=details)
    return _Linked(item, [entries[each].name for each in positions[:_MOST_LINKS]], positions)


def _verdict(candidate: Candidate | None, findings: Sequence[Diagnostic]) -> Line:
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:
        lead = _OF_AN_ERROR.get(errors[0].code, "It would not launch")
        return line((lead, "error"), f": {errors[0].message}.")
    if candidate is None:
        return line("The memory per device is not known, or there is no topology to hold it to.")

    limits = candidate.model.estimator.limits
    whose = "that JAX takes of" if limits.share else "on"
    share = f"{size(candidate.needed)} of the {size(limits.device)} {whose} each device"
    if candidate.model.work is not None:
        words = (_OF_THE_STEP[candidate.verdict], advice.STYLES[candidate.verdict])
        assert candidate.estimate.options is not None
        batch = candidate.estimate.options.batch
        tokens = f"{batch:g} × {candidate.model.work.length:,} tokens per device"
        return line(words, f": a step of {tokens} needs an estimated {share}.")
    if candidate.is_over:  # and that finding is ignored
        return line(("It does not fit", "error"), f": the state alone takes {share}.")
    return line(f"The state takes {share}. What a step adds is not known.")


def _parts(dump: Dump, candidate: Candidate | None, row_of: dict[str, str]) -> list[treemap.Part]:
    """Those of the whole launch, whatever the table is filtered to."""
    if dump.bytes_per_device is None:
        return []
    items: dict[str, list[treemap.Item]] = defaultdict(list)
    for row in fold.rows(dump, dump.arrays.values()):
        name = row.name.removeprefix(PARAMS)
        for arrays in (row.arrays, row.slots):
            if arrays:
                count = sum(array.device_bytes for array in arrays)
                item = treemap.Item(name, count, row_of.get(arrays[0].path, ""))
                items[memory.part_of(arrays[0])].append(item)
    parts = [treemap.Part(name, count, items[name]) for name, count in memory.state_parts(dump)]
    if candidate is None or candidate.model.work is None:
        return parts
    if candidate.model.work.adapters:
        parts.append(treemap.Part("adapters", candidate.model.work.adapters))
    return parts + [part for part in treemap.parts_of(candidate) if part.name != STATE]


def _caveats(dump: Dump, candidate: Candidate | None) -> list[str]:
    if candidate is None:
        return show.caveats(dump, show.View(arrays=()))
    share = list(advice.on_the_share(candidate.model.estimator.limits))
    work = candidate.model.work
    if work is None:
        return show.caveats(dump, show.View(arrays=())) + share
    sentences = ["The state is exact, and the rest an estimate of the step at its peak."]
    if candidate.estimate.peak_bytes > candidate.needed:
        sentences.append("The compiler does without the slack where it must.")
    if work.missing:
        sentences.append(f"Not counted: {listed(work.missing)}.")
    if work.uncalibrated:
        sentences.append(f"Memory is not calibrated for {listed(work.uncalibrated, 'or')}.")
    if candidate.host_bytes:
        sentences.append(f"Another {size(candidate.host_bytes)} per device is in host memory.")
    return sentences + share
