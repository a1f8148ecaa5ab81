"""Gemma 4: its global layers have sizes of their own, and it may have experts."""

from collections.abc import Iterator

from shardctl.core.arrays import Array, Arrays, under
from shardctl.core.diagnostics import ShardctlError
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import mlp, norms, routed_and_shared_experts
from shardctl.maxtext.families import gemma, gemma3
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, POST_NORMS, Family
from shardctl.maxtext.settings import Settings
from shardctl.maxtext.stacks import NestedCycles

_OWN_KEYS = {
    "use_qk_norm",
    "share_kv_projections",
    "v_norm_with_scale",
    "global_head_dim",
    "global_num_kv_heads",
}


def layer(arch: Arch, index: int) -> Arrays:
    sizes = arch.attention
    if arch.global_attention and (index + 1) % gemma3.CYCLE == 0:
        sizes = arch.global_attention
    yield from gemma.attention_half(arch, sizes)
    if arch.experts.number > 1:
        yield from under("mlp", _experts(arch))
    else:
        yield from under("mlp", mlp(arch))
    yield Array("layer_scalar", (1,), arch.dtype, (None,), trainable=arch.trains_layer_scalar)


def _experts(arch: Arch) -> Arrays:
    yield from under("moe_block", routed_and_shared_experts(arch, arch.mlp))
    per_expert = (arch.experts.number,)
    yield Array("moe_block/MoeBlock_0/per_expert_scale", per_expert, arch.dtype, ("exp",))
    yield Array("pre_forward_scale_2", (arch.embed,), arch.dtype, ("norm",))
    yield from norms(
        arch,
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
    )


def _adjust(arch: Arch, settings: Settings) -> Arch:
    sizes = gemma3.force_qk_norm(arch, settings).attention
    sizes = sizes._replace(value_norm=settings.flag("v_norm_with_scale"))
    return arch._replace(
        attention=sizes._replace(key_is_value=False),  # only the global layers share them
        global_attention=sizes._replace(
            kv_heads=settings.integer("global_num_kv_heads", least=0) or sizes.kv_heads,
            head_dim=settings.integer("global_head_dim", least=0) or sizes.head_dim,
        ),
    )


def _problems(arch: Arch, settings: Settings) -> Iterator[ShardctlError]:
    sizes = arch.global_attention
    has_global_layer = arch.layers >= gemma3.CYCLE or (arch.scan and arch.pipeline)
    if sizes and has_global_layer and sizes.heads % sizes.kv_heads:
        message = f"{sizes.heads} query heads cannot be grouped over {sizes.kv_heads} KV heads"
        advice = "make global_num_kv_heads divide base_num_query_heads"
        yield settings.error("global_num_kv_heads", message, advice)


FAMILY = Family(
    name="gemma4",
    layer=layer,
    stack=NestedCycles("scanned_blocks", length=gemma3.CYCLE),
    reads=GROUPED_ATTENTION | EXPERTS | POST_NORMS | _OWN_KEYS,
    takes_soft_cap=True,
    since="2026-07-29",
    adjust=_adjust,
    problems=_problems,
    has_two_mlp_widths=True,
    window="sliding",
    is_calibrated=True,
)
