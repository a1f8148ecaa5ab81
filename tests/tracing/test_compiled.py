"""What is read from the real compilers' reports, and what `diff` and `plan` make of it."""

import json
import lzma
import re
from collections import Counter

import pytest
from conftest import EXAMPLES, FIXTURES, cli, environment, write

from shardctl.checks import compiled
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.mesh import MeshPlan
from shardctl.core.request import Request
from shardctl.core.topology import parse_topology
from shardctl.planning import complete
from shardctl.planning.confirm import apply_compiler
from shardctl.planning.meshes import find_launches
from shardctl.report import advice, plan, text
from shardctl.report.spans import plain
from shardctl.report.trace import document, to_json
from shardctl.search.candidates import Compiled
from shardctl.sources.live import failures
from shardctl.sources.live.answers import RealStep, Reports
from shardctl.sources.load import load
from shardctl.tracing import analysed

MIB = 2**20
GIB = 2**30

# Of examples/remat_step.py, in bfloat16.
LAYERS = 6
ONE_WEIGHT = 1024 * 4096 * 2
SAVED = LAYERS * 8192 * 4096 * 2
OFFLOADED = LAYERS * 8192 * 1024 * 2
LINE_OF_HIDDEN = 28

# What the probe says beside the compiler's reports, and the recordings lack.
NOT_RECORDED = dict.fromkeys(
    ["name", "flops", "batch", "offloads", "donated", "uneven", "unruled_constraints"]
) | {"called": None, "stopped": None, "dry_run": None, "variables": {}}
RECORDED = ["tpu", "tpu-slices", "tpu-older", "gpu"]
MAXTEXT = ["--python", environment("maxtext")]
SMALL_LAUNCH = ["qwen3-0.6b", "-t", "v5e-8", "per_device_batch_size=1", "max_target_length=1024"]


def recorded(name):
    """`make record-traces` writes these."""
    stored = json.loads(lzma.decompress((FIXTURES / "traces" / f"{name}.json.xz").read_bytes()))
    topology = parse_topology(stored["topology"])
    mesh = MeshPlan({"fsdp": -1}).on(topology)
    step = RealStep(NOT_RECORDED | stored["answer"], Reports(**stored["reports"]), topology, mesh)
    return analysed(step, "remat_step.py:build")


def as_stored(name):
    trace = recorded(name)
    return json.loads(json.dumps(to_json(trace, trace.findings)))


@pytest.mark.parametrize("name", RECORDED)
def test_what_is_offloaded_counts_on_the_host_and_not_on_the_device(name):
    memory = recorded(name).memory
    assert OFFLOADED <= memory.host < OFFLOADED + 16 * MIB
    assert SAVED < memory.peak < 2 * SAVED
    assert sum(buffer.bytes for buffer in memory.buffers) <= memory.peak


@pytest.mark.parametrize("name", RECORDED)
def test_the_largest_buffer_is_the_saved_activation(name):
    largest = recorded(name).memory.buffers[0]
    assert largest.kind == "saved activation"
    assert largest.bytes == SAVED
    assert largest.shape == (LAYERS, 8192, 4096)


@pytest.mark.parametrize("name", ["tpu", "tpu-slices", "gpu"])
def test_a_buffer_has_its_name_and_its_line(name):
    largest = recorded(name).memory.buffers[0]
    assert largest.name == "hidden"
    assert largest.source.at.line == LINE_OF_HIDDEN


def test_a_compiler_that_misplaces_lines_shows_none():
    trace = recorded("tpu-older")
    assert {collective.source.at for collective in trace.collectives} == {None}
    assert "loses source lines" in trace.dump.notes[0].message


def test_a_gpu_gathers_each_weight_twice_and_scatters_its_gradient():
    sizes = Counter()
    for collective in recorded("gpu").collectives:
        sizes[collective.kind] += collective.bytes
    assert sizes == {
        "all-gather": 2 * 2 * LAYERS * ONE_WEIGHT,
        "reduce-scatter": 2 * LAYERS * ONE_WEIGHT // 8,
    }


@pytest.mark.parametrize("name", RECORDED)
def test_only_traffic_between_slices_is_said_to_cross_them(name):
    collectives = recorded(name).collectives
    assert any(each.crosses_slices for each in collectives) == (name == "tpu-slices")
    assert all(each.seconds > 0 for each in collectives)


