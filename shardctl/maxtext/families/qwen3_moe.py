"""Qwen 3 with experts."""

from collections.abc import Iterator

from shardctl.core.arrays import Arrays, under
from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import mlp, residual_if_explicit, routed_experts
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, Family
from shardctl.maxtext.settings import Settings
from shardctl.maxtext.stacks import Uniform


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual_if_explicit(arch)
    yield from llama2.attention_half(arch)
    if index in arch.experts.layers:
        yield from under("moe_block", routed_experts(arch, arch.experts.width))
    else:  # only a Hugging Face config can ask for this
        yield from under("mlp", mlp(arch))


def _problems(arch: Arch, settings: Settings) -> Iterator[Diagnostic]:
    is_set_apart = settings.holder("base_mlp_dim") is not settings.holder("base_moe_mlp_dim")
    if is_set_apart and arch.mlp != arch.experts.width:
        message = "MaxText ignores base_mlp_dim in a qwen3_moe model"
        yield settings.warning("base_mlp_dim", message, "its width is base_moe_mlp_dim")


FAMILY = Family(
    name="qwen3_moe",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION | EXPERTS | {"use_qk_norm"},
    problems=_problems,
    takes_muon=True,
    predicts_tokens=False,
    needs_expert_width=True,
    has_two_mlp_widths=True,
    is_calibrated=True,
    wide_adapters="crash",
)
