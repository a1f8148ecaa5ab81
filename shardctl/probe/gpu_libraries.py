"""Answers the libraries that ask this machine's GPU what it can do, with the target's figures.

Their own conditions and their own partitioning then hold, as they would in the launch.
"""

import functools
import importlib
from typing import Any

from . import backends, imports
from .protocol import Hardware

CUDNN_ATTENTION = "cuDNN's attention"

_CUDNN_VERSION = 92900  # 9.29, as the compiler is told


def pretend(hardware: Hardware, device: Any, stand_ins: list[str]) -> None:
    """It lasts as long as the process. `device` is one of the real compiler's, or None.

    Whatever is replaced because it cannot be compiled is named in `stand_ins`, once it is used.
    """
    capability = backends.compute_capability(hardware)
    if capability is None:
        return
    _answer_for_cudnn(capability, stand_ins)
    if device is None:
        return

    # Tokamax picks its kernels by this. JAX itself has the function under another name.
    backend: Any = importlib.import_module("jax.extend.backend")
    backend.get_default_device = lambda: device

    triton = importlib.import_module("jax._src.lib").gpu_triton
    triton.get_compute_capability = lambda number: 10 * capability

    # The compiler calls its platform "gpu", and JAX would look on this machine for which kind.
    bridge: Any = importlib.import_module("jax._src.xla_bridge")
    canonical = bridge.canonicalize_platform
    bridge.canonicalize_platform = lambda name: "cuda" if name == "gpu" else canonical(name)


def note(stand_ins: list[str], part: str) -> None:
    if part not in stand_ins:
        stand_ins.append(part)


def _answer_for_cudnn(capability: int, stand_ins: list[str]) -> None:
    attention: Any = imports.first_of("jax._src.cudnn.fused_attention_stablehlo")
    if attention is None:
        return
    attention.check_cudnn_version = lambda: _CUDNN_VERSION
    attention.check_compute_capability = lambda least: capability >= float(least)
    attention.is_cuda_compute_capability_equal = lambda exact: capability == float(exact)

    own_name = attention.get_custom_call_name

    def opaque_name(*arguments: Any, **options: Any) -> str:
        """The compiler would hand a call of the real name to cuDNN, before it assigns buffers."""
        note(stand_ins, CUDNN_ATTENTION)
        return str(own_name(*arguments, **options)).replace("__cudnn$", "attention_")

    attention.get_custom_call_name = opaque_name
    attention.get_fp8_custom_call_name = functools.partial(
        opaque_name, has_bias=False, has_dropout=False, is_fp8=True
    )
