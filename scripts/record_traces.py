"""Records what the real compilers write for examples/remat_step.py, into fixtures/traces."""

import json
import lzma
import re
from pathlib import Path

from shardctl.core.request import Request
from shardctl.sources.live.child import no_progress
from shardctl.sources.steps import real_step_of

ROOT = Path(__file__).resolve().parents[1]
STEP = "examples/remat_step.py:build"
CASES = {  # the topology, and the environment under .envs
    "tpu": ("v5e-8", "jax-newest"),
    "tpu-slices": ("2xv5e-4", "jax-newest"),
    "tpu-older": ("v5e-8", "tpu-0.8.3"),
    "gpu": ("8xH100", "gpu"),
}


def without_local_paths(text: str) -> str:
    text = re.sub(r"/[\w./+-]*?(/lib/python)", r"/env\1", text)
    text = re.sub(r"/[\w./-]*/shardctl-\w+/", "", text)  # the scratch folder
    return text.replace(f"{ROOT}/shardctl/", "/env/shardctl/").replace(f"{ROOT}/", "")


def record(name: str, topology: str, environment: str) -> None:
    python = str(ROOT / ".envs" / environment)
    request = Request(STEP, topology=topology, mesh="fsdp=-1", python=python)
    step = real_step_of(request, "assigned", no_progress)
    reports = step.reports._replace(log=None)
    recorded = {"topology": topology, "answer": step.answer, "reports": reports._asdict()}
    text = without_local_paths(json.dumps(recorded))
    (ROOT / "fixtures/traces" / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    for name, (topology, environment) in CASES.items():
        record(name, topology, environment)
