"""The report of `explain`: why an array is sharded as it is, and which devices hold which shard."""

from collections.abc import Iterator, Sequence

from shardctl.core.arrays import Array, Role
from shardctl.core.dump import Dump
from shardctl.core.fold import Row
from shardctl.core.matching import Matches
from shardctl.core.step import is_per_layer
from shardctl.core.units import size
from shardctl.core.wording import listed, plural
from shardctl.report import notation
from shardctl.report.explain.grid import drawing
from shardctl.report.explain.reasons import reasons, rules_of
from shardctl.report.spans import TIE, Line, bold, dim, joined, line, wrapped

_MOST_EXPLAINED = 6
_MOST_NAMED = 3  # of the rows beyond those


def text(dump: Dump, matches: Matches, columns: int) -> Iterator[Line]:
    rows = matches.rows
    yield from notation.header(dump, columns)
    if matches.name:
        yield []
        yield from _logical_name(dump, matches, columns)
    for row in rows[:_MOST_EXPLAINED]:
        yield []
        yield from wrapped([bold(row.name)], columns)
        yield from of_a_row(dump, row, columns)

    left_out = rows[_MOST_EXPLAINED:]
    if left_out:
        names = listed([row.name for row in left_out], most=_MOST_NAMED)
        note = f"{len(left_out):,} more match; name one to see it: {names}"
        yield []
        yield from wrapped([dim(note)], columns)
    if matches.other_activations:
        yield []
        yield from wrapped([dim(_also_matched(matches.other_activations))], columns)


def _logical_name(dump: Dump, matches: Matches, columns: int) -> Iterator[Line]:
    name = bold(matches.name)
    if matches.named:
        count = plural(len(matches.named), "array")
        yield from wrapped(line(name, f" is a logical axis name of {count}."), columns)
        return
    said = line(name, " is a logical axis name that no array here has.")
    if dump.activations is None:
        said += line(" This source says nothing of its activations.")
    yield from wrapped(said, columns)
    yield from rules_of(matches.name, dump, columns)


def _also_matched(activations: Sequence[Array]) -> str:
    count = plural(len(activations), "activation")
    paths = listed([array.path for array in activations], most=_MOST_NAMED)
    return f"The pattern also matches {count}, which --activations explains: {paths}"


def of_a_row(dump: Dump, row: Row, columns: int) -> Iterator[Line]:
    array = row.first
    facts = joined(notation.DOT, map(line, _facts(dump, row)))
    yield from wrapped(facts, columns, line("  "))
    yield []
    yield from reasons(array, dump, columns)

    # JAX refuses such a spec, so there is no placement to draw.
    repeats_an_axis = len(set(array.axes)) < len(array.axes)
    if array.spec is not None and not repeats_an_axis:
        yield []
        yield from drawing(array, dump, columns)


def _facts(dump: Dump, row: Row) -> Iterator[str]:
    """Those that the source gives."""
    array = row.first
    if array.is_in_the_step:
        yield _part_in_the_step(array)
    if array.dtype is not None:
        yield array.dtype
    if array.shard_shape is not None:
        yield f"shard {notation.shape(array.shard_shape)}"
    if array.spec is not None:
        yield plural(dump.copies(array), "copy", "copies")
    if array.bytes_per_device is not None:
        memory = size(array.bytes_per_device).replace(" ", TIE) + " per device"
        if array.host:
            memory += " on host"
        yield memory
    if row.slots:
        slots_per_array = len(row.slots) // len(row.arrays)
        yield f"{plural(slots_per_array, 'optimizer slot')} with the same sharding"
    if array.must_divide:
        yield f"{array.must_divide} needs every split of it to be even"


def _part_in_the_step(array: Array) -> str:
    if array.role is Role.INPUT:
        return "the step's input"
    if is_per_layer(array.path):
        return "an activation of each layer"
    return "an activation"
