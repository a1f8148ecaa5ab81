"""Checks a traced step's replication, and hands it to the compiler."""

import functools
from typing import Any, NamedTuple

import jax

from .. import compat, dataflow, errors
from ..jax_patches import jaxprs, lowering
from ..protocol import ArrayEntry, Compiling, Crash, Spec, StateEntry, StepAnswer, Trial
from ..state import step_arrays
from ..state.step_arrays import Traced
from . import answers, backends, flops, program, replication, report_stage, trials


class Step(NamedTuple):
    name: str
    function: Any
    traced: Traced
    paths: list[str]  # of its inputs
    state: list[StateEntry]
    specs: dict[int, Spec]  # for some inputs, in place of their own
    options: dict[str, Any]  # for the real compiler, where lowering would lose them


def analyse(
    step: Step, trial: Trial | None, target: backends.Target, compiling: Compiling, scratch: str
) -> StepAnswer:
    traced, paths, specs = step.traced, step.paths, dict(step.specs)
    if trial is not None:
        specs |= {paths.index(path): spec for path, spec in trial["specs"].items()}
        traced = trials.apply(trial, traced)
    traced = step_arrays.reshard(traced, specs)
    jaxpr = traced.program.jaxpr

    to_donate = [paths.index(path) for path in trial["donated"]] if trial else []
    lowerable = program.Program(step.function, traced, bool(specs), trial is not None, to_donate)
    answer = answers.empty(target)
    answer["name"] = step.name
    answer["flops"] = flops.count(jaxpr)
    answer["offloads"] = jaxprs.moves_to_host(jaxpr)
    answer["donated"] = lowerable.donated()
    answer["updated"] = dataflow.roles(jaxpr).updated
    answer["donates"] = bool(answer["donated"])
    answer["mesh"] = compat.mesh_sizes(traced.mesh)
    answer["inputs"] = _inputs(traced, paths) + lowerable.closed_over_entries()
    answer["outputs"] = step_arrays.describe_outputs(traced.result)
    answer["state"] = step.state
    answer["replication"] = replication.analyse(jaxpr, paths)
    if not step_arrays.all_divide(traced):  # JAX would raise, and the finding says more
        answer["fallback_reason"] = ""
    elif target.backend is not None and _needs_real_devices(step.function, jaxpr, target):
        answer["backend"] = None
        answer["fallback_reason"] = "a pmap takes the devices of the machine that it runs on"
        answer["lacks_compiler"] = False
    elif target.backend is not None:
        report_stage("lowering")
        options = step.options
        if target.backend == "cpu":
            lowering.stand_in_for_accelerator(answer["stand_ins"])
            lowering.lower_like_accelerator()
            options = {}
            if compiling["hardware"]["platform"] == "tpu" and jaxprs.has_kernel(jaxpr):
                answer["refusals"] += _kernel_refusals(traced)
        lowered = lowering.LoweredStep(lowerable.lower(paths), options, jaxpr)
        answers.compile_into(answer, lowered, compiling, scratch)
    return answer


def _kernel_refusals(traced: Traced) -> list[Crash]:
    """Pallas checks a kernel's blocks only as it lowers for a TPU, which needs no libtpu."""
    run = functools.partial(jax.core.eval_jaxpr, traced.program.jaxpr, traced.program.consts)
    try:
        with step_arrays.mesh_context(traced.mesh):
            inputs = step_arrays.placed_inputs(traced)
            jax.jit(run).trace(*inputs).lower(lowering_platforms=("tpu",))
    except Exception as error:
        if "Pallas TPU lowering" in str(error):  # any other may be this machine's
            return [errors.describe_crash(error, errors.user_frames(error.__cause__ or error))]
    return []


def _inputs(traced: Traced, paths: list[str]) -> list[ArrayEntry]:
    described = zip(paths, traced.program.in_avals, traced.shardings, strict=True)
    return [step_arrays.describe_leaf((path,), *array) for path, *array in described]


def _needs_real_devices(step: Any, jaxpr: Any, target: backends.Target) -> bool:
    """A newer pmap is a shard_map under jit, over the CPU's devices."""
    if any(equation.primitive.name == "xla_pmap" for equation in jaxpr.eqns):
        return True
    return step_arrays.is_pmap(step) and target.backend != "cpu"
