"""KEY=VALUE as the keyword arguments of the user's function."""

import ast
import enum
import inspect
import types
import typing
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from .errors import Refusal, did_you_mean

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false"}


def is_required(parameter: Parameter) -> bool:
    return parameter.kind not in _VARIADIC and parameter.default is Parameter.empty


def for_function(
    function: Any, name: str, settings: Sequence[str], mesh_parameter: str
) -> dict[str, Any]:
    """Each has the type of its parameter's annotation, or else of its default."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    named = [key for key, each in parameters.items() if each.kind not in _VARIADIC]
    named = [key for key in named if key != mesh_parameter]

    values = {}
    for setting in settings:
        key, has_value, text = setting.partition("=")
        if not has_value:
            raise Refusal(f"{setting} is not KEY=VALUE", f"write {setting}=VALUE")
        if key == mesh_parameter:
            raise Refusal("the mesh is not a KEY=VALUE", "give it with --mesh")
        if key not in named and not takes_any:
            raise Refusal(f"{name} has no argument {key}", did_you_mean(key, named))
        kind = _type_of(parameters[key], function) if key in named else Any
        try:
            values[key] = _parsed(text, kind)
        except (ValueError, TypeError, KeyError, SyntaxError):
            raise Refusal(f"{name} cannot take {setting}", f"give {_spelt(kind)}") from None

    missing = [key for key in named if is_required(parameters[key]) and key not in values]
    if missing:
        example = " ".join(f"{key}=VALUE" for key in missing)
        raise Refusal(f"{name} takes {', '.join(missing)}", f"add {example}, or give it a default")
    return values


def _type_of(parameter: Parameter, function: Any) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):  # under `from __future__ import annotations`
        try:
            annotation = eval(annotation, vars(inspect.getmodule(inspect.unwrap(function))))
        except Exception:
            annotation = Parameter.empty
    if _is_dtype(parameter.default):
        return np.dtype
    if annotation is not Parameter.empty:
        return annotation
    if parameter.default is Parameter.empty or parameter.default is None:
        return Any
    return type(parameter.default)


def _is_dtype(value: Any) -> bool:
    if isinstance(value, type) and value is not Parameter.empty:
        return issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    return isinstance(value, np.dtype)


def _parsed(text: str, kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    members = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _first_that_parses(text, members)
    if origin is typing.Literal:
        return {str(member): member for member in members}[text]
    if kind is type(None):
        return {"none": None, "null": None}[text.lower()]
    if kind is bool:
        return _TRUTHS[text.lower()]
    if kind is int:
        return _whole_number(text)
    if kind is np.dtype:
        return np.dtype(text.removeprefix("jnp."))
    if origin in (tuple, list, Sequence):
        items = [item.strip(" '\"") for item in text.strip("[]() ").split(",") if item.strip()]
        values = [_parsed(item, members[0] if members else Any) for item in items]
        return values if origin is list else tuple(values)
    if isinstance(kind, enum.EnumMeta):
        return {**{str(each.value): each for each in kind}, **kind.__members__}[text]  # type: ignore[var-annotated]
    if kind in (float, str) or (isinstance(kind, type) and kind.__module__.startswith("pathlib")):
        return kind(text)
    return _as_written(text)


def _first_that_parses(text: str, kinds: Sequence[Any]) -> Any:
    """Text comes last, since anything passes for it."""
    for kind in sorted(kinds, key=lambda kind: (kind is not type(None), kind is str)):
        try:
            return _parsed(text, kind)
        except (ValueError, TypeError, KeyError):
            continue
    raise ValueError(text)


def _whole_number(text: str) -> int:
    """1e6 and 8_192 are whole numbers too."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise
        return int(float(text))


def _as_written(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return _TRUTHS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _spelt(kind: Any) -> str:
    if typing.get_origin(kind) is typing.Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    if isinstance(kind, enum.EnumMeta):
        return "one of " + ", ".join(kind.__members__)
    if kind is np.dtype:
        return "a dtype, such as bfloat16"
    return _IN_WORDS.get(kind, f"a value of the type {getattr(kind, '__name__', kind)}")
