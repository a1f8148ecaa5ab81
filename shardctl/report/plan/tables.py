"""The rows of a plan's tables, which text and Markdown share."""

from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.units import size
from shardctl.core.workload import Policy
from shardctl.cost import memory
from shardctl.cost.timing import HOST
from shardctl.planning import Plan, largest
from shardctl.report import memory as bars
from shardctl.report import notation
from shardctl.report.plan.advice import STYLES
from shardctl.report.spans import Line, bold, dim, joined, line
from shardctl.search.candidates import Candidate

CHANGES = "with"
_MOST_ITEMS = 4
_LEAST_SHARE = 0.005  # of the step's time, for an axis to be listed


class Table(NamedTuple):
    titles: list[str]
    alignment: str
    rows: list[list[Line]]


def step_facts(plan: Plan) -> list[Line]:
    options = plan.current.estimate.options
    if options is None or plan.workload is None:
        return []
    facts = [
        line(f"{options.batch:g} × {plan.workload.length:,} tokens per device"),
        line(f"{plan.launch.framework.remat_key}={options.policy.name}"),
    ]
    if options.accumulation > 1:
        facts.append(line(f"accumulated {options.accumulation} times"))
    return facts


def parts(plan: Plan) -> list[tuple[str, int]]:
    breakdown = plan.current.model.estimator.breakdown(plan.current.estimate)
    return [(part, count) for part, count in breakdown.items() if count or part == memory.STATE]


def below_the_total(plan: Plan) -> list[list[Line]]:
    rows = bars.on_the_host(plan.current.host_bytes, plan.limits.host)
    compiled = plan.current.compiled
    if compiled and compiled.peak is not None:
        share = f"{compiled.peak / plan.limits.device:.0%}, by the real compiler"
        rows.insert(0, [line(bold("compiled")), line(bold(size(compiled.peak))), line(share)])
    return rows


def largest_items(plan: Plan) -> Table:
    moment, items = largest.items(plan.current)
    rows = []
    for item in items[:_MOST_ITEMS]:
        saved = [dim(", saved")] if item.part == memory.SAVED else []
        rows.append([line(size(item.size)), line(item.title, saved)])
    return Table(["largest", moment], "><", rows)


def speed_facts(candidate: Candidate) -> list[Line]:
    if candidate.tokens_per_second is None:
        return []
    per_device = candidate.tokens_per_second / candidate.mesh.devices
    return [
        line(bold(seconds(candidate.seconds)), " a step"),
        line(f"{candidate.tokens_per_second:,.0f} tokens/s ({per_device:,.0f} per device)"),
        line(f"{candidate.mfu:.0%} MFU"),
    ]


def time_facts(candidate: Candidate) -> list[Line]:
    """The waits add up to the step. The rest of the traffic runs beside the arithmetic."""
    timing = candidate.timing
    if timing is None:
        return []
    facts = [line(f"compute {seconds(timing.compute)}")]
    for axis, waiting in sorted(timing.waiting.items(), key=lambda pair: -pair[1]):
        if timing.traffic[axis] >= _LEAST_SHARE * timing.step:
            times = f" {seconds(waiting)} of {seconds(timing.traffic[axis])}"
            facts.append(line(_axis(axis), times))
    return facts


def seconds(count: float) -> str:
    if count >= 100:
        return f"{count:,.0f} s"
    if count >= 0.1:
        return f"{count:.3g} s"
    if count >= 0.001:
        return f"{count * 1000:.0f} ms"
    return "<1 ms"


def _axis(name: str) -> Line:
    return line(name if name == HOST else notation.axis(name))


def shown(plan: Plan, top: int) -> list[Candidate]:
    candidates = [*plan.rejected, *plan.launches[:top]]
    if plan.workload is None:  # no time has put the rejected ones first
        candidates = [*plan.launches[:top], *plan.rejected]
    if not candidates and (closest := plan.closest):
        candidates = [plan.current if closest.is_same_launch(plan.current) else closest]
    if not any(candidate.is_same_launch(plan.current) for candidate in candidates):
        candidates.append(plan.current)
    return candidates


