"""quantization=fp8 keeps scales beside each product of the decoder's layers."""

from collections.abc import Iterable
from typing import NamedTuple

from shardctl.core.arrays import Array, Arrays, Shape
from shardctl.maxtext.settings import Settings

WITH_HISTORIES = ("fp8", "nanoo_fp8", "fp8_gpu", "te_fp8_delayedscaling")
_HISTORY = 1024  # steps, of which it remembers the largest value
_UNQUANTIZED = ("logits_dense/kernel", "conv1d/kernel", "weights_proj/kernel")


class _Scheme(NamedTuple):
    """The folders that hold the scales: of a projection, and of a product of the experts."""

    projection: str
    experts: str


_SCHEMES = {
    "fp8": _Scheme("Fp8DirectDotGeneralOp_0", "/fp8_einsum"),
    "nanoo_fp8": _Scheme("NANOOFp8DotGeneralOp_0", ""),
}


def keeps_scales(settings: Settings) -> bool:
    return settings.text("quantization") in _SCHEMES and not settings.flag("use_qwix_quantization")


def with_scales(variables: Iterable[Array], settings: Settings) -> Arrays:
    scheme = _SCHEMES[settings.text("quantization")]
    products = ["wi_0", "wi_1", "wo"]
    if settings.factor("capacity_factor"):
        products += ["dispatch", "combine"]
    for array in variables:
        yield array
        if not array.path.startswith("params/decoder/") or array.path.endswith(_UNQUANTIZED):
            continue
        folder, _, name = array.path.rpartition("/")
        if name == "kernel":
            yield from _scales(f"{folder}/{scheme.projection}", _repeats(array))
        elif name == "wo":  # the routed experts have one each
            for product in products:
                path = f"{folder}/quant_einsums/{product}{scheme.experts}"
                yield from _scales(path, _repeats(array))


def _repeats(weight: Array) -> Shape:
    """The dimensions that scans and pipelines have added to a weight, the outermost first."""
    sizes = []
    for name, size in zip(weight.logical or (), weight.shape or (), strict=False):
        if isinstance(name, str) and ("layers" in name or name == "circular_repeats"):
            sizes.append(size)
    return tuple(sizes)


def _scales(folder: str, repeats: Shape) -> Arrays:
    for operand in ("input", "kernel", "output_grad"):
        yield Array(f"{folder}/{operand}_scale", (*repeats, 1), trainable=False)
        yield Array(f"{folder}/{operand}_amax_history", (*repeats, _HISTORY), trainable=False)
