"""Describes a model or a train state. It changes nothing in JAX, so it can run in any process."""

import inspect
from inspect import Parameter
from typing import Any

import jax

from . import (
    compat,
    keywords,
    nnx_rules,
    optimizer,
    shardings,
    step_arrays,
    step_state,
    train_state,
)
from .entries import describe, describe_rules
from .errors import Refusal
from .leaves import Leaf, is_array, trainable_tree
from .protocol import PythonAnswer, PythonArray, RuleEntry
from .train_state import Parts


def of(
    result: Any, name: str, given_mesh: Any, optimizer_name: str | None
) -> tuple[PythonAnswer, Any]:
    """The answer, and the mesh that the arrays are on."""
    result = _with_variables(result)
    parts = _parts_of(result, given_mesh)
    frozen = train_state.frozen_paths(result)
    found = []
    for leaf in train_state.flatten(parts):
        found.append(leaf._replace(trainable=False) if leaf.path in frozen else leaf)
    if not found:
        raise Refusal(
            f"{name} returned no arrays", "return a model, its variables or a train state"
        )

    optimizer_state = None
    if optimizer_name:
        params = trainable_tree(train_state.parameters(parts))
        optimizer_state = optimizer.state(optimizer_name, params)

    mesh = _common_mesh(found)
    answer = PythonAnswer(
        mesh=compat.sizes_of(mesh) if mesh is not None else None,
        is_its_own_mesh=False,
        across_slices=None,
        rules=_rules(found),
        arrays=[_describe(leaf) for leaf in found],
        optimizer_state=optimizer_state,
    )
    return answer, mesh


def _parts_of(result: Any, mesh: Any) -> Parts:
    """Of a step with its arguments, the state is among the arguments."""
    if not step_arrays.is_a_step(result):
        return train_state.parts_of(result)
    step, arguments = result
    arguments = step_arrays.trace(step, tuple(arguments), mesh).arguments
    return step_state.parts_of(step, arguments) or {"params": arguments}


def _with_variables(result: Any) -> Any:
    """A Linen module has no variables until it has seen an input. All else is left as it is."""
    module = result
    inputs: list[Any] = []
    if type(result) is tuple and result:
        module, *inputs = result

    linen = compat.flax_module("linen")
    if linen is None or not isinstance(module, linen.Module):
        return result
    if module.scope is not None:  # it is bound to its variables already
        return module.variables
    if not inputs and _needs_an_input(module):
        raise Refusal(
            f"the Linen module {type(module).__name__} needs an input to make its variables",
            "return (model, example_input), or the result of model.init",
        )

    def init() -> Any:
        key = jax.random.PRNGKey(0)
        examples = jax.tree_util.tree_map(_zeros_if_array, inputs)
        return module.init({"params": key, "dropout": key}, *examples)

    return jax.eval_shape(init)


def _needs_an_input(module: Any) -> bool:
    for parameter in inspect.signature(module.__call__).parameters.values():
        if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD and keywords.is_required(parameter):
            return True
    return False


def _zeros_if_array(example: Any) -> Any:
    """An example input may be a ShapeDtypeStruct, with which a module cannot compute."""
    if is_array(example):
        return jax.numpy.zeros(example.shape, example.dtype)
    return example


def _rules(found: list[Leaf]) -> list[RuleEntry]:
    """Those of the NNX variables, or those written on Linen's, or those that Linen has in force."""
    merged: nnx_rules.Rules = {}
    for leaf in found:
        if leaf.is_nnx and leaf.names:
            for name, axes in nnx_rules.rules_of(leaf.names, leaf.rules).items():
                merged.setdefault(name, axes)
    if merged:
        return describe_rules(merged.items())
    for leaf in found:
        if leaf.rules:
            return describe_rules(leaf.rules)
    linen = compat.flax_module("linen")
    if linen is None:
        return []
    return describe_rules(linen.get_logical_axis_rules())


def _common_mesh(found: list[Leaf]) -> Any:
    mesh = None
    for leaf in found:
        sharding = shardings.of_array(leaf.value)
        if sharding is None:
            continue
        if mesh is not None and compat.sizes_of(sharding.mesh) != compat.sizes_of(mesh):
            path = "/".join(leaf.path)
            raise Refusal(
                f"{path} is on another mesh than the arrays before it", "put them all on one mesh"
            )
        mesh = sharding.mesh
    return mesh


def _describe(leaf: Leaf) -> PythonArray:
    path = "/".join(leaf.path)
    entry = describe(path, leaf.value, names=leaf.names, trainable=leaf.trainable)
    any_sharding = getattr(leaf.value, "sharding", None)
    entry["host"] = shardings.is_on_the_host(any_sharding)
    sharding = shardings.of_array(leaf.value)
    if sharding is not None:
        entry["spec"] = compat.spec_entries(sharding.spec)
    elif shardings.splits(any_sharding):
        raise Refusal(
            f"{path} has a {type(any_sharding).__name__}, which names no mesh axes",
            "give it a NamedSharding",
        )

    by_nnx = None
    if leaf.is_nnx and leaf.names:
        by_nnx = nnx_rules.spec_of(leaf.names, nnx_rules.rules_of(leaf.names, leaf.rules))
    return PythonArray(
        **entry,
        logical=leaf.logical,
        by_nnx=by_nnx,
        is_only_a_shape=not isinstance(leaf.value, jax.Array),
        unread_key=leaf.unread_key,
    )
