"""The settings on which the built-in engine agrees with MaxText. It vouches for no others.

MaxText has far more ways to fail than could be copied. A key joins these lists once random
launches that have it agree with the real MaxText: see docs/accuracy.md.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.wording import listed
from shardctl.maxtext import fp8, jobs, keys, lora
from shardctl.maxtext.config import schema
from shardctl.maxtext.family import SWITCHES
from shardctl.maxtext.settings import Settings
from shardctl.maxtext.step.conditions import experts
from shardctl.maxtext.step.launch import MaxTextLaunch

# Names, paths, logging, the schedule and the data. They leave the step as it is.
_EVERYDAY = """
    run_name base_output_directory log_config log_period debug_sharding enable_mllog mllog_file
    steps learning_rate* lr_schedule_type warmup_steps_fraction wsd_decay_* adam_b? adam_eps*
    adam_weight_decay gradient_clipping_threshold skip_step_scaling_factor global_rampup_samples
    muon_beta muon_weight_decay muon_consistent_rms abort_on_*_loss target_eval_loss *_seed
    enable_data_shuffling eval_interval eval_steps eval_start_step max_inflight_computations

    async_checkpointing* checkpoint_period max_num_checkpoints_to_keep checkpoint_storage_*
    checkpoint_todelete_* save_checkpoint_on_* enable_single_replica_ckpt_restoring checkpoint_dir
    enable_continuous_checkpointing enable_checkpoint_cloud_logger load_checkpoint_only_once
    convert_checkpoint_if_possible

    dataset_* eval_dataset_name train_split eval_split hf_path hf_name hf_data_dir hf_train_files
    hf_eval_* hf_access_token grain_*_files grain_train_mixture_config_path grain_file_type
    grain_worker_count* grain_*_buffer_size* grain_num_threads* grain_ram_budget_mb
    grain_data_source_max_workers grain_packing_type *_data_columns num_epoch reuse_example_batch
    generate_padding_batch_* max_corpus_chars tokenizer_* tokenize_*_data add_bos add_eos
    use_truncation use_chat_template chat_template* data_template_path formatting_func_* prompt

    metrics_file metrics_dir gcs_metrics save_config_to_gcs enable_tensorboard tensorboard_dir
    *vertex_tensorboard* enable_wandb wandb_* prometheus_port *goodput* *step_deviation*
    monitor_step_time_deviation *_for_gcp_monitoring heartbeat_reporting_interval_in_seconds
    rolling_windows_seconds managed_mldiagnostics* profiler profiler_steps profile_* xprof_*
    *_profiler *_profiler_results *_profiling* hide_profiler_step_metric jax_profiler_port
    tpu_num_* dump_hlo dump_step dump_hlo_*_dir dump_hlo_*_name dump_hlo_upload_all
    dump_*_delete_local_after dump_jaxpr dump_jaxpr_*_dir jax_cache_dir jax_debug_log_modules
    jax_distributed_initialization_timeout skip_jax_distributed_system enable_single_controller

    use_sft sft_train_on_completion_only use_tunix_gradient_accumulation dpo.* distill_alpha
    distill_temperature student_overrides* teacher_overrides* student_params_to_update
    offline_data_dir
""".split()  # noqa: SIM905

# These change the step. Besides them are those that the engine reads.
_COMPARED = """
    hardware shardy matmul_precision activations_in_float32 float32_logits float32_qk_product
    float32_weight_sum logits_dot_in_fp32 cast_logits_to_fp32 use_iota_embed z_loss_multiplier
    vocab_tiling_ag_once final_logits_soft_cap normalization_layer_epsilon dropout_rate
    enable_dropout rope_type rope_max_timescale mtp_loss_scaling_factor adamw_mask
    record_internal_nn_metrics eval_per_device_batch_size

    sa_?_layout local_sa_block_* local_sa_use_fused_bwd_kernel *use_splash_scheduler
    use_max_logit_estimate dq_reduction_steps cost_estimate_flops_?wd

    megablox use_tokamax_gmm merge_gating_gmm use_custom_sort_vjp w[io]_tile_*
    load_balance_loss_weight routed_bias_update_rate *_fsdp_use_two_stage_all_gather

    weight_quantization_calibration_method act_quantization_calibration_method
    quantization_local_shard_count quantize_router_proj lora.*
