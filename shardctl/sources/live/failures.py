"""What to tell the user when the probe gives no answer."""

import re
import shlex
import signal
import sys
from pathlib import Path

from shardctl.core import secrets
from shardctl.core.diagnostics import ShardctlError, ShardingTypeError
from shardctl.core.request import Request
from shardctl.probe.protocol import (
    OLDEST_JAX_FOR_GPUS,
    SHARDING_TYPE_ERRORS,
    WANTS_A_DEVICE,
    Crash,
    KnownError,
)
from shardctl.sources.live import answers

_OTHERWISE = "name the environment that has it with --python"
_CUDA_TOOLS = "nvidia-cuda-nvcc"
_COMPILERS = {"libtpu": "tpu", "jax_plugins": "gpu"}
_PACKAGES = {
    "maxtext": ["maxtext[tpu]"],
    "axlearn": ["axlearn[core] @ git+https://github.com/apple/axlearn"],
    "jax": ["jax"],
    "jax_triton": ["jax-triton"],
    "triton": ["jax-triton"],
}


def install_advice(python: str, module: str, jax: str | None) -> str:
    if module in _COMPILERS and jax is not None:
        return f"{_OTHERWISE}, or run: {compiler_command(python, _COMPILERS[module], jax)}"
    if module in _PACKAGES:
        return f"{_OTHERWISE}, or run: {_command(python, _PACKAGES[module])}"
    return f"install it there, or {_OTHERWISE}"


def compiler_command(python: str, platform: str, jax: str) -> str:
    """The command that installs a compiler, as an extra of the installed JAX if that will do."""
    if platform == "tpu":
        return _command(python, [f"jax[tpu]=={jax}"])
    release = f"=={jax}"
    if tuple(int(part) for part in re.findall(r"\d+", jax)[:3]) < OLDEST_JAX_FOR_GPUS:
        release = ">=" + ".".join(str(part) for part in OLDEST_JAX_FOR_GPUS)
    return _command(python, [f"jax[cuda13-local]{release}", _CUDA_TOOLS])


def cuda_tools_command(python: str) -> str:
    return _command(python, [_CUDA_TOOLS])


def _command(python: str, packages: list[str]) -> str:
    if _is_uv_environment(python):  # such an environment has no pip
        return shlex.join(["uv", "pip", "install", "--python", python, *packages])
    return shlex.join([python, "-m", "pip", "install", *packages])


def _is_uv_environment(python: str) -> bool:
    try:
        settings = (Path(python).parent.parent / "pyvenv.cfg").read_text(errors="replace")
    except OSError:
        return False
    return any(line.startswith("uv =") for line in settings.splitlines())


# A framework's error can quote a whole config. These are in characters, but for the count of lines.
_LONGEST_MESSAGE = 500
_LONGEST_DETAIL_LINE = 300
_MOST_DETAIL_LINES = 8
_LONGEST_OUTPUT = 2000

# What JAX's errors say.
_WANTS_EXPLICIT = r"of type Auto|AxisType\.Auto|out_sharding.*Auto"
_WANTS_AUTO = r"only refer to Auto axes"
_WANTS_A_HYBRID_MESH = r"several slices|multi-slice"
_WANTS_A_MESH = r"non-empty mesh|not under a mesh context|set_mesh"
_CANNOT_WRITE = r"Read-only file system|Value too large for defined data type"
_WANTS_CUDA_TOOLS = r"No PTX compilation provider|libdevice not found"


def timed_out(seconds: float) -> ShardctlError:
    return ShardctlError(
        f"the code did not finish in {seconds:g} s",
        help="raise --timeout, or see where it waits with --verbose",
    )


def died(python: str, status: int, last_output: str) -> ShardctlError:
    """The error for a probe that ended with no reply. A negative `status` is a signal."""
    if status < 0:
        ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    else:
        ending = f"exited with status {status}"

    if status == -signal.SIGKILL:
        advice = "it may have run out of memory"
    else:
        advice = "--verbose shows all that it printed"
    return ShardctlError(
        f"{python} {ending} before it answered", help=advice, detail=last_output[-_LONGEST_OUTPUT:]
    )


def no_sandbox(reason: str) -> ShardctlError:
    advice = (
        "on Ubuntu, run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0; "
        "give Docker --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
        "--security-opt systempaths=unconfined; elsewhere install Linux 5.12 or later"
    )
    if sys.platform != "linux":
        advice = "install a Linux VM, such as Lima or WSL 2; FILE.py:NAME needs no sandbox"
    return ShardctlError(
        f"a script runs only in a sandbox, and there is none: {reason}", help=advice
    )


def recognised(error: KnownError) -> ShardctlError:
    """An error that the probe explains itself. It may quote the framework, and so a secret."""
    return ShardctlError(secrets.redact(error["message"])[:_LONGEST_MESSAGE], help=error["help"])


def crashed(python: str, crash: Crash, request: Request) -> ShardctlError:
    at = answers.origin(crash["at"])
    if crash["message"].startswith(SHARDING_TYPE_ERRORS):
        message = " ".join(crash["message"].split())[:_LONGEST_MESSAGE]
        return ShardingTypeError(message, at=at, help=ShardingTypeError.ADVICE)
    if crash["missing_module"]:
        return ShardctlError(
            f"{python} has no module {crash['missing_module']}",
            at=at,
            help=install_advice(python, crash["missing_module"], crash["jax"]),
        )

    # Redacted before it is cut, since half a secret would not be recognised.
    message, *more = secrets.redact(crash["message"]).strip().splitlines()
    explanation = "\n".join(line[:_LONGEST_DETAIL_LINE] for line in more[:_MOST_DETAIL_LINES])
    detail = "\n".join(part for part in (explanation, crash["frames"]) if part)
    advice = _advice(crash["message"], request)
    if crash["needs_network"] and not request.remote:
        advice = (
            "the code has no network here; give it local data, or allow the network with --remote"
        )
    elif crash["missing_file"] is not None:
        if crash["missing_file"]:
            missing = secrets.redact(crash["missing_file"])
            message = f"the code needs {missing}, which is not on this machine"
        advice = "run it from the launch's folder, with a small sample of the data in that place"
    elif request.script is not None:
        message = f"the script stopped before its first train step: {message}"
    return ShardctlError(message[:_LONGEST_MESSAGE], at=at, help=advice, detail=detail)


def require_cuda_tools(python: str, compilers_error: str) -> None:
    """Raises if the compiler could not find its own tools, which says nothing of the step."""
    if re.search(_WANTS_CUDA_TOOLS, compilers_error):
        raise ShardctlError(
            f"the CUDA compiler of {python} cannot find ptxas or libdevice",
            help=f"run: {cuda_tools_command(python)}",
        )


def _advice(message: str, request: Request) -> str:
    if re.search(WANTS_A_DEVICE, message):
        return "that part needs a real accelerator, so try another kernel; the launch may be sound"
    if re.search(_CANNOT_WRITE, message):
        return "the sandbox has no scratch layer there; let the code write under another folder"
    if request.mesh and not request.explicit and re.search(_WANTS_EXPLICIT, message):
        return "add --explicit, so that the mesh has Explicit axes"
    if request.explicit and re.search(_WANTS_AUTO, message):
        return "leave --explicit out, so that the mesh has Auto axes"
    if re.search(_WANTS_A_HYBRID_MESH, message):
        return "over several slices or nodes, use mesh_utils.create_hybrid_device_mesh"
    if not request.mesh and not request.script and re.search(_WANTS_A_MESH, message):
        return "give one, as in --mesh fsdp=-1"
    return "--verbose shows all that the code printed"
