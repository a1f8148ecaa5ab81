"""Print seeded random launches, one command line each: `launch_cases.py SEED COUNT [gpu|wide]`.

Each starts from a stock model and changes a few topics. The values are chosen so that MaxText
refuses about half of the launches. `wide` ones combine the other settings that `check` vouches for.
"""

import random
import shlex
import sys

DENSE = [
    "llama2-7b", "llama3.1-8b", "llama3.1-8b", "llama3.1-70b", "mistral-7b", "gemma-7b",
    "gemma2-9b", "gemma3-4b", "gemma3-12b", "gemma4-31b", "qwen2.5-7b", "qwen3-4b", "qwen3-8b",
    "qwen3-14b", "gpt3-6b", "olmo3-7b",
]  # fmt: skip
SPARSE = [
    "mixtral-8x7b", "mixtral-8x7b", "qwen3-30b-a3b", "qwen3-30b-a3b", "deepseek2-16b",
    "deepseek3-671b", "gpt-oss-20b", "llama4-17b-16e", "gemma4-26b", "qwen3-next-80b-a3b",
    "qwen3.5-35b-a3b",
]  # fmt: skip
# What is listed twice is drawn twice as often.
TOPOLOGIES = [
    "v5e-8", "v5e-16", "v5e-16", "v5e-64", "v6e-16", "v6e-32", "v6e-64", "v6e-256", "v5p-32",
    "v5p-64", "v5p-128", "v5p-384", "v4-64", "tpu7x-32", "tpu7x-64",
]  # fmt: skip
BATCHES = [1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 4, 8, 0.5, 0.5, 0.25, 0.125, 1.5, 0.3]
LENGTHS = [512, 1024, 4096, 4096, 8192, 8192, 16384, 6144, 3072, 1280, 384, 3000, 2050, 96]
BLOCK_KEYS = [
    "sa_block_q", "sa_block_kv", "sa_block_kv_compute", "sa_block_q_dkv", "sa_block_kv_dkv",
    "sa_block_kv_dkv_compute", "sa_block_q_dq", "sa_block_kv_dq",
]  # fmt: skip
RULE_SETS = ["pure-fsdp", "ep-as-cp", "ep-as-dp", "cp-as-ep", "tp-as-ep", "shard-exp-on-fsdp"]
REMAT_POLICIES = ["minimal", "save_qkv_proj", "save_dot_except_mlp", "qkv_proj_offloaded", "none"]
REAL_DATA = {"dataset_type": "hf", "hf_path": "allenai/c4"}
EDITED_NAMES = [
    "activation_batch", "activation_batch_attn", "activation_kv_batch", "activation_length",
    "activation_norm_length", "activation_q_length", "activation_kv_length", "activation_embed",
    "activation_mlp", "activation_heads", "activation_kv_heads", "activation_vocab",
    "activation_embed_and_logits_batch", "embed", "mlp", "vocab", "kv_heads", "q_heads",
]  # fmt: skip
EDITED_AXES = [
    [], [], ["data"], ["fsdp"], ["tensor"], ["context"], ["data", "fsdp"], ["data", "fdsp"],
    ["data", "fsdp", "tensor"], ["fsdp", "fsdp"],
]  # fmt: skip


def tensor(rng):
    axis = rng.choice(["tensor", "tensor", "tensor", "tensor_sequence", "fsdp_transpose", "data"])
    return {f"ici_{axis}_parallelism": rng.choice([2, 2, 4, 4, 8, 16])}


def length(rng):
    return {"max_target_length": rng.choice(LENGTHS)}


def kernel(rng):
    kind = rng.random()
    if kind < 0.4:
        return {"attention": "dot_product"}
    if kind < 0.6:
        return {"attention": "flash", "use_tokamax_splash": "true"}
    if kind < 0.85:
        return dict.fromkeys(BLOCK_KEYS, rng.choice([128, 256, 1024, 2048]))
    return {rng.choice(BLOCK_KEYS): rng.choice([64, 128, 256, 768, 1024])}


