"""What a change means for an activation, what caused it, and what is only worth a mention."""

import math
from collections.abc import Container, Sequence
from fractions import Fraction
from itertools import zip_longest
from typing import Literal, NamedTuple

from shardctl.core.arrays import BATCH, Array
from shardctl.core.diagnostics import Origin
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.diffing.comparison import Change, Diff

# A group is named after its earliest activation that is not this many times below its costliest.
_NEGLIGIBLE_FACTOR = 10


class Effect(NamedTuple):
    """One activation that is split otherwise."""

    diff: Diff
    change: Change
    old: Array
    new: Array

    @property
    def has_larger_share(self) -> bool:
        """Whether a device holds more of it. A share, unlike bytes, ignores the batch size."""
        return _share(self.new, self.diff.after.mesh) > _share(self.old, self.diff.before.mesh)

    @property
    def growth(self) -> int:
        """The change in bytes per device, or 0 where that is not known."""
        if self.old.bytes_per_device is None or self.new.bytes_per_device is None:
            return 0
        return self.new.bytes_per_device - self.old.bytes_per_device


class Cause(NamedTuple):
    kind: Literal["rule", "lost rule", "mesh", "other"]
    name: str = ""  # the logical name whose rules changed

    @property
    def key(self) -> tuple[str, str]:
        """What causes are grouped by. Rules are lost together, when a config replaces the list."""
        if self.kind == "lost rule":
            return self.kind, ""
        return self.kind, self.name


class Mention(NamedTuple):
    """What differs in the step, and is no difference."""

    kind: Literal["batch", "resized", "only before", "only after"]
    paths: tuple[str, ...]


def effects(diff: Diff) -> list[Effect]:
    found = []
    for change in diff.changes:
        if change.kind == "activation":
            assert change.path and diff.before.activations and diff.after.activations
            old = diff.before.activations[change.path]
            new = diff.after.activations[change.path]
            found.append(Effect(diff, change, old, new))
    return found


def _share(array: Array, mesh: Mesh) -> Fraction:
    """How much of it one device holds, with the padding of an uneven split."""
    if array.shape and array.shard_shape and math.prod(array.shape):
        return Fraction(math.prod(array.shard_shape), math.prod(array.shape))
    return Fraction(1, mesh.ways(set(array.axes)))


def most_telling(group: Sequence[Effect]) -> Effect:
    """Choose the effect that stands for a group: an early one, since later ones follow from it."""
    candidates = [effect for effect in group if effect.has_larger_share] or group
    costliest = max(candidates, key=lambda effect: abs(effect.growth))
    return next(
        effect
        for effect in candidates
        if effect.diff is costliest.diff
        and abs(effect.growth) * _NEGLIGIBLE_FACTOR >= abs(costliest.growth)
    )


def find_cause(effect: Effect) -> Cause:
    dimensions = _respecified_dimensions(effect)
    if not dimensions:
        return Cause("mesh")

    changed_names = _changed_rule_names(effect.diff)
    edited_names = {rule.name for rule in effect.diff.after.layout.rules or () if rule.is_edited}
    suspects = [choice for choice in effect.new.choices if choice.name in changed_names]
    if not suspects:
        return Cause("other")
    # A rule for another dimension can be behind it too, by taking a mesh axis first.
    likeliest = max(
        suspects, key=lambda choice: (choice.dimension in dimensions, choice.name in edited_names)
    )
    if likeliest.winner is None and not likeliest.blocked:
        return Cause("lost rule", likeliest.name)
    return Cause("rule", likeliest.name)


def _respecified_dimensions(effect: Effect) -> list[int]:
    """List the dimensions that the two specs would split otherwise, even on one mesh."""
    meshes = (effect.diff.before.mesh, effect.diff.after.mesh)
    entries = zip_longest(effect.change.before, effect.change.after, fillvalue=())
    dimensions = []
    for dimension, (old, new) in enumerate(entries):
        if any(mesh.splitting(old) != mesh.splitting(new) for mesh in meshes):
            dimensions.append(dimension)
    return dimensions


def _changed_rule_names(diff: Diff) -> set[str]:
    for change in diff.changes:
        if change.kind == "rule":
            return set(change.after)
    return set()


def cause_origin(cause: Cause, diff: Diff) -> Origin | None:
    if cause.kind == "mesh":
        return diff.after.layout.mesh_origin
    return rules_origin({cause.name}, diff.after)


def rules_origin(names: Container[str], dump: Dump) -> Origin | None:
    """Where a rule for one of these names was written: the user's own, if there is one."""
    rules = [rule for rule in dump.layout.rules or () if rule.name in names]
    if not rules:
        return None
    return max(rules, key=lambda rule: rule.is_edited).origin


def mentions(diff: Diff) -> list[Mention]:
    before = diff.before.activations
    after = diff.after.activations
    if before is None or after is None:
        return []

    resized = []
    for path, new in after.items():
        old = before.get(path)
        if old and (old.shape != new.shape or old.dtype != new.dtype):
            resized.append(path)
    is_another_model = any(change.kind == "shape" for change in diff.changes)

    found = []
    if BATCH in resized:
        found.append(Mention("batch", (BATCH,)))
    elif not is_another_model:
        found.append(Mention("resized", tuple(resized)))
    found.append(Mention("only before", tuple(path for path in before if path not in after)))
    found.append(Mention("only after", tuple(path for path in after if path not in before)))
    return [mention for mention in found if mention.paths]
