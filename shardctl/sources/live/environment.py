"""Where the probe runs: in which interpreter, and away from every accelerator and cloud service."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Request
from shardctl.io import inputs

# It imports nothing from the working folder, and leaves no core file there.
_START_JAX = (
    "import sys; sys.path.pop(0); import resource; "
    "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import jax; jax.devices()"
)
_BAD_FLAG = r"Unknown flags? in XLA_FLAGS.*|Couldn't interpret value.*|Flag parsing failed.*"

_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_TRACEBACK_FILTERING": "off",
    # An older CUDA plugin withholds its compiler unless it finds a GPU, although nothing is run.
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "PYTHONUNBUFFERED": "1",
    # libtpu and MaxText ask the cloud's metadata server who they are, unless told.
    "TPU_SKIP_MDS_QUERY": "1",
    "DECOUPLE_GCLOUD": "TRUE",
    "NO_GCE_CHECK": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # leaves the lock file to the job that has the chips
    # The level at which XLA reports involuntary rematerialization.
    "TF_CPP_MIN_LOG_LEVEL": "1",
    "TPU_STDERR_LOG_LEVEL": "1",
}


# A logger starts no run, even with the network.
_FOR_SCRIPTS = {"WANDB_MODE": "disabled", "COMET_MODE": "offline", "NEPTUNE_MODE": "debug"}
# These clients would retry for minutes, and can use their caches instead.
_WITHOUT_NETWORK = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def variables(cpu_devices: int, scratch: str, xla_flags: str = "") -> dict[str, str]:
    """The probe's environment."""
    flags = f"--xla_force_host_platform_device_count={cpu_devices + 1}"  # one more is the host
    flags = f"{xla_flags} {flags}".strip()
    return {**os.environ, **_VARIABLES, "XLA_FLAGS": flags, "TPU_LOG_DIR": scratch}


def sandbox_variables(has_network: bool) -> dict[str, str]:
    return _FOR_SCRIPTS if has_network else _FOR_SCRIPTS | _WITHOUT_NETWORK


def xla_complaint(python: str, flags: str) -> str:
    """What XLA says as it aborts on these XLA_FLAGS, or "" if it takes them."""
    if re.fullmatch(r"\s*(--xla_force_host_platform_device_count=\d+\s*)*", flags):
        return ""
    return inputs.once_a_run(_start_jax, python, flags)


def _start_jax(python: str, flags: str) -> str:
    done = subprocess.run(
        [python, "-c", _START_JAX],
        env={**os.environ, **_VARIABLES, "XLA_FLAGS": flags},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    complaint = re.search(_BAD_FLAG, done.stderr) if done.returncode else None
    return complaint[0].strip() if complaint else ""


def interpreter(request: Request) -> str:
    """`--python`, else the command's own, else the active environment's, else shardctl's."""
    given = request.python
    if given is None:
        pasted = request.command.interpreter if request.command else ""
        # A bare `python3` before MaxText may be meant for another machine.
        found = shutil.which(pasted) if request.script or os.sep in pasted else None
        return os.path.abspath(found) if found else _active_interpreter()

    path = os.path.expanduser(given)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    found = shutil.which(path)
    if found is None:
        raise ShardctlError(
            f"--python {given} is not an interpreter",
            help="give the path of a python, or of its environment",
        )
    return os.path.abspath(found)


def _active_interpreter() -> str:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        if not prefix:
            continue
        python = Path(prefix, "bin", "python")
        if python.exists():
            return str(python)
    return sys.executable
