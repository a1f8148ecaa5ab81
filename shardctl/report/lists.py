"""The tables of `shardctl list`."""

import re
from collections.abc import Iterable, Iterator

from shardctl.checks import CHECKS
from shardctl.core.chips import CHIPS, Chip
from shardctl.core.topology import slices_of
from shardctl.core.units import quantity, size
from shardctl.maxtext.catalog import Entry
from shardctl.report.spans import Line, bold, dim, headings, line, table, wrapped

_MOST_NAMES = 8
_READABLE_WIDTH = 100


def _by_numbers(name: str) -> list[tuple[str, float]]:
    """Puts 8b before 70b."""
    pieces = re.findall(r"(\D*)(\d+(?:\.\d+)?)?", name)
    return [(word, float(number or 0)) for word, number in pieces]


def models(built_in: Iterable[Entry], live: list[str], columns: int) -> Iterator[Line]:
    rows = [headings("model", "block", "parameters", "width", "experts")]
    for entry in sorted(built_in, key=lambda entry: _by_numbers(entry.name)):
        experts = str(entry.experts) if entry.experts > 1 else ""
        figures = [line(quantity(entry.parameters)), line(str(entry.width)), line(experts)]
        rows.append([line(entry.name), line(dim(entry.family)), *figures])
    yield from table(rows, "<<>>>", columns)
    yield []
    names = ", ".join(sorted(live, key=_by_numbers))
    yield from wrapped(line(bold("With --live: "), names), columns)


def topologies(columns: int) -> Iterator[Line]:
    rows = [headings("chip", "usable", "names")]
    for chip in CHIPS.values():
        names = line(_names_of(chip))
        if chip.counted_per_chip > chip.devices_per_chip:
            names = line(names, dim(" (N/2 devices)"))
        rows.append([line(bold(chip.name)), line(size(chip.memory)), names])
    yield from table(rows, "<><", columns)
    yield []
    others = "v5litepod-16, v5e:4x4, tpu7x-4x4x8, H100:8, a3-highgpu-8g and p5.48xlarge"
    slices = "--slices N joins N of them over the slow network."
    yield from wrapped(line(f"Spellings such as {others} work too. {slices}"), columns)


def _names_of(chip: Chip) -> str:
    if chip.platform == "gpu":
        examples = f"{chip.most}x{chip.name}, {8 * chip.most}x{chip.name}"
        return f"{examples} or any whole number of hosts"
    names = [topology.name for topology in slices_of(chip)]
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 2], "…", names[-1]]
    return ", ".join(names)


def checks(columns: int) -> Iterator[Line]:
    for index, check in enumerate(CHECKS.values()):
        if index > 0:
            yield []
        style = "error" if check.can_fail_a_launch else "warning"
        heading = line(bold(check.code), "  ", (check.severity, style))
        if check.run is None:
            heading = line(heading, dim("  (trace)"))
        yield heading
        description = line(" ".join(check.doc.split()))
        yield from wrapped(description, min(columns, _READABLE_WIDTH), line("  "))
