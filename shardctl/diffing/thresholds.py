"""Which differences fail, for each value of `--fail-on`."""

from typing import Literal

from shardctl.core.errors import ShardctlError
from shardctl.diffing.activations import effects
from shardctl.diffing.changes import MOVING, Diff

FailOn = Literal["any", "placement", "memory"]


def fails(diff: Diff, fail_on: FailOn) -> bool:
    """Raises where the sides do not say enough to tell, since that must not look like a pass."""
    if fail_on == "placement":
        return _moves_an_array(diff)
    if fail_on == "memory":
        return _takes_more_memory(diff)
    return bool(diff.changes)


def _moves_an_array(diff: Diff) -> bool:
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
