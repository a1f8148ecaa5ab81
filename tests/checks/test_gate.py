"""Exit 0 from `check` means that it launches and fits."""

import json
import lzma
import shlex

import pytest
from conftest import FIXTURES, cli, write

import shardctl

WIDE = lzma.decompress((FIXTURES / "maxtext-wide-launches.jsonl.xz").read_bytes())
SOUND = ["llama3.1-8b", "-t", "v5p-32", "per_device_batch_size=1"]
TRAIN = ["--", "python3", "-m", "maxtext.trainers.pre_train.train"]


def findings(*words):
    return cli("check", "--format", "json", *words).json["findings"]


def codes(*words):
    return [finding["code"] for finding in findings(*words)]


def matrix(model, topology, more=""):
    lines = f"[[matrix]]\nmodels = {json.dumps([model])}\ntopologies = {json.dumps([topology])}\n"
    write("shardctl.toml", lines + more)


# One check


@pytest.mark.parametrize(
    ("launch", "topology", "expected"),
    [
        ("llama3.1-8b per_device_batch_size=1", "v5p-32", []),
        ("llama3.1-70b per_device_batch_size=16", "v6e-256", ["exceeds-memory"]),
        ("llama3.1-70b", "v5e-8", ["exceeds-memory"]),
        ("llama3.1-8b per_device_batch_size=0.5", "v5p-32", ["indivisible"]),
        ("llama3.1-8b use_jax_splash=true", "v5p-32", ["unverified"]),
        ("llama3.1-70b logical_axis_rules=[[embed_vocab,[]]]", "v5p-128", ["replicated"]),
        ("llama3.1-8b load_parameters_path=nowhere/0/items", "v5p-32", ["restore-fails"]),
    ],
)
def test_one_model_the_matrix_and_the_api_agree(launch, topology, expected):
    def said(found):
        return [(each["code"], each["message"], each["help"]) for each in found]

    alone = cli("check", *launch.split(), "-t", topology, "--format", "json")
    assert [code for code, _, _ in said(alone.json["findings"])] == expected

    from_python = shardctl.check(shardctl.load(*launch.split(), topology=topology))
    assert [(f.code, f.message, f.help) for f in from_python] == said(alone.json["findings"])

    matrix(launch, topology)
    in_a_matrix = cli("check", "--format", "json")
    assert in_a_matrix.status == alone.status
    assert said(in_a_matrix.json["findings"]) == said(alone.json["findings"])


def test_a_refused_config_in_the_matrix_has_its_fix_and_its_line():
    matrix("llama3.1-8b ici_fsdp_parallelism=3 per_device_batch_size=0.5", "v5e-16")
    result = cli("check")
    assert result.status == 2
    assert "per_device_batch_size=1" in result.words
    assert "shardctl.toml:2" in result.words
    assert "command line" not in result.words


def test_a_models_own_value_beats_the_matrix():
    matrix("llama3.1-8b ici_tensor_parallelism=16", "v5p-32", 'set = ["ici_tensor_parallelism=1"]')
    assert "cannot be split 16 ways" in cli("check").words


@pytest.mark.parametrize("form", ["text", "json", "markdown", "github"])
def test_what_was_not_checked_is_said_in_every_format_and_beside_a_warning(form):
    unread = "load_parameters_path=gs://bucket/0/items"
    launch = ["llama3.1-70b", "-t", "v5p-128", "logical_axis_rules=[[embed_vocab,[]]]", unread]
    result = cli("check", *launch, "--format", form)
    assert result.status == 0
    assert "replicated" in result.out
    assert "bucket/0/items is remote" in (result.words if form == "text" else result.out)


# Memory


@pytest.mark.parametrize("batch", [1, 2, 3, 4, 16])
def test_memory_has_the_verdict_of_plan(batch):
    launch = ["llama3.1-70b", "-t", "v6e-256", f"per_device_batch_size={batch}"]
    launch.append("max_target_length=8192")
    planned = cli("plan", *launch)
    assert cli("check", *launch).status == planned.status
    assert batch in (2, 3) or planned.status == (batch > 1)


