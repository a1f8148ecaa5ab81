"""Print seeded random MaxText launches, one per line, for recording peak memory.

python scripts/memory_cases.py SEED COUNT tpu|gpu|gpu-kernels [largest]

Each is a stock model with up to three of the things that people change to make a launch fit.
With `largest`, every second one has the largest batch that `plan` advises for it.
"""

import random
import sys

import shardctl
from shardctl.core.request import Request
from shardctl.cost.limits import limits_of
from shardctl.search.candidates import Variant
from shardctl.sources.load import load

# Each model, and the topologies to launch it on.
DENSE = {
    "llama2-7b": ["v4-32", "tpu7x-8", "v5e-64", "v6e-16"],
    "llama2-70b": ["v5p-128", "v6e-256", "v5e-256"],
    "llama3.1-8b": ["v6e-16", "v6e-64", "v5p-32", "v5e-64"],
    "llama3.1-70b": ["v5p-128", "v6e-256", "tpu7x-64"],
    "llama3.1-405b": ["v5p-1024", "tpu7x-512"],
    "mistral-7b": ["v4-64", "v5p-16"],
    "gpt3-175b": ["v5p-512", "v6e-256"],
    "gemma2-9b": ["v5p-32", "v6e-64"],
    "gemma3-4b": ["v6e-16", "v5p-16"],
    "gemma3-27b": ["v5p-64", "v6e-128"],
    "gemma4-31b": ["tpu7x-64", "v5p-128"],
    "qwen3-4b": ["v6e-16", "v5e-64"],
    "qwen3-14b": ["v6e-32", "v5p-32"],
    "qwen3-32b": ["v5p-64", "v6e-128"],
    "olmo3-7b": ["v5p-32"],
}
SPARSE = {
    "mixtral-8x7b": ["v5p-64", "v6e-128"],
    "mixtral-8x22b": ["v5p-256"],
    "qwen3-30b-a3b": ["v5p-64", "v6e-64"],
    "qwen3-235b-a22b": ["tpu7x-256"],
    "deepseek2-16b": ["v5p-32", "v6e-32"],
    "deepseek3-671b": ["v5p-1024"],
    "gpt-oss-20b": ["v5p-32", "tpu7x-32"],
    "llama4-17b-16e": ["v5p-256"],
    "gemma4-26b": ["v5p-64"],
    "qwen3-next-80b-a3b": ["v5p-128"],
}
# Each model, and the hosts of eight H100s to launch it on.
ON_GPUS = {
    "llama2-7b": 1, "llama3.1-8b": 2, "llama2-70b": 8, "llama3.1-70b": 16, "llama3.1-405b": 64,
    "qwen3-14b": 4, "gemma2-9b": 2, "gpt3-175b": 32, "mixtral-8x7b": 8, "qwen3-30b-a3b": 8,
}  # fmt: skip
# Sequences per device, and their length.
BATCHES = [(1, 2048), (2, 2048), (4, 2048), (1, 4096), (2, 4096), (4, 4096), (1, 8192), (2, 8192)]
POLICIES = [
    "minimal", "save_qkv_proj", "save_dot_except_mlp", "save_dot_except_mlpwi", "save_out_proj",
    "save_dot_with_context_except_mlp", "qkv_proj_offloaded", "minimal_offloaded",
]  # fmt: skip
TENSORS = [
    "query_proj", "key_proj", "value_proj", "out_proj", "context", "mlpwi_0", "mlpwi_1", "mlpwo",
]  # fmt: skip


def policy(rng):
    return {"remat_policy": rng.choice(POLICIES)}


def custom_policy(rng):
    settings = {"remat_policy": "custom", "decoder_layer_input": rng.choice(["device", "offload"])}
    for name in rng.sample(TENSORS, rng.randint(0, 4)):
        settings[name] = rng.choice(["device", "offload"])
    return settings


def axis(rng):
    name = rng.choice(["tensor", "tensor", "tensor_sequence", "fsdp_transpose", "data"])
    return {f"ici_{name}_parallelism": rng.choice([2, 4])}


def long_context(rng):
    size = rng.choice([2, 4, 8])
    settings = {
        "ici_context_parallelism": size,
        "per_device_batch_size": rng.choice([1, 2]) / size,
        "max_target_length": size * rng.choice([4096, 8192]),
    }
    if rng.random() < 0.25:
        settings["context_parallel_strategy"] = "ring"
        settings |= {"attention": "flash", "use_tokamax_splash": "true"}
    return settings


def pipeline(rng):
    stages = rng.choice([2, 4])
    return {
        "ici_pipeline_parallelism": stages,
        "num_pipeline_microbatches": stages * rng.choice([1, 2]),
        "per_device_batch_size": rng.choice([2, 4]),
    }


def tiles(rng):
    return {"num_vocab_tiling": rng.choice([2, 4, 8])}


