"""The findings of every case of a matrix, as a report and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from shardctl.checks.run import CheckResult
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.wording import listed, plural
from shardctl.report import findings
from shardctl.report.case_items import case_details, error_items
from shardctl.report.report import Detail, Item, Report, under_label
from shardctl.report.spans import Line, dim, line

_MOST_FIXES = 3
_MOST_CASES_OF_A_FIX = 2


class _Sighting(NamedTuple):
    """A finding in one case."""

    finding: Diagnostic
    checked: CheckResult


def report(cases: Sequence[CheckResult]) -> Report:
    groups = _same_findings(cases)
    errors = {checked.model: checked.error for checked in cases if checked.error}
    items = [*map(_item, groups), *error_items(errors)]
    distinct = [group[0].finding for group in groups]
    notes = findings.note_items(note for checked in cases for note in checked.notes)
    return Report("check", items, _closing(cases, distinct), notes)


def _same_findings(cases: Sequence[CheckResult]) -> list[list[_Sighting]]:
    """Errors first. Otherwise each case's order is kept, which has causes before their effects."""
    groups: dict[Hashable, list[_Sighting]] = defaultdict(list)
    for checked in cases:
        for finding in checked.findings:
            key = (finding.code, finding.severity, finding.message, finding.origins)
            groups[key].append(_Sighting(finding, checked))
    return sorted(groups.values(), key=lambda group: group[0].finding.severity != "error")


def _item(group: Sequence[_Sighting]) -> Item:
    """With the arrays of the first case that has the finding."""
    first = group[0]
    item = findings.item(first.finding, first.checked.dump)
    names = list(dict.fromkeys(sighting.checked.model for sighting in group))
    details = [*case_details(names), *item.details]

    cases_by_help: dict[str, list[str]] = defaultdict(list)
    for finding, checked in group:
        cases_by_help[finding.help].append(checked.model)
    if len(cases_by_help) > 1:  # one case's fix may not work in another
        details = [(label, text) for label, text in details if label != "help"]
        details += _help_by_case(cases_by_help)
    return item._replace(details=details)


def _help_by_case(cases_by_help: dict[str, list[str]]) -> list[Detail]:
    rows = []
    for advice, names in list(cases_by_help.items())[:_MOST_FIXES]:
        rows.append(line(dim(f"in {listed(names, most=_MOST_CASES_OF_A_FIX)}: "), advice))
    if len(cases_by_help) > _MOST_FIXES:
        rows.append([dim("for the fix in another case, select it with -k")])
    return under_label("help", rows)


def _closing(cases: Sequence[CheckResult], distinct: Sequence[Diagnostic]) -> Line:
    broken = sum(checked.error is not None for checked in cases)
    could_not_run = (f"{plural(broken, 'case')} could not be checked", "error")
    if broken == len(cases):
        return line(could_not_run, ".")

    subject = plural(len(cases) - broken, "case")
    affected = sum(bool(checked.findings) for checked in cases)
    if 0 < affected < len(cases) - broken:
        subject = f"{affected:,} of {subject}"
    closing = findings.tally(distinct, subject, sum(len(checked.ignored) for checked in cases))
    if broken:
        closing += line(" ", could_not_run, ".")
    elif not any(checked.fails() for checked in cases):
        closing += line(_what_passed(cases))
    return closing


def _what_passed(cases: Sequence[CheckResult]) -> str:
    """Each kind of case with its count, since they do not all pass for the same."""
    kinds: Counter[str] = Counter()
    for checked in cases:
        program = checked.dump.program if checked.dump else None
        if program is None or checked.launch is None or not checked.launch.framework.has_train_step:
            kinds["only the state was checked"] += 1
        elif checked.usage is None or findings.ignored_errors(checked):
            kinds["errors are ignored"] += 1
        elif program.has_batch:
            kinds[f"the launch starts and fits under {program.name}"] += 1
        else:
            kinds[f"no batch is given, and one fits under {program.name}"] += 1
    if len(kinds) == 1:
        return f" In {'each' if len(cases) > 1 else 'it'}, {next(iter(kinds))}."
    return "".join(f" In {count:,}, {kind}." for kind, count in kinds.items())


def as_json(cases: Sequence[CheckResult], fail_on: str) -> dict[str, Any]:
    """`findings` has those of every case, each naming its case."""
    all_findings = []
    all_notes = []
    statuses = []
    for checked in cases:
        case = {"case": checked.model}
        all_findings += [finding | case for finding in findings.as_json(checked.findings)]
        all_notes += [note | case for note in findings.notes_as_json(checked.notes)]
        status = {
            "status": _status(checked, fail_on),
            "error": checked.error.message if checked.error else None,
            "checked": findings.checked_as_json(checked),
        }
        statuses.append(case | status)
    return {"findings": all_findings, "notes": all_notes, "cases": statuses}


def _status(checked: CheckResult, fail_on: str) -> str:
    if checked.error:
        return "broken"
    if checked.fails(fail_on):
        return "failed"
    return "passed"
