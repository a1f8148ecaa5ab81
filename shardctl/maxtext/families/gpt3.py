"""GPT-3: layer norms, biases and learned positions."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import layer_norm, mlp, multi_head_attention, residual
from shardctl.maxtext.family import Family
from shardctl.maxtext.stacks import Uniform


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    yield from layer_norm("pre_self_attention_norm", arch.embed, "float32")
    yield from under("self_attention", multi_head_attention(arch, arch.attention))
    yield from layer_norm("mlp/mlp_layer_norm", arch.embed, arch.dtype)
    yield from under("mlp", mlp(arch._replace(mlp_bias=True)))


FAMILY = Family(
    name="gpt3",
    layer=layer,
    stack=Uniform(),
    reads=frozenset(),
    final_norm=layer_norm,
    has_rope=False,
    is_calibrated=True,
)
