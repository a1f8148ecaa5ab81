"""What `shardctl.plan` and `shardctl.trace` give back. Each prints as its command does."""

import json
from typing import Any

from shardctl import planning, tracing
from shardctl.core import dumpfile
from shardctl.core.diagnostics import Diagnostic
from shardctl.report import plan, text, trace
from shardctl.report.document import Document
from shardctl.report.html import write_notebook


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


class Trace(_Printable):
    def __init__(self, result: tracing.Trace) -> None:
        self._result = result
        self.verdict = tracing.verdict(result)
        self.findings: list[Diagnostic] = result.findings
        self.peak_bytes = result.memory.peak if result.memory else None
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
