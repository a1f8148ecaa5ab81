"""Findings as a report and as JSON."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardctl.analysis import fold
from shardctl.analysis.checks import Finding, coverage
from shardctl.core.dump import Dump
from shardctl.core.wording import listed, plural
from shardctl.render import notation
from shardctl.render.report import Detail, Item, Report, under_label
from shardctl.render.spans import Line, dim, joined, line

if TYPE_CHECKING:
    from shardctl.analysis.restore.summary import Summary


def path_details(paths: Sequence[str], most: int = 3, label: str = "arrays") -> list[Detail]:
    rows = []
    for name in fold.names(paths, most):
        if name.startswith("and "):  # the count of what is left out
            rows.append([dim(name)])
        else:
            rows.append(line(name))
    return under_label(label, rows)


def item(finding: Finding, dump: Dump | None) -> Item:
    """With no dump, the finding's paths are those of a traced step."""
    are_outputs = dump is None and all(path.startswith("out") for path in finding.paths)
    details = path_details(finding.paths, label="outputs" if are_outputs else "arrays")
    if dump and finding.paths and not finding.code.startswith("restore"):
        example = dump.array_at(finding.paths[0])
        details.append(("layout", notation.sharding(example, dump.mesh)))
    if finding.origins:
        details.append(("at", line(", ".join(map(str, finding.origins)))))
    details.append(("help", line(finding.help)))

    origins_with_a_line = (origin for origin in finding.origins if origin.line)
    return Item(
        level=finding.severity,
        label=f"{finding.severity}[{finding.code}]",
        title=line(finding.message),
        details=details,
        at=next(origins_with_a_line, None),
    )


def tally(findings: Sequence[Finding], subject: str, ignored: int = 0) -> Line:
    counts: list[Line] = []
    for severity in ("error", "warning"):
        count = sum(finding.severity == severity for finding in findings)
        if count:
            counts.append([(plural(count, severity), severity)])
    if not counts:
        counts.append([("No findings", "good")])

    ending = f" in {subject}"
    if ignored:
        ending += f" ({ignored} ignored)"
    return line(joined(" and ", counts), ending, ".")


def closing(dump: Dump, findings: Sequence[Finding], ignored: int = 0) -> Line:
    counted = tally(findings, notation.model_on_topology(dump), ignored)
    if any(finding.severity == "error" for finding in findings):
        return counted
    return line(counted, dim(_what_was_checked(dump)))


def report(
    dump: Dump, findings: Sequence[Finding], ignored: int, restored: "Summary | None" = None
) -> Report:
    items = [item(finding, dump) for finding in findings]
    if restored is not None:
        from shardctl.render import restore

        items.append(restore.item(restored))
    return Report(command="check", items=items, closing=closing(dump, findings, ignored))


def report_as_json(findings: Sequence[Finding], restored: "Summary | None") -> dict[str, Any]:
    if restored is None:
        return {"findings": as_json(findings)}
    from shardctl.render import restore

    return {"findings": as_json(findings), "restore": restore.as_json(restored)}


def report_without_a_dump(model: str, findings: Sequence[Finding]) -> Report:
    items = [item(finding, None) for finding in findings]
    return Report(command="check", items=items, closing=tally(findings, model))


def _what_was_checked(dump: Dump) -> str:
    checked, left = coverage(dump)
    sentences = f" Checked: {listed(checked)}."
    if left:
        sentences += f" Not checked: {listed(left)}."
    if dump.has_another_kind_of_step:
        return sentences
    if dump.step is not None:
        return f"{sentences} Whether the step fits in memory is for `plan`, or for `trace`."
    return f"{sentences} Only `trace` can tell what the compiler makes of the step."


def as_json(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [_finding_as_json(finding) for finding in findings]


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "paths": finding.paths,
        "message": finding.message,
        "help": finding.help,
        "bytes_per_device": finding.bytes_per_device,
        "at": [origin._asdict() for origin in finding.origins],
    }
