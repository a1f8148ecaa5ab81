"""One item of an Orbax checkpoint: a tree of arrays, in files of their own or in a database."""

import base64
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from shardctl.core import limits
from shardctl.core.arrays import Shape
from shardctl.core.checkpoint import Checkpoint, Keys, NoCheckpoint, Stored
from shardctl.core.origin import Origin
from shardctl.core.rules import Spec
from shardctl.core.units import parse_dtype
from shardctl.io import fields
from shardctl.sources.checkpoints import parsing
from shardctl.sources.checkpoints.stores import Store

ITEM = "_METADATA"
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")
_INDEX = 1  # the type of a key that is a place in a list
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}

_Axes = tuple[tuple[str, int], ...]


class _Tree(NamedTuple):
    arrays: list[Keys]
    lists: dict[Keys, int]
    empty: set[Keys]


class _Sharding(NamedTuple):
    mesh: _Axes
    spec: Spec


def read_item(store: Store, folder: str, shown: str) -> Checkpoint | None:
    """`shown` is its path as the user would write it. None where the folder is no item."""
    content = store.read(parsing.joined(folder, ITEM))
    if content is None:
        return None
    file = parsing.joined(shown, ITEM)
    metadata = parsing.parsed(content, file)
    with parsing.understood(file):
        tree = _tree(metadata["tree_metadata"])
        is_zarr3 = bool(metadata.get("use_zarr3"))
    limits.require_within(len(tree.arrays), limits.ARRAYS, "arrays", Origin(file))

    # An older Orbax does not say whether there is a database.
    manifest = store.read(parsing.joined(folder, "manifest.ocdbt"))
    if manifest is not None and manifest.startswith(parsing.LFS_POINTER):
        raise parsing.lfs_pointer(parsing.joined(shown, "manifest.ocdbt"))
    in_ocdbt = manifest is not None
    names = [".".join(keys) for keys in tree.arrays]
    header = "zarr.json" if is_zarr3 else ".zarray"
    headers = store.read_all(folder, [f"{name}/{header}" for name in names], in_ocdbt)

    shardings = _shardings(store, folder, shown)
    mesh = _usual_mesh(shardings)
    described = cache(partial(_shape_and_dtype, shown))  # layers repeat the same few
    arrays = []
    for keys, name, content in zip(tree.arrays, names, headers, strict=True):
        if content is None:
            message = f"the checkpoint lists {parsing.printable(name)}, but does not hold it"
            raise NoCheckpoint(message, at=Origin(shown), help="copy it again, with all its files")
        sharding = shardings.get(name)
        spec = sharding.spec if sharding and sharding.mesh == mesh else None
        arrays.append(Stored(tuple(map(parsing.printable, keys)), *described(content), spec))

    checkpoint = Checkpoint(
        "Orbax", "item", shown, arrays, (), dict(mesh), tree.lists, frozenset(tree.empty)
    )
    if ("step",) in tree.arrays:
        return checkpoint._replace(read_step=partial(_step, store, folder, in_ocdbt, is_zarr3))
    return checkpoint


def _tree(entries: Mapping[str, Any]) -> _Tree:
    tree = _Tree([], {}, set())
    for entry in entries.values():
        keys = tuple(str(key["key"]) for key in entry["key_metadata"])
        for depth, key in enumerate(entry["key_metadata"]):
            if key["key_type"] == _INDEX:
                length = int(key["key"]) + 1
                tree.lists[keys[:depth]] = max(tree.lists.get(keys[:depth], 0), length)
        value = entry["value_metadata"]
        if value["value_type"] in _EMPTY_TYPES:
            tree.empty.add(keys)
        elif value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize") and keys:
            tree.arrays.append(keys)
    return tree


def _shape_and_dtype(shown: str, content: bytes) -> tuple[Shape, str]:
    header = parsing.parsed(content, shown)
    with parsing.understood(shown):
        written = header.get("data_type") or header["dtype"]
        numpy = re.fullmatch(r"[<>|]([fiucb])(\d+)", written)  # as in <f4
        if numpy and numpy[1] == "b":
            written = "bool"
        elif numpy:
            written = f"{_NUMPY_KINDS[numpy[1]]}{int(numpy[2]) * 8}"
        return parsing.shape(header["shape"], shown), parse_dtype(written, Origin(shown))


def _shardings(store: Store, folder: str, shown: str) -> dict[str, _Sharding | None]:
    content = store.read(parsing.joined(folder, "_sharding"))
    if not content:
        return {}
    file = parsing.joined(shown, "_sharding")
    sharding_of = cache(partial(_sharding, file))  # each lists every device, and they repeat
    found = {}
    with parsing.understood(file):
        for name, text in parsing.parsed(content, file).items():
            found[_array_name(name)] = sharding_of(text)
    return found


def _array_name(written: str) -> str:
    try:
        return base64.urlsafe_b64decode(written).decode()
    except ValueError:  # the oldest releases do not encode it
        return written


def _sharding(file: str, text: str) -> _Sharding | None:
    written = parsing.parsed(text.encode(), file)
    if not written.get("axis_names"):
        return None
    at = Origin(file)
    axes = fields.names(written["axis_names"], at)
    sizes = fields.shape(written["shape"], at)
    if 0 in sizes:
        raise parsing.damaged(file)
    return _Sharding(
        tuple(zip(axes, sizes, strict=True)), fields.spec(written["partition_spec"], at)
    )


def _usual_mesh(shardings: Mapping[str, _Sharding | None]) -> _Axes:
    meshes = Counter(sharding.mesh for sharding in shardings.values() if sharding)
    return meshes.most_common(1)[0][0] if meshes else ()


def _step(store: Store, folder: str, in_ocdbt: bool, is_zarr3: bool) -> int | None:
    import tensorstore

    driver = "zarr3" if is_zarr3 else "zarr"
    files = store.kvstore(folder, in_ocdbt) / "step/"
    array = store.wait(tensorstore.open({"driver": driver}, kvstore=files, read=True, write=False))
    if array.size != 1:
        return None
    return int(store.wait(array.read()).item())
