"""The installed MaxText builds the state and the step, for `--live` and `trace`."""

import os
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.dump import Dump, Layout, build, place
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh, MeshPlan
from shardctl.core.request import Request
from shardctl.core.rules import Axes, Rule, Spec
from shardctl.core.topology import Topology
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext import presets, program
from shardctl.maxtext.config import mesh as meshes
from shardctl.maxtext.config.merge import read_config
from shardctl.maxtext.config.parse import read_chain, swallowed_settings
from shardctl.maxtext.framework import LAYOUT, MaxText, mesh_refusal
from shardctl.maxtext.load import load_launch
from shardctl.maxtext.restore import ConfiguredMaxText, LoadedConfig
from shardctl.maxtext.settings import Report, Settings
from shardctl.maxtext.trainer import MaxTextTrainer
from shardctl.probe.protocol import (
    MAXTEXT,
    MAXTEXT_STEP,
    ArrayEntry,
    Depth,
    MaxTextAnswer,
    MaxTextQuestion,
    MaxTextStepQuestion,
)
from shardctl.sources.live import answers, child
from shardctl.sources.live.answers import RealStep
from shardctl.sources.live.child import Progress


class _Prepared(NamedTuple):
    """What is settled before MaxText is asked."""

    question: MaxTextQuestion
    settings: Settings
    topology: Topology
    is_flat: bool  # MaxText takes all its devices for one slice
    requested: MeshPlan | None  # by --mesh
    notes: list[Diagnostic]


def load(config: Table | None, request: Request) -> Launch:
    request.reject("--live, which asks the installed MaxText", "maxtext")
    prepared = _prepare(config, request)
    answer = child.ask(request, MAXTEXT, prepared.question, prepared.topology.devices)
    dump = _dump(answer, prepared)

    # The probe does not run MaxText's placement. ZeRO-1 it has judged itself.
    refusal = mesh_refusal(dump.layout._replace(zero1=False), dump.mesh, None)
    if refusal:
        raise refusal
    return _add_built_in_step(dump, config, request, prepared.settings)


def _add_built_in_step(
    dump: Dump, config: Table | None, request: Request, settings: Settings
) -> Launch:
    """Only the state is MaxText's own, so all that is known of the step still counts."""
    loaded = LoadedConfig(settings, is_pretraining=True)
    framework = ConfiguredMaxText(loaded)
    own = program.program_of(config, request, settings, "train")
    advice = program.how_to_verify("train", request._replace(live=True))
    try:
        built_in = load_launch(config, request._replace(job="train"), Layout()).launch
    except ShardctlError as error:
        reason = error.message
    else:
        reason = _why_not_alike(built_in.dump, dump)
        if not reason and isinstance(built_in.framework, MaxTextTrainer):
            framework = built_in.framework.with_config(loaded)
            dump = dump._replace(program=built_in.dump.program)
    if reason:
        note = Diagnostic.warning(f"the step of this launch is not built in: {reason}", help=advice)
        dump = dump._replace(program=own._replace(unverified=(note,)))
    dump = program.doubting(dump, *program.other_source(config, request, advice))
    return Launch(dump, framework)


def _why_not_alike(built_in: Dump, live: Dump) -> str:
    if built_in.mesh.sizes != live.mesh.sizes:
        return "its mesh has other axes"
    outside_the_layers = (path for path in built_in.arrays if "/token_embedder/" in path)
    if not all(path in live.arrays for path in outside_the_layers):
        return "its weights have other names"
    return ""


def step(config: Table | None, request: Request, depth: Depth, progress: Progress) -> RealStep:
    prepared = _prepare(config, request)
    topology = request.with_memory(prepared.topology)
    if topology.chip.platform == "gpu" and not prepared.settings.text("hardware").startswith("gpu"):
        prepared.question["overrides"].append("hardware=gpu")

    compiling = answers.compiling(topology, depth)
    question = MaxTextStepQuestion(launch=prepared.question, compiling=compiling)
    devices = answers.cpu_devices(topology, "assigned")  # MaxText may read where each one is
    with child.asking(request, MAXTEXT_STEP, question, devices, progress, compiles=True) as answer:
        reports = answers.reports(answer["step"])

    if answer["state"] is None:
        name = prepared.settings.text("model_name")
        state = build(name, [], LAYOUT, topology, Mesh({})).noting(*prepared.notes)
    else:
        state = _dump(answer["state"], prepared._replace(topology=topology))
    found = RealStep(answer["step"], reports, topology, state.mesh, MaxText.title, state)
    if answer["state"] is None:
        return found
    return found._replace(launch=_add_built_in_step(state, config, request, prepared.settings))


