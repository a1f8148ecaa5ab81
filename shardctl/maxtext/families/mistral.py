"""Mistral, which has Llama's arrays."""

from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform

FAMILY = Family(
    name="mistral",
    layer=llama2.layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION,
    is_calibrated=True,
    wide_adapters="crash",
    takes_cache_order=True,
)
