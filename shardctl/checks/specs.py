"""Specs that JAX will refuse, or that split something other than what was meant."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from shardctl.checks.advice import append_rule_arguments, from_fault
from shardctl.checks.context import CheckContext
from shardctl.checks.finding import Dimension, check, finding, origin_of, saving
from shardctl.core.arrays import Array, is_per_layer
from shardctl.core.diagnostics import Diagnostic, Fix, Origin
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh, divisors
from shardctl.core.rules import Axes, Names, PathRule, Spec, spell_spec
from shardctl.core.wording import listed, nearest, plural, size
from shardctl.search.meshes import neighbours
from shardctl.search.verdict import has_repeats, uneven_state

_LIKE_A_VOCABULARY = 20_000  # an unnamed dimension this long is taken for one
_MOST_PADDING = 1.1  # beyond this, padding is advised only where no mesh would do


def _written(array: Array) -> Spec:
    """The spec before a framework dropped anything from it."""
    if array.given_spec is not None:
        return array.given_spec
    spec: list[Axes] = [() for _ in array.logical or ()]
    for choice in array.choices:
        if choice.winner:
            spec[choice.dimension] += choice.winner.axes
    return tuple(spec)


def _rewriting(dump: Dump, arrays: Sequence[Array], change: Callable[[Spec], Spec]) -> Fix:
    """A fix that changes these arrays' specs wherever they were written."""
    winners = set()
    edits = {}
    for array in arrays:
        winners |= {choice.winner for choice in array.choices}
        if array.declared is not None:
            edits[array.path] = {"declared": change(array.declared)}
    layout = dump.layout
    if layout.rules:
        rules = []
        for rule in layout.rules:
            if rule in winners:
                (axes,) = change((rule.axes,))
                rule = rule._replace(axes=axes)
            rules.append(rule)
        layout = layout._replace(rules=tuple(rules))
    matched = {array.path_rule for array in arrays}
    path_rules = []
    for path_rule in layout.path_rules:
        if path_rule in matched:
            path_rule = path_rule._replace(spec=change(path_rule.spec))
        path_rules.append(path_rule)
    return Fix(rules=layout.rules, path_rules=tuple(path_rules), arrays=edits)


def _pasteable(context: CheckContext, advice: str, fix: Fix) -> tuple[str, Fix]:
    """With the arguments for a fix that rewrites rules."""
    before = context.dump.layout.rules or ()
    after = fix.rules or ()
    names = {rule.name for rule in after if rule not in before}
    if not names:
        return advice, fix
    return append_rule_arguments(
        context, advice, fix, [rule for rule in after if rule.name in names]
    )


class _Uneven(NamedTuple):
    length: int
    axes: Axes
    name: str


@check("indivisible", "error")
def indivisible(context: CheckContext) -> Iterator[Diagnostic]:
    """A dimension does not divide by the mesh axes that split it.

    Building the state goes well, and the first `jax.jit` then raises. So does an activation that
    enters `shard_map`, and any in explicit mode. The usual causes are fewer KV heads than tensor
    shards, a vocabulary of an odd size, and a batch of less than one sequence for each device.
    """
    mesh = context.dump.mesh
    groups: dict[_Uneven, list[Dimension]] = defaultdict(list)
    for array in context.dump.arrays.values():
        dimensions = zip(array.shape or (), array.spec or (), strict=False)
        for index, (length, axes) in enumerate(dimensions):
            # An axis that is named twice is the business of duplicate-axis.
            if axes and length % mesh.ways(axes) and len(set(axes)) == len(axes):
                uneven = _Uneven(length, mesh.splitting(axes), array.name_of(index))
                groups[uneven].append(Dimension(array, index))
    for uneven, members in groups.items():
        yield _indivisible(context, uneven, members)

    of_the_state = {(uneven.length, uneven.axes) for uneven in groups}
    for fault in context.step_faults:
        if fault.code == "indivisible" and not _follows_from(context, fault, of_the_state):
            yield from_fault(context, fault)


