"""Flattens MaxText's train state, with the same paths whether it is Linen or NNX."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from . import compat
from .leaves import Path, key_with_names
from .protocol import Spec


class StateLeaf(NamedTuple):
    path: Path
    array: Any
    sharding: Any
    names: Spec | None  # logical
    is_parameter: bool


def of_linen(state: Any, shardings: Any, annotations: Any) -> Iterator[StateLeaf]:
    sharding_at = _by_path(shardings)
    names_at = _by_path(annotations)
    for path, array in _by_path(state).items():
        yield StateLeaf(
            path=without_the_collection(path),
            array=array,
            sharding=sharding_at[path],
            names=compat.spec_entries(names_at.get(path, ())),
            is_parameter=path[1:2] == ("params",),
        )


def without_the_collection(path: Path) -> Path:
    """Linen has the name of its collection in a path, and NNX does not."""
    top, *within = path
    if "params" in within:
        within.remove("params")
    return (top, *within)


def of_nnx(state: Any, shardings: Any) -> Iterator[StateLeaf]:
    sharding_at = _by_path(shardings)
    for path, node in _by_path(state).items():
        is_variable = compat.is_variable(node)
        names = _logical_names(node) if is_variable else None
        is_parameter = is_variable and compat.is_parameter(node)

        arrays, _ = jax.tree_util.tree_flatten_with_path(node)
        array_shardings = jax.tree_util.tree_leaves(sharding_at[path])
        for (keys, array), sharding in zip(arrays, array_shardings, strict=False):
            if is_variable:
                keys = keys[1:]  # the first is the variable's own `.value`
            yield StateLeaf(
                path=as_in_linen(path) + compat.path_of(keys),
                array=array,
                sharding=sharding,
                names=names,
                is_parameter=is_parameter,
            )


def as_in_linen(path: Path) -> Path:
    """`model/...` is `params/...`, and what is under `optimizer` is at the top."""
    top, *within = path
    if top == "model":
        return ("params", *within)
    return tuple(within)


def _by_path(tree: Any) -> dict[Path, Any]:
    """Leaves, and NNX variables whole.

    They are matched by path, since the trees of one state do not always flatten alike.
    """
    nodes, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf=compat.is_variable)
    return {compat.path_of(keys): node for keys, node in nodes}


def _logical_names(variable: Any) -> Spec | None:
    """Under NNX, MaxText's "logical annotations" are physical. The variables have the names."""
    metadata = variable.get_metadata()
    written = metadata.get(key_with_names(metadata))
    if isinstance(written, jax.sharding.PartitionSpec):  # mesh axes; a tuple in an older JAX
        return None
    if not isinstance(written, str | tuple | list):
        return None

    names = compat.spec_entries(written)
    # The dimension along which layers are stacked may have its name recorded apart.
    stack_name = metadata.get(compat.flax_module("nnx").PARTITION_NAME)
    if stack_name and "param_scan_axis" in metadata and [stack_name] not in names:
        names.insert(metadata["param_scan_axis"], [stack_name])
    return names
