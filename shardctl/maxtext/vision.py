"""The vision towers, which stand beside the decoder under use_multimodal."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardctl.core import limits
from shardctl.core.arrays import Array, Arrays, Shape, under
from shardctl.core.diagnostics import ShardctlError
from shardctl.maxtext import keys
from shardctl.maxtext.arch import Arch, Attention
from shardctl.maxtext.blocks import dense, grouped_attention, layer_norm, mlp, norms, rms_norm
from shardctl.maxtext.settings import LIVE, Settings

_FLOAT32 = "float32"  # what Flax's own layers have, whatever weight_dtype says
# The starts of the names of the models that MaxText lets be multimodal.
_MULTIMODAL = (
    "gemma3-", "gemma4-26b", "gemma4-31b", "llama4-", "qwen3-vl-", "qwen3.5-", "weaver-", "default",
)  # fmt: skip


class _Tower(NamedTuple):
    settings: Settings
    decoder: Arch

    def size(self, name: str) -> int:
        return self.settings.integer(f"{name}_for_vit")

    @property
    def width(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> range:
        count = self.size("num_hidden_layers")
        at = self.settings.origin("use_multimodal")
        limits.require_within(count, limits.LAYERS, "layers", at)
        return range(count)

    @property
    def arch(self) -> Arch:
        """The decoder's blocks serve the tower too, with its sizes."""
        hidden = self.size("intermediate_size")
        return self.decoder._replace(embed=self.width, mlp=hidden, mlp_branches=2, mlp_bias=False)

    def attention(self, name: str, **traits: object) -> Arrays:
        heads = self.size("num_attention_heads")
        sizes = Attention(heads, heads, self.width // heads, fused=self.decoder.attention.fused)
        sizes = sizes._replace(unnamed=self.decoder.attention.unnamed, **traits)  # type: ignore[arg-type]
        return under(name, grouped_attention(self.arch, sizes))


def problems(settings: Settings) -> Iterator[ShardctlError]:
    block = settings.text("vision_encoder_block")
    name = settings.text("model_name")
    if not name.startswith(_MULTIMODAL) or not block:
        message = f"MaxText {keys.RELEASE} has no multimodal {name}"
        yield settings.error("use_multimodal", message, "turn use_multimodal off")
    elif block not in keys.VISION_TOWERS:
        message = f"vision_encoder_block={block} is not built in"
        yield settings.error("vision_encoder_block", message, LIVE)
    elif settings.text("vision_projector_type") != "default":
        message = "a vision projector of your own is not modelled"
        yield settings.error("vision_projector_type", message, LIVE)


def variables(settings: Settings, arch: Arch) -> Arrays:
    tower = _TOWERS[settings.text("vision_encoder_block")]
    return under("params/vision_encoder", tower(_Tower(settings, arch)))


def _plain(
    name: str, inputs: Shape, outputs: int, dtype: str = _FLOAT32, bias: bool = True
) -> Arrays:
    """With no logical names, so nothing splits it."""
    yield Array(f"{name}/kernel", (*inputs, outputs), dtype)
    if bias:
        yield Array(f"{name}/bias", (outputs,), dtype)


def _norm(name: str, width: int) -> Arrays:
    return layer_norm(name, width, _FLOAT32, names=None)


def _gemma3(tower: _Tower) -> Arrays:
    width = tower.width
    hidden = tower.size("intermediate_size")
    patch = tower.size("patch_size")
    encoder = "Gemma3VisionEncoderLayer_0"
    yield from _plain(f"{encoder}/embedding", (patch, patch, tower.size("num_channels")), width)
    if tower.settings.text("posemb_type_for_vit") == "learn":
        patches = (tower.size("image_size") // patch) ** 2
        yield Array(
            f"{encoder}/pos_embedding", (1, patches, width), tower.settings.text("dtype_mm")
        )
    for index in tower.layers:
        block = f"{encoder}/Transformer/encoderblock_{index}"
        yield from _norm(f"{block}/LayerNorm_0", width)
        yield from _norm(f"{block}/LayerNorm_1", width)
        attention = f"{block}/MultiHeadDotProductAttention_0"
        yield from tower.attention(attention, qkv_bias=True, out_bias=True)
        yield from _plain(f"{block}/MlpBlockViT_0/Dense_0", (width,), hidden)
        yield from _plain(f"{block}/MlpBlockViT_0/Dense_1", (hidden,), width)
    yield from _norm(f"{encoder}/Transformer/encoder_norm", width)
    projection = (width, tower.decoder.embed)
    yield Array("VisionEmbedder_0/mm_input_projection/w", projection, _FLOAT32)
    yield from rms_norm("VisionEmbedder_0/mm_soft_embedding_norm", width, tower.decoder.dtype)


def _gemma4(tower: _Tower) -> Arrays:
    arch = tower.arch._replace(fused_mlp=tower.decoder.fused_mlp)
    width = tower.width
    encoder = "Gemma4VisionEncoderLayer_0"
    pixels = tower.size("patch_size") ** 2 * tower.size("num_channels")
    entry = f"{encoder}/vision_entry"
    yield from _plain(f"{entry}/input_projection", (pixels,), width, arch.dtype, bias=False)
    positions = (tower.size("num_position_embeddings"), 2, width)
    yield Array(f"{entry}/pos_emb_param", positions, _FLOAT32)
    for index in tower.layers:
        layer = f"{encoder}/layer_{index}"
        names = ("pre_attention_norm", "post_attention_norm", "pre_ffw_norm", "post_ffw_norm")
        yield from under(layer, norms(arch, *names))
        yield from tower.attention(f"{layer}/attention", qk_norm="head")
        yield from under(f"{layer}/mlp", mlp(arch))
    for name in ("std_bias", "std_scale"):
        yield Array(f"{encoder}/{name}", (width,), arch.dtype, (None,))
    projection = "Gemma4VisionProjector_0/projection"
    yield from dense(projection, (width,), (tower.decoder.embed,), ("embed", "mlp"), arch.dtype)


def _llama4(tower: _Tower) -> Arrays:
    width = tower.width
    hidden = tower.size("intermediate_size")
    patch = tower.size("patch_size")
    model = "Llama4VisionModel_0"
    dtype = tower.settings.text("dtype_mm")
    pixels = patch**2 * tower.size("num_channels")
    unfolding = f"{model}/Llama4UnfoldConvolution_0/vit_unfold_linear"
    yield from _plain(unfolding, (pixels,), width, bias=False)
    yield Array(f"{model}/class_embedding", (width,), dtype)
    patches = (tower.size("tile_size") // patch) ** 2 + 1
    yield Array(f"{model}/positional_embedding_vlm", (patches, width), dtype)
    yield from _norm(f"{model}/layernorm_pre", width)
    yield from _norm(f"{model}/layernorm_post", width)
    for index in tower.layers:
        layer = f"{model}/Llama4VisionEncoder_0/layers_{index}"
        yield from _norm(f"{layer}/input_layer_norm", width)
        yield from _norm(f"{layer}/post_attention_layer_norm", width)
        yield from tower.attention(f"{layer}/self_attention_vision", qkv_bias=True, out_bias=True)
        yield from _plain(f"{layer}/Llama4VisionMLP_0/vit_encoder_layer_mlp_fc1", (width,), hidden)
        yield from _plain(f"{layer}/Llama4VisionMLP_0/vit_encoder_layer_mlp_fc2", (hidden,), width)

    shuffle = f"{model}/Llama4VisionPixelShuffleMLP_0/pixel_shuffle_mlp/vit_pixel_shuffle_mlp"
    between = tower.size("projector_input_dim")
    yield from _plain(f"{shuffle}_fc1", (hidden,), between, bias=False)
    yield from _plain(f"{shuffle}_fc2", (between,), tower.size("projector_output_dim"), bias=False)
    projector = "Llama4MultiModalProjector_0/vit_multi_modal_projector"
    yield from _plain(
        projector, (tower.size("vision_output_dim"),), tower.decoder.embed, bias=False
    )


def _qwen3(tower: _Tower, prefix: str) -> Arrays:
    width = tower.width
    hidden = tower.size("intermediate_size")
    encoder = f"{prefix}VisionEncoder_0"
    patch = tower.size("patch_size")
    window = (tower.size("temporal_patch_size"), patch, patch, tower.size("num_channels"))
    yield from _plain(f"{encoder}/patch_embed/proj", window, width)
    positions = (tower.size("num_position_embeddings"), width)
    yield Array(f"{encoder}/pos_embed_interpolate/pos_embed", positions, _FLOAT32)
    for index in tower.layers:
        block = f"{encoder}/blocks_{index}"
        yield from _norm(f"{block}/ln1", width)
        yield from _norm(f"{block}/ln2", width)
        yield from tower.attention(f"{block}/attn/attn", qkv_bias=True, out_bias=True)
        yield from _plain(f"{block}/mlp", (width,), hidden)
        yield from _plain(f"{block}/mlp_out", (hidden,), width)

    merged = width * tower.size("spatial_merge_size") ** 2

    def merger(name: str, normalized: int) -> Arrays:
        yield from _norm(f"{name}/ln_q", normalized)
        yield from _plain(f"{name}/mlp_0", (merged,), merged)
        yield from _plain(f"{name}/mlp_2", (merged,), tower.size("out_hidden_size"))

    for index in range(len(tower.settings.items("deepstack_visual_indexes_for_vit"))):
        yield from merger(f"{encoder}/merger_{index}", merged)
    yield from merger(f"{prefix}VisionProjector_0/merger", width)


_TOWERS: dict[str, Callable[[_Tower], Arrays]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,
    "qwen3_vl": lambda tower: _qwen3(tower, "Qwen3VL"),
    "qwen3_5": lambda tower: _qwen3(tower, "Qwen3_5Moe"),
}
