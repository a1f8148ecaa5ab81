"""Print the stock models and seeded random variants of them: `maxtext_cases.py SEED COUNT`."""

import json
import random
import sys

from shardctl.maxtext import presets

DENSE = [
    "llama2-7b", "llama3.1-8b", "mistral-7b", "gemma-7b", "gemma2-2b", "gemma3-4b", "gemma4-31b",
    "qwen2.5-7b", "qwen3-4b", "qwen3.5-9b", "gpt3-6b", "olmo3-7b", "default",
]  # fmt: skip
SPARSE = [
    "mixtral-8x7b", "qwen3-30b-a3b", "deepseek2-16b", "deepseek3-tiny", "deepseek3.2-671b",
    "kimi-k2-1t", "glm5.1-744b", "glm5.2-744b", "gpt-oss-20b", "llama4-17b-16e", "llama4-17b-128e",
    "gemma4-26b", "qwen3-next-80b-a3b", "qwen3.5-35b-a3b",
]  # fmt: skip
LATENT = ("deepseek", "kimi", "glm")
WHOLE_CYCLES = ("gpt-oss", "llama4")
TOPOLOGIES = ["v5p-16", "v5p-32", "v4-32", "v5e-8", "v5e-16", "v6e-16", "tpu7x-16", "tpu7x-32"]
# What is listed twice is drawn twice as often.
AXES = [
    "data", "fsdp_transpose", "context", "tensor", "tensor", "tensor_sequence", "autoregressive",
    "context_autoregressive",
]  # fmt: skip
EXPERT_AXES = ["expert", "expert", "expert", "expert"]
RULE_SETS = [
    "cp-as-ep", "cp-as-ep-dense-fsdp", "cp-as-ep-dense-no-cp", "ep-as-cp", "ep-as-dp",
    "expert-on-fsdp-ep", "pure-fsdp", "fsdp-as-dp-for-attn", "fsdp-as-dp-for-attn-rf",
    "pipeline-large-moe", "shard-exp-on-fsdp", "tp-as-ep",
]  # fmt: skip
FLAGS = """
    scan_layers=false scan_layers=false param_scan_axis=0 param_scan_axis=0 param_scan_axis=2
    fused_qkv=true fused_mlp=true logits_via_embedding=true logits_via_embedding=false
    weight_dtype=bfloat16 weight_dtype=bfloat16 weight_dtype=float16 mu_dtype=bfloat16
    mu_dtype=float32 opt_type=sgd opt_type=adam_pax opt_type=muon
    opt_type=muon,muon_type=maxtext_muon opt_type=muon,muon_include_routers=false mtp_num_layers=1
    mtp_num_layers=2 global_parameter_scale=2 global_parameter_scale=8 trainable_position_size=512
    attention_sink=true attention_bias=true use_qk_norm=true use_qk_norm=false
    qk_norm_with_scale=false use_post_attn_norm=false use_post_ffw_norm=false v_norm_with_scale=true
    share_kv_projections=true lm_head_fsdp_as_vocab_tp=true skip_step_on_spikes=true
    trainable_parameters_mask=['mlp','norm'] trainable_parameters_mask=['^decoder/.*attention']
    mlp_activations=[gelu] inhomogeneous_layer_cycle_interval=2
    logical_axis_rules=[[embed,[fsdp]],[layers,[data]],[norm,[fsdp]]]
    logical_axis_rules=[[mlp,[fsdp,tensor]]]
"""
EXPERT_FLAGS = """
    shard_exp_on_fsdp=true use_2d_fsdp_sharding=true prefuse_moe_weights=true mlp_bias=true
    routed_bias=true routed_bias=false shared_experts=2 shared_experts=0 padded_base_moe_mlp_dim=640
    moe_expert_input_dim=128 moe_router_input_dim=64 float32_gate_logits=true
    interleave_moe_layer_step=2 moe_wo_fsdp_on_mlp=true,custom_mesh_and_rule=cp-as-ep
"""


