"""The settings that may make a launch agree with a checkpoint. They are tried before use."""

import re
from collections.abc import Mapping

from shardctl.core.checkpoint import Cause, Pairing
from shardctl.maxtext import presets
from shardctl.maxtext.settings import Settings

_EMBEDDING = "params/token_embedder/embedding"
_SIZES = {
    "vocab": "vocab_size",
    "embed": "base_emb_dim",
    "norm": "base_emb_dim",
    "mlp": "base_mlp_dim",
    "mlp_moe": "base_moe_mlp_dim",
    "q_heads": "base_num_query_heads",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "kv": "head_dim",
    "kv_head_dim": "head_dim",
    "exp": "num_experts",
}
# A part of a path, the key that decides whether it is there, and its values with and without.
_PARTS = [
    (r"/logits_dense/", "logits_via_embedding", "false", "true"),
    (r"/qkv_proj/", "fused_qkv", "true", "false"),
    (r"/mlp/wi/", "fused_mlp", "true", "false"),
    (r"/mtp_block/", "mtp_num_layers", "1", "0"),
    (r"/query_norm/", "use_qk_norm", "true", "false"),
    (r"/query/bias$", "attention_bias", "true", "false"),
    (r"/gate/bias$", "routed_bias", "true", "false"),
]


def for_cause(cause: Cause, settings: Settings) -> Mapping[str, str]:
    guessed = _guessed(cause)
    if settings.model_sets_any(guessed) and not settings.flag("override_model_config"):
        guessed["override_model_config"] = "true"
    return guessed


def _guessed(cause: Cause) -> dict[str, str]:
    if cause.kind in ("stacked", "unstacked"):
        return {"scan_layers": str(cause.kind == "stacked").lower()}
    if cause.kind == "order":
        return {"param_scan_axis": str(cause.stored)}
    if cause.kind == "layers":
        return {"base_num_decoder_layers": str(cause.stored)}
    if cause.kind == "size":
        return {_SIZES[cause.name]: str(cause.stored)} if cause.name in _SIZES else {}

    guessed = {}
    for pattern, key, having, lacking in _PARTS:
        if any(re.search(pattern, path) for path in cause.paths):
            guessed[key] = lacking if cause.kind == "missing" else having
    return guessed


def models_like(pairing: Pairing, settings: Settings) -> list[Mapping[str, str]]:
    """The presets that have the checkpoint's embedding."""
    stored = pairing.offered.get(_EMBEDDING)
    if stored is None:
        return []
    found: list[Mapping[str, str]] = []
    for name in presets.built_in():
        model = presets.model(name)
        shape = (model.get("vocab_size"), model.get("base_emb_dim"))
        if shape == stored.shape and name != settings.text("model_name"):
            found.append({"model_name": name})
    return found
