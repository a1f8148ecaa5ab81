"""Translates a Hugging Face config into MaxText's settings. Each model type is a subclass."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext.arch import Arch

_OTHER_SPELLINGS = {
    "num_local_experts": ["num_experts", "n_routed_experts"],
    "hidden_size": ["n_embd"],
    "num_hidden_layers": ["n_layer"],
    "num_attention_heads": ["n_head"],
    "max_position_embeddings": ["n_positions"],
}

WINDOW = {"sliding_window_size": "sliding_window"}


class Config:
    """A config.json, read key by key with its model type's defaults."""

    def __init__(self, table: Table, defaults: Mapping[str, Any]) -> None:
        self.table = table
        self.defaults = defaults

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    def value(self, key: str) -> Any:
        """Null is not absent: only an absent key takes the default."""
        for spelling in (key, *_OTHER_SPELLINGS.get(key, [])):
            if spelling in self.table:
                return self.table[spelling]
        return self.defaults.get(key)

    def size(self, key: str, if_null: int | None = None, least: int = 1) -> int:
        value = self.value(key)
        number = if_null if value is None else fields.whole_number(value)
        if number is None or number < least:
            raise ShardctlError(
                f"{key} must be a whole number, not {fields.shown(value)}",
                at=self.table.origin(key),
                help="correct it, or leave it out for the default",
            )
        return number

    def amount(self, key: str) -> float:
        """A number for which null means none of it, and gives 0."""
        value = self.value(key) or 0
        if type(value) not in (int, float) or value < 0:
            at = self.table.origin(key)
            raise fields.expected(f"a number or null for {key}", value, at, f'"{key}": 50')
        amount: float = value
        return amount

    def flag(self, key: str) -> bool:
        """A switch counts only in a model type that has a default for it."""
        if key not in self.defaults:
            return False
        value = self.value(key)
        if value not in (None, True, False):
            at = self.table.origin(key)
            raise fields.expected(f"true or false for {key}", value, at, f'"{key}": true')
        return bool(value)

    def indices(self, key: str) -> frozenset[int]:
        at = self.table.origin(key)
        written = self.value(key) or []
        if not isinstance(written, list):
            raise fields.expected(f"a list for {key}", written, at, "[0, 1]")
        return frozenset(fields.shape([index], at)[0] for index in written)

    def layers_of_kind(self, key: str, kind: str) -> frozenset[int] | None:
        """Find these layers in a list that names each layer's kind. None if there is no list."""
        written = self.value(key)
        if written is None:
            return None
        if not isinstance(written, list) or len(written) != self.layers:
            raise ShardctlError(
                f"{key} must be a list with one entry for each of the {self.layers} layers",
                at=self.table.origin(key),
                help="correct it, or leave it out for the default",
            )
        return frozenset(index for index, entry in enumerate(written) if entry == kind)

    def not_built_in(self, key: str, what: str) -> ShardctlError:
        return ShardctlError(
            f"{key} asks for {what}, which MaxText does not build",
            at=self.table.origin(key),
            help="give the model's code as file.py:NAME",
        )


def defaults(
    vocab: int, hidden: int, intermediate: int, layers: int, heads: int, **others: Any
) -> dict[str, Any]:
    """Spell a model type's defaults with transformers' keys."""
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
        """Change the architecture where MaxText has no setting for what the config says."""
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
        """The layers in one cycle, shortened where the model is no whole number of cycles."""
        return math.gcd(self.cycle_length, self.config.layers)

    def sparse_layers(self) -> frozenset[int] | None:
        """The MoE layers, in a model type that lets the config choose them."""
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
