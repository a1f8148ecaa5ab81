"""gpt-oss: sliding and full attention in turns, with sinks, and experts with biases."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import grouped_attention, norms, residual, routed_experts
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Cycles


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    yield from norms(arch._replace(dtype="float32"), *llama2.NORMS)
    yield from under("GptOssAttention", grouped_attention(arch, arch.attention))
    yield from under("GptOssMlp", routed_experts(arch, arch.mlp))


FAMILY = Family(
    name="gpt_oss",
    layer=layer,
    stack=Cycles(),
    reads=GROUPED_ATTENTION | EXPERTS | {"attention_bias"},
    takes_muon=True,
    needs_layer_index=True,
    is_calibrated=True,
    window="sliding",
    capacity_factor="refused if used",
)
