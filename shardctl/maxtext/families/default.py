"""MaxText's own layer, with attention and the MLP side by side."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import BATCH, EMBED, LENGTH, grouped_attention, mlp, norms, residual
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Uniform


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch, (BATCH, LENGTH, EMBED))
    yield from norms(arch, "pre_self_attention_norm")
    yield from under("self_attention", grouped_attention(arch, arch.attention))
    yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="default",
    layer=layer,
    stack=Uniform(),
    reads=GROUPED_ATTENTION | {"share_kv_projections"},
    takes_explicit_mode=False,
    is_calibrated=True,
)
