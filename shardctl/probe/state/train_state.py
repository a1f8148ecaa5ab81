"""Reads whatever the user's function returned as a train state, with the same paths for all."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from .. import compat
from ..compat import Path
from ..errors import ProbeError
from .leaves import (
    Leaf,
    is_array,
    is_graph,
    is_keras_layer,
    is_keras_optimizer,
    keras_slots,
    leaves,
)

Parts = dict[str, Any]  # `params`, and maybe `opt_state`, `step` and others

# Linen's collections besides `params`. They belong to the model, but are not trained.
_COLLECTIONS = (
    "batch_stats",
    "cache",
    "constants",
    "intermediates",
    "params_axes",
    "_overwrite_with_gradient",
)
_USUAL_NAMES = {"model": "params", "optimizer": "opt_state"}


def split_parts(result: Any) -> Parts:
    if type(result) is tuple:
        result = _from_tuple(result)

    if is_keras_layer(result) and getattr(result, "optimizer", None) is not None:
        result = {"params": result, "opt_state": result.optimizer}  # it has been compiled
    if isinstance(result, dict) and is_keras_optimizer(result.get("opt_state")):
        slots = keras_slots(result["opt_state"], result["params"])
        result = {**result, "opt_state": slots}

    if not is_train_state(result):
        if is_graph(result) and is_optimizer(result):
            raise ProbeError(
                "an nnx.Optimizer does not hold its model", "return (model, optimizer)"
            )
        return {"params": result}

    parts = {_USUAL_NAMES.get(name, name): part for name, part in _fields(result).items()}

    # An nnx.Optimizer wraps optax's state, and keeps the step beside it.
    optimizer_fields = _fields(parts.get("opt_state"))
    if "opt_state" in optimizer_fields:
        parts["opt_state"] = optimizer_fields["opt_state"]
        if "step" in optimizer_fields:
            parts["step"] = optimizer_fields["step"]

    if isinstance(parts.get("step"), int):  # it is an array from the first step on
        parts["step"] = jax.ShapeDtypeStruct((), "int32")
    return parts


def _from_tuple(result: tuple[Any, ...]) -> Any:
    members = tuple(member for member in result if not _is_graph_definition(member))
    if len(members) == 1:
        return members[0]
    if len(members) == 2 and is_optimizer(members[1]):
        return {"params": members[0], "opt_state": members[1]}
    return members


def _is_graph_definition(node: Any) -> bool:
    """Whether this is what nnx.split puts first: a GraphDef, or in some releases a NodeDef."""
    return type(node).__module__.startswith("flax.") and type(node).__name__.endswith("Def")


def _fields(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping) and set(node) == {0, 1} and "opt_state" in _fields(node[1]):
        return {"params": node[0], "opt_state": node[1]}  # of nnx.split((model, optimizer))
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    if hasattr(node, "_asdict"):
        return dict(node._asdict())
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if is_graph(node):
        return {name: value for name, value in vars(node).items() if not name.startswith("_")}
    return {}


def is_train_state(node: Any) -> bool:
    fields = _fields(node)
    has_model = "params" in fields or "model" in fields
    has_training = "opt_state" in fields or "optimizer" in fields or "step" in fields
    return has_model and has_training


def is_optimizer(node: Any) -> bool:
    """Whether this is an optimizer of NNX or Keras, or the state of an optax one."""
    nnx = compat.flax_module("nnx")
    if nnx is not None and isinstance(node, nnx.Optimizer):
        return True
    if is_keras_optimizer(node):
        return True
    if type(node) is tuple:  # the state of a chain
        return any(is_optimizer(member) for member in node)
    return type(node).__module__.startswith("optax")


def frozen_paths(result: Any) -> set[Path]:
    """The paths that an nnx.Optimizer's `wrt` leaves out of its model, as in LoRA."""
    nnx = compat.flax_module("nnx")
    if nnx is None:
        return set()
    model = _find_member(result, nnx.Module)
    optimizer = _find_member(result, nnx.Optimizer)
    if model is None or optimizer is None:
        return set()
    _trained, frozen = nnx.state(model, optimizer.wrt, ...)
    return {("params", *leaf.path) for leaf in leaves(frozen)}


def _find_member(result: Any, kind: type) -> Any:
    members = result
    if type(result) is not tuple:
        members = _fields(result).values()
    for member in members:
        if isinstance(member, kind):
            return member
    return None


def _has_collections(tree: Any) -> bool:
    """Whether this is all of a Linen module's variables, as `init` returns them."""
    return isinstance(tree, Mapping) and "params" in tree and not is_array(tree["params"])


def parameters(parts: Parts) -> Any:
    """The tree that an optimizer would be made for."""
    if _has_collections(parts["params"]):
        return parts["params"]["params"]
    return parts["params"]


def flatten(parts: Parts) -> list[Leaf]:
    """The arrays of a state. Linen's collections are merged, so that its paths are as NNX's."""
    has_collections = _has_collections(parts["params"])
    found = []
    for name, part in parts.items():
        for leaf in leaves(part):
            if name == "params":
                found.append(_model_leaf(leaf, has_collections))
            elif name in _COLLECTIONS:
                found.append(_under_params(leaf._replace(trainable=False)))
            else:
                found.append(_other_leaf(name, leaf, has_collections))
    return found


def _model_leaf(leaf: Leaf, has_collections: bool) -> Leaf:
    if has_collections:
        collection = leaf.path[0]
        trainable = leaf.trainable and collection == "params"
        leaf = leaf._replace(path=leaf.path[1:], trainable=trainable)
    return _under_params(leaf)


def _under_params(leaf: Leaf) -> Leaf:
    if not leaf.path:  # a bare array has no name of its own
        return leaf._replace(path=("params", "array"))
    return leaf._replace(path=("params", *leaf.path))


def _other_leaf(part: str, leaf: Leaf, has_collections: bool) -> Leaf:
    path = list(leaf.path)
    if has_collections and "params" in path:  # a slot's path repeats its parameter's collection
        path.remove("params")
    # Only an array of the model can be frozen.
    return leaf._replace(path=(part, *path), trainable=True)
