"""Where the probe runs: in which interpreter, and away from every accelerator and cloud service."""

import os
import shutil
import sys
from pathlib import Path

from shardctl.core.diagnostics import ShardctlError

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


def variables(cpu_devices: int, scratch: str, compiles: bool) -> dict[str, str]:
    """The probe's environment. Only a compile gets the user's XLA_FLAGS: a bad one is fatal."""
    flags = f"--xla_force_host_platform_device_count={cpu_devices}"
    if compiles:
        flags = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    return {**os.environ, **_VARIABLES, "XLA_FLAGS": flags, "TPU_LOG_DIR": scratch}


def interpreter(given: str | None) -> str:
    """`--python`, else the active environment's, else shardctl's own."""
    if given is None:
        return _active_interpreter()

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
