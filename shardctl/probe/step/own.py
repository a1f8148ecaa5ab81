"""Traces the user's own train step, checks its replication, and hands it to the compiler."""

import inspect
from typing import Any

import jax

from .. import compat, errors, jax_patches
from ..errors import ProbeError
from ..jax_patches import fake_devices, lowering
from ..protocol import STEP, Code, Rejection, StepAnswer, StepQuestion
from ..state import step_arrays, user_function
from . import answers, backends, replication, report_stage


@STEP.handler
def run(question: StepQuestion, scratch: str) -> StepAnswer:
    compiling = question["compiling"]
    target = backends.Target(fake_devices.cpu_mesh(question["mesh"]), backend=None)
    if compiling["depth"] != "lowered":
        target = backends.choose(compiling, question["mesh"])
    mesh = compat.make_mesh(target.mesh.devices, question["mesh"], question["code"]["explicit"])
    target = target._replace(mesh=mesh)
    topology = user_function.prepare(compiling["hardware"], None, target.devices)
    assert topology is not None
    jax_patches.self_test(jax_patches.COMPILING, jax_patches.REPLICATION)

    answer = _analyse_with_retry(question, target, scratch)
    answer["stand_ins"] = topology.stand_ins
    return answer


def _analyse_with_retry(
    question: StepQuestion, target: backends.Target, scratch: str
) -> StepAnswer:
    try:
        # As written first: turning the check off changes what autodiff does.
        return _analyse(question, target, scratch, afresh=False)
    except ProbeError:
        raise
    except Exception as error:
        if errors.is_sharding_type_error(error):
            answer = answers.empty(target._replace(fallback_reason=""))
            answer["refusals"].append(errors.describe_crash(error, errors.user_frames(error)))
            return answer

        # An error that goes away with the check off came from the check. Any other is a crash.
        try:
            with lowering.disable_replication_check():
                answer = _analyse(question, target, scratch, afresh=True)
        except Exception:
            raise error from None
        at = errors.innermost_place(errors.user_frames(error))
        answer["rejection"] = Rejection(message=str(error).strip(), at=at)
        return answer


def _analyse(
    question: StepQuestion, target: backends.Target, scratch: str, afresh: bool
) -> StepAnswer:
    step, arguments = _build(question["code"], target.mesh, afresh)
    report_stage("tracing")
    traced = step_arrays.trace(step, arguments, target.mesh)
    jaxpr = traced.program.jaxpr

    inputs = step_arrays.describe_inputs(step, arguments, traced.program.in_avals, traced.shardings)
    answer = answers.empty(target)
    answer["mesh"] = compat.mesh_sizes(traced.mesh)
    answer["inputs"] = inputs
    answer["outputs"] = step_arrays.describe_outputs(traced.result)
    answer["state"] = step_arrays.state_entries(step, arguments)
    answer["replication"] = replication.analyse(jaxpr, [entry["path"] for entry in inputs])
    if not step_arrays.all_divide(traced):  # JAX would raise, and the finding says more
        answer["fallback_reason"] = ""
    elif target.backend is not None and _is_pmap(step):
        answer["backend"] = None
        answer["fallback_reason"] = "a pmap takes the devices of the machine that it runs on"
        answer["lacks_compiler"] = False
    elif target.backend is not None:
        report_stage("lowering")
        try:
            lowered = _lower(step, traced)
        except ValueError as error:
            if target.backend != "cpu" or not errors.is_pallas_on_cpu(error):
                raise
            answer["backend"] = None
            answer["fallback_reason"] += ", and the CPU cannot compile a Pallas kernel"
            return answer
        lowered_step = lowering.LoweredStep(lowered, options={}, jaxpr=jaxpr)
        answers.compile_into(answer, lowered_step, question["compiling"], scratch)
    return answer


def _build(code: Code, mesh: Any, afresh: bool) -> tuple[Any, tuple[Any, ...]]:
    """The step and its arguments, from the user's function."""
    build = user_function.find(code, afresh)
    built = None
    if callable(build):
        built = user_function.call(build, code, mesh, _mesh_parameter(build, code))
    if isinstance(built, tuple | list) and len(built) == 2:
        step, arguments = built
        if callable(step) and isinstance(arguments, tuple | list):
            return step, tuple(arguments)
    raise ProbeError(
        f"{code['target']} does not return (fn, args)",
        "return the step and a tuple of its arguments, which may be jax.ShapeDtypeStruct",
    )


def _mesh_parameter(build: Any, code: Code) -> str:
    """The parameter that takes the mesh: `mesh`, or else the first if it has no value yet."""
    parameters = inspect.signature(build).parameters
    given = {setting.partition("=")[0] for setting in code["settings"]}
    first = next(iter(parameters.values()), None)
    if "mesh" in parameters or first is None or first.name in given:
        return "mesh"
    return first.name if user_function.is_required(first) else "mesh"


def _lower(step: Any, traced: step_arrays.Traced) -> Any:
    if not hasattr(step, "lower"):  # it is not jitted yet
        step = jax.jit(step, keep_unused=True)
    with step_arrays.mesh_context(traced.mesh):
        return step.lower(*step_arrays.placed_arguments(traced))


def _is_pmap(step: Any) -> bool:
    return "pmap" in getattr(getattr(step, "lower", None), "__qualname__", "").lower()
