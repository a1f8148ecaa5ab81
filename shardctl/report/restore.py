"""What a restore that goes through does."""

from typing import Any

from shardctl.checks.restore.summary import Summary
from shardctl.core.units import size
from shardctl.core.wording import plural
from shardctl.report.report import Detail, Item
from shardctl.report.spans import line


def item(summary: Summary) -> Item:
    details: list[Detail] = []
    for (stored, wanted), count in summary.casts.items():
        details.append(("cast", line(f"{plural(count, 'array')}, from {stored} to {wanted}")))
    if summary.resharded:
        details.append(("resharded", line(plural(summary.resharded, "array"))))
    if summary.host_bytes:
        details.append(("each host", line(f"reads at most {size(summary.host_bytes)}")))
    details += [("", line(remark)) for remark in summary.remarks]

    title = f"{plural(summary.arrays, 'array')}, {size(summary.bytes)}, from {summary.location}"
    if not summary.arrays:
        title = f"{summary.location} was not compared"
    return Item("note", "restore", line(title), details)


def as_json(summary: Summary) -> dict[str, Any]:
    casts = []
    for (stored, wanted), count in summary.casts.items():
        casts.append({"from": stored, "to": wanted, "arrays": count})
    return {
        "checkpoint": summary.location,
        "arrays": summary.arrays,
        "bytes": summary.bytes,
        "casts": casts,
        "resharded": summary.resharded,
        "most_bytes_per_host": summary.host_bytes,
    }
