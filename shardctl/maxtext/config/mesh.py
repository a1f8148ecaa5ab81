"""The topology, the mesh and the rules that a MaxText config asks for."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardctl.core import limits
from shardctl.core.diagnostics import COMMAND_LINE, Diagnostic, Fix, Origin, ShardctlError
from shardctl.core.dump import Layout
from shardctl.core.framework import plan_with
from shardctl.core.mesh import FILL, Mesh, MeshPlan, axis_size, parse_sizes
from shardctl.core.request import Request
from shardctl.core.rules import Rule
from shardctl.core.topology import Topology, parse_topology
from shardctl.core.wording import listed, plural
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext import keys
from shardctl.maxtext.blocks import LOSS_BATCH
from shardctl.maxtext.fp8 import WITH_HISTORIES
from shardctl.maxtext.framework import LAYOUT
from shardctl.maxtext.keys import NETWORKS, parallelism_key
from shardctl.maxtext.settings import Settings

_FIXED_AT_ONE = ("attn_dp", "attn_dp_expert", "dcp", "pcp")  # vLLM sizes these itself
_HISTORY_RULE = Rule("aqt_amax_history", ("stage",))
_PIPELINED_BATCH_AXES = ("stage", "data", "fsdp", "fsdp_transpose", "expert")


class Placement(NamedTuple):
    topology: Topology
    layout: Layout
    plan: MeshPlan
    # What `--mesh` comes to in MaxText's keys, since some sizes change what it builds.
    sizes_as_keys: Table
    notes: list[Diagnostic]


def derive_placement(
    settings: Settings, request: Request, given: Layout, topology: Topology
) -> Placement:
    """`given` holds what `--rules` read."""
    notes = check_num_slices(settings, request, topology)
    layout = LAYOUT._replace(
        rules=settings.rules if given.rules is None else given.rules,
        zero1=settings.flag("shard_optimizer_over_data"),
        allow_split_physical_axes=settings.flag("allow_split_physical_axes"),
        custom_mesh=settings.text("custom_mesh"),
    )
    if request.mesh is None:
        plan = _configured_plan(settings, topology, notes)
        sizes_as_keys = Table(COMMAND_LINE.file)
    else:
        known = layout._replace(path_rules=given.path_rules)
        plan = requested_plan(settings, request.mesh, known, topology)
        sizes_as_keys = size_settings(plan, topology)
        typed = [word for word in request.overrides if re.match(r"(ici|dcn)_\w*parallelism=", word)]
        if typed:
            notes.append(Diagnostic.warning(f"--mesh takes the place of {listed(typed)}"))
    if given.rules is None:
        rules = apply_rule_edits(settings.rules, settings.with_layer(sizes_as_keys))
        layout = layout._replace(rules=rules)
    return Placement(topology, layout._replace(mesh_plan=plan), plan, sizes_as_keys, notes)


def derive_topology(settings: Settings, request: Request) -> Topology:
    slices = settings.integer("compile_topology_num_slices", least=-1)
    stated = settings.integer("num_slices", least=-1)
    if slices < 1:
        slices = max(stated, 1)
    if request.topology is None and settings.text("compile_topology"):
        name = settings.text("compile_topology")
        topology = parse_topology(name, settings.origin("compile_topology"))
    else:
        topology = request._replace(slices=None).target()
    if request.slices is not None:
        return topology.times(request.slices)
    if request.topology and topology.slices > 1:  # -t has said how many
        return topology
    return topology.times(slices)


def check_num_slices(settings: Settings, request: Request, topology: Topology) -> list[Diagnostic]:
    stated = settings.integer("num_slices", least=-1)
    if stated < 1 or stated == topology.slices or ignores_slices(settings, topology):
        return []
    advice = f"set num_slices={topology.slices}, or leave it out"
    if request.slices is None or (request.command and request.command.launcher):
        real = plural(topology.slices, topology.slice_word)
        raise settings.error("num_slices", f"num_slices={stated}, but {topology} is {real}", advice)
    message = f"--slices takes the place of num_slices={stated}, on which MaxText would fail"
    return [settings.warning("num_slices", message, advice)]


def ignores_slices(settings: Settings, topology: Topology) -> bool:
    """Whether MaxText takes several GPU nodes for one slice, which the ICI sizes then span."""
    if topology.chip.platform != "gpu" or topology.slices == 1:
        return False
    if settings.integer("num_slices", least=-1) == 1:
        return True
    return settings.flag("inference_benchmark_test")


def apply_rule_edits(rules: Sequence[Rule], settings: Settings) -> tuple[Rule, ...]:
    """MaxText changes a few of the rules after it has merged them."""
    edited = list(rules)
    if settings.text("dense_grad_reduce") == "all_reduce":
        edited = [rule for rule in rules if rule.name != "embed_grad"]
    if is_pipelined(settings):
        for index, rule in enumerate(edited):
            if rule.name == LOSS_BATCH:  # it overwrites only the first
                edited[index] = rule._replace(axes=_PIPELINED_BATCH_AXES)
                break
        if settings.text("quantization") in WITH_HISTORIES and _HISTORY_RULE not in edited:
            edited.append(_HISTORY_RULE)
    return tuple(edited)


def _axes(settings: Settings) -> list[str]:
    at = settings.origin("mesh_axes")
    axes = [fields.name(axis, at) for axis in settings.items("mesh_axes")]
    limits.require_within(len(axes), limits.RANK, "mesh axes", at)
    if not axes or len(set(axes)) < len(axes):
        raise settings.error("mesh_axes", "mesh_axes must name one or more axes, each once")
    return axes


def _configured_plan(settings: Settings, topology: Topology, notes: list[Diagnostic]) -> MeshPlan:
    axes = _axes(settings)
    notes.extend(_ignored_sizes(settings, axes))
    if is_pipelined(settings):
        axes = _put_stage_outermost(axes)
    ici = _sizes(settings, "ici", axes, notes)
    dcn = _sizes(settings, "dcn", axes, notes)
    if FILL in (ici.get("stage"), dcn.get("stage")):
        message = (
            "a pipeline size of -1 splits the layers, "
            "but MaxText does not turn pipelining on for it"
        )
        advice = "write the number of stages out"
        notes.append(settings.warning("ici_pipeline_parallelism", message, advice))
    origin = _last_change(settings, axes)
    if not ignores_slices(settings, topology):
        return MeshPlan(ici, dcn, origin)
    for axis, size in dcn.items():
        if size > 1:
            key = parallelism_key("dcn", axis)
            message = f"{key}={size} needs several slices, but MaxText is told of one"
            raise settings.error(key, message, "leave num_slices out")
    return MeshPlan(ici, None, origin, ignores_slices=True)


def requested_plan(settings: Settings, text: str, layout: Layout, topology: Topology) -> MeshPlan:
    axes = _axes(settings)
    sizes = parse_sizes(text)

    def plan_for(order: list[str]) -> MeshPlan:
        own = MeshPlan(dict.fromkeys(order, 1))
        return plan_with(layout._replace(mesh_plan=own), sizes, has_fixed_axes=True)

    plan = plan_for(axes)
    if plan.on(topology).ways(["stage"]) > 1:
        plan = plan_for(_put_stage_outermost(axes))
    return plan._replace(ignores_slices=ignores_slices(settings, topology), is_requested=True)


def size_settings(plan: MeshPlan, topology: Topology) -> Table:
    mesh = plan.on(topology)
    if plan.ignores_slices:
        mesh = Mesh(mesh.sizes)
    table = Table(COMMAND_LINE.file, dict.fromkeys(keys.size_keys(), 1))
    for axis in mesh.active:
        table[parallelism_key("ici", axis)] = mesh.ici(axis)
        table[parallelism_key("dcn", axis)] = mesh.dcn(axis)
    return table


def written_sizes(settings: Settings, axis: str) -> list[int]:
    """An axis's size within a slice and across slices, as they are written: -1 stays."""
    return [settings.integer(parallelism_key(network, axis), least=FILL) for network in NETWORKS]


