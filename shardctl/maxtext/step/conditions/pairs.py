"""Settings that MaxText takes one by one, and refuses together."""

from collections.abc import Iterator
from functools import partial

from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.step.trial import Trial

CODE = "refused-setting"
_WINDOW_KEYS = {"chunk": "chunk_attn_window_size", "local_sliding": "sliding_window_size"}
_ONLY_UNDER_QWIX = ("int4",)


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from _attention(trial)
    yield from _quantization(trial)
    yield from _experts(trial)
    yield from _remat(trial)


def _remat(trial: Trial) -> Iterator[Diagnostic]:
    offloads_inputs = trial.settings.text("decoder_layer_input") == "offload"
    if trial.family.offloads_scanned_inputs or not trial.arch.scan or not trial.is_on_tpu:
        return
    if offloads_inputs and trial.settings.text("remat_policy") == "custom":
        message = f"the compiler cannot offload the inputs of scanned {trial.family.name} layers"
        yield trial.fault(CODE, "offload", message, {"decoder_layer_input": "device"})


def _attention(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    arch = trial.arch
    refuse = partial(trial.fault, CODE)
    kind = settings.text("attention_type")
    key = _WINDOW_KEYS.get(kind)
    if key and not settings.integer(key, least=0):
        message = f"attention_type={kind} needs a {key}"
        yield refuse("window", message, {"attention_type": "global"}, advice=f"set {key}")
    key = "sliding_window_size"
    if (
        trial.window == "sliding"
        and settings.is_changed(key)
        and not settings.integer(key, least=0)
    ):
        message = f"the sliding layers of this model need a {key} above 0"
        yield refuse("no window", message, keys=[key], advice=f"leave {key} as the model has it")
    key = "qk_rope_head_dim" if arch.latent else "head_dim"
    rotated = arch.latent.rope_dim if arch.latent else arch.attention.head_dim
    if trial.family.has_rope and rotated % 2:
        message = f"RoPE needs an even {key}, not {rotated}"
        yield refuse("odd RoPE", message, keys=[key], advice=f"correct {key}")
    if kind == "block_diffusion" and settings.flag("packing"):
        yield refuse("diffusion", f"attention_type={kind} cannot pack", {"packing": False})
    if arch.latent and arch.latent.indexer and not arch.latent.q_rank:
        message = "sparse attention (use_indexer) needs a q_lora_rank above 0"
        yield refuse("indexer's rank", message, keys=["q_lora_rank"], advice="set q_lora_rank")
    net = arch.delta_net
    if net and net.value_heads % net.key_heads:
        message = f"{net.value_heads} value heads cannot be grouped over {net.key_heads} key heads"
        keys = ["gdn_num_key_heads", "gdn_num_value_heads"]
        yield refuse("linear heads", message, keys=keys, advice=f"make {keys[0]} divide {keys[1]}")


def _quantization(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    refuse = partial(trial.fault, CODE, keys=["quantization"])
    quantization = settings.text("quantization")
    if not quantization:
        return
    written = f"quantization={quantization}"
    uses_qwix = settings.flag("use_qwix_quantization")
    if quantization in _ONLY_UNDER_QWIX and not uses_qwix:
        yield refuse("qwix", f"{written} needs Qwix", {"use_qwix_quantization": True})
    if uses_qwix and settings.flag("float32_gate_logits") and settings.flag("quantize_router_proj"):
        message = f"{written} would quantize the router, which float32_gate_logits keeps in float32"
        yield refuse("router", message, {"quantize_router_proj": False})
    if settings.flag("use_batch_split_schedule") and quantization != "fp8_full":
        message = f"use_batch_split_schedule cannot have {written}"
        yield refuse("batch split", message, {"use_batch_split_schedule": False})
    if trial.arch.pipeline and settings.flag("pipeline_fsdp_ag_per_repeat") and not uses_qwix:
        message = f"pipeline_fsdp_ag_per_repeat cannot have {written} without Qwix"
        yield refuse("quantized prefetch", message, {"pipeline_fsdp_ag_per_repeat": False})


def _experts(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    key = "routed_bias_update_rate"
    if settings.flag("routed_bias") and settings.factor(key) and trial.arch.latent is None:
        message = f"MaxText refuses {key} for the {trial.family.name} block"
        yield trial.fault(CODE, key, message, {key: 0})
    if trial.arch.experts.number == 1 or not settings.flag("te_moe_block"):
        return
    without = {"te_moe_block": False}
    if trial.is_on_tpu:
        yield trial.fault(CODE, "te", "te_moe_block is for GPUs, and this is a TPU", without)
    elif not (settings.flag("sparse_matmul") and settings.flag("prefuse_moe_weights")):
        message = "te_moe_block needs sparse_matmul=true and prefuse_moe_weights=true"
        yield trial.fault(CODE, "te", message, without)
