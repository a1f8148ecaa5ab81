"""Qwen3-Next: linear attention, with full attention at the end of each cycle."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import (
    delta_net,
    dense,
    gated_attention,
    mlp,
    residual_if_explicit,
    rms_norm,
    routed_experts,
)
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, LINEAR_ATTENTION, Family
from shardctl.maxtext.stacks import NestedCycles


def attention_half(arch: Arch, index: int) -> Arrays:
    yield from residual_if_explicit(arch)
    yield from rms_norm("input_layernorm", arch.embed, arch.dtype, names=())
    yield from rms_norm("post_attention_layernorm", arch.embed, arch.dtype, names=())
    ends_a_cycle = (index + 1) % arch.cycle == 0
    if ends_a_cycle:
        yield from under("attention/attention", gated_attention(arch, arch.attention))
    else:
        yield from under("attention", delta_net(arch))


def layer(arch: Arch, index: int) -> Arrays:
    yield from attention_half(arch, index)
    width = arch.experts.width
    yield from under("mlp/routed_experts", routed_experts(arch, width))
    if arch.experts.shared:
        yield from under("mlp/shared_expert", mlp(arch._replace(mlp=width)))
        yield from dense("mlp/shared_expert_gate", (arch.embed,), (1,), ("embed", None), arch.dtype)


FAMILY = Family(
    name="qwen3_next",
    layer=layer,
    stack=NestedCycles("layers"),
    reads=GROUPED_ATTENTION | LINEAR_ATTENTION | EXPERTS | {"use_qk_norm"},
    since="release 0.2.5",
    takes_muon=True,
    predicts_tokens=False,
    needs_layer_index=True,
    needs_expert_width=True,
    offloads_scanned_inputs=False,
    is_calibrated=True,
)
