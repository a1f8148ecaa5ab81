"""Gemma, from 1 to 4."""

from typing import Any

from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext.arch import Arch
from shardctl.sources.huggingface.translator import WINDOW, Config, Translator, defaults

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "attention_bias": False}
_SINCE_GEMMA2 = defaults(
    vocab=256000,
    hidden=2304,
    intermediate=9216,
    layers=26,
    heads=8,
    num_key_value_heads=4,
    sliding_window=4096,
    **_GEMMA,
)
_POST_NORMS = ("use_post_attn_norm", "use_post_ffw_norm")
_PER_LAYER = {"head_dim", "num_key_value_heads"}
_CYCLE = 6


class Gemma(Translator):
    block = "gemma"
    defaults = defaults(
        vocab=256000,
        hidden=3072,
        intermediate=24576,
        layers=28,
        heads=16,
        num_key_value_heads=16,
        **_GEMMA,
    )


class Gemma2(Translator):
    """MaxText counts its layers in pairs, and transformers one by one."""

    block = "gemma2"
    attention_keys = WINDOW | {"attn_logits_soft_cap": "attn_logit_softcapping"}
    switches = _POST_NORMS
    defaults = _SINCE_GEMMA2 | {"attn_logit_softcapping": 50.0}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"base_num_decoder_layers": (self.config.layers + 1) // 2}

    def adjust(self, arch: Arch) -> Arch:
        layers = self.config.layers
        if 2 * arch.layers == layers + 1:
            if arch.pipeline:
                message = f"a pipeline needs gemma2's layers in pairs, and there are {layers}"
                raise ShardctlError(message)
            arch = arch._replace(layers=arch.layers - 1, unpaired_layer=True)
        return super().adjust(arch)

    def notes(self) -> list[Diagnostic]:
        layers = self.config.layers
        if layers % 2 == 0:
            return []
        message = (
            "MaxText builds gemma2 in pairs of layers, "
            f"so it could not train the last of these {layers}"
        )
        return [Diagnostic.note(message, self.config.table.origin("num_hidden_layers"))]


class Gemma3(Translator):
    block = "gemma3"
    attention_keys = Gemma2.attention_keys
    switches = _POST_NORMS
    defaults = _SINCE_GEMMA2 | {"vocab_size": 262208}


class Gemma4(Translator):
    """MaxText has one block that scans and may have experts, and one for all the rest."""

    block = "gemma4"
    attention_keys = WINDOW
    switches = _POST_NORMS
    defaults = _SINCE_GEMMA2 | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "attention_k_eq_v": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    }

    def settings(self) -> dict[str, Any]:
        config = self.config
        kv_heads, head_dim = self._global_heads()
        settings = super().settings() | {
            "global_num_kv_heads": kv_heads,
            "global_head_dim": head_dim,
            "v_norm_with_scale": False,
        }
        if not self._is_plain():
            return settings | self._small_block_settings()
        settings["share_kv_projections"] = config.flag("attention_k_eq_v")
        if config.flag("enable_moe_block"):
            settings["num_experts"] = config.size("num_experts", least=2)
            settings["num_experts_per_tok"] = config.size("top_k_experts")
            settings["base_moe_mlp_dim"] = config.size("moe_intermediate_size")
            settings["shared_experts"] = 1
        return settings

    def adjust(self, arch: Arch) -> Arch:
        arch = super().adjust(arch)._replace(trains_layer_scalar=False)
        assert arch.global_attention is not None
        global_attention = arch.global_attention._replace(
            qkv_bias=arch.attention.qkv_bias, out_bias=arch.attention.out_bias
        )
        if arch.small_gemma:
            small = arch.small_gemma._replace(global_layers=self._global_layers())
            arch = arch._replace(small_gemma=small)
            is_shared = self.config.flag("attention_k_eq_v")
            global_attention = global_attention._replace(key_is_value=is_shared)
        return arch._replace(global_attention=global_attention)

    def _small_block_settings(self) -> dict[str, Any]:
        config = self.config
        if config.flag("enable_moe_block"):
            what = "experts beside inputs per layer, shared keys or uneven cycles"
            raise config.not_built_in("enable_moe_block", what)
        if config.size("num_kv_shared_layers", least=0) >= config.layers:
            raise config.not_built_in("num_kv_shared_layers", "no layer with keys of its own")
        return {
            "decoder_block": "gemma4_small",
            "scan_layers": False,
            "hidden_size_per_layer_input": self._input_width(),
            "vocab_size_per_layer_input": config.size("vocab_size_per_layer_input"),
            "num_kv_shared_layers": config.size("num_kv_shared_layers", least=0),
            "use_double_wide_mlp": config.flag("use_double_wide_mlp"),
        }

    def _input_width(self) -> int:
        return self.config.size("hidden_size_per_layer_input", if_null=0, least=0)

    def _is_plain(self) -> bool:
        if self._input_width() or self.config.size("num_kv_shared_layers", least=0):
            return False
        return self._global_layers() == frozenset(range(_CYCLE - 1, self.config.layers, _CYCLE))

    def _global_layers(self) -> frozenset[int]:
        """The last layer is one, whatever the config says."""
        layers = self.config.layers
        written = self.config.layers_of_kind("layer_types", "full_attention")
        if written is None:
            written = frozenset(range(_CYCLE - 1, layers, _CYCLE))
        return written | {layers - 1}

    def _global_heads(self) -> tuple[int, int]:
        """A config that transformers has saved again has them layer by layer."""
        config = self.config
        if "per_layer_config" in config.table:
            own = self._global_overrides()
            kv_heads = own.size("num_key_value_heads", if_null=self.kv_heads())
            return kv_heads, own.size("head_dim", if_null=self.head_dim())
        kv_heads = self.kv_heads()
        if config.flag("attention_k_eq_v"):
            kv_heads = config.size("num_global_key_value_heads", if_null=kv_heads)
        return kv_heads, config.size("global_head_dim")

    def _global_overrides(self) -> Config:
        """Read `per_layer_config`, which must give the global layers alone the same sizes."""
        key = "per_layer_config"
        table = self.config.table
        written = table[key] or {}
        if not isinstance(written, dict):
            raise fields.expected(f"a mapping for {key}", written, table.origin(key), "{}")
        own: Any = next(iter(written.values()), {})
        numbers = {str(number).lstrip("0") or "0" for number in written}
        is_for_those = not written or numbers == set(map(str, self._global_layers()))
        is_alike = all(values == own for values in written.values())
        if not (is_for_those and is_alike and isinstance(own, dict) and set(own) <= _PER_LAYER):
            raise self.config.not_built_in(key, "layers of one kind that differ in size")
        return Config(Table(table.file, own), {})
