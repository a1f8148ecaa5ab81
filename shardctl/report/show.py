"""The report of `show`: what it says in every format, and its text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from shardctl.core import fold
from shardctl.core.arrays import PARAMS, Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.units import size
from shardctl.core.wording import plural
from shardctl.report import axis_table, by_axis, memory, notation, step
from shardctl.report.axis_table import AxisTable
from shardctl.report.spans import TIE, Line, Span, dim, joined, line, wrapped
from shardctl.report.table import Figures, Row, table
from shardctl.report.tree import Arrangement, flat, tree, tree_in_order

Sort = Literal["path", "bytes", "copies"]

_MOST_SLOT_NAMES = 6


class View(NamedTuple):
    """Which arrays to show, and how."""

    arrays: Sequence[Array]
    layers: bool = False  # a row for each layer
    slots: bool = False  # a row for each optimizer slot and counter
    size_one: bool = False  # mesh axes of size 1 too
    sort: Sort = "path"
    activations: bool = False  # the arrays are the step's, and not the state's
    wide: bool = False  # every dimension's name and axes, in place of a column for each axis

    @property
    def noun(self) -> str:
        if self.activations:
            return "activation"
        return "parameter"


class Entry(NamedTuple):
    """A row, as every format shows it. Bytes are per device and cover all folded layers."""

    name: str
    row: fold.Row
    dimensions: list[Line]
    tags: list[Span]
    shard: str
    copies: int | None
    bytes: int | None
    slot_bytes: int | None
    marks: list[Span]  # the code of each finding, with its severity for a style


def text(dump: Dump, view: View, findings: Sequence[Diagnostic], columns: int) -> Iterator[Line]:
    yield from notation.header(dump, columns, view.size_one)
    label, fact = summary(dump, view)
    yield from notation.labelled(label, fact, columns)
    yield []
    yield from _table(dump, view, entries(dump, view, findings), columns)
    yield []
    if total_bytes(dump, view) is not None:
        yield from memory.bars(memory.state_parts(dump), memory.usable_bytes(dump), columns)
    notes = caveats(dump, view)
    if not view.activations and len(view.arrays) < len(dump.arrays):
        notes.append("Totals include the arrays that are filtered out.")
    yield from wrapped([dim(" ".join(notes))], columns)
    if findings:
        yield from wrapped(_findings_line(findings), columns)


def _table(dump: Dump, view: View, found: Sequence[Entry], columns: int) -> Iterator[Line]:
    lines = None
    if not view.wide:
        titles = (view.noun, size_title(dump))
        axes = list(by_axis.shown_axes(dump.mesh, view.size_one))
        rows = axis_rows(dump, view, found)
        lines = AxisTable(rows, dump.mesh, axes, _arrangement(view), titles).lines(columns)
    return lines or table_of(found, columns, _arrangement(view), view.noun)


def size_title(dump: Dump) -> str:
    """With no mesh, as in a checkpoint that names none, only the whole size is known."""
    return "per device" if dump.mesh.sizes else "size"


def axis_rows(dump: Dump, view: View, found: Sequence[Entry]) -> list[axis_table.Row]:
    axes = by_axis.shown_axes(dump.mesh, view.size_one)
    folders = Counter(entry.name.rpartition("/")[0] for entry in found)
    names = {entry.name for entry in found}
    rows = []
    for entry in found:
        array = entry.row.first
        name, shape = entry.name, by_axis.shape(array, dump.mesh)
        if view.sort == "path":
            name, shape = by_axis.stacked(name, array, dump.mesh)
        folder = entry.name.rpartition("/")[0]
        if folders[folder] == 1 and folder not in names:
            name = name.removesuffix("/kernel")  # it says nothing where there is no bias
        count, slots = sizes(dump, entry)
        row = axis_table.Row(
            name=name,
            shape=shape,
            dimensions=tuple(by_axis.split_by(array, axis) for axis in axes),
            bytes=count or 0,
            size="?" if count is None else size(count),
            optimizer="" if slots is None else size(slots),
            tags=entry.tags,
            severity=worst_severity(entry.marks),
        )
        rows.append(row)
    return rows


def sizes(dump: Dump, entry: Entry) -> tuple[int | None, int | None]:
    """Of its arrays and of their slots, as `size_title` has it."""
    if dump.mesh.sizes:
        return entry.bytes, entry.slot_bytes
    return _whole_bytes(entry.row.arrays), _whole_bytes(entry.row.slots)


def _whole_bytes(arrays: Sequence[Array]) -> int | None:
    counts = [array.nbytes for array in arrays]
    if not counts or None in counts:
        return None
    return sum(count or 0 for count in counts)


def facts(dump: Dump, view: View) -> dict[str, Line]:
    label, fact = summary(dump, view)
    return {
        "topology": notation.topology_line(dump),
        "mesh": notation.mesh_line(dump, view.size_one),
        label: fact,
    }


def summary(dump: Dump, view: View) -> tuple[str, Line]:
    """The header's last line, and its label."""
    if view.activations:
        return "batch", step.batch_line(dump)
    return "weights", state_line(dump)


