"""The keys that earlier releases of MaxText had: when each went, and what took its place."""

from typing import NamedTuple


class Former(NamedTuple):
    gone: str  # the date; a release's name sorts after any date
    successor: str = ""
    is_the_same: bool = False  # only its name has changed


_TILES = "wi_tile_fwd_{0} and wo_tile_fwd_{0}"
_BUFFER_COUNTS = [
    f"{weight}_tile_{use}_buffer_count"
    for weight in ("wi", "wo")
    for use in ("fwd", "dlhs", "drhs")
]
_PAGED = [
    "max_pages_per_group",
    "tokens_per_page",
    "head_dim_alignment",
    "pages_per_compute_block",
    "num_pages",
]

FORMER_KEYS = {
    "enable_nnx": Former("release 0.2.7"),
    "pure_nnx": Former("release 0.2.7"),
    "pure_nnx_decoder": Former("release 0.2.7"),
    "tile_activation_dim": Former("2025-10-02", _TILES.format("embed_dim")),
    "tile_weight_dim": Former("2025-10-02", _TILES.format("mlp_dim")),
    "tile_batch_seq": Former("2025-11-19", _TILES.format("batch_seq")),
    "tile_embed_dim": Former("2025-11-19", _TILES.format("embed_dim")),
    "tile_mlp_dim": Former("2025-11-19", _TILES.format("mlp_dim")),
    "quantization_calibration_method": Former(
        "2025-11-19", "weight_quantization_calibration_method"
    ),
    "model_fsdp_ag_once": Former("2025-12-29"),
    "fsdp_shard_on_exp": Former("2026-01-05", "shard_exp_on_fsdp", is_the_same=True),
    "cosine_learning_rate_final_fraction": Former(
        "2026-01-20", "learning_rate_final_fraction", is_the_same=True
    ),
    "index_topk": Former("2026-03-20", "indexer_topk", is_the_same=True),
    "use_sparse_indexer": Former("2026-03-20", "use_indexer"),
    "sparse_indexer_loss": Former("2026-03-20", "indexer_sparse_training"),
    "expert_shard_attention_option": Former("2026-04-16", "context_sharding"),
    **dict.fromkeys(
        [*_BUFFER_COUNTS, "wi_combine_scopes", "wo_combine_scopes"], Former("2026-04-16")
    ),
    "dpo_beta": Former("2026-05-20", "dpo.dpo_beta"),
    "dpo_label_smoothing": Former("2026-05-20", "dpo.dpo_label_smoothing"),
    **dict.fromkeys(
        ["collect_stack_trace", "stack_trace_interval_seconds", "stack_trace_to_cloud"],
        Former("2026-05-21"),
    ),
    **dict.fromkeys([f"pagedattn_{name}" for name in _PAGED], Former("2026-05-28")),
    "ici_tensor_transpose_parallelism": Former("2026-07-06"),
    "dcn_tensor_transpose_parallelism": Former("2026-07-06"),
    "debug": Former("2026-07-22"),
    "use_te_comm_gemm_overlap": Former("2026-08-12", "te_comm_gemm_overlap"),
}
