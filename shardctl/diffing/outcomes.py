"""Which differences fail for each `--fail-on`, and what became of one case among many."""

from pathlib import Path
from typing import Literal, NamedTuple

from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.dump import Dump
from shardctl.diffing.activations import effects
from shardctl.diffing.comparison import MOVING, Diff, compare

FailOn = Literal["any", "placement", "memory"]
Status = Literal["same", "changed", "missing", "orphaned", "broken", "written", "deleted"]


def fails(diff: Diff, fail_on: FailOn) -> bool:
    """Whether a diff fails. Raises where the sides say too little, which must not pass."""
    if fail_on == "placement":
        return _moves_arrays(diff)
    if fail_on == "memory":
        return _takes_more_memory(diff)
    return bool(diff.changes)


def _moves_arrays(diff: Diff) -> bool:
    if not diff.has_both_meshes:
        raise ShardctlError(
            "one side has only logical axis names, so placement cannot be compared",
            help="give its named_shardings.json, or the folder with both files",
        )
    return any(change.kind in MOVING or change.kind == "activation" for change in diff.changes)


def _takes_more_memory(diff: Diff) -> bool:
    per_device = diff.per_device
    if per_device is None:
        raise ShardctlError(
            "one side has no shapes or no mesh, so memory cannot be compared",
            help="use --fail-on any",
        )
    return per_device.growth > 0 or any(effect.has_larger_share for effect in effects(diff))


class Outcome(NamedTuple):
    """`missing` is a case with no snapshot, and `orphaned` a snapshot with no case."""

    case: str
    status: Status
    diff: Diff | None = None
    error: ShardctlError | None = None
    file: Path | None = None
    notes: tuple[Diagnostic, ...] = ()
    folder: Path = Path()  # the origins of the new side are relative to this
    needs_partner: bool = True  # whether being on one side only fails even `--fail-on memory`

    @property
    def is_unpaired(self) -> bool:
        return self.status in ("missing", "orphaned")

    def fails(self, fail_on: FailOn = "any") -> bool:
        """A broken case is no failure but an error, which has another exit status."""
        if self.status == "changed" and self.diff:
            return fails(self.diff, fail_on)
        if self.is_unpaired:
            return self.needs_partner or fail_on != "memory"
        return False


def compare_case(case: str, before: Dump, after: Dump) -> Outcome:
    diff = compare(before, after)
    status: Status = "changed" if diff.changes else "same"
    return Outcome(case, status, diff=diff, notes=before.notes + after.notes)
