"""The train step of the installed MaxText, as its own train_compile makes it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from .. import compat, imports, jax_patches, maxtext
from ..compat import Path
from ..jax_patches import lowering
from ..jax_patches.fake_devices import FakeTopology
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
    compiling = question["compiling"]
    jax_patches.self_test(jax_patches.COMPILING)
    report_stage("loading MaxText")
    maxtext.train_compile()
    target = backends.choose(compiling)
    step = answers.empty(target)
    answer = MaxTextStepAnswer(state=None, step=step)
    lowered = None
    with answers.recording_refusals(step, maxtext.FRAMEWORK):
        lowered = _lower(question, target, answer)
    if lowered is not None:
        step["outputs"] = answers.describe_framework_outputs(lowered.step, _state_path)
        if target.devices is None:  # the CPU's compiler has none of these
            lowered = lowered._replace(options={})
        answers.compile_into(step, lowered, compiling, scratch)
    return answer


def _lower(
    question: MaxTextStepQuestion, target: backends.Target, answer: MaxTextStepAnswer
) -> lowering.LoweredStep:
    hardware = question["compiling"]["hardware"]
    train_compile = maxtext.train_compile()
    makes_its_devices = _register_topology(question["launch"], hardware)
    config = maxtext.make_config(question["launch"])
    own_mesh = train_compile.get_topology_mesh
    own_inputs = train_compile.get_shaped_inputs

    def make_mesh(config: Any) -> Any:
        report_stage("building the state")
        if makes_its_devices and target.devices is not None:
            return own_mesh(config)
        devices = target.devices
        if devices is None:  # MaxText picks its kernels by what its devices say they are
            topology = FakeTopology(hardware)
            topology.stand_ins = answer["step"]["stand_ins"]
            topology.disguise()
            devices = topology.devices
        if hardware["platform"] == "gpu":
            real_device = target.devices[0] if target.devices else None
            gpu.install(hardware, real_device, answer["step"]["stand_ins"])
        return topology_mesh(config, hardware, devices)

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
        return answers.lower_framework_step(
            lambda: train_compile.main([""]), answer["step"], question["compiling"]
        )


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


def topology_mesh(config: Any, hardware: Hardware, devices: list[Any]) -> Any:
    maxtext.configure_jax(config)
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
