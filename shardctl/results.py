"""What `shardctl.plan` and `shardctl.trace` give back. Each prints as its command does."""

import json
from typing import Any

from shardctl import planning, tracing
from shardctl.core import dumpfile
from shardctl.core.diagnostics import Diagnostic
from shardctl.diffing.comparison import Change
from shardctl.diffing.traces import compare_traces
from shardctl.io.documents import parse_document
from shardctl.planning.comparison import Comparison
from shardctl.report import plan, sizing, text, trace
from shardctl.report.document import Document
from shardctl.report.html import write_notebook
from shardctl.sources.traces import read_trace


class _Printable:
    def _document(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text.write(self._document()).removesuffix("\n")

    def _repr_html_(self) -> str:
        return write_notebook(self._document())


class Plan(_Printable):
    def __init__(self, result: planning.Plan) -> None:
        self._result = result
        self.fits = result.search.would_run and result.search.current.fits
        self.peak_bytes = result.search.current.estimate.peak_bytes

    def as_dict(self) -> dict[str, Any]:
        """What `shardctl plan --format json` prints."""
        return _round_trip(plan.to_json(planning.complete(self._result.search, detail="survey")))

    def _document(self) -> Document:
        return plan.document(self._result)


class TopologyPlans(_Printable):
    def __init__(self, result: Comparison) -> None:
        self._result = result
        self.fits = result.has_answer
        self.topologies: list[dict[str, Any]] = self.as_dict()["topologies"]

    def as_dict(self) -> dict[str, Any]:
        """What `shardctl plan --format json` prints of several topologies."""
        return _round_trip(sizing.to_json(self._result))

    def _document(self) -> Document:
        return sizing.document(self._result)


class Trace(_Printable):
    def __init__(self, result: tracing.Trace) -> None:
        self._result = result
        self.verdict = tracing.verdict(result)
        self.findings: list[Diagnostic] = result.findings
        self.peak_bytes = result.memory.peak if result.memory else None
        self.is_estimate = result.memory.is_estimate if result.memory else None
        self.flops = result.flops
        self.step_seconds = result.timing.step if result.timing else None
        self.collectives = result.collectives
        self.notes = result.dump.notes

    def as_dict(self) -> dict[str, Any]:
        """What `shardctl trace --format json` prints."""
        return _round_trip(trace.to_json(self._result, self.findings))

    def _document(self) -> Document:
        return trace.document(self._result, self.findings)


def _round_trip(data: dict[str, Any]) -> dict[str, Any]:
    """Write data as JSON and read it back, which turns tuples into lists."""
    read: dict[str, Any] = json.loads(dumpfile.indented(data))
    return read


def diff_traces(before: Trace, after: Trace) -> list[Change]:
    """The changes of their arrays, and then those of their collectives and their memory."""
    stored = [
        read_trace(parse_document(json.dumps(trace.as_dict()), name))
        for trace, name in ((before, "before"), (after, "after"))
    ]
    found = compare_traces(*stored)
    changes = list(found.arrays.changes)
    changes += [Change("error", code, None, code) for code in found.new_errors]
    for each in found.traffic:
        path = f"{each.route.kind} over {','.join(each.route.axes)}"
        sizes = (traffic.bytes if traffic else 0 for traffic in (each.before, each.after))
        changes.append(Change("collective", path, *sizes))
    changes += [Change("memory", each.where, each.before, each.after) for each in found.memory]
    return changes