def _follows_from(
    context: CheckContext, fault: Diagnostic, of_the_state: set[tuple[int, Axes]]
) -> bool:
    """Whether this is a dimension of the weights over again, as the KV heads are."""
    array = context.activations[fault.paths[0]]
    mesh = context.dump.mesh
    for index, (length, axes) in enumerate(zip(array.shape or (), array.spec or (), strict=False)):
        splitting = mesh.splitting(axes)
        is_by_settings = "batch" in array.name_of(index) or "length" in array.name_of(index)
        if splitting == fault.axes_to_shrink and not is_by_settings:
            return (length, splitting) in of_the_state
    return False


def _indivisible(context: CheckContext, uneven: _Uneven, members: list[Dimension]) -> Diagnostic:
    dump = context.dump
    length, axes, name = uneven
    ways = dump.mesh.ways(axes)
    padded = (length + ways - 1) // ways * ways
    cost = 0
    edits = {}
    for array, index in members:
        cost += array.device_bytes * (padded - length) // padded
        shape = list(array.shape or ())
        shape[index] = padded
        edits[array.path] = {"shape": tuple(shape)}
    advice = f"pad {name or 'it'} to {padded}, which adds {size(cost)} per device"
    fix = Fix(arrays=edits)
    resizing = context.framework.fix_with_size(name, padded)
    if resizing and context.wants_advice:
        fix = fix.then(resizing)
        fix = context.completed(fix) or fix
        advice += f": {context.offer(fix)}"
    padding = (advice, fix)

    other_mesh = _mesh_that_divides(context, uneven, members)
    is_vocabulary = name.split("_")[0] == "vocab" or (not name and length > _LIKE_A_VOCABULARY)
    if other_mesh is None:
        remedies = [padding]
    elif is_vocabulary:  # spare rows change nothing that the model computes
        remedies = [padding, other_mesh]
    elif padded > _MOST_PADDING * length:
        remedies = [other_mesh]
    else:
        remedies = [other_mesh, padding]

    first = members[0]
    what = name or f"dimension {first.position}"
    sizes = " × ".join(f"{axis}={dump.mesh.sizes[axis]}" for axis in axes)
    return finding(
        f"{what} ({length}) cannot be split {ways} ways over {sizes}",
        "; or ".join(advice for advice, _ in remedies),
        [member.array for member in members],
        *_blamed(context.launch, first),
        cost=cost,
        fix=remedies[0][1],
    )


def _blamed(launch: Launch, dimension: Dimension) -> list[Origin | None]:
    """The rule and the mesh, with the one that the user wrote first."""
    origins = [origin_of(dimension.array, dimension.position), launch.dump.layout.mesh_origin]
    if launch.framework.has_train_step and not dimension.array.edited_rules:
        origins.reverse()
    return origins


def _mesh_that_divides(
    context: CheckContext, uneven: _Uneven, members: list[Dimension]
) -> tuple[str, Fix] | None:
    dump = context.dump
    length, axes, _ = uneven
    # An axis of size 1 in the same entry of a spec would inherit the fault.
    entries = {(array.spec or ())[index] for array, index in members}

    def divides(mesh: Mesh) -> bool:
        return all(length % mesh.ways(entry) == 0 for entry in entries)

    fixes = [context.move_to_mesh(mesh) for mesh in context.neighbours(axes) if divides(mesh)]
    if not fixes and not context.framework.has_train_step and context.wants_advice:
        meshes = neighbours(context.launch, axes, takers=tuple(dump.mesh.sizes))
        fixes = [context.move_to_mesh(mesh) for mesh in meshes if divides(mesh)]
    if not fixes and context.framework.has_train_step:  # no one axis is enough
        fixes = list(islice(context.solutions(uneven_state(length, axes, dump.mesh)), 1))
    if not fixes:
        return None
    if not context.framework.split_axes_setting:  # then it takes a change to the user's code
        fixes.sort(key=lambda fix: fix.splits_physical_axes)
    fix = context.first_that_launches(fixes) or context.completed(fixes[0]) or fixes[0]
    sizes = sorted(divisors(math.gcd(length, dump.mesh.devices)), reverse=True)
    verb = "can" if len(sizes) > 1 else "must"
    advice = f"{' × '.join(axes)} {verb} be {listed(sizes, 'or')}: {context.offer(fix)}"
    return advice, fix


