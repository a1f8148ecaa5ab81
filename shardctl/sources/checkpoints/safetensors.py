"""A safetensors file, or an index of several. Only their headers are read."""

import re
from collections import defaultdict

from shardctl.core import limits
from shardctl.core.checkpoint import Checkpoint, NoCheckpoint, Stored
from shardctl.core.origin import Origin
from shardctl.core.units import parse_dtype, size
from shardctl.sources.checkpoints import parsing
from shardctl.sources.checkpoints.stores import Store

ENDING = ".safetensors"
INDEX_ENDING = ".safetensors.index.json"

_PART = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,9})-of-(?P<count>\d{1,9})\.safetensors")
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}


def read(store: Store, names: list[str], folder: str) -> Checkpoint:
    """`names` are files of the store, whose path `folder` is."""
    location = parsing.joined(folder, names[0]) if len(names) == 1 else folder
    if names[0].endswith(INDEX_ENDING):
        names = _files_of_the_index(store, names[0], folder)
    arrays: dict[tuple[str, ...], Stored] = {}
    for name in names:
        for array in _arrays(store, name, parsing.joined(folder, name)):
            if arrays.setdefault(array.keys, array) is not array:
                message = f"two files hold {'.'.join(array.keys)}"
                raise NoCheckpoint(message, at=Origin(location), help="name one file, or an index")
        limits.require_within(len(arrays), limits.ARRAYS, "arrays", Origin(location))
    return Checkpoint("safetensors", "item", location, list(arrays.values()))


def require_all_parts(names: list[str], folder: str) -> None:
    """With no index, a file's name still says how many there should be."""
    found: dict[tuple[str, str, int], set[int]] = defaultdict(set)
    for part in filter(None, map(_PART.fullmatch, names)):
        found[part["stem"], part["count"], len(part["number"])].add(int(part["number"]))
    for (stem, written, digits), numbers in found.items():
        count = int(written)
        if len(numbers) < count:
            first = 0 if 0 in numbers else 1
            lacking = next(number for number in range(first, count + 1) if number not in numbers)
            file = f"{stem}{lacking:0{digits}}-of-{written}{ENDING}"
            message = f"{file} is missing: only {len(numbers)} of {count} files are here"
            raise NoCheckpoint(message, at=Origin(folder), help="finish the download")


def _no_such_file(file: str) -> NoCheckpoint:
    return NoCheckpoint("no such file", at=Origin(file), help="check the path, or download it")


def _files_of_the_index(store: Store, name: str, folder: str) -> list[str]:
    file = parsing.joined(folder, name)
    content = store.read(name)
    if content is None:
        raise _no_such_file(file)
    with parsing.understood(file):
        names = sorted(set(parsing.parsed(content, file)["weight_map"].values()))
        if not names or not all(each.endswith(ENDING) and each.isprintable() for each in names):
            raise ValueError
    return names


def _arrays(store: Store, name: str, file: str) -> list[Stored]:
    start = store.read(name, 0, _LENGTH_BYTES)
    if start is None:
        raise _no_such_file(file)
    if len(start) < _LENGTH_BYTES:
        raise parsing.damaged(file)
    if parsing.LFS_POINTER.startswith(start):
        raise parsing.lfs_pointer(file)
    length = int.from_bytes(start, "little")
    if length > _LONGEST_HEADER:
        message = f"this is no safetensors file: it claims a header of {size(length)}"
        raise NoCheckpoint(message, at=Origin(file), help="check what was downloaded")

    data_start = _LENGTH_BYTES + length
    header = parsing.parsed(store.read(name, _LENGTH_BYTES, data_start) or b"", file)
    arrays = []
    end = data_start
    with parsing.understood(file):
        header.pop("__metadata__", None)
        for key, entry in header.items():
            dtype = parse_dtype(_DTYPES.get(entry["dtype"], entry["dtype"]), Origin(file))
            keys = tuple(parsing.printable(key).split("."))
            arrays.append(Stored(keys, parsing.shape(entry["shape"], file), dtype))
            end = max(end, data_start + int(entry["data_offsets"][1]))
    if end > 2**62 or not store.read(name, end - 1, end):
        raise parsing.damaged(file, f"is cut off: its header says that it has {size(end)}")
    return arrays