""".split()  # noqa: SIM905

# The engine reads these for the state. Their step has not been compared with MaxText's.
_STATE_ONLY = (
    "enable_diloco",
    "use_batch_split_schedule",
    "te_moe_block",
    "lora.lora_restore_path",
)

_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_type": ("global", "local_sliding", "chunk", "mla"),
    "dataset_type": ("synthetic", "hf", "grain", "tfds", "c4_mlperf"),
    "dq_reduction_steps": (0, 3),
    "dtype": ("bfloat16", "float32", "float16"),
    "quantization": (None, "", "int8", "int4", "fp8", "fp8_full"),
    "quantization_local_shard_count": (-1, 1),
    "weight_quantization_calibration_method": ("absmax", "fixed,-224,224"),
    "act_quantization_calibration_method": ("absmax", "fixed,-224,224"),
}
_ACTIVATIONS = ("linear", "silu", "swish", "gelu", "relu", "sigmoid", "tanh")
_MOST_INT32 = 2**31 - 1


def gaps(launch: MaxTextLaunch, how_to_verify: str) -> Iterator[Diagnostic]:
    settings = launch.settings
    unknown = [key for key in launch.changed if not _is_compared(key, launch)]
    for key in _STATE_ONLY:
        if settings.value(key) and key not in unknown:  # a model's own file may have set it
            unknown.append(key)

    subjects = [(key, _spelt(key, settings)) for key in unknown]
    subjects += _combinations(launch)
    if subjects:
        what = listed(subject for _, subject in subjects)
        message = f"shardctl has not been tested with {what}"
        yield Diagnostic.warning(message, settings.origin(subjects[0][0]), how_to_verify)


def leaves_step_alone(key: str) -> bool:
    """Whether any value of this key will do, so that one which is not known can be left out."""
    decides_something = key in _VALUES or key.startswith(
        ("use_", "dpo", "student_", "teacher_", "eval_", "global_")
    )
    return not decides_something and any(fnmatchcase(key, pattern) for pattern in _EVERYDAY)


def doubts(launch: MaxTextLaunch) -> set[str]:
    """Those that another mesh, batch or policy may bring about, which advice then avoids."""
    found = {key for key, _ in _combinations(launch)}
    if launch.splits_length_twice:
        found.add("tensor_sequence")
    return found


def _is_compared(key: str, launch: MaxTextLaunch) -> bool:
    if key in _VALUES:
        value = launch.settings.value(key)
        return value in _VALUES[key] or not schema.is_accepted(key, value)  # then it is refused
    if key == "mlp_activations":
        return all(name in _ACTIVATIONS for name in launch.settings.items(key))
    if key in _STATE_ONLY:
        return not launch.settings.value(key)
    if key in keys.READ_FOR_ALL or key in keys.REMAT_TENSORS or key in keys.size_keys():
        return True
    if key in launch.family.reads or key in SWITCHES:
        return True
    return any(fnmatchcase(key, pattern) for pattern in (*_EVERYDAY, *_COMPARED))


def _spelt(key: str, settings: Settings) -> str:
    """Text is left out, since it may be long, or a credential."""
    holder = settings.holder(key)
    value = holder[key] if holder else None
    if isinstance(value, int | float) or key in _VALUES:
        return f"{key}={str(value).lower()}"
    return key


def _combinations(launch: MaxTextLaunch) -> Iterator[tuple[str, str]]:
    """Of settings that are known one by one. Each with the key to point at."""
    settings = launch.settings
    is_zero1 = settings.flag("shard_optimizer_over_data")
    has_lora = settings.flag("lora.enable_lora")

    hardware = settings.text("hardware")
    if hardware == "cpu" or (launch.is_on_tpu and hardware != "tpu"):
        yield "hardware", f"hardware={hardware} on these chips"
    if is_zero1 and settings.flag("skip_step_on_spikes"):
        yield "skip_step_on_spikes", "skip_step_on_spikes under ZeRO-1"
    if is_zero1 and has_lora:
        yield "lora.enable_lora", "LoRA under ZeRO-1"
    if is_zero1 and jobs.TRAITS[launch.job].uses_tunix:
        yield "shard_optimizer_over_data", f"ZeRO-1 in {jobs.TRAITS[launch.job].title}"
    is_untried = launch.family.wide_adapters == "untried"
    if is_untried and lora.is_applied(settings, launch.job) and lora.widens_scan_carry(settings):
        yield "lora.enable_lora", "LoRA in this model with a weight_dtype other than dtype"
    if launch.is_explicit and settings.text("opt_type") == "muon":
        yield "opt_type", "muon in explicit mode"
    if launch.is_explicit and launch.has_experts and launch.expert_path == "dense":
        yield "sparse_matmul", "dense MoE dispatch in explicit mode"
    is_aqt = settings.text("quantization") and not settings.flag("use_qwix_quantization")
    if launch.is_explicit and is_aqt:
        yield "quantization", "quantization without Qwix in explicit mode"
    if fp8.has_fp8_weights(settings):  # the presets that have them are for serving
        yield "weight_dtype", "training weights that are stored in fp8"
    if launch.arch.delta_net and "head_dim" in launch.changed:
        yield "head_dim", "another head_dim in this model"
    if launch.arch.delta_net and settings.flag("fused_qkv"):
        yield "fused_qkv", "fused_qkv in this model"

    key = "parameter_memory_host_offload"
    if settings.flag(key) and (launch.arch.pipeline or is_zero1 or has_lora):
        yield key, f"{key} with a pipeline, ZeRO-1 or LoRA"
    if settings.text("quantization") and settings.text("dtype") == "float16":
        yield "dtype", "quantization in float16"
    casts_gradients = settings.text("grad_dtype") not in ("float32", settings.text("weight_dtype"))
    if settings.flag("skip_step_on_spikes") and casts_gradients:
        yield "skip_step_on_spikes", "skip_step_on_spikes with gradients of another type"
    uses_tokamax_splash = launch.uses_splash and settings.flag("use_tokamax_splash")
    is_tiled = settings.integer("num_vocab_tiling") > 1
    if launch.arch.attention.sinks and uses_tokamax_splash and is_tiled:
        yield "num_vocab_tiling", "attention sinks under tokamax with vocabulary tiles"
    if settings.flag("use_tokamax_gmm") and settings.flag("use_ring_of_experts"):
        yield "use_ring_of_experts", "use_ring_of_experts with use_tokamax_gmm"

    # MaxText divides by the number of a layer's output values, as an int32.
    values = launch.batch.rows * launch.batch.length * launch.arch.embed
    if settings.value("record_internal_nn_metrics") and values > _MOST_INT32:
        yield "record_internal_nn_metrics", "record_internal_nn_metrics with a batch this large"

    yield from experts.tile_doubts(launch)

    key = "eval_per_device_batch_size"
    batch = settings.factor(key)
    if batch and settings.integer("eval_interval", least=-1) > 0:
        trained = launch.batch.per_device
        is_smaller = batch.is_integer() and batch <= trained and not launch.arch.pipeline
        if batch != trained and not is_smaller:
            yield key, f"the evaluation step of {key}={batch:g}"