@check("duplicate-axis", "error")
def duplicate_axis(context: CheckContext) -> Iterator[Diagnostic]:
    """A spec names one mesh axis twice.

    An axis can split one dimension only, and JAX refuses the spec even where the axis has size 1.
    """
    dump = context.dump
    groups: dict[Spec, list[Array]] = defaultdict(list)
    for array in dump.arrays.values():
        axes = array.axes
        if len(set(axes)) < len(axes):
            groups[array.spec or ()].append(array)
    for array in (dump.activations or {}).values():
        if has_repeats(array.axes, array, dump):
            repeating = tuple(axes for axes in array.spec or () if has_repeats(axes, array, dump))
            groups[repeating].append(array)
    for spec, arrays in groups.items():
        axes = arrays[0].axes
        twice = dict.fromkeys(axis for axis in axes if axes.count(axis) > 1)
        corrected = _each_axis_once(spec)
        whole = arrays[0].spec or ()
        changed = [
            index for index, axes in enumerate(_each_axis_once(whole)) if axes != whole[index]
        ]
        fix = _rewriting(dump, arrays, _each_axis_once)
        advice, fix = _pasteable(context, f"write {spell_spec(corrected)}", fix)
        message = f"the spec {spell_spec(spec)} uses {listed(twice)} twice"
        yield finding(message, advice, arrays, origin_of(arrays[0], changed[0]), fix=fix)


def _each_axis_once(spec: Spec) -> Spec:
    seen: set[str] = set()
    corrected = []
    for axes in spec:
        corrected.append(tuple(axis for axis in dict.fromkeys(axes) if axis not in seen))
        seen.update(axes)
    return tuple(corrected)


@check("unknown-axis", "error or warning")
def unknown_axis(context: CheckContext) -> Iterator[Diagnostic]:
    """A spec or a winning rule names an axis that the mesh does not have.

    JAX refuses it. Where the framework drops the axis without a word and leaves the dimension
    whole, it is a warning.
    """
    dump = context.dump
    if not dump.mesh.sizes:
        return
    known: dict[Hashable, list[tuple[str, Origin | None]]] = {}
    groups: dict[tuple[str, Origin | None], list[Array]] = defaultdict(list)
    for array in dump.arrays.values():
        key = (array.logical, array.declared, array.path_rule)
        if key not in known:
            known[key] = list(_unknown_axes(dump, array))
        for unknown in known[key]:
            groups[unknown].append(array)
    for array in (dump.activations or {}).values():
        # The framework's own rules name axes that only some of its meshes have.
        edited = {
            each.winner.origin for each in array.choices if each.winner and each.winner.is_edited
        }
        for axis, at in _unknown_axes(dump, array):
            if at in edited:
                groups[axis, at].append(array)
    for (axis, at), arrays in groups.items():
        yield _unknown_axis(context, axis, at, arrays)


def _unknown_axes(dump: Dump, array: Array) -> Iterator[tuple[str, Origin | None]]:
    """Each with the place of the rule that names it."""
    for index, axes in enumerate(_written(array)):
        for axis in axes:
            if axis in dump.mesh.sizes:
                continue
            if array.declared is None:
                yield axis, origin_of(array, index)
            else:
                yield axis, None


