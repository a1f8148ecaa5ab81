"""Launches as people have them: pasted commands, post-training, serving and the Hub."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import SHARDCTL, Result, cli, write

import shardctl

SMALL = ["model_name=qwen3-0.6b", "per_device_batch_size=1"]
TRAIN = ["python3", "-m", "maxtext.trainers.pre_train.train"]
QLORA = "lora.enable_lora=true lora.lora_rank=8 lora.lora_weight_qtype=nf4"
POST_TRAIN = "maxtext.trainers.post_train"


def dumped(*command, topology="v5e-8"):
    result = cli("dump", "-t", topology, "--", *command)
    assert result.status == 0, result.err
    return result


def tops(result):
    return {path.partition("/")[0] for path in result.json["arrays"]}


# Pasted commands


@pytest.mark.parametrize(
    "command",
    [
        "python3 -m maxtext.trainers.pre_train.train",
        "python3 -m maxtext.trainers.pre_train.train src/maxtext/configs//base.yml",
        "python3 -u -m MaxText.train src/MaxText/configs/base.yml",
        "TPU_NAME=x /usr/bin/python3.12 MaxText/train.py MaxText/configs/base.yml",
        "python3 -X dev -m MaxText.train --alsologtostderr MaxText/configs/base.yml",
        "nohup python -m MaxText.train_compile MaxText/configs/base.yml --verbosity=1",
    ],
)
def test_a_pasted_command_is_its_config_and_its_settings(command):
    assert dumped(*command.split(), *SMALL).out == cli("dump", *SMALL, "-t", "v5e-8").out


def test_a_commands_own_config_is_read():
    write("run.yml", "base_config: base.yml\nici_tensor_parallelism: 2\n")
    assert dumped(*TRAIN, "run.yml", *SMALL).json["mesh"]["tensor"] == 2


def test_a_config_that_is_not_here_is_said_to_be_maxtexts_own():
    assert "0.2.7's is used" in dumped(*TRAIN, "fork/configs/base.yml", *SMALL).err
    write("src/fork/configs/run.yml", "base_config: base.yml\nici_tensor_parallelism: 2\n")
    assert dumped(*TRAIN, "fork/configs/run.yml", *SMALL).json["mesh"]["tensor"] == 2


def test_the_entry_point_decides_the_job():
    assert "opt_state" in tops(dumped(*TRAIN, *SMALL, "model_call_mode=inference"))


def test_a_commands_variables_count_for_it_alone():
    assert dumped("M_ICI_TENSOR_PARALLELISM=4", *TRAIN, *SMALL).json["mesh"]["tensor"] == 4
    assert "M_ICI_TENSOR_PARALLELISM" not in os.environ


def test_explain_takes_its_pattern_before_the_command():
    own = ["-t", "v5e-8", "ici_tensor_parallelism=2"]
    result = cli("explain", "mlp/wo", *own, "--", *TRAIN, *SMALL, "ici_tensor_parallelism=4")
    assert "fsdp=4 × tensor=2" in result.out
    assert "params/decoder/layers/mlp/wo/kernel" in result.out


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("python3 -m maxtext.inference.vllm_decode", "vLLM keeps a paged cache"),
        ("python3 wrapper.py base.yml", "none of MaxText's trainers, so only running it"),
        ("python3 -m MaxText.train configs/mine.yml", "no such file"),
        ("python3 -m mine.vision.train", "none of MaxText's trainers, so only running it"),
        (f"python3 -m {POST_TRAIN}.rl.train_rl num_samplers_slices=1", "must both be"),
        (f"python3 -m {POST_TRAIN}.distillation.train_distill max_target_length=64", "teacher"),
        ("python3 -u", "names no module or script"),
        ("python3 -m MaxText.train -t v5e-16", "options go before the --"),
        ("python3 -m MaxText.train --fail-on=warning", "options go before the --"),
        ("python3 -m MaxText.train dcn_data_parallelism=2", "add --slices 2"),
        ("python3 -m MaxText.decode quantization=int8", "quantized for serving"),
        (f"python3 -m {POST_TRAIN}.sft.train_sft {QLORA}", "QLoRA"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(command, reason):
    result = cli("check", "-t", "v5e-8", "--", *command.split())
    assert result.status == 2
    assert reason in result.words


def test_the_mesh_that_is_advised_for_decoding_can_be_pasted():
    command = ["python3", "-m", "MaxText.decode", "model_name=llama3.1-8b"]
    advised = cli("plan", "-t", "v6e-8", "--", *command).out
    (words,) = [line.split() for line in advised.splitlines() if "ici_tensor" in line]
    assert "No mesh holds clearly less" in cli("plan", "-t", "v6e-8", "--", *command, *words).out


def test_a_renamed_key_names_its_successor():
    result = cli("dump", "mixtral-8x7b", "-t", "v5p-16", "fsdp_shard_on_exp=true")
    assert result.status == 2
    assert "shard_exp_on_fsdp" in result.words


def test_a_renamed_key_counts_for_the_maxtext_that_had_it():
    older = ["mixtral-8x7b", "-t", "v5p-16", "--maxtext", "2025-12"]
    renamed = cli("dump", *older, "fsdp_shard_on_exp=true")
    assert renamed.out == cli("dump", *older, "shard_exp_on_fsdp=true").out
    assert renamed.out != cli("dump", *older).out


def test_older_names_under_todays_rules_are_warned_of():
    result = cli("dump", "llama3.1-8b", "-t", "v5e-16", "--maxtext", "2026-01")
    assert "give that MaxText's own base.yml" in result.words


def test_the_note_on_older_names_is_one_line_and_once():
    rules = [[name, ["fsdp"] if name == "embed" else []] for name in ("embed", "mlp", "vocab")]
    older = {"mesh_axes": ["data", "fsdp"], "model_name": "default", "decoder_block": "llama2"}
    write("base.yml", json.dumps(older | {"logical_axis_rules": rules}))
    result = cli("diff", "base.yml", "base.yml weight_dtype=bfloat16", "-t", "v5e-16")
    (note,) = [line for line in result.err.splitlines() if "logical names" in line]
    assert note.endswith("--maxtext says otherwise")


# Post-training


def test_dpo_holds_a_reference_model_and_orpo_does_not():
    command = ["python3", "-m", f"{POST_TRAIN}.dpo.train_dpo", *SMALL]
    assert "reference" in tops(dumped(*command))
    assert "reference" not in tops(dumped(*command, "dpo.algo=orpo"))


def test_a_teacher_has_its_own_sizes():
    write(
        "distill.yml",
        "base_config: base.yml\n"
        "student_overrides: {model_name: qwen3-0.6b}\n"
        "teacher_overrides: {model_name: qwen3-8b}\n",
    )
    arrays = cli("dump", "distill.yml", "-t", "v5e-8").json["arrays"]
    assert arrays["params/token_embedder/embedding"]["shape"] == [151936, 1024]
    assert arrays["teacher/token_embedder/embedding"]["shape"] == [151936, 4096]


@pytest.mark.parametrize(
    ("settings", "devices"),
    [([], 16), (["trainer_devices_fraction=0.25"], 8), (["use_pathways=false"], 32)],
)
def test_rls_trainer_has_its_own_part_of_the_devices(settings, devices):
    command = ["python3", "-m", f"{POST_TRAIN}.rl.train_rl", "model_name=qwen3-0.6b", *settings]
    result = dumped(*command, topology="v5p-64")
    assert result.json["topology"]["devices"] == devices
    assert "holds 1.11 GiB of weights" in result.err


def test_a_teacher_needs_a_checkpoint():
    write("d.yml", "base_config: base.yml\nteacher_overrides: {model_name: default}\n")
    launch = ["check", "d.yml", "-t", "v5p-32", "--ignore", "unverified"]
    assert "the teacher has no checkpoint" in cli(*launch).words
    assert cli(*launch, "teacher_overrides.load_parameters_path=gs://bucket/0").status == 0


@pytest.mark.parametrize("job", ["rl", "serve"])
@pytest.mark.parametrize("command", ["check", "plan"])
def test_no_topology_is_advised_on_which_other_arrays_would_be_held(command, job):
    result = cli(command, "llama3.1-70b", "-t", "v5e-16", "--job", job)
    assert result.status == 1
    assert "-t " not in result.words


def test_a_cache_of_flaxs_is_not_planned_as_serving():
    arrays = "{params/w: [8], cache/mean: [8]}"
    assert (
        planned(write("m.yml", f"mesh: {{x: -1}}\narrays: {arrays}"), "-t", "v5e-4")["serving"]
        is None
    )


def planned(*arguments):
    return cli("plan", *arguments, "--format", "json").json


def test_a_lora_plan_counts_activations_and_adapters():
    launch = ["llama3.1-8b", "-t", "v6e-8", "--job", "sft", "lora.enable_lora=true"]

    def breakdown(*settings):
        return planned(*launch, *settings)["current"]["breakdown"]

    narrow = breakdown("lora.lora_rank=8", "per_device_batch_size=1")
    wide = breakdown("lora.lora_rank=16", "per_device_batch_size=2")
    assert wide["saved_activations"] == 2 * narrow["saved_activations"] > 0
    attention = 2 * (4096 + 4096) + 2 * (4096 + 1024)
    mlp = 3 * (4096 + 14336)
    values = 32 * 8 * (attention + mlp)  # for 8 more of rank, in each layer
    assert wide["state"] - narrow["state"] == values * 4 * 4  # with a gradient and two moments
    assert not planned(*launch, "lora.lora_rank=8", "per_device_batch_size=64")["current"]["fits"]


def test_a_plan_does_not_vouch_for_a_vision_tower():
    plan = planned("gemma3-4b", "-t", "v5p-8", "use_multimodal=true", "per_device_batch_size=1")
    assert plan["current"]["verdict"] == "unknown"
    assert plan["missing"]


# Serving


def test_three_ways_to_ask_for_serving():
    served = cli("dump", *SMALL, "-t", "v5e-8", "--serve")
    assert tops(served) == {"params", "cache"}
    assert dumped("python3", "-m", "maxtext.inference.decode", *SMALL).out == served.out
    assert cli("dump", *SMALL, "-t", "v5e-8", "model_call_mode=inference").out == served.out


def test_a_config_for_inference_suggests_serve():
    write("configs/inference/mine.yml", "base_config: base.yml\n")
    assert "--serve" in cli("dump", "configs/inference/mine.yml", *SMALL, "-t", "v5e-8").err


def test_the_largest_batch_and_context_fit_and_the_next_do_not():
    launch = ["llama3.1-8b", "weight_dtype=bfloat16"]
    room = planned(*launch, "-t", "v6e-8", "--serve")["serving"]

    def share(*settings):
        dump = shardctl.load(*launch, *settings, topology="v6e-8", mesh=room["mesh"], serve=True)
        return dump.bytes_per_device / dump.topology.chip.memory

    assert share(f"per_device_batch_size={room['largest_batch'] / 8}") <= 0.9
    assert share(f"per_device_batch_size={(room['largest_batch'] + 8) / 8}") > 0.9
    assert share(f"max_target_length={room['largest_context']}") <= 0.9
    assert share(f"max_target_length={room['largest_context'] + 8}") > 0.9


# Hugging Face

CONFIG = {"model_type": "qwen3", "hidden_size": 64, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "qwen3_next", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_5_moe_text", "moe_intermediate_size": 64}, "shared_expert"),
        ({"model_type": "qwen3_5_text", "layer_types": ["full_attention"]}, "each of the 32"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_a_layout_that_maxtext_lacks_is_refused(config, key):
    result = cli("dump", write("config.json", json.dumps(config)), "-t", "v5e-4")
    assert result.status == 2
    assert key in result.words


def test_kimi_k2_is_deepseek_v3():
    def parameters(model_type):
        config = write("config.json", json.dumps({"model_type": model_type}))
        return shardctl.load(config, topology="v5p-128").parameters

    assert parameters("kimi_k2") == parameters("deepseek_v3")


class Hub(BaseHTTPRequestHandler):
    """Answers as huggingface.co does, for three repositories."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.asked.append(self.path)
        body = json.dumps(CONFIG).encode()
        status = 200
        headers = {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": len(body)}
        if self.path.startswith("/team/gated/") and "Authorization" not in self.headers:
            status = 401
            headers["X-Error-Code"] = "GatedRepo"
        elif not self.path.startswith(("/team/open/", "/team/gated/")):
            status = 404
            headers["X-Error-Code"] = "RepoNotFound"
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in list(os.environ):
        if name.startswith("HF_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    yield server
    server.shutdown()
    server.server_close()


def from_the_hub(name, **variables):
    """In a process of its own, since huggingface_hub reads its variables once."""
    command = [*SHARDCTL, "dump", name, "-t", "v5e-4"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def test_only_the_config_is_fetched_and_then_it_is_cached(hub):
    first = from_the_hub("team/open")
    assert first.json["model"] == "open"
    files = {path for path in hub.asked if "/resolve/" in path}
    assert files == {"/team/open/resolve/main/config.json"}

    hub.asked.clear()
    assert from_the_hub("team/open", HF_HUB_OFFLINE="1").out == first.out
    assert hub.asked == []
    hub.shutdown()
    hub.server_close()
    assert from_the_hub("team/open").out == first.out
    assert "the Hub cannot be reached" in from_the_hub("team/other").words


def test_a_gated_and_a_missing_repository(hub):
    assert "is gated" in from_the_hub("team/gated").words
    assert from_the_hub("team/gated", HF_TOKEN="hf_abcdefgh").status == 0
    missing = from_the_hub("team/missing")
    assert missing.status == 2
    assert "no such repository on the Hub" in missing.words


def test_a_local_folder_wins_over_the_hub(hub):
    write("team/open/config.json", json.dumps(CONFIG | {"hidden_size": 32}))
    arrays = from_the_hub("team/open").json["arrays"]
    assert arrays["params/decoder/decoder_norm/scale"]["shape"] == [32]
    assert hub.asked == []


@pytest.mark.hub
def test_the_real_hub(tmp_path):
    result = from_the_hub("openai-community/gpt2", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
    assert result.json["totals"]["parameters"] == 124_439_808
