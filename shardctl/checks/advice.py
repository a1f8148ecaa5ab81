"""Turns a fault into a finding, with a fix that has been tried on the whole launch."""

from collections.abc import Iterator, Sequence

from shardctl.checks.context import Subject
from shardctl.checks.fix import reconfigure
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.rules import Rule
from shardctl.search import verdict

_MOST_SOLUTIONS_SEEN = 6  # in the search for a second one


def from_fault(subject: Subject, fault: Diagnostic, stops_the_launch: bool = True) -> Diagnostic:
    fixes = []
    if subject.dump.program and fault in subject.dump.program.faults:  # its source has tried them
        fixes = list(fault.fixes)
    elif stops_the_launch:
        fixes = _two_kinds(subject.solutions(fault))
    elif subject.wants_advice:
        fixes = _two_kinds(_improvements(subject, fault))

    # One that cannot fit is of no use beside one that can.
    fixes = [fix for fix in map(subject.with_room, fixes) if fix] or fixes[:1]
    return fault._replace(
        help=_help(subject, fault, fixes),
        paths=fault.paths if subject.dump.activations else _of_the_state(subject, fault.paths),
        fixes=tuple(fixes),
    )


def _of_the_state(subject: Subject, paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if path in subject.dump.arrays)


def _two_kinds(fixes: Iterator[Fix]) -> list[Fix]:
    """The best, and the best that does it the other way: by the mesh, or by the settings."""
    first = next(fixes, None)
    if first is None:
        return []
    for _, other in zip(range(_MOST_SOLUTIONS_SEEN), fixes, strict=False):
        if bool(other.mesh) != bool(first.mesh):
            return [first, other]
    return [first]


def _improvements(subject: Subject, fault: Diagnostic) -> Iterator[Fix]:
    """Changes that end the waste, and that launch."""
    for move in subject.moves(fault, Fix()):
        fix = subject.completed(move)
        if fix and not _still_wastes(subject, fix, fault):
            yield fix


def _still_wastes(subject: Subject, fix: Fix, fault: Diagnostic) -> bool:
    dump = reconfigure(fix, subject.dump).with_step_placed()
    if dump.step and any(each.cause == fault.cause for each in dump.step.waste(dump)):
        return True
    if fault.code != "padded-activation":
        return False
    padded = verdict.uneven_activations(dump, dump.activations or {}, must_divide=False)
    return any(not set(uneven.paths).isdisjoint(fault.paths) for uneven in padded)


def _help(subject: Subject, fault: Diagnostic, fixes: Sequence[Fix]) -> str:
    if not fixes:
        if subject.dump.step is None and not fault.help:
            return "check the config that this dump came from, which has the settings to change"
        return fault.help or _untried(subject, fault)
    offers = "; or ".join(dict.fromkeys(subject.offer(fix) for fix in fixes))
    if subject.dump.step and any(other.cause != fault.cause for other in subject.faults(Fix())):
        offers += "; that covers the other faults too"
    if fault.help:
        return f"{fault.help}: {offers}"
    return offers


def _untried(subject: Subject, fault: Diagnostic) -> str:
    """Where another fault has no fix, this one's cannot be shown to launch."""
    if subject.wants_advice:
        for move in subject.moves(fault, Fix()):
            if all(each.cause != fault.cause for each in subject.faults(move)):
                return subject.offer(move)
    return "change the mesh or the topology; `shardctl plan` lists the meshes that launch"


def with_rules_pasted(
    subject: Subject, advice: str, fix: Fix, rules: Sequence[Rule]
) -> tuple[str, Fix]:
    """Advice on the rules, followed by the arguments for it where the framework has any."""
    dump = subject.dump
    if dump.step is None or not subject.wants_advice:
        return advice, fix
    pasted = dump.step.with_rules(dump, rules)
    if pasted is None:
        return advice, fix
    pasted = subject.completed(pasted) or pasted
    return f"{advice}: {subject.offer(pasted)}", pasted


def wasteful(subject: Subject, code: str) -> Iterator[Diagnostic]:
    for fault in subject.waste:
        if fault.code == code:
            yield from_fault(subject, fault, stops_the_launch=False)
