"""The train step of the installed MaxText, as its own train_compile makes it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from .. import compat, imports, jax_patches, maxtext
from ..compat import Path
from ..errors import ProbeError
from ..jax_patches import lowering
from ..protocol import (
    MAXTEXT_STEP,
    Hardware,
    MaxTextQuestion,
    MaxTextStepAnswer,
    MaxTextStepQuestion,
)
from ..step import answers, backends, report_stage
from . import gpu
from .state import describe_state, strip_collection, to_linen_path


@MAXTEXT_STEP.handler
def run(question: MaxTextStepQuestion, scratch: str) -> MaxTextStepAnswer:
    hardware = question["compiling"]["hardware"]
    jax_patches.self_test(jax_patches.COMPILING)
    report_stage("loading MaxText")
    maxtext.train_compile()
    # The CPU cannot stand in, even to lower: MaxText picks its kernels by the platform.
    obstacle = backends.obstacle(hardware)
    if obstacle:
        raise backends.missing_compiler_error(hardware, obstacle)

    step = answers.empty(backends.Target(mesh=None, backend=hardware["platform"]))
    answer = MaxTextStepAnswer(state=None, step=step)
    lowered = None
    with answers.recording_refusals(step, maxtext.FRAMEWORK):
        lowered = _lower(question["launch"], hardware, answer)
    if lowered is not None:
        step["outputs"] = answers.describe_framework_outputs(lowered.step, _state_path)
        answers.compile_into(step, lowered, question["compiling"], scratch)
    return answer


def _lower(
    question: MaxTextQuestion, hardware: Hardware, answer: MaxTextStepAnswer
) -> lowering.LoweredStep:
    train_compile = maxtext.train_compile()
    makes_its_devices = _register_topology(question, hardware)
    config = maxtext.make_config(question)
    own_mesh = train_compile.get_topology_mesh
    own_inputs = train_compile.get_shaped_inputs

    def make_mesh(config: Any) -> Any:
        report_stage("building the state")
        if makes_its_devices:
            return own_mesh(config)
        mesh = topology_mesh(config, hardware)
        if hardware["platform"] == "gpu":
            gpu.install(hardware, mesh.devices.flat[0], answer["step"]["stand_ins"])
        return mesh

    def shaped_inputs(mesh: Any, config: Any) -> Any:
        shaped = own_inputs(mesh, config)
        state, batch, *_rng = shaped[0]
        answer["state"] = describe_state(config, shaped)
        answer["step"]["inputs"] = answers.describe_batch(batch, _specs(batch))
        for check in _TRAINER_CHECKS:
            with answers.recording_refusals(answer["step"], maxtext.FRAMEWORK):
                check(_TrainerInputs(config, mesh, state, batch))
        report_stage("lowering")
        return shaped

    with (
        mock.patch.object(maxtext.pyconfig(), "initialize", return_value=config),
        _replace(train_compile, "get_topology_mesh", make_mesh),
        _replace(train_compile, "get_shaped_inputs", shaped_inputs),
        # With dump_jaxpr, this would send the jaxpr to a bucket.
        mock.patch.object(maxtext.maxtext_utils(), "maybe_dump_jaxpr", create=True),
    ):
        return lowering.capture(lambda: train_compile.main([""]))


def _replace(module: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Patches a function, so that a call with other arguments fails here and not in MaxText."""
    replacement.__qualname__ = name  # for the message of that failure

    def forward(*arguments: Any, **options: Any) -> Any:
        return replacement(*arguments, **options)

    return mock.patch.object(module, name, forward)


def _register_topology(question: MaxTextQuestion, hardware: Hardware) -> bool:
    """Adds the topology to MaxText's table. True if MaxText can make its devices by itself."""
    spec_map = maxtext.spec_map()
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


def topology_mesh(config: Any, hardware: Hardware) -> Any:
    """The config's mesh, made of the real compiler's devices."""
    maxtext.configure_jax(config)
    try:
        devices = backends.devices(hardware)
    except Exception as error:
        raise ProbeError(backends.topology_complaint(error), "try a newer JAX") from None
    if hardware["platform"] == "gpu":
        # These devices do not know their nodes, so the DCN sizes are taken as the outer ones.
        sizes = maxtext.mesh_sizes(config, len(devices), config.compile_topology_num_slices)
        grid = np.array(devices).reshape(list(sizes.values()))
    else:
        grid = maxtext.maxtext_utils().create_device_mesh(config, devices)
    return compat.make_mesh(grid, config.mesh_axes, maxtext.is_explicit(config))


def _specs(batch: Any) -> Iterator[Any]:
    for array in jax.tree_util.tree_leaves(batch):
        yield getattr(array.sharding, "spec", ())


def _state_path(path: Path) -> Path:
    if path[-1] == "value":  # of an NNX variable
        return to_linen_path(path[:-1])
    return strip_collection(path)


# What MaxText's trainer checks before its first step, and its train_compile does not


class _TrainerInputs(NamedTuple):
    config: Any
    mesh: Any
    state: Any
    batch: Any


class _NamedRunConfig:
    """A config with a run name. A launcher adds that, so its absence is no fault of the launch."""

    run_name = "shardctl"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, key: str) -> Any:
        return getattr(self._config, key)


def _check_settings(inputs: _TrainerInputs) -> None:
    train_utils: Any = imports.import_first("maxtext.utils.train_utils", "MaxText.train_utils")
    if hasattr(train_utils, "validate_train_config"):
        train_utils.validate_train_config(_NamedRunConfig(inputs.config))


def _check_tolerance(inputs: _TrainerInputs) -> None:
    config = inputs.config
    if config.using_pipeline_parallelism or getattr(config, "use_multimodal", False):
        return
    if hasattr(inputs.state, "apply_fn"):
        parameters = inputs.state.params
    else:
        nnx = compat.flax_module("nnx")
        parameters = nnx.state(inputs.state.model, nnx.Param)
    sharding = maxtext.module("maxtext.utils.sharding", "MaxText.sharding", "MaxText.maxtext_utils")
    sharding.assert_params_sufficiently_sharded(parameters, inputs.mesh, config.sharding_tolerance)


def _check_load_balance(inputs: _TrainerInputs) -> None:
    """Reorders each sequence for context parallelism, as the data loader does."""
    max_utils = maxtext.max_utils()
    if not hasattr(max_utils, "reordered_cp_size"):
        return
    ways = max_utils.reordered_cp_size(inputs.config, inputs.mesh)
    if ways == 1 or inputs.config.hardware.startswith("gpu"):  # there Transformer Engine does it
        return
    order = max_utils.resolve_reorder_strategy(inputs.config)
    with jax.set_mesh(inputs.mesh):
        reorder = max_utils.reorder_causal_load_balanced
        reorder.eval_shape(inputs.batch, ways, order, inputs.config.hardware)


_TRAINER_CHECKS = (_check_settings, _check_tolerance, _check_load_balance)
