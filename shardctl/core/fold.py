"""Folds repeated layers and optimizer slots, so that a reader sees each thing once."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardctl.core.arrays import PARAMS, Array, owners
from shardctl.core.dump import Dump
from shardctl.core.wording import plural

_LAYER_NUMBER = re.compile(
    r"(?:(?<=layer)|(?<=block))\d+(?=/)"  # layer3/
    r"|(?:(?<=/)|(?<=\.))\d+(?=[/.])"  # blocks/3/ and h.3.
    r"|(?<=_)\d+(?=/)"  # layers_3/
)
# What stands before a number that counts something else: wi_0 is no repeat of wi_1.
_NOT_A_LAYER = re.compile(
    r"(wi|MoeBlock|MoEBlock|layernorm|linear\d?|mtp_layer)_$|^opt_state/$|inner_state/$"
)
_MOST_RUNS = 3  # of consecutive layers, in one name


class Row(NamedTuple):
    """Arrays that are laid out alike, under one name such as `layers_{0..79}/mlp/wo/kernel`."""

    name: str
    arrays: tuple[Array, ...]
    slots: tuple[Array, ...] = ()  # their optimizer state, where it is laid out like them

    @property
    def first(self) -> Array:
        return self.arrays[0]


def rows(dump: Dump, arrays: Iterable[Array], layers: bool = True, slots: bool = True) -> list[Row]:
    """`layers` and `slots` say which of the two to fold."""
    by_path = {array.path: array for array in arrays}
    slots_of: dict[str, list[Array]] = defaultdict(list)
    if slots:
        for path, owner in owners(by_path).items():
            if _layout(dump, by_path[path]) == _layout(dump, by_path[owner]):
                slots_of[owner].append(by_path.pop(path))

    if layers:
        keys: dict[str, Hashable] = {}
        for path, array in by_path.items():
            keys[path] = (_layout(dump, array), array.dtype, array.trainable, len(slots_of[path]))
        groups = _fold_layers(keys)
    else:
        groups = [(path, [path]) for path in by_path]

    found = []
    for name, paths in groups:
        own_arrays = []
        own_slots = []
        for path in paths:
            own_arrays.append(by_path[path])
            own_slots += slots_of[path]
        found.append(Row(name, tuple(own_arrays), tuple(own_slots)))
    return found


def unfolded(arrays: Iterable[Array]) -> list[Row]:
    """A row for each array, in their own order."""
    return [Row(array.path, (array,)) for array in arrays]


def names(paths: Sequence[str], most: int | None = None) -> list[str]:
    """A short list that stands for all these paths. Its last entry may count what is left out."""
    slots = owners(paths)
    own_paths = [path for path in paths if path not in slots]
    shown = [name.removeprefix(PARAMS) for name, _ in _fold_layers(dict.fromkeys(own_paths))]

    left_out = []
    if most is not None and len(shown) > most + 1:  # "1 more" would take as much room as the name
        left_out.append(f"{len(shown) - most:,} more")
        shown = shown[:most]
    if slots:
        left_out.append(plural(len(slots), "optimizer slot"))
    if left_out:
        shown.append("and " + ", and ".join(left_out))
    return shown


def slots_by_name(dump: Dump) -> Iterator[tuple[str, Array]]:
    """Each optimizer slot, with what its optimizer calls it: mu, nu."""
    for path, owner in owners(dump.arrays).items():
        # Most optimizers put the slot's name before the parameter's path, a few after it.
        before, _, after = path.rpartition("/" + owner.removeprefix(PARAMS))
        _, _, name = (after or before).rpartition("/")
        yield name, dump.arrays[path]


def _layout(dump: Dump, array: Array) -> Hashable:
    """What arrays must have in common to share a row. Mesh axes of size 1 do not count."""
    spec = array.spec
    if spec:
        spec = tuple(map(dump.mesh.splitting, spec))
    return array.shape, array.logical, spec, array.host


def _fold_layers(keys: Mapping[str, Hashable]) -> list[tuple[str, list[str]]]:
    """Paths that differ only in a layer's number, and have the same key, under one name."""
    groups: dict[tuple[str, str, Hashable], list[tuple[int, str]]] = defaultdict(list)
    places = {path: _around_layer_numbers(path) for path in keys}
    counts = Counter((before, after) for found in places.values() for before, _, after in found)
    for path, key in keys.items():
        # A module that stands once may have a number too, as in Encoder_0/block_3.
        repeated = (place for place in places[path] if counts[place[0], place[2]] > 1)
        before, number, after = next(repeated, (path, 0, ""))
        groups[before, after, key].append((number, path))

    folded = []
    for (before, after, _), members in groups.items():
        paths = [path for _, path in members]
        if len(paths) == 1:
            name = paths[0]
        else:
            numbers = sorted(number for number, _ in members)
            name = before + "{" + _ranges(numbers) + "}" + after
        folded.append((name, paths))
    return folded


def _around_layer_numbers(path: str) -> list[tuple[str, int, str]]:
    """For each number that may be a layer's: what is before it, the number, and what is after."""
    found = []
    for match in _LAYER_NUMBER.finditer(path):
        if not _NOT_A_LAYER.search(path, 0, match.start()):
            found.append((path[: match.start()], int(match[0]), path[match.end() :]))
    return found


def _ranges(numbers: Sequence[int]) -> str:
    """`0..79`, `1..47..2` for every other one, or a list of such ranges, as in the shell."""
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    if len(steps) == 1 and len(numbers) > 2:
        step = steps.pop()
        if step > 1:
            return f"{numbers[0]}..{numbers[-1]}..{step}"
        return f"{numbers[0]}..{numbers[-1]}"

    runs = _runs(numbers)
    if len(runs) > _MOST_RUNS:
        runs = [*runs[: _MOST_RUNS - 1], "…", runs[-1]]
    return ",".join(runs)


def _runs(numbers: Sequence[int]) -> list[str]:
    """Each stretch of consecutive numbers, as `3..7` or `9`."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    runs = []
    for start, end in zip(starts, ends, strict=True):
        if start == end:
            runs.append(str(start))
        else:
            runs.append(f"{start}..{end}")
    return runs
