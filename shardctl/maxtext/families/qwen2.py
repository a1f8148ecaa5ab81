"""Qwen 2 and 2.5: Llama's layer, with biases on queries, keys and values."""

from shardctl.maxtext.arch import Arch
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.settings import Settings
from shardctl.maxtext.stacks import Uniform


def _adjust(arch: Arch, settings: Settings) -> Arch:
    return arch._replace(attention=arch.attention._replace(out_bias=False))


FAMILY = Family(
    name="qwen2",
    layer=llama2.layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION | {"attention_bias", "use_qk_norm"},
    adjust=_adjust,
    predicts_tokens=False,
    is_calibrated=True,
)
