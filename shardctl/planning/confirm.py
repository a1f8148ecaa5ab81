"""`plan --compile`: the real compiler's word on the configured launch, and on the best others."""

import shlex
from collections.abc import Callable

from shardctl import tracing
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.framework import mesh_arguments
from shardctl.core.request import Request
from shardctl.planning.meshes import Search
from shardctl.search.candidates import Candidate, Compiled
from shardctl.sources import steps
from shardctl.sources.live.child import Progress

_MOST_TRIES = 4  # each takes as long as a trace
_FEW_BEST = 3

Compiler = Callable[[Candidate], Candidate]


def confirm(search: Search, request: Request, progress: Progress) -> Search:
    def compile_here(candidate: Candidate) -> Candidate:
        return _compile(candidate, _request_for(candidate, search, request), progress)

    return apply_compiler(search, compile_here)


def apply_compiler(search: Search, compiler: Compiler) -> Search:
    current = compiler(search.current)
    assert current.compiled is not None
    # The real program has now been asked, so nothing is left unverified.
    search = search._replace(current=current, errors=current.compiled.errors, unverified=())

    def once(candidate: Candidate) -> Candidate:
        return current if candidate.is_same_launch(current) else compiler(candidate)

    if search.workload is None:
        return _compile_best_few(search, once).find_closest()
    return _compile_until_one_fits(search, once).find_closest()


def _compile_best_few(search: Search, compiler: Compiler) -> Search:
    """Compile the first few meshes, since a ranking by state says little of the step."""
    tried = [compiler(candidate) for candidate in search.launches[:_FEW_BEST]]
    if not any(candidate is search.current for candidate in tried):
        tried.append(search.current)
    fitting = sorted((each for each in tried if each.fits), key=_time_and_peak)
    return search._replace(launches=fitting, rejected=[each for each in tried if not each.fits])


def _time_and_peak(candidate: Candidate) -> tuple[float, int]:
    assert candidate.compiled is not None
    return candidate.compiled.step_seconds or 0, candidate.needed


def _compile_until_one_fits(search: Search, compiler: Compiler) -> Search:
    current = search.current
    waiting = [current if each.is_same_launch(current) else each for each in search.launches]
    if current.fits and not any(each is current for each in waiting):
        waiting = sorted([*waiting, current], key=Candidate.rank)
    if not waiting and search.closest and search.closest.may_yet_fit:
        waiting = [search.closest]

    rejected: list[Candidate] = []
    while waiting and len(rejected) < _MOST_TRIES:
        if current.fits and not waiting[0].is_clearly_faster_than(current):
            break
        waiting[0] = compiler(waiting[0])
        if waiting[0].fits:
            break
        rejected.append(waiting.pop(0))
    launches = [each for each in waiting if each.fits or not each.compiled]
    return search._replace(launches=launches, rejected=rejected)


def _request_for(candidate: Candidate, search: Search, request: Request) -> Request:
    request = request.with_settings(candidate.settings)
    if candidate.mesh == search.dump.mesh:
        return request
    if search.workload is None:
        return request._replace(mesh=search.launch.framework.spell_mesh(candidate.mesh))
    first, *others = shlex.split(mesh_arguments(search.launch, candidate.mesh))
    if first == "--mesh":
        return request._replace(mesh=others[0])
    return request._replace(mesh=None, overrides=(*request.overrides, first, *others))


def _compile(candidate: Candidate, request: Request, progress: Progress) -> Candidate:
    def tell(stage: str) -> None:
        progress(f"{candidate.mesh}: {stage}")

    step = steps.real_step_of(request, "assigned", tell)
    may_estimate = request.live or not step.framework
    if step.answer["fallback_reason"] and not may_estimate:
        raise ShardctlError(
            f"--compile needs the real compiler, but {step.answer['fallback_reason']}",
            help=steps.note_on_fallback(step, request).help or "leave --compile out",
        )
    tell("reading the result")
    return judge(candidate, tracing.analysed(step, request.model))


def judge(candidate: Candidate, result: tracing.Trace) -> Candidate:
    """Give a candidate the verdict of its trace."""
    errors = [each for each in result.findings if each.severity == "error"]
    errors = [each for each in errors if each.code not in ("exceeds-memory", "unverified")]
    if not errors and result.dump.mesh.active != candidate.mesh.active:
        raise ShardctlError(
            f"the step was compiled on the mesh {result.dump.mesh}, and not on {candidate.mesh}",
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
        step_seconds=result.timing.step if result.timing else None,
        is_estimate=result.memory is not None and result.memory.is_estimate,
        tokens=result.arguments.tokens,
        mfu=result.mfu,
    )
    return candidate._replace(compiled=compiled)