def _prepare(config: Table | None, request: Request) -> _Prepared:
    if request.command and request.command.config:
        message = "the installed MaxText needs the config as a file, and the launch writes its own"
        raise ShardctlError(message, at=request.command.at, help="save it, and name that file")
    settings, notes = _settings(config, request)
    topology = meshes.derive_topology(settings, request)
    meshes.check_num_slices(settings, request, topology)
    is_flat = meshes.ignores_slices(settings, topology)

    overrides = list(request.overrides)
    requested = None
    if request.mesh is not None:
        own_rules = LAYOUT._replace(rules=settings.rules)
        requested = meshes.requested_plan(settings, request.mesh, own_rules, topology)
        sizes = meshes.size_settings(requested, topology)
        size_keys = meshes.size_keys_of(list(requested.sizes))
        overrides += [f"{key}={size}" for key, size in sizes.items() if key in size_keys]

    question = MaxTextQuestion(
        config=_config_file(config),
        overrides=overrides,
        topology=f"{topology.devices}x{topology.chip.name}" if is_flat else topology.name,
        slices=1 if is_flat else topology.slices,
        devices=topology.devices,
    )
    return _Prepared(question, settings, topology, is_flat, requested, notes)


def _config_file(config: Table | None) -> str:
    """One of the release's own is named as the installed MaxText would have it."""
    if config is None:
        return "base.yml"
    if os.path.isfile(config.file):
        return os.path.abspath(config.file)
    if presets.is_bundled(config):
        return config.file.partition("/")[2]
    raise ShardctlError(
        "the installed MaxText needs the config as a file",
        help="it reads it itself, with its parents",
    )


def _dump(answer: MaxTextAnswer, prepared: _Prepared) -> Dump:
    topology = prepared.topology
    requested = prepared.requested
    settings = prepared.settings
    plan = _plan(answer, prepared.is_flat)
    mesh = plan.on(topology)
    if requested:
        if requested.on(topology).active != mesh.active:
            message = f"MaxText made the mesh {mesh}, not that of --mesh"
            raise ShardctlError(message, help="use its ici_* and dcn_* keys")
        plan = requested._replace(sizes={axis: requested.sizes.get(axis, 1) for axis in plan.sizes})
    layout = LAYOUT._replace(
        mesh_plan=plan,
        rules=_rules(answer, settings),
        zero1=answer["zero1"],
        allow_split_physical_axes=answer["allow_split_physical_axes"],
        custom_mesh=settings.text("custom_mesh"),
    )
    arrays = _arrays(answer, layout, mesh)
    return build(answer["model"], arrays, layout, topology, mesh).noting(*prepared.notes)


def _settings(config: Table | None, request: Request) -> tuple[Settings, list[Diagnostic]]:
    """Only for the topology, the axes and the rules' lines. A fork may take more than we do."""
    report = Report()
    try:
        settings = read_config(config, request.overrides, report)
        report.raise_errors()
    except ShardctlError:
        report = Report()
        settings = read_chain(config, request.overrides, report)
    notes = [note for note in report.notes if note.severity == "note"]
    return settings, [*notes, *swallowed_settings(settings.layers)]


def _plan(answer: MaxTextAnswer, is_flat: bool) -> MeshPlan:
    ici = dict(zip(answer["axes"], answer["ici"], strict=True))
    if is_flat:
        return MeshPlan(ici, ignores_slices=True)
    return MeshPlan(ici, dict(zip(answer["axes"], answer["dcn"], strict=True)))


def _rules(answer: MaxTextAnswer, settings: Settings) -> tuple[Rule, ...]:
    places: dict[tuple[str, Axes], Origin | None] = {}
    for written in settings.rules:
        places.setdefault((written.name, written.axes), written.origin)
    rules = []
    for entry in answer["rules"]:
        axes = tuple(entry["axes"])
        rules.append(Rule(entry["name"], axes, places.get((entry["name"], axes))))
    return tuple(rules)


def _arrays(answer: MaxTextAnswer, layout: Layout, mesh: Mesh) -> list[Array]:
    """MaxText's spec is the truth. Where its names and rules give the same, they stand for it."""
    truth = [_array(entry) for entry in answer["arrays"]]
    by_rules = place([array._replace(declared=None) for array in truth], layout, mesh)
    arrays = []
    for array in truth:
        ruled = by_rules[array.path]
        if _splits(ruled.spec, mesh) == _splits(array.declared, mesh):
            arrays.append(ruled)
        else:
            arrays.append(array)
    return arrays


def _array(entry: ArrayEntry) -> Array:
    array = answers.array(entry)
    if not entry["names"]:
        return array
    return array._replace(logical=fields.logical_names(entry["names"], Origin(entry["path"])))


def _splits(spec: Spec | None, mesh: Mesh) -> dict[int, Axes]:
    splits = {}
    for index, axes in enumerate(spec or ()):
        if mesh.splitting(axes):
            splits[index] = mesh.splitting(axes)
    return splits
