"""The arguments and results of a step: their paths, shapes and shardings."""

import inspect
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import jax

from . import compat, shardings
from .entries import describe
from .leaves import Path, is_random_key
from .protocol import ArrayEntry

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def input_shardings(jaxpr: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """For each leaf of the arguments, its own, or else the one that the step's jit gives it."""
    given_by_jit = {}
    for equation in jaxpr.eqns:
        stated = equation.params.get("in_shardings", ())
        for atom, sharding in zip(equation.invars, stated, strict=False):
            given_by_jit[id(atom)] = shardings.named(sharding)  # a literal cannot be hashed

    found = []
    for leaf, variable in zip(jax.tree_util.tree_leaves(arguments), jaxpr.invars, strict=True):
        found.append(shardings.of_array(leaf) or given_by_jit.get(id(variable)))
    return found


def describe_inputs(
    step: Any, arguments: tuple[Any, ...], types: Sequence[Any], placed: Sequence[Any]
) -> list[ArrayEntry]:
    """Each path begins with the name of the step's parameter."""
    names = parameter_names(step)
    leaves, _ = jax.tree_util.tree_flatten_with_path(arguments)
    entries = []
    for (keys, _leaf), array, sharding in zip(leaves, types, placed, strict=True):
        name, *within = compat.path_of(keys)
        position = int(name)
        if position < len(names):
            name = names[position]
        entries.append(describe_array((name, *within), array, sharding))
    return entries


def describe_outputs(result: Any) -> list[ArrayEntry]:
    """With no shardings, which are the compiler's to choose."""
    leaves, _ = jax.tree_util.tree_flatten_with_path(result)
    return [describe_array(("out", *compat.path_of(keys)), leaf, None) for keys, leaf in leaves]


def on_the_mesh(arguments: tuple[Any, ...], placed: Sequence[Any], mesh: Any) -> Any:
    """The arguments, with each array as a shape and a sharding.

    One with no sharding is replicated, so that the compiler sees the whole mesh.
    """
    replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    leaves, structure = jax.tree_util.tree_flatten(arguments)
    abstract = []
    for leaf, sharding in zip(leaves, placed, strict=True):
        if hasattr(leaf, "shape"):
            leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding or replicated)
        abstract.append(leaf)
    return structure.unflatten(abstract)


def parameter_names(step: Any) -> list[str]:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):  # not every callable has a signature
        return []
    return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]


def describe_array(path: Path, array: Any, sharding: Any) -> ArrayEntry:
    """Two of JAX's dtypes are not NumPy's, and are described by what stores them."""
    if is_random_key(array):
        array = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(array.shape, array.dtype))
    elif array.dtype == jax.dtypes.float0:  # the gradient of an integer
        array = jax.ShapeDtypeStruct(array.shape, "bool")

    spec = None
    if sharding is not None:
        spec = compat.spec_entries(sharding.spec)
    return describe("/".join(path), array, spec=spec)
