"""Llama 2 and 3, whose layer most other families start from."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import grouped_attention, mlp, norms, residual
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform

NORMS = ("pre_self_attention_layer_norm", "post_self_attention_layer_norm")


def attention_half(arch: Arch) -> Arrays:
    yield from norms(arch, *NORMS)
    yield from under("self_attention", grouped_attention(arch, arch.attention))


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    yield from attention_half(arch)
    yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="llama2",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION,
    takes_soft_cap=True,
    takes_muon=True,
    is_calibrated=True,
    wide_adapters="crash",
    takes_cache_order=True,
)
