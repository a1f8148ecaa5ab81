"""`check` and `plan` on a GPU's attention kernels, against what MaxText and the compiler did."""

import json
import lzma
import shlex

import pytest
from conftest import FIXTURES, cli
from recorded import estimated, last_arguments, records
from test_launches import (
    assert_fails_as_maxtext_does,
    check,
    codes,
    findings,
    name_of,
    offers_of,
    words_of,
)

STORED = lzma.decompress((FIXTURES / "maxtext-gpu-launches.jsonl.xz").read_bytes())
RECORDS = [json.loads(line) for line in STORED.splitlines()]
PEAKS = records("peak-memory/gpu-kernels.jsonl")

LLAMA = "llama3.1-70b -t 256xH100 hardware=gpu dcn_fsdp_parallelism=32"
ONE_SEQUENCE_EACH = f"{LLAMA} per_device_batch_size=1 max_target_length=8192"
CUDNN = "attention=cudnn_flash_te max_segments_per_seq=32"


def planned(launch):
    return cli("plan", *shlex.split(launch), "--format", "json").json


@pytest.mark.parametrize("record", RECORDS, ids=name_of)
def test_check_agrees_with_maxtext(record):
    result = check(*words_of(record))
    if record["verdict"] == "lowers":
        assert result.status == 0, result.words
    else:
        assert_fails_as_maxtext_does(record, result)
    for offer in offers_of(result):
        assert check(*words_of(record), *shlex.split(offer)).status == 0, offer


def test_the_trainer_refuses_a_packed_context_axis_even_for_synthetic_data():
    launch = f"{ONE_SEQUENCE_EACH} {CUDNN} ici_context_parallelism=2"
    assert codes(launch) == ["error context-parallelism"]
    assert codes(f"{launch} context_parallel_strategy=ring") == []
    assert codes(f"{launch} packing=false") == []


def test_packing_needs_its_segments_before_the_hardware_is_named():
    launch = "llama3.1-8b -t 16xH100 attention=cudnn_flash_te"
    assert codes(launch) == ["error refused-setting"]
    assert codes(f"{launch} hardware=gpu_multiprocess") == []


def test_the_default_attention_is_said_to_gather_the_batch():
    (finding,) = findings(ONE_SEQUENCE_EACH)
    assert finding["code"] == "copied-activation"
    assert finding["help"] == f"use {CUDNN}"
    one_sequence = 8192 * (64 + 8 + 8) * 128 * 2
    assert finding["bytes_per_device"] == 255 * one_sequence


@pytest.mark.parametrize(
    "launch",
    [
        f"{ONE_SEQUENCE_EACH} {CUDNN}",
        f"{ONE_SEQUENCE_EACH} attention=dot_product",
        f"{LLAMA} max_target_length=64",  # MaxText then chooses dot_product
        "qwen3-0.6b -t 1xH100",
        "llama3.1-70b -t v5p-256",
    ],
)
def test_no_other_attention_is(launch):
    assert codes(launch) == []


def test_a_soft_cap_is_not_sent_to_the_kernel_that_would_leave_it_out():
    offers = offers_of(check("gemma2-9b", "-t", "8xH100"))
    assert offers == {"attention=dot_product"}


@pytest.mark.parametrize("kernel", ["cudnn_flash_te", "cudnn_flash_jax"])
def test_cudnn_is_said_to_leave_out_a_soft_cap(kernel):
    launch = f"gemma2-9b -t 8xH100 attention={kernel} max_segments_per_seq=32"
    assert codes(launch) == ["warning attention-kernel"]
    assert findings(launch)[0]["help"] == "use attention=dot_product"
    assert codes(f"{launch} override_model_config=true attn_logits_soft_cap=0.0") == []


@pytest.mark.parametrize(
    ("model", "status"),
    [("llama3.1-8b", 1), ("deepseek2-16b", 1), ("qwen3-0.6b", 0), ("mistral-7b", 0)],
)
def test_a_soft_cap_is_refused_only_by_a_model_that_uses_it(model, status):
    assert check(model, "-t", "8xH100", "attn_logits_soft_cap=50.0").status == status


def test_the_fix_for_sinks_holds_once_the_hardware_is_named():
    (offer,) = offers_of(check("gpt-oss-20b", "-t", "16xH100"))
    assert codes(f"gpt-oss-20b -t 16xH100 hardware=gpu {offer}") == []


@pytest.mark.parametrize("record", PEAKS, ids=name_of)
def test_the_estimate_of_a_kernel_that_it_was_not_fitted_to(record):
    estimate = estimated(record["args"]).estimate
    assert 0.94 < estimate.peak_bytes / record["peak_bytes"] < 1.13


def test_a_plan_changes_the_kernel_that_is_not_split():
    result = cli("plan", *shlex.split(ONE_SEQUENCE_EACH))
    assert result.status == 1
    advised = shlex.join(last_arguments(result))
    assert CUDNN in advised
    assert planned(f"{ONE_SEQUENCE_EACH} {advised}")["current"]["verdict"] == "fits"


def test_a_plan_splits_packed_sequences_in_a_ring():
    launch = f"{LLAMA} {CUDNN} per_device_batch_size=0.125 max_target_length=131072"
    advised = shlex.join(last_arguments(cli("plan", *shlex.split(launch))))
    assert "ici_context_parallelism=" in advised
    assert "context_parallel_strategy=ring" in advised
    assert cli("plan", *shlex.split(f"{launch} {advised}")).status == 0


@pytest.mark.parametrize(
    "giving_way",
    [
        "attention=cudnn_flash_jax ici_context_parallelism=2",
        "attention=cudnn_flash_jax max_segments_per_seq=32 -t 256xA100-80GB",
        "attention=cudnn_flash_te max_segments_per_seq=32 dtype=float32",
    ],
)
def test_a_kernel_that_gives_way_needs_the_memory_of_dot_product(giving_way):
    launch = f"{ONE_SEQUENCE_EACH} {giving_way}"
    if "-t " in giving_way:
        launch = launch.replace("-t 256xH100", "")
    plain = planned(f"{launch} attention=dot_product")["current"]["peak_bytes"]
    assert planned(launch)["current"]["peak_bytes"] == plain
