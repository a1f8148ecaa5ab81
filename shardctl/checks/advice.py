"""Turns a fault into a finding with a fix that has been tried, and traces findings to causes."""

from collections.abc import Iterator, Sequence
from itertools import islice

from shardctl.checks.context import CheckContext
from shardctl.checks.finding import CHECKS
from shardctl.checks.fix import apply_fix, reconfigure
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.rules import Rule
from shardctl.search import verdict

_MOST_SOLUTIONS_SEEN = 6  # in the search for a second one

# Each can bring about those after it.
WASTEFUL = ["shifted-names", "unknown-axis", "unused-rule", "blocked-rule", "no-rule", "replicated"]
_CHAIN = [*WASTEFUL, "sharding-tolerance", "exceeds-memory", "tight-memory"]
_MOST_TRIED = 4  # each try places every array again


def from_fault(
    context: CheckContext, fault: Diagnostic, stops_the_launch: bool = True
) -> Diagnostic:
    fixes = []
    if context.dump.program and fault in context.dump.program.faults:  # its source has tried them
        fixes = list(fault.fixes)
    elif stops_the_launch:
        fixes = _two_kinds(context.solutions(fault))
    elif context.wants_advice:
        fixes = _two_kinds(_improvements(context, fault))

    # One that cannot fit is of no use beside one that can.
    fixes = [fix for fix in map(context.extend_to_fit, fixes) if fix] or fixes[:1]
    paths = fault.paths
    if not context.dump.activations:
        paths = tuple(path for path in paths if path in context.dump.arrays)
    return fault._replace(help=_help(context, fault, fixes), paths=paths, fixes=tuple(fixes))


def _two_kinds(fixes: Iterator[Fix]) -> list[Fix]:
    """The best, and the best that does it the other way: by the mesh, or by the settings."""
    first = next(fixes, None)
    if first is None:
        return []
    for other in islice(fixes, _MOST_SOLUTIONS_SEEN):
        if bool(other.mesh) != bool(first.mesh):
            return [first, other]
    return [first]


def _improvements(context: CheckContext, fault: Diagnostic) -> Iterator[Fix]:
    """Changes that end the waste, and that launch."""
    for move in context.moves(fault, Fix()):
        fix = context.completed(move)
        if fix and not _still_wastes(context, fix, fault):
            yield fix


def _still_wastes(context: CheckContext, fix: Fix, fault: Diagnostic) -> bool:
    dump, framework = reconfigure(fix, context.launch).place_activations()
    if any(each.cause == fault.cause for each in framework.waste(dump)):
        return True
    if fault.code != "padded-activation":
        return False
    padded = verdict.uneven_activations(dump, dump.activations or {}, must_divide=False)
    return any(not set(uneven.paths).isdisjoint(fault.paths) for uneven in padded)


def _help(context: CheckContext, fault: Diagnostic, fixes: Sequence[Fix]) -> str:
    if not fixes:
        if not context.framework.has_train_step and not fault.help:
            return "check the config that this dump came from, which has the settings to change"
        return fault.help or _untried(context, fault)
    offers = "; or ".join(dict.fromkeys(context.offer(fix) for fix in fixes))
    if context.framework.has_train_step and any(
        other.cause != fault.cause for other in context.faults(Fix())
    ):
        offers += "; that covers the other faults too"
    if fault.help:
        return f"{fault.help}: {offers}"
    return offers


def _untried(context: CheckContext, fault: Diagnostic) -> str:
    """Where another fault has no fix, this one's cannot be shown to launch."""
    if context.wants_advice:
        for move in context.moves(fault, Fix()):
            if all(each.cause != fault.cause for each in context.faults(move)):
                return context.offer(move)
    return "change the mesh or the topology; `shardctl plan` lists the meshes that launch"


def append_rule_arguments(
    context: CheckContext, advice: str, fix: Fix, rules: Sequence[Rule]
) -> tuple[str, Fix]:
    """Advice on the rules, followed by the arguments for it where the framework has any."""
    if not context.wants_advice:
        return advice, fix
    pasted = context.framework.fix_with_rules(context.dump, rules)
    if pasted is None:
        return advice, fix
    pasted = context.completed(pasted) or pasted
    return f"{advice}: {context.offer(pasted)}", pasted


def wasteful(context: CheckContext, code: str) -> Iterator[Diagnostic]:
    for fault in context.waste:
        if fault.code == code:
            yield from_fault(context, fault, stops_the_launch=False)


def traced_to_causes(context: CheckContext, findings: Sequence[Diagnostic]) -> list[Diagnostic]:
    """A finding that another's fix clears takes that fix for its own."""
    traced = list(findings)
    causes = []
    for code in WASTEFUL:
        for position, finding in enumerate(findings):
            if finding.code == code and finding.bytes_per_device:
                causes.append(position)
    for position in causes[:_MOST_TRIED]:
        cause = traced[position]
        if cause.follows_from:
            continue
        for effect in _cleared_by(cause, context, traced):
            traced[effect] = traced[effect]._replace(
                help=f"this follows from {cause.code}; {cause.help}",
                origins=cause.origins,
                fixes=cause.fixes,
                follows_from=cause.code,
            )
    return traced


def _cleared_by(
    cause: Diagnostic, context: CheckContext, findings: Sequence[Diagnostic]
) -> list[int]:
    """The positions of the findings that are gone once this one is fixed."""
    later_codes = _CHAIN[_CHAIN.index(cause.code) + 1 :]
    later = {}
    for position, finding in enumerate(findings):
        if finding.code in later_codes and not finding.follows_from:
            later[position] = finding
    if not later or cause.fix is None:
        return []
    fixed = CheckContext(
        apply_fix(cause.fix, context.launch), wants_advice=False, must_fit=context.must_fit
    )
    still_found: dict[str, set[str]] = {finding.code: set() for finding in later.values()}
    for code, paths in still_found.items():
        for finding in CHECKS[code].findings(fixed):
            paths.update(_subjects(finding))
    cleared = []
    for position, finding in later.items():
        if still_found[finding.code].isdisjoint(_subjects(finding)):
            cleared.append(position)
    return cleared


def _subjects(finding: Diagnostic) -> tuple[str, ...]:
    """A finding without paths is about the whole dump."""
    return finding.paths or ("",)
