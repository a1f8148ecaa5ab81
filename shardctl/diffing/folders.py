"""Compares one folder of dumps with another."""

from pathlib import Path

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.request import Request
from shardctl.diffing.outcomes import Outcome, compared
from shardctl.sources import trees
from shardctl.sources.load import load


def compare_folders(before: Request | None, after: Request) -> list[Outcome]:
    """`before` is None where the folder is new since the revision that it is compared with."""
    old_cases = _cases(before) if before else {}
    new_cases = _cases(after)
    # With no case on both sides no memory is compared, and that must not look like a pass.
    needs_a_partner = old_cases.keys().isdisjoint(new_cases)

    outcomes = []
    for name in sorted(old_cases.keys() | new_cases.keys()):
        old_file = old_cases.get(name)
        new_file = new_cases.get(name)
        if before is None or old_file is None:
            outcome = Outcome(name, "missing", file=new_file, needs_a_partner=needs_a_partner)
        elif new_file is None:
            outcome = Outcome(name, "orphaned", needs_a_partner=needs_a_partner)
        else:
            old_side = before._replace(model=str(old_file))
            new_side = after._replace(model=str(new_file))
            outcome = _compare_case(name, old_side, new_side)
        outcomes.append(outcome)
    return outcomes


def _cases(side: Request) -> dict[str, Path]:
    cases = trees.cases(Path(side.model))
    if not cases:
        raise ShardctlError(
            "the folder holds no dumps", at=Origin(side.model), help="check the path"
        )
    return cases


def _compare_case(name: str, before: Request, after: Request) -> Outcome:
    try:
        outcome = compared(name, load(before).dump, load(after).dump)
    except ShardctlError as error:
        return Outcome(name, "broken", error=error)
    return outcome._replace(file=Path(after.model))
