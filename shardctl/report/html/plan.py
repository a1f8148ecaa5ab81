"""`plan` as a page: every launch in one chart, and the breakdown of the one that is picked."""

from itertools import islice
from typing import NamedTuple

from shardctl.planning import Plan
from shardctl.report import notation
from shardctl.report.html import filled, scatter, treemap
from shardctl.report.plan import advice, tables
from shardctl.report.spans import Line, joined
from shardctl.search.candidates import Candidate
from shardctl.search.launches import launching

_MOST_OTHERS = 40
_FARTHEST = 2.5  # times the limit, or the best time: such a launch would squash the chart


class _Launch(NamedTuple):
    mesh: Line
    verdict: str
    is_configured: bool
    needed: int
    arguments: str
    facts: dict[str, Line]
    parts: list[treemap.Part]
    tiles: list[treemap.Tile]


def page(plan: Plan, top: int, command: str) -> str:
    listed = tables.shown(plan, top)
    candidates = listed + _others(plan, listed)
    best = plan.launches[0] if plan.launches else plan.current
    chart = None
    any_launches = any(tables.verdict_of(plan, each) != "fails" for each in candidates)
    if any_launches and all(candidate.seconds for candidate in candidates):
        chart = scatter.chart(candidates, plan.limits.device)
    facts = {"topology": notation.topology_line(plan.dump), "mesh": notation.mesh_line(plan.dump)}
    if plan.workload:
        facts["step"] = joined(notation.DOT, tables.step_facts(plan))
    return filled(
        "plan.html",
        name=f"A plan for {notation.model_on_topology(plan.dump)}",
        title=notation.title(plan.dump),
        verdicts=list(advice.verdicts(plan)),
        command=command,
        notes=plan.dump.notes,
        facts=facts,
        chart=chart,
        limit=plan.limits.device,
        table=tables.launches(plan, top),
        legend=tables.legend(plan, top),
        launches=[_launch(plan, candidate) for candidate in candidates],
        picked=next(number for number, each in enumerate(listed) if each.is_same_launch(best)),
        has_a_best=bool(plan.launches),
        styles=advice.STYLES,
        caveats=list(advice.caveats(plan)),
    )


def _others(plan: Plan, listed: list[Candidate]) -> list[Candidate]:
    """The next best launches, and the meshes that launch with the configured options."""
    if plan.workload is None:
        return []
    fastest = min(candidate.seconds for candidate in listed)
    near = []
    for candidate in (*plan.launches, *plan.ranked):
        is_near = candidate.needed < _FARTHEST * plan.limits.device
        if is_near and candidate.seconds < _FARTHEST * fastest:
            near.append(candidate)
    others: list[Candidate] = []
    for candidate in islice(launching(near), _MOST_OTHERS):
        if not any(candidate.is_same_launch(other) for other in (*listed, *others)):
            others.append(candidate)
    return others


def _launch(plan: Plan, candidate: Candidate) -> _Launch:
    verdict = tables.verdict_of(plan, candidate)
    facts = {}
    if candidate.timing and verdict != "fails":
        facts["speed"] = joined(notation.DOT, tables.speed_facts(candidate))
        facts["time"] = joined(notation.DOT, tables.time_facts(candidate))
    parts = treemap.parts_of(candidate)
    return _Launch(
        mesh=tables.mesh_of(candidate.mesh),
        verdict=verdict,
        is_configured=candidate.is_same_launch(plan.current),
        needed=candidate.needed,
        arguments=advice.arguments(plan, candidate),
        facts=facts,
        parts=parts,
        tiles=list(treemap.tiles(parts)),
    )