def total_bytes(dump: Dump, view: View) -> int | None:
    """What the footer sets against a device's memory. A sum of activations would mean nothing."""
    if view.activations:
        return None
    return dump.bytes_per_device


def _arrangement(view: View) -> Arrangement:
    if view.sort != "path":
        return flat
    if view.activations:
        return tree_in_order
    return tree


def _findings_line(findings: Sequence[Diagnostic]) -> Line:
    marks = dict.fromkeys(_mark(finding) for finding in findings)
    codes = joined(", ", map(line, marks))
    return line(plural(len(findings), "finding"), ": ", codes, ". `shardctl check` has the fixes.")


def entries(
    dump: Dump, view: View, findings: Sequence[Diagnostic], tags: Mapping[str, Span] | None = None
) -> list[Entry]:
    """`tags` has a remark for some paths, as `trace` gives. With it, paths are shown in full."""
    marks_by_path = _marks_by_path(findings)
    if view.activations:
        usual_dtype = step.main_dtype(dump)
        rows = fold.unfolded(view.arrays)
    else:
        usual_dtype = main_dtype(dump)
        rows = fold.rows(dump, view.arrays, layers=not view.layers, slots=not view.slots)
    # A counter is shown if it was asked for, by --slots or by a filter, or if it has a finding.
    hides_counters = not view.slots and len(view.arrays) == len(dump.arrays)

    found = []
    for row in rows:
        array = row.first
        marks = _marks_of(row, marks_by_path)
        if hides_counters and _is_counter(array) and not marks:
            continue
        name = row.name
        own_tags = _tags(array, usual_dtype)
        if tags is None:
            name = name.removeprefix(PARAMS)
        elif array.path in tags:
            own_tags.append(tags[array.path])
        entry = Entry(
            name=name,
            row=row,
            dimensions=notation.dimensions(array, dump.mesh, view.size_one),
            tags=own_tags,
            shard=notation.shape(array.shard_shape),
            copies=None if array.spec is None else dump.copies(array),
            bytes=_total_bytes(row.arrays),
            slot_bytes=_total_bytes(row.slots),
            marks=marks,
        )
        found.append(entry)

    if view.sort == "bytes":
        found.sort(key=_bytes_with_slots, reverse=True)
    elif view.sort == "copies":
        found.sort(key=_copies_then_bytes, reverse=True)
    return found


def _bytes_with_slots(entry: Entry) -> int:
    return (entry.bytes or 0) + (entry.slot_bytes or 0)


def _copies_then_bytes(entry: Entry) -> tuple[int, int]:
    return entry.copies or 0, entry.bytes or 0


def _is_counter(array: Array) -> bool:
    return array.shape == () and (array.is_optimizer_state or array.path == "step")


def _tags(array: Array, usual_dtype: str | None) -> list[Span]:
    """What sets this array apart from the rest."""
    tags = []
    if array.dtype and array.dtype != usual_dtype:
        tags.append(dim(array.dtype))
    if array.host:
        tags.append(dim("on host"))
    if array.is_parameter and not array.trainable:
        tags.append(dim("not trained"))
    if array.must_divide:
        tags.append(dim(f"must{TIE}divide"))
    return tags


def _mark(finding: Diagnostic) -> Span:
    return finding.code, finding.severity


