"""The table of arrays: with a column for each mesh axis, or with every dimension spelt out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardctl.core import fold
from shardctl.core.arrays import PARAMS, Array, Role
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.wording import size
from shardctl.inspecting import View
from shardctl.report import notation
from shardctl.report.document import Arrangement, Column, Row, Table, column
from shardctl.report.spans import TIE, Line, Span, dim, joined, line

REPLICATED = "·"
_STACK = "layers"  # how the name of a scanned dimension ends
_IMPLIED_PREFIXES = ("activation_", "cache_")
_NARROWEST_DIMENSIONS = 44


class Entry(NamedTuple):
    """Arrays that are folded into one row. Bytes are per device, and cover all of them."""

    name: str
    row: fold.Row
    tags: list[Span]
    findings: list[Span]  # the code of each, with its severity for a style
    copies: int | None
    bytes: int | None
    slot_bytes: int | None

    @property
    def total_bytes(self) -> int:
        return (self.bytes or 0) + (self.slot_bytes or 0)


def list_entries(
    dump: Dump,
    arrays: Sequence[Array],
    view: View,
    findings: Sequence[Diagnostic],
    tags: Mapping[str, Span] | None = None,
) -> list[Entry]:
    """Fold and sort arrays. With `tags`, a remark for some paths, all paths are shown in full."""
    if view.activations:
        rows = fold.unfolded(arrays)
    else:
        rows = fold.rows(dump, arrays, layers=not view.layers, slots=not view.slots)
    usual_dtype = commonest_dtype(dump, view.activations)
    marks_by_path: dict[str, list[Span]] = defaultdict(list)
    for finding in findings:
        for path in finding.paths:
            marks_by_path[path].append((finding.code, finding.severity))
    # A counter is shown if it was asked for, by --slots or by a filter, or if it has a finding.
    hides_counters = not view.slots and len(arrays) == len(dump.arrays)

    entries = []
    for row in rows:
        array = row.first
        marks = [mark for each in row.arrays + row.slots for mark in marks_by_path[each.path]]
        if hides_counters and _is_counter(array) and not marks:
            continue
        own_tags = _tags(array, usual_dtype)
        if tags and array.path in tags:
            own_tags.append(tags[array.path])
        entry = Entry(
            name=row.name.removeprefix(PARAMS) if tags is None else row.name,
            row=row,
            tags=own_tags,
            findings=list(dict.fromkeys(marks)),
            copies=None if array.spec is None else dump.copies(array),
            bytes=known_sum(each.bytes_per_device for each in row.arrays),
            slot_bytes=known_sum(each.bytes_per_device for each in row.slots),
        )
        entries.append(entry)

    if view.sort == "bytes":
        entries.sort(key=lambda entry: entry.total_bytes, reverse=True)
    elif view.sort == "copies":
        entries.sort(key=lambda entry: (entry.copies or 0, entry.bytes or 0), reverse=True)
    return entries


def known_sum(counts: Iterable[int | None]) -> int | None:
    """Add up sizes. The sum is None if there are none, or if one is not known."""
    total = None
    for count in counts:
        if count is None:
            return None
        total = (total or 0) + count
    return total


def commonest_dtype(dump: Dump, among_activations: bool = False) -> str | None:
    """Find the usual dtype of the activations, or of the state less its scalars and slots."""
    if among_activations:
        arrays = [
            each for each in (dump.activations or {}).values() if each.role is Role.ACTIVATION
        ]
    else:
        arrays = [
            each for each in dump.arrays.values() if each.shape and not each.is_optimizer_state
        ]
    counts = Counter(array.dtype for array in arrays)
    return max(counts, key=lambda dtype: counts[dtype], default=None)


def _is_counter(array: Array) -> bool:
    return array.shape == () and (array.is_optimizer_state or array.path == "step")


def _tags(array: Array, usual_dtype: str | None) -> list[Span]:
    """List what sets an array apart from the rest."""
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


def wide_table(entries: Sequence[Entry], mesh: Mesh, view: View, noun: str) -> Table:
    """Spell out each array's dimensions, with its shard and its copies."""
    dimensions = column("size name/axes")._replace(
        when_narrow="wrap", narrowest=_NARROWEST_DIMENSIONS, is_code=True
    )
    columns = [column(noun)._replace(is_code=True), dimensions]
    columns += [column(title, ">") for title in ("shard", "copies", "per device")]
    has_slots = any(entry.slot_bytes is not None for entry in entries)
    if has_slots:
        columns.append(column("optimizer", ">"))

    rows = []
    for entry in entries:
        array = entry.row.first
        cells = [line(entry.name), notation.sharding(array, mesh, view.size_one)]
        cells += map(line, [notation.shape(array.shard_shape), *figures(entry)])
        rows.append(Row(cells[: len(columns)], entry.tags, entry.findings))
    return Table(columns, rows, _arrangement(view))


