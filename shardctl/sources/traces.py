"""A trace as it is stored in JSON, read back for `diff`."""

from typing import Any, NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.dump import Dump, Layout
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.core.wording import parse_dtype
from shardctl.io import fields
from shardctl.io.documents import Table, item_origin
from shardctl.sources import sections

_STOPPING = ("refused", "does-not-compile", "sharding-type", "indivisible")


class Route(NamedTuple):
    """Collectives are matched by this, and not by their lines, which any edit moves."""

    kind: str
    axes: Axes
    crosses_slices: bool


class StoredCollective(NamedTuple):
    route: Route
    calls: int
    bytes: int
    at: Origin | None


class StoredBuffer(NamedTuple):
    title: str
    bytes: int


class StoredTrace(NamedTuple):
    """What the trace did not know, or its release did not write, is None."""

    file: str
    jax: str | None
    backend: str | None
    errors: set[str]  # the codes of its findings
    dump: Dump  # its mesh, with the inputs and the outputs
    collectives: list[StoredCollective] | None
    peak: int | None
    host: int | None
    buffers: list[StoredBuffer]

    @property
    def was_stopped(self) -> bool:
        """Whether an error came before the compiler, so that it says nothing of the step."""
        return self.collectives is None and not self.errors.isdisjoint(_STOPPING)


def read_trace(document: Table) -> StoredTrace:
    memory = _table(document["memory"], document.origin("memory"))
    arrays = _arrays(document, "inputs") | _arrays(document, "outputs")
    mesh = Mesh(sections.sizes(document.get("mesh"), document.origin("mesh")))
    findings = _tables(document, "findings")

    collectives = None
    if document["collectives"] is not None:
        collectives = [_collective(entry) for entry in _tables(document, "collectives")]

    return StoredTrace(
        file=document.file,
        jax=_text(document, "jax") or None,
        backend=_text(document, "backend") or None,
        errors={_text(each, "code") for each in findings if each.get("severity") == "error"},
        dump=Dump(document.file, None, mesh, Layout(), arrays),
        collectives=collectives,
        peak=_count_if_known(memory, "peak_bytes"),
        host=_count_if_known(memory, "host_bytes"),
        buffers=[_buffer(entry) for entry in _tables(memory, "buffers")],
    )


def _damaged(what: str, value: Any, at: Origin) -> ShardctlError:
    message = f"expected {what}, found {fields.shown(value)}"
    return ShardctlError(message, at=at, help="write it again with `shardctl trace -o`")


def _table(value: Any, at: Origin) -> Table:
    if not isinstance(value, Table):
        raise _damaged("a mapping", value, at)
    return value


def _tables(table: Table, key: str) -> list[Table]:
    entries = table.get(key)
    if entries is None:
        return []
    at = table.origin(key)
    if not isinstance(entries, list):
        raise _damaged(f"a list of {key}", entries, at)
    return [_table(entry, item_origin(entries, index, at)) for index, entry in enumerate(entries)]


def _text(table: Table, key: str) -> str:
    if table.get(key) in (None, ""):
        return ""
    return fields.name(table[key], table.origin(key))


def _count(table: Table, key: str) -> int:
    count = fields.whole_number(table.get(key))
    if count is None or count < 0:
        raise _damaged(f"a whole number for {key}", table.get(key), table.origin(key))
    return count


def _count_if_known(table: Table, key: str) -> int | None:
    if table.get(key) is None:
        return None
    return _count(table, key)


def _place(entry: Table) -> Origin | None:
    key = "called_from" if entry.get("called_from") else "at"
    if entry.get(key) is None:
        return None
    place = _table(entry[key], entry.origin(key))
    return Origin(_text(place, "file"), _count_if_known(place, "line"))


def _collective(entry: Table) -> StoredCollective:
    route = Route(
        kind=fields.name(entry.get("kind"), entry.origin("kind")),
        axes=fields.axes(entry.get("axes"), entry.origin("axes")),
        crosses_slices=entry.get("crosses_slices") is True,
    )
    return StoredCollective(route, _count(entry, "calls"), _count(entry, "bytes"), _place(entry))


def _buffer(entry: Table) -> StoredBuffer:
    title = f"{_text(entry, 'kind')} {_text(entry, 'name')}".strip()
    return StoredBuffer(title, _count(entry, "bytes"))


def _arrays(document: Table, key: str) -> dict[str, Array]:
    if document.get(key) is None:
        return {}
    table = _table(document[key], document.origin(key))
    arrays = {}
    for path, entry in table.items():
        at = table.origin(path)
        arrays[path] = _array(fields.name(path, at), _table(entry, at), at)
    return arrays


def _array(path: str, entry: Table, at: Origin) -> Array:
    spec = None
    if entry.get("spec") is not None:
        spec = fields.spec(entry["spec"], at)
    shard_shape = None
    if entry.get("shard_shape") is not None:
        shard_shape = fields.shape(entry["shard_shape"], at)
    shape = fields.shape(entry.get("shape"), at)
    dtype = parse_dtype(entry["dtype"], at) if entry.get("dtype") else None
    return Array(path, shape, dtype, spec=spec, shard_shape=shard_shape)
