"""Wall time and peak memory of whole commands, side by side. Exits 1 if a goal is missed.

python benchmarks/run.py [MAXTEXT_PYTHON [MAXTEXT_PYTHON_FOR_GPUS]]

BENCH_STEP names another step to trace, as in "/path/model.py:build --mesh fsdp=8".
"""

import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

SHARDCTL = str(Path(sys.executable).with_name("shardctl"))
MAXTEXT_SCRIPT = str(Path(__file__).resolve().with_name("maxtext_states.py"))
CHECKPOINT_SCRIPT = str(Path(__file__).resolve().with_name("write_checkpoint.py"))
LOWERING_SCRIPT = str(Path(__file__).resolve().parents[1] / "scripts/record_launches.py")
GPU_COMPILE_SCRIPT = str(Path(__file__).resolve().parents[1] / "scripts/compile_for_gpu.py")
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
STEPS = str(Path(__file__).resolve().parents[1] / "fixtures/step-peaks/models.py")

# The matrix that `verify` is timed on.
MODELS = [
    "llama3.1-8b",
    "llama3.1-70b",
    "qwen3-0.6b",
    "qwen3-32b",
    "qwen3-30b-a3b",
    "mixtral-8x7b",
    "deepseek2-16b",
    "deepseek3-671b",
    "gpt-oss-20b",
    "gemma2-9b",
    "gemma3-12b",
    "olmo3-7b",
]
TOPOLOGIES = ["v5e-16", "v5p-16", "v6e-16", "tpu7x-16"]
SLICES = [1, 4]

ARRAYS_PER_LAYER = 27  # nine parameters, and two moments of each
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10  # bytes there, KiB on Linux

HAS_LIBTPU = not os.environ.get("WITHOUT_LIBTPU")

Command = list[str]

missed_goals: list[str] = []


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def shardctl(arguments: str) -> Command:
    return [SHARDCTL, *arguments.split()]


def run_once(command: Command) -> Cost:
    variables = dict(os.environ)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has its bytecode
    start = time.perf_counter()
    child = subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)  # `child.wait` does not tell the peak memory
    seconds = time.perf_counter() - start

    child.returncode = os.waitstatus_to_exitcode(status)
    has_findings = command[0] == SHARDCTL and child.returncode == 1
    if child.returncode != 0 and not has_findings:
        sys.exit(f"failed: {' '.join(command)[:200]}")
    return Cost(seconds, mebibytes=usage.ru_maxrss / MAXRSS_PER_MIB)


def measure(commands: dict[str, Command], runs: int) -> list[Cost]:
    """The median cost of each command. They take turns, so that a busy machine slows all alike."""
    for command in commands.values():
        run_once(command)  # caches bytecode

    costs: dict[str, list[Cost]] = {label: [] for label in commands}
    for _ in range(runs):
        for label, command in commands.items():
            costs[label].append(run_once(command))

    medians = []
    for label, samples in costs.items():
        median = Cost(
            seconds=statistics.median(cost.seconds for cost in samples),
            mebibytes=statistics.median(cost.mebibytes for cost in samples),
        )
        print_cost(label, median)
        medians.append(median)
    return medians


def print_cost(label: str, cost: Cost) -> None:
    print(f"{label:52} {cost.seconds:8.3f} s {cost.mebibytes:6.0f} MiB", flush=True)


def goal(label: str, value: float, least: float = 0.0, most: float = math.inf) -> None:
    wanted = f"at least {least:g}" if least else f"at most {most:g}"
    print(f"  {label:50} {value:8.2f}   goal: {wanted}", flush=True)
    if not least <= value <= most:
        missed_goals.append(label)


def settings(model: str, topology: str, slices: int) -> str:
    return f"model_name={model} compile_topology={topology} compile_topology_num_slices={slices}"


def base_config(python: str) -> str:
    environment = Path(python).parents[1]
    return str(next(environment.glob("lib/*/site-packages/maxtext/configs/base.yml")))


