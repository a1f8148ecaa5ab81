"""What the probe cannot follow in a fork is shardctl's shortcoming, never the fork's refusal."""

import re

import pytest
from conftest import cli, environment
from forks import use_fork

pytestmark = pytest.mark.frameworks

MAXTEXT = environment("maxtext-gpu")
AXLEARN = environment("axlearn")
LAUNCH = ["qwen3-0.6b", "-t", "8xH100", "per_device_batch_size=1", "max_target_length=1024"]
LIVE = ["check", *LAUNCH, "--live", "--python", MAXTEXT]
TRACE = ["trace", *LAUNCH, "--no-compile", "--python", MAXTEXT]


def assert_unsupported(result, framework, missing):
    assert result.status == 2, result.words
    assert f"error: shardctl does not support this {framework}:" in result.words
    assert missing in result.words
    assert "refuse" not in result.words


@pytest.mark.parametrize(
    ("command", "name"),
    [
        pytest.param(LIVE, "get_shaped_inputs", id="live, a function"),
        pytest.param(LIVE, "allow_split_physical_axes", id="live, a setting that is read"),
        pytest.param(TRACE, "get_topology_mesh", id="trace, a function that is patched"),
        pytest.param(TRACE, "assert_params_sufficiently_sharded", id="trace, one that is called"),
        pytest.param(TRACE, "sharding_tolerance", id="trace, a setting that is read"),
        pytest.param(TRACE, "skip_jax_distributed_system", id="trace, a setting that is forced"),
    ],
)
def test_a_name_that_a_maxtext_fork_has_changed(monkeypatch, command, name):
    use_fork(monkeypatch, MAXTEXT, "maxtext", rf"\b{name}\b", f"{name}_renamed")
    assert_unsupported(cli(*command), "MaxText", name)


@pytest.mark.parametrize("command", [LIVE, TRACE], ids=["live", "trace"])
def test_a_signature_that_a_maxtext_fork_has_changed(monkeypatch, command):
    call = r"get_shaped_inputs\(topology_mesh, config"
    use_fork(monkeypatch, MAXTEXT, "maxtext", call, r"\g<0>, os")
    assert_unsupported(cli(*command), "MaxText", "get_shaped_inputs()")


def test_a_module_that_a_maxtext_fork_has_moved(monkeypatch):
    fork = use_fork(monkeypatch, MAXTEXT, "maxtext", r"\btrain_compile\b", "compile_ahead")
    trainers = fork / "trainers" / "pre_train"
    (trainers / "train_compile.py").rename(trainers / "compile_ahead.py")
    assert_unsupported(cli(*LIVE), "MaxText", "no module maxtext.trainers.pre_train.train_compile")


def test_an_attribute_error_of_the_forks_own_is_its_refusal(monkeypatch):
    use_fork(
        monkeypatch, MAXTEXT, "maxtext", r"config\.compile_topology != ", "config.misspelt != "
    )
    result = cli(*TRACE, "--format", "json")
    assert result.status == 1
    (refusal,) = [finding for finding in result.json["findings"] if finding["code"] == "refused"]
    assert "misspelt" in refusal["message"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "missing"),
    [
        ("_train_step_input_partition_specs", "_input_specs", "_train_step_input_partition_specs"),
        (r"def compile_train_step\(self", r"\g<0>, options", "compile_train_step()"),
        (r"\bmesh_axis_names\b", "mesh_axes_names", "mesh_axis_names"),
    ],
    ids=["a method", "a signature", "a field of the config"],
)
def test_what_an_axlearn_fork_has_changed(monkeypatch, pattern, replacement, missing):
    use_fork(monkeypatch, AXLEARN, "axlearn", pattern, replacement)
    model = "axlearn:text.gpt.c4_trainer:fuji-test"
    result = cli(
        "trace", model, "-t", "v4-16", "--mesh", "fsdp=-1", "--no-compile", "--python", AXLEARN
    )
    assert_unsupported(result, "AXLearn", missing)


TRAIN = ["python3", "-m", "maxtext.trainers.pre_train.train", "model_name=qwen3-0.6b", "run_name=r"]
ON_TPUS = ["check", "-t", "v6e-8", "--python", environment("maxtext")]


def test_live_settles_what_a_fork_leaves_unverified(monkeypatch):
    use_fork(monkeypatch, MAXTEXT, "maxtext", r"(?m)^class MlpBlock\b", r"# A fork\n\g<0>")
    launch = ["--", *TRAIN, "per_device_batch_size=1"]
    assert "error[unverified]" in cli(*ON_TPUS, *launch).out
    result = cli(*ON_TPUS, "--live", *launch)
    assert (result.status, "Its step lowers" in result.words) == (0, True), result.words


def test_an_unknown_xla_flag_is_a_finding(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag=true")
    result = cli(*ON_TPUS, "--live", "--", *TRAIN)
    assert result.status == 1
    assert re.search(r"error\[refused\].*xla_no_such_flag", result.words)
