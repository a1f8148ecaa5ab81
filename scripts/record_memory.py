"""Record the compiler's peak memory for MaxText steps, in MaxText's environment.

python scripts/memory_cases.py SEED COUNT | python scripts/record_memory.py > peaks.jsonl

A launch with hardware=gpu needs the CUDA compiler there too. Words that start with --xla_ go
into XLA_FLAGS.
"""

import importlib.resources
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASE = importlib.resources.files("maxtext") / "configs" / "base.yml"
FOR_TPU = [sys.executable, "-m", "maxtext.trainers.pre_train.train_compile", str(BASE)]
FOR_GPU = [sys.executable, str(Path(__file__).with_name("compile_for_gpu.py")), str(BASE)]
# As in the published recipes.
GPU_FLAGS = ["--xla_gpu_enable_latency_hiding_scheduler=true", "--xla_gpu_enable_triton_gemm=false"]
DEVICE_SPACE = 0
HOST_SPACE = 5
POLL_SECONDS = 0.5
MOST_SECONDS = 300


def bytes_by_space(folder: Path) -> dict[int, int]:
    spaces = {}
    for file in folder.glob("*memory-usage-report.txt"):
        for space, total in re.findall(r"\(color=(\d+)\)\nTotal bytes: (\d+) ", file.read_text()):
            spaces[int(space)] = int(total)
    return spaces


def compiled_spaces(command: list[str], flags: list[str]) -> dict[int, int]:
    """The report comes long before the compile ends, so the compiler is stopped there."""
    with tempfile.TemporaryDirectory() as scratch:
        dumping = [
            f"--xla_dump_to={scratch}",
            "--xla_dump_hlo_as_text",
            "--xla_dump_hlo_module_re=jit_train_step",
        ]
        variables = os.environ | {"XLA_FLAGS": " ".join([*dumping, *flags])}
        deadline = time.monotonic() + MOST_SECONDS
        with subprocess.Popen(command, env=variables, cwd=scratch, stdout=sys.stderr) as child:
            while child.poll() is None and time.monotonic() < deadline:
                is_reported = bool(bytes_by_space(Path(scratch)))
                time.sleep(POLL_SECONDS)  # which also lets it finish writing
                if is_reported:
                    break
            child.kill()
        return bytes_by_space(Path(scratch))


def record(words: list[str]) -> dict[str, object] | None:
    flags = [word for word in words if word.startswith("--xla_")]
    arguments = [word for word in words if word not in flags]
    is_on_gpu = "hardware=gpu" in arguments
    if is_on_gpu:
        spaces = compiled_spaces([*FOR_GPU, *arguments], [*GPU_FLAGS, *flags])
    else:
        spaces = compiled_spaces([*FOR_TPU, *arguments], flags)
    if not spaces:
        return None
    host = spaces.pop(HOST_SPACE, 0)
    # A GPU's temporaries have a space of their own. A TPU's other spaces are not its main memory.
    peak = sum(spaces.values()) if is_on_gpu else spaces[DEVICE_SPACE]
    found: dict[str, object] = {"args": arguments, "peak_bytes": peak}
    if flags:
        found["xla_flags"] = " ".join(flags)
    if host > 2**20:
        found["host_bytes"] = host
    return found


def main() -> None:
    for line in sys.stdin:
        if found := record(line.split()):
            print(json.dumps(found, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
