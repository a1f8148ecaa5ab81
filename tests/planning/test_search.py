"""The search finds what its own figures allow, and the terms that those figures need."""

import random
import shlex
import statistics
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, cli
from recorded import estimated, last_arguments, records

from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Request
from shardctl.planning.meshes import find_launches
from shardctl.report.advice import arguments
from shardctl.search.launches import configured
from shardctl.sources.load import load

LORA = "llama3.1-70b -t v5p-8 --job sft lora.enable_lora=true lora.lora_rank=16"
LORA += " per_device_batch_size=1 max_target_length=2048"


def searched(words):
    return find_launches(load(Request("default", tuple(words))), seeks_remedies=False)


def test_planning_again_from_the_advice_finds_nothing_clearly_faster(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from memory_cases import random_gpu_launch, random_launch

    rng = random.Random(7)
    advised = 0
    for draw in [random_launch, random_launch, random_gpu_launch] * 12:
        words = draw(rng)
        try:
            first = searched(words)
        except ShardctlError:
            continue
        if first.advised:
            advised += 1
            again = searched([*words, *shlex.split(arguments(first, first.advised))])
            assert again.advised is again.current, words
    assert advised > 25


@pytest.mark.parametrize(
    ("launch", "wanted"),
    [
        (
            "llama3.1-70b -t v5p-256 max_target_length=131072 per_device_batch_size=1",
            ["ici_context_parallelism=4", "gradient_accumulation_steps=4"],
        ),
        (
            "llama3.1-8b -t v6e-32 per_device_batch_size=2 ici_expert_parallelism=2",
            ["ici_fsdp_parallelism=32", "ici_expert_parallelism=1"],
        ),
        (LORA, ["weight_dtype=bfloat16"]),
        (f"{LORA} scan_layers=false", ["weight_dtype=bfloat16"]),
        (
            "qwen3-30b-a3b -t tpu7x-8 per_device_batch_size=1 ici_expert_parallelism=8",
            ["use_ring_of_experts=true", "use_ragged_sort=true"],
        ),
    ],
    ids=["context", "a faulty axis", "frozen weights", "unscanned", "a ring"],
)
def test_what_is_advised(launch, wanted):
    advice = last_arguments(cli("plan", *launch.split()))
    assert set(wanted) <= set(advice)
    assert cli("check", *launch.split(), *advice).status == 0


def test_check_narrows_frozen_weights_before_it_asks_for_more_chips():
    words = cli("check", *LORA.split()).words
    assert "weight_dtype=bfloat16" in words
    assert "topology" not in words


def test_a_launch_that_is_slower_than_the_configured_one_says_so():
    launch = ["llama3.1-8b", "-t", "v5p-16", "per_device_batch_size=4", "remat_policy=minimal"]
    needed = cli("check", *launch, "--format", "json").json["checked"]["needed_bytes"]
    words = cli("plan", *launch, "--device-memory", f"{needed / 2**30 * 1.01:.2f}GiB").words
    assert "with room to spare" in words
    assert "% more time" in words


def test_no_shrinking_with_ample_room_and_no_speed_far_over():
    roomy = cli("plan", "llama3.1-8b", "-t", "v5p-64", "per_device_batch_size=2").out
    assert ("To shrink" in roomy, "a step" in roomy) == (False, True)
    over = cli("plan", "llama3.1-8b", "-t", "v5p-64", "per_device_batch_size=256").out
    assert ("To shrink" in over, "a step" in over) == (True, False)


@pytest.mark.parametrize(
    ("launch", "launches"),
    [
        ("qwen3-30b-a3b -t v5p-64", False),
        ("qwen3-30b-a3b -t v6e-64", True),
        ("qwen3-next-80b-a3b -t v6e-64 ici_tensor_parallelism=2", False),
        ("deepseek2-16b -t tpu7x-64 ici_tensor_parallelism=2", True),
        ("gpt-oss-20b -t tpu7x-64", False),
        ("deepseek2-16b -t v5e-64", True),
    ],
)
def test_the_widths_that_the_ragged_sort_takes(launch, launches):
    """As MaxText 0.2.7 lowered them, or failed its assertion on the row partitions."""
    more = "ici_expert_parallelism=4 use_ragged_sort=true allow_split_physical_axes=true"
    result = cli("check", *launch.split(), *more.split(), "--ignore", "exceeds-memory")
    assert ("the ragged sort needs" not in result.words) == launches


# The margin, and the terms


@pytest.mark.parametrize("name", ["calibration", "held-out", "gpu-kernels", "fresh"])
def test_no_recorded_launch_that_is_over_is_said_to_fit(name):
    found = records(f"peak-memory/{name}.jsonl")
    assert len(found) > 10
    for record in found:
        if record["peak_bytes"] > 15 * 2**30:  # the smallest chip has more
            candidate = configured(load(Request("default", tuple(record["args"]))))
            if record["peak_bytes"] > candidate.variant.estimator.limits.device:
                assert candidate.verdict != "fits", record


def test_pipelined_collectives_take_memory(monkeypatch):
    errors = []
    for record in records("peak-memory/xla-flags.jsonl"):
        monkeypatch.delenv("XLA_FLAGS")
        without = estimated(record["args"]).needed
        monkeypatch.setenv("XLA_FLAGS", record["xla_flags"])
        needed = estimated(record["args"]).needed
        assert (needed > without) == ("pipelined" in record["xla_flags"])
        errors.append(abs(needed / record["peak_bytes"] - 1))
    assert statistics.median(errors) < 0.06
    assert max(errors) < 0.15


def post_training(record):
    """A teacher sees no command line, so all goes into a file."""
    name = {"distill": "distillation"}.get(record["job"], record["job"])
    settings = {"base_config": f"post_train/{name}.yml"}
    for word in record["args"]:
        key, _, value = word.partition("=")
        outer, _, inner = key.rpartition(".")
        (settings.setdefault(outer, {}) if outer else settings)[inner] = yaml.safe_load(value)
    Path("run.yml").write_text(yaml.dump(settings))
    return configured(load(Request("run.yml", job=record["job"], topology=record["topology"])))


def test_the_post_trainers_peaks():
    errors = []
    for record in records("peak-memory/post-training.jsonl"):
        candidate = post_training(record)
        if not candidate.variant.work.missing:
            errors.append(candidate.needed / record["peak_bytes"] - 1)
    assert len(errors) > 12
    assert statistics.median(map(abs, errors)) < 0.06
    assert min(errors) > -0.15


def test_dpo_takes_two_sequences_and_the_references_pass():
    def seconds(job, *more):
        words = ["model_name=qwen3-8b", "max_target_length=2048", *more]
        return estimated(words, topology="v5p-16", job=job).timing.compute

    pairs = seconds("dpo", "per_device_batch_size=2", "dpo.algo=orpo")
    assert pairs == pytest.approx(seconds("sft", "per_device_batch_size=4"))
    assert seconds("dpo", "per_device_batch_size=2") / pairs == pytest.approx(1.27, abs=0.03)


def test_small_ironwood_slices():
    runs = [run for run in records("published-runs.jsonl") if run["topology"] == "tpu7x-8"]
    assert len(runs) == 3
    for run in runs:
        modelled = estimated(run["args"], topology="tpu7x-8").seconds
        assert modelled == pytest.approx(run["step_seconds"], rel=0.15)


def test_frozen_weights_need_no_gradient():
    words = ["model_name=llama3.1-8b", "weight_dtype=bfloat16", "per_device_batch_size=1"]
    lora = ["lora.enable_lora=true", "lora.lora_rank=16"]
    full, frozen = (estimated(each, topology="v5p-8", job="sft") for each in (words, words + lora))
    assert frozen.seconds / full.seconds == pytest.approx(0.75, abs=0.05)
