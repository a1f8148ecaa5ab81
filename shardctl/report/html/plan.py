"""`plan` as a page: every launch in one chart, and the breakdown of the one that is picked."""

from typing import NamedTuple

from shardctl.planning import Assessment, Plan
from shardctl.planning.meshes import Search
from shardctl.report import notation
from shardctl.report.document import Facts, caveat
from shardctl.report.html import charts, render_page
from shardctl.report.plan import advice, header, launch_table, legend, mesh_label, timing_facts
from shardctl.report.spans import Line


class _Panel(NamedTuple):
    mesh: Line
    verdict: str
    is_configured: bool
    needed: int
    arguments: str
    facts: Facts
    parts: list[charts.Part]


def page(plan: Plan, command: str) -> str:
    search = plan.search
    launches = [*plan.listed, *plan.others]
    candidates = [launch.candidate for launch in launches]
    best = search.launches[0] if search.launches else search.current
    chart = None
    any_launches = any(launch.verdict != "fails" for launch in launches)
    if any_launches and all(candidate.seconds for candidate in candidates):
        chart = charts.scatter(candidates, search.limits.device)

    return render_page(
        "plan.html",
        name=f"A plan for {notation.model_on_topology(search.dump)}",
        header=header(search),
        verdicts=list(advice.verdicts(plan)),
        command=command,
        notes=search.dump.notes,
        chart=chart,
        tiles=charts.tiles,
        limit=search.limits.device,
        launch_table=launch_table(plan),
        legend=legend(plan),
        launches=[_panel(search, launch) for launch in launches],
        picked=next(number for number, each in enumerate(candidates) if each.is_same_launch(best)),
        has_a_best=bool(search.launches),
        styles=advice.STYLES,
        caveats=caveat("On the configured launch:", *advice.caveats(plan)),
    )


def _panel(search: Search, launch: Assessment) -> _Panel:
    candidate = launch.candidate
    return _Panel(
        mesh=mesh_label(candidate.mesh),
        verdict=launch.verdict,
        is_configured=launch.is_configured,
        needed=candidate.needed,
        arguments=advice.arguments(search, candidate),
        facts=Facts([]) if launch.verdict == "fails" else timing_facts(candidate),
        parts=charts.peak_parts(launch.peak),
    )
