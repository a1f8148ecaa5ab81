"""The state that the installed MaxText builds, with the same paths for Linen and for NNX.

CPU devices stand in for the chips, so libtpu is not needed.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from .. import compat
from ..compat import HOST_MEMORY, Path, describe_array, describe_rules, is_random_key
from ..protocol import MAXTEXT, ArrayEntry, MaxTextAnswer, MaxTextQuestion, Spec
from ..state.leaves import axis_names_key
from . import configure_jax, make_config, mesh_for, train_compile


class _StateLeaf(NamedTuple):
    path: Path
    array: Any
    sharding: Any
    names: Spec | None  # logical
    is_parameter: bool


@MAXTEXT.handler
def run(question: MaxTextQuestion, scratch: str) -> MaxTextAnswer:
    config = make_config(question)
    configure_jax(config)
    mesh = mesh_for(config, question["devices"], question["slices"])
    return describe_state(config, train_compile().get_shaped_inputs(mesh, config))


def describe_state(config: Any, shaped_inputs: Any) -> MaxTextAnswer:
    arguments, _options, shardings, annotations, *_ = shaped_inputs
    state = arguments[0]
    if hasattr(state, "apply_fn"):
        found = _linen_leaves(state, shardings, annotations)
    else:
        found = _nnx_leaves(state, shardings)

    return MaxTextAnswer(
        model=config.model_name,
        axes=list(config.mesh_axes),
        ici=list(config.ici_parallelism),
        dcn=list(config.dcn_parallelism),
        rules=describe_rules(config.logical_axis_rules),
        zero1=bool(getattr(config, "shard_optimizer_over_data", False)),
        allow_split_physical_axes=bool(config.allow_split_physical_axes),
        arrays=_arrays(found, config),
    )


def _arrays(found: Iterable[_StateLeaf], config: Any) -> list[ArrayEntry]:
    patterns = getattr(config, "trainable_parameters_mask", None) or ()
    mask = [re.compile(pattern) for pattern in patterns]
    if getattr(getattr(config, "lora", None), "enable_lora", False):
        mask = [re.compile("lora_")]  # only the adapters are trained
    arrays = []
    for leaf in found:
        if any(part.endswith("rngs") for part in leaf.path) or is_random_key(leaf.array):
            continue
        entry = describe_array(
            "/".join(leaf.path),
            leaf.array,
            names=leaf.names,
            spec=compat.spec_entries(leaf.sharding.spec),
            host=leaf.sharding.memory_kind == HOST_MEMORY,
            trainable=not _is_frozen(leaf, mask),
        )
        arrays.append(entry)
    return arrays


def _is_frozen(leaf: _StateLeaf, mask: list[re.Pattern[str]]) -> bool:
    """Whether this is an array of the model that is not trained. An empty mask freezes nothing."""
    top, *within = leaf.path
    if top != "params":
        return False
    if not leaf.is_parameter:
        return True
    if not mask:
        return False
    path = "/".join(within)
    return not any(pattern.search(path) for pattern in mask)


def _linen_leaves(state: Any, shardings: Any, annotations: Any) -> Iterator[_StateLeaf]:
    sharding_at = _by_path(shardings)
    names_at = _by_path(annotations)
    for path, array in _by_path(state).items():
        yield _StateLeaf(
            path=strip_collection(path),
            array=array,
            sharding=sharding_at[path],
            names=compat.spec_entries(names_at.get(path, ())),
            is_parameter=path[1:2] == ("params",),
        )


def strip_collection(path: Path) -> Path:
    """Drops the name of Linen's collection from a path, since NNX has none."""
    top, *within = path
    if "params" in within:
        within.remove("params")
    return (top, *within)


def _nnx_leaves(state: Any, shardings: Any) -> Iterator[_StateLeaf]:
    sharding_at = _by_path(shardings)
    for path, node in _by_path(state).items():
        is_variable = compat.is_variable(node)
        names = _logical_names(node) if is_variable else None
        is_parameter = is_variable and compat.is_parameter(node)

        arrays = compat.flatten(node)
        array_shardings = jax.tree_util.tree_leaves(sharding_at[path])
        for (within, array), sharding in zip(arrays, array_shardings, strict=False):
            if is_variable:
                within = within[1:]  # the first is the variable's own `.value`
            yield _StateLeaf(
                path=to_linen_path(path) + within,
                array=array,
                sharding=sharding,
                names=names,
                is_parameter=is_parameter,
            )


def to_linen_path(path: Path) -> Path:
    """Renames an NNX path: `model` becomes `params`, and `optimizer` is dropped."""
    top, *within = path
    if top == "model":
        return ("params", *within)
    return tuple(within)


def _by_path(tree: Any) -> dict[Path, Any]:
    """The leaves of a tree, with an NNX variable as one leaf.

    They are matched by path, since the trees of one state do not always flatten alike.
    """
    return dict(compat.flatten(tree, is_leaf=compat.is_variable))


def _logical_names(variable: Any) -> Spec | None:
    """An NNX variable's logical names. MaxText's own "logical annotations" of it are physical."""
    metadata = variable.get_metadata()
    written = metadata.get(axis_names_key(metadata))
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
