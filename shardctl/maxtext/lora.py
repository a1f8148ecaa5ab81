"""LoRA. Its adapters are made once the model is loaded, so MaxText's own train state lacks them."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardctl.core.arrays import PARAMS, Array
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.request import Job
from shardctl.core.wording import nbytes, quantity, size
from shardctl.io import fields
from shardctl.maxtext import jobs, keys
from shardctl.maxtext.settings import Settings

_LAYERS = r"layers(?:_[0-9]+|/[0-9]+)?/"  # what MaxText makes of `layers/` in its own patterns
_MOMENTS = {"sgd": 0, "muon": 1}  # the others have two


class Adapters(NamedTuple):
    values: int
    bytes: int  # on every device, since nothing splits them; with their moments and gradients


def is_applied(settings: Settings, job: Job) -> bool:
    return settings.flag("lora.enable_lora") and jobs.TRAITS[job].lora == "applied"


def widens_scan_carry(settings: Settings) -> bool:
    """Adapters have the weights' dtype, and their result is not cast to that of the activations."""
    dtype = settings.text("dtype")
    return settings.flag("scan_layers") and dtype not in ("float32", settings.text("weight_dtype"))


def freezes_weights(settings: Settings, job: Job) -> bool:
    return settings.flag("lora.enable_lora") and jobs.TRAITS[job].lora != "ignored"


def problems(settings: Settings, job: Job) -> Iterator[ShardctlError]:
    if is_applied(settings, job) and settings.text("lora.lora_weight_qtype"):
        message = "QLoRA's quantized weights are not modelled"
        advice = "leave it out, to see them unquantized"
        yield settings.error("lora.lora_weight_qtype", message, advice)


def adapted(arrays: Iterable[Array], settings: Settings) -> Iterator[tuple[Array, str]]:
    """Each kernel that gets adapters, with its module."""
    pattern = _pattern(settings)
    for array in arrays:
        module, _, name = array.path.removeprefix(PARAMS).rpartition("/")
        if array.is_parameter and name == "kernel" and pattern.fullmatch(module):
            yield array, module


def adapters(arrays: Iterable[Array], settings: Settings, dtype: str) -> Adapters:
    rank = settings.integer("lora.lora_rank", least=0)
    values = sum(rank * _sides(kernel, module) for kernel, module in adapted(arrays, settings))
    copies = 2 + _MOMENTS.get(settings.text("opt_type"), 2)
    accumulator = 0
    if settings.integer("gradient_accumulation_steps") > 1:
        accumulator = nbytes(values, "float32")
    return Adapters(values, copies * nbytes(values, dtype) + accumulator)


def notes(
    arrays: Iterable[Array], settings: Settings, job: Job, dtype: str
) -> Iterator[Diagnostic]:
    if not settings.flag("lora.enable_lora") or job in ("serve", "rl"):  # RL refuses the key
        return
    traits = jobs.TRAITS[job]
    if traits.lora != "applied":
        trained = "nothing" if traits.lora == "freezes" else "every weight"
        message = f"{traits.title} adds no LoRA adapters, so {trained} is trained"
        advice = "only train_sft (--job sft) applies LoRA"
        yield settings.warning("lora.enable_lora", message, advice)
        return
    found = adapters(arrays, settings, dtype)
    if found.values:
        message = (
            f"LoRA adds {quantity(found.values)} parameters, replicated; "
            f"with moments and gradients they take {size(found.bytes)}, "
            "which `check` and `plan` count"
        )
        yield Diagnostic.note(message)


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