def dimensions(rng, model):
    kv_heads = rng.choice([2, 4, 8])
    width = rng.choice([256, 384, 512])
    embed = rng.choice([256, 320, 512])
    group = 1 if model.startswith(LATENT) else rng.choice([1, 2, 3])
    depths = [4, 8, 12] if model.startswith(WHOLE_CYCLES) else [4, 4, 7, 8, 12]
    settings = {
        "override_model_config": "true",
        "base_emb_dim": embed,
        "base_num_query_heads": kv_heads * group,
        "base_num_kv_heads": kv_heads,
        "base_mlp_dim": width,
        "head_dim": rng.choice([64, 128, 256]),
        "base_num_decoder_layers": rng.choice(depths),
        "vocab_size": rng.choice([1024, 4096, 5000]),
    }
    if model in SPARSE:
        settings["num_experts"] = rng.choice([16, 32])
        settings["base_moe_mlp_dim"] = width if model.startswith(("mixtral", "qwen3-30")) else 128
    if model.startswith(LATENT):
        settings["first_num_dense_layers"] = rng.choice([1, 2])
        settings["attention"] = "dot_product"
        settings["kv_lora_rank"] = rng.choice([32, 96])
        settings["v_head_dim"] = rng.choice([64, 128])
    if model.startswith("qwen3.5"):
        settings["head_dim"] = 256  # its rotary sections are written for this size
    if model.startswith("glm5.2"):
        settings["index_share_pattern"] = rng.choice(["FS", "FSSF"])
    return settings


def mesh(rng, model):
    settings = {
        "compile_topology": rng.choice(TOPOLOGIES),
        "compile_topology_num_slices": rng.choice([1, 1, 1, 2]),
    }
    axes = AXES + EXPERT_AXES if model in SPARSE else AXES
    for axis in rng.sample(axes, rng.choice([0, 1, 2])):
        settings[f"ici_{axis}_parallelism"] = 2
    settings["allow_split_physical_axes"] = rng.choice(["true", "true", "false"])
    kind = rng.random()
    if kind < 0.2:
        settings["ici_pipeline_parallelism"] = 2
        settings["num_layers_per_pipeline_stage"] = rng.choice([1, 1, 2])
        settings["scan_layers_per_stage"] = rng.choice(["true", "false"])
        settings["pipeline_parallel_layers"] = rng.choice([-1, 4, 2])
    elif kind < 0.32:
        settings["shard_optimizer_over_data"] = "true"
        settings["ici_fsdp_parallelism"] = 1
        settings["ici_data_parallelism"] = -1
    elif kind < 0.5:
        settings["custom_mesh_and_rule"] = rng.choice(RULE_SETS)
    return settings


def case(rng):
    model = rng.choice(DENSE + SPARSE)
    settings = {"model_name": model} | mesh(rng, model) | dimensions(rng, model)
    flags = FLAGS.split()
    if model in SPARSE:
        flags += EXPERT_FLAGS.split() + EXPERT_FLAGS.split()
    for flag in rng.sample(flags, rng.randint(1, 5)):
        is_a_list = "[" in flag
        for part in [flag] if is_a_list else flag.split(","):
            key, value = part.split("=")
            settings[key] = value
    return [f"{key}={value}" for key, value in settings.items()]


def random_cases(seed, count):
    rng = random.Random(seed)
    return [case(rng) for _ in range(count)]


def stock_cases(models):
    """Each model as it is shipped."""
    target = ["compile_topology=v5p-32", "compile_topology_num_slices=1", "attention=dot_product"]
    cases = []
    for name in models:
        tensor = 1 if name == "gemma-2b" else 2  # it has one KV head
        cases.append([f"model_name={name}", *target, f"ici_tensor_parallelism={tensor}"])
    return cases


def fp8_cases():
    """Each kind of stack, attention and expert block, with its scales."""
    variants = """
        llama2-7b gemma2-2b gemma3-4b gpt3-6b mixtral-8x7b gpt-oss-20b gemma4-26b llama4-17b-16e
        qwen3-next-80b-a3b deepseek3-tiny,mtp_num_layers=1 deepseek3.2-671b,attention=dot_product
        qwen3-0.6b,scan_layers=false,fused_qkv=true,fused_mlp=true llama2-7b,param_scan_axis=0
        llama2-7b,param_scan_axis=2 llama2-7b,ici_pipeline_parallelism=2
        llama2-7b,ici_pipeline_parallelism=2,num_layers_per_pipeline_stage=2,scan_layers_per_stage=true
        mixtral-8x7b,sparse_matmul=false,capacity_factor=1 mixtral-8x7b,quantization=nanoo_fp8
        llama2-7b,trainable_parameters_mask=mlp,parameter_memory_host_offload=true,param_scan_axis=0
    """
    cases = []
    for variant in variants.split():
        model, *changes = variant.split(",")
        settings = {
            "model_name": model,
            "compile_topology": "v5p-32",
            "compile_topology_num_slices": 1,
            "quantization": "fp8",
        }
        settings |= dict(change.split("=") for change in changes)
        cases.append([f"{key}={value}" for key, value in settings.items()])
    return cases


if __name__ == "__main__":
    seed, count = map(int, sys.argv[1:])
    for arguments in stock_cases(presets.built_in()) + random_cases(seed, count) + fp8_cases():
        print(json.dumps(arguments))
