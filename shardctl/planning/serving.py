"""How large a batch and a context the KV cache may grow to, on one mesh."""

import math
from typing import NamedTuple

from shardctl.core.arrays import Array, Role
from shardctl.core.dump import Dump, place
from shardctl.search.candidates import Candidate

KEPT_FREE = 0.1  # of a device, for a prompt's activations and the logits, which are not counted
_MOST = 2**40


class Room(NamedTuple):
    """Each largest size holds if the other stays as it is. It is 0 where nothing fits."""

    batch: int  # sequences, on all devices together
    context: int | None  # tokens of one sequence, prompt included; None if the cache has no length
    largest_batch: int
    largest_context: int | None


def has_kv_cache(dump: Dump) -> bool:
    """Whether a state has a cache that grows with the batch, as not every one in Flax does."""
    cache = (array for array in dump.arrays.values() if array.role is Role.CACHE)
    return any(_size(array, "batch") and array.device_bytes for array in cache)


def measure_room(candidate: Candidate) -> Room:
    dump = candidate.model.dump
    cache = [array for array in dump.arrays.values() if array.role is Role.CACHE]
    placed = list(place(cache, dump.layout, candidate.mesh).values())
    held = sum(array.device_bytes for array in placed)
    free = candidate.model.estimator.limits.device * (1 - KEPT_FREE)
    free -= candidate.estimate.state - held

    batch = max(_size(array, "batch") for array in placed)
    context = _context(placed)
    largest_batch = _largest(placed, "batch", batch, free, candidate)
    if not context:
        return Room(batch, None, largest_batch, None)
    return Room(
        batch, context, largest_batch, _largest(placed, "sequence", context, free, candidate)
    )


def _dimension(array: Array, word: str) -> int | None:
    for index in range(len(array.shape or ())):
        if array.name_of(index).endswith(f"_{word}"):
            return index
    return None


def _size(array: Array, word: str) -> int:
    index = _dimension(array, word)
    return 0 if index is None or array.shape is None else array.shape[index]


def _context(cache: list[Array]) -> int:
    """Add up the lengths of the arrays in which one attention layer keeps its keys."""
    lengths: dict[str, int] = {}
    for array in cache:
        if array.path.endswith("_key"):
            folder = array.path.rpartition("/")[0]
            lengths[folder] = lengths.get(folder, 0) + _size(array, "sequence")
    return max(lengths.values(), default=0)


def _largest(cache: list[Array], word: str, now: int, free: float, candidate: Candidate) -> int:
    """Find the largest size of a dimension that fits, and that every split of it divides."""
    growing = 0
    fixed = 0
    step = 1
    for array in cache:
        index = _dimension(array, word)
        if index is None:
            fixed += array.device_bytes
        else:
            growing += array.device_bytes
            step = math.lcm(step, candidate.mesh.ways((array.spec or ())[index]))
    if not growing:  # all of it is on the host
        return now
    most = min(int((free - fixed) / growing * now), _MOST)
    return max(most // step * step, 0)
