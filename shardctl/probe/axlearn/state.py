"""The model and learner state of an AXLearn trainer config.

The trainer itself is not made, since it opens the data.
"""

import importlib
import re
from typing import Any

from .. import compat, imports
from ..compat import HOST_MEMORY, describe_array
from ..errors import ProbeError, did_you_mean
from ..jax_patches import fake_devices
from ..protocol import AXLEARN, ArrayEntry, AXLearnAnswer, AXLearnMesh, AXLearnQuestion

_FILL = -1  # the size of the axis that takes the remaining devices


@AXLEARN.handler
def run(question: AXLearnQuestion, scratch: str) -> AXLearnAnswer:
    _config, answer = load_config(question)
    return answer


def load_config(question: AXLearnQuestion) -> tuple[Any, AXLearnAnswer]:
    """The trainer config once its mesh rule has been applied, and its state."""
    config = _trainer_config(question["module"], question["config"])
    patterns = [pattern for pattern, _mesh_rule in config.mesh_rules or ()]
    selector, matched = _select(question["selectors"], patterns)

    from axlearn.common import trainer

    trainer.select_mesh_config(config, mesh_selector=selector)
    arrays = _arrays(config, selector)
    return config, AXLearnAnswer(
        selector=selector, patterns=patterns, matched=matched, mesh=_mesh(config), arrays=arrays
    )


def _trainer_config(module_name: str, name: str) -> Any:
    importlib.import_module("axlearn")  # so that its absence is not blamed on the module's name
    module = imports.import_first(module_name, f"axlearn.experiments.{module_name}")
    if module is None:
        raise ProbeError(
            f"AXLearn has no config module {module_name}", "name one such as text.gpt.c4_trainer"
        )
    if not hasattr(module, "named_trainer_configs"):
        raise ProbeError(
            f"{module_name} has no named_trainer_configs()",
            "name a module such as text.gpt.c4_trainer",
        )
    makers = dict(module.named_trainer_configs())
    if name not in makers:
        raise ProbeError(f"{module_name} has no config {name}", did_you_mean(name, makers))
    return makers[name]()


def _select(selectors: list[str], patterns: list[str]) -> tuple[str, str | None]:
    """The first selector that a mesh rule matches, with that rule's pattern."""
    for selector in selectors:
        for pattern in patterns:
            if re.fullmatch(pattern, selector):
                return selector, pattern
    return selectors[0], None


def _arrays(config: Any, selector: str) -> list[ArrayEntry]:
    from axlearn.common import utils

    # FP8 layers refuse to be built unless the backend is a GPU.
    backend = "gpu" if selector.startswith("gpu") else "cpu"
    with fake_devices.default_backend(backend):
        model = config.model.set(name="model").instantiate(parent=None)
        params = model.create_parameter_specs_recursively()
        learner = config.learner.set(name="learner").instantiate(parent=None)
        opt_state = learner.create_state_partition_specs(params)

    arrays = []
    for path, leaf in utils.flatten_items({"params": params, "opt_state": opt_state}):
        spec = compat.spec_entries(leaf.mesh_axes or ())
        host = getattr(leaf, "memory_kind", None) == HOST_MEMORY
        arrays.append(describe_array(path, leaf, spec=spec, host=host))
    return arrays


def _mesh(config: Any) -> AXLearnMesh:
    if not config.mesh_axis_names:  # the launcher's default
        return AXLearnMesh(axes=["data", "model"], sizes=[_FILL, 1], dcn=None)

    axes = list(config.mesh_axis_names)
    shape = config.mesh_shape
    if hasattr(shape, "ici_mesh_shape"):
        return AXLearnMesh(
            axes=axes, sizes=list(shape.ici_mesh_shape), dcn=list(shape.dcn_mesh_shape)
        )
    if shape:
        return AXLearnMesh(axes=axes, sizes=[int(size) for size in shape], dcn=None)

    sizes = [1 for _ in axes]
    sizes[0] = _FILL
    return AXLearnMesh(axes=axes, sizes=sizes, dcn=None)
