"""OLMo 3, whose norms come after the attention and after the MLP."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import grouped_attention, mlp, norms, residual
from shardctl.maxtext.family import GROUPED_ATTENTION, Family
from shardctl.maxtext.stacks import Cycles


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    in_float32 = arch._replace(dtype="float32")
    yield from norms(in_float32, "post_self_attention_layer_norm", "post_mlp_layer_norm")
    yield from under("attention", grouped_attention(arch, arch.attention))
    yield from under("mlp", mlp(arch))


FAMILY = Family(
    name="olmo3",
    layer=layer,
    stack=Cycles(),
    reads=GROUPED_ATTENTION | {"attention_bias", "use_qk_norm"},
    needs_layer_index=True,
    window="sliding",
    takes_explicit_mode=False,
    is_calibrated=True,
)
