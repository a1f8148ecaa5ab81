"""Which arguments of a step are its train state."""

from typing import Any

import jax

from . import step_arrays, train_state
from .leaves import is_array
from .protocol import StateEntry
from .train_state import Parts

_NAMES_OF_A_MODEL = ("params", "parameters", "weights", "variables", "model", "state")


def entries(step: Any, arguments: tuple[Any, ...]) -> list[StateEntry]:
    # Each leaf becomes an object of its own, by which it is known again under its new path.
    leaves, structure = jax.tree_util.tree_flatten(arguments)
    markers = [_marker(leaf) for leaf in leaves]
    index_of = {id(marker): index for index, marker in enumerate(markers)}

    parts = parts_of(step, structure.unflatten(markers))
    if parts is None:
        return []
    found = []
    for leaf in train_state.flatten(parts):
        if id(leaf.value) in index_of:
            path = "/".join(leaf.path)
            entry = StateEntry(input=index_of[id(leaf.value)], path=path, trainable=leaf.trainable)
            found.append(entry)
    return found


def _marker(leaf: Any) -> Any:
    if is_array(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return None


def parts_of(step: Any, arguments: tuple[Any, ...]) -> Parts | None:
    """One argument that is a whole train state, or else a model and perhaps an optimizer."""
    for argument in arguments:
        if train_state.is_train_state(argument):
            return train_state.parts_of(argument)

    optimizers = [argument for argument in arguments if train_state.is_optimizer(argument)]
    others = [argument for argument in arguments if not train_state.is_optimizer(argument)]
    by_name = dict(zip(step_arrays.parameter_names(step), arguments, strict=False))
    models = [by_name[name] for name in _NAMES_OF_A_MODEL if name in by_name]
    if optimizers and others:
        models.append(others[0])
    if not models:
        return None

    if optimizers:
        return train_state.parts_of({"params": models[0], "opt_state": optimizers[0]})
    if "opt_state" in by_name:
        return train_state.parts_of({"params": models[0], "opt_state": by_name["opt_state"]})
    return train_state.parts_of(models[0])
