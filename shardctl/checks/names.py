"""Logical names that do not agree with the shapes or with the splits around them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from shardctl.checks.context import CheckContext
from shardctl.checks.finding import by_cause, check, finding, saving, source_of
from shardctl.checks.waste import Dimension, idle_axes
from shardctl.core.arrays import Array, owners
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.dump import Dump
from shardctl.core.rules import Axes, Spec, spell_spec

_MOST_LAYERS = 512
# One product of a layer makes such a dimension, and the next sums over it.
_PASSED_ON = re.compile(r"(q_|query_)?heads|mlp|ffn|intermediate")
_LAYER = re.compile(r".*\d+(?=/)|.*(?=/[^/]+/[^/]+$)")


@check("shifted-names", "warning")
def shifted_names(context: CheckContext) -> Iterator[Diagnostic]:
    """Two dimensions are both named as layers, and one is far too long for that.

    That happens where a scan adds its name twice, or writes it over another.
    """
    dump = context.dump
    if context.framework.has_train_step or context.framework.ships_model(dump.model):
        return
    suspects = []
    for array in dump.arrays.values():
        position = _overwritten(array) if array.logical else None
        if position is not None:
            suspects.append(((array.logical, position), array))

    for (_names, position), arrays in by_cause(suspects):
        first = arrays[0]
        lost = _lost_name(dump, Dimension(first, position))
        names = list(first.logical or ())
        names[position] = lost
        fix = Fix(arrays={array.path: {"logical": tuple(names)} for array in arrays})
        message = (
            f"it has two names for layers, and {(first.shape or ())[position]:,} is no number of "
            f"layers: {first.name_of(position)} has taken the place of {lost or 'another name'}"
        )
        advice = "add the name of the stacked axis once, at the position where the scan stacks"
        yield finding(
            message, advice, arrays, first.origin, cost=saving(dump, arrays, fix), fix=fix
        )


def _overwritten(array: Array) -> int | None:
    shape = array.shape or ()
    layered = [index for index in range(len(shape)) if "layer" in array.name_of(index)]
    if len(layered) < 2:
        return None
    return next((index for index in layered if shape[index] > _MOST_LAYERS), None)


def _lost_name(dump: Dump, dimension: Dimension) -> str | None:
    """That of other dimensions of this size, or else of the first rule that would split it."""
    array, position = dimension
    length = (array.shape or ())[position]
    alike: Counter[str] = Counter()
    for other in dump.arrays.values():
        for index, other_length in enumerate(other.shape or ()):
            if other_length == length:
                alike[other.name_of(index)] += 1
    ruled = [rule.name for rule in dump.layout.rules or () if idle_axes(dump, array, rule.axes)]
    for name in [*(name for name, _count in alike.most_common()), *ruled]:
        if name and "layer" not in name and name not in (array.logical or ()):
            return name
    return None


@check("swapped-axes", "warning")
def swapped_axes(context: CheckContext) -> Iterator[Diagnostic]:
    """Within one layer, the heads or the MLP's width are split over two different mesh axes.

    The activations between the two products must then be resharded in every step. The usual cause
    is a spec that was written for another order of dimensions.
    """
    dump = context.dump
    splits: dict[tuple[str, str], dict[Axes, list[Dimension]]] = defaultdict(dict)
    for array in dump.arrays.values():
        if array.logical and array.is_parameter and array.given_spec is not None:
            for index, axes in enumerate(array.spec or ()):
                name = array.name_of(index)
                if _PASSED_ON.fullmatch(name) and dump.mesh.splitting(axes):
                    by_axes = splits[_layer_of(array), name]
                    by_axes.setdefault(dump.mesh.splitting(axes), []).append(
                        Dimension(array, index)
                    )

    # The layers that have the same fault make one finding.
    clashes: dict[tuple[str, tuple[Axes, ...]], dict[Axes, list[Dimension]]] = {}
    for (_layer, name), by_axes in splits.items():
        if len(by_axes) == 2 and set.isdisjoint(*map(set, by_axes)):
            together = clashes.setdefault((name, tuple(by_axes)), defaultdict(list))
            for axes, dimensions in by_axes.items():
                together[axes] += dimensions
    for (name, _axes), by_axes in clashes.items():
        yield _swapped(dump, name, by_axes)


def _layer_of(array: Array) -> str:
    match = _LAYER.match(array.path)
    return match[0] if match else ""


def _swapped(dump: Dump, name: str, by_axes: dict[Axes, list[Dimension]]) -> Diagnostic:
    one, other = by_axes
    moved = {dimension.array.path for dimension in by_axes[other]}
    moved.update(slot for slot, owner in owners(dump.arrays).items() if owner in moved)
    edits = {}
    for path in moved:
        edits[path] = {"declared": _exchanged(dump, dump.arrays[path].spec or (), one, other)}

    first = by_axes[one][0]
    second = by_axes[other][0]
    message = (
        f"{name} is split over {', '.join(one)} in {_short(first.array)}, "
        f"and over {', '.join(other)} in {_short(second.array)}"
    )
    spec = spell_spec(edits[second.array.path]["declared"])
    advice = f"exchange the two axes in one of them; {_short(second.array)} would have {spec}"
    arrays = [dimension.array for dimensions in by_axes.values() for dimension in dimensions]
    origins = (source_of(*first), source_of(*second))
    return finding(message, advice, arrays, *origins, fix=Fix(arrays=edits))


def _exchanged(dump: Dump, spec: Spec, one: Axes, other: Axes) -> Spec:
    partner = {one: other, other: one}
    return tuple(partner.get(dump.mesh.splitting(axes), axes) for axes in spec)


def _short(array: Array) -> str:
    return array.path.removeprefix(_layer_of(array)).lstrip("/")
