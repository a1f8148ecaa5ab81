"""The register of checks, and how they make a finding."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple, ParamSpec, TypeVar

from shardctl.checks.context import CheckContext
from shardctl.checks.fix import apply_fix
from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, Fix, distinct_origins
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.origin import Origin


def finding(
    message: str,
    help: str,
    arrays: Iterable[Array],
    *origins: Origin | None,
    cost: int = 0,
    fix: Fix | None = None,
) -> Diagnostic:
    return Diagnostic(
        message=message,
        help=help,
        paths=tuple(dict.fromkeys(array.path for array in arrays)),
        origins=distinct_origins(*origins),
        bytes_per_device=cost,
        fixes=(fix,) if fix else (),
    )


Run = Callable[[CheckContext], Iterator[Diagnostic]]


class Check(NamedTuple):
    code: str
    severity: str
    doc: str
    run: Run | None  # None for those of `trace`
    stops_a_launch: bool = True  # where it is an error

    @property
    def can_fail_a_launch(self) -> bool:
        return self.stops_a_launch and "error" in self.severity

    def labelled(self, found: Diagnostic) -> Diagnostic:
        if self.severity == "warning":
            found = found._replace(severity="warning")
        return found._replace(code=self.code)

    def findings(self, context: CheckContext) -> list[Diagnostic]:
        if self.run is None:
            return []
        return [self.labelled(found) for found in self.run(context)]


CHECKS: dict[str, Check] = {}


def check(
    code: str,
    severity: Literal["error", "warning", "error or warning"],
    stops_a_launch: bool = True,
) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        CHECKS[code] = Check(
            code, severity, inspect.cleandoc(run.__doc__ or ""), run, stops_a_launch
        )
        return run

    return register


Arguments = ParamSpec("Arguments")


def described(
    code: str, severity: str
) -> Callable[[Callable[Arguments, Diagnostic]], Callable[Arguments, Diagnostic]]:
    """Registers a finding that is made from a traced step, not from a dump."""

    def register(make: Callable[Arguments, Diagnostic]) -> Callable[Arguments, Diagnostic]:
        CHECKS[code] = Check(code, severity, inspect.cleandoc(make.__doc__ or ""), None)

        def labelled(*arguments: Arguments.args, **options: Arguments.kwargs) -> Diagnostic:
            return CHECKS[code].labelled(make(*arguments, **options))

        return labelled

    return register


Cause = TypeVar("Cause", bound=Hashable)
Item = TypeVar("Item")


def by_cause(pairs: Iterable[tuple[Cause, Item]]) -> Iterable[tuple[Cause, list[Item]]]:
    groups: dict[Cause, list[Item]] = defaultdict(list)
    for cause, item in pairs:
        groups[cause].append(item)
    return groups.items()


def source_of(array: Array, dimension: int | None = None) -> Origin | None:
    """Where the split of this dimension was written, or else the array."""
    if array.path_rule:
        return array.path_rule.origin
    for choice in array.choices:
        if choice.dimension == dimension and choice.winner:
            return choice.winner.origin
    return array.origin


def saving(dump: Dump, arrays: Iterable[Array], fix: Fix) -> int:
    """The bytes per device that a fix frees in these arrays."""
    few = dump._replace(arrays={array.path: array for array in arrays}, activations=None)
    before = sum(array.device_bytes for array in few.arrays.values())
    after = sum(array.device_bytes for array in apply_fix(fix, Launch(few)).dump.arrays.values())
    return max(before - after, 0)
