"""Qwen 3: Llama's layer, with norms on queries and keys."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import mlp, residual_if_explicit
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual_if_explicit(arch)
    yield from llama2.attention_half(arch)
    yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="qwen3",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION | {"use_qk_norm"},
    takes_muon=True,
    predicts_tokens=False,
    may_copy_offloads=False,
    is_calibrated=True,
    wide_adapters="crash",
)
