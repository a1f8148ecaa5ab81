"""Against what MaxText's post-trainers hold with Tunix installed (`make record-post-training`)."""

import json
import lzma
import math
import shlex
from collections import Counter

import jax.numpy as jnp
import pytest
from conftest import FIXTURES, cli, write

import shardctl

RECORDED = lzma.decompress((FIXTURES / "maxtext-post-training.jsonl.xz").read_bytes())
RECORDS = [json.loads(line) for line in RECORDED.splitlines()]
TRAINERS = {
    "sft": "sft.train_sft",
    "dpo": "dpo.train_dpo",
    "distill": "distillation.train_distill",
    "rl": "rl.train_rl",
}


def command(job, *settings):
    return ["--", "python3", "-m", f"maxtext.trainers.post_train.{TRAINERS[job]}", *settings]


def words_of(record):
    if record["job"] != "distill":
        return ["-t", "v5p-16", *command(record["job"], "run_name=r", *record["args"])]
    settings = dict(
        word.split("=", 1) for word in ["base_config=post_train/distillation.yml", *record["args"]]
    )
    write("distill.yml", "\n".join(f"{key}: {value}" for key, value in settings.items()))
    return ["-t", "v5p-16", *command("distill", "distill.yml")]


def name_of(record):
    own = [word for word in record["args"] if not word.startswith("base_")]
    return " ".join([record["job"], own[0][:30], *own[-2:]])


def errors_of(*words):
    result = cli("check", "--format", "json", *words)
    if result.status == 2:
        return [result.words]
    findings = [finding for finding in result.json["findings"] if finding["severity"] == "error"]
    return [f"{finding['code']}: {finding['message']}; {finding['help']}" for finding in findings]


def has_adapters(record):
    return record["job"] == "sft" and "lora.enable_lora=true" in record["args"]


SET_UP = [record for record in RECORDS if "arrays" in record]


@pytest.mark.parametrize("record", [r for r in SET_UP if not has_adapters(r)], ids=name_of)
def test_the_state_is_the_trainers(record):
    assert cli("dump", "-o", "state.json", *words_of(record)).status == 0
    held = Counter()
    for array in shardctl.load("state.json").arrays.values():
        if array.shape:
            held[array.shape, array.dtype, array.shard_shape] += 1
    real = {(tuple(shape), dtype, tuple(shard)): n for shape, dtype, shard, n in record["arrays"]}
    assert held == real
    assert errors_of("--ignore", "unverified", *words_of(record)) == []


@pytest.mark.parametrize("record", [r for r in SET_UP if has_adapters(r)], ids=name_of)
def test_the_adapters_are_counted_as_the_trainer_holds_them(record):
    assert cli("dump", "-o", "state.json", *words_of(record)).status == 0
    frozen = shardctl.load("state.json")
    shapes = {array.shape for array in frozen.arrays.values()}
    adapters = [entry for entry in record["arrays"] if tuple(entry[0]) not in shapes]
    assert all(shape == shard for shape, _, shard, _ in adapters)

    def held(entries):
        return sum(
            n * math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype, _, n in entries
        )

    # An adapter and its two moments, to which a step adds a gradient.
    gradients = held(
        entry for entry in adapters if entry[3] % 3 == 0 and entry[1] == dtype_of(record)
    )
    planned = cli("plan", "--format", "json", *words_of(record)).json["current"]["breakdown"]
    assert planned["state"] - frozen.bytes_per_device == held(adapters) + gradients // 3


def dtype_of(record):
    return "bfloat16" if "weight_dtype=bfloat16" in record["args"] else "float32"


@pytest.mark.parametrize("record", [r for r in RECORDS if "error" in r], ids=name_of)
def test_what_the_trainer_refuses_is_an_error(record):
    assert errors_of("--ignore", "unverified", *words_of(record))


def test_a_step_that_was_never_compared_is_unverified():
    launch = ["-t", "v5p-64", *command("rl", "model_name=qwen3-0.6b", "run_name=r")]
    assert {error.partition(":")[0] for error in errors_of(*launch)} == {"unverified"}


def test_the_samplers_mesh_must_take_its_devices():
    rollout = shlex.split("rollout_tensor_parallelism=7 rollout_data_parallelism=3")
    errors = errors_of("-t", "v5p-128", *command("rl", "model_name=llama3.1-8b", *rollout))
    assert any("rollout_" in error and "32" in error for error in errors)


def test_the_samplers_weights_count():
    launch = ["-t", "v5p-128", *command("rl", "model_name=llama3.1-70b", "run_name=r")]
    (error,) = errors_of("--ignore", "unverified", *launch)
    assert error.startswith("exceeds-memory")
    assert "131 GiB" in error
    offer = error.rpartition("use ")[2].split()
    assert errors_of("--ignore", "unverified", *launch, *offer) == []


def test_a_preset_has_the_sampler_of_rls_own_config():
    assert errors_of("llama3.1-8b", "-t", "v5p-128", "--job", "rl", "--ignore", "unverified") == []