def test_the_report_of_a_compiled_step(snapshot):
    trace = recorded("tpu")
    lines = [plain(line) for line in text.lines(document(trace._replace(findings=[]), []), 80)]
    assert lines[0].startswith("It fits")
    assert len(lines) <= 40
    assert lines == snapshot


# diff


def diff(before, after, *options):
    return cli(
        "diff", write("a.json", json.dumps(before)), write("b.json", json.dumps(after)), *options
    )


def test_lines_that_have_moved_are_no_difference():
    after = as_stored("gpu")
    for collective in after["collectives"]:
        collective["at"]["line"] += 3
    result = diff(as_stored("gpu"), after)
    assert result.status == 0
    assert "No differences in the arguments, the collectives or the peak" in result.words


def with_a_new_gather():
    trace = as_stored("tpu")
    at = {"file": "model.py", "line": 7}
    gather = {"kind": "all-gather", "axes": ["fsdp"], "calls": 2, "bytes": GIB, "at": at}
    trace["collectives"].append(gather)
    return trace


def with_a_higher_peak():
    trace = as_stored("tpu")
    trace["memory"]["peak_bytes"] += GIB
    trace["memory"]["buffers"][0]["bytes"] += GIB
    return trace


@pytest.mark.parametrize(
    ("changed", "fail_on", "status", "status_the_other_way"),
    [
        (with_a_new_gather, "any", 1, 1),
        (with_a_new_gather, "placement", 1, 0),
        (with_a_new_gather, "memory", 0, 0),
        (with_a_higher_peak, "any", 1, 1),
        (with_a_higher_peak, "placement", 0, 0),
        (with_a_higher_peak, "memory", 1, 0),
    ],
)
def test_which_differences_fail(changed, fail_on, status, status_the_other_way):
    assert diff(as_stored("tpu"), changed(), "--fail-on", fail_on).status == status
    assert diff(changed(), as_stored("tpu"), "--fail-on", fail_on).status == status_the_other_way


def test_a_difference_says_where_it_comes_from():
    gather = diff(as_stored("tpu"), with_a_new_gather())
    assert "new: all-gather over fsdp per step 1.00 GiB in 2 calls at model.py:7" in gather.words
    write("model.py", "")
    annotated = diff(as_stored("tpu"), with_a_new_gather(), "--format", "github")
    assert "file=model.py,line=7" in annotated.out
    assert "+1.00 GiB saved activation hidden" in diff(as_stored("tpu"), with_a_higher_peak()).words


def test_the_arrays_of_a_stored_trace_are_compared_as_those_of_a_dump():
    before = json.loads((FIXTURES / "releases/0.2.0/traces/trace.json").read_text())
    after = json.loads(json.dumps(before))
    weights = after["inputs"]["params/weights"]
    weights |= {"spec": [[], [], []], "shard_shape": weights["shape"]}
    assert diff(before, before).status == 0
    assert "placement: 1 array moved, +3.50 MiB per device" in diff(before, after).words
    (change,) = diff(before, after, "--format", "json").json["arrays"]
    assert change["path"] == "params/weights"
    assert change["before"]["shard_shape"] == [4, 64, 512]
    assert change["after"] == {
        key: weights[key] for key in ("shape", "dtype", "spec", "shard_shape")
    }


def test_a_step_that_no_longer_compiles_fails_any_threshold():
    refused = as_stored("tpu") | {"backend": None, "collectives": None, "outputs": None}
    refused["findings"] = [{"code": "refused", "severity": "error"}]
    assert diff(as_stored("tpu"), refused, "--fail-on", "memory").status == 1
    assert diff(refused, as_stored("tpu")).status == 2


def test_traces_that_cannot_be_compared_are_refused():
    assert "was compiled for a GPU" in diff(as_stored("tpu"), as_stored("gpu")).words
    without_a_peak = as_stored("tpu")
    without_a_peak["memory"]["peak_bytes"] = None
    assert diff(as_stored("tpu"), without_a_peak, "--fail-on", "memory").status == 2
    assert "one side is a trace" in cli("diff", "a.json", "qwen3-0.6b -t v5e-8").words
    assert cli("diff", "a.json", "a.json", "-t", "v5e-8").status == 2


