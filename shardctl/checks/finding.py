"""The register of checks, what they share in making a finding, and `--ignore`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, ParamSpec

from shardctl.checks.context import CheckContext
from shardctl.checks.fix import apply_fix
from shardctl.core import fold
from shardctl.core.arrays import Array, owners, path_matcher
from shardctl.core.diagnostics import Diagnostic, Fix, Origin, ShardctlError, distinct_origins
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.rules import Axes
from shardctl.core.wording import MIB, did_you_mean
from shardctl.search.meshes import holds_copies

Run = Callable[[CheckContext], Iterator[Diagnostic]]
Arguments = ParamSpec("Arguments")

LARGE = 32 * MIB
LARGE_OVER_LAYERS = 128 * MIB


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
        doc = inspect.cleandoc(run.__doc__ or "")
        CHECKS[code] = Check(code, severity, doc, run, stops_a_launch)
        return run

    return register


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


def origin_of(array: Array, dimension: int | None = None) -> Origin | None:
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


class Dimension(NamedTuple):
    array: Array
    position: int


def large_arrays(dump: Dump, suspects: Iterable[Array]) -> list[Array]:
    """Keep the arrays that are large alone, or together with their repeats in other layers."""
    on_device = (array for array in suspects if not array.host)
    large: list[Array] = []
    for row in fold.rows(dump, on_device, slots=False):
        each = row.first.nbytes or 0
        if each >= LARGE or each * len(row.arrays) >= LARGE_OVER_LAYERS:
            large += row.arrays
    return large


def idle_axes(dump: Dump, array: Array, axes: Iterable[str]) -> Axes:
    """Of these axes, those that could split weights and replicate this array."""
    used = array.axes
    idle = []
    for axis in dump.mesh.splitting(axes):
        if axis not in used and not holds_copies(axis):
            idle.append(axis)
    return tuple(idle)


def dividing_axes(dump: Dump, dimensions: Sequence[Dimension], axes: Axes) -> Axes:
    """As many of the axes as can still split all these dimensions."""
    kept: Axes = ()
    for axis in axes:
        ways = dump.mesh.ways((*kept, axis))
        if all(_can_take(dimension, axis, ways) for dimension in dimensions):
            kept = (*kept, axis)
    return kept


def _can_take(dimension: Dimension, axis: str, ways: int) -> bool:
    shard = dimension.array.shard_shape or ()
    return axis not in dimension.array.axes and shard[dimension.position] % ways == 0


def ignoring(
    findings: Iterable[Diagnostic], ignores: Iterable[str], at: Origin | None = None
) -> list[Diagnostic]:
    """Drop what `CODE`, `CODE:PATTERN` or `*:PATTERN` covers. A finding keeps its other paths."""
    kept = list(findings)
    for ignore in ignores:
        code, _, pattern = ignore.partition(":")
        if code != "*" and code not in CHECKS:
            how = "write CODE, CODE:PATTERN or *:PATTERN; see `shardctl list checks`"
            advice = did_you_mean(code, CHECKS, how)
            raise ShardctlError(f"there is no check {code!r} to ignore", at=at, help=advice)
        kept = _drop_matching(kept, code, pattern)
    return kept


def _drop_matching(findings: list[Diagnostic], code: str, pattern: str) -> list[Diagnostic]:
    kept = []
    for found in findings:
        if code not in (found.code, "*"):
            kept.append(found)
        elif pattern:
            paths = _unmatched_paths(found.paths, pattern)
            if paths or not found.paths:
                kept.append(found._replace(paths=paths))
    return kept


def _unmatched_paths(paths: Sequence[str], pattern: str) -> tuple[str, ...]:
    """A pattern that covers a parameter covers its optimizer slots."""
    matches = path_matcher(pattern)
    owner = owners(paths)
    return tuple(path for path in paths if not matches(path) and not matches(owner.get(path, "")))
