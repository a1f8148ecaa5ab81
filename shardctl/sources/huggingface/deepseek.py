"""DeepSeek, and the models that took up its layers."""

from typing import Any, ClassVar

from shardctl.maxtext.arch import Arch
from shardctl.sources.huggingface.translator import UngroupedHeads, defaults

_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


class DeepSeekV2(UngroupedHeads):
    block = "deepseek"
    defaults = defaults(
        vocab=102400,
        hidden=4096,
        intermediate=11008,
        layers=32,
        heads=32,
        attention_bias=False,
        mlp_bias=False,
        num_local_experts=64,
        num_experts_per_tok=6,
        n_shared_experts=2,
        moe_intermediate_size=1407,
        first_k_dense_replace=0,
        **_LATENT,
    )

    def settings(self) -> dict[str, Any]:
        config = self.config
        settings = super().settings()
        for key in _LATENT:
            settings[key] = config.size(key, if_null=0, least=0)
        settings["attention_type"] = "mla"
        settings["shared_experts"] = config.size("n_shared_experts", if_null=0, least=0)
        dense_layers = self.dense_layers()
        settings["first_num_dense_layers"] = dense_layers
        if dense_layers == 0:  # then no layer uses this width, and MaxText wants the two equal
            settings["base_mlp_dim"] = settings["base_moe_mlp_dim"]
        return settings

    def dense_layers(self) -> int:
        return min(self.config.size("first_k_dense_replace", least=0), self.config.layers)

    def adjust(self, arch: Arch) -> Arch:
        if arch.experts.router_bias:
            experts = arch.experts._replace(router_bias="buffer", router_buffer_dtype="float32")
            arch = arch._replace(experts=experts)
        return super().adjust(arch)


class DeepSeekV3(DeepSeekV2):
    switches: ClassVar[tuple[str, ...]] = ("routed_bias",)
    defaults = defaults(
        vocab=129280,
        hidden=7168,
        intermediate=18432,
        layers=61,
        heads=128,
        attention_bias=False,
        num_local_experts=256,
        num_experts_per_tok=8,
        n_shared_experts=1,
        moe_intermediate_size=2048,
        first_k_dense_replace=3,
        **_LATENT,
    )


class DeepSeekV32(DeepSeekV3):
    switches = ("routed_bias", "use_indexer")
    defaults = DeepSeekV3.defaults | {
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    }

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "attention": "dot_product",
            "indexer_n_heads": self.config.size("index_n_heads"),
            "indexer_head_dim": self.config.size("index_head_dim"),
            "indexer_topk": self.config.size("index_topk"),
        }

    def dense_layers(self) -> int:
        dense = self.config.layers_of_kind("mlp_layer_types", "dense")
        if dense is None:
            return super().dense_layers()
        if dense != frozenset(range(len(dense))):
            raise self.config.not_built_in("mlp_layer_types", "dense layers after experts")
        return len(dense)


class Glm5(DeepSeekV32):
    block = "glm5"
    defaults = DeepSeekV32.defaults | {
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    }

    def settings(self) -> dict[str, Any]:
        pattern = self._indexers()
        if "S" not in pattern:
            return super().settings()
        return super().settings() | {
            "use_index_share": True,
            "index_share_pattern": pattern,
            "scan_layers": False,  # a scan would keep an indexer in every layer
        }

    def _indexers(self) -> str:
        """For each layer F, where it has one of its own, or S, where it shares the last."""
        config = self.config
        own = config.layers_of_kind("indexer_types", "full")
        if own is None and isinstance(config.value("index_topk_pattern"), str):
            return str(config.value("index_topk_pattern"))
        if own is None:
            own = config.layers_of_kind("index_topk_pattern", "full")
        if own is None:
            step = max(config.size("index_topk_freq", least=0), 1)
            offset = config.size("index_skip_topk_offset", least=0)
            own = frozenset(range(offset)) | frozenset(range(offset - 1, config.layers, step))
        return "".join("F" if index in own else "S" for index in range(config.layers))
