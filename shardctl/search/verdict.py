"""Would it launch? `check`, `plan` and every suggested fix get their answer here."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from shardctl.core.arrays import Array, title_of
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump, Sample
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.search.meshes import is_placeable, needs_no_placing

UNPLACEABLE = "unplaceable"


class Uneven(NamedTuple):
    """The activations that have one size, which the same mesh axes do not divide."""

    size: int
    axes: Axes
    first: Array
    dimension: int  # in the first
    paths: list[str]


def state_faults(launch: Launch, sample: Sample) -> list[Diagnostic]:
    """These only steer the search for a fix. Their checks say more of each."""
    dump, framework = launch
    faults = []
    mesh = dump.mesh
    refusal = framework.mesh_refusal(dump.layout, mesh, sample.dump.mesh)
    if refusal:
        faults.append(Diagnostic(refusal.message, code="refused-setting", cause="refused mesh"))
    for size, axes in sample.uneven(mesh):
        faults.append(uneven_state(size, axes, mesh))
    if not needs_no_placing(framework, dump.layout, mesh) and not is_placeable(dump.topology, mesh):
        faults.append(
            Diagnostic("", code=UNPLACEABLE, cause=UNPLACEABLE, axes_to_shrink=tuple(mesh.active))
        )
    return faults


def uneven_state(size: int, axes: Axes, mesh: Mesh) -> Diagnostic:
    # Fewer ways are another cause, so that the search can shrink two axes one after the other.
    return Diagnostic(
        "", code="indivisible", cause=f"state of {size} in {mesh.ways(axes)}", axes_to_shrink=axes
    )


def step_faults(launch: Launch, activations: Mapping[str, Array]) -> Iterator[Diagnostic]:
    for uneven in uneven_activations(launch.dump, activations, must_divide=True):
        yield _indivisible(launch, uneven)
    yield from launch.framework.faults(launch.dump, activations)


def step_launches(launch: Launch) -> bool:
    """On the dump's mesh, whichever one its arrays were placed on."""
    activations = launch.framework.activations(launch.dump)
    faults = chain(step_faults(launch, activations), repeated_axes(launch, activations.values()))
    return next(faults, None) is None


def uneven_activations(
    dump: Dump, activations: Mapping[str, Array], must_divide: bool
) -> list[Uneven]:
    mesh = dump.mesh
    found: dict[tuple[int, Axes], Uneven] = {}
    for array in activations.values():
        if bool(array.must_divide) != must_divide:
            continue
        for index, (size, axes) in enumerate(
            zip(array.shape or (), array.spec or (), strict=False)
        ):
            # An axis that is named twice is the business of duplicate-axis.
            if not axes or size % mesh.ways(axes) == 0 or len(set(axes)) < len(axes):
                continue
            splitting = mesh.splitting(axes)
            uneven = found.setdefault((size, splitting), Uneven(size, splitting, array, index, []))
            uneven.paths.append(array.path)
    return list(found.values())


def describe(dump: Dump, uneven: Uneven) -> str:
    """As in "fsdp=16 does not divide the 8 sequences of the batch"."""
    name = uneven.first.name_of(uneven.dimension)
    what = f"{uneven.size} {name or 'values'}"
    if "batch" in name and "sequence" not in name:
        what = f"{uneven.size} sequences"
    elif "length" in name or "sequence" in name:
        what = f"{uneven.size} tokens"
    elif name.endswith("heads"):
        what = f"{uneven.size} heads"
    axes = " × ".join(f"{axis}={dump.mesh.sizes[axis]}" for axis in uneven.axes)
    return f"{axes} does not divide the {what} of {title_of(uneven.first.path)}"


def _indivisible(launch: Launch, uneven: Uneven) -> Diagnostic:
    array = uneven.first
    fault = Diagnostic(
        describe(launch.dump, uneven),
        code="indivisible",
        cause=f"uneven {array.name_of(uneven.dimension)}",
        axes_to_shrink=uneven.axes,
        paths=tuple(uneven.paths),
    )
    return explain(launch, uneven, fault, f", and {array.must_divide} needs an even split")


def explain(launch: Launch, uneven: Uneven, fault: Diagnostic, effect: str) -> Diagnostic:
    """Complete the fault of an uneven dimension with what the step knows, and with its effect."""
    dump, framework = launch
    return framework.explain_uneven(fault, dump, uneven.first, uneven.dimension, effect)


def repeated_axes(launch: Launch, arrays: Iterable[Array]) -> Iterator[Diagnostic]:
    """JAX refuses a spec that names an axis twice."""
    dump, framework = launch
    for array in arrays:
        for choice in array.choices:
            rule = choice.winner
            if rule is None or not has_repeats(rule.axes, array, dump):
                continue
            once = rule._replace(axes=tuple(dict.fromkeys(rule.axes)))
            fix = framework.fix_with_rules(dump, [once])
            fixes = (fix,) if fix else ()
            yield Diagnostic(
                "", code="duplicate-axis", cause=f"repeats in {rule.name}", fixes=fixes
            )


def has_repeats(axes: Axes, array: Array, dump: Dump) -> bool:
    if array.is_step_array:  # axes of size 1 are cut from these specs before JAX sees them
        axes = dump.mesh.splitting(axes)
    return len(set(axes)) < len(axes)
