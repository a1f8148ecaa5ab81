import itertools
import re
import shlex
import statistics

import pytest
from conftest import FIXTURES, ROOT, cli
from recorded import estimated, last_arguments, records

LLAMA = ["llama3.1-70b", "-t", "v5p-128", "per_device_batch_size=2", "max_target_length=8192"]
ON_GPUS = ["llama3.1-70b", "-t", "64xH100", "dcn_fsdp_parallelism=8", "max_target_length=8192"]
ON_GPUS += ["attention=cudnn_flash_te", "max_segments_per_seq=32"]


def plan(*words):
    return cli("plan", *words, "--format", "json").json


def current(*words):
    return plan(*words)["current"]


def tensors(*words):
    found = plan(*words)["tensors"]
    return {each["name"]: each["bytes"] for each in found if each["part"] == "saved_activations"}


def test_the_report(snapshot):
    assert cli("plan", *LLAMA).out == snapshot


def test_the_report_as_markdown(snapshot):
    words = [*LLAMA, "remat_policy=qkv_proj_offloaded", "--format", "markdown"]
    assert cli("plan", *words).out == snapshot


# Against compilers and published runs


@pytest.fixture(scope="module")
def held_out():
    found = records("peak-memory/held-out.jsonl")
    calibrated_on = [set(record["args"]) for record in records("peak-memory/calibration.jsonl")]
    assert not any(set(record["args"]) in calibrated_on for record in found)
    return [(record, estimated(record["args"])) for record in found]


def test_the_error_on_peaks_that_it_was_not_calibrated_on(held_out):
    errors = []
    for record, candidate in held_out:
        errors.append(abs(candidate.estimate.peak_bytes / record["peak_bytes"] - 1))
    assert len(errors) > 50
    assert statistics.median(errors) < 0.05


def test_what_is_said_to_fit_fitted_the_compiler(held_out):
    fitting = [pair for pair in held_out if pair[1].estimate.verdict == "fits"]
    assert len(fitting) > 40
    for record, candidate in fitting:
        assert record["peak_bytes"] <= candidate.topology.chip.memory, record


def test_the_host_holds_what_the_compiler_put_there(held_out):
    offloading = [pair for pair in held_out if "host_bytes" in pair[0]]
    errors = [
        abs(each.estimate.host_bytes / record["host_bytes"] - 1) for record, each in offloading
    ]
    assert len(errors) > 5
    assert statistics.median(errors) < 0.01


