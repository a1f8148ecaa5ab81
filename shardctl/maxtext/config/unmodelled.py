"""The settings that no built-in family follows. A guess at them would be a wrong answer."""

from collections.abc import Iterator

from shardctl.core.errors import ShardctlError
from shardctl.maxtext import fp8, fp8_weights, keys
from shardctl.maxtext.settings import BOOLEANS, LIVE, Settings

_QUANTIZED_IN_FLIGHT = ("", "int8", "int4", "intmp")  # these keep no scales in the state
_SCALED_UNDER_QWIX = ("fp8_gpu", "fp8_nanoo", "serve_fp8_weight")


def unmodelled_settings(settings: Settings) -> Iterator[ShardctlError]:
    for key, unmodelled in keys.NOT_MODELLED.items():
        value = settings.value(key)
        if isinstance(value, str) and unmodelled.harmless is False:
            value = BOOLEANS.get(value.lower(), value)
        if key == "mhc_expansion_rate" and value == 0:
            continue  # how base.yml said "off" until February 2026
        if value not in (None, unmodelled.harmless):
            message = f"{key} brings {unmodelled.brings}, which is not modelled"
            yield settings.error(key, message, LIVE)

    quantization = settings.text("quantization")
    if fp8.keeps_scales(settings):
        if settings.value("unquantized_modules"):
            message = "unquantized_modules takes some of fp8's scales away, which is not modelled"
            yield settings.error("unquantized_modules", message, LIVE)
    elif _may_keep_scales(quantization, settings.flag("use_qwix_quantization")):
        message = f"quantization={quantization} may add scales, which are not modelled"
        yield settings.error("quantization", message, LIVE)
    if settings.flag("te_moe_block") and settings.flag("use_random_routing"):
        message = "te_moe_block with use_random_routing adds a key, which is not modelled"
        yield settings.error("te_moe_block", message, LIVE)
    kernel = settings.text("attention")
    if kernel.startswith("vllm"):
        message = f"attention={kernel} has vLLM's paged cache, which is not modelled"
        yield settings.error("attention", message, LIVE)
    yield from fp8_weights.problems(settings)


def _may_keep_scales(quantization: str, uses_qwix: bool) -> bool:
    if quantization in _QUANTIZED_IN_FLIGHT:
        return False
    return not uses_qwix or quantization in _SCALED_UNDER_QWIX