def written_size(settings: Settings, axis: str) -> int:
    """MaxText checks a config by this product, before it knows what a -1 comes to."""
    ici, dcn = written_sizes(settings, axis)
    return ici * dcn


def is_pipelined(settings: Settings) -> bool:
    return max(written_sizes(settings, "stage")) > 1


def _put_stage_outermost(axes: list[str]) -> list[str]:
    """A pipeline swaps places with data, so that it crosses slices first."""
    if "stage" not in axes or "data" not in axes or axes.index("stage") < axes.index("data"):
        return axes
    swapped = {"stage": "data", "data": "stage"}
    return [swapped.get(axis, axis) for axis in axes]


def _has_size_key(settings: Settings, network: str, axis: str) -> bool:
    key = parallelism_key(network, axis)
    return settings.is_set(key) or key in keys.ACCEPTED


def _sizes(
    settings: Settings, network: str, axes: list[str], notes: list[Diagnostic]
) -> dict[str, int]:
    list_key = f"{network}_parallelism"
    as_a_list = settings.items(list_key)
    if as_a_list:
        without_a_key = [axis for axis in axes if not _has_size_key(settings, network, axis)]
        has_own_axis = any(axis not in _FIXED_AT_ONE for axis in without_a_key)
        if has_own_axis and len(as_a_list) == len(axes):
            at = settings.origin(list_key)
            pairs = zip(axes, as_a_list, strict=True)
            return {axis: axis_size(axis, size, at) for axis, size in pairs}
        message = (
            f"MaxText ignores {list_key}, "
            "unless it has one size per axis and the mesh has an axis of your own"
        )
        advice = f"set {network}_fsdp_parallelism and the like"
        notes.append(settings.warning(list_key, message, advice))

    sizes = dict.fromkeys(axes, 1)
    for axis in axes:
        if _has_size_key(settings, network, axis):
            key = parallelism_key(network, axis)
            sizes[axis] = axis_size(key, settings.integer(key, least=FILL), settings.origin(key))
    return sizes


