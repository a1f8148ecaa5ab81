"""What a launch has that the estimate leaves out, or that no compiler was asked about."""

from collections.abc import Iterator

from shardctl.maxtext import fp8_weights, jobs, keys, lora
from shardctl.maxtext.step.trial import Trial

# Each of these holds memory of its own, or moves the peak, once it differs from its default.
_NOT_COUNTED = (
    "use_indexer",
    "use_multimodal",
    "enable_diloco",
    "parameter_memory_host_offload",
    "use_batch_split_schedule",
    "te_moe_block",
    "pipeline_fsdp_ag_once",
    "pipeline_fsdp_ag_per_repeat",
    "prefetch_fsdp_weights",
    "save_fsdp_gathered_weights",
    "expert_replicas_per_device",
)
_NOT_COUNTED_IN_A_CUSTOM_POLICY = ("gdn", "gdn_states", "ulysses_qkv", "moe_routed_output")
_NEVER_COMPARED = (
    "dtype",
    "mtp_num_layers",
    "custom_mesh_and_rule",
    "trainable_parameters_mask",
    "shard_mode",
    "num_moe_token_chunks",
    "ragged_buffer_factor",
    "num_layers_per_pipeline_stage",
)
_COMPARED_CHIPS = ("v4", "v5e", "v5p", "v6e", "tpu7x", "H100")


def _changed(trial: Trial, names: tuple[str, ...]) -> Iterator[str]:
    for key in names:
        value = trial.settings.value(key)
        if value and str(value).lower() != str(keys.default(key)).lower():
            yield f"{key}={str(value).lower()}"


def missing(trial: Trial) -> Iterator[str]:
    yield from _changed(trial, _NOT_COUNTED)
    yield from jobs.TRAITS[trial.job].not_counted
    if trial.splits_length_twice:
        yield "context together with tensor_sequence"
    if trial.settings.text("remat_policy") == "custom":
        yield from _changed(trial, _NOT_COUNTED_IN_A_CUSTOM_POLICY)


def uncalibrated(trial: Trial) -> Iterator[str]:
    topology = trial.dump.topology
    if topology and topology.chip.name not in _COMPARED_CHIPS:
        yield topology.chip.name
    if not trial.family.is_calibrated:
        yield f"the {trial.family.name} family"
    if lora.freezes_weights(trial.settings, trial.job):
        yield "LoRA"
    if fp8_weights.are_used(trial.settings):
        yield "fp8 weights"
    yield from jobs.TRAITS[trial.job].never_compared
    yield from _changed(trial, _NEVER_COMPARED)
