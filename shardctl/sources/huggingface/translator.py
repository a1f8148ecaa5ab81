"""What the model types have in common on their way to MaxText's settings."""

import math
from typing import Any, ClassVar

from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.arch import Arch
from shardctl.sources.huggingface.config import Config

WINDOW = {"sliding_window_size": "sliding_window"}


def defaults(
    vocab: int, hidden: int, intermediate: int, layers: int, heads: int, **others: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "tie_word_embeddings": False,
        **others,
    }


class Translator:
    block: ClassVar[str]  # MaxText's decoder_block
    defaults: ClassVar[dict[str, Any]]  # transformers' own
    switches: ClassVar[tuple[str, ...]] = ()  # MaxText's keys that are always on
    cycle_length: ClassVar[int] = 1
    # MaxText's keys for the window and the soft cap, with those of the config.
    attention_keys: ClassVar[dict[str, str]] = {}

    def __init__(self, config: Config) -> None:
        self.config = config

    def settings(self) -> dict[str, Any]:
        config = self.config
        settings = dict.fromkeys(self.switches, True) | {
            "decoder_block": self.block,
            "base_emb_dim": config.size("hidden_size"),
            "base_num_query_heads": config.size("num_attention_heads"),
            "base_mlp_dim": self.mlp_width(),
            "base_num_kv_heads": self.kv_heads(),
            "base_num_decoder_layers": config.layers,
            "head_dim": self.head_dim(),
            "vocab_size": config.size("vocab_size"),
            "logits_via_embedding": config.flag("tie_word_embeddings"),
            "inhomogeneous_layer_cycle_interval": self.cycle(),
        }
        if "num_local_experts" in self.defaults:
            settings["base_moe_mlp_dim"] = self.expert_width()
            settings["num_experts"] = config.size("num_local_experts")
            settings["num_experts_per_tok"] = config.size("num_experts_per_tok", if_null=1)
        for key, theirs in self.attention_keys.items():
            settings[key] = config.amount(theirs)
        if not self._cycles_are_alike():
            settings["scan_layers"] = False
        return settings

    def adjust(self, arch: Arch) -> Arch:
        """For what MaxText has no key for."""
        if self.config.flag("attention_bias"):
            arch = arch._replace(attention=arch.attention._replace(qkv_bias=True, out_bias=True))
        sparse = self.sparse_layers()
        if sparse is not None:
            arch = arch._replace(experts=arch.experts._replace(layers=sparse))
        return arch._replace(mlp_bias=self.config.flag("mlp_bias"))

    def notes(self) -> list[Diagnostic]:
        return []

    def mlp_width(self) -> int:
        return self.config.size("intermediate_size")

    def expert_width(self) -> int:
        if "moe_intermediate_size" in self.defaults:
            return self.config.size("moe_intermediate_size")
        return self.config.size("intermediate_size")

    def kv_heads(self) -> int:
        heads = self.config.size("num_attention_heads")
        return self.config.size("num_key_value_heads", if_null=heads)

    def head_dim(self) -> int:
        return self.config.size("head_dim", if_null=self.width_per_head())

    def width_per_head(self) -> int:
        return self.config.size("hidden_size") // self.config.size("num_attention_heads")

    def cycle(self) -> int:
        """Shortened where the layers are no whole number of cycles."""
        return math.gcd(self.cycle_length, self.config.layers)

    def sparse_layers(self) -> frozenset[int] | None:
        """Those with experts, in a model type that lets the config choose them."""
        return None

    def _cycles_are_alike(self) -> bool:
        sparse = self.sparse_layers()
        if sparse is None:
            return True
        cycle = self.cycle()
        layers = range(self.config.layers)
        return all((index in sparse) == (index % cycle in sparse) for index in layers)


class UngroupedHeads(Translator):
    """The config's number of KV heads and its head size play no part."""

    def kv_heads(self) -> int:
        return self.config.size("num_attention_heads")

    def head_dim(self) -> int:
        return max(self.width_per_head(), 1)
