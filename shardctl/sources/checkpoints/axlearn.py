"""A step of an AXLearn checkpoint. Its index, which is written last, has every shape."""

import re

from shardctl.core.checkpoint import Checkpoint, Stored
from shardctl.core.origin import Origin
from shardctl.core.units import parse_dtype
from shardctl.sources.checkpoints import parsing
from shardctl.sources.checkpoints.stores import Store

INDEX = "index"


def read_step(store: Store, folder: str, shown: str) -> Checkpoint | None:
    content = store.read(parsing.joined(folder, INDEX))
    if content is None:
        return None
    file = parsing.joined(shown, INDEX)
    arrays = []
    with parsing.understood(file):
        for path, entry in parsing.parsed(content, file):
            if isinstance(entry, dict):  # the others are the step, and the input's iterator
                sizes = [int(size) for size in re.findall(r"\d+", str(entry["shape"]))]
                dtype = re.sub(r"key<\w+>", "uint32", entry["dtype"])
                keys = tuple(parsing.printable(path).split("/"))
                arrays.append(
                    Stored(keys, parsing.shape(sizes, file), parse_dtype(dtype, Origin(file)))
                )
    return Checkpoint("AXLearn", "step", shown, arrays)