def against_maxtext(python: str) -> None:
    base = base_config(python)
    launch = settings("llama3.1-70b", "v5e-16", slices=1)
    dump = [SHARDCTL, "dump", base, *launch.split(), "-o", "a.json"]

    floor_script = f"import typer, orjson, yaml; yaml.load(open({base!r}), yaml.CSafeLoader)"
    step = settings("llama3.1-70b", "v5p-128", slices=1)
    step += " ici_tensor_parallelism=4 per_device_batch_size=1"
    check = [SHARDCTL, "check", base, *step.split()]
    commands = {
        "dump": dump,
        "check": check,
        "check, with a fix to find": [*check, "per_device_batch_size=0.125"],
        "import typer, orjson and yaml; parse base.yml": [sys.executable, "-c", floor_script],
    }
    ours, clean, refused, floor = measure(commands, runs=40)
    goal("dump / that floor", ours.seconds / floor.seconds, most=1.5)
    goal("check / that floor", max(clean.seconds, refused.seconds) / floor.seconds, most=1.5)

    check_against_lowering(python, check, step)

    commands = {"dump": dump, "MaxText, the same state": [python, MAXTEXT_SCRIPT, launch]}
    ours, theirs = measure(commands, runs=7)
    goal("MaxText / dump, time", theirs.seconds / ours.seconds, least=50)
    goal("MaxText / dump, memory", theirs.mebibytes / ours.mebibytes, least=10)

    matrix_against_maxtext(python, base, dump)


def check_against_lowering(python: str, check: Command, step: str) -> None:
    Path("step.txt").write_text(step)
    lower = ["sh", "-c", 'exec "$0" "$1" step.jsonl < step.txt', python, LOWERING_SCRIPT]
    ours, theirs = measure({"check": check, "MaxText, lowering that step": lower}, runs=9)
    if '"lowers"' not in Path("step.jsonl").read_text():  # a refusal is recorded with status 0
        sys.exit("failed: MaxText did not lower the step")
    goal("MaxText / check, time", theirs.seconds / ours.seconds, least=50)

    live = [*check, "--live", "--python", python]
    ours, theirs = measure({"check --live": live, "MaxText, lowering that step": lower}, runs=5)
    goal("check --live / MaxText, time", ours.seconds / theirs.seconds, most=1.5)


def trace_for_tpus(python: str) -> None:
    launch = settings("llama3.1-70b", "v6e-256", slices=1).split()
    launch += ["per_device_batch_size=1", "max_target_length=8192", "attention=flash"]
    train_compile = [python, "-m", "maxtext.trainers.pre_train.train_compile"]
    trace_against_train_compile("TPUs", launch, train_compile)


def trace_for_gpus(python: str) -> None:
    """With dot_product, since cuDNN's attention cannot be compiled to its end without a GPU."""
    launch = settings("llama3.1-70b", "a3", slices=16).split()
    launch += ["hardware=gpu", "dcn_fsdp_parallelism=16", "attention=dot_product"]
    launch += ["per_device_batch_size=1", "max_target_length=4096"]
    trace_against_train_compile("GPUs", launch, [python, GPU_COMPILE_SCRIPT])


def trace_against_train_compile(chips: str, launch: list[str], train_compile: Command) -> None:
    python = train_compile[0]
    commands = {
        f"trace, for {chips}": [SHARDCTL, "trace", *launch, "--python", python],
        "MaxText's train_compile, to its end": [*train_compile, base_config(python), *launch],
    }
    ours, theirs = measure(commands, runs=3)
    goal(f"trace / train_compile for {chips}, time", ours.seconds / theirs.seconds, most=1 / 3)


def estimate_against_cuda(without_cuda: str, with_cuda: str) -> None:
    """The two Pythons have the same JAX."""
    step = os.environ.get("BENCH_STEP", "").split() or [f"{STEPS}:lora"]
    trace = [SHARDCTL, "trace", *step, "-t", "8xH100", "--python"]
    commands = {
        "trace of a decoder, estimated": [*trace, without_cuda],
        "the same, with the CUDA compiler": [*trace, with_cuda],
    }
    ours, theirs = measure(commands, runs=5)
    goal("estimate / CUDA compiler, time", ours.seconds / theirs.seconds, most=1 / 2)