@pytest.mark.parametrize("key", ["mesh", "inputs", "outputs", "collectives", "memory", "findings"])
@pytest.mark.parametrize("damage", [7, "text", [7], [{"bytes": -1}], {"x": {"shape": 7}}])
def test_a_damaged_trace_is_no_crash(key, damage):
    assert diff(as_stored("tpu"), as_stored("tpu") | {key: damage}).status in (0, 1, 2)


def test_a_traced_step_is_compared_with_itself_on_another_mesh():
    step = [f"{EXAMPLES}/fsdp_step.py:build", "-t", "v5e-8"]
    assert cli("trace", *step, "--mesh", "fsdp=8,data=1", "-o", "a.json").status == 0
    assert cli("trace", *step, "--mesh", "fsdp=4,data=2", "-o", "b.json").status == 0
    result = cli("diff", "a.json", "b.json", "--fail-on", "placement")
    assert result.status == 1
    assert "placement: 3 arrays moved" in result.words
    assert "shard 4×64×512 actual 4 × 512/fsdp × 512 · shard 4×128×512" in result.words


# plan --compile. What is tested here is the order of the tries, so the verdicts are given.


def planned_with(verdicts):
    """The plan of a launch that does not fit, and the launches that were compiled for it."""
    settings = ["per_device_batch_size=4", "max_target_length=8192", "remat_policy=minimal"]
    estimated = find_launches(load(Request("llama3.1-70b", tuple(settings), topology="v5p-128")))
    answers = iter(verdicts)
    tried = []

    def compiler(candidate):
        tried.append(candidate)
        verdict = next(answers)
        if verdict == "fails":
            error = compiled.does_not_compile("no kernel", "tpu")
            return candidate._replace(compiled=Compiled(verdict, None, None, 0, [error]))
        peak = 90 * GIB if verdict == "fits" else 200 * GIB
        return candidate._replace(compiled=Compiled(verdict, peak, 0, 0, []))

    return estimated, apply_compiler(estimated, compiler), tried


def sentences(result):
    return " ".join(plain(piece.text) for piece in advice.verdicts(complete(result)))


def test_a_winner_that_does_not_fit_gives_way_to_the_next():
    estimated, result, tried = planned_with(["over", "over", "fails", "fits"])
    assert tried == [estimated.current, *estimated.launches[:3]]
    assert result.launches[0].is_same_launch(estimated.launches[2])
    assert [each.verdict for each in result.rejected] == ["over", "fails"]
    assert not result.would_run
    assert "The fastest launch that fits when compiled peaks at 90.0 GiB" in sentences(result)


def test_the_compiler_overrules_the_estimate():
    estimated, result, tried = planned_with(["fits"])
    assert not estimated.would_run
    assert result.would_run
    assert tried == [estimated.current]


def test_a_launch_that_was_not_compiled_is_not_passed_off_as_one_that_fits():
    _estimated, result, tried = planned_with(["over"] * 5)
    assert len(tried) == 5
    assert "No compiled launch fits. The next best, not yet compiled" in sentences(result)


def test_a_compiled_plan_tells_estimates_from_peaks():
    _estimated, result, _tried = planned_with(["over", "fails", "fits"])
    written = text.write(plan.document(complete(result)))
    assert "by the real compiler" in written
    assert "~ is an estimate; the others were compiled." in written
    assert re.search(r"90.0 GiB +fits", written)


@pytest.mark.parametrize(
    "error",
    [
        "JaxRuntimeError: INTERNAL: libdevice not found at ./libdevice.10.bc",
        "JaxRuntimeError: UNAVAILABLE: No PTX compilation provider is available. Neither ptxas",
    ],
)
def test_missing_cuda_tools_are_no_fault_of_the_step(error):
    with pytest.raises(ShardctlError) as raised:
        failures.require_cuda_tools("python", error)
    assert raised.value.help == "run: python -m pip install nvidia-cuda-nvcc"


