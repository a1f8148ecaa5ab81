"""Weights that are stored in eight bits, each with a scale for every block of it."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatch

from shardctl.core.arrays import Array, Arrays
from shardctl.core.errors import ShardctlError
from shardctl.maxtext import keys
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.family import Family
from shardctl.maxtext.settings import LIVE, Settings

DTYPES = ("float8_e4m3fn", "float8_e5m2")
# With any of these in eight bits, the state has not been compared with MaxText's.
_KEPT_WIDE = (
    "token_embedder", "logits_dense", "norm", "gate", "shared_expert_gate", "conv1d", "in_proj_ba",
    "A_log", "dt_bias",
)  # fmt: skip
_OF_THE_EXPERTS = ("wi", "wi_0", "wi_1", "wo")


def are_used(settings: Settings) -> bool:
    return settings.text("weight_dtype") in DTYPES


def problems(settings: Settings) -> Iterator[ShardctlError]:
    if not are_used(settings):
        return
    modules = settings.items("unquantized_modules")
    is_as_compared = (
        settings.text("decoder_block") in keys.FP8_FAMILIES
        and sorted(map(str, modules)) == sorted(_KEPT_WIDE)
        and isinstance(settings.value("weight_block_size"), int)
        and not settings.flag("use_multimodal")
    )
    if not is_as_compared:
        message = "an fp8 weight_dtype is modelled only as the -fp8 presets of Qwen 3.5 have it"
        yield settings.error("weight_dtype", message, LIVE)


def in_eight_bits(family: Family, settings: Settings) -> Family:
    """The family, whose layers are built in the compute dtype and then narrowed."""
    dtype = settings.text("weight_dtype")
    block = settings.integer("weight_block_size")

    def layer(arch: Arch, index: int) -> Arrays:
        return _narrowed(family.layer(arch, index), dtype, block)

    return family._replace(layer=layer)


def _narrowed(arrays: Iterable[Array], dtype: str, block: int) -> Arrays:
    for array in arrays:
        module, _, name = array.path.rpartition("/")
        is_of_the_experts = name in _OF_THE_EXPERTS
        is_kept = any(fnmatch(module.rpartition("/")[2], pattern) for pattern in _KEPT_WIDE)
        if is_kept or not (name == "kernel" or is_of_the_experts):
            yield array
            continue
        yield array._replace(dtype=dtype)

        shape = [size if size < block else size // block for size in array.shape or ()]
        names = array.logical or ()
        if is_of_the_experts:
            shape[0] = (array.shape or ())[0]
        else:
            names = tuple(
                name if size > 1 else None for name, size in zip(names, shape, strict=True)
            )
        yield Array(f"{array.path}_scale", tuple(shape), "float32", names)
