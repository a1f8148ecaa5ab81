"""A plan for a pull request. The verdict comes first."""

from collections.abc import Iterable, Iterator

from shardctl.core.units import size
from shardctl.planning import Plan
from shardctl.report import notation
from shardctl.report.markdown import code, escaped, prose
from shardctl.report.plan import advice, tables
from shardctl.report.spans import Line, line, plain

_RULES = {"<": ":--", ">": "--:"}


def document(plan: Plan, top: int) -> str:
    return "\n\n".join(_paragraphs(plan, top)) + "\n"


def _paragraphs(plan: Plan, top: int) -> Iterator[str]:
    yield f"### shardctl plan: {escaped(notation.model_on_topology(plan.dump))}"
    yield from _advice(advice.verdicts(plan))
    yield _table(tables.launches(plan, top))
    yield escaped(tables.legend(plan, top))
    yield "#### The configured launch"
    if plan.workload and not plan.errors:
        yield _facts(tables.step_facts(plan))
        yield _facts(tables.speed_facts(plan.current))
        yield _facts(tables.time_facts(plan.current))
    rows = [[line(part), line(size(count))] for part, count in tables.parts(plan)]
    total = f"{size(plan.current.estimate.peak_bytes)} of {size(plan.limits.device)}"
    rows.append([line("per device"), line(total)])
    for label, count, share in tables.below_the_total(plan):
        rows.append([label, line(count, ", ", share)])
    yield _table(tables.Table(["memory", "size"], "<>", rows))
    if plan.workload and not plan.errors:
        yield _table(tables.largest_items(plan))
        yield from _advice(advice.on_shrinking(plan))
    yield escaped(" ".join(advice.caveats(plan)))


def _facts(facts: list[Line]) -> str:
    return escaped(" · ".join(map(plain, facts)))


def _advice(pieces: Iterable[advice.Advice]) -> Iterator[str]:
    for piece in pieces:
        yield f"{prose(plain(piece.sentence))} {code(piece.arguments)}".rstrip()


def _table(content: tables.Table) -> str:
    rows = [[escaped(title) for title in content.titles]]
    rows.append([_RULES[side] for side in content.alignment])
    for cells in content.rows:
        rows.append([escaped(plain(cell).strip()) for cell in cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
