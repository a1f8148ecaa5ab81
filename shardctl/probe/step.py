"""Traces a train step, checks its replication, and hands it to the compiler."""

import inspect
from typing import Any

import jax

from . import (
    backends,
    compat,
    compiler,
    errors,
    keywords,
    named_values,
    own_code,
    progress,
    replication,
    step_answer,
    step_arrays,
    step_state,
)
from .errors import Refusal
from .protocol import STEP, Code, Rejection, StepAnswer, StepQuestion


@STEP.handler
def run(question: StepQuestion, scratch: str) -> StepAnswer:
    compiling = question["compiling"]
    target = backends.Target(compat.make_mesh(question["mesh"]), backend=None)
    if compiling["depth"] != "lowered":
        target = backends.choose(question["mesh"], compiling)
    devices = None
    if target.backend in ("tpu", "gpu"):
        devices = backends.devices(compiling["hardware"])
    mesh = compat.mesh_of(target.mesh.devices, question["mesh"], question["code"]["explicit"])
    target = target._replace(mesh=mesh)
    pretended = own_code.prepare(compiling["hardware"], None, devices)
    assert pretended is not None

    answer = _judge(question, target, scratch)
    answer["stand_ins"] = pretended.stand_ins
    return answer


def _judge(question: StepQuestion, target: backends.Target, scratch: str) -> StepAnswer:
    try:
        # As written first: turning the check off changes what autodiff does.
        return _analyse(question, target, scratch, afresh=False)
    except Refusal:
        raise
    except Exception as error:
        if errors.is_about_sharding_types(error):
            answer = step_answer.empty(target._replace(fallback_reason=""))
            answer["refusals"].append(errors.describe(error, errors.users_frames(error)))
            return answer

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
    step, arguments = _build(question["code"], target.mesh, afresh)
    progress.stage("tracing")
    traced = step_arrays.trace(step, arguments, target.mesh)
    jaxpr = traced.program.jaxpr

    inputs = step_arrays.describe_inputs(step, arguments, traced.program.in_avals, traced.shardings)
    answer = step_answer.empty(target)
    answer["mesh"] = compat.sizes_of(traced.mesh)
    answer["inputs"] = inputs
    answer["outputs"] = step_arrays.describe_outputs(traced.result)
    answer["state"] = step_state.entries(step, arguments)
    answer["replication"] = replication.analyse(jaxpr, [entry["path"] for entry in inputs])
    if not step_arrays.all_divide(traced):  # JAX would raise, and the finding says more
        answer["fallback_reason"] = ""
    elif target.backend is not None and _is_a_pmap(step):
        answer["backend"] = None
        answer["fallback_reason"] = "a pmap takes the devices of the machine that it runs on"
        answer["lacks_compiler"] = False
    elif target.backend is not None:
        progress.stage("lowering")
        try:
            lowered = _lower(step, traced)
        except ValueError as error:
            if target.backend != "cpu" or not errors.is_a_kernel_on_the_cpu(error):
                raise
            answer["backend"] = None
            answer["fallback_reason"] += ", and the CPU cannot compile a Pallas kernel"
            return answer
        answer["named_values"] = named_values.find(jaxpr)
        answer["donates"] = step_answer.donates(lowered)
        answer["compilation"] = compiler.compile_step(
            lowered, {}, target.backend, question["compiling"], scratch
        )
    return answer


def _build(code: Code, mesh: Any, afresh: bool) -> tuple[Any, tuple[Any, ...]]:
    """The step and its arguments, from the user's function."""
    build = own_code.find(code, afresh)
    built = (
        own_code.call(build, code, mesh, _mesh_parameter(build, code)) if callable(build) else None
    )
    if isinstance(built, tuple | list) and len(built) == 2:
        step, arguments = built
        if callable(step) and isinstance(arguments, tuple | list):
            return step, tuple(arguments)
    raise Refusal(
        f"{code['target']} does not return (fn, args)",
        "return the step and a tuple of its arguments, which may be jax.ShapeDtypeStruct",
    )


def _mesh_parameter(build: Any, code: Code) -> str:
    """Its first parameter takes the mesh under any name, unless that has a value already."""
    parameters = inspect.signature(build).parameters
    given = {setting.partition("=")[0] for setting in code["settings"]}
    first = next(iter(parameters.values()), None)
    if "mesh" in parameters or first is None or first.name in given:
        return "mesh"
    return first.name if keywords.is_required(first) else "mesh"


def _lower(step: Any, traced: step_arrays.Traced) -> Any:
    if not hasattr(step, "lower"):  # it is not jitted yet
        step = jax.jit(step, keep_unused=True)
    with step_arrays.in_force(traced.mesh):
        return step.lower(*step_arrays.on_the_mesh(traced))


def _is_a_pmap(step: Any) -> bool:
    return "pmap" in getattr(getattr(step, "lower", None), "__qualname__", "").lower()
