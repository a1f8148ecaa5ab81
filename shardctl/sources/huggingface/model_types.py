"""Each built-in `model_type`: transformers' defaults, and how it differs from the rest."""

from typing import Any, ClassVar, NamedTuple

from shardctl.maxtext.arch import Arch
from shardctl.sources.huggingface import deepseek, gemma, qwen
from shardctl.sources.huggingface.translator import WINDOW, Translator, UngroupedHeads, defaults


class Llama(Translator):
    block = "llama2"
    defaults = defaults(
        vocab=32000,
        hidden=4096,
        intermediate=11008,
        layers=32,
        heads=32,
        mlp_bias=False,
        attention_bias=False,
    )


class Mistral(Translator):
    block = "mistral"
    defaults = defaults(
        vocab=32000, hidden=4096, intermediate=14336, layers=32, heads=32, num_key_value_heads=8
    )


class Mixtral(Translator):
    block = "mixtral"
    defaults = Mistral.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}


class GptOss(Translator):
    block = "gpt_oss"
    attention_keys = WINDOW
    switches = ("attention_sink", "routed_bias", "mlp_bias")
    cycle_length = 2
    defaults = defaults(
        vocab=201088,
        hidden=2880,
        intermediate=2880,
        layers=36,
        heads=64,
        num_key_value_heads=8,
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        num_local_experts=128,
        num_experts_per_tok=4,
    )


class Llama4(Translator):
    block = "llama4"
    attention_keys: ClassVar = {"chunk_attn_window_size": "attention_chunk_size"}
    cycle_length = 4
    defaults = defaults(
        vocab=202048,
        hidden=5120,
        intermediate=8192,
        layers=48,
        heads=40,
        num_key_value_heads=8,
        head_dim=128,
        attention_bias=False,
        num_local_experts=16,
        num_experts_per_tok=1,
        attention_chunk_size=8192,
        intermediate_size_mlp=16384,
        interleave_moe_layer_step=1,
    )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"shared_experts": 1}

    def mlp_width(self) -> int:
        # Without cycles MaxText wants one width and transformers does not. `adjust` puts it back.
        if self.cycle() == 1:
            return self.expert_width()
        return self.config.size("intermediate_size_mlp")

    def adjust(self, arch: Arch) -> Arch:
        if self.cycle() == 1 and arch.mlp == arch.experts.width:
            arch = arch._replace(mlp=self.config.size("intermediate_size_mlp"))
        return super().adjust(arch)

    def sparse_layers(self) -> frozenset[int]:
        step = self.config.size("interleave_moe_layer_step")
        if self.config.value("moe_layers") is not None:
            return self.config.indices("moe_layers")
        return frozenset(range(step - 1, self.config.layers, step))


class Olmo3(Translator):
    block = "olmo3"
    attention_keys = WINDOW
    switches = ("use_qk_norm",)
    cycle_length = 4
    defaults = defaults(
        vocab=50304,
        hidden=4096,
        intermediate=11008,
        layers=32,
        heads=32,
        attention_bias=False,
        sliding_window=4096,
    )

    def adjust(self, arch: Arch) -> Arch:
        # MaxText would know this only from the name of one of its own models.
        attention = arch.attention._replace(qk_norm="all heads")
        return super().adjust(arch._replace(attention=attention))


class Phi3(Translator):
    block = "llama2"
    switches = ("fused_qkv", "fused_mlp")
    defaults = defaults(vocab=32064, hidden=3072, intermediate=8192, layers=32, heads=32)


class Gpt2(UngroupedHeads):
    block = "gpt3"
    switches = ("fused_qkv",)
    defaults = defaults(
        vocab=50257,
        hidden=768,
        intermediate=0,
        layers=12,
        heads=12,
        tie_word_embeddings=True,
        max_position_embeddings=1024,
    )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "mlp_activations": ["gelu"],
            "trainable_position_size": self.config.size("max_position_embeddings"),
        }

    def mlp_width(self) -> int:
        return self.config.size("n_inner", if_null=4 * self.config.size("hidden_size"))


MODEL_TYPES: dict[str, type[Translator]] = {
    "llama": Llama,
    "llama4_text": Llama4,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen.Qwen3Next,
    "qwen3_vl_text": qwen.Qwen3,
    "qwen3_vl_moe_text": qwen.Qwen3VlMoe,
    "qwen3_5_text": qwen.Qwen35,
    "qwen3_5_moe_text": qwen.Qwen35Moe,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "deepseek_v2": deepseek.DeepSeekV2,
    "deepseek_v3": deepseek.DeepSeekV3,
    "deepseek_v32": deepseek.DeepSeekV32,
    "kimi_k2": deepseek.DeepSeekV3,
    "glm_moe_dsa": deepseek.Glm5,
    "gpt_oss": GptOss,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "gpt2": Gpt2,
}


class Multimodal(NamedTuple):
    text: str  # the model type of its `text_config`
    is_tied: bool | None  # by default; None where the `text_config` decides


MULTIMODAL = {
    "llama4": Multimodal("llama4_text", is_tied=None),
    "gemma3": Multimodal("gemma3_text", is_tied=True),
    "gemma4": Multimodal("gemma4_text", is_tied=True),
    "qwen3_vl": Multimodal("qwen3_vl_text", is_tied=False),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", is_tied=False),
    "qwen3_5": Multimodal("qwen3_5_text", is_tied=False),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", is_tied=False),
    "kimi_k25": Multimodal("kimi_k2", is_tied=True),
}
