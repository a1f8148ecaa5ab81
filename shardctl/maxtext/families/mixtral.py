"""Mixtral: Llama's attention, and experts in every layer."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import residual, routed_experts
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    yield from llama2.attention_half(arch)
    yield from under("MoeBlock_0", routed_experts(arch, arch.mlp))


FAMILY = Family(
    name="mixtral",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION | EXPERTS,
    is_calibrated=True,
    takes_cache_order=True,
)
