"""LoRA. Its adapters are made once the model is loaded, so MaxText's own train state lacks them."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardctl.core.arrays import PARAMS, Array
from shardctl.core.errors import Note, ShardctlError
from shardctl.core.units import nbytes, quantity, size
from shardctl.files import fields
from shardctl.maxtext.config import keys
from shardctl.maxtext.config.settings import LIVE, Settings

_LAYERS = r"layers(?:_[0-9]+|/[0-9]+)?/"  # what MaxText makes of `layers/` in its own patterns
_MOMENTS = {"sgd": 0, "muon": 1}  # the others have two


class Adapters(NamedTuple):
    values: int
    bytes: int  # on every device, since nothing splits them; with their moments and gradients


def is_used(settings: Settings) -> bool:
    return settings.flag("lora.enable_lora")


def problems(settings: Settings) -> Iterator[ShardctlError]:
    if is_used(settings) and settings.text("lora.lora_weight_qtype"):
        message = "QLoRA's quantized weights are not modelled"
        yield settings.error("lora.lora_weight_qtype", message, LIVE)


def adapters(arrays: Iterable[Array], settings: Settings, dtype: str) -> Adapters:
    rank = settings.integer("lora.lora_rank", least=0)
    pattern = _pattern(settings)
    values = 0
    for array in arrays:
        module, _, name = array.path.removeprefix(PARAMS).rpartition("/")
        if array.is_parameter and name == "kernel" and pattern.fullmatch(module):
            values += rank * _sides(array, module)
    copies = 2 + _MOMENTS.get(settings.text("opt_type"), 2)
    return Adapters(values, copies * nbytes(values, dtype))


def note(found: Adapters, settings: Settings) -> Note:
    if not found.values:
        message = "LoRA adapts no weight of this model, so nothing would be trained"
        advice = "set lora.lora_rank, and lora.lora_module_path"
        return settings.warning("lora.enable_lora", message, advice)
    message = (
        f"LoRA adds {quantity(found.values)} parameters, whole on each device; "
        f"with moments and gradients they take {size(found.bytes)}, which `plan` counts"
    )
    return Note(message, level="note")


def _pattern(settings: Settings) -> re.Pattern[str]:
    key = "lora.lora_module_path"
    if settings.text(key):
        return fields.regex(settings.text(key), settings.origin(key))
    by_model = keys.read_data("configs")["lora"]
    name = settings.text("model_name").lower()
    start = next((start for start in by_model if name.startswith(start)), "default")
    return re.compile(by_model[start].replace("layers/", _LAYERS))


def _sides(kernel: Array, module: str) -> int:
    """Its inputs and its outputs, for all the layers that it stacks."""
    layers = 1
    sizes = []
    for index, length in enumerate(kernel.shape or ()):
        name = kernel.name_of(index)
        if "layers" in name or name == "circular_repeats":
            layers *= length
        else:
            sizes.append(length)
    inputs = len(sizes) - 1 if module.endswith("/out") else 1
    return layers * (math.prod(sizes[:inputs]) + math.prod(sizes[inputs:]))
