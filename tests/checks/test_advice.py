"""Advice holds: every fix and every advised launch, pasted, passes `check`."""

import random
import re
import shlex

import pytest
from conftest import cli

MODELS = [
    "llama3.1-8b", "llama3.1-70b", "qwen3-4b", "gemma3-12b", "mixtral-8x7b", "qwen3-30b-a3b",
    "deepseek2-16b", "gpt-oss-20b", "qwen3.5-9b",
]  # fmt: skip
TOPOLOGIES = ["v5e-16", "v5e-64", "v6e-32", "v5p-32", "v5p-128", "v5e-16 --slices 4", "16xH100"]
MESHES = [
    "",
    "",
    "ici_tensor_parallelism=4",
    "ici_tensor_parallelism=16",
    "ici_context_parallelism=2",
    "ici_tensor_sequence_parallelism=2",
    "ici_context_parallelism=2 ici_tensor_sequence_parallelism=2",
    "ici_fsdp_parallelism=1 ici_data_parallelism=-1",
    "ici_fsdp_parallelism=3",
    "--mesh fsdp=-1",
    "--mesh fsdp=-1,tensor=4",
    "--mesh data=-1,fsdp=2",
]
OTHERS = [
    "",
    "",
    "remat_policy=minimal",
    "gradient_accumulation_steps=4",
    "quantization=int8",
    "dropout_rate=0.1",
    "optimizer_memory_host_offload=true",
    "parameter_memory_host_offload=true param_scan_axis=0",
    "record_internal_nn_metrics=1",
    "load_parameters_path=gs://bucket/0/items",
    "logical_axis_rules=[[embed,[]]]",
]
OFFER = re.compile(r"\b(use|replace the topology with) ((?:\w+=|-).*?)(?=; |: |$)", re.MULTILINE)


def launch_of(seed):
    draw = random.Random(seed).choice
    model = draw(MODELS)
    topology = draw(TOPOLOGIES)
    words = shlex.split(f"{draw(MESHES)} {draw(OTHERS)}")
    words.append(f"per_device_batch_size={draw([0.25, 0.5, 1, 1, 2, 4, 16])}")
    words.append(f"max_target_length={draw([2048, 4096, 8192, 32768, 3000])}")
    if "H100" in topology:
        words += ["hardware=gpu", f"attention={draw(['dot_product', 'cudnn_flash_te'])}"]
    if draw(range(6)) == 0:
        words += ["--job", "sft"]
    return model, ["-t", *topology.split()], words


def offers_of(result):
    if result.status == 2:
        return OFFER.findall(result.err)
    errors = [finding for finding in result.json["findings"] if finding["severity"] == "error"]
    return OFFER.findall("\n".join(finding["help"] for finding in errors))


def may_be_unverified(result):
    if result.status == 2:  # a config that is refused says nothing of the rest
        return True
    messages = " ".join(finding["message"] for finding in result.json["findings"])
    return "has not been tested" in messages or "does not count" in messages


def errors_of(*words):
    result = cli("check", *words, "--format", "json")
    assert result.status != 2, result.err
    errors = [finding for finding in result.json["findings"] if finding["severity"] == "error"]
    return [finding["message"] for finding in errors]


@pytest.mark.parametrize("seed", range(60))
def test_every_fix_passes_check(seed):
    model, topology, words = launch_of(seed)
    result = cli("check", model, *topology, *words, "--format", "json")
    # No fix is for a doubt that the launch came with.
    known = ["--ignore", "unverified"] if may_be_unverified(result) else []
    for verb, offer in set(offers_of(result)):
        place = topology if verb == "use" else []
        assert errors_of(model, *place, *words, *shlex.split(offer), *known) == [], offer


@pytest.mark.parametrize("seed", range(100, 125))
def test_every_advised_launch_passes_check(seed):
    model, topology, words = launch_of(seed)
    result = cli("plan", model, *topology, *words, "--format", "json")
    if result.status == 2:  # the config is refused, and the test above has its fix
        return
    known = ["--ignore", "unverified"] if result.json["unverified"] else []
    advised = [launch for launch in result.json["launches"] if launch["fits"]]
    for launch in advised[:3] + advised[3:][-2:]:
        pasted = shlex.split(launch["arguments"])
        assert errors_of(model, *topology, *words, *pasted, *known) == [], pasted


def test_the_seeds_have_fixes_to_paste():
    offers = []
    for seed in range(12):
        model, topology, words = launch_of(seed)
        offers += offers_of(cli("check", model, *topology, *words, "--format", "json"))
    assert len(offers) >= 6


def test_a_fix_under_mesh_is_spelt_with_mesh():
    launch = "llama3.1-8b -t v5e-16 --slices 4 --mesh fsdp=-1 per_device_batch_size=0.5"
    offers = offers_of(cli("check", *launch.split(), "--format", "json"))
    assert offers
    assert not any("_parallelism" in offer for _, offer in offers)


SHORT = "-t v5p-8 per_device_batch_size=1 max_target_length=1024"
LONG = "-t v6e-16 per_device_batch_size=0.25 max_target_length=131072"


@pytest.mark.parametrize(
    ("launch", "more", "harmful"),
    [
        (SHORT, "load_parameters_path=gs://bucket/0/items", "pipeline_parallelism"),
        (SHORT, "parameter_memory_host_offload=true param_scan_axis=0", "pipeline_parallelism"),
        (LONG, "--job dpo", "num_vocab_tiling"),
    ],
)
def test_plan_leaves_out_what_this_launch_cannot_have(launch, more, harmful):
    def advised(words):
        result = cli("plan", "llama3.1-8b", *words.split(), "--top", "20", "--format", "json")
        return " ".join(each["arguments"] for each in result.json["launches"])

    assert harmful in advised(launch)
    assert harmful not in advised(f"{launch} {more}")


def test_plan_advises_no_mesh_whose_memory_it_cannot_count():
    launch = "llama3.1-8b -t v5p-32 per_device_batch_size=0.5 ici_tensor_sequence_parallelism=2"
    planned = cli("plan", *launch.split(), "max_target_length=32768", "--format", "json").json
    meshes = [each["mesh"] for each in planned["launches"]]
    assert meshes
    assert not any(mesh.get("context", 1) > 1 < mesh.get("tensor_sequence", 1) for mesh in meshes)
