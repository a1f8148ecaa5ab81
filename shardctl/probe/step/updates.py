"""Finds the inputs that a step updates, as opposed to those that it only reads.

A gradient has its weight's shape too, but all that it has of that weight went through a matmul.
"""

from collections.abc import Sequence
from typing import Any

from ..jax_patches import jaxprs

_Inputs = frozenset[int]
# How the names begin of the primitives whose result is no new version of an operand.
_MIXING = ("dot_", "ragged_dot", "conv_", "gather", "pallas_call", "reduce_sum", "reduce_max")


def updated_inputs(jaxpr: Any) -> list[int]:
    inputs = [frozenset([index]) for index in range(len(jaxpr.invars))]
    return sorted(frozenset().union(*_carried(jaxpr, inputs)))


def _carried(jaxpr: Any, inputs: Sequence[_Inputs]) -> list[_Inputs]:
    """For each output, the step's inputs that reach it value by value."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Inputs:
        return frozenset() if jaxprs.is_literal(atom) else known.get(atom, frozenset())

    for equation in jaxpr.eqns:
        results = _results(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _results(equation: Any, operands: list[_Inputs]) -> list[_Inputs]:
    count = len(equation.outvars)
    if equation.primitive.name.startswith(_MIXING):
        return [frozenset()] * count
    bodies = []
    for body in jaxprs.inner_jaxprs(equation):
        skipped = len(operands) - len(body.invars)  # a predicate, or a condition's constants
        is_call = skipped >= 0 and len(body.outvars) == count
        if is_call and not equation.primitive.name.startswith("scatter"):
            bodies.append(_carried(body, operands[skipped:]))
    if bodies:
        return [frozenset().union(*each) for each in zip(*bodies, strict=True)]
    return [frozenset().union(*operands)] * count
