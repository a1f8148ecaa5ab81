"""What MaxText launches without a word, although nobody could have meant it."""

from collections.abc import Iterator, Mapping

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, distinct_origins
from shardctl.core.dump import place
from shardctl.core.rules import Rule
from shardctl.core.step import BATCH, is_per_layer, title_of
from shardctl.core.units import MIB, size
from shardctl.core.wording import nearest, plural
from shardctl.maxtext import presets
from shardctl.maxtext.config.merge import with_rules
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.conditions import gpu_kernels, splash
from shardctl.maxtext.step.rule_editor import alternatives
from shardctl.maxtext.step.trial import Trial

_COPIED = "copied-activation"
_LEAST_COST = MIB
_MEANT_TO_COPY = ("stage", "diloco")  # each has other layers, or another model


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from _misspelt_names(trial)
    if trial.batch.micro == 0:
        yield _empty_batch(trial)
        return
    yield from splash.wrong_results(trial)
    yield from gpu_kernels.wrong_results(trial)
    yield from _copied_by_rules(trial)
    yield from _copied_for_experts(trial)
    yield from _copied_for_attention(trial)
    yield from _idle_axes(trial)


def _empty_batch(trial: Trial) -> Diagnostic:
    batch = trial.batch
    message = (
        f"per_device_batch_size={batch.per_device:g} on {plural(trial.mesh.devices, 'device')} "
        "is less than one sequence, so every step trains on nothing"
    )
    changes = sizes.layer_batches(trial, trial.ways("activation_batch"))
    return trial.fault("empty-batch", "empty", message, *changes, paths=(BATCH,))


def _misspelt_names(trial: Trial) -> Iterator[Diagnostic]:
    """The name that was meant keeps its stock rule, so nothing else shows the slip."""
    edited = {rule.name: rule for rule in trial.rules if rule.is_edited}
    if not edited:
        return
    known = set(presets.logical_names())
    for logical in {array.logical for array in trial.dump.arrays.values()}:
        known.update(name for name in logical or () if isinstance(name, str))
    for name, rule in edited.items():
        if name in known:
            continue
        meant = nearest(name, [each for each in known if alternatives(trial.rules, each)], 1, 0.8)
        if not meant:
            continue  # it may be a fork's own
        renaming = trial.editor.renaming(trial.rules, name, meant[0])
        yield Diagnostic(
            f"no array has a dimension {name}, so the rule {rule} has no effect",
            code="unused-rule",
            cause=f"misspelt {name}",
            fixes=(renaming,) if renaming else (),
            origins=distinct_origins(rule.origin),
            help=f"rename the rule to {meant[0]}",
        )


def _copied_by_rules(trial: Trial) -> Iterator[Diagnostic]:
    """MaxText's own rules show what could be split, and what a kernel needs whole."""
    names: dict[str, None] = {}
    for array in trial.activations.values():
        names.update(dict.fromkeys(trial.names(array)))
    for name in names:
        written = alternatives(trial.rules, name)
        stock = [rule for rule in trial.editor.stock if rule.name == name]
        if not stock or written == alternatives(stock, name) or not name.startswith("activation"):
            continue
        own = [rule for rule in trial.rules if rule.name == name]
        if any(rule.is_edited and not set(rule.axes) <= set(trial.mesh.sizes) for rule in own):
            continue  # the unknown axis is the finding
        fault = _copied_by_rule(trial, name, own, stock)
        if fault:
            yield fault