def test_step_times_of_models_that_the_fit_has_not_seen(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from calibrate_time import fitted, read_runs

    runs = read_runs()
    models = sorted({run.model for run in runs})
    errors = []
    for fold in range(3):
        unseen = models[fold::3]
        table = fitted([run for run in runs if run.model not in unseen])
        errors += [abs(run.error(table)) for run in runs if run.model in unseen]
    assert len(errors) == len(runs) > 90
    assert statistics.median(errors) < 0.12  # with a third of the models left out at once
    assert sum(error <= 0.2 for error in errors) > 0.65 * len(errors)


def test_the_efficiencies_in_use_are_still_a_fit_of_the_published_runs():
    """It says nothing of other launches, but fails if the formulas change with no new fit."""
    errors = []
    for run in records("published-runs.jsonl"):
        candidate = estimated(run["args"], topology=run["topology"], slices=run["slices"])
        errors.append(abs(candidate.seconds / run["step_seconds"] - 1))
    assert statistics.median(errors) < 0.05


@pytest.mark.parametrize(
    ("launch", "compiled_gib"),
    [
        (
            "llama3.1-70b -t v5p-256 per_device_batch_size=1 max_target_length=8192"
            " remat_policy=custom mlpwi=device mlpwo=device context=device query_proj=device"
            " key_proj=device value_proj=device out_proj=device",
            57.1,
        ),
        (
            "llama3.1-8b -t v6e-16 per_device_batch_size=2 max_target_length=4096"
            " logical_axis_rules=[[activation_batch,[data,expert]]]",
            71.8,
        ),
        (
            "qwen3-30b-a3b-base -t v5p-32 per_device_batch_size=0.25 max_target_length=64"
            " weight_dtype=bfloat16 opt_type=sgd",
            8.35,
        ),
    ],
)
def test_launches_that_the_first_release_got_wrong(launch, compiled_gib):
    planned = current(*launch.split())
    assert planned["errors"] == []
    assert planned["peak_bytes"] / 2**30 == pytest.approx(compiled_gib, rel=0.1)


def test_the_largest_batch_is_below_the_one_that_ran_out_of_memory():
    launch = (
        "default -t v4-384 --slices 2 ici_fsdp_parallelism=192 base_num_decoder_layers=32"
        " base_emb_dim=12288 base_mlp_dim=49152 base_num_query_heads=32 base_num_kv_heads=32"
    )
    assert 4 < current(*launch.split())["largest_batch"] < 8


def test_mfu_counts_the_operations_that_maxtext_does():
    # Google's table for this recipe has 303.765 TFLOP/s at 1,212.875 tokens/s.
    planned = current("deepseek3-671b", "-t", "tpu7x-256", "max_target_length=4096")
    per_token = planned["mfu"] * 256 * 1153.5e12 / planned["tokens_per_second"]
    assert per_token == pytest.approx(303.765e12 / 1212.875, rel=0.01)


# Memory


def test_a_custom_policy_counts_tensor_by_tensor():
    stream = 80 * 2 * 8192 * 8192 * 2
    words = [*LLAMA, "remat_policy=custom", "key_proj=device", "out_proj=offload"]
    assert tensors(*words) == {"decoder_layer_input": stream, "key_proj": stream // 8}
    assert current(*words)["host_bytes"] == stream


@pytest.mark.parametrize("key", ["mlpwi", "mlpwo"])
def test_a_tensor_that_the_backward_pass_does_not_have_is_not_kept(key):
    assert list(tensors(*LLAMA, "remat_policy=custom", f"{key}=device")) == ["decoder_layer_input"]


def test_an_edited_activation_rule_counts():
    words = ["llama3.1-8b", "-t", "v6e-16", "per_device_batch_size=2", "max_target_length=4096"]
    copied = [*words, "logical_axis_rules=[[activation_batch,[data,expert]]]"]
    assert tensors(*copied)["decoder_layer_input"] == 16 * tensors(*words)["decoder_layer_input"]
    assert cli("plan", *words).status == 0
    assert cli("plan", *copied).status == 1


def test_the_hosts_memory_is_a_limit_too():
    words = ["llama3.1-70b", "-t", "v5e-256", "remat_policy=minimal_offloaded"]
    result = cli("plan", *words, "per_device_batch_size=2", "--device-memory", "80GiB")
    assert "over on the host" not in result.words
    result = cli("plan", *words, "per_device_batch_size=4", "--device-memory", "80GiB")
    assert result.status == 1
    assert "over on the host" in result.words


def test_the_parts_add_up_to_the_peak():
    planned = plan(*LLAMA)
    for candidate in [planned["current"], *planned["launches"], *planned["candidates"]]:
        assert sum(candidate["breakdown"].values()) == candidate["peak_bytes"]
        seconds = candidate["seconds"]
        whole = seconds["compute"] + sum(seconds["waiting"].values())
        assert whole == pytest.approx(candidate["step_seconds"], abs=1e-4)


@pytest.mark.parametrize(
    ("launch", "shrunk"),
    [
        ("llama3.1-70b -t v5p-128 max_target_length=8192", "decoder_layer_input"),
        ("gemma2-2b -t v5p-16 max_target_length=4096 per_device_batch_size=4", "logits"),
        ("llama3.1-70b -t v5p-64 per_device_batch_size=1", "gradients"),
        ("llama3.1-8b -t v5p-64 remat_policy=minimal per_device_batch_size=4", "mlpwi_0"),
    ],
)
def test_the_setting_for_the_largest_tensor_shrinks_the_peak(launch, shrunk):
    words = [*launch.split(), "--device-memory", "20GiB"]  # with ample room there is no advice
    lines = cli("plan", *words).out.splitlines()
    index = next(at for at, line in enumerate(lines) if line.startswith("To shrink"))
    assert shrunk in lines[index]
    changed = current(*words, *lines[index + 1].split())
    assert changed["errors"] == []
    assert changed["peak_bytes"] < current(*words)["peak_bytes"]


@pytest.mark.parametrize(
    "words",
    [
        LLAMA,
        ON_GPUS,
        ["mixtral-8x7b", "-t", "v5p-64", "ici_expert_parallelism=4"],
        ["llama2-7b", "-t", "v5p-64", "ici_pipeline_parallelism=4"],
        ["llama3.1-8b", "-t", "v5e-256", "remat_policy=minimal_offloaded"],
    ],
)
def test_the_largest_batch_has_room_to_spare_and_one_more_has_not(words):
    largest = current(*words)["largest_batch"]
    assert current(*words, f"per_device_batch_size={largest}")["verdict"] == "fits"
    assert current(*words, f"per_device_batch_size={largest + 1}")["verdict"] != "fits"


@pytest.mark.parametrize(("room", "verdict"), [(1.25, "fits"), (1.05, "tight"), (0.99, "over")])
def test_near_the_limit_is_tight(room, verdict):
    planned = current(*LLAMA)
    needed = planned["peak_bytes"] - planned["breakdown"]["slack"]
    assert current(*LLAMA, "--device-memory", f"{int(needed * room)}B")["verdict"] == verdict


def test_a_gpu_launch_gets_the_share_that_jax_takes(monkeypatch):
    words = [*ON_GPUS, "per_device_batch_size=3"]
    assert cli("plan", *words).status == 0  # JAX grows past its first 75%
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    result = cli("plan", *words)
    assert result.status == 1
    assert "export XLA_CLIENT_MEM_FRACTION=0.95" in result.out
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.95")
    assert cli("plan", *words).status == 0
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "most")
    assert cli("plan", *words).status == 2


def test_no_verdict_rests_on_a_term_that_is_missing():
    words = [*LLAMA, "parameter_memory_host_offload=true", "param_scan_axis=0"]
    result = cli("plan", *words)
    assert result.status == 1
    assert "cannot tell" in result.words
    planned = plan(*words)
    assert planned["missing"] == ["parameter_memory_host_offload=true"]
    assert planned["current"]["verdict"] == "unknown"
    assert not planned["current"]["fits"]
    assert current(*words, "per_device_batch_size=64")["verdict"] == "over"


def test_a_copy_that_only_some_compilers_make_leaves_the_verdict_open():
    # libtpu 0.0.55 takes 34.4 GiB for this, and Google ran it in 31.2.
    words = ["llama3.1-8b", "-t", "v6e-64", "max_target_length=8192", "remat_policy=custom"]
    words += ["decoder_layer_input=offload", "out_proj=offload"]
    assert current(*words, "per_device_batch_size=5")["verdict"] == "unknown"
    assert "out_proj is offloaded" in cli("plan", *words, "per_device_batch_size=5").words
    assert current(*words, "per_device_batch_size=2")["verdict"] == "fits"


def test_tiles_with_a_needless_context_axis_gather_the_whole_batch():
    words = ["llama2-70b", "-t", "v6e-256", "max_target_length=16384", "num_vocab_tiling=8"]
    words += ["ici_context_parallelism=2", "allow_split_physical_axes=true"]
    assert current(*words, "per_device_batch_size=1")["breakdown"]["logits"] > 64 * 2**30
    assert current(*words, "per_device_batch_size=0.5")["breakdown"]["logits"] < 2**30


def test_muon_gathers_a_matrix_for_all_layers():
    words = ["qwen3-32b", "-t", "v6e-256", "per_device_batch_size=1", "opt_type=muon"]
    assert current(*words)["peak_bytes"] / 2**30 == pytest.approx(20.4, rel=0.1)  # as compiled


def test_no_offloading_is_advised_that_the_compiler_refuses():
    words = ["qwen3-next-80b-a3b", "-t", "v5p-128", "per_device_batch_size=16"]
    assert "offload" not in cli("plan", *words, "max_target_length=8192").out
    assert cli("check", *words, "remat_policy=custom", "decoder_layer_input=offload").status == 1


def test_it_says_what_it_does_not_know():
    planned = plan("qwen3.5-9b", "-t", "8xB200", "dtype=float32")
    assert planned["uncalibrated"] == ["B200", "the qwen3_5 family", "dtype=float32"]

    cli("dump", *LLAMA, "-o", "a.json")
    assert "activations and gradients are missing" in cli("plan", "a.json").words
    peaks = [candidate["peak_bytes"] for candidate in plan("a.json")["candidates"]]
    assert peaks == sorted(peaks)
    assert cli("plan", "a.json", "--global-batch", "64").status == 2


@pytest.mark.parametrize("setting", ["remat_policy=ful", "remat_policy=custom context=ofload"])
def test_a_misspelt_policy_is_refused(setting):
    assert cli("plan", *LLAMA, *setting.split()).status == 2


# Time


def test_every_axis_that_splits_weights_costs_time():
    words = ["llama3.1-70b", "-t", "v5e-256", "per_device_batch_size=1", "max_target_length=512"]
    transposed = current(*words, "ici_fsdp_parallelism=1", "ici_fsdp_transpose_parallelism=256")
    assert transposed["limited_by"] == "fsdp_transpose"


def test_a_slow_network_is_kept_for_the_axis_that_talks_least():
    planned = plan("llama3.1-8b", "-t", "v5e-256", "--slices", "4", "per_device_batch_size=1")
    assert planned["candidates"][0]["across_slices"] == {"data": 4}


def test_a_tensor_axis_wins_where_there_are_too_few_tokens_to_hide_the_weights():
    words = ["llama3.1-405b", "-t", "v5p-1024", "per_device_batch_size=1", "max_target_length=512"]
    assert plan(*words)["launches"][0]["mesh"]["tensor"] > 1


# The search


def is_short_of_memory_alone(checked):
    errors = [each for each in checked.json["findings"] if each["severity"] == "error"]
    return all("a step of" in each["message"] or each["code"] == "unverified" for each in errors)


def test_the_candidates_are_the_meshes_that_check_passes():
    words = ["mixtral-8x7b", "-t", "v6e-32", "per_device_batch_size=1"]
    spelling = "data={data},fsdp={fsdp},tensor={tensor},expert={expert}"
    passing = set()
    for data, fsdp, tensor, expert in itertools.product([1, 2, 4, 8, 16, 32], repeat=4):
        if data * fsdp * tensor * expert != 32:
            continue
        mesh = spelling.format(data=data, fsdp=fsdp, tensor=tensor, expert=expert)
        failing = cli("check", *words, "--mesh", mesh, "--format", "json")
        if failing.status == 0 or (failing.status == 1 and is_short_of_memory_alone(failing)):
            passing.add(mesh)

    candidates = plan(*words)["candidates"]
    assert {spelling.format(**candidate["mesh"]) for candidate in candidates} == passing
    assert len(passing) > 3


@pytest.mark.parametrize(
    "launch",
    [
        " ".join(LLAMA),
        "qwen3-30b-a3b -t 32xH100 per_device_batch_size=2 ici_tensor_parallelism=2",
        "llama3.1-70b -t v6e-256 --slices 2 per_device_batch_size=5 max_target_length=8192",
        "llama3.1-8b -t v5p-64 ici_pipeline_parallelism=4 remat_policy=custom context=device",
        "gemma3-27b -t v6e-64 per_device_batch_size=0.25 allow_split_physical_axes=true",
        "deepseek2-16b -t v5p-32 --slices 2 num_vocab_tiling=2 gradient_accumulation_steps=2",
    ],
)
def test_the_printed_arguments_pass_check_and_give_that_estimate(launch):
    words = launch.split()
    planned = plan(*words, "--top", "8")
    for candidate in [*planned["launches"], *planned["candidates"][:3]]:
        pasted = [*words, *shlex.split(candidate["arguments"])]
        assert cli("check", *pasted).status == (0 if candidate["fits"] else 1)
        again = current(*pasted)
        assert again["mesh"] == candidate["mesh"]
        for field in ("peak_bytes", "host_bytes", "step_seconds", "largest_batch"):
            assert again[field] == pytest.approx(candidate[field], rel=1e-6), candidate["arguments"]


def test_offloading_is_found_where_nothing_else_fits():
    words = ["llama3.1-70b", "-t", "v6e-256", "per_device_batch_size=5", "max_target_length=8192"]
    result = cli("plan", *words)
    assert result.status == 1
    assert "decoder_layer_input=offload" in last_arguments(result)
    assert cli("plan", *words, *last_arguments(result)).status == 0


def test_long_sequences_find_a_context_axis():
    words = ["llama3.1-405b", "-t", "v6e-256", "--slices", "4", "max_target_length=131072"]
    words.append("per_device_batch_size=0.015625")
    found = current(*words, *last_arguments(cli("plan", *words)))
    assert found["mesh"]["context"] > 1
    assert found["fits"]
    assert found["errors"] == []


def test_pipelines_are_tried_where_maxtext_builds_the_same_model():
    def stages(model):
        planned = plan(model, "-t", "v5p-64", "--slices", "4", "--top", "50")
        return {launch["mesh"]["stage"] for launch in planned["launches"]}

    assert stages("llama3.1-8b") == {1, 2, 4}
    assert stages("gpt-oss-20b") == {1}


@pytest.mark.parametrize("sequences", [64, 256, 3072, 4096])
def test_the_global_batch_is_held(sequences):
    words = ["llama3.1-70b", "-t", "v6e-256", "max_target_length=8192"]
    words.append("allow_split_physical_axes=true")
    launches = plan(*words, "--global-batch", sequences)["launches"]
    assert launches
    for launch in launches:
        found = current(*words, *launch["arguments"].split())
        assert found["fits"]
        assert found["errors"] == []
        tokens = found["tokens_per_second"] * found["step_seconds"]
        assert tokens == pytest.approx(sequences * 8192, rel=1e-4)


def test_a_tie_is_not_called_best():
    said = cli("plan", *ON_GPUS, "per_device_batch_size=8").words
    assert "launches tie for the fastest" in said
    assert "best" not in said


def test_accumulation_keeps_the_batch_where_nothing_else_fits():
    words = ["llama3.1-8b", "-t", "v5e-16", "per_device_batch_size=32", "max_target_length=8192"]
    settings = dict(word.split("=") for word in last_arguments(cli("plan", *words)))
    assert (
        int(settings["per_device_batch_size"]) * int(settings["gradient_accumulation_steps"]) == 32
    )


@pytest.mark.parametrize(
    ("model", "start", "too_small", "smallest"),
    [
        ("llama3.1-70b", "v6e-16", "v6e-32", "v6e-64"),
        ("llama3.1-8b", "v5e-1", "v5e-8", "v5e-16"),
        ("llama3.1-70b", "8xH100", "16xH100", "32xH100"),
    ],
)
def test_when_nothing_fits_it_names_the_smallest_topology(model, start, too_small, smallest):
    result = cli("plan", model, "-t", start)
    assert result.status == 1
    assert last_arguments(result)[:2] == ["-t", smallest]
    assert all(each["verdict"] == "tight" for each in plan(model, "-t", too_small)["launches"])


@pytest.mark.parametrize(
    "launch",
    [
        "llama3.1-8b -t v5e-16 ici_pipeline_parallelism=4",
        "llama3.1-70b -t v5p-128 --mesh fsdp=8,tensor=8 per_device_batch_size=2",
        "llama3.1-70b -t v5e-16 --slices 3 per_device_batch_size=1 dcn_data_parallelism=3",
        "llama3.1-70b -t v6e-256 max_target_length=8192 --global-batch 2048",
        "llama3.1-70b -t 8xH100",
        "a.json -t v5e-16",
    ],
)
def test_the_last_line_fits_when_it_is_pasted(launch):
    cli("dump", "llama3.1-70b", "-t", "v5e-256", "-o", "a.json")
    pasted = last_arguments(cli("plan", *launch.split()))
    if "-t" in pasted:
        launch = re.sub(r" (-t|--slices) \S+", "", launch)
    assert current(*launch.split(), *pasted)["verdict"] == "fits"


def test_a_spread_of_the_global_batch_that_is_given_is_kept():
    given = [*LLAMA, "gradient_accumulation_steps=4"]
    assert current(*given, "--global-batch", "512") == current(*given)


def test_a_custom_policy_may_lose_one_tensor():
    words = ["llama3.1-8b", "-t", "v5e-64", "per_device_batch_size=8", "remat_policy=custom"]
    words += ["decoder_layer_input=offload", "mlpwi_0=device", "mlpwi_1=offload"]
    assert "mlpwi_0=remat" in last_arguments(cli("plan", *words))


def test_no_mesh_is_advised_for_a_fault_that_every_mesh_has():
    file = FIXTURES / "mistakes/axis-used-twice.yml"
    assert "No mesh can launch this" in cli("plan", file).words
    planned = plan(file)
    assert planned["launches"] == planned["candidates"] == []
    assert planned["current"]["verdict"] == "fails"
    assert not planned["current"]["fits"]


def test_a_narrow_terminal_is_kept_to(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    *report, _ = cli("plan", *LLAMA).out.splitlines()
    assert max(map(len, report)) <= 60


def test_layers_that_a_scan_never_gives_experts_are_not_counted_with_them():
    words = ["llama4-17b-128e", "-t", "v5p-256", "override_model_config=true"]
    planned = current(*words, "inhomogeneous_layer_cycle_interval=1", "per_device_batch_size=1")
    assert planned["breakdown"]["gradients"] < planned["breakdown"]["state"] / 2


def test_a_mesh_that_would_not_launch_is_exit_1():
    assert cli("plan", *LLAMA, "ici_tensor_parallelism=2").status == 1


def test_less_than_a_sequence_per_device_needs_devices_that_share_one():
    words = ["llama3.1-70b", "-t", "v5e-256", "per_device_batch_size=0.25"]
    words.append("max_target_length=8192")
    result = cli("plan", *words)
    assert result.status == 1
    assert "fsdp=256 does not divide the 64 sequences" in result.words
    shared = current(*words, "ici_tensor_parallelism=4", "allow_split_physical_axes=true")
    assert shared["errors"] == []
    assert shared["fits"]
    assert shared["largest_batch"] in (0.25, 0.5, 0.75)


def test_broken_rules_are_named_before_more_chips_are():
    said = cli("plan", *LLAMA, "logical_axis_rules=[[embed,[fsdpp]]]").words
    assert "Fix the sharding rules first: the mesh has no axis fsdpp" in said
    assert "lower the batch" not in said


def test_the_fields_of_the_first_release_are_there():
    planned = plan("llama3.1-70b", "-t", "v6e-16", "per_device_batch_size=1")
    assert {"usable_bytes", "activations", "uncalibrated", "candidates"} <= set(planned)
    assert {"topology", "mesh", "peak_bytes", "arguments"} <= set(planned["smallest_topology"])
    fields = "mesh across_slices peak_bytes fits verdict breakdown step_seconds limited_by"
    assert {*fields.split(), "arguments", "largest_batch", "errors"} <= set(planned["current"])
    parts = {"state", "gradients", "saved_activations", "logits", "working_buffers"}
    assert parts <= set(planned["current"]["breakdown"])
