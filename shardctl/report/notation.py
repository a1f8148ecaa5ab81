"""The one spelling of a sharding, a mesh, a topology, a time and a device's memory.

In `8192 embed/fsdp × 28672 mlp/tensor`, each size has its logical name and its mesh axes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from shardctl.core.arrays import Array, Shape
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.wording import plural, quantity, size
from shardctl.report.document import Fact, Facts, Heading, Memory, Row
from shardctl.report.spans import TIE, Line, Span, axis_colour, bold, dim, joined, line

TIMES = dim(f"{TIE}× ")
DOT = dim(" · ")
_SMALLEST_ROUNDED_COUNT = 1000  # `quantity` writes a smaller one exactly


def axis(name: str, text: str = "") -> Span:
    """An axis's name, or other text, in that axis's colour."""
    return text or name, axis_colour(name)


def axes(names: Iterable[str]) -> Line:
    return joined(dim(","), [[axis(name)] for name in names])


def sized_axes(sizes: Iterable[tuple[str, int]], separator: Span = TIMES) -> Line:
    return joined(separator, [[axis(name, f"{name}={count}")] for name, count in sizes])


def dimensions(array: Array, mesh: Mesh, size_one: bool = False) -> list[Line]:
    """One entry per dimension. Mesh axes of size 1 are left out unless `size_one`."""
    parts = []
    entries = zip_longest(array.shape or (), array.spec or (), array.logical or ())
    for index, (length, mesh_axes, _) in enumerate(entries):
        part = _size_and_name(array, index, length)
        if mesh_axes and not size_one:
            # An axis that the mesh lacks stays, since it is a mistake.
            mesh_axes = [name for name in mesh_axes if mesh.sizes.get(name) != 1]
        if mesh_axes:
            part = line(part, dim("/"), axes(mesh_axes))
        parts.append(part)
    if parts:
        return parts
    if array.shape == ():
        return [[dim("scalar")]]
    return [[dim("not sharded")]]


def _size_and_name(array: Array, index: int, length: int | None) -> Line:
    name = array.name_of(index)
    number = "?" if length is None else str(length)
    if not name:
        return line(number)
    if array.shape is None:
        return line(name)
    return line(number, dim(TIE + name))


def sharding(array: Array, mesh: Mesh, size_one: bool = False) -> Line:
    return joined(TIMES, dimensions(array, mesh, size_one))


def placement(array: Array, mesh: Mesh) -> Line:
    """The sharding, and what it leaves on one device."""
    shard = ""
    if array.shard_shape:
        shard = f" · shard{TIE}{shape(array.shard_shape)}"
    memory = " on host" if array.host else ""
    return line(sharding(array, mesh), dim(shard), memory)


def shape(sizes: Shape | None) -> str:
    if sizes is None:
        return "?"
    if not sizes:
        return "scalar"
    return "×".join(map(str, sizes))


def launch_name(dump: Dump) -> str:
    if dump.topology is None:
        return dump.model
    return f"{dump.model} on {dump.topology}"


def mesh_line(dump: Dump, size_one: bool = False) -> Line:
    if not dump.mesh.sizes:
        return [dim("not given")]
    sizes = dump.mesh.sizes if size_one else dump.mesh.active
    if not sizes:
        return [dim("one device")]
    parts = []
    for name, count in sizes.items():
        parts.append(line(axis(name, f"{name}={count}"), dim(_crossing(dump, name))))
    return joined(TIMES, parts)


def _crossing(dump: Dump, name: str) -> str:
    """Say how much of an axis crosses slices, if any of it does."""
    across = dump.mesh.dcn(name)
    if across <= 1:
        return ""
    slice_word = dump.topology.slice_word if dump.topology else "slice"
    if across == dump.mesh.sizes[name]:
        return f" (across {slice_word}s)"
    return f" ({across} across {slice_word}s)"


def topology_line(dump: Dump) -> Line:
    topology = dump.topology
    if topology is None:
        if dump.mesh.sizes:
            return line(dim("not given"), DOT, plural(dump.mesh.devices, "device"))
        return [dim("not given")]

    devices = plural(topology.devices, "device")
    chips = f"{shape(topology.shape)} chips"
    if topology.slices > 1:
        devices += f" in {plural(topology.slices, topology.slice_word)}"
        chips += " each"
    facts = [str(topology), devices]
    if topology.shape:
        facts.append(chips)
    facts.append(f"{size(topology.chip.memory)} usable per device")
    return joined(DOT, map(line, facts))


def title(dump: Dump) -> Line:
    count = dump.parameters
    if not count:
        return line(bold(dump.model), _frozen(dump))
    noun = "parameters"
    if any(array.is_parameter and not array.trainable for array in dump.arrays.values()):
        noun = "trainable parameters"
    exact = ""
    if count >= _SMALLEST_ROUNDED_COUNT:
        exact = f" ({count:,})"
    return line(bold(dump.model), f"  {quantity(count)} {noun}", dim(exact))


def _frozen(dump: Dump) -> str:
    count = 0
    for array in dump.arrays.values():
        if array.is_parameter and array.shape is None:
            return ""
        if array.is_parameter:
            count += math.prod(array.shape or ())
    return f"  {quantity(count)} frozen parameters" if count else ""


def header(dump: Dump, *facts: Fact, size_one: bool = False) -> tuple[Heading, Facts]:
    """Name the model, its topology and its mesh, and then those other facts that have a text."""
    known = [("topology", topology_line(dump)), ("mesh", mesh_line(dump, size_one))]
    known += [(label, text) for label, text in facts if text]
    return Heading(title(dump)), Facts(known)


def batch_size(batch: Array) -> str:
    if batch.shape is None or len(batch.shape) != 2:
        return shape(batch.shape)
    sequences, length = batch.shape
    return f"{plural(sequences, 'sequence')} of {plural(length, 'token')}"


def memory(
    parts: Mapping[str, int],
    limit: int | None,
    limit_name: str = "usable",
    below: Sequence[Row] = (),
) -> Memory:
    """Set the parts of a device's memory against its limit, with other totals `below` theirs."""
    total = sum(parts.values())
    share: Line = []
    if limit:
        words = f"{total / limit:.0%} of {size(limit)} {limit_name}"
        share = line(words)
        if total > limit:
            share = [(f"{words}: {size(total - limit)} over", "error")]
    return Memory(parts, limit, [total_row("per device", total, share), *below])


def total_row(name: str, count: int, remark: Line) -> Row:
    return Row([[bold(name)], [bold(size(count))], remark])


def host_rows(count: int, limit: int | None) -> list[Row]:
    """Give the total that is offloaded to the host a row, or none if nothing is."""
    if not count:
        return []
    share = line("for each device; the host's memory is not known")
    if limit:
        words = f"{count / limit:.0%} of the {size(limit)} that it has for each device"
        share = line((words, "error" if count > limit else ""))
    return [total_row("on the host", count, share)]