def size_keys_of(axes: Sequence[str]) -> list[str]:
    return [parallelism_key(network, axis) for network in NETWORKS for axis in axes]


def _ignored_sizes(settings: Settings, axes: list[str]) -> Iterator[Diagnostic]:
    used = size_keys_of(axes)
    for key in keys.size_keys():
        if key in used or keys.default(key) != 1:
            continue
        if settings.integer(key, least=FILL) != 1:
            message = f"MaxText ignores {key}: the mesh has no such axis"
            yield settings.warning(key, message, f"its axes are {', '.join(axes)}")


def _last_change(settings: Settings, axes: list[str]) -> Origin | None:
    size_keys = size_keys_of(axes)
    for layer in reversed(settings.layers):
        for key in size_keys:
            if layer.get(key, 1) != 1:
                return layer.origin(key)
    return None


def add_mesh_guess(error: ShardctlError, placement: Placement) -> ShardctlError:
    """A command does not say how many slices it runs on, so one may be a mere default."""
    plan, topology = placement.plan, placement.topology
    error.resized = {key: str(size) for key, size in _sizes_that_fit(plan, topology).items()}
    wanted = math.prod(size for size in (plan.dcn or {}).values() if size != FILL)
    if topology.slices == 1 and wanted > 1 and _fills_one_slice(plan, topology):
        error.help = f"add --slices {wanted}"
        if topology.chip.platform == "gpu":
            devices = topology.devices * wanted
            error.help = f"name all the nodes, as in -t {devices}x{topology.chip.name}"
        return error
    return error.guessing(**error.resized)


def _fills_one_slice(plan: MeshPlan, topology: Topology) -> bool:
    fixed = math.prod(size for size in plan.sizes.values() if size != FILL)
    if FILL in plan.sizes.values():
        return topology.slice_devices % fixed == 0
    return topology.slice_devices == fixed


def _sizes_that_fit(plan: MeshPlan, topology: Topology) -> dict[str, int]:
    """The keys to change, so that each size is cut down to what is left and one takes the rest."""
    changes = {}
    networks = [("ici", plan.sizes, topology.slice_devices, "fsdp")]
    networks.append(("dcn", plan.dcn or {}, topology.slices, "data"))
    for network, written, count, filling in networks:
        sizes = dict(written)
        for axis in reversed(sizes):
            if axis != filling:
                sizes[axis] = math.gcd(max(sizes[axis], 1), count)
                count //= sizes[axis]
        if filling in sizes:
            sizes[filling] = FILL
        for axis, size in sizes.items():
            if size != written[axis]:
                changes[parallelism_key(network, axis)] = size
    return changes


def guess_for_mesh_option(guess: Fix, placement: Placement) -> Fix:
    """`--mesh` takes the place of the size keys, so a guess at them has to be spelt with it."""
    settings = guess.settings
    others = {key: value for key, value in settings.items() if key not in keys.size_keys()}
    if others == settings:
        return guess
    sizes = {}
    for axis, size in placement.plan.sizes.items():
        sizes[axis] = int(settings.get(parallelism_key("ici", axis), size))
    return Fix(others, Mesh({axis: size for axis, size in sizes.items() if size != 1}))
