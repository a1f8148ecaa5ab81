"""A model or a function of the calling process, whose JAX must stay as it is.

A model is only read. A function goes to the probe, since it has to see the target's devices.
"""

import base64
import os
import sys

import cloudpickle
import jax

from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Request
from shardctl.probe import state
from shardctl.probe.errors import ProbeError, Unsupported
from shardctl.probe.protocol import Pickled, PythonAnswer

# Those of JAX's settings that can change a shape, a dtype or a sharding.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_use_shardy_partitioner",
    "jax_default_matmul_precision",
    "jax_numpy_dtype_promotion",
)

is_function = state.is_function


def described(request: Request) -> PythonAnswer:
    request.reject("a model that has been made already", "overrides", "explicit")
    try:
        answer, mesh = state.describe(request.in_memory, request.model, None, None)
    except (ProbeError, Unsupported) as error:
        raise ShardctlError(error.message, help=error.help) from None
    answer["is_its_own_mesh"] = mesh is not None
    return answer


def pickled(request: Request) -> Pickled:
    if not is_function(request.in_memory):
        raise ShardctlError(
            f"{request.model} is no function",
            help="give one that takes mesh and returns (fn, args)",
        )
    try:
        content = cloudpickle.dumps(request.in_memory)
    except Exception as error:
        raise ShardctlError(
            f"{request.model} cannot be sent to another process: {error}",
            help="let it take `mesh` and make its own arrays, and use no mesh from outside it",
        ) from None
    return Pickled(
        function=base64.b64encode(content).decode(),
        search_path=[os.path.abspath(folder) for folder in sys.path],
        jax_settings={
            name: value for name, value in jax.config.values.items() if name in _SETTINGS
        },
    )