def _unknown_axis(
    context: CheckContext, axis: str, at: Origin | None, arrays: list[Array]
) -> Diagnostic:
    dump = context.dump
    framework = context.framework
    free = set(dump.mesh.sizes)
    for array in arrays:
        if not array.is_step_array:  # there a later rule takes an axis that this one has lost
            free.difference_update(array.axes)
    meant = nearest(axis, free, count=1)
    fix = _rewriting(dump, arrays, partial(_replaced, axis, meant))
    cost = saving(dump, arrays, fix)
    message = f"the mesh has no axis {axis}"
    if dump.layout.drops_unknown_axes:
        message += f", so {framework.title} drops it in silence"
    if cost:
        message += f"; that leaves {size(cost)} too much on each device"
        if all(array.is_step_array and is_per_layer(array.path) for array in arrays):
            message += ", in each layer"
    advice = f"remove it, add it to the mesh, or write {listed(dump.mesh.sizes, 'or', 16)}"
    if meant:
        advice, fix = _pasteable(context, f"write {meant[0]}", fix)
    if dump.layout.rules and axis in (arrays[0].logical or ()):
        message = f"{axis} has no rule, so NNX takes it for a mesh axis, and raises"
        advice = f"add a rule for {axis}; ({axis!r}, None) replicates it"
    found = finding(message, advice, arrays, at or arrays[0].origin, cost=cost, fix=fix)
    if dump.layout.drops_unknown_axes:
        return found._replace(severity="warning")
    return found


def _replaced(old: str, new: Sequence[str], spec: Spec) -> Spec:
    changed = []
    for axes in spec:
        entry: list[str] = []
        for axis in axes:
            entry += new if axis == old else [axis]
        changed.append(tuple(entry))
    return tuple(changed)


class _Mismatch(NamedTuple):
    entries: int
    rank: int
    names: Names | None  # None where the spec is given outright
    path_rule: PathRule | None


@check("rank-mismatch", "error or warning")
def rank_mismatch(context: CheckContext) -> Iterator[Diagnostic]:
    """An array has more names or spec entries than dimensions, or is split by too few names.

    Too many is an error in JAX. Too few is a warning: names count from the front, so after layers
    are stacked without a name for the new dimension, every name lands one dimension early.
    """
    dump = context.dump
    groups: dict[_Mismatch, list[Array]] = defaultdict(list)
    for array in dump.arrays.values():
        if array.shape is None:
            continue
        rank = len(array.shape)
        if array.given_spec is not None:
            entries = len(array.spec or ())
            if entries > rank:
                groups[_Mismatch(entries, rank, None, array.path_rule)].append(array)
        elif array.logical and len(array.logical) != rank:
            entries = len(array.logical)
            if entries > rank or dump.mesh.splitting(array.axes):
                groups[_Mismatch(entries, rank, array.logical, None)].append(array)
    for mismatch, arrays in groups.items():
        if mismatch.names:
            yield _wrong_number_of_names(mismatch.names, mismatch.rank, arrays)
        else:
            yield _spec_too_long(mismatch, arrays)


def _dimensions_of(array: Array) -> str:
    shape = list(array.shape or ())
    return f"the {plural(len(shape), 'dimension')} of {shape}"


def _wrong_number_of_names(names: Names, rank: int, arrays: list[Array]) -> Diagnostic:
    message = f"{plural(len(names), 'logical name')} for {_dimensions_of(arrays[0])}"
    has_too_few = len(names) < rank
    if has_too_few:
        message += ", so the leading dimensions are the ones that get split"
        corrected = (*(None for _ in range(rank - len(names))), *names)
    else:
        corrected = names[len(names) - rank :]
    spelt = ", ".join(str(name or "null") for name in corrected)
    advice = f"give each dimension one name, as in [{spelt}]"
    fix = Fix(arrays={array.path: {"logical": corrected or None} for array in arrays})
    found = finding(message, advice, arrays, origin_of(arrays[0]), fix=fix)
    if has_too_few:
        return found._replace(severity="warning")
    return found


def _spec_too_long(mismatch: _Mismatch, arrays: list[Array]) -> Diagnostic:
    first = arrays[0]
    entries = plural(mismatch.entries, "spec entry", "spec entries")
    corrected = (first.spec or ())[mismatch.entries - mismatch.rank :]
    advice = f"write {spell_spec(corrected)}"
    if mismatch.path_rule:
        advice += " in a rule for these paths, before this one"
    fix = Fix(arrays={array.path: {"declared": corrected} for array in arrays})
    message = f"{entries} for {_dimensions_of(first)}"
    return finding(message, advice, arrays, origin_of(first), fix=fix)
