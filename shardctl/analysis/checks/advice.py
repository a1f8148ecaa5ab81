"""Turns a fault into a finding, with a fix that has been tried on the whole launch."""

from collections.abc import Iterator, Sequence

from shardctl.analysis import verdict
from shardctl.analysis.checks.finding import Finding
from shardctl.analysis.fix import Fix
from shardctl.analysis.subject import Subject
from shardctl.core.rules import Rule
from shardctl.core.step import Fault

_MOST_SOLUTIONS_SEEN = 6  # in the search for a second one


def from_fault(subject: Subject, fault: Fault, stops_the_launch: bool = True) -> Finding:
    fixes = []
    if subject.dump.program and fault in subject.dump.program.faults:  # its source has tried them
        fixes = [Fix().with_remedy(remedy, subject.dump) for remedy in fault.remedies]
    elif stops_the_launch:
        fixes = _two_kinds(subject.solutions(fault))
    elif subject.wants_advice:
        fixes = _two_kinds(_improvements(subject, fault))

    # One that cannot fit is of no use beside one that can.
    fixes = [fix for fix in map(subject.with_room, fixes) if fix] or fixes[:1]
    message = fault.message
    if fault.doubt:
        message += f" ({fault.doubt})"
    return Finding(
        message=message,
        help=_help(subject, fault, fixes),
        paths=fault.paths if subject.dump.activations else _of_the_state(subject, fault.paths),
        origins=tuple(dict.fromkeys(origin for origin in fault.origins if origin)),
        bytes_per_device=fault.cost,
        fix=fixes[0] if fixes else None,
        severity="warning" if fault.doubt else "error",
        outlasts_lowering=fault.outlasts_lowering,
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


def _improvements(subject: Subject, fault: Fault) -> Iterator[Fix]:
    """Changes that end the waste, and that launch."""
    for move in subject.moves(fault, Fix()):
        fix = subject.completed(move)
        if fix and not _still_wastes(subject, fix, fault):
            yield fix


def _still_wastes(subject: Subject, fix: Fix, fault: Fault) -> bool:
    dump = fix.surroundings(subject.dump).with_step_placed()
    if dump.step and any(each.cause == fault.cause for each in dump.step.waste(dump)):
        return True
    if fault.code != "padded-activation":
        return False
    padded = verdict.uneven_activations(dump, dump.activations or {}, must_divide=False)
    return any(not set(uneven.paths).isdisjoint(fault.paths) for uneven in padded)


def _help(subject: Subject, fault: Fault, fixes: Sequence[Fix]) -> str:
    if not fixes:
        if subject.dump.step is None and not fault.advice:
            return "check the config that this dump came from, which has the settings to change"
        return fault.advice or _untried(subject, fault)
    offers = "; or ".join(dict.fromkeys(subject.offer(fix) for fix in fixes))
    if subject.dump.step and any(other.cause != fault.cause for other in subject.faults(Fix())):
        offers += "; that covers the other faults too"
    if fault.advice:
        return f"{fault.advice}: {offers}"
    return offers


def _untried(subject: Subject, fault: Fault) -> str:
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
    remedy = dump.step.with_rules(dump, rules)
    if remedy is None:
        return advice, fix
    pasted = Fix().with_remedy(remedy, dump)
    pasted = subject.completed(pasted) or pasted
    return f"{advice}: {subject.offer(pasted)}", pasted


def wasteful(subject: Subject, code: str) -> Iterator[Finding]:
    for fault in subject.waste:
        if fault.code == code:
            yield from_fault(subject, fault, stops_the_launch=False)
