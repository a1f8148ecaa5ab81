"""What `shardctl.plan` and `shardctl.trace` give back. Each prints as its command does."""

import json
from collections.abc import Iterable
from typing import Any

from shardctl import planning, tracing
from shardctl.core import jsontext
from shardctl.core.diagnostics import Diagnostic
from shardctl.report import notebook
from shardctl.report.plan import data as plan_data
from shardctl.report.plan.text import text as plan_text
from shardctl.report.spans import FILE_COLUMNS, Line, plain
from shardctl.report.trace import data as trace_data
from shardctl.report.trace.text import text as trace_text

_LAUNCHES_SHOWN = 5


class _Printable:
    def _lines(self) -> Iterable[Line]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(plain(line).rstrip() for line in self._lines())

    def _repr_html_(self) -> str:
        return notebook.html(self._lines())


class Plan(_Printable):
    def __init__(self, result: planning.Plan) -> None:
        self._result = result
        self.fits = result.would_run and result.current.fits
        self.peak_bytes = result.current.estimate.peak_bytes

    def as_dict(self) -> dict[str, Any]:
        """What `shardctl plan --format json` prints."""
        return _as_json_reads(plan_data.as_json(self._result, _LAUNCHES_SHOWN))

    def _lines(self) -> Iterable[Line]:
        return plan_text(self._result, _LAUNCHES_SHOWN, FILE_COLUMNS)


class Trace(_Printable):
    def __init__(self, result: tracing.Trace) -> None:
        self._result = result
        self.verdict = tracing.verdict(result)
        self.findings: list[Diagnostic] = result.findings
        self.peak_bytes = result.memory.peak if result.memory else None
        self.notes = result.dump.notes

    def as_dict(self) -> dict[str, Any]:
        """What `shardctl trace --format json` prints."""
        return _as_json_reads(trace_data.as_json(self._result, self.findings))

    def _lines(self) -> Iterable[Line]:
        return trace_text(self._result, self.findings, 0, in_full=False, columns=FILE_COLUMNS)


def _as_json_reads(data: dict[str, Any]) -> dict[str, Any]:
    """With lists in place of tuples."""
    read: dict[str, Any] = json.loads(jsontext.indented(data))
    return read