def test_a_preset_with_no_batch_gets_the_largest_that_fits():
    result = cli("check", "llama3.1-70b", "-t", "v6e-256", "--format", "json")
    assert result.status == 0
    batch = result.json["checked"]["largest_batch"]
    assert batch < 12  # MaxText's default, which is no choice of the user's
    assert codes("llama3.1-70b", "-t", "v6e-256", f"per_device_batch_size={batch}") == []
    assert codes("llama3.1-70b", "-t", "v6e-256", f"per_device_batch_size={2 * batch}") != []


def test_a_preset_fails_where_no_batch_fits():
    (finding,) = findings("llama3.1-8b", "-t", "v5e-16", "max_target_length=262144")
    assert finding["code"] == "exceeds-memory"
    assert "even the smallest step" in finding["message"]


def test_a_pasted_command_has_the_default_batch():
    assert codes("-t", "v6e-256", *TRAIN, "model_name=llama3.1-70b") == ["exceeds-memory"]


def test_the_host_must_hold_what_is_offloaded():
    offloading = ["remat_policy=custom", "decoder_layer_input=offload", "mlpwi=offload"]
    launch = ["llama3.1-70b", "-t", "v5p-512", "per_device_batch_size=12"]
    launch.append("max_target_length=8192")
    (finding,) = findings(*launch, *offloading)
    assert finding["code"] == "exceeds-memory"
    assert "on the host" in finding["message"]


def test_nothing_says_that_a_step_fits_where_there_is_only_a_state():
    cli("dump", *SOUND, "-o", "state.json")
    result = cli("check", "state.json")
    assert result.status == 0
    assert "Only the state" in result.words
    assert "launches and fits" not in result.words


# Values, and what is unverified


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("steps=1O00", "1O00"),
        ("checkpoint_period=", "checkpoint_period"),
        ("tokenizer_type=hf", "huggingface"),
        ("learning_rate=-1", "learning_rate"),
        ("enable_checkpointing=maybe", "maybe"),
    ],
)
def test_a_value_that_the_schema_refuses(setting, said):
    result = cli("check", *SOUND, setting)
    assert result.status != 0
    assert said in result.words
    assert "unverified" not in result.words


# Each stopped a real run of MaxText 0.2.7 on a CPU, or is its source's own condition.
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("steps=1 profiler=xplane", "the profiler would start at step 1"),
        ("checkpoint_period=0", "divides by checkpoint_period"),
        ("log_period=0", "divides by log_period"),
        ("base_output_directory=out", "Orbax needs an absolute path"),
        ("base_output_directory=gs:///out", "names no bucket"),
        ("head_dim=127 override_model_config=true", "RoPE needs an even head_dim"),
        ("mlp_activations=[silu,linaer] override_model_config=true", "tested with mlp_activations"),
    ],
)
def test_what_the_schema_lets_through(settings, said):
    (finding,) = findings(*SOUND, *settings.split())
    assert finding["severity"] == "error"
    assert said in finding["message"]


@pytest.mark.parametrize("blank", ["", " "])
def test_an_empty_argument_of_a_pasted_command(blank):
    result = cli("check", "-t", "v5p-32", *TRAIN, "model_name=llama3.1-8b", blank)
    assert result.status == 2
    assert "empty argument" in result.words


def test_settings_with_no_model_are_not_taken_for_the_default_one():
    result = cli("check", "-t", "v5p-8", "per_device_batch_size=1")
    assert result.status == 2
    assert "no MODEL" in result.words


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("--optimizer sgd --", "with --optimizer"),
        ("-- env -C fork", "does not follow -C"),
        ("-- JAX_PLATFORMS=cpu", "does not follow JAX_PLATFORMS=cpu"),
    ],
)
def test_a_pasted_command_that_would_run_otherwise(before, said):
    command = [*before.split(), *TRAIN[1:], "model_name=llama3.1-8b", "per_device_batch_size=1"]
    (finding,) = findings("-t", "v5p-32", *command)
    assert finding["code"] == "unverified"
    assert said in finding["message"]