def optimizer(rng):
    zero1 = {"ici_fsdp_parallelism": 1, "ici_data_parallelism": -1}
    return rng.choice(
        [
            {"gradient_accumulation_steps": rng.choice([2, 4])},
            {"gradient_accumulation_steps": 2, "grad_dtype": "bfloat16"},
            {"grad_dtype": "bfloat16", "mu_dtype": "bfloat16"},
            {"weight_dtype": "bfloat16"},
            {"optimizer_memory_host_offload": "true"},
            {"opt_type": rng.choice(["muon", "sgd"])},
            zero1 | {"shard_optimizer_over_data": "true"},
        ]
    )


def kernels(rng):
    return rng.choice(
        [
            {"quantization": "int8"},
            {"quantization": "fp8"},
            {"quantization": "fp8_full", "use_qwix_quantization": "true"},
            {"attention": "dot_product"},
            {"attention": "flash", "use_tokamax_splash": "true"},
            {"sa_use_fused_bwd_kernel": "true", "sa_block_kv_dkv": 2048},
        ]
    )


def experts(rng):
    expert_axis = {"ici_expert_parallelism": rng.choice([2, 4, 8])}
    capacity = {"sparse_matmul": "false", "capacity_factor": rng.choice([1, 1.25, 2])}
    return rng.choice(
        [
            {},
            expert_axis,
            expert_axis | {"use_ring_of_experts": "true"},
            capacity,
            capacity | expert_axis,
            {"shard_exp_on_fsdp": "true"},
        ]
    )


TOPICS = [
    policy, custom_policy, custom_policy, axis, axis, long_context, pipeline, tiles, optimizer,
    optimizer, kernels,
]  # fmt: skip


def fp8(rng):
    return {"quantization": "fp8"}


GPU_TOPICS = [policy, policy, custom_policy, axis, tiles, optimizer, fp8, fp8]


def random_launch(rng):
    model, topologies = rng.choice([*DENSE.items(), *SPARSE.items()])
    batch, length = rng.choice(BATCHES)
    settings = {
        "model_name": model,
        "compile_topology": rng.choice(topologies),
        "compile_topology_num_slices": rng.choice([1] * 9 + [2]),
        "allow_split_physical_axes": "true",
        "per_device_batch_size": batch,
        "max_target_length": length,
    }
    if model in SPARSE:
        settings |= experts(rng)
    for topic in rng.sample(TOPICS, rng.choice([1, 1, 2, 2, 3])):
        settings |= topic(rng)
    return [f"{key}={value}" for key, value in settings.items()]


def random_gpu_launch(rng):
    """Without the kernels that only a TPU has."""
    model, hosts = rng.choice(list(ON_GPUS.items()))
    batch, length = rng.choice(BATCHES)
    settings = {
        "model_name": model,
        "compile_topology": "a3",
        "compile_topology_num_slices": hosts,
        "hardware": "gpu",
        "attention": "cudnn_flash_te",
        "max_segments_per_seq": 32,
        "dcn_fsdp_parallelism": hosts,
        "per_device_batch_size": batch,
        "max_target_length": length,
    }
    if model in SPARSE:
        settings |= {"sparse_matmul": "false", "megablox": "false", "capacity_factor": 1}
        settings["ici_expert_parallelism"] = rng.choice([1, 8])
    for topic in rng.sample(GPU_TOPICS, rng.choice([0, 1, 1, 2])):
        settings |= topic(rng)
    settings.pop("optimizer_memory_host_offload", None)  # the report counts it as on the GPU
    return [f"{key}={value}" for key, value in settings.items()]


def random_gpu_launch_with_another_kernel(rng):
    """MaxText's default attention, or JAX's binding of cuDNN, which may give way to dot_product."""
    settings = dict(word.split("=") for word in random_gpu_launch(rng))
    settings["attention"] = rng.choice(["autoselected", "autoselected", "cudnn_flash_jax"])
    if rng.random() < 0.25:
        settings["ici_context_parallelism"] = 2
    return [f"{key}={value}" for key, value in settings.items()]


DRAWS = {
    "tpu": random_launch,
    "gpu": random_gpu_launch,
    "gpu-kernels": random_gpu_launch_with_another_kernel,
}


def would_launch(words):
    """Whether it fits is for the compiler to say."""
    try:
        findings = shardctl.check(shardctl.load("default", *words))
    except shardctl.ShardctlError:
        return False
    return all(finding.severity != "error" for finding in findings)


def with_the_largest_batch(words):
    launch = load(Request("default", tuple(words)))
    dump = launch.dump
    model = Variant(launch, limits_of(dump.topology.chip))
    batch = model.largest_batch(model.candidate(dump.topology, dump.mesh, model.work.options))
    others = [word for word in words if not word.startswith("per_device_batch_size=")]
    return [*others, f"per_device_batch_size={batch:g}"] if batch else words


def main() -> None:
    seed, count, platform, *options = sys.argv[1:]
    draw = DRAWS[platform]
    rng = random.Random(int(seed))
    for number in range(int(count)):
        words = draw(rng)
        while not would_launch(words):
            words = draw(rng)
        if "largest" in options and number % 2:
            words = with_the_largest_batch(words)
        print(" ".join(words))


if __name__ == "__main__":
    main()