def context(rng):
    settings = {"ici_context_parallelism": rng.choice([2, 2, 4, 4, 8, 3])}
    if rng.random() < 0.6:
        settings["max_target_length"] = rng.choice([4096, 8192, 16384])
    if rng.random() < 0.4:
        settings["context_parallel_load_balance"] = "false"
    if rng.random() < 0.5:
        strategy = rng.choice(["ring", "ulysses", "usp"])
        settings["context_parallel_strategy"] = strategy
        if rng.random() < 0.85:
            settings |= {"attention": "flash", "use_tokamax_splash": "true"}
        if strategy == "usp":
            settings["ici_context_usp_ulysses_parallelism"] = rng.choice([2, 2, 4])
    return settings


def pipeline(rng):
    stages = rng.choice([2, 2, 4])
    settings = {"ici_pipeline_parallelism": stages}
    if rng.random() < 0.3:
        settings = {"dcn_pipeline_parallelism": stages, "compile_topology_num_slices": stages}
    extras = {
        "num_pipeline_microbatches": rng.choice([2, 4, 6, 8]),
        "num_layers_per_pipeline_stage": rng.choice([2, 3, 4]),
        "pipeline_delay_activation_forwarding": "true",
        "pipeline_fsdp_ag_per_repeat": "true",
        "per_device_batch_size": rng.choice([2, 4, 8]),
    }
    return settings | dict(rng.sample(list(extras.items()), rng.randint(0, 2)))


def loss(rng):
    return rng.choice(
        [
            {"num_vocab_tiling": rng.choice([2, 3, 4, 8])},
            {"gradient_accumulation_steps": rng.choice([2, 3, 4])},
            {"expansion_factor_real_data": 2},
            {"enable_rampup_batch_size": "true", "per_device_batch_size_start": 1},
        ]
    )


def explicit(rng):
    return {"shard_mode": "explicit"}


def rules(rng):
    edits = [[name, rng.choice(EDITED_AXES)] for name in rng.sample(EDITED_NAMES, 1)]
    return {"logical_axis_rules": str(edits).replace(" ", "")}


def everyday(rng):
    zero1 = {"shard_optimizer_over_data": "true"}
    return rng.choice(
        [
            {"remat_policy": rng.choice(REMAT_POLICIES)},
            {"weight_dtype": "bfloat16"},
            {"fused_qkv": "true"},
            {"fused_mlp": "true"},
            {"packing": "false"},
            {"sharding_tolerance": rng.choice([0.001, 0.3])},
            {"compile_topology_num_slices": 2, "dcn_fsdp_parallelism": 2},
            zero1 | {"ici_fsdp_parallelism": 1, "ici_data_parallelism": -1},
        ]
    )


def experts(rng):
    settings = {}
    if rng.random() < 0.75:
        settings["ici_expert_parallelism"] = rng.choice([2, 4, 4, 8])
    extra = rng.choice(
        [
            {},
            {},
            {"sparse_matmul": "false", "capacity_factor": rng.choice([-1, 1.25, 2])},
            {"use_ring_of_experts": "true"},
            {"use_ring_of_experts": "true", "num_moe_token_chunks": rng.choice([2, 3, 4])},
            {"shard_exp_on_fsdp": "true"},
            {"megablox": "false"},
            {"custom_mesh_and_rule": rng.choice(RULE_SETS)},
        ]
    )
    return settings | extra


TOPICS = [
    tensor, tensor, tensor, length, kernel, context, context, pipeline, loss, explicit, rules,
    everyday,
]  # fmt: skip


def launch(rng):
    model = rng.choice(DENSE + SPARSE)
    settings = {
        "model_name": model,
        "compile_topology": rng.choice(TOPOLOGIES),
        "compile_topology_num_slices": rng.choice([1, 1, 1, 1, 1, 2]),
        "per_device_batch_size": rng.choice(BATCHES),
    }
    if rng.random() < 0.7:
        settings["allow_split_physical_axes"] = "true"
    if model in SPARSE:
        settings |= experts(rng)
    for topic in rng.sample(TOPICS, rng.choice([1, 1, 2, 2, 3])):
        settings |= topic(rng)
    return [f"{key}={value}" for key, value in settings.items()]


def gpu_kernel(rng):
    kernels = ["cudnn_flash_te"] * 4 + ["cudnn_flash_jax"] * 3 + ["autoselected", "dot_product"]
    settings = {"attention": rng.choice(kernels)}
    if rng.random() < 0.7:
        settings["max_segments_per_seq"] = rng.choice([32, 32, 1])
    if rng.random() < 0.3:
        settings["packing"] = "false"
    if rng.random() < 0.6:
        settings |= REAL_DATA
    return settings


