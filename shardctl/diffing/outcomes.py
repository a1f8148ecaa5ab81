"""What became of one case, in `verify` or in a `diff` of two folders."""

from pathlib import Path
from typing import Literal, NamedTuple

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.diffing import Diff, FailOn, compare, fails

Status = Literal["same", "changed", "missing", "orphaned", "broken", "written", "deleted"]


class Outcome(NamedTuple):
    """`missing` is a case with no snapshot, and `orphaned` a snapshot with no case."""

    case: str
    status: Status
    diff: Diff | None = None
    error: ShardctlError | None = None
    file: Path | None = None
    notes: tuple[Diagnostic, ...] = ()
    folder: Path = Path()  # the origins of the new side are relative to this
    needs_a_partner: bool = True  # whether being on one side only fails even `--fail-on memory`

    @property
    def is_on_one_side(self) -> bool:
        return self.status in ("missing", "orphaned")

    def fails(self, fail_on: FailOn = "any") -> bool:
        """A broken case is no failure but an error, which has another exit status."""
        if self.status == "changed" and self.diff:
            return fails(self.diff, fail_on)
        if self.is_on_one_side:
            return self.needs_a_partner or fail_on != "memory"
        return False


def compared(case: str, before: Dump, after: Dump) -> Outcome:
    diff = compare(before, after)
    status: Status = "changed" if diff.changes else "same"
    return Outcome(case, status, diff=diff, notes=before.notes + after.notes)
