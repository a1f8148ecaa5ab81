"""The values that `checkpoint_name` names. The compiler is not told, so they are found by line."""

import os
from collections.abc import Iterator
from typing import Any

import jax

from . import compat
from .protocol import NamedValue, Place

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
_MOST_LINES = 10  # the compiler is given no more of a stack


def find(jaxpr: Any) -> list[NamedValue]:
    stacks: dict[str, list[list[Place]]] = {}
    for name, equation in _makers(jaxpr):
        stack = _stack(equation)
        known = stacks.setdefault(name, [])
        if stack not in known:
            known.append(stack)
    return [NamedValue(name=name, stacks=found) for name, found in stacks.items()]


def _makers(jaxpr: Any) -> Iterator[tuple[str, Any]]:
    """Each name, with each equation from its own back to the last that combines two values."""
    maker_of = {}
    for equation in jaxpr.eqns:
        for variable in equation.outvars:
            maker_of[variable] = equation
        for value in equation.params.values():
            inner = compat.open_jaxpr(value)
            if inner is not None:
                yield from _makers(inner)
        if equation.primitive.name != "name":
            continue

        maker = equation
        while maker is not None:
            yield equation.params["name"], maker
            if len(maker.invars) != 1 or compat.is_literal(maker.invars[0]):
                break
            maker = maker_of.get(maker.invars[0])


def _stack(equation: Any) -> list[Place]:
    places = []
    for frame in compat.frames(equation):
        if not frame.file_name.startswith(_JAX):
            places.append(Place(file=frame.file_name, line=frame.line_num))
    return places[:_MOST_LINES]
