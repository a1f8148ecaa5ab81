"""The train step of an AXLearn trainer config, as its own trainer makes it."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from . import axlearn_state, backends, errors, gpu_libraries, imports, launch, progress, step_answer
from .errors import Refusal, did_you_mean
from .leaves import Path
from .protocol import (
    AXLEARN_STEP,
    AXLearnMesh,
    AXLearnStepAnswer,
    AXLearnStepQuestion,
    Compiling,
    Hardware,
    Sizes,
    StepAnswer,
)

_USUAL_NAMES = {"model": "params", "learner": "opt_state"}
_READERS_OF_DATA = ("tensorflow_datasets.", "tensorflow.python.framework.errors")


@AXLEARN_STEP.handler
def run(question: AXLearnStepQuestion, scratch: str) -> AXLearnStepAnswer:
    progress.stage("loading AXLearn")
    os.environ["DATA_DIR"] = "FAKE"  # its own switch for made-up data of the real shapes
    jax.config.update("jax_default_prng_impl", "rbg")  # as its launcher does
    compiling = question["compiling"]
    _show_every_device(compiling["hardware"])
    config, state = axlearn_state.selected(question["launch"])
    config.set(dir=os.path.join(scratch, "run"), evalers={}, mesh_axis_names=state["mesh"]["axes"])
    _set_mesh_shape(config, state["mesh"], question["mesh"])

    devices, target = _devices(compiling)
    step = step_answer.empty(target)
    if target.backend == "gpu":
        gpu_libraries.pretend(compiling["hardware"], devices[0], step["stand_ins"])
    lowered = None
    with (
        launch.noting_refusals(step, "axlearn"),
        _blaming_this_machine(compiling["hardware"], step),
    ):
        lowered = _lower(config, devices, compiling["hardware"], step)
    if lowered is not None:
        if step["backend"] == "tpu":
            options = _launchers_options(config, devices[0], question)
            lowered = lowered._replace(options=options)
        launch.finish(step, lowered, _state_path, compiling, scratch)
    return AXLearnStepAnswer(state=state, step=step)


def _show_every_device(hardware: Hardware) -> None:
    """A batch can depend on their number, and this process may have fewer than the topology."""
    count = hardware["slice_devices"] * hardware["slices"]
    repeated = list(itertools.islice(itertools.cycle(jax.devices()), count))
    jax.devices = lambda backend=None: list(repeated)
    jax.device_count = lambda backend=None: count


def _set_mesh_shape(config: Any, own: AXLearnMesh, given: Sizes | None) -> None:
    if given is None:
        if own["dcn"] is None:
            config.mesh_shape = own["sizes"]
        return
    for axis in given:
        if axis not in own["axes"]:
            message = f"the model's mesh has no axis {axis!r}"
            raise Refusal(message, did_you_mean(axis, own["axes"]))
    config.mesh_shape = [given.get(axis, 1) for axis in own["axes"]]


def _devices(compiling: Compiling) -> tuple[list[Any], backends.Target]:
    hardware = compiling["hardware"]
    reason = backends.obstacle(hardware)
    if not reason:
        try:
            return backends.devices(hardware), backends.Target(None, hardware["platform"])
        except Exception as error:
            reason = backends.complaint_about_the_topology(error)
    return jax.devices(), backends.on_the_cpu(None, reason, compiling)


@contextlib.contextmanager
def _blaming_this_machine(hardware: Hardware, step: StepAnswer) -> Iterator[None]:
    """The launch has its compiler and its data, so their absence here is no verdict on it."""
    try:
        yield
    except Exception as error:
        if step["fallback_reason"] and errors.is_a_kernel_on_the_cpu(error):
            raise backends.needed(hardware, step["fallback_reason"]) from None
        cause: BaseException | None = error
        while cause is not None and not type(cause).__module__.startswith(_READERS_OF_DATA):
            cause = cause.__cause__
        if cause is None:
            raise
        complaint = str(cause).partition("\n")[0]
        raise Refusal(
            f"the config opens data that is not at hand: {complaint}",
            "let its input make up data where get_data_dir() is FAKE; `show` and `check` need none",
        ) from None


def _lower(config: Any, devices: list[Any], hardware: Hardware, step: StepAnswer) -> launch.Lowered:
    progress.stage("building the trainer")
    grid = _grid(config, devices, hardware)
    config.mesh_shape = grid.shape
    # Some layers refuse to be built for another backend, even where the CPU can then stand in.
    with mock.patch.object(jax, "default_backend", return_value=hardware["platform"]):
        trainer = config.instantiate(parent=None, devices=grid)
    progress.stage("lowering")
    # AXLearn picks its kernels by the backend.
    with mock.patch.object(jax, "default_backend", return_value=step["backend"] or "cpu"):
        lowered = launch.lowered_by(trainer.compile_train_step)

    (_state, batch), _options = lowered.step.args_info
    batch = jax.tree_util.tree_map(lambda argument: getattr(argument, "aval", argument), batch)
    with trainer.mesh():
        spec = trainer._train_step_input_partition_specs()
    step["inputs"] = launch.describe_batch(batch, itertools.repeat(spec))
    return lowered


def _grid(config: Any, devices: list[Any], hardware: Hardware) -> Any:
    from axlearn.common import utils

    shape = config.mesh_shape
    if hasattr(shape, "ici_mesh_shape"):
        ici = utils.infer_mesh_shape(shape.ici_mesh_shape, num_devices=hardware["slice_devices"])
        dcn = utils.infer_mesh_shape(shape.dcn_mesh_shape, num_devices=hardware["slices"])
        sizes = np.multiply(ici, dcn)
    else:
        sizes = utils.infer_mesh_shape(shape, num_devices=len(devices))
        shape = sizes
    if devices[0].platform == "tpu":
        return utils.create_device_mesh(shape, devices=devices)
    # Other devices do not know their slices, so the outer axes are taken to cross them.
    return utils.create_device_mesh([int(size) for size in sizes], devices=devices)


def _launchers_options(config: Any, device: Any, question: AXLearnStepQuestion) -> dict[str, Any]:
    """The XLA flags that AXLearn's launcher and its trainer set, in a release that has any."""
    module: Any = imports.first_of("axlearn.common.compiler_options")
    if module is None:
        return {}
    options = module.default_xla_options(
        instance_type=question["instance_type"],
        num_slices=question["compiling"]["hardware"]["slices"],
        backend="tpu",
    )
    if hasattr(module, "infer_xla_performance_flags"):
        options |= module.infer_xla_performance_flags(
            mesh_shape=config.mesh_shape,
            mesh_axis_names=config.mesh_axis_names,
            device_kind=device.device_kind,
        )
    # These are the runtime's, and the compiler refuses them.
    return {name: value for name, value in options.items() if not name.startswith("megascale")}


def _state_path(path: Path) -> Path:
    top, *within = path
    return (_USUAL_NAMES.get(top, top), *within)
