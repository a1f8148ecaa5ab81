"""The two files of MaxText's own dump script, read and written."""

import json
import os
import re
from typing import Any, NamedTuple

from shardctl.core import limits
from shardctl.core.arrays import OPT_STATE, PARAMS, Array, owners, path_order
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.dump import Dump, build
from shardctl.core.mesh import Mesh, MeshPlan, axis_size
from shardctl.io import fields, inputs
from shardctl.io.documents import Table
from shardctl.maxtext.framework import LAYOUT

NAMED = "named_shardings.json"
LOGICAL = "logical_shardings.json"
_WRITE_AGAIN = "write the file again"


class _Entry(NamedTuple):
    fields: Table
    at: Origin

    @property
    def partition_spec(self) -> Any:
        return self.fields["partition_spec"] or []


def read(documents: list[Table]) -> Dump:
    """One of the two files, or both. They have no model name, dtypes, rules or topology."""
    named: dict[str, _Entry] = {}
    logical: dict[str, _Entry] = {}
    for document in documents:
        inputs.remember(document.file, is_dump=True)
        entries = _entries(document)
        if "mesh" in next(iter(entries.values())).fields:
            named.update(entries)
        else:
            logical.update(entries)
    if named and logical and named.keys() != logical.keys():
        odd = min(named.keys() ^ logical.keys())
        raise ShardctlError(
            f"{NAMED} and {LOGICAL} disagree: only one of them has {odd}",
            at=documents[0].origin(),
            help="write both again, or name one of them",
        )

    mesh = _mesh(named) if named else Mesh({})
    if named and _names_only_mesh_axes(logical, mesh):  # as it does under NNX
        logical = {}
    arrays = [_array(path, named.get(path), logical.get(path)) for path in named or logical]
    layout = LAYOUT._replace(
        mesh_plan=MeshPlan(mesh.sizes) if named else None,
        omits_size_one_axes=_omits_size_one_axes(arrays, mesh),
    )
    return build("MaxText", arrays, layout, None, mesh)


def _path(key: str) -> str | None:
    """The path of a Linen or NNX key; None for random-number bookkeeping."""
    parts = [part.strip(".[]'") for part in key.removesuffix("/.value").split("/")]
    if any(part.endswith("rngs") for part in parts):
        return None
    if key.startswith("."):
        if "params" in parts[1:]:  # Linen's name for the collection
            del parts[parts.index("params", 1)]
    elif parts[0] == "model":
        parts[0] = "params"
    elif parts[0] == "optimizer":
        del parts[0]
    return "/".join(parts)


def _entries(document: Table) -> dict[str, _Entry]:
    entries = {}
    for key, entry in document.items():
        at = document.origin(key)
        if not isinstance(entry, Table) or "partition_spec" not in entry:
            message = f"{fields.shown(key)} has no partition_spec"
            raise ShardctlError(message, at=at, help=_WRITE_AGAIN)
        path = _path(fields.name(key, at))
        if path:
            entries[path] = _Entry(entry, at)
    if not entries:
        raise ShardctlError("the file holds no arrays", at=document.origin())
    return entries


def _mesh(entries: dict[str, _Entry]) -> Mesh:
    first = next(iter(entries.values()))
    written = first.fields["mesh"]
    sizes = written.get("shape") if isinstance(written, Table) else None
    if not isinstance(sizes, Table) or not sizes:
        raise ShardctlError("the mesh has no shape", at=first.at, help=_WRITE_AGAIN)
    for path, entry in entries.items():
        if entry.fields.get("mesh") != written:
            message = f"{path} is on another mesh than the first array"
            raise ShardctlError(message, at=entry.at, help=_WRITE_AGAIN)
    limits.require_within(len(sizes), limits.RANK, "mesh axes", first.at)

    order = written.get("axis_names")
    # By repr, since a damaged file may hold anything here.
    if not isinstance(order, list) or sorted(map(repr, order)) != sorted(map(repr, sizes)):
        order = list(sizes)
    checked = {}
    for axis in order:
        name = fields.name(axis, first.at)
        checked[name] = axis_size(name, sizes[name], first.at)
    return MeshPlan(checked, None, first.at).alone()


