"""Findings as a report and as JSON."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardctl.checks.run import CheckResult
from shardctl.core import fold
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.secrets import redact
from shardctl.core.units import size
from shardctl.core.wording import listed, plural
from shardctl.cost.limits import limits_of
from shardctl.report import notation
from shardctl.report.report import Detail, Item, Report, under_label
from shardctl.report.spans import Line, dim, joined, line


def path_details(paths: Sequence[str], most: int = 3, label: str = "arrays") -> list[Detail]:
    rows = []
    for name in fold.names(paths, most):
        if name.startswith("and "):  # the count of what is left out
            rows.append([dim(name)])
        else:
            rows.append(line(name))
    return under_label(label, rows)


def item(finding: Diagnostic, dump: Dump | None) -> Item:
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


def tally(findings: Sequence[Diagnostic], subject: str, ignored: int = 0) -> Line:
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


def closing(result: CheckResult) -> Line:
    dump = result.dump
    subject = notation.model_on_topology(dump) if dump else result.model
    counted = tally(result.findings, subject, len(result.ignored))
    if dump is None or result.fails():
        return counted
    return line(counted, " ", verdict(result))


def verdict(result: CheckResult) -> str:
    """What it means that there is no error."""
    assert result.launch is not None
    dump, framework = result.launch
    ignored = ignored_errors(result)
    if not framework.has_train_step or dump.program is None:
        return _of_the_state(dump, "exceeds-memory" in ignored)
    if ignored:
        return f"With {listed(ignored)} ignored, it may not launch and fit."
    launches = f"Under {dump.program.name} it launches"
    if result.usage is None:
        return f"{launches}; its memory was not checked."

    candidate = result.usage.candidate
    assert candidate.estimate.options is not None
    needs = f"needs {size(candidate.needed)} of {size(candidate.model.estimator.limits.device)}"
    batch = f"{framework.batch_key}={candidate.estimate.options.batch:g}"
    fits = "should just fit" if candidate.verdict == "tight" else "fits"
    if dump.program.has_batch:
        return f"{launches} and {fits}: the step {needs}."
    if result.usage.is_largest_batch:
        return f"{launches}, and the largest batch that fits is {batch}, which {needs}."
    return f"{launches}, and {batch} {fits}: the step {needs}."


def ignored_errors(result: CheckResult) -> list[str]:
    codes = [finding.code for finding in result.ignored if finding.severity == "error"]
    return list(dict.fromkeys(codes))


def _of_the_state(dump: Dump, is_over: bool) -> str:
    held = dump.bytes_per_device
    if held is None or dump.topology is None or is_over:
        return "Only the state was checked, and not a step."
    limit = size(limits_of(dump.topology.chip).device)
    return f"Only the state was checked, and not a step: it takes {size(held)} of {limit}."


def report(result: CheckResult) -> Report:
    items = [item(finding, result.dump) for finding in result.findings]
    if result.restored is not None:
        from shardctl.report import restore

        items.append(restore.item(result.restored))
    return Report("check", items, closing(result), note_items(result.notes))


def note_items(notes: Iterable[Diagnostic]) -> list[Item]:
    items = []
    for note in dict.fromkeys(notes):
        details = [("at", line(str(note.at)))] if note.at else []
        if note.help:
            details.append(("help", line(redact(note.help))))
        items.append(
            Item(note.severity, note.severity, line(redact(note.message)), details, note.at)
        )
    return items


def data(result: CheckResult) -> dict[str, Any]:
    described = {
        "findings": as_json(result.findings),
        "notes": notes_as_json(result.notes),
        "checked": checked_as_json(result),
    }
    if result.restored is None:
        return described
    from shardctl.report import restore

    return described | {"restore": restore.as_json(result.restored)}


def checked_as_json(result: CheckResult) -> dict[str, Any]:
    """What the verdict is about. With no estimate of a step, its figures are null."""
    program = result.dump.program if result.dump else None
    described: dict[str, Any] = {"program": program and program.name, "step": bool(result.usage)}
    described |= dict.fromkeys(["needed_bytes", "allowed_bytes", "host_bytes", "largest_batch"])
    if result.usage is None:
        return described
    candidate = result.usage.candidate
    return described | {
        "needed_bytes": candidate.needed,
        "allowed_bytes": candidate.model.estimator.limits.device,
        "host_bytes": candidate.host_bytes,
        "largest_batch": candidate.model.largest_batch(candidate),
    }


def notes_as_json(notes: Iterable[Diagnostic]) -> list[dict[str, Any]]:
    described = []
    for note in dict.fromkeys(notes):
        described.append(
            {
                "level": note.severity,
                "message": redact(note.message),
                "help": redact(note.help),
                "at": [note.at._asdict()] if note.at else [],
            }
        )
    return described


def as_json(findings: Sequence[Diagnostic]) -> list[dict[str, Any]]:
    return [_finding_as_json(finding) for finding in findings]


def _finding_as_json(finding: Diagnostic) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "paths": finding.paths,
        "message": finding.message,
        "help": finding.help,
        "bytes_per_device": finding.bytes_per_device,
        "at": [origin._asdict() for origin in finding.origins],
    }
