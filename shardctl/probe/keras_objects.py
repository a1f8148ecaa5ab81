"""Keras 3's models, optimizers and variables, which are no pytrees."""

import sys
from collections.abc import Iterator
from typing import Any


def _is_a(node: Any, *path: str) -> bool:
    kind: Any = sys.modules.get("keras")
    for name in path:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(node, kind)


def is_layer(node: Any) -> bool:
    return _is_a(node, "Layer")


def is_optimizer(node: Any) -> bool:
    return _is_a(node, "optimizers", "Optimizer")


def holds_variables(node: Any) -> bool:
    return is_layer(node) or _is_a(node, "Variable")


def variables(node: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each with its path. Keras lets two have the same, and the later one gets a number."""
    if not is_layer(node):
        yield (), node
        return
    taken: dict[str, int] = {}
    for variable in node.weights:
        path = variable.path.removeprefix(f"{node.name}/")
        taken[path] = taken.get(path, 0) + 1
        if taken[path] > 1:
            path = f"{path}_{taken[path]}"
        yield tuple(path.split("/")), variable


def slots(optimizer: Any, model: Any) -> dict[str, Any]:
    """Its variables, each under its kind and then its parameter's path."""
    if not optimizer.built:  # the first step would build it
        optimizer.build(model.trainable_variables)
    paths = {}
    for path, variable in variables(model):
        paths[variable.path.replace("/", "_") + "_"] = "/".join(path)

    found = {}
    for slot in optimizer.variables:
        prefix = max((each for each in paths if slot.name.startswith(each)), key=len, default="")
        name = slot.name.removeprefix(prefix)
        found[f"{name}/{paths[prefix]}" if prefix else name] = slot.value
    return found