def matrix_against_maxtext(python: str, base: str, dump: Command) -> None:
    models = [f"{base} model_name={model}" for model in MODELS]
    Path("shardctl.toml").write_text(
        "[[matrix]]\n"
        f"models = {json.dumps(models)}\n"
        f"topologies = {json.dumps(TOPOLOGIES)}\n"
        f"slices = {SLICES}\n"
    )
    run_once(shardctl("verify --update"))
    verify, one_dump = measure({"verify, 96 cases": shardctl("verify"), "dump": dump}, runs=10)
    goal("verify / dump", verify.seconds / one_dump.seconds, most=10)

    launches = [settings(*case) for case in itertools.product(MODELS, TOPOLOGIES, SLICES)]
    theirs = run_once([python, MAXTEXT_SCRIPT, *launches])
    print_cost("MaxText, the same 96 states in one process", theirs)
    goal("MaxText / verify, time", theirs.seconds / verify.seconds, least=100)


def show_by_devices() -> None:
    commands = {
        "show on 16 devices": shardctl("show llama3.1-8b -t v5p-32"),
        "show on 2,097,152 devices": shardctl("show llama3.1-8b -t v5p-8192 --slices 512"),
    }
    few, many = measure(commands, runs=10)
    goal("many / few devices", many.seconds / few.seconds, most=1.2)


def slowest_plans() -> None:
    deepseek = "deepseek3-671b -t v6e-256 --slices 32 allow_split_physical_axes=true"
    launches = {
        "DeepSeek-V3 on 8,192 devices": f"{deepseek} per_device_batch_size=1",
        "the same, four to a sequence": f"{deepseek} per_device_batch_size=0.25",
        "405B on 8,960 chips": "llama3.1-405b -t v5p-17920 per_device_batch_size=1",
        "where a larger topology fits": "deepseek3-671b -t v5e-256 per_device_batch_size=1",
        "where nothing fits": "deepseek3-671b -t v5p-128 max_target_length=1048576",
    }
    commands = {"dump": shardctl(f"dump {deepseek}")}
    for label, launch in launches.items():
        commands[f"plan, {label}"] = shardctl(f"plan {launch}")
        commands["  as JSON, " + label] = shardctl(f"plan {launch} --format json")
    dump, *plans = measure(commands, runs=7)
    goal("slowest plan / dump", max(cost.seconds for cost in plans) / dump.seconds, most=5)


def ten_topologies() -> None:
    names = "v4-512 v5e-256 v5p-128 v5p-512 v6e-128 v6e-256 tpu7x-128 64xH100 256xH100 64xB200"
    options = "".join(f" -t {name}" for name in names.split())
    launch = "llama3.1-70b max_target_length=8192"
    commands = {
        "dump": shardctl(f"dump {launch} -t v5p-128"),
        "plan, ten topologies": shardctl(f"plan {launch}{options} --global-batch 1024 --tokens 1T"),
    }
    dump, plan = measure(commands, runs=7)
    goal("ten topologies / dump", plan.seconds / dump.seconds, most=20)


def launch_script() -> None:
    arguments = "llama3.1-70b per_device_batch_size=16 max_target_length=8192 -t v5p-128 --slices 2"
    commands = {
        "check of an xpk script": [SHARDCTL, "check", str(EXAMPLES / "launch.sh")],
        "check of its arguments": shardctl(f"check {arguments}"),
    }
    script, typed = measure(commands, runs=20)
    goal("script / its arguments", script.seconds / typed.seconds, most=1.5)


def training_script() -> None:
    script = [sys.executable, str(EXAMPLES / "train.py"), "--layers", "44"]
    trace = [*shardctl("trace -t v5p-128 --"), *script]
    (cost,) = measure({"trace of a script with 6B parameters": trace}, runs=3)
    goal("its memory, in GiB", cost.mebibytes / 1024, most=2)


def commands_on_arrays(count: int) -> dict[str, Command]:
    """Writes two dumps of about this many arrays, and gives the commands to time on them."""
    dump = shardctl(
        "dump llama3.1-8b -t v5p-8192 scan_layers=false override_model_config=true"
        f" base_num_decoder_layers={count // ARRAYS_PER_LAYER}"
    )
    sound = f"sound-{count}.json"
    broken = f"broken-{count}.json"
    run_once([*dump, "-o", sound])
    run_once([*dump, "logical_axis_rules=[[embed,[]]]", "-o", broken])
    return {
        f"dump, {count:,} arrays": dump,
        f"show, {count:,} arrays": shardctl(f"show {broken}"),
        f"diff, {count:,} arrays": shardctl(f"diff {sound} {broken}"),
        f"check, {count:,} arrays": shardctl(f"check {broken}"),
    }