@pytest.mark.parametrize(
    ("installed", "advised"), [("0.6.2", ">=0.8.2"), ("0.8.1", ">=0.8.2"), ("0.10.2", "==0.10.2")]
)
def test_the_advised_cuda_compiler_is_one_that_needs_no_gpu(installed, advised):
    assert f"jax[cuda13-local]{advised}" in failures.compiler_command("python", "gpu", installed)


def test_a_missing_framework_gets_the_command_that_installs_it():
    result = cli("trace", *SMALL_LAUNCH)
    assert result.status == 2
    assert "pip install" in result.words
    assert "maxtext" in result.words


# The real frameworks


@pytest.mark.frameworks
@pytest.mark.libtpu
def test_a_maxtext_launch_is_compiled():
    settings = ["remat_policy=custom", "mlpwi_0=device", "decoder_layer_input=offload"]
    trace = cli("trace", *SMALL_LAUNCH, *settings, *MAXTEXT, "--format", "json").json
    memory = trace["memory"]
    assert trace["verdict"] == "fits"
    assert memory["host_bytes"] >= 28 * 1024 * 1024 * 2
    assert memory["estimated_peak_bytes"] == pytest.approx(memory["peak_bytes"], rel=0.3)
    saved = next(buffer for buffer in memory["buffers"] if "mlpwi_0" in buffer["name"])
    assert saved["kind"] == "saved activation"
    assert saved["bytes"] == 28 * 1024 * 3072 * 2
    assert "maxtext/" in trace["collectives"][0]["at"]["file"]


@pytest.mark.frameworks
@pytest.mark.libtpu
def test_maxtexts_refusal_is_a_finding_with_its_line():
    options = ["--no-compile", "--format", "json"]
    result = cli("trace", *SMALL_LAUNCH, "sa_block_q=100", "attention=flash", *MAXTEXT, *options)
    assert result.status == 1
    refusal = next(each for each in result.json["findings"] if each["code"] == "refused")
    assert "maxtext/" in refusal["at"][0]["file"]
    assert cli("trace", *SMALL_LAUNCH, *MAXTEXT, *options).json["verdict"] == "lowers"


@pytest.mark.frameworks
@pytest.mark.libtpu
def test_the_launchs_compiler_flags_reach_the_compiler(monkeypatch):
    result = cli("trace", *SMALL_LAUNCH, "compile_xla_flags=--xla_no_such_flag=1", *MAXTEXT)
    assert result.status == 1
    assert "xla_no_such_flag" in result.words

    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_no_such_flag=1")
    result = cli("trace", *SMALL_LAUNCH, *MAXTEXT)
    assert result.status == 2
    assert "xla_no_such_flag" in result.words


TOO_LARGE_FOR_TPUS = "qwen3-8b -t v5e-16 per_device_batch_size=1 max_target_length=4096"
TOO_LARGE_FOR_GPUS = (
    "llama3.1-8b -t 8xH100 per_device_batch_size=4 max_target_length=8192"
    " attention=cudnn_flash_te max_segments_per_seq=32"
)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("launch", "framework"),
    [
        pytest.param(TOO_LARGE_FOR_TPUS, "maxtext", marks=pytest.mark.libtpu),
        (TOO_LARGE_FOR_GPUS, "maxtext-gpu"),
    ],
)
def test_a_plan_is_confirmed_by_maxtext(launch, framework):
    options = ["--compile", "--python", environment(framework), "--format", "json"]
    result = cli("plan", *launch.split(), "remat_policy=minimal", *options)
    assert result.status == 1
    assert result.json["current"]["compiled"]
    assert result.json["current"]["verdict"] == "over"
    winner = result.json["launches"][0]
    assert winner["compiled"]
    assert winner["peak_bytes"] <= result.json["allowed_bytes"]


@pytest.mark.frameworks
@pytest.mark.libtpu
def test_the_few_best_meshes_of_a_step_are_compiled():
    write("step.py", (EXAMPLES / "remat_step.py").read_text())
    options = ["--mesh", "data=8,fsdp=1", "--compile", "--python", environment("jax-newest")]
    result = cli("plan", "step.py:build", "-t", "v5e-8", *options, "--format", "json").json
    assert {"data": 1, "fsdp": 8} in [launch["mesh"] for launch in result["launches"]]
    assert all(launch["compiled"] for launch in result["launches"])
    assert result["current"]["peak_bytes"] > 8 * SAVED
