"""DeepSeek V2 and V3, and Kimi K2: latent attention, a few dense layers, then experts."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch, Experts
from shardctl.maxtext.blocks import (
    latent_attention,
    mlp,
    norms,
    residual,
    routed_and_shared_experts,
)
from shardctl.maxtext.families import llama2
from shardctl.maxtext.family import EXPERTS, LATENT_ATTENTION, Family
from shardctl.maxtext.stacks import Kinds, Layer, Stack, copies, pipelined, unrolled


def layer(arch: Arch, index: int) -> Arrays:
    yield from residual(arch)
    yield from norms(arch, *llama2.NORMS)
    yield from under("self_attention", latent_attention(arch, index))
    if arch.experts == Experts():
        yield from under("mlp", mlp(arch))
    else:
        yield from under("DeepSeekMoeBlock_0", routed_and_shared_experts(arch, arch.experts.width))


def _dense(arch: Arch) -> Arch:
    return arch._replace(experts=Experts())


class DenseLayersFirst(Stack):
    """The dense layers are a stack of their own, which is never in a pipeline."""

    def arrays(self, arch: Arch, layer: Layer) -> Arrays:
        first_dense = arch.experts.first_dense
        if not arch.scan and not arch.pipeline:
            yield from unrolled(_dense(arch), "dense_layers", layer, range(first_dense))
            yield from unrolled(arch, "moe_layers", layer, range(first_dense, arch.layers))
            return
        yield from copies(arch, "dense_layers", first_dense, layer(_dense(arch), 0))
        sparse = list(layer(arch, 0))
        count = arch.layers - first_dense
        if arch.pipeline:
            yield from pipelined(arch, arch.pipeline, sparse)
            outside = count - arch.pipeline.layers
            yield from copies(arch, "moe_layers_outside_pipeline", outside, sparse, "moe_layers")
        else:
            yield from copies(arch, "moe_layers", count, sparse)

    def kinds(self, arch: Arch, layer: Layer) -> Kinds:
        dense = min(arch.experts.first_dense, arch.layers)
        return {
            "dense_layers": (dense, layer(_dense(arch), 0)),
            "moe_layers": (arch.layers - dense, layer(arch, 0)),
        }

    def layers_before_pipeline(self, arch: Arch) -> int:
        return arch.experts.first_dense


FAMILY = Family(
    name="deepseek",
    layer=layer,
    stack=DenseLayersFirst(),
    reads=LATENT_ATTENTION | EXPERTS,
    takes_soft_cap=True,
    takes_muon=True,
    needs_expert_width=True,
    may_copy_offloads=False,
    is_calibrated=True,
)
