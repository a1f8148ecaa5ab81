"""The command that installs what the probe's interpreter lacks."""

import re
import shlex
from pathlib import Path

from shardctl.probe.protocol import OLDEST_JAX_FOR_GPUS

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


def advice(python: str, module: str, jax: str | None) -> str:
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