def gpu_context(rng):
    settings = {"ici_context_parallelism": rng.choice([2, 4])}
    if rng.random() < 0.3:
        settings["context_parallel_load_balance"] = "false"
    if rng.random() < 0.5:
        settings["context_parallel_strategy"] = "ring"
    return settings


def precision(rng):
    return {"dtype": "float32"}


GPU_TOPICS = [gpu_context, gpu_context, gpu_context, tensor, length, loss, everyday, precision]


def gpu_launch(rng):
    model = rng.choice(DENSE + SPARSE)
    settings = {
        "model_name": model,
        "compile_topology": "a3",
        "compile_topology_num_slices": rng.choice([1, 2]),
        "hardware": "gpu",
        "per_device_batch_size": rng.choice([1, 1, 2]),
    }
    if model in SPARSE:
        settings |= {"sparse_matmul": "false", "megablox": "false", "capacity_factor": 1}
    for topic in [gpu_kernel, *rng.sample(GPU_TOPICS, rng.choice([0, 1, 1, 2]))]:
        settings |= topic(rng)
    if settings["attention"] == "autoselected":
        settings.pop("dtype", None)  # in float32, Triton can take many minutes over its kernel
    is_a_ring = "context_parallel_strategy" in settings
    is_balanced = "context_parallel_load_balance" not in settings
    if "ici_context_parallelism" in settings and not (is_a_ring and is_balanced):
        settings |= REAL_DATA  # with synthetic data only the trainer may refuse, and it is not run
    return [f"{key}={value}" for key, value in settings.items()]


