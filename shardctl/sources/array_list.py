"""An array list: shapes, names and specs that someone has written down."""

from functools import partial
from typing import Any

from shardctl.core.arrays import OPT_STATE, PARAMS, Array
from shardctl.core.diagnostics import Diagnostic, Origin
from shardctl.core.dump import Dump, build
from shardctl.core.mesh import Mesh
from shardctl.core.request import Request
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.sources import sections
from shardctl.sources.source import Found, Given, Placing

# A list may be an edited dump, so a dump's results are allowed too.
_SWITCHES = ["zero1", "allow_split_physical_axes", "omits_size_one_axes"]
_KEYS = [
    "model", "topology", "slices", "mesh", "mesh_axes", "across_slices", "layout", "rules",
    "path_rules", "totals", "arrays", "activations", *_SWITCHES,
]  # fmt: skip
_LAYOUT_KEYS = ["framework", "ici", "dcn", "sizes", "ignores_slices", "custom_mesh", *_SWITCHES]
_ARRAY_KEYS = [
    "shape", "dtype", "logical", "spec", "trainable", "host", "shard_shape", "bytes_per_device",
    "declared",
]  # fmt: skip


def read(given: Given) -> Found:
    document = given.documents[0]
    slices, notes = _listed_slices(document, given.request)
    fields.only_keys(document, _KEYS, document.origin())
    if isinstance(document.get("layout"), dict):
        fields.only_keys(document["layout"], _LAYOUT_KEYS, sections.layout_origin(document))
    dump = build(
        sections.model(document),
        _arrays(document),
        sections.layout(document),
        sections.topology(document),
        Mesh({}),
    )
    return Found(
        dump.noting(*notes),
        Placing.NEEDED,
        slices=slices,
        notes_once_placed=partial(_unused_keys, document),
    )


def _arrays(document: Table) -> list[Array]:
    table = sections.array_table(document)
    arrays = [_array(path, entry, table.origin(path)) for path, entry in table.items()]
    if any(array.path.startswith(PARAMS) for array in arrays):
        return arrays
    # A list that never says `params/` is a list of parameters.
    named = []
    for array in arrays:
        if not array.path.startswith(OPT_STATE):
            array = array._replace(path=PARAMS + array.path)
        named.append(array)
    return named


def _array(path: Any, entry: Any, at: Origin) -> Array:
    written = sections.array_fields(entry, at)
    fields.only_keys(written, _ARRAY_KEYS, at)
    if written.get("shape") is None:
        raise fields.expected("a shape", None, at, "[8192, 28672]")
    array = sections.array(written, at)
    return array._replace(
        path=fields.name(path, at), dtype=array.dtype or "float32", declared=array.spec, origin=at
    )


def _listed_slices(document: Table, request: Request) -> tuple[int | None, list[Diagnostic]]:
    """In a list with no topology, `slices` counts those of `-t`. Otherwise a note may be due."""
    slices = sections.slices(document)
    if slices == 1 or request.slices is not None:
        return None, []
    at = document.origin("slices")
    has_topology = document.get("topology") is not None
    if request.topology is None:
        if has_topology:
            return None, []
        return None, [
            Diagnostic.warning(f"slices: {slices} has no effect without a topology", at, "add -t")
        ]
    if has_topology:
        message = f"-t takes the place of the list's topology and of its {slices} slices"
        return None, [Diagnostic.note(message, at, f"add --slices {slices} to keep them")]
    return slices, []


def _unused_keys(document: Table, placed: Dump) -> list[Diagnostic]:
    """A dump's `across_slices` and `activations` are results, and not settings."""
    notes = []
    if document.get("activations") is not None:
        at = document.origin("activations")
        notes.append(Diagnostic.note("activations has no effect in an array list", at))
    written = document.get("across_slices")
    if not written or written == placed.mesh.across_slices:
        return notes
    advice = (
        "the outermost axes cross slices; to choose others, write layout: {ici: {...}, dcn: {...}}"
    )
    at = document.origin("across_slices")
    return [*notes, Diagnostic.warning("across_slices has no effect in an array list", at, advice)]
