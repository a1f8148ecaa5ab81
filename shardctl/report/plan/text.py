"""A plan for the terminal."""

from collections.abc import Iterable, Iterator

from shardctl.planning import Plan
from shardctl.report import memory, notation
from shardctl.report.plan import advice, tables
from shardctl.report.spans import (
    GUTTER,
    Line,
    bold,
    column_widths,
    dim,
    headings,
    joined,
    line,
    plain,
    table,
    table_row,
    wrapped,
)


def text(plan: Plan, top: int, columns: int) -> Iterator[Line]:
    yield from notation.header(plan.dump, columns)
    yield from _facts("step", tables.step_facts(plan), columns)
    yield []
    limit = "for JAX" if plan.limits.share else "usable"
    below = tables.below_the_total(plan)
    yield from memory.bars(tables.parts(plan), plan.limits.device, columns, limit, below)
    yield from wrapped([dim(" ".join(advice.caveats(plan)))], columns)
    yield []
    if plan.workload and not plan.errors:
        yield from _table(tables.largest_items(plan), columns)
        yield from _advice(advice.on_shrinking(plan), columns)
        yield []
        yield from _facts("speed", tables.speed_facts(plan.current), columns)
        yield from _facts("time", tables.time_facts(plan.current), columns)
        yield []
    yield from _launches(tables.launches(plan, top), columns)
    yield from wrapped([dim(tables.legend(plan, top))], columns)
    yield []
    yield from _advice(advice.verdicts(plan), columns)


def _facts(label: str, facts: list[Line], columns: int) -> Iterator[Line]:
    if facts:
        yield from notation.labelled(label, joined(dim(" · "), facts), columns)


def _table(content: tables.Table, columns: int) -> Iterator[Line]:
    return table([headings(*content.titles), *content.rows], content.alignment, columns)


def _launches(content: tables.Table, columns: int) -> Iterator[Line]:
    """Where the last column has no room, it goes under its row."""
    first, *others = headings(*content.titles)
    rows = [[line("  ", first), *others], *content.rows]  # above the meshes, and not the arrow
    widths = column_widths(rows)
    if (
        content.titles[-1] != tables.CHANGES
        or sum(widths) + len(GUTTER) * (len(widths) - 1) <= columns
    ):
        yield from table(rows, content.alignment, columns)
        return
    for index, cells in enumerate(rows):
        yield table_row(cells[:-1], widths[:-1], content.alignment[:-1])
        if index and plain(cells[-1]):
            yield line("    ", dim(f"{tables.CHANGES} {plain(cells[-1])}"))


def _advice(pieces: Iterable[advice.Advice], columns: int) -> Iterator[Line]:
    for piece in pieces:
        yield from wrapped(piece.sentence, columns)
        if piece.arguments:
            yield line("  ", bold(piece.arguments))  # never wrapped, so that it can be pasted
