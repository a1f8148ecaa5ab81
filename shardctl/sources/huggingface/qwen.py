"""Qwen, from 2 to 3.5."""

from typing import Any

from shardctl.sources.huggingface.translator import Translator, defaults

_LINEAR = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_HYBRID = {"head_dim": 256, "attention_bias": False, "full_attention_interval": 4, **_LINEAR}


class Qwen2(Translator):
    block = "qwen2"
    switches = ("attention_bias",)
    defaults = defaults(
        vocab=151936, hidden=4096, intermediate=22016, layers=32, heads=32, num_key_value_heads=32
    )


class Qwen3(Translator):
    block = "qwen3"
    switches = ("use_qk_norm",)
    defaults = Qwen2.defaults | {"head_dim": 128, "attention_bias": False}


class Qwen3Moe(Translator):
    block = "qwen3_moe"
    switches = ("use_qk_norm",)
    defaults = defaults(
        vocab=151936,
        hidden=2048,
        intermediate=6144,
        layers=24,
        heads=32,
        num_key_value_heads=4,
        num_local_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        decoder_sparse_step=1,
        attention_bias=False,
    )

    def sparse_layers(self) -> frozenset[int]:
        step = self.config.size("decoder_sparse_step")
        every_step = frozenset(range(step - 1, self.config.layers, step))
        return every_step - self.config.indices("mlp_only_layers")


class Qwen3VlMoe(Qwen3Moe):
    defaults = Qwen3Moe.defaults | {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    }


class Qwen35(Translator):
    """Linear attention, with full attention at the end of each cycle."""

    block = "qwen3_5"
    defaults = defaults(
        vocab=248320,
        hidden=4096,
        intermediate=12288,
        layers=32,
        heads=16,
        num_key_value_heads=4,
        **_HYBRID,
    )

    def settings(self) -> dict[str, Any]:
        if self.config.flag("attention_bias"):
            raise self.config.not_built_in("attention_bias", "biases beside linear attention")
        settings = super().settings()
        for key in _LINEAR:
            settings[key.replace("linear", "gdn")] = self.config.size(key)
        if self.config.layers % self.cycle():
            settings["scan_layers"] = False
        return settings

    def cycle(self) -> int:
        layers = self.config.layers
        full = self.config.layers_of_kind("layer_types", "full_attention")
        if full is None:
            return self.config.size("full_attention_interval")
        cycle = min(full, default=layers) + 1
        if full != frozenset(range(cycle - 1, layers, cycle)):
            raise self.config.not_built_in("layer_types", "full attention at uneven intervals")
        return cycle


class Qwen35Moe(Qwen35):
    defaults = defaults(
        vocab=248320,
        hidden=2048,
        intermediate=0,
        layers=40,
        heads=16,
        num_key_value_heads=2,
        num_local_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        **_HYBRID,
    )

    def settings(self) -> dict[str, Any]:
        key = "shared_expert_intermediate_size"
        if self.config.size(key) != self.expert_width():
            raise self.config.not_built_in(key, "a shared expert of another width than the rest")
        return super().settings() | {"shared_experts": 1}

    def mlp_width(self) -> int:
        return self.expert_width()


class Qwen3Next(Qwen35Moe):
    block = "qwen3_next"
    defaults = Qwen35Moe.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "decoder_sparse_step": 1,
    }

    def settings(self) -> dict[str, Any]:
        if self.config.size("decoder_sparse_step") > 1:
            raise self.config.not_built_in("decoder_sparse_step", "layers without experts")
        if self.config.indices("mlp_only_layers"):
            raise self.config.not_built_in("mlp_only_layers", "layers without experts")
        return super().settings()
