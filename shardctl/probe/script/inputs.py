"""The flat arguments of a jitted call: their names, their shardings, and which are the state."""

import posixpath
import re
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import compat
from ..errors import ProbeError
from ..jax_patches import dry_run, fake_devices, jaxprs, shardings
from ..protocol import StateEntry
from ..state import step_arrays
from ..state.watcher import Caller, Seen

_LEAST_PROPAGATED = 2**20  # bytes of uncommitted arguments; for less, no compile is worth it


class Named(NamedTuple):
    paths: list[str]
    state: list[StateEntry]


def describe(seen: Seen, arguments: Sequence[Any], caller: Caller | None) -> None:
    """Keeps all that the analysis needs of a call's arguments, and none of the arrays."""
    avals = seen.params["jaxpr"].in_avals
    seen.inputs = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        for aval, sharding in zip(avals, _shardings(seen, arguments), strict=True)
    ]
    paths = [_as_path(name) for name in jaxprs.argument_names(seen.params["jaxpr"])]
    state: list[StateEntry] = []
    if caller is not None:
        state = _name_as_written(caller, arguments, paths)
    paths = _distinct(paths)
    roles = seen.roles
    updated = {index for index in roles.replaced.values() if avals[index].shape}
    updated = {index for index in updated if jax.dtypes.issubdtype(avals[index].dtype, np.inexact)}
    if roles.trained and not updated <= {entry["input"] for entry in state}:
        state = _state_by_roles(paths, roles.trained, sorted(updated - set(roles.trained)))
    seen.paths = Named(paths, state)


def _shardings(seen: Seen, arguments: Sequence[Any]) -> list[Any]:
    """JAX lets the compiler shard an argument that is not committed, such as a NumPy batch."""
    found = []
    unplaced = 0
    for argument, stated in zip(arguments, seen.params["in_shardings"], strict=True):
        own = getattr(argument, "sharding", None)
        if not (getattr(argument, "committed", False) or shardings.named(own)):
            own = None
        found.append(stated if shardings.has_devices(stated) else own)
        unplaced += 0 if found[-1] else getattr(argument, "nbytes", 0)
    is_sharded = any(map(shardings.is_sharded, found))
    is_a_step = seen.calls == 0 and any(seen.roles.gradients)
    are_arrays = not any(isinstance(each, jax.ShapeDtypeStruct) for each in arguments)
    if unplaced >= _LEAST_PROPAGATED and is_sharded and is_a_step and are_arrays:
        chosen = dry_run.argument_shardings(arguments, seen.params)
        return [own or each for own, each in zip(found, chosen, strict=True)]
    if seen.calls:
        return [own or each.sharding for own, each in zip(found, seen.inputs, strict=True)]
    return found


def _as_path(name: str) -> str:
    """From `state.params['w'][0]`."""
    return "/".join(re.findall(r"[^\[\].'\"<>]+", name)) or "argument"


def _distinct(paths: list[str]) -> list[str]:
    counts: dict[str, int] = defaultdict(int)
    found = []
    for path in paths:
        counts[path] += 1
        found.append(path if counts[path] == 1 else f"{path}_{counts[path]}")
    return found


def _name_as_written(
    caller: Caller, arguments: Sequence[Any], paths: list[str]
) -> list[StateEntry]:
    """Puts in the paths that the code's own arguments give, and finds a train state among those."""
    written = (*caller.args, *caller.kwargs.values())
    own_paths = step_arrays.input_paths(caller.function, caller.args)
    for name, value in caller.kwargs.items():
        flat = compat.flatten(value)
        own_paths += ["/".join((name, *path)) for path, leaf in flat if step_arrays.is_input(leaf)]

    positions: dict[int, list[int]] = defaultdict(list)
    for position, argument in enumerate(arguments):
        positions[id(argument)].append(position)
    position_of = {}
    for index, leaf in enumerate(step_arrays.inputs_of(written)):
        if positions[id(leaf)]:
            position_of[index] = positions[id(leaf)].pop(0)
    if caller.is_pmap and len(own_paths) == len(arguments):  # it has no names of its own
        position_of = {index: index for index in range(len(arguments))}
    for index, position in position_of.items():
        paths[position] = own_paths[index]

    try:
        state = step_arrays.state_entries(caller.function, caller.args)
    except Exception:  # a class of the script's may refuse to be rebuilt from shapes
        return []
    return [
        StateEntry(input=position_of[each["input"]], path=each["path"], trainable=each["trainable"])
        for each in state
        if each["input"] in position_of
    ]


def _state_by_roles(paths: list[str], weights: list[int], slots: list[int]) -> list[StateEntry]:
    """Where no name tells, as in a tuple: what is trained, and what else is updated."""
    entries = []
    for part, indexes in (("params", weights), ("opt_state", slots)):
        folders = [posixpath.dirname(paths[index]) for index in indexes]
        shared = posixpath.commonpath(folders or [""])
        for index in indexes:
            path = f"{part}/{paths[index].removeprefix(shared).lstrip('/')}"
            entries.append(StateEntry(input=index, path=path, trainable=True))
    return entries


def name_outputs(seen: Seen, results: list[Any]) -> dict[str, Any]:
    """A new version of an input goes by that input's path, whatever wrapper has flattened it."""
    paths = [str(index + 1) for index in range(len(results))]
    for output, given in seen.roles.replaced.items():
        paths[output] = f"0/{seen.paths.paths[given]}"
    return OrderedDict(zip(paths, results, strict=True))


def is_on_host(seen: Seen) -> bool:
    placed = [each.sharding for each in seen.inputs if each.sharding is not None]
    return any(each.device_set == {fake_devices.host_device()} for each in placed)


def mesh_of(seen: Seen, first_device: Any) -> Any:
    """That of the largest sharded argument. A call with no mesh at all runs on one device."""
    by_size = sorted(seen.inputs, key=lambda each: -each.size)
    placed = [each.sharding for each in by_size if shardings.has_devices(each.sharding)]
    placed.sort(key=lambda sharding: not shardings.is_sharded(sharding))
    mesh = next((each.mesh for each in placed if shardings.named(each)), None)
    mesh = mesh or shardings.call_mesh(seen.params, seen.params["out_shardings"])
    mesh = mesh or jaxprs.first_mesh(jaxprs.open_jaxpr(seen.params["jaxpr"]))
    if mesh is not None:
        return mesh
    if any(len(each.device_set) > 1 for each in placed):
        raise ProbeError(
            f"the arguments of {seen.name} are sharded with no mesh axes to name",
            "give them a NamedSharding",
        )
    return jax.sharding.Mesh(np.array([first_device]), ("data",))


def on_mesh(seen: Seen, mesh: Any) -> tuple[Any, ...]:
    found = []
    for array, path in zip(seen.inputs, seen.paths.paths, strict=True):
        sharding = array.sharding and shardings.on_mesh(array.sharding, mesh, array.ndim)
        if array.sharding is not None and sharding is None:
            raise ProbeError(
                f"{path} is on another mesh than the other arguments of {seen.name}",
                "put them all on one mesh",
            )
        found.append(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding))
    return tuple(found)
