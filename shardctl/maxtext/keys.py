"""MaxText's keys: which it accepts, their defaults, and which of them shardctl follows."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson

_DATA = Path(__file__).parent / "data"


def read_data(name: str) -> Any:
    """One of the files that scripts/import_maxtext.py writes."""
    return orjson.loads((_DATA / f"{name}.json").read_bytes())


_KEYS = read_data("keys")
RELEASE: str = _KEYS["release"]
RULES = "logical_axis_rules"
DEFAULTS: dict[str, Any] = _KEYS["rl"] | _KEYS["other"] | _KEYS["base"]
OF_RL = frozenset(_KEYS["rl"])  # only its trainer's config has these
IN_BASE_CONFIG = frozenset([*_KEYS["base"], RULES])
ACCEPTED = frozenset([*_KEYS["other"], *_KEYS["base"], RULES])
NOT_IN_RL = frozenset(_KEYS["not_in_rl"])
RETIRED = frozenset(_KEYS["retired"])  # the base.yml of an earlier release still holds them

NETWORKS = ("ici", "dcn")


def parallelism_key(network: str, axis: str) -> str:
    """The key for an axis's size over `ici` or `dcn`."""
    word = {"stage": "pipeline", "model": "tensor"}.get(axis, axis)
    return f"{network}_{word}_parallelism"


@cache
def size_keys() -> list[str]:
    """The keys that give the size of one mesh axis, those of earlier releases too."""
    axes = [*DEFAULTS["mesh_axes"], "sequence", "tensor_transpose"]
    return [parallelism_key(network, axis) for network in NETWORKS for axis in axes]


def default(key: str) -> Any:
    if key not in DEFAULTS and key in size_keys():
        return 1
    return DEFAULTS.get(key)


# The keys that are read whatever the family. A family's record names those that it adds.
READ_FOR_ALL = frozenset(
    """
    model_name override_model_config

    compile_topology compile_topology_num_slices num_slices inference_benchmark_test custom_mesh
    mesh_axes ici_parallelism dcn_parallelism allow_split_physical_axes override_logical_axis_rules
    custom_mesh_and_rule dense_grad_reduce lm_head_fsdp_as_vocab_tp

    decoder_block weight_dtype global_parameter_scale base_emb_dim base_mlp_dim base_num_query_heads
    base_num_decoder_layers head_dim vocab_size mlp_activations logits_via_embedding
    trainable_position_size mtp_num_layers fused_mlp fused_qkv attention_type qk_norm_with_scale

    scan_layers param_scan_axis inhomogeneous_layer_cycle_interval num_layers_per_pipeline_stage
    num_pipeline_repeats pipeline_parallel_layers scan_layers_per_stage

    opt_type mu_dtype muon_include_routers trainable_parameters_mask skip_step_on_spikes
    skip_step_interval shard_optimizer_over_data optimizer_memory_host_offload
    parameter_memory_host_offload

    enable_diloco context_parallel_load_balance quantization use_qwix_quantization
    use_random_routing te_moe_block dtype grad_dtype per_device_batch_size max_target_length
    remat_policy gradient_accumulation_steps attention sparse_matmul num_vocab_tiling

    expansion_factor_real_data input_data_sharding_logical_axes sharding_tolerance shard_mode
    enable_rampup_batch_size per_device_batch_size_start per_device_batch_size_increment
    num_pipeline_microbatches pipeline_delay_activation_forwarding pipeline_fsdp_ag_per_repeat
    set_remat_policy_on_pipeline_iterations context_parallel_strategy context_sharding packing
    use_tokamax_splash sa_use_fused_bwd_kernel sa_block_q sa_block_kv sa_block_kv_compute
    sa_block_q_dkv sa_block_kv_dkv sa_block_kv_dkv_compute sa_block_q_dq sa_block_kv_dq
    capacity_factor use_ring_of_experts use_ragged_sort num_moe_token_chunks
    sliding_window_size chunk_attn_window_size max_segments_per_seq attn_logits_soft_cap

    load_parameters_path load_full_state_path enable_checkpointing

    use_multimodal vision_encoder_block use_dpo model_call_mode weight_block_size
    max_prefill_predict_length quantize_kvcache
    """.split()  # noqa: SIM905
)

REMAT_POLICIES = [
    "full",
    "custom",
    "minimal_offloaded",
    "qkv_proj_offloaded",
    "save_out_proj",
    "save_qkv_proj",
    "save_dot_except_mlp",
    "save_dot_except_mlpwi",
    "save_dot_with_context_except_mlp",
    "minimal",
    "minimal_flash",
    "minimal_with_context",
    "minimal_with_quantization",
    "minimal_with_context_and_quantization",
]

# The tensors that remat_policy=custom keeps, offloads or recomputes, each by a key of its own.
REMAT_TENSORS = (
    "decoder_layer_input", "query_proj", "key_proj", "value_proj", "qkv_proj", "query_wa_proj",
    "kv_wa_proj", "mla_q", "mla_kv", "context", "attention_out", "out_proj", "mlpwi", "mlpwi_0",
    "mlpwi_1", "mlpwo", "moe_x_sorted", "moe_mlpwi_0", "moe_mlpwi_1", "moe_mlpwo",
)  # fmt: skip
REMAT_PLACES = ("remat", "device", "offload")

WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
FP8_FAMILIES = ("qwen3_5",)  # whose weights may be stored in eight bits
VISION_TOWERS = ("gemma3", "gemma4", "llama4", "qwen3_vl", "qwen3_5")


class Unmodelled(NamedTuple):
    """A key that changes the state in a way that no built-in family follows."""

    harmless: Any
    brings: str  # what any other value adds


NOT_MODELLED = {
    "use_audio": Unmodelled(False, "an audio encoder"),
    "audio_decoder_block": Unmodelled("", "an audio decoder"),
    "use_m3_model": Unmodelled(False, "another implementation of the model"),
    "use_lineage": Unmodelled(False, "another implementation of the model"),
    "fp8_moe": Unmodelled(False, "fp8 scales"),
    "checkpoint_is_quantized": Unmodelled(False, "quantized weights"),
    "weight_sparsity_n": Unmodelled(0, "sparsity masks"),
    "moe_flat_fsdp_weights": Unmodelled(False, "flattened expert weights"),
    "moe_use_fused_gmm3d": Unmodelled(False, "flattened expert weights"),
    "mhc_expansion_rate": Unmodelled(1, "hyper-connections"),
    "engram_layers": Unmodelled([], "Engram tables"),
    "internal_compile": Unmodelled(False, "a topology that only Google can name"),
    "subslice_shape": Unmodelled("", "a mesh on part of the slice"),
    "learn_to_init_mode": Unmodelled(False, "learned initializers"),
    "use_sparse_indexer": Unmodelled(False, "an early form of the indexer"),
}

# MaxText accepts these, then overwrites them with the scaled base_ value.
OVERWRITTEN = [
    "emb_dim",
    "mlp_dim",
    "moe_mlp_dim",
    "num_query_heads",
    "num_kv_heads",
    "num_decoder_layers",
]


class Former(NamedTuple):
    """A key of an older MaxText."""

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
