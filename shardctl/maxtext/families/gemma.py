"""The first Gemma, whose layer the later ones start from."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch, Attention
from shardctl.maxtext.blocks import grouped_attention, mlp, norms, residual
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform


def attention_half(arch: Arch, sizes: Attention) -> Arrays:
    yield from residual(arch)
    yield from norms(arch, "pre_self_attention_norm", "pre_ffw_norm")
    if arch.post_attention_norm:
        yield from norms(arch, "post_self_attention_norm")
    if arch.post_mlp_norm:
        yield from norms(arch, "post_ffw_norm")
    yield from under("self_attention", grouped_attention(arch, sizes))


def layer(arch: Arch, index: int) -> Arrays:
    yield from attention_half(arch, arch.attention)
    yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="gemma",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION,
    is_calibrated=True,
)
