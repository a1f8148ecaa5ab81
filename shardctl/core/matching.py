"""Finds the arrays that a pattern on the command line means."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from shardctl.core import fold
from shardctl.core.arrays import PARAMS, Array, owners, path_matcher
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.rules import each_name
from shardctl.core.wording import did_you_mean

# Suggestions are slow to rank, so they come from this many paths, and have this many parts.
_MOST_PATHS_TO_SUGGEST_FROM = 2000
_MOST_PARTS_IN_A_SUGGESTION = 3

_STATE_LISTING = "`shardctl show` lists the paths"
_STEP_LISTING = "`shardctl show --activations` lists the paths"


class Matches(NamedTuple):
    """What `explain` makes of a pattern."""

    rows: list[fold.Row]  # those of the state's paths come first
    other_activations: list[Array]  # whose paths match too, but which have no row
    name: str  # the pattern, if it is a logical name
    named: list[Array]  # the arrays that have that name, less their optimizer slots


def matching_arrays(dump: Dump, pattern: str) -> list[Array]:
    """The arrays of the state that a pattern means, with their optimizer slots."""
    paths = _matching_paths(dump, pattern)
    if paths:
        return _arrays_and_slots(dump, paths)
    if _activations_at(dump, pattern):
        advice = "an activation's does: add --activations"
    else:
        advice = did_you_mean(pattern, _pieces_of_paths(dump.arrays), _STATE_LISTING)
    raise ShardctlError(f"no array's path has {pattern!r} in it", help=advice)


def matching_activations(dump: Dump, pattern: str) -> list[Array]:
    found = _activations_at(dump, pattern)
    if not found:
        advice = did_you_mean(pattern, _pieces_of_paths(dump.activations or {}), _STEP_LISTING)
        raise ShardctlError(f"no activation's path has {pattern!r} in it", help=advice)
    return found


def to_explain(dump: Dump, pattern: str, only_activations: bool = False) -> Matches:
    """The arrays with the pattern in their path, then those that have it as a logical name."""
    if only_activations:
        dump = dump._replace(arrays={})
    state_paths = _matching_paths(dump, pattern)
    activations = _activations_at(dump, pattern)
    rows = fold.rows(dump, _arrays_and_slots(dump, state_paths))
    # Words such as `query` are in both kinds of path, and mostly mean the weights.
    if not state_paths or pattern in (dump.activations or {}):
        rows += fold.unfolded(activations)

    named_state = _arrays_named(dump.arrays, pattern)
    named_activations = _arrays_named(dump.activations or {}, pattern)
    named = named_state + named_activations
    explained = _paths_in(rows)
    rows += fold.rows(dump, _other_than(explained, named_state))
    rows += fold.unfolded(_other_than(explained, named_activations))

    has_a_rule = any(rule.name == pattern for rule in dump.layout.rules or ())
    if not rows and not has_a_rule:
        raise _nothing_to_explain(dump, pattern)
    is_a_name = bool(named) or not rows
    return Matches(
        rows=rows,
        other_activations=_other_than(_paths_in(rows), activations),
        name=pattern if is_a_name else "",
        named=[array for array in named if not array.is_optimizer_state] or named,
    )


def _nothing_to_explain(dump: Dump, pattern: str) -> ShardctlError:
    activations = dump.activations or {}
    names = {rule.name for rule in dump.layout.rules or ()}
    for array in [*dump.arrays.values(), *activations.values()]:
        names.update(_names_of(array))
    choices = {*_pieces_of_paths(dump.arrays), *_pieces_of_paths(activations), *names}

    if not dump.arrays:
        listing = _STEP_LISTING
    elif activations:
        listing = f"{_STATE_LISTING}, and with --activations those of the step"
    else:
        listing = f"{_STATE_LISTING}; this source says nothing of its activations"
    noun = "array" if dump.arrays else "activation"
    return ShardctlError(
        f"no {noun}'s path has {pattern!r} in it, and it is no logical axis name",
        help=did_you_mean(pattern, sorted(choices), listing),
    )


def _activations_at(dump: Dump, pattern: str) -> list[Array]:
    activations = dump.activations or {}
    if pattern in activations:
        return [activations[pattern]]
    matches = path_matcher(pattern)
    return [array for path, array in activations.items() if matches(path)]


def _names_of(array: Array) -> set[str]:
    names: set[str] = set()
    for entry in array.logical or ():
        names.update(each_name(entry))
    return names


def _arrays_named(arrays: Mapping[str, Array], name: str) -> list[Array]:
    return [array for array in arrays.values() if name in _names_of(array)]


def _paths_in(rows: Iterable[fold.Row]) -> set[str]:
    paths: set[str] = set()
    for row in rows:
        paths.update(array.path for array in row.arrays + row.slots)
    return paths


def _other_than(paths: set[str], arrays: Iterable[Array]) -> list[Array]:
    return [array for array in arrays if array.path not in paths]


def _arrays_and_slots(dump: Dump, paths: set[str]) -> list[Array]:
    slots = {slot for slot, owner in owners(dump.arrays).items() if owner in paths}
    return [array for path, array in dump.arrays.items() if path in paths or path in slots]


def _matching_paths(dump: Dump, pattern: str) -> set[str]:
    # A whole path means that array alone.
    for path in (pattern, PARAMS + pattern):
        if path in dump.arrays:
            return {path}

    matches = path_matcher(pattern)
    paths = {path for path in dump.arrays if matches(path)}
    if paths:
        return paths

    # The pattern may have been copied from a folded row, such as `layers_{0..79}/mlp`.
    for row in fold.rows(dump, dump.arrays.values()):
        if matches(row.name):
            paths.update(array.path for array in row.arrays)
    return paths


def _pieces_of_paths(paths: Iterable[str]) -> list[str]:
    pieces = set()
    for path in islice(paths, _MOST_PATHS_TO_SUGGEST_FROM):
        parts = path.split("/")
        for start in range(len(parts)):
            for count in range(1, _MOST_PARTS_IN_A_SUGGESTION + 1):
                pieces.add("/".join(parts[start : start + count]))
    return sorted(pieces)