def by_arrays() -> None:
    on_few = commands_on_arrays(10_000)
    on_many = commands_on_arrays(100_000)
    costs = measure(on_few | on_many, runs=5)
    pairs = list(zip(costs[: len(on_few)], costs[len(on_few) :], strict=True))

    worst_time = max(many.seconds / few.seconds for few, many in pairs)
    goal("100,000 / 10,000 arrays, worst time", worst_time, most=12)
    worst_memory = max(many.mebibytes / few.mebibytes for few, many in pairs)
    goal("100,000 / 10,000 arrays, worst memory", worst_memory, most=12)


def by_findings() -> None:
    commands = {}
    for count in (500, 5_000):
        arrays = {}
        for number in range(count):  # each has another odd size, and so a finding of its own
            arrays[f"w{number}"] = {"shape": [2 * number + 1], "spec": ["fsdp"]}
        model = {"topology": "v5e-16", "mesh": {"fsdp": 16}, "arrays": arrays}
        file = f"odd-{count}.json"
        Path(file).write_text(json.dumps(model))
        commands[f"check, {count:,} findings"] = shardctl(f"check {file}")
    few, many = measure(commands, runs=3)
    goal("5,000 / 500 findings, time", many.seconds / few.seconds, most=12)


def against_orbax() -> None:
    run_once([sys.executable, CHECKPOINT_SCRIPT, "checkpoint", "10000"])
    script = (
        "import orbax.checkpoint as ocp; from etils import epath; "
        "ocp.PyTreeCheckpointHandler().metadata(epath.Path('checkpoint').resolve())"
    )
    commands = {
        "dump of a checkpoint of 10,000 arrays": shardctl("dump checkpoint"),
        "Orbax, reading its metadata": [sys.executable, "-c", script],
    }
    ours, theirs = measure(commands, runs=5)
    goal("dump / Orbax, time", ours.seconds / theirs.seconds, most=1 / 3)


def page_in_a_browser() -> None:
    """The time until the browser has painted, for the page with the most rows and a small one."""
    from playwright.sync_api import sync_playwright

    launch = "show qwen3-235b-a22b -t v5p-512 --format html"
    commands = {
        "show, as a page of 15 rows": shardctl(f"{launch} -o few.html"),
        "show, as a page of 3,400 rows": shardctl(f"{launch} scan_layers=false --all -o many.html"),
    }
    measure(commands, runs=5)
    painted = "await new Promise(done => requestAnimationFrame(() => setTimeout(done)));"
    opening = f"async () => {{ {painted} return performance.now(); }}"
    clearing = f"""async () => {{
        {painted}
        const start = performance.now();
        filter.value = "";
        filter.dispatchEvent(new Event("input"));
        {painted}
        return performance.now() - start;
    }}"""
    samples: dict[str, list[float]] = defaultdict(list)
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium)
        for name in ["few", "many"] * 7:
            page = browser.new_page()
            page.goto(Path(f"{name}.html").resolve().as_uri())
            samples[f"opening {name} rows"].append(page.evaluate(opening))
            page.get_by_label("Filter the arrays").fill("embedding")
            samples[f"clearing a filter of {name} rows"].append(page.evaluate(clearing))
            page.close()

    seconds = {label: statistics.median(times) / 1000 for label, times in samples.items()}
    for label, median in seconds.items():
        print(f"{label:52} {median:8.3f} s")
    small_page = seconds["opening few rows"]
    goal("opening many / few rows", seconds["opening many rows"] / small_page, most=2)
    cleared = seconds["clearing a filter of many rows"]
    goal("clearing many rows / opening few", cleared / small_page, most=1)


def main() -> None:
    maxtext_pythons = [os.path.abspath(path) for path in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        show_by_devices()
        slowest_plans()
        ten_topologies()
        launch_script()
        training_script()
        by_arrays()
        by_findings()
        against_orbax()
        for python in maxtext_pythons[:1]:
            against_maxtext(python)
            if HAS_LIBTPU:
                trace_for_tpus(python)
            else:
                print("Not measured without libtpu: a trace for TPUs")
        for python in maxtext_pythons[1:]:
            trace_for_gpus(python)
            estimate_against_cuda(maxtext_pythons[0], python)
        page_in_a_browser()  # last, or the peak memory of every command would be Playwright's
    if missed_goals:
        sys.exit(f"missed: {', '.join(missed_goals)}")


if __name__ == "__main__":
    main()
