"""`show` as Markdown, with the columns that it has in the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.units import size
from shardctl.report import by_axis, memory, notation, show
from shardctl.report import findings as finding_items
from shardctl.report.markdown import bullets, code, escaped
from shardctl.report.spans import joined, plain
from shardctl.report.table import DIMENSIONS_HEADING, FIGURE_HEADINGS, Figures


def document(dump: Dump, view: show.View, findings: Sequence[Diagnostic]) -> str:
    lines = [f"### {escaped(plain(notation.title(dump)))}", ""]
    for label, fact in show.facts(dump, view).items():
        lines.append(f"- **{label}**: {escaped(plain(fact))}")
    lines.append("")

    entries = show.entries(dump, view, findings)
    if view.wide:
        lines += _wide_table(view, entries)
    else:
        lines += _axis_table(dump, view, entries)
    lines.append("")

    total = show.total_bytes(dump, view)
    if total is not None:
        lines.append(_memory(dump, total))
    lines.append(" ".join(show.caveats(dump, view)))
    lines.append("")

    lines += bullets([finding_items.item(finding, dump) for finding in findings])
    return "\n".join(lines).rstrip() + "\n"


def _axis_table(dump: Dump, view: show.View, entries: Sequence[show.Entry]) -> Iterator[str]:
    rows = show.axis_rows(dump, view, entries)
    axes = by_axis.shown_axes(dump.mesh, view.size_one)
    words = [view.noun, "shape", *(escaped(f"{axis}={count}") for axis, count in axes.items())]
    figures = [show.size_title(dump)]
    if any(row.optimizer for row in rows):
        figures.append("optimizer")
    yield from _heading(words, figures)

    for entry, row in zip(entries, rows, strict=True):
        name = " ".join([_code_in_a_cell(row.name), *_remarks(entry)])
        cells = [escaped(dimension) or by_axis.COPIED for dimension in row.dimensions]
        sizes = [row.size, row.optimizer][: len(figures)]
        yield _row([name, plain(row.shape), *cells, *sizes])
    if any("" in row.dimensions for row in rows):
        yield ""
        yield f"{by_axis.COPIED} is copied along that axis."


def _wide_table(view: show.View, entries: Sequence[show.Entry]) -> Iterator[str]:
    shard, *figures = _shown_figures(FIGURE_HEADINGS, view)
    yield from _heading([view.noun, DIMENSIONS_HEADING, shard], figures)
    for entry in entries:
        sharding = _code_in_a_cell(plain(joined(" × ", entry.dimensions)))
        described = " ".join([sharding, *_remarks(entry)])
        figures = _shown_figures(show.figures(entry), view)
        yield _row([_code_in_a_cell(entry.name), described, *figures])


def _shown_figures(figures: Figures, view: show.View) -> list[str]:
    if view.activations:  # they have no optimizer state
        return [figures.shard, figures.copies, figures.per_device]
    return list(figures)


def _remarks(entry: show.Entry) -> list[str]:
    tags = [escaped(tag) for tag, _ in entry.tags]
    return tags + [f"**{mark}**" for mark, _ in entry.marks]


def _heading(words: Sequence[str], figures: Sequence[str]) -> Iterator[str]:
    yield _row([*words, *figures])
    yield "|" + "---|" * len(words) + "--:|" * len(figures)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code_in_a_cell(text: str) -> str:
    return code(text).replace("|", "\\|")  # a bar ends the cell, even inside backticks


def _memory(dump: Dump, total: int) -> str:
    parts = [f"{name} {size(count)}" for name, count in memory.state_parts(dump)]
    sentence = f"**{size(total)} per device** ({' + '.join(parts)})"
    usable = memory.usable_bytes(dump)
    if usable:
        sentence += f", {plain(memory.verdict(total, usable))}"
    return sentence + "."