def _names_only_mesh_axes(entries: dict[str, _Entry], mesh: Mesh) -> bool:
    names: set[str] = set()
    for entry in entries.values():
        names.update(*fields.spec(entry.partition_spec, entry.at))
    return names <= mesh.sizes.keys()


def _array(path: str, named: _Entry | None, logical: _Entry | None) -> Array:
    entry = named or logical
    assert entry is not None
    array = Array(path, shape=None, dtype=None, origin=entry.at)
    if entry.fields.get("shape") is not None:
        array = array._replace(shape=fields.shape(entry.fields["shape"], entry.at))
    if named:
        array = array._replace(declared=fields.spec(named.partition_spec, entry.at))
    if logical:
        array = array._replace(logical=fields.logical_names(logical.partition_spec, entry.at))
    return array


def _omits_size_one_axes(arrays: list[Array], mesh: Mesh) -> bool:
    used: set[str] = set()
    for array in arrays:
        used.update(*array.declared or ())
    return 1 in mesh.sizes.values() and used <= mesh.active.keys()


def files(dump: Dump, folder: str) -> dict[str, bytes]:
    """Both files, by their paths."""
    if not folder:
        raise ShardctlError("the output path is empty", help="name a folder")
    if not dump.mesh.sizes:
        raise ShardctlError(
            "MaxText's files need a mesh, and this source has none",
            help="add -t, --mesh and --rules",
        )
    mesh = {"axis_names": list(dump.mesh.sizes), "shape": dump.mesh.sizes}
    owner = owners(dump.arrays)
    named = {}
    logical: dict[str, Any] = {}
    for path in sorted(dump.arrays, key=_jax_order):
        array = dump.arrays[path]
        key = _key(path, owner.get(path))
        if path == OPT_STATE + "count" and OPT_STATE + "is_skipped" in dump.arrays:
            key = ".opt_state/['count']"  # the state for skipping spikes is a dictionary
        named[key] = {"mesh": mesh, "partition_spec": _partition_spec(array), "shape": array.shape}
        logical[key] = {"partition_spec": array.logical or [], "shape": array.shape}
    return {
        os.path.join(folder, NAMED): json.dumps(named, indent=2).encode(),
        os.path.join(folder, LOGICAL): json.dumps(logical, indent=2).encode(),
    }


def _jax_order(path: str) -> tuple[int, list[str]]:
    """The step, then the parameters, then the optimizer's state."""
    group, _ = path_order(path)
    return (group + 1) % 3, path.split("/")


def _key(path: str, owner: str | None) -> str:
    """Linen's key: optax's state is named tuples, and the parameters are a dictionary."""
    if path.startswith(PARAMS):
        return ".params" + _dictionary_key(path)
    if owner is not None:
        slot = path.removesuffix("/" + owner.removeprefix(PARAMS))
        if slot != path:
            return _tuple_key(slot) + _dictionary_key(owner)
    return _tuple_key(path)


def _dictionary_key(path: str) -> str:
    return "".join(f"/['{part}']" for part in path.split("/"))


def _tuple_key(path: str) -> str:
    parts = [f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("/")]
    key = "/".join(parts)
    # The two wrappers that keep their state in a dictionary.
    key = re.sub(r"(?<=\.inner_states/)\.(\w+)", r"['\1']", key)
    spike_fields = r"^\.opt_state/\.(inner_state|losses|grad_norms|is_skipped)\b"
    return re.sub(spike_fields, r".opt_state/['\1']", key)


def _partition_spec(array: Array) -> list[Any]:
    entries: list[Any] = []
    for axes in array.spec or ():
        if len(axes) == 1:
            entries.append(axes[0])
        else:
            entries.append(axes or None)
    # A dimension has an entry only if it has a logical name or a split.
    while len(entries) > len(array.logical or ()) and entries[-1] is None:
        entries.pop()
    return entries
