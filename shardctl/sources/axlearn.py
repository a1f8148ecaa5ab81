"""`axlearn:MODULE:CONFIG`."""

from shardctl.core.chips import MACHINES
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.dump import Layout, build
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh, MeshPlan, parse_sizes
from shardctl.core.request import Request
from shardctl.core.topology import Topology
from shardctl.core.wording import listed, nearest
from shardctl.probe.protocol import (
    AXLEARN,
    AXLEARN_STEP,
    AXLearnAnswer,
    AXLearnMesh,
    AXLearnQuestion,
    AXLearnStepQuestion,
    Depth,
)
from shardctl.sources.live import answers, child
from shardctl.sources.live.answers import RealStep
from shardctl.sources.live.child import Progress
from shardctl.sources.options import finish
from shardctl.sources.source import Found, Given, Placing

# Where AXLearn's name is not shardctl's.
_TPU_NAMES = {"v5e": "v5litepod", "tpu7x": "7x"}
_MACHINE_NAMES = {"a3": "a3-highgpu-8g"}

_GPUS_PER_HOST = 8
_GPUS_PER_HOST_IN_A_RACK = 4
_AWS_PREFIX = "p"  # as in p5.48xlarge


def read(given: Given) -> Found:
    question = _question(given.request)
    return _found(child.ask(given.request, AXLEARN, question), question, given.request)


def step(request: Request, depth: Depth, progress: Progress) -> RealStep:
    topology = request.with_memory(request.target())
    question = AXLearnStepQuestion(
        launch=_question(request),
        mesh=dict(parse_sizes(request.mesh)) if request.mesh else None,
        instance_type=selectors(topology._replace(slices=1))[0],
        compiling=answers.compiling(topology, depth),
    )
    devices = answers.cpu_devices(topology, depth)
    with child.asking(request, AXLEARN_STEP, question, devices, progress, compiles=True) as answer:
        reports = answers.reports(answer["step"])

    found = _found(answer["state"], question["launch"], request)
    try:
        state = finish(found, request, Layout()).dump
    except ShardctlError:
        if not answer["step"]["refusals"]:
            raise
        state = found.dump._replace(topology=topology, arrays={})  # it has refused the mesh too
    launch = Launch(state) if state.arrays else None
    return RealStep(answer["step"], reports, topology, state.mesh, "AXLearn", state, launch=launch)


def _question(request: Request) -> AXLearnQuestion:
    module, config = _module_and_config(request.model)
    tried = [request.mesh_selector] if request.mesh_selector else selectors(request.target())
    return AXLearnQuestion(module=module, config=config, selectors=tried)


def _found(answer: AXLearnAnswer, question: AXLearnQuestion, request: Request) -> Found:
    at = Origin(request.model)
    # AXLearn falls back to a plain reshape where JAX cannot place its mesh.
    layout = Layout(_mesh_plan(answer["mesh"], at), allow_split_physical_axes=True)
    arrays = [answers.array(entry)._replace(origin=at) for entry in answer["arrays"]]
    dump = build(question["config"], arrays, layout, None, Mesh({}))
    return Found(dump.noting(_note_on_selection(answer, question["selectors"])), Placing.NEEDED)


def _module_and_config(model: str) -> tuple[str, str]:
    _axlearn, *names = model.split(":")
    if len(names) != 2 or "" in names:
        raise ShardctlError(
            f"cannot read {model!r}", help="write it as axlearn:text.gpt.c4_trainer:fuji-7B-v2"
        )
    module, config = names
    return module, config


def _mesh_plan(mesh: AXLearnMesh, at: Origin) -> MeshPlan:
    sizes = dict(zip(mesh["axes"], mesh["sizes"], strict=True))
    dcn = None
    if mesh["dcn"] is not None:
        dcn = dict(zip(mesh["axes"], mesh["dcn"], strict=True))
    return MeshPlan(sizes, dcn, origin=at)


def selectors(topology: Topology) -> list[str]:
    """AXLearn's names for this hardware. A GPU has one for each machine that holds it."""
    if topology.chip.platform == "tpu":
        return [_tpu_selector(topology)]
    return [f"gpu-{machine}-{topology.devices}" for machine in _machines(topology)]


def _tpu_selector(topology: Topology) -> str:
    chip = topology.chip
    name = _TPU_NAMES.get(chip.name, chip.name)
    chips = topology.slice_devices // chip.devices_per_chip
    selector = f"tpu-{name}-{chips * chip.counted_per_chip}"
    if topology.slices > 1:
        selector += f"-{topology.slices}"
    return selector


def _machines(topology: Topology) -> list[str]:
    """The one that was named, or else each that is a whole host of this GPU, AWS's first."""
    if topology.machine:
        return [_MACHINE_NAMES.get(topology.machine, topology.machine)]

    chip = topology.chip
    whole_host = _GPUS_PER_HOST
    if chip.most != _GPUS_PER_HOST:
        whole_host = _GPUS_PER_HOST_IN_A_RACK

    names = []
    for name, machine in MACHINES.items():
        if machine.chip == chip.name and machine.gpus == whole_host and name not in _MACHINE_NAMES:
            names.append(name)
    if not names:
        return [chip.name.lower()]
    return sorted(names, key=lambda name: not name.startswith(_AWS_PREFIX))


def _note_on_selection(answer: AXLearnAnswer, tried: list[str]) -> Diagnostic:
    selector = answer["selector"]
    if answer["matched"]:
        advice = ""
        if len(tried) > 1:
            advice = "another cloud's name may give another mesh; choose with --mesh-selector"
        message = f"the selector {selector} matches the mesh rule {answer['matched']}"
        return Diagnostic.note(message, help=advice)

    if answer["patterns"]:
        close = nearest(selector, answer["patterns"], cutoff=0)
        advice = f"the nearest rules are {listed(close)}; choose with --mesh-selector"
    else:
        advice = "this config has no mesh rules"
    message = (
        f"no mesh rule matches {listed(tried, 'or')}, so AXLearn silently keeps its default mesh"
    )
    return Diagnostic.warning(message, help=advice)
