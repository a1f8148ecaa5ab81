"""What differs between two traces: their arrays, as between two dumps, then traffic and memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.diffing.comparison import MOVING, Diff, compare
from shardctl.diffing.outcomes import FailOn
from shardctl.sources.traces import Route, StoredCollective, StoredTrace

_NOISE = 0.001  # a compiler's figures move by this much when only a name changes


class Traffic(NamedTuple):
    calls: int
    bytes: int


class TrafficChange(NamedTuple):
    route: Route
    before: Traffic | None
    after: Traffic | None
    at: Origin | None  # the line whose traffic has grown the most

    @property
    def growth(self) -> int:
        return _bytes(self.after) - _bytes(self.before)


class MemoryChange(NamedTuple):
    where: str  # peak or host
    before: int
    after: int
    buffers: list[tuple[str, int]]  # those that have grown or shrunk with it, the most first

    @property
    def growth(self) -> int:
        return self.after - self.before


class TraceDiff(NamedTuple):
    before: StoredTrace
    after: StoredTrace
    new_errors: list[str]
    arrays: Diff
    traffic: Sequence[TrafficChange] = ()
    memory: Sequence[MemoryChange] = ()

    @property
    def has_both_peaks(self) -> bool:
        return self.before.peak is not None and self.after.peak is not None

    @property
    def changed_paths(self) -> list[str]:
        changed = {change.path for change in self.arrays.changes}
        return [
            path
            for path in {**self.after.dump.arrays, **self.before.dump.arrays}
            if path in changed
        ]


def compare_traces(before: StoredTrace, after: StoredTrace) -> TraceDiff:
    new_errors = sorted(after.errors - before.errors)
    if before.was_stopped or after.was_stopped:
        return TraceDiff(before, after, new_errors, Diff(before.dump, after.dump, ()))
    _require_one_compiler(before, after)
    arrays = compare(before.dump, after.dump)
    moving = tuple(change for change in arrays.changes if change.kind in MOVING)
    return TraceDiff(
        before=before,
        after=after,
        new_errors=new_errors,
        arrays=arrays._replace(changes=moving),
        traffic=sorted(_traffic(before, after), key=lambda change: -change.growth),
        memory=list(_memory(before, after)),
    )


def trace_fails(diff: TraceDiff, fail_on: FailOn) -> bool:
    """Whether a diff fails. Raises where the traces say too little, which must not pass."""
    if diff.new_errors or diff.after.was_stopped:
        return True
    if diff.before.was_stopped:
        raise ShardctlError(
            "the step did not compile, so there is nothing to compare with",
            at=Origin(diff.before.file),
            help="replace it with the trace of a step that does",
        )
    if fail_on == "memory":
        if not diff.has_both_peaks:
            raise ShardctlError(
                "a trace has no peak, so memory cannot be compared",
                help="trace with libtpu or JAX's CUDA plugin installed, or use --fail-on any",
            )
        return any(change.growth > 0 for change in diff.memory)
    if fail_on == "placement":
        return bool(diff.arrays.changes) or any(change.growth > 0 for change in diff.traffic)
    return bool(diff.arrays.changes or diff.traffic or diff.memory)


def _require_one_compiler(before: StoredTrace, after: StoredTrace) -> None:
    if before.backend != after.backend:
        raise ShardctlError(
            f"{before.file} {_how_compiled(before)}, and {after.file} {_how_compiled(after)}",
            help="trace both in the same way",
        )


def _how_compiled(trace: StoredTrace) -> str:
    if trace.backend is None:
        return "was not compiled"
    return f"was compiled for a {trace.backend.upper()}"


def _differ(before: int, after: int) -> bool:
    return abs(after - before) > _NOISE * before


def _bytes(traffic: Traffic | None) -> int:
    return traffic.bytes if traffic else 0


def _by_route(trace: StoredTrace) -> dict[Route, list[StoredCollective]]:
    routes = defaultdict(list)
    for each in trace.collectives or ():
        routes[each.route].append(each)
    return routes


def _total(collectives: list[StoredCollective]) -> Traffic | None:
    if not collectives:
        return None
    calls = sum(each.calls for each in collectives)
    return Traffic(calls, sum(each.bytes for each in collectives))


def _traffic(before: StoredTrace, after: StoredTrace) -> Iterator[TrafficChange]:
    earlier = _by_route(before)
    later = _by_route(after)
    for route in dict.fromkeys([*later, *earlier]):
        was = _total(earlier[route])
        now = _total(later[route])
        if was and now and was.calls == now.calls and not _differ(was.bytes, now.bytes):
            continue
        yield TrafficChange(route, was, now, _most_grown(earlier[route], later[route]))


def _most_grown(earlier: list[StoredCollective], later: list[StoredCollective]) -> Origin | None:
    """Find the line whose traffic grew most. A collective that only moved keeps its size."""
    unmatched = Counter((each.calls, each.bytes) for each in earlier)
    was_at = Counter[Origin | None]()
    for each in earlier:
        was_at[each.at] += each.bytes
    changed = []
    for each in later:
        if unmatched[each.calls, each.bytes]:
            unmatched[each.calls, each.bytes] -= 1
        elif each.bytes > was_at[each.at]:
            changed.append(each)
    if not changed:
        return None
    return max(changed, key=lambda each: each.bytes - was_at[each.at]).at


def _memory(before: StoredTrace, after: StoredTrace) -> Iterator[MemoryChange]:
    if before.peak is not None and after.peak is not None and _differ(before.peak, after.peak):
        yield MemoryChange("peak", before.peak, after.peak, _buffers_behind(before, after))
    if before.host is not None and after.host is not None and _differ(before.host, after.host):
        yield MemoryChange("host", before.host, after.host, [])


def _buffers_behind(before: StoredTrace, after: StoredTrace) -> list[tuple[str, int]]:
    if not before.buffers or not after.buffers:
        return []
    growth: Counter[str] = Counter()
    for buffer in after.buffers:
        growth[buffer.title] += buffer.bytes
    for buffer in before.buffers:
        growth[buffer.title] -= buffer.bytes
    if (after.peak or 0) > (before.peak or 0):
        return [(title, count) for title, count in growth.most_common() if count > 0]
    return [(title, count) for title, count in reversed(growth.most_common()) if count < 0]
