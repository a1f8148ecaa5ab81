"""The batch of a step, and its arrays: the input, one layer of each kind, and the loss."""

from typing import NamedTuple

from shardctl.core.arrays import BATCH as BATCH_PATH
from shardctl.core.arrays import Array, Arrays, Role, under
from shardctl.io import fields
from shardctl.maxtext.arch import Arch, Tokens
from shardctl.maxtext.blocks import (
    BATCH,
    EMBED,
    LENGTH,
    SHARD_MAP,
    activation,
    per_token,
)
from shardctl.maxtext.family import Family
from shardctl.maxtext.settings import Settings


class Batch(NamedTuple):
    per_device: float
    length: int
    accumulation: int
    loaded: int  # the rows of the step's input
    micro: int  # of one forward pass, which the step cuts out of them
    microbatches: int  # that a pipeline cuts those into; 1 without one

    @property
    def rows(self) -> int:
        """What one layer sees."""
        return self.micro // self.microbatches


def derive_batch(settings: Settings, arch: Arch, devices: int) -> Batch:
    per_device = settings.number("per_device_batch_size")
    accumulation = settings.integer("gradient_accumulation_steps")
    expansion = settings.factor("expansion_factor_real_data") or 1
    # A device loads at least one row, even where it trains on less.
    if per_device < 1:
        loaded = int(devices * expansion * accumulation)
    else:
        loaded = int(devices * per_device * expansion) * accumulation
    return Batch(
        per_device=per_device,
        length=settings.integer("max_target_length"),
        accumulation=accumulation,
        loaded=loaded,
        micro=min(int(devices * per_device), loaded // accumulation),
        microbatches=_microbatches(settings, arch),
    )


def _microbatches(settings: Settings, arch: Arch) -> int:
    if arch.pipeline is None:
        return 1
    key = "num_pipeline_microbatches"
    if settings.integer(key, least=-1) != -1:
        return settings.integer(key)
    if settings.flag("pipeline_delay_activation_forwarding"):
        return 2 * arch.pipeline.stages
    return arch.pipeline.stages


_LOSS_BATCH = "activation_embed_and_logits_batch"
_VOCAB = "activation_vocab"


def step_arrays(
    settings: Settings, family: Family, arch: Arch, batch: Batch, tokens: Tokens
) -> Arrays:
    yield _input(settings, batch)
    arch = arch._replace(tokens=tokens)
    if arch.pipeline:
        shape = (arch.pipeline.stages, tokens.rows, tokens.length, arch.embed)
        names = ("activation_stage", BATCH, LENGTH, EMBED)
        yield from activation(arch, "pipeline/buffer", shape, names, SHARD_MAP)
    for kind, arrays in family.stack.kinds(arch, family.layer).items():
        yield from under(kind, (array for array in arrays if array.is_step_array))
    yield from _loss(settings, arch._replace(tokens=tokens._replace(rows=batch.micro)), batch)


def _input(settings: Settings, batch: Batch) -> Array:
    key = "input_data_sharding_logical_axes"
    names = fields.logical_names(settings.items(key), settings.origin(key))
    shape = (batch.loaded, batch.length)
    return Array(BATCH_PATH, shape, "int32", names, role=Role.INPUT, must_divide="jit")


def _loss(settings: Settings, arch: Arch, batch: Batch) -> Arrays:
    """In auto mode whole logits are left to the compiler, unless something else reads them."""
    assert arch.tokens is not None
    vocab = (arch.vocab,)
    tiles = settings.integer("num_vocab_tiling")
    if tiles > 1:
        shape = (batch.micro * batch.length // tiles, arch.vocab)
        tile_names = (f"{_LOSS_BATCH}_sequence", _VOCAB)
        yield from activation(arch, "tile/logits", shape, tile_names, dtype="float32")
    elif settings.flag("lm_head_fsdp_as_vocab_tp"):
        names = (f"{_LOSS_BATCH}_no_fsdp", LENGTH, f"{_VOCAB}_fsdp")
        yield from per_token(arch, "logits", vocab, names, dtype="float32")
    elif arch.tokens.is_explicit or arch.predicted_tokens:
        yield from per_token(arch, "logits", vocab, (_LOSS_BATCH, LENGTH, _VOCAB), dtype="float32")
    yield from per_token(arch, "loss", (), (_LOSS_BATCH, LENGTH), dtype="float32")
