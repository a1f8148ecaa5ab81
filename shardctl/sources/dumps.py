"""Reads shardctl's own dumps."""

from collections.abc import Mapping
from typing import Any

from shardctl.core.arrays import BATCH, Array, Role
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.dump import Dump, build, place
from shardctl.core.dumpfile import FORMAT
from shardctl.core.mesh import Mesh, MeshPlan
from shardctl.core.topology import Topology
from shardctl.core.wording import plural
from shardctl.io import fields, inputs
from shardctl.io.documents import Table
from shardctl.sources import sections
from shardctl.sources.source import Found, Given, Placing


class NewerFormat(ShardctlError):
    """A later shardctl wrote this dump, so it must be left as it is."""


def read(given: Given) -> Found:
    return Found(read_stored(given.documents[0]), Placing.IF_ASKED)


def read_stored(document: Table) -> Dump:
    inputs.remember(document.file, is_dump=True)
    if document["format"] != FORMAT:
        written = fields.shown(document["format"])
        message = f"the dump's format is {written}, and this shardctl reads {FORMAT}"
        raise NewerFormat(message, at=document.origin("format"), help="upgrade shardctl")
    if document.get("mesh_axes"):
        _put_axes_in_order(document)
    layout = sections.layout(document)
    topology = sections.topology(document)
    mesh = _mesh(document, topology)
    stored = _arrays(sections.array_table(document))
    dump = build(sections.model(document), stored, layout, topology, mesh)
    if len(mesh.sizes) > 1 and "mesh_axes" not in document and list(document) == sorted(document):
        message = "something has sorted this dump's keys, so the order of its mesh axes may be lost"
        advice = "write the dump again, and keep JSON formatters off it"
        dump = dump.noting(Diagnostic.warning(message, document.origin("mesh"), advice))
    dump = _keep_stored_specs(dump, stored)
    if document.get("activations") is None:
        return dump
    return dump._replace(activations=_activations(document, dump))


def _put_axes_in_order(document: Table) -> None:
    at = document.origin("mesh_axes")
    order = fields.names(document["mesh_axes"], at)
    sizes = document.get("mesh")
    if not isinstance(sizes, dict) or sorted(sizes) != sorted(order):
        message = "mesh_axes does not name the axes of the mesh"
        raise ShardctlError(
            message, at=at, help="list them, outermost first, or write the dump again"
        )
    document["mesh"] = {axis: sizes[axis] for axis in order}


def _activations(document: Table, dump: Dump) -> dict[str, Array]:
    layout = dump.layout._replace(path_rules=())
    arrays = []
    for array in _arrays(sections.array_table(document, "activations")):
        role = Role.INPUT if array.path == BATCH else Role.ACTIVATION
        arrays.append(array._replace(role=role))
    placed = place(arrays, layout, dump.mesh)
    for array in _overruling(arrays, placed):
        placed |= place([array], layout, dump.mesh)
    return placed


def _mesh(document: Table, topology: Topology | None) -> Mesh:
    at = document.origin("mesh")
    plan = MeshPlan(sections.sizes(document.get("mesh") or {}, at), None, at)
    mesh = plan.on(topology) if topology and plan.sizes else plan.alone()
    if document.get("across_slices") is None:
        return mesh
    across = sections.sizes(document["across_slices"], at)
    for axis, size in across.items():
        if size < 1 or mesh.ways([axis]) % size:
            message = "across_slices does not divide the mesh"
            raise ShardctlError(message, at=at, help="write the dump again")
    return mesh._replace(across_slices=across)


def _arrays(table: Table) -> list[Array]:
    parsed: dict[str, Array] = {}  # layers and moments repeat the same few entries
    arrays = []
    for path, entry in table.items():
        at = table.origin(path)
        key = repr(entry)
        if key not in parsed:
            parsed[key] = _array(entry, at)
        arrays.append(parsed[key]._replace(path=fields.name(path, at), origin=at))
    return arrays


def _array(entry: Any, at: Origin) -> Array:
    written = sections.array_fields(entry, at)
    array = sections.array(written, at)
    if "dtype" not in written:  # null would mean that it is not known
        array = array._replace(dtype="float32")
    if written.get("declared") is not None:
        array = array._replace(declared=fields.spec(written["declared"], at))
    if written.get("must_divide") is not None:
        array = array._replace(must_divide=fields.name(written["must_divide"], at))
    return array


def _keep_stored_specs(dump: Dump, stored: list[Array]) -> Dump:
    """The stored spec is the record. Where the rules do not lead to it, it was given outright."""
    kept = place(_overruling(stored, dump.arrays), dump.layout, dump.mesh)
    overruled = []
    for path, array in kept.items():
        if array.logical and dump.layout.rules and array.spec != dump.arrays[path].spec:
            overruled.append(array)
    dump = dump._replace(arrays={**dump.arrays, **kept})
    if not overruled:
        return dump
    message = (
        f"the stored spec of {plural(len(overruled), 'array')} "
        "is not what the dump's rules give, and is kept"
    )
    advice = "to apply other rules, use --rules"
    return dump.noting(Diagnostic.note(message, overruled[0].origin, advice))


def _overruling(stored: list[Array], placed: Mapping[str, Array]) -> list[Array]:
    """Find the arrays whose stored spec is not what the rules gave, and declare it outright."""
    found = []
    for array in stored:
        if array.spec is not None and array.spec != placed[array.path].spec:
            found.append(array._replace(declared=array.spec))
    return found