def axis_table(entries: Sequence[Entry], mesh: Mesh, view: View) -> Table:
    """Give each mesh axis a column, which names the dimension that it splits."""
    spelt_out = wide_table(entries, mesh, view, view.noun)
    entries = [sized_for(entry, mesh) for entry in entries]
    titles = axis_titles(mesh, view)
    columns = [column(view.noun)._replace(is_code=True), column("shape", ">")]
    columns += [Column(title, when_narrow="abbreviate") for title in titles.values()]
    columns.append(column(size_title(mesh), ">")._replace(has_bars=True))
    if any(entry.slot_bytes is not None for entry in entries):
        columns.append(column("optimizer", ">")._replace(when_narrow="drop"))

    rows = []
    legend = []
    for entry, (name, shape) in zip(entries, _names_and_shapes(entries, mesh, view), strict=True):
        array = entry.row.first
        _copies, *sizes = figures(entry)
        cells = [line(name), shape, *[axis_cell(array, axis) for axis in titles], *map(line, sizes)]
        rows.append(Row(cells[: len(columns)], entry.tags, entry.findings, weight=entry.bytes or 0))
        if not all(split_by(array, axis) for axis in titles):
            legend = [f"{REPLICATED} is replicated along that axis"]
    return Table(columns, rows, _arrangement(view), legend, spelt_out)


def _arrangement(view: View) -> Arrangement:
    if view.sort != "path":
        return "flat"
    return "tree in order" if view.activations else "tree"


def figures(entry: Entry) -> tuple[str, str, str]:
    """Spell an entry's copies, its size, and that of its optimizer slots."""
    return (
        "?" if entry.copies is None else f"{entry.copies:,}",
        "?" if entry.bytes is None else size(entry.bytes),
        "" if entry.slot_bytes is None else size(entry.slot_bytes),
    )


def size_title(mesh: Mesh) -> str:
    return "per device" if mesh.sizes else "size"


def sized_for(entry: Entry, mesh: Mesh) -> Entry:
    """Give an entry its global sizes if there is no mesh, as in a checkpoint that names none."""
    if mesh.sizes:
        return entry
    return entry._replace(
        bytes=known_sum(array.nbytes for array in entry.row.arrays),
        slot_bytes=known_sum(array.nbytes for array in entry.row.slots),
    )


def axis_titles(mesh: Mesh, view: View) -> dict[str, Line]:
    sizes = mesh.sizes if view.size_one else mesh.active
    return {axis: notation.sized_axes([(axis, count)]) for axis, count in sizes.items()}


def axis_cell(array: Array, axis: str) -> Line:
    dimension = split_by(array, axis)
    return [notation.axis(axis, dimension) if dimension else dim(REPLICATED)]


def split_by(array: Array, axis: str) -> str:
    """Name the dimension that an axis splits, or nothing if the array is replicated along it."""
    if array.spec is None:
        return "?"
    names = []
    for index, axes in enumerate(array.spec):
        if axis in axes:
            names.append(_dimension_name(array, index))
    return "+".join(names)


def _dimension_name(array: Array, index: int) -> str:
    name = array.name_of(index)
    for prefix in _IMPLIED_PREFIXES:
        name = name.removeprefix(prefix)
    return name or f"dim{TIE}{index}"


def _names_and_shapes(
    entries: Sequence[Entry], mesh: Mesh, view: View
) -> Iterator[tuple[str, Line]]:
    folders = Counter(entry.name.rpartition("/")[0] for entry in entries)
    names = {entry.name for entry in entries}
    for entry in entries:
        if view.sort == "path":
            name, shape = _move_stacks_to_folders(entry.name, entry.row.first, mesh)
        else:
            name, shape = entry.name, coloured_shape(entry.row.first, mesh)
        folder = entry.name.rpartition("/")[0]
        if folders[folder] == 1 and folder not in names:
            name = name.removesuffix("/kernel")  # it says nothing where there is no bias
        yield name, shape


def _move_stacks_to_folders(name: str, array: Array, mesh: Mesh) -> tuple[str, Line]:
    """Move a scan's dimension from the shape to its folder's name, unless an axis splits it."""
    if len(array.logical or ()) != len(array.shape or ()):  # then names may be out of place
        return name, coloured_shape(array, mesh)
    *folders, leaf = name.split("/")
    moved = set()
    for index, length in enumerate(array.shape or ()):
        dimension = array.name_of(index)
        is_a_stack = dimension.endswith(_STACK) and dimension in folders
        if is_a_stack and not splitting_axes(array, index, mesh):
            folders[folders.index(dimension)] = f"{dimension}{TIE}×{length}"
            moved.add(index)
    return "/".join([*folders, leaf]), coloured_shape(array, mesh, frozenset(moved))


def coloured_shape(array: Array, mesh: Mesh, without: frozenset[int] = frozenset()) -> Line:
    """Spell an array's shape, with each size in the colour of the first axis that splits it."""
    if not array.shape:
        return [dim(notation.shape(array.shape))]
    sizes = []
    for index, length in enumerate(array.shape):
        if index in without:
            continue
        axes = splitting_axes(array, index, mesh)
        if axes:
            sizes.append([notation.axis(axes[0], str(length))])
        else:
            sizes.append(line(str(length)))
    return joined(dim("×"), sizes) or [dim("scalar")]


def splitting_axes(array: Array, index: int, mesh: Mesh) -> tuple[str, ...]:
    if array.spec is None or index >= len(array.spec):
        return ()
    return mesh.splitting(array.spec[index])
