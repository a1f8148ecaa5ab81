"""`plan --compile`: the real compiler's word on the configured launch, and on the best others."""

import shlex
from collections.abc import Callable

from shardctl import tracing
from shardctl.core.arguments import mesh_arguments
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.planning import Plan
from shardctl.search.candidates import Candidate, Compiled
from shardctl.sources import steps
from shardctl.sources.live.child import Progress

_MOST_TRIES = 4  # each takes as long as a trace
_FEW_BEST = 3

Compiler = Callable[[Candidate], Candidate]


def confirmed(plan: Plan, request: Request, progress: Progress) -> Plan:
    def compile_here(candidate: Candidate) -> Candidate:
        return _compiled(candidate, _request_for(candidate, plan, request), progress)

    return with_compiler(plan, compile_here)


def with_compiler(plan: Plan, compiler: Compiler) -> Plan:
    current = compiler(plan.current)
    assert current.compiled is not None
    # The real program has now been asked, so nothing is left unverified.
    plan = plan._replace(current=current, errors=current.compiled.errors, unverified=())

    def once(candidate: Candidate) -> Candidate:
        return current if candidate.is_same_launch(current) else compiler(candidate)

    if plan.workload is None:
        return _of_the_few_best(plan, once)
    return _until_one_fits(plan, once)


def _of_the_few_best(plan: Plan, compiler: Compiler) -> Plan:
    """Only the state has ranked them, so that order says little of the step."""
    tried = [compiler(candidate) for candidate in plan.launches[:_FEW_BEST]]
    if not any(candidate is plan.current for candidate in tried):
        tried.append(plan.current)
    fitting = sorted((each for each in tried if each.fits), key=_traffic_and_peak)
    return plan._replace(launches=fitting, rejected=[each for each in tried if not each.fits])


def _traffic_and_peak(candidate: Candidate) -> tuple[float, int]:
    assert candidate.compiled is not None
    return candidate.compiled.traffic_seconds, candidate.needed


def _until_one_fits(plan: Plan, compiler: Compiler) -> Plan:
    current = plan.current
    waiting = [current if each.is_same_launch(current) else each for each in plan.launches]
    if current.fits and not any(each is current for each in waiting):
        waiting = sorted([*waiting, current], key=Candidate.rank)
    if not waiting and plan.closest and plan.closest.may_yet_fit:
        waiting = [plan.closest]

    rejected: list[Candidate] = []
    while waiting and len(rejected) < _MOST_TRIES:
        if current.fits and not waiting[0].is_clearly_faster_than(current):
            break
        waiting[0] = compiler(waiting[0])
        if waiting[0].fits:
            break
        rejected.append(waiting.pop(0))
    launches = [each for each in waiting if each.fits or not each.compiled]
    return plan._replace(launches=launches, rejected=rejected)


def _request_for(candidate: Candidate, plan: Plan, request: Request) -> Request:
    settings = [f"{key}={value}" for key, value in candidate.settings.items()]
    request = request._replace(overrides=(*request.overrides, *settings))
    if candidate.mesh == plan.dump.mesh:
        return request
    if plan.workload is None:
        return request._replace(mesh=str(candidate.mesh))
    first, *others = shlex.split(mesh_arguments(plan.launch, candidate.mesh))
    if first == "--mesh":
        return request._replace(mesh=others[0])
    return request._replace(mesh=None, overrides=(*request.overrides, first, *others))


def _compiled(candidate: Candidate, request: Request, progress: Progress) -> Candidate:
    def tell(stage: str) -> None:
        progress(f"{candidate.mesh}: {stage}")

    step = steps.real_step_of(request, "assigned", tell)
    if step.answer["fallback_reason"]:
        raise ShardctlError(
            f"--compile needs the real compiler, but {step.answer['fallback_reason']}",
            help=steps.note_on_fallback(step, request).help or "leave --compile out",
        )
    tell("reading the result")
    result = tracing.analysed(step, request.model)
    errors = [each for each in result.findings if each.severity == "error"]
    errors = [each for each in errors if each.code != "exceeds-memory"]
    if not errors and step.mesh.active != candidate.mesh.active:
        raise ShardctlError(
            f"the step was compiled on the mesh {step.mesh}, and not on {candidate.mesh}",
            help="let its code use the mesh that it is given",
        )

    verdict = tracing.verdict(result)
    if verdict == "lowers":
        raise ShardctlError(
            f"the compiler gave no peak for the mesh {candidate.mesh}",
            help="`shardctl trace -v` shows what it says",
        )
    compiled = Compiled(
        verdict=verdict,
        peak=result.memory.peak if result.memory else None,
        host=result.memory.host if result.memory else None,
        traffic_seconds=sum(each.seconds for each in result.collectives or ()),
        errors=errors,
    )
    return candidate._replace(compiled=compiled)
