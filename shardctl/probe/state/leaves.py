"""Flattens a pytree to its arrays and their annotations: Linen's, NNX's, Haliax's and Keras's."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import compat
from ..compat import Path, is_random_key
from ..protocol import Spec


class Leaf(NamedTuple):
    path: Path
    value: Any
    names: Spec | None = None
    logical: bool = False  # the names are known to be logical; otherwise they may be mesh axes
    is_nnx: bool = False
    trainable: bool = True
    rules: Any = ()
    unread_key: str = ""  # a metadata key with names in it that this Flax does not read


_ROOT = Leaf(path=(), value=None)


def is_array(value: Any) -> bool:
    if isinstance(value, type):  # a class such as np.float32 has both attributes
        return False
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_graph(node: Any) -> bool:
    """Whether this is an NNX object that holds variables."""
    nnx = compat.flax_module("nnx")
    return nnx is not None and isinstance(node, nnx.Module | nnx.Optimizer | nnx.Rngs)


def _is_box(node: Any) -> bool:
    """Whether this is Linen's wrapper for an array with axis names."""
    linen = compat.flax_module("linen")
    return linen is not None and isinstance(node, linen.meta.AxisMetadata)


def _is_named_array(node: Any) -> bool:
    haliax = sys.modules.get("haliax")
    return haliax is not None and isinstance(node, haliax.NamedArray)


def _is_wrapper(node: Any) -> bool:
    if is_graph(node) or _is_box(node) or compat.is_variable(node):
        return True
    return _is_named_array(node) or _holds_keras_variables(node)


def leaves(tree: Any, outer: Leaf = _ROOT) -> Iterator[Leaf]:
    """The arrays of a tree. Each inherits the path and annotations of `outer`.

    Random-number bookkeeping is left out, and so is whatever is not an array.
    """
    for path, node in compat.flatten(tree, is_leaf=_is_wrapper):
        leaf = outer._replace(path=outer.path + path, value=node)
        if is_graph(node):
            yield from leaves(compat.flax_module("nnx").state(node), leaf)
        elif _is_box(node):
            yield from _box_leaves(node, leaf)
        elif compat.is_variable(node):
            yield from _variable_leaves(node, leaf)
        elif _is_named_array(node):
            names = [[axis.name] for axis in node.axes]
            yield from leaves(node.array, leaf._replace(names=names, logical=True))
        elif _holds_keras_variables(node):
            yield from _keras_leaves(node, leaf)
        elif is_array(node) and not _is_random(leaf):
            has_gradient = jax.dtypes.issubdtype(node.dtype, np.inexact)
            yield leaf._replace(trainable=leaf.trainable and has_gradient)


def _is_random(leaf: Leaf) -> bool:
    """Whether this is a random key. An old-style one is plain integers, known only by its name."""
    if any(part.endswith("rngs") for part in leaf.path):
        return True
    if leaf.path and leaf.path[-1].endswith(("prng_key", "rng")):
        return True
    return is_random_key(leaf.value)


def _box_leaves(box: Any, leaf: Leaf) -> Iterator[Leaf]:
    names = None
    if hasattr(box, "names"):
        names = compat.spec_entries(box.names)
    annotated = leaf._replace(
        names=names,
        logical=isinstance(box, compat.flax_module("linen").LogicallyPartitioned),
        rules=getattr(box, "rules", ()),
    )
    if hasattr(box, "value"):  # unbox() would apply a sharding constraint
        return leaves(box.value, annotated)
    return leaves(box.unbox(), annotated)


def _variable_leaves(variable: Any, leaf: Leaf) -> Iterator[Leaf]:
    if issubclass(compat.variable_kind(variable), compat.flax_module("nnx").RngState):
        return
    metadata = variable.get_metadata()
    leaf = leaf._replace(
        is_nnx=True,
        trainable=compat.is_parameter(variable),
        rules=metadata.get("sharding_rules", ()),
    )
    written = metadata.get(compat.name_key())
    if written:
        names = getattr(written, "spec", written)  # it may be a whole NamedSharding
        leaf = leaf._replace(names=compat.spec_entries(names), unread_key="")
    else:
        leaf = leaf._replace(names=None, unread_key=axis_names_key(metadata))
    yield from leaves(compat.variable_value(variable), leaf)


def _keras_leaves(node: Any, leaf: Leaf) -> Iterator[Leaf]:
    for path, variable in _keras_variables(node):
        inner = leaf._replace(path=leaf.path + path, trainable=variable.trainable)
        yield from leaves(variable.value, inner)


def axis_names_key(metadata: dict[str, Any]) -> str:
    """The key under which a variable has axis names, in any Flax's spelling; else ""."""
    for key in compat.NAME_KEYS:
        if metadata.get(key):
            return key
    return ""


def trainable_tree(tree: Any) -> Any:
    """What an optimizer is given: the same structure, with None for all that is not trained."""
    return jax.tree_util.tree_map(_bare_if_trainable, tree, is_leaf=_is_wrapper)


def _bare_if_trainable(node: Any) -> Any:
    if is_graph(node):
        nnx = compat.flax_module("nnx")
        return trainable_tree(nnx.state(node, nnx.Param))
    if is_keras_layer(node):
        trained = [leaf for leaf in leaves(node) if leaf.trainable]
        return {"/".join(leaf.path): _bare_if_trainable(leaf.value) for leaf in trained}
    for leaf in leaves(node):
        if leaf.trainable:
            return jax.ShapeDtypeStruct(leaf.value.shape, leaf.value.dtype)
    return None


# Keras 3's models, optimizers and variables, which are no pytrees


def _is_keras(node: Any, *path: str) -> bool:
    kind: Any = sys.modules.get("keras")
    for name in path:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(node, kind)


def is_keras_layer(node: Any) -> bool:
    return _is_keras(node, "Layer")


def is_keras_optimizer(node: Any) -> bool:
    return _is_keras(node, "optimizers", "Optimizer")


def _holds_keras_variables(node: Any) -> bool:
    return is_keras_layer(node) or _is_keras(node, "Variable")


def _keras_variables(node: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A layer's variables, with their paths. Of two with the same, the later gets a number."""
    if not is_keras_layer(node):
        yield (), node
        return
    taken: dict[str, int] = {}
    for variable in node.weights:
        path = variable.path.removeprefix(f"{node.name}/")
        taken[path] = taken.get(path, 0) + 1
        if taken[path] > 1:
            path = f"{path}_{taken[path]}"
        yield tuple(path.split("/")), variable


def keras_slots(optimizer: Any, model: Any) -> dict[str, Any]:
    """A Keras optimizer's variables, each under its kind and then its parameter's path."""
    if not optimizer.built:  # the first step would build it
        optimizer.build(model.trainable_variables)
    paths = {}
    for path, variable in _keras_variables(model):
        paths[variable.path.replace("/", "_") + "_"] = "/".join(path)

    found = {}
    for slot in optimizer.variables:
        prefix = max((each for each in paths if slot.name.startswith(each)), key=len, default="")
        name = slot.name.removeprefix(prefix)
        found[f"{name}/{paths[prefix]}" if prefix else name] = slot.value
    return found
