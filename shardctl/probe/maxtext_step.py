"""The train step of the installed MaxText, as its own train_compile makes it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from . import (
    backends,
    compat,
    gpu_libraries,
    launch,
    maxtext_gpu,
    maxtext_leaves,
    maxtext_state,
    maxtext_trainer,
    progress,
    step_answer,
)
from .errors import Refusal
from .leaves import Path
from .protocol import (
    MAXTEXT_STEP,
    Hardware,
    MaxTextQuestion,
    MaxTextStepAnswer,
    MaxTextStepQuestion,
)

_FRAMEWORK = "maxtext"


@MAXTEXT_STEP.handler
def run(question: MaxTextStepQuestion, scratch: str) -> MaxTextStepAnswer:
    hardware = question["compiling"]["hardware"]
    progress.stage("loading MaxText")
    maxtext_state.train_compile()
    # The CPU cannot stand in, even to lower: MaxText picks its kernels by the platform.
    obstacle = backends.obstacle(hardware)
    if obstacle:
        raise backends.needed(hardware, obstacle)

    step = step_answer.empty(backends.Target(mesh=None, backend=hardware["platform"]))
    answer = MaxTextStepAnswer(state=None, step=step)
    lowered = None
    with launch.noting_refusals(step, _FRAMEWORK):
        lowered = _lower(question["launch"], hardware, answer)
    if lowered is not None:
        launch.finish(step, lowered, _state_path, question["compiling"], scratch)
    return answer


def _lower(
    question: MaxTextQuestion, hardware: Hardware, answer: MaxTextStepAnswer
) -> launch.Lowered:
    train_compile = maxtext_state.train_compile()
    is_its_own = _introduce(question, hardware)
    config = maxtext_state.make_config(question)
    own_mesh = train_compile.get_topology_mesh
    own_inputs = train_compile.get_shaped_inputs

    def topology_mesh(config: Any) -> Any:
        progress.stage("building the state")
        if is_its_own:
            return own_mesh(config)
        mesh = _mesh(config, hardware)
        if hardware["platform"] == "gpu":
            stand_ins = answer["step"]["stand_ins"]
            gpu_libraries.pretend(hardware, mesh.devices.flat[0], stand_ins)
            maxtext_gpu.stand_in_for_transformer_engine(stand_ins)
        return mesh

    def shaped_inputs(mesh: Any, config: Any) -> Any:
        shaped = own_inputs(mesh, config)
        state, batch, *_rng = shaped[0]
        answer["state"] = maxtext_state.describe_state(config, shaped)
        answer["step"]["inputs"] = launch.describe_batch(batch, _specs(batch))
        for check in maxtext_trainer.CHECKS:
            with launch.noting_refusals(answer["step"], _FRAMEWORK):
                check(maxtext_trainer.Launch(config, mesh, state, batch))
        progress.stage("lowering")
        return shaped

    with (
        mock.patch.object(maxtext_state.pyconfig(), "initialize", return_value=config),
        mock.patch.object(train_compile, "get_topology_mesh", topology_mesh),
        mock.patch.object(train_compile, "get_shaped_inputs", shaped_inputs),
        _uploading_nothing(),
    ):
        return launch.lowered_by(lambda: train_compile.main([""]))


def _introduce(question: MaxTextQuestion, hardware: Hardware) -> bool:
    """Adds the topology to MaxText's table. True if MaxText can make its devices by itself."""
    spec_map = maxtext_state.spec_map()
    table = spec_map.UserFacingNameToSystemCharacteristics
    if question["topology"] in table:
        return hardware["platform"] == "tpu"
    table[question["topology"]] = spec_map.SystemCharacteristics(
        platform=hardware["platform"],
        topology_name=None,
        chip_config_name=None,
        chips_per_host_bounds=None,
        devices_per_slice=question["devices"] // question["slices"],
        wrap=None,
    )
    return False


def _mesh(config: Any, hardware: Hardware) -> Any:
    maxtext_state.configure_jax(config)
    try:
        devices = backends.devices(hardware)
    except Exception as error:
        raise Refusal(backends.complaint_about_the_topology(error), "try a newer JAX") from None
    if hardware["platform"] == "gpu":
        grid = maxtext_gpu.grid(config, devices)
    else:
        grid = maxtext_state.maxtext_utils().create_device_mesh(config, devices)
    return compat.mesh_of(grid, config.mesh_axes, maxtext_state.is_explicit(config))


def _specs(batch: Any) -> Iterator[Any]:
    for array in jax.tree_util.tree_leaves(batch):
        yield getattr(array.sharding, "spec", ())


def _uploading_nothing() -> contextlib.AbstractContextManager[Any]:
    """With dump_jaxpr, MaxText sends the jaxpr to a bucket before it compiles."""
    return mock.patch.object(maxtext_state.maxtext_utils(), "maybe_dump_jaxpr", create=True)


def _state_path(path: Path) -> Path:
    if path[-1] == "value":  # of an NNX variable
        return maxtext_leaves.as_in_linen(path[:-1])
    return maxtext_leaves.without_the_collection(path)