def test_a_fix_with_an_option_goes_before_the_pasted_command():
    options = ["-t", "v6e-16", "--mesh", "tensor=16"]
    command = [*TRAIN, "model_name=llama3.1-8b", "per_device_batch_size=1"]
    offer = findings(*options, *command)[0]["help"].partition("before the --, use ")[2]
    assert findings(*options, *offer.split(), *command) == []


def test_plan_and_check_both_go_on_without_a_step_that_cannot_be_counted():
    launch = ["gemma3-4b", "-t", "v6e-16", "use_multimodal=true", "per_device_batch_size=1"]
    for command in ("check", "plan"):
        assert cli(command, *launch).status == 1
        assert cli(command, *launch, "--ignore", "unverified").status == 0


def test_everyday_keys_stay_verified():
    everyday = (
        "run_name=r7 base_output_directory=gs://bucket/out steps=5000 learning_rate=3e-4 "
        "warmup_steps_fraction=0.01 checkpoint_period=500 log_period=10 profiler=xplane "
        "dataset_type=hf hf_path=allenai/c4 tokenizer_type=huggingface tokenizer_path=org/model"
    )
    assert findings(*SOUND, *everyday.split()) == []


def test_unverified_names_the_key_and_its_line_and_can_be_ignored():
    lines = ["base_config: base.yml", "model_name: llama3.1-8b", "steps: 9", "use_jax_splash: true"]
    write("run.yml", "\n".join(lines))
    launch = ["run.yml", *SOUND[1:]]
    (finding,) = findings(*launch)
    assert (finding["severity"], finding["code"]) == ("error", "unverified")
    assert finding["message"].endswith("use_jax_splash=true")
    assert finding["at"] == [{"file": "run.yml", "line": 4}]
    for command in ("check", "plan"):
        assert cli(command, *launch).status == 1
        ignoring = cli(command, *launch, "--ignore", "unverified")
        assert ignoring.status == 0
        assert "launches and fits" not in ignoring.words


def test_an_unknown_flag_is_not_taken_for_one_of_absls():
    launch = ["check", "-t", "v5p-32", *TRAIN, "model_name=llama3.1-8b", "per_device_batch_size=1"]
    assert cli(*launch, "--alsologtostderr").status == 0
    result = cli(*launch, "--logits_via_embedding=true")
    assert result.status == 2
    assert "logits_via_embedding" in result.words


def test_any_train_py_is_not_maxtexts():
    write("train.py", "")
    result = cli("check", "-t", "v5p-32", "--", "python3", "train.py")
    assert result.status == 2
    assert "train.py" in result.words


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("wi_tile_fwd_mlp_dim=704", "no multiple of 128"),
        ("quantization=fp8_full use_qwix_quantization=true", "does not divide 768"),
        ("wo_tile_fwd_batch_seq=768", "need not fill tiles of 768"),
    ],
)
def test_tiles_that_megablox_refuses(settings, said):
    launch = ["qwen3-30b-a3b", *SOUND[1:], *shlex.split(settings)]
    assert said in cli("check", *launch).words
    assert findings(*launch, "megablox=false") == []


def test_launches_with_a_wide_choice_of_settings():
    """Drawn at random and lowered by MaxText (`make record-wide-launches`)."""
    records = [json.loads(line) for line in WIDE.splitlines()]
    passing = []
    refused = []
    for record in records:
        model, *others = record["args"]
        words = [model.removeprefix("model_name="), *others, "--ignore", "exceeds-memory"]
        result = cli("check", *words, "--format", "json")
        if result.status == 0:
            passing.append(record)
        elif result.status == 2 or {f["code"] for f in result.json["findings"]} != {"unverified"}:
            refused.append(record)
    assert [record["args"] for record in passing if record["verdict"] != "lowers"] == []
    assert [record["args"] for record in refused if record["verdict"] == "lowers"] == []
    assert len(passing) + len(refused) > 0.9 * len(records)  # the others are unverified


@pytest.mark.parametrize(
    "more",
    [
        "",
        "per_device_batch_size=1",
        "per_device_batch_size=7",
        "--serve",
        "--ignore exceeds-memory",
    ],
)
def test_the_last_paragraph_is_one_line(more):
    result = cli("check", "llama3.1-70b", "-t", "v6e-256", *more.split())
    assert result.out.splitlines()[-2] == ""
