"""Arrays that launch, but take more of each device than they need to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from shardctl.analysis.checks.finding import Finding, check, finding, saving, source_of
from shardctl.analysis.checks.waste import Dimension, dividing_axes, idle_axes, large_arrays
from shardctl.analysis.fix import Fix
from shardctl.analysis.subject import Subject
from shardctl.core.arrays import Array, Role, owners
from shardctl.core.dump import Dump
from shardctl.core.rules import Axes, PathRule, Rule, Spec, spell_spec
from shardctl.core.units import size


class _Split(NamedTuple):
    """The best way to split an array. Arrays with the same one make one finding."""

    name: str  # of the dimension, if it has one
    position: int  # of the dimension, if it has no name
    axes: Axes
    path_rule: PathRule | None


@check("replicated", "warning")
def replicated(subject: Subject) -> Iterator[Finding]:
    """A large array is whole on every device, although an axis that is not for data could split it.

    More devices will not shrink it. Large means 32 MiB, or 128 MiB over all layers, however small a
    share of the model that is. Under pure data parallelism nothing is reported.
    """
    dump = subject.dump
    best: dict[Hashable, _Split | None] = {}
    groups: dict[_Split, list[Array]] = defaultdict(list)
    for array in large_arrays(dump, _whole_arrays(dump)):
        layout = (array.shape, array.spec, array.logical, array.path_rule)
        if layout not in best:
            best[layout] = _best_split(dump, array)
        split = best[layout]
        if split:
            groups[split].append(array)
    for split, arrays in groups.items():
        yield _left_by_an_edit(subject, arrays) or _replicated(dump, split, arrays)


def _left_by_an_edit(subject: Subject, arrays: list[Array]) -> Finding | None:
    """Where the user's own rule has taken away a split, that rule is to blame."""
    dump = subject.dump
    if dump.step is None:
        return None
    for rule in arrays[0].edited_rules:
        remedy = dump.step.restoring(dump, rule.name)
        if remedy is None:
            continue
        fix = Fix().with_remedy(remedy, dump)
        cost = saving(dump, arrays, fix)
        if not cost:
            continue
        total = sum(array.device_bytes for array in arrays)
        message = (
            f"with the rule {rule}, {size(total)} is whole on each of {dump.mesh.devices:,} "
            f"devices; without it that would be {size(total - cost)}"
        )
        if subject.wants_advice:
            fix = subject.completed(fix) or fix
        advice = f"go back to {dump.layout.habits.title}'s own rule: {subject.offer(fix)}"
        return finding(message, advice, arrays, rule.origin, cost=cost, fix=fix)
    return None


def _whole_arrays(dump: Dump) -> list[Array]:
    whole = {}
    for path, array in dump.arrays.items():
        if array.role is Role.CACHE and array.dtype == "int32":
            continue  # the positions in a cache, which every head needs
        if array.spec is not None and not dump.mesh.splitting(array.axes):
            whole[path] = array
    # A slot whose parameter is split is the business of optimizer-less-sharded.
    owner = owners(dump.arrays)
    return [array for path, array in whole.items() if owner.get(path, path) in whole]


def _best_split(dump: Dump, array: Array) -> _Split | None:
    """The most ways; then a dimension that no rule has settled; then the longest."""
    if not array.shape:
        return None
    shape = array.shape
    idle = idle_axes(dump, array, dump.mesh.sizes)
    unsettled = {choice.dimension for choice in array.choices if not choice.winner}
    axes = [dividing_axes(dump, [Dimension(array, index)], idle) for index in range(len(shape))]

    def merit(index: int) -> tuple[int, bool, int]:
        return dump.mesh.ways(axes[index]), index in unsettled, shape[index]

    best = max(range(len(shape)), key=merit)
    if not axes[best]:
        return None
    for choice in array.choices:
        if choice.dimension == best:
            return _Split(choice.name, 0, axes[best], array.path_rule)
    return _Split("", best, axes[best], array.path_rule)


def _replicated(dump: Dump, split: _Split, arrays: list[Array]) -> Finding:
    first = arrays[0]
    dimension = split.position
    if split.name:
        dimension = next(choice.dimension for choice in first.choices if choice.name == split.name)
        # In front, where nothing blocks it.
        rule = Rule(split.name, split.axes)
        others = [other for other in dump.layout.rules or () if other.name != split.name]
        advice = f"make {rule} the first rule"
        fix = Fix(layout=dump.layout._replace(rules=(rule, *others)))
    else:
        advice = f"give it the spec {spell_spec(_spec_with(first, split))}"
        fix = Fix(arrays={array.path: {"declared": _spec_with(array, split)} for array in arrays})
    cost = saving(dump, arrays, fix)
    total = sum(array.device_bytes for array in arrays)
    message = (
        f"{size(total)} is whole on each of {dump.mesh.devices:,} devices; "
        f"split over {', '.join(split.axes)} it would be {size(total - cost)}"
    )
    if first.role is Role.CACHE:
        advice = "use a mesh that splits the cache, which `shardctl plan` finds"
    edited = [rule.origin for rule in first.edited_rules]
    return finding(
        message, advice, arrays, *edited, source_of(first, dimension), cost=cost, fix=fix
    )


def _spec_with(array: Array, split: _Split) -> Spec:
    spec = list(array.spec or ())
    spec[split.position] = split.axes
    return tuple(spec)


@check("optimizer-less-sharded", "warning")
def optimizer_less_sharded(subject: Subject) -> Iterator[Finding]:
    """An optimizer slot is split fewer ways than its parameter.

    The usual cause is an optimizer state that was created without the parameters' shardings. Slots
    of another shape, such as factored moments, are not reported.
    """
    dump = subject.dump
    owner = owners(dump.arrays)
    slots = []
    edits = {}
    for path, owner_path in owner.items():
        slot = dump.arrays[path]
        param = dump.arrays[owner_path]
        if slot.shape != param.shape or slot.spec in (None, param.spec):
            continue
        if dump.copies(slot) > dump.copies(param):
            slots.append(slot)
            edits[path] = {"declared": param.spec}
    if not slots:
        return
    slot = slots[0]
    param = dump.arrays[owner[slot.path]]
    fix = Fix(arrays=edits)
    cost = saving(dump, slots, fix)
    message = (
        f"optimizer state is split {dump.mesh.ways(set(slot.axes))}-way "
        f"where its parameter is split {dump.mesh.ways(set(param.axes))}-way; "
        f"that costs {size(cost)} per device"
    )
    spec = tuple(dump.mesh.splitting(axes) for axes in param.spec or ())
    advice = f"give each slot its parameter's spec, such as {spell_spec(spec)}"
    yield finding(message, advice, slots, source_of(slot), cost=cost, fix=fix)
