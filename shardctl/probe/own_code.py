"""Finds the user's function, and calls it as their launch would."""

import base64
import inspect
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import jax

from . import compat, dry_run, imports, keywords, nnx_rules
from .errors import Refusal
from .protocol import Code, Hardware, Pickled, RuleEntry
from .target import Target

_OLDEST_JAX = (0, 4, 33)


def prepare(
    hardware: Hardware | None, rules: Sequence[RuleEntry] | None, devices: Any = None
) -> Target | None:
    """Before any of the user's code is imported, since its top level may make a mesh or a model."""
    if compat.VERSION < _OLDEST_JAX:
        raise Refusal(f"JAX {jax.__version__} is too old for a dry run", "use JAX 0.4.33 or later")
    dry_run.begin()
    nnx_rules.watch(rules)
    if hardware is None:
        return None
    target = Target(hardware, devices)
    target.pretend()
    return target


def find(code: Code, afresh: bool = False) -> Any:
    if code["pickled"] is None:
        return imports.find(code["target"], afresh)
    return _unpickled(code["pickled"])


def _unpickled(pickled: Pickled) -> Any:
    sys.path[:0] = pickled["search_path"]
    for name, value in pickled["jax_settings"].items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    return pickle.loads(base64.b64decode(pickled["function"]))


def name_of(code: Code) -> str:
    return code["target"].rpartition(":")[2]


def is_function(found: Any) -> bool:
    """Not `callable`, since a model is callable too."""
    if inspect.isfunction(found) or inspect.isclass(found) or inspect.ismethod(found):
        return True
    return callable(found) and (hasattr(found, "__wrapped__") or hasattr(found, "func"))


def call(function: Any, code: Code, mesh: Any, mesh_parameter: str = "mesh") -> Any:
    """A function that takes no mesh runs with it in force, unless it cannot."""
    name = name_of(code)
    values = keywords.for_function(function, name, code["settings"], mesh_parameter)
    parameter = inspect.signature(function).parameters.get(mesh_parameter)
    if parameter is not None and mesh is not None:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return function(mesh, **values)
        return function(**{mesh_parameter: mesh}, **values)
    if parameter is not None and keywords.is_required(parameter):
        raise Refusal(f"{name} takes a mesh", "give one, as in -t v5e-16 --mesh fsdp=-1")
    if mesh is None:
        return function(**values)

    try:
        with compat.mesh_set(mesh):
            result = function(**values)
    except Exception as error:
        try:  # it may have names that only --rules knows
            return function(**values)
        except Exception:
            raise error from None
    if any(used.shape != mesh.shape for used in dry_run.meshes_used):
        return function(**values)  # it has a mesh of its own, which ours has disturbed
    return result