def _copied_by_rule(
    trial: Trial, name: str, own: list[Rule], stock: list[Rule]
) -> Diagnostic | None:
    restoring = trial.editor.restoring(trial.rules, name)
    rules = restoring.rules if restoring else with_rules(trial.rules, stock)
    layout = trial.dump.layout._replace(rules=rules, path_rules=())
    better = place(trial.activations.values(), layout, trial.mesh)
    costs = _costs(trial.activations, better)
    if not costs:
        return None
    residuals = [path for path in costs if path.endswith("/residual")]
    path = max(residuals or costs, key=costs.__getitem__)
    array = trial.activations[path]
    lost = [axis for axis in trial.mesh.splitting(better[path].axes) if axis not in array.axes]
    cause = f"the rule {own[0]}" if own else f"no rule for {name}"
    message = (
        f"with {cause}, {title_of(path)} is copied {trial.dump.copies(array)} times, "
        f"although {trial.spell(lost)} could split it; {_cost(path, costs[path])}"
    )
    origins = [rule.origin for rule in own] or trial.origins(["logical_axis_rules"])
    return Diagnostic(
        message,
        code=_COPIED,
        cause=f"copied by {name}",
        fixes=(restoring,) if restoring else (),
        paths=(path, *(other for other in costs if other != path)),
        origins=distinct_origins(*origins),
        help=f"go back to MaxText's own rule, {stock[0]}",
        bytes_per_device=costs[path],
    )


def _costs(placed: Mapping[str, Array], better: Mapping[str, Array]) -> dict[str, int]:
    costs = {}
    for path, array in placed.items():
        cost = array.device_bytes - better[path].device_bytes
        if cost >= _LEAST_COST:
            costs[path] = cost
    return costs


def _cost(path: str, count: int) -> str:
    if is_per_layer(path):
        return f"that costs each device {size(count)} a layer"
    return f"that costs each device {size(count)}"


def _copied_for_experts(trial: Trial) -> Iterator[Diagnostic]:
    """With no expert axis, MaxText takes every axis off a batch that does not divide."""
    paths = trial.paths("/tokens")
    tokens = trial.tokens
    if not paths or tokens.expert_path != "sparse" or tokens.experts_split_batch:
        return
    if tokens.uses_splash or tokens.is_explicit:
        return  # they refuse such a batch
    axes = trial.axes("activation_batch")
    ways = trial.mesh.ways(axes)
    whole = trial.activations[paths[0]].device_bytes
    cost = whole - whole * sizes.rounded_up(tokens.rows, ways) // ways // tokens.rows
    message = (
        f"{trial.spell(axes)} does not divide {plural(tokens.rows, 'sequence')}, "
        f"so every device runs all of them through the experts; {_cost(paths[0], cost)}"
    )
    changes = sizes.layer_batches(trial, ways)
    fault = trial.fault(_COPIED, "copied for experts", message, *changes, axes=axes, paths=paths)
    yield fault._replace(bytes_per_device=cost)


def _copied_for_attention(trial: Trial) -> Iterator[Diagnostic]:
    """The compiler cannot split a GPU's flash kernel, and MaxText does not."""
    better = gpu_kernels.better_kernel(trial)
    paths = trial.paths("/query")
    if not better or not paths:
        return
    cost = 0
    for leaf in ("/query", "/key", "/value"):
        of_each_kind_of_layer = trial.paths(leaf)
        array = trial.activations[of_each_kind_of_layer[0]]
        cost += (array.nbytes or 0) - array.device_bytes
    if cost < _LEAST_COST:
        return
    message = (
        f"attention={trial.settings.text('attention')} is not split over GPUs, so each gathers "
        f"the whole batch and repeats the others' work; for its inputs {_cost(paths[0], cost)}"
    )
    fault = trial.fault(_COPIED, "copied for attention", message, better, paths=paths)
    yield fault._replace(bytes_per_device=cost)


def _idle_axes(trial: Trial) -> Iterator[Diagnostic]:
    """An axis that MaxText's own rules give no activation, such as one that is for decoding."""
    used = set(_MEANT_TO_COPY)
    for rule in (*trial.rules, *trial.editor.stock):
        if rule.name.startswith("activation"):
            used.update(rule.axes)
    per_layer = [array for array in trial.activations.values() if is_per_layer(array.path)]
    for axis, count in trial.mesh.active.items():
        if axis in used:
            continue
        array = per_layer[0]
        cost = array.device_bytes - array.device_bytes // count
        message = (
            f"no rule splits an activation over {axis}={count}, so those devices repeat each "
            f"other's work; for {title_of(array.path)} alone {_cost(array.path, cost)}"
        )
        fault = trial.fault(_COPIED, f"idle {axis}", message, axes=(axis,), paths=(array.path,))
        yield fault._replace(bytes_per_device=cost)