def _marks_by_path(findings: Sequence[Diagnostic]) -> Mapping[str, list[Span]]:
    marks: dict[str, list[Span]] = defaultdict(list)
    for finding in findings:
        mark = _mark(finding)
        for path in finding.paths:
            marks[path].append(mark)
    return marks


def _marks_of(row: fold.Row, marks_by_path: Mapping[str, list[Span]]) -> list[Span]:
    marks = []
    for array in row.arrays + row.slots:
        for mark in marks_by_path.get(array.path, ()):
            if mark not in marks:
                marks.append(mark)
    return marks


def _total_bytes(arrays: Sequence[Array]) -> int | None:
    """None if there are no arrays, or the size of one is not known."""
    if not arrays:
        return None
    total = 0
    for array in arrays:
        count = array.bytes_per_device
        if count is None:
            return None
        total += count
    return total


def figures(entry: Entry) -> Figures:
    copies = "?"
    if entry.copies is not None:
        copies = f"{entry.copies:,}"
    per_device = "?"
    if entry.bytes is not None:
        per_device = size(entry.bytes)
    optimizer = ""
    if entry.slot_bytes is not None:
        optimizer = size(entry.slot_bytes)
    return Figures(shard=entry.shard, copies=copies, per_device=per_device, optimizer=optimizer)


def table_of(
    found: Sequence[Entry], columns: int, arrange: Arrangement = tree, noun: str = "parameter"
) -> Iterator[Line]:
    rows = []
    for entry in found:
        row = Row(
            name=entry.name,
            dimensions=entry.dimensions,
            tags=entry.tags + entry.marks,
            figures=figures(entry),
            severity=worst_severity(entry.marks),
        )
        rows.append(row)
    return table(rows, columns, arrange, noun)


def worst_severity(marks: Sequence[Span]) -> str:
    if not marks:
        return ""
    if any(severity == "error" for _, severity in marks):
        return "error"
    return "warning"


def caveats(dump: Dump, view: View) -> list[str]:
    """What the memory per device leaves out."""
    if view.activations:
        return [step.SIZES_CAVEAT]
    whole = None if dump.mesh.sizes else _whole_bytes(list(dump.arrays.values()))
    if whole is not None:
        return [f"It holds {size(whole)} in all, and names no mesh. -t and --rules shard it."]
    if dump.bytes_per_device is None:
        return ["This source does not give every dtype, shape and spec, so memory is not known."]
    sentences = []
    on_host = _total_bytes([array for array in dump.arrays.values() if array.host])
    if on_host:
        sentences.append(f"Another {size(on_host)} per device is in host memory.")
    sentences.append("Activations and gradients are not counted.")
    return sentences


def main_dtype(dump: Dump) -> str | None:
    """The commonest dtype outside the optimizer. Scalars have no say."""
    dtypes = []
    for array in dump.arrays.values():
        if array.shape and not array.is_optimizer_state:
            dtypes.append(array.dtype)
    if not dtypes:
        return None
    counts = Counter(dtypes)
    return max(counts, key=lambda dtype: counts[dtype])


def state_line(dump: Dump) -> Line:
    """The dtype of the weights, and the optimizer's slots with any other dtype."""
    dtype = main_dtype(dump)
    count = sum(array.is_parameter for array in dump.arrays.values())
    weights = plural(count, "array")
    if dtype:
        weights += f", {dtype}"
    slots = _slot_names(dump, dtype)[:_MOST_SLOT_NAMES]
    if not slots:
        return line(weights)
    return line(weights, notation.DOT, f"optimizer slots {', '.join(slots)}")


def _slot_names(dump: Dump, usual_dtype: str | None) -> list[str]:
    dtypes_by_name: dict[str, set[str | None]] = defaultdict(set)
    for name, slot in fold.slots_by_name(dump):
        dtypes_by_name[name].add(slot.dtype)

    names = []
    for name, dtypes in dtypes_by_name.items():
        if usual_dtype in dtypes:
            names.append(name)
        else:
            dtype = min(map(str, dtypes))  # any one will do, if it is the same on every run
            names.append(f"{name} ({dtype})")
    return names
