"""Makes a fix in the traced step, as the user would in its source, to see what it saves."""

from collections.abc import Iterator
from typing import Any

import jax

from ..jax_patches import jaxprs
from ..protocol import BatchConstraint, Trial
from ..state import step_arrays
from ..state.step_arrays import Traced

_MATMULS = ("dot_general", "conv_general_dilated")


def apply(trial: Trial, traced: Traced) -> Traced:
    def fixed(equation: Any) -> Iterator[Any]:
        name = equation.primitive.name
        if name == "sharding_constraint" and _shape(equation.invars[0]) in trial["unconstrained"]:
            yield equation.replace(primitive=jax.lax.copy_p, params={})
        elif name in _MATMULS and trial["constraint"] is not None:
            yield from _constrained(equation, trial["constraint"], traced.mesh)
        else:
            yield equation

    with step_arrays.mesh_context(traced.mesh):
        return traced._replace(program=jaxprs.rewritten(traced.program, fixed))


def _constrained(matmul: Any, wanted: BatchConstraint, mesh: Any) -> Iterator[Any]:
    """The activation is constrained on its way in, and so its gradient on the way out."""
    if wanted["weight"] not in map(_shape, matmul.invars):
        yield matmul
        return
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(tuple(wanted["axes"])))

    def constraint_like(variable: Any) -> Any:
        """An equation between two new variables."""
        array = jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)
        return jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, rows))(array).eqns[0]

    operands = list(matmul.invars)
    for index, operand in enumerate(operands):
        if _shape(operand) == wanted["activation"]:
            constraint = constraint_like(operand)
            yield constraint.replace(invars=[operand])
            (operands[index],) = constraint.outvars
            break

    (result,) = matmul.outvars
    if jaxprs.is_backward(matmul) and _shape(result) == wanted["activation"]:
        constraint = constraint_like(result)
        yield matmul.replace(invars=operands, outvars=list(constraint.invars))
        yield constraint.replace(outvars=[result])
    else:
        yield matmul.replace(invars=operands)


def _shape(variable: Any) -> list[int]:
    return list(variable.aval.shape)