def launches(plan: Plan, top: int) -> Table:
    candidates = shown(plan, top)
    if plan.workload is None and plan.current.compiled:
        rows = [_row_by_compiler(plan, candidate) for candidate in candidates]
        return Table(["mesh", "state", "peak", "verdict", "traffic"], "<>><>", rows)
    rows = [_row(plan, candidate) for candidate in candidates]
    if plan.workload is None:
        return Table(["mesh", "state", "verdict"], "<><", rows)
    return Table(["mesh", "needs", "verdict", "step", "MFU", CHANGES], "<><>><", rows)


def _marked_mesh(plan: Plan, candidate: Candidate) -> Line:
    marker = line(bold("→ ")) if candidate.is_same_launch(plan.current) else line("  ")
    return line(marker, mesh_of(candidate.mesh))


def verdict_of(plan: Plan, candidate: Candidate) -> str:
    if candidate.is_same_launch(plan.current) and plan.errors:
        return "fails"
    if plan.unverified and candidate.fits:
        return "unknown"
    return candidate.verdict


def _row(plan: Plan, candidate: Candidate) -> list[Line]:
    verdict = verdict_of(plan, candidate)
    needed = line(size(candidate.needed))
    is_estimated = candidate.compiled is None or candidate.compiled.peak is None
    if plan.current.compiled and is_estimated:
        needed = line(dim("~" + size(candidate.needed)))
    cells = [_marked_mesh(plan, candidate), needed, line((verdict, STYLES[verdict]))]
    if candidate.timing is None:
        return cells
    if verdict == "fails":
        return [*cells, [], [], []]
    mfu = line(f"{candidate.mfu or 0:.0%}")
    return [*cells, line(seconds(candidate.seconds)), mfu, line(_changes(plan, candidate))]


def _row_by_compiler(plan: Plan, candidate: Candidate) -> list[Line]:
    assert candidate.compiled is not None
    cells = [_marked_mesh(plan, candidate), line(size(candidate.estimate.state))]
    verdict = line((candidate.verdict, STYLES[candidate.verdict]))
    if candidate.compiled.peak is None:
        return [*cells, [], verdict, []]
    traffic = line(seconds(candidate.compiled.traffic_seconds))
    return [*cells, line(size(candidate.needed)), verdict, traffic]


def _changes(plan: Plan, candidate: Candidate) -> str:
    """In a few words. The verdict has the arguments."""
    options = candidate.estimate.options
    given = plan.current.estimate.options
    assert options and given
    # The name of a kernel or a strategy says enough, without the numbers and flags that it needs.
    words = [value for value in candidate.model.given.values() if _is_a_name(value)]
    if options.policy != given.policy:
        words.append(_policy(candidate, options.policy, given.policy))
    if options.tiles != given.tiles:
        words.append("untiled" if options.tiles == 1 else "tiled")
    if options.accumulation != given.accumulation:
        words.append(f"accumulate {options.accumulation}")
    return ", ".join(words)


def _is_a_name(value: str) -> bool:
    return value.isidentifier() and value not in ("true", "false")


def _policy(candidate: Candidate, policy: Policy, given: Policy) -> str:
    assert candidate.model.work is not None
    if policy in candidate.model.work.policies:
        return candidate.model.work.policies[policy]
    if moved := policy.offloaded - given.offloaded:
        return f"offload {min(moved)}"
    return f"recompute {min(given.kept - policy.kept, default='more')}"


def mesh_of(mesh: Mesh) -> Line:
    cells = []
    for axis, count in mesh.active.items():
        star = "*" if mesh.dcn(axis) > 1 else ""
        cells.append(line(notation.axis(axis, f"{axis}={count}"), star))
    return joined(" ", cells) or line("one device")


def legend(plan: Plan, top: int) -> str:
    sentences = ["→ is the configured launch."]
    if plan.topology.slices > 1:
        sentences.append(f"* crosses {plan.topology.slice_word}s.")
    if plan.current.compiled and plan.workload:
        sentences.append("~ is an estimate; the others were compiled.")
    if len(plan.launches) > top:
        sentences.append("--top shows more.")
    return " ".join(sentences)