# Each is a line of KEY=VALUE words, in which | separates the values to draw from.
WIDE_TOPICS = """
rope_type=llama3.1|yarn|default rope_max_timescale=500000|1000000
normalization_layer_epsilon=1e-5|1e-6 final_logits_soft_cap=30|0 attn_logits_soft_cap=50|0
dropout_rate=0.1 enable_dropout=true|true|false
shardy=false
matmul_precision=high|highest dtype=float32|bfloat16|float16
activations_in_float32=true weight_dtype=bfloat16|float32
float32_logits=true float32_qk_product=true|false
logits_dot_in_fp32=true|false cast_logits_to_fp32=true|false z_loss_multiplier=0.0001
num_vocab_tiling=4|8 vocab_tiling_ag_once=true|false z_loss_multiplier=0|0.0001
use_iota_embed=true logits_via_embedding=true|false
mtp_num_layers=1|2 mtp_loss_scaling_factor=0.3
opt_type=muon muon_consistent_rms=0.2 muon_beta=0.9 muon_weight_decay=0.1
opt_type=sgd|adam_pax|adamw adam_weight_decay=0.01 gradient_clipping_threshold=0|1
mu_dtype=bfloat16 grad_dtype=bfloat16 weight_dtype=bfloat16|float32
skip_step_on_spikes=true gradient_clipping_threshold=0|1
gradient_accumulation_steps=2|4
shard_optimizer_over_data=true ici_fsdp_parallelism=1 ici_data_parallelism=-1
shard_optimizer_over_data=true ici_fsdp_parallelism=1 ici_data_parallelism=-1 shard_mode=explicit
shard_optimizer_over_data=true ici_fsdp_parallelism=1 ici_data_parallelism=-1 \
    gradient_accumulation_steps=4
shard_mode=explicit
optimizer_memory_host_offload=true
parameter_memory_host_offload=true param_scan_axis=0
param_scan_axis=0
trainable_parameters_mask=['.*attention.*'] adamw_mask=['bias','.*norm.*']
scan_layers=false base_num_decoder_layers=4
fused_qkv=true|false fused_mlp=true|false
head_dim=64|80|128|256
base_emb_dim=2048|2560|6144 vocab_size=32768|151669
attention_type=local_sliding sliding_window_size=512|4096
attention_type=chunk chunk_attn_window_size=1024|1536
attention=dot_product|flash use_tokamax_splash=true sa_use_fused_bwd_kernel=true|false
attention=flash use_tokamax_splash=true use_max_logit_estimate=30 use_splash_scheduler=true|false \
    dq_reduction_steps=0|3 cost_estimate_flops_fwd=5000000000000 cost_estimate_flops_bwd=-1
sa_q_layout=SEQ_MINOR sa_k_layout=SEQ_MINOR|HEAD_DIM_MINOR sa_v_layout=SEQ_MINOR|HEAD_DIM_MINOR
local_sa_block_q=512|1024 local_sa_block_kv=512 local_sa_block_kv_compute=256|512|1024
quantization=int8|fp8|fp8_full|int4 use_qwix_quantization=true
quantization=fp8_full use_qwix_quantization=true \
    weight_quantization_calibration_method=fixed,-224,224 \
    act_quantization_calibration_method=fixed,-224,224|absmax
quantization=int8|fp8 quantization_local_shard_count=1|-1
remat_policy=custom decoder_layer_input=offload|device context=offload|device|remat \
    mlpwi=device|remat qkv_proj=offload|remat
remat_policy=minimal|minimal_flash|save_out_proj|minimal_offloaded
ici_tensor_parallelism=2|4 dense_fsdp_use_two_stage_all_gather=true|false
ici_fsdp_transpose_parallelism=2|4 dense_fsdp_use_two_stage_all_gather=true|false
ici_context_parallelism=2|4
ici_context_parallelism=2 context_parallel_strategy=ring attention=flash use_tokamax_splash=true
ici_pipeline_parallelism=2 num_pipeline_microbatches=2|4
custom_mesh_and_rule=pure-fsdp
use_sft=true sft_train_on_completion_only=true packing=true|false
lora.enable_lora=true lora.lora_rank=16 lora.lora_alpha=32 lora.lora_weight_qtype=nf4|null
record_internal_nn_metrics=1
lr_schedule_type=wsd wsd_decay_steps_fraction=0.2|0.95 steps=1000
"""
WIDE_EXPERT_TOPICS = """
ici_expert_parallelism=2|4 use_random_routing=true|false use_custom_sort_vjp=true|false
ici_expert_parallelism=4 use_ring_of_experts=true
megablox=false
sparse_matmul=false megablox=false capacity_factor=-1|1|1.25
capacity_factor=1.25
use_tokamax_gmm=true merge_gating_gmm=true|false
prefuse_moe_weights=true
shard_exp_on_fsdp=true
ici_fsdp_transpose_parallelism=2 moe_fsdp_use_two_stage_all_gather=true
float32_weight_sum=true|false float32_gate_logits=true|false
load_balance_loss_weight=0.01 routed_bias_update_rate=0|0.001
wi_tile_fwd_batch_seq=128|256|768|1024 wi_tile_fwd_embed_dim=512|2816 wi_tile_fwd_mlp_dim=512|704
wo_tile_dlhs_embed_dim=2048|704 wo_tile_drhs_mlp_dim=704|1792 wo_tile_drhs_batch_seq=256|768
"""
WIDE_TOPOLOGIES = ["v4-128", "v5e-16", "v5p-32", "v5p-128", "v6e-8", "v6e-32", "tpu7x-16"]


def drawn_from(topics, count, rng):
    settings = {}
    for topic in rng.sample(topics.strip().splitlines(), count):
        for word in topic.split():
            key, _, values = word.partition("=")
            settings[key] = rng.choice(values.split("|"))
    return settings


def wide_launch(rng):
    model = rng.choice([*DENSE, *SPARSE, "default", "qwen3.5-9b", "kimi-k2-1t", "glm5.1-744b"])
    settings = {
        "model_name": model,
        "compile_topology": rng.choice(WIDE_TOPOLOGIES),
        "compile_topology_num_slices": 1,
        "per_device_batch_size": rng.choice([1, 2, 4, 8]),
        "max_target_length": rng.choice([2048, 4096, 8192]),
        "allow_split_physical_axes": "true",
        "override_model_config": "true",
    }
    if model in SPARSE:
        settings |= drawn_from(WIDE_EXPERT_TOPICS, rng.choice([0, 1, 1, 2]), rng)
    settings |= drawn_from(WIDE_TOPICS, rng.choice([2, 3, 3]), rng)
    return [f"{key}={value}" for key, value in settings.items()]


if __name__ == "__main__":
    seed, count, *options = sys.argv[1:]
    draw = launch
    if "gpu" in options:
        draw = gpu_launch
    if "wide" in options:
        draw = wide_launch
    rng = random.Random(int(seed))
    for _ in range(int(count)):
        print(shlex.join(draw(rng)))
