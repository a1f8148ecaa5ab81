"""Why is it slow? The collectives of a traced step, by mesh axis and by source line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardctl.core.rules import Axes
from shardctl.core.units import size
from shardctl.hlo.collectives import Collective
from shardctl.report import notation
from shardctl.report.plan.tables import seconds
from shardctl.report.spans import Line, dim, headings, line, table, wrapped
from shardctl.report.trace.places import short
from shardctl.tracing import Trace

_MOST_LINES = 6


def text(trace: Trace, found: Sequence[Collective], in_full: bool, columns: int) -> Iterator[Line]:
    if not found:
        yield line("No collectives.")
        return
    yield from _by_axis(trace, found, columns)
    yield []
    yield from _by_line(found, in_full, columns)
    yield from wrapped([dim(" ".join(_caveats(trace, found)))], columns)


def _size(collectives: Sequence[Collective]) -> Line:
    total = size(sum(collective.bytes for collective in collectives))
    if all(collective.exact for collective in collectives):
        return line(total)
    return line("~" + total)


def _seconds(collectives: Sequence[Collective]) -> float:
    return sum(collective.seconds for collective in collectives)


def _time(collectives: Sequence[Collective]) -> Line:
    return line(seconds(_seconds(collectives)))


def _over(collective: Collective) -> Line:
    return line(notation.axes(collective.axes), ("*" * collective.crosses_slices, "warning"))


def _by_axis(trace: Trace, found: Sequence[Collective], columns: int) -> Iterator[Line]:
    groups: dict[tuple[Axes, bool], list[Collective]] = defaultdict(list)
    for collective in found:
        groups[collective.axes, collective.crosses_slices].append(collective)

    rows = [headings("traffic over", "per step", "time", "")]
    for group in sorted(groups.values(), key=_seconds, reverse=True):
        remark = []
        if group[0].crosses_slices:
            remark = [(f"crosses {trace.topology.slice_word}s", "warning")]
        rows.append([_over(group[0]), _size(group), _time(group), remark])
    return table(rows, "<>><", columns)


def _by_line(found: Sequence[Collective], in_full: bool, columns: int) -> Iterator[Line]:
    slowest = sorted(found, key=lambda collective: collective.seconds, reverse=True)
    shown = len(slowest) if in_full or len(slowest) <= _MOST_LINES + 1 else _MOST_LINES
    rows = [headings("collective", "over", "calls", "per step", "time", "at")]
    for collective in slowest[:shown]:
        calls = line(f"{collective.calls:,}")
        at = line(dim(short(collective.source)))
        cells = [_over(collective), calls, _size([collective]), _time([collective]), at]
        rows.append([line(collective.kind), *cells])
    rest = slowest[shown:]
    if rest:
        rows.append([line(dim(f"{len(rest)} more")), [], [], _size(rest), _time(rest), []])
    return table(rows, "<<>>><", columns)


def _caveats(trace: Trace, found: Sequence[Collective]) -> Iterator[str]:
    yield "Sizes are of the results on one device. Times are modelled, with no overlap."
    if trace.estimate is not None and trace.estimate.timing is not None:
        arithmetic = seconds(trace.estimate.timing.compute)
        yield f"The arithmetic, which can hide them, takes about {arithmetic}."
    if not all(collective.exact for collective in found):
        yield "~ is in a branch or in a loop of unknown length, and counts once."
    if trace.backend == "cpu":
        yield "A real compiler may turn an all-reduce into a smaller reduce-scatter."
