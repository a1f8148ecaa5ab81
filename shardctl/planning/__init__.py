"""`plan`: will it fit, and what should be launched?"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from shardctl.checking import Ignores
from shardctl.checks.fix import fix_arguments
from shardctl.core.framework import Launch
from shardctl.planning.meshes import Search, find_launches
from shardctl.planning.usage import (
    Peak,
    Room,
    Suggestion,
    has_kv_cache,
    measure_peak,
    measure_room,
    suggest_shrinking,
)
from shardctl.search.candidates import Candidate
from shardctl.search.launches import launching
from shardctl.sources.source import OwnCode

# Each costs time, so only one is worked out: for a reader, for the chart of a page, or for JSON.
Detail = Literal["summary", "chart", "survey"]
DEFAULT_TOP = 5
_MOST_OTHERS = 40
FARTHEST = 2.5  # times the limit, or the best time: such a launch would squash the chart


class Assessment(NamedTuple):
    """One launch, with all that a report says of it."""

    candidate: Candidate
    verdict: str
    is_configured: bool
    peak: Peak
    largest_batch: float | None = None


class Survey(NamedTuple):
    launches: list[Assessment]
    rejected: list[Assessment]
    meshes: list[Assessment]  # each that holds the state and launches with the configured options
    larger: Assessment | None


class Plan(NamedTuple):
    search: Search
    configured: Assessment
    listed: list[Assessment]  # the best few, with the configured one
    has_more: bool
    fix: str  # the arguments that clear the first error
    is_serving: bool
    room: Room | None  # for the KV cache, on the best mesh
    suggestion: Suggestion | None = None  # in a summary
    others: Sequence[Assessment] = ()  # in a chart
    survey: Survey | None = None


def plan(
    launch: Launch,
    ignores: Ignores,
    global_batch: int | None = None,
    top: int = DEFAULT_TOP,
    detail: Detail = "summary",
    confirm: Callable[[Search], Search] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Plan:
    """Estimate a launch and find better ones. `confirm` puts them to the real compiler."""
    search = find_launches(launch, global_batch, ignores)
    if isinstance(launch.framework, OwnCode) and (launch.framework.can_trace or not confirm):
        from shardctl.planning.own_code import ask_again  # it brings all that `trace` needs

        search = ask_again(search, launch.framework, progress)
    elif confirm:
        search = confirm(search)
    return complete(search, top, detail)


def complete(search: Search, top: int = DEFAULT_TOP, detail: Detail = "summary") -> Plan:
    """Work out all that a report in this detail says of a search."""
    current = search.current
    has_room = current.fits and not current.compiled and not search.errors
    configured = _assess(search, current, buffers=True, batch=has_room or detail == "survey")
    listed = _listed(search, top)
    fix = search.errors[0].fix if search.errors else None
    is_serving = has_kv_cache(search.dump)
    result = Plan(
        search=search,
        configured=configured,
        listed=[_assess(search, each, buffers=detail == "chart") for each in listed],
        has_more=len(search.launches) > top,
        fix=fix_arguments(fix, search.launch) if fix else "",
        is_serving=is_serving,
        room=measure_room(search.launches[0]) if is_serving and search.launches else None,
    )
    if detail == "survey":
        return result._replace(survey=_survey(search, top))
    if detail == "chart":
        others = [_assess(search, each, buffers=True) for each in _others(search, listed)]
        return result._replace(others=others)
    if search.errors or current.has_ample_room:
        return result
    return result._replace(suggestion=suggest_shrinking(current, configured.peak))


def _assess(
    search: Search, candidate: Candidate, buffers: bool = False, batch: bool = False
) -> Assessment:
    """Give a launch its verdict, and if they are asked for its buffers and its largest batch."""
    is_configured = candidate.is_same_launch(search.current)
    verdict = candidate.verdict
    if is_configured and search.errors:
        verdict = "fails"
    elif search.unverified and candidate.fits:
        verdict = "unknown"
    largest_batch = candidate.variant.largest_batch(candidate) if batch else None
    if is_configured and search.largest_batch:
        _, largest_batch = search.largest_batch
    return Assessment(
        candidate, verdict, is_configured, measure_peak(candidate, buffers), largest_batch
    )


def _listed(search: Search, top: int) -> list[Candidate]:
    candidates = [*search.rejected, *search.launches[:top]]
    if search.workload is None:  # no time has put the rejected ones first
        candidates = [*search.launches[:top], *search.rejected]
    if not candidates and (closest := search.closest):
        candidates = [search.current if closest.is_same_launch(search.current) else closest]
    if not any(candidate.is_same_launch(search.current) for candidate in candidates):
        candidates.append(search.current)
    return candidates


def _others(search: Search, listed: list[Candidate]) -> list[Candidate]:
    """List the next best launches, and the meshes that launch with the configured options."""
    if search.workload is None:
        return []
    fastest = min(candidate.seconds for candidate in listed)
    near = []
    for candidate in (*search.launches, *search.ranked):
        is_near = candidate.needed < FARTHEST * search.limits.device
        if is_near and candidate.seconds < FARTHEST * fastest:
            near.append(candidate)
    others: list[Candidate] = []
    for candidate in islice(launching(near), _MOST_OTHERS):
        if not any(candidate.is_same_launch(other) for other in (*listed, *others)):
            others.append(candidate)
    return others


def _survey(search: Search, top: int) -> Survey:
    usable = search.topology.chip.memory
    compiled = [
        each for each in (search.current, *search.launches, *search.rejected) if each.compiled
    ]
    meshes = []
    for candidate in launching([each for each in search.ranked if each.estimate.state <= usable]):
        # No launch is listed with two verdicts.
        meshes.append(
            next((each for each in compiled if each.is_same_launch(candidate)), candidate)
        )
    return Survey(
        launches=[_assess(search, each, batch=True) for each in search.launches[:top]],
        rejected=[_assess(search, each, batch=True) for each in search.rejected],
        meshes=[_assess(search, each, batch=True) for each in meshes],
        larger=_assess(search, search.larger) if search.larger else None,
    )
