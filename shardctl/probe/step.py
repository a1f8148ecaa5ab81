"""Traces a train step, checks its replication, and hands it to the compiler."""

from typing import Any

import jax

from . import (
    backends,
    compat,
    compiler,
    errors,
    imports,
    named_values,
    progress,
    replication,
    step_answer,
    step_arrays,
    step_state,
)
from .errors import Refusal
from .protocol import STEP, Rejection, StepAnswer, StepQuestion


@STEP.handler
def run(question: StepQuestion, scratch: str) -> StepAnswer:
    target = backends.Target(compat.make_mesh(question["mesh"]), backend=None)
    if question["compiling"]["depth"] != "lowered":
        target = backends.choose(question["mesh"], question["compiling"])
    try:
        # As written first: turning the check off changes what autodiff does.
        return _analyse(question, target, scratch, afresh=False)
    except Refusal:
        raise
    except Exception as error:
        # An error that goes away with the check off came from the check. Any other is a crash.
        try:
            with compat.replication_check_off():
                answer = _analyse(question, target, scratch, afresh=True)
        except Exception:
            raise error from None
        at = errors.innermost(errors.users_frames(error))
        answer["rejection"] = Rejection(message=str(error).strip(), at=at)
        return answer


def _analyse(
    question: StepQuestion, target: backends.Target, scratch: str, afresh: bool
) -> StepAnswer:
    step, arguments = _build(question["target"], target.mesh, afresh)
    progress.stage("tracing")
    with compat.mesh_in_force(target.mesh):
        program, result = jax.make_jaxpr(step, return_shape=True)(*arguments)

    shardings = step_arrays.input_shardings(program.jaxpr, arguments)
    inputs = step_arrays.describe_inputs(step, arguments, program.in_avals, shardings)
    answer = step_answer.empty(target)
    answer["inputs"] = inputs
    answer["outputs"] = step_arrays.describe_outputs(result)
    answer["state"] = step_state.entries(step, arguments)
    answer["replication"] = replication.analyse(program.jaxpr, [entry["path"] for entry in inputs])
    if target.backend is not None:
        progress.stage("lowering")
        lowered = _lower(step, arguments, shardings, target.mesh)
        answer["named_values"] = named_values.find(program.jaxpr)
        answer["donates"] = step_answer.donates(lowered)
        answer["compilation"] = compiler.compile_step(
            lowered, {}, target.backend, question["compiling"], scratch
        )
    return answer


def _build(name: str, mesh: Any, afresh: bool) -> tuple[Any, tuple[Any, ...]]:
    """The step and its arguments, from the user's function."""
    build = imports.find(name, afresh)
    compat.allow_variables_without_a_mesh()
    built = build(mesh)
    if isinstance(built, tuple | list) and len(built) == 2:
        step, arguments = built
        if callable(step) and isinstance(arguments, tuple | list):
            return step, tuple(arguments)
    raise Refusal(
        f"{name} does not return (fn, args)",
        "return the step and a tuple of its arguments, which may be jax.ShapeDtypeStruct",
    )


def _lower(step: Any, arguments: tuple[Any, ...], shardings: list[Any], mesh: Any) -> Any:
    if not hasattr(step, "lower"):  # it is not jitted yet
        step = jax.jit(step, keep_unused=True)
    with compat.mesh_in_force(mesh):
        return step.lower(*step_arrays.on_the_mesh(arguments, shardings, mesh))
