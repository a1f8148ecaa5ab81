"""The result of `check`, for one model or for every case of a matrix."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardctl.checking import CheckResult
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.wording import listed, plural, size
from shardctl.cost.limits import limits_of
from shardctl.report import notation
from shardctl.report.document import (
    Document,
    Fact,
    Heading,
    Item,
    Items,
    Paragraph,
    Section,
    item_document,
    under_label,
)
from shardctl.report.findings import (
    case_details,
    error_items,
    finding_item,
    finding_json,
    note_items,
    notes_json,
    tally,
)
from shardctl.report.spans import Line, bold, dim, line

if TYPE_CHECKING:
    from shardctl.checks.restore import Summary

_MOST_FIXES = 3
_MOST_CASES_PER_FIX = 2


def document(result: CheckResult) -> Document:
    items = [finding_item(finding, result.dump) for finding in result.findings]
    if result.restored is not None:
        items.append(_restore_item(result.restored))
    notes = note_items(result.notes)
    subject = notation.launch_name(result.dump) if result.dump else result.model
    if result.dump is None or result.fails():
        counted = tally(result.findings, subject, len(result.ignored))
        return item_document("check", items, counted, notes)
    closing = line(tally(result.findings, "", len(result.ignored)), " ", _verdict(result))
    body: list[Section] = [[Heading(line(bold(subject)))], [Items(items)]]
    return Document("check", body, [[Paragraph(closing)]], notes)


def _verdict(result: CheckResult) -> str:
    """Say what it means that a launch has no error."""
    assert result.launch is not None
    dump, framework = result.launch
    ignored = _ignored_errors(result)
    if result.is_only_a_restore:
        return "Only the restore was checked."
    is_live = result.traced is not None and bool(result.traced.framework)
    if result.traced and not result.traced.memory and not result.usage and not ignored:
        return "Its step lowers; its memory was not checked."
    if result.traced and result.traced.memory and not result.usage and not ignored:
        memory = result.traced.memory
        at = "at an estimated" if memory.is_estimate else "at"
        limit = size(result.traced.limits.device)
        return f"Its step lowers, and peaks {at} {size(memory.peak)} of {limit}."
    if not framework.has_train_step or dump.program is None:
        return _state_verdict(dump, "exceeds-memory" in ignored)
    if ignored:
        return f"With {listed(ignored)} ignored, it may not launch and fit."
    under = "the MaxText at hand" if is_live else dump.program.name
    if result.usage is None:
        return f"It launches under {under}; its memory was not checked."

    candidate = result.usage.candidate
    assert candidate.estimate.options is not None
    needs = f"{size(candidate.needed)} of {size(candidate.variant.estimator.limits.device)}"
    batch = f"{framework.batch_key}={candidate.estimate.options.batch:g}"
    fits = "just fits" if candidate.verdict == "tight" else "fits"
    if dump.program.has_batch and is_live:
        return f"Its step lowers, and {fits}: {needs}."
    if dump.program.has_batch:
        return f"It launches and {fits} under {under}: {needs}."
    if result.usage.is_largest_batch:
        return f"Under {under} it fits up to {batch}."
    return f"Under {under}, {batch} {fits}."


def _ignored_errors(result: CheckResult) -> list[str]:
    codes = [finding.code for finding in result.ignored if finding.severity == "error"]
    return list(dict.fromkeys(codes))


def _state_verdict(dump: Dump, is_over: bool) -> str:
    held = dump.bytes_per_device
    if held is None or dump.topology is None or is_over:
        return "Only the state was checked, not a step."
    limit = size(limits_of(dump.topology.chip).device)
    return f"Only the state was checked, not a step: {size(held)} of {limit}."


def _restore_item(summary: "Summary") -> Item:
    details: list[Fact] = []
    for (stored, wanted), count in summary.casts.items():
        details.append(("cast", line(f"{plural(count, 'array')}, from {stored} to {wanted}")))
    if summary.resharded:
        details.append(("resharded", line(plural(summary.resharded, "array"))))
    if summary.host_bytes:
        details.append(("each host", line(f"reads at most {size(summary.host_bytes)}")))
    details += [("", line(remark)) for remark in summary.remarks]

    title = f"{plural(summary.arrays, 'array')}, {size(summary.bytes)}, from {summary.location}"
    if not summary.arrays:
        title = f"{summary.location} was not compared"
    return Item("note", "restore", line(title), details)


class _Sighting(NamedTuple):
    """A finding in one case."""

    finding: Diagnostic
    checked: CheckResult


def matrix_document(cases: Sequence[CheckResult]) -> Document:
    groups = _group_findings(cases)
    errors = {checked.model: checked.error for checked in cases if checked.error}
    items = [*map(_matrix_item, groups), *error_items(errors)]
    distinct = [group[0].finding for group in groups]
    notes = note_items(note for checked in cases for note in checked.notes)
    return item_document("check", items, _matrix_closing(cases, distinct), notes)


def _group_findings(cases: Sequence[CheckResult]) -> list[list[_Sighting]]:
    """Group equal findings: errors first, and otherwise causes before their effects."""
    groups: dict[Hashable, list[_Sighting]] = defaultdict(list)
    for checked in cases:
        for finding in checked.findings:
            key = (finding.code, finding.severity, finding.message, finding.origins)
            groups[key].append(_Sighting(finding, checked))
    return sorted(groups.values(), key=lambda group: group[0].finding.severity != "error")


def _matrix_item(group: Sequence[_Sighting]) -> Item:
    """Describe a finding of several cases, with the arrays of the first."""
    first = group[0]
    item = finding_item(first.finding, first.checked.dump)
    names = list(dict.fromkeys(sighting.checked.model for sighting in group))
    details = [*case_details(names), *item.details]

    cases_by_help: dict[str, list[str]] = defaultdict(list)
    for finding, checked in group:
        cases_by_help[finding.help].append(checked.model)
    if len(cases_by_help) > 1:  # one case's fix may not work in another
        details = [(label, text) for label, text in details if label != "help"]
        details += _help_details(cases_by_help)
    return item._replace(details=details)


def _help_details(cases_by_help: dict[str, list[str]]) -> list[Fact]:
    rows = []
    for advice, names in list(cases_by_help.items())[:_MOST_FIXES]:
        rows.append(line(dim(f"in {listed(names, most=_MOST_CASES_PER_FIX)}: "), advice))
    if len(cases_by_help) > _MOST_FIXES:
        rows.append([dim("for the fix in another case, select it with -k")])
    return under_label("help", rows)


def _matrix_closing(cases: Sequence[CheckResult], distinct: Sequence[Diagnostic]) -> Line:
    broken = sum(checked.error is not None for checked in cases)
    could_not_run = (f"{plural(broken, 'case')} could not be checked", "error")
    if broken == len(cases):
        return line(could_not_run, ".")

    subject = plural(len(cases) - broken, "case")
    affected = sum(bool(checked.findings) for checked in cases)
    if 0 < affected < len(cases) - broken:
        subject = f"{affected:,} of {subject}"
    closing = tally(distinct, subject, sum(len(checked.ignored) for checked in cases))
    if broken:
        closing += line(" ", could_not_run, ".")
    elif not any(checked.fails() for checked in cases):
        closing += line(_count_passes(cases))
    return closing


def _count_passes(cases: Sequence[CheckResult]) -> str:
    """Count the cases by what it means that they pass."""
    kinds: Counter[str] = Counter()
    for checked in cases:
        program = checked.dump.program if checked.dump else None
        if checked.traced and checked.traced.memory and not _ignored_errors(checked):
            kinds["the step lowers and fits"] += 1
        elif (
            program is None or checked.launch is None or not checked.launch.framework.has_train_step
        ):
            kinds["only the state was checked"] += 1
        elif checked.usage is None or _ignored_errors(checked):
            kinds["errors are ignored"] += 1
        elif program.has_batch:
            kinds[f"the launch starts and fits under {program.name}"] += 1
        else:
            kinds[f"no batch is given, and one fits under {program.name}"] += 1
    if len(kinds) == 1:
        return f" In {'each' if len(cases) > 1 else 'it'}, {next(iter(kinds))}."
    return "".join(f" In {count:,}, {kind}." for kind, count in kinds.items())


def to_json(result: CheckResult, largest_batch: float | None) -> dict[str, Any]:
    described = {
        "findings": list(map(finding_json, result.findings)),
        "notes": notes_json(result.notes),
        "checked": _checked_json(result, largest_batch),
    }
    if result.restored is None:
        return described
    return described | {"restore": _restore_json(result.restored)}


def _checked_json(result: CheckResult, largest_batch: float | None) -> dict[str, Any]:
    """Say what the verdict is about. With no estimate of a step, its figures are null."""
    program = result.dump.program if result.dump else None
    name = program and program.name
    if result.traced and result.traced.framework:
        name = f"the installed {result.traced.framework}"
    described: dict[str, Any] = {"program": name, "step": bool(result.usage)}
    described |= dict.fromkeys(["needed_bytes", "allowed_bytes", "host_bytes", "largest_batch"])
    if result.traced and result.traced.memory and not result.usage:
        memory = result.traced.memory
        allowed = result.traced.limits.device
        figures = {"needed_bytes": memory.peak, "allowed_bytes": allowed, "host_bytes": memory.host}
        return described | figures | {"step": True}
    if result.usage is None:
        return described
    candidate = result.usage.candidate
    return described | {
        "needed_bytes": candidate.needed,
        "allowed_bytes": candidate.variant.estimator.limits.device,
        "host_bytes": candidate.host_bytes,
        "largest_batch": largest_batch,
    }


def _restore_json(summary: "Summary") -> dict[str, Any]:
    casts = []
    for (stored, wanted), count in summary.casts.items():
        casts.append({"from": stored, "to": wanted, "arrays": count})
    return {
        "checkpoint": summary.location,
        "arrays": summary.arrays,
        "bytes": summary.bytes,
        "casts": casts,
        "resharded": summary.resharded,
        "most_bytes_per_host": summary.host_bytes,
    }


def matrix_json(
    cases: Sequence[CheckResult], largest_batches: Sequence[float | None], fail_on: str
) -> dict[str, Any]:
    """List the findings and notes of every case together, each naming its case."""
    all_findings = []
    all_notes = []
    statuses = []
    for checked, largest_batch in zip(cases, largest_batches, strict=True):
        case = {"case": checked.model}
        all_findings += [finding_json(finding) | case for finding in checked.findings]
        all_notes += [note | case for note in notes_json(checked.notes)]
        status = {
            "status": _status(checked, fail_on),
            "error": checked.error.message if checked.error else None,
            "checked": _checked_json(checked, largest_batch),
        }
        statuses.append(case | status)
    return {"findings": all_findings, "notes": all_notes, "cases": statuses}


def _status(checked: CheckResult, fail_on: str) -> str:
    if checked.error:
        return "broken"
    if checked.fails(fail_on):
        return "failed"
    return "passed"
