"""Qwen 3.5: the attention of Qwen3-Next, with or without experts."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import mlp
from shardctl.maxtext.families import qwen3_next
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, LINEAR_ATTENTION, Family
from shardctl.maxtext.stacks import NestedCycles


def layer(arch: Arch, index: int) -> Arrays:
    if arch.experts.number > 1:
        yield from qwen3_next.layer(arch, index)
    else:
        yield from qwen3_next.attention_half(arch, index)
        yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="qwen3_5",
    layer=layer,
    stack=NestedCycles("layers"),
    reads=GROUPED_ATTENTION | LINEAR_ATTENTION | EXPERTS | {"use_qk_norm"},
    since="release 0.2.7",
    predicts_tokens=False,
    needs_layer_index=True,
    offloads_scanned_inputs=False,
)
