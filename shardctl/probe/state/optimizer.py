"""The state of any optax optimizer."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from .. import imports
from ..compat import describe_array
from ..errors import ProbeError
from ..protocol import OPTIMIZER, ArrayEntry, OptimizerAnswer, OptimizerQuestion, Parameter
from .leaves import leaves

_ANY_RATE = 1e-3  # no shape depends on it


@OPTIMIZER.handler
def run(question: OptimizerQuestion, scratch: str) -> OptimizerAnswer:
    params = _nest(question["params"])
    return OptimizerAnswer(arrays=describe_state(question["optimizer"], params))


def describe_state(target: str, params: Any) -> list[ArrayEntry]:
    """The state of the transformation that `target` names, or that the function it names makes."""
    optimizer = imports.find(target)
    if not hasattr(optimizer, "init") and callable(optimizer):
        optimizer = _make(optimizer)
    if not hasattr(optimizer, "init"):
        raise ProbeError(
            f"{target} is not an optax optimizer",
            "name a GradientTransformation, or a function that returns one",
        )
    shapes = jax.eval_shape(optimizer.init, params)
    return [describe_array("/".join(leaf.path), leaf.value) for leaf in leaves(shapes)]


def _make(factory: Callable[..., Any]) -> Any:
    if "learning_rate" not in inspect.signature(factory).parameters:
        return factory()
    try:
        # With a schedule, as a real run has: it adds a counter to the state.
        return factory(learning_rate=lambda step: _ANY_RATE)
    except TypeError:  # a few, such as sm3, take no schedule
        return factory(learning_rate=_ANY_RATE)


def _nest(params: list[Parameter]) -> dict[str, Any]:
    """The parameters as nested dictionaries, by their paths."""
    tree: dict[str, Any] = {}
    for param in params:
        *parents, name = param["path"].split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        dtype = jax.numpy.dtype(param["dtype"])
        branch[name] = jax.ShapeDtypeStruct(tuple(param["shape"]), dtype)
    return tree
