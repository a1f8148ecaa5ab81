"""The state that the installed MaxText builds, Linen or NNX.

CPU devices stand in for the chips, so libtpu is not needed.
"""

import contextlib
import gc
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from . import compat, imports, maxtext_leaves
from .entries import HOST_MEMORY, describe, describe_rules
from .leaves import is_random_key
from .maxtext_leaves import StateLeaf
from .protocol import MAXTEXT, ArrayEntry, MaxTextAnswer, MaxTextQuestion

_EMPTY = "''"  # the empty string, as the value of a KEY=VALUE argument


@MAXTEXT.handler
def run(question: MaxTextQuestion, scratch: str) -> MaxTextAnswer:
    config = make_config(question)
    configure_jax(config)
    mesh = mesh_for(config, question["devices"], question["slices"])
    return describe_state(config, train_compile().get_shaped_inputs(mesh, config))


def describe_state(config: Any, shaped_inputs: Any) -> MaxTextAnswer:
    arguments, _options, shardings, annotations, *_ = shaped_inputs
    state = arguments[0]
    if hasattr(state, "apply_fn"):
        found = maxtext_leaves.of_linen(state, shardings, annotations)
    else:
        found = maxtext_leaves.of_nnx(state, shardings)

    return MaxTextAnswer(
        model=config.model_name,
        axes=list(config.mesh_axes),
        ici=list(config.ici_parallelism),
        dcn=list(config.dcn_parallelism),
        rules=describe_rules(config.logical_axis_rules),
        zero1=bool(getattr(config, "shard_optimizer_over_data", False)),
        allow_split_physical_axes=bool(config.allow_split_physical_axes),
        arrays=_arrays(found, config),
    )


def train_compile() -> Any:
    with _collecting_no_garbage():  # collecting would take a sixth of this long import
        return module("maxtext.trainers.pre_train.train_compile", "MaxText.train_compile")


@contextlib.contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # later collections then skip what was imported
        gc.enable()


def pyconfig() -> Any:
    return module("maxtext.configs.pyconfig", "MaxText.pyconfig")


def spec_map() -> Any:
    return module("maxtext.utils.accelerator_to_spec_map", "MaxText.accelerator_to_spec_map")


def max_utils() -> Any:
    return module("maxtext.utils.max_utils", "MaxText.max_utils")


def maxtext_utils() -> Any:
    return module("maxtext.utils.maxtext_utils", "MaxText.maxtext_utils")


def module(*names: str) -> Any:
    """The first of these that exists: MaxText has moved its modules about."""
    found = imports.first_of(*names)
    if found is None:
        raise ModuleNotFoundError("No module named 'maxtext'", name="maxtext")
    return found


def make_config(question: MaxTextQuestion) -> Any:
    configs = pyconfig()
    path = question["config"] or _base_config(configs)

    arguments = ["", path, *question["overrides"]]  # as in sys.argv, after the program's name
    for key, value in _forced_settings(question).items():
        os.environ.pop(f"M_{key.upper()}", None)  # MaxText refuses a key that is set both ways
        arguments.append(f"{key}={value}")

    if hasattr(configs, "_initialize_pydantic"):  # initialize() turns an error into a bare exit
        return configs.HyperParameters(configs._initialize_pydantic(arguments))
    return configs.initialize(arguments)


def _base_config(configs: Any) -> str:
    folder = os.path.dirname(configs.__file__)
    beside = os.path.join(folder, "base.yml")
    if os.path.exists(beside):
        return beside
    return os.path.join(folder, "configs", "base.yml")


def _forced_settings(question: MaxTextQuestion) -> dict[str, str | int]:
    """What makes MaxText build for the topology, on a machine that does not have it."""
    settings: dict[str, str | int] = {}
    if question["topology"] in spec_map().UserFacingNameToSystemCharacteristics:
        settings["compile_topology"] = question["topology"]
    else:
        # For a topology that MaxText has no name for, it counts the devices that it sees.
        settings["compile_topology"] = _EMPTY
        settings["num_slices"] = question["slices"]
    settings["compile_topology_num_slices"] = question["slices"]
    settings["skip_jax_distributed_system"] = "true"
    settings["jax_cache_dir"] = _EMPTY
    return settings


def configure_jax(config: Any) -> None:
    """As MaxText's own entry points do."""
    options = {
        "jax_default_prng_impl": getattr(config, "prng_impl", "unsafe_rbg"),
        "jax_remove_size_one_mesh_axis_from_type": getattr(
            config, "remove_size_one_mesh_axis_from_type", False
        ),
    }
    for name, value in options.items():
        with contextlib.suppress(AttributeError):  # an older JAX has no such option
            jax.config.update(name, value)


def mesh_for(config: Any, devices: int, slices: int) -> Any:
    fill = max_utils().fill_unspecified_mesh_axes
    totals = np.array(fill(list(config.ici_parallelism), devices // slices, "ICI"))
    if slices > 1:
        totals *= np.array(fill(list(config.dcn_parallelism), slices, "DCN"))
    sizes = {axis: int(size) for axis, size in zip(config.mesh_axes, totals, strict=True)}
    return compat.make_mesh(sizes, is_explicit(config))


def is_explicit(config: Any) -> bool:
    shard_mode = getattr(config, "shard_mode", None)
    return getattr(shard_mode, "value", None) == "explicit"


def _arrays(found: Iterable[StateLeaf], config: Any) -> list[ArrayEntry]:
    patterns = getattr(config, "trainable_parameters_mask", None) or ()
    mask = [re.compile(pattern) for pattern in patterns]
    if getattr(getattr(config, "lora", None), "enable_lora", False):
        mask = [re.compile("lora_")]  # only the adapters are trained
    arrays = []
    for leaf in found:
        if any(part.endswith("rngs") for part in leaf.path) or is_random_key(leaf.array):
            continue
        entry = describe(
            "/".join(leaf.path),
            leaf.array,
            names=leaf.names,
            spec=compat.spec_entries(leaf.sharding.spec),
            host=leaf.sharding.memory_kind == HOST_MEMORY,
            trainable=not _is_frozen(leaf, mask),
        )
        arrays.append(entry)
    return arrays


def _is_frozen(leaf: StateLeaf, mask: list[re.Pattern[str]]) -> bool:
    """Whether this is an array of the model that is not trained. An empty mask freezes nothing."""
    top, *within = leaf.path
    if top != "params":
        return False
    if not leaf.is_parameter:
        return True
    if not mask:
        return False
    path = "/".join(within)
    return not any(pattern.search(path) for pattern in mask)
