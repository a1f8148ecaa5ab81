"""What MaxText needs to compile for GPUs on a machine that has none."""

from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from . import maxtext_state

_STAND_IN = "cuDNN's attention"
_LOGICAL_AXES = ("activation_batch_attn", None, "activation_heads", None)


def grid(config: Any, devices: list[Any]) -> Any:
    """These devices do not know their nodes, so the DCN sizes are made the outer ones here."""
    fill = maxtext_state.max_utils().fill_unspecified_mesh_axes
    nodes = config.compile_topology_num_slices
    ici = fill(list(config.ici_parallelism), len(devices) // nodes, "ICI")
    dcn = [1 for _ in ici]
    if nodes > 1:
        dcn = fill(list(config.dcn_parallelism), nodes, "DCN")
    return np.array(devices).reshape(np.multiply(ici, dcn))


def stand_in_for_cudnn(stand_ins: list[str]) -> None:
    """An opaque call with the inputs, outputs and residuals of its attention takes its place.

    The compiler assigns the buffers, and only then fails on that call. If it is used, its name is
    added to `stand_ins`.
    """
    attention = jax.custom_vjp(lambda query, key, value: _forward(query, key, value)[0])
    attention.defvjp(_forward, _backward)

    def opaque(self: Any, query: Any, key: Any, value: Any, *_others: Any, **_options: Any) -> Any:
        if _STAND_IN not in stand_ins:
            stand_ins.append(_STAND_IN)
        spec = self._logical_to_mesh_axes(_LOGICAL_AXES)
        mapped = jax.shard_map(
            attention, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        return mapped(query, key, value)

    layers = maxtext_state.module("maxtext.layers.attention_op", "MaxText.layers.attention_op")
    layers.AttentionOp.cudnn_flash_attention = opaque


def _forward(query: Any, key: Any, value: Any) -> Any:
    output = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)
    log_sums = jax.ShapeDtypeStruct(query.shape[:-1], "float32")
    results = jax.ffi.ffi_call("attention", (output, log_sums))(query, key, value)
    output, log_sums = (checkpoint_name(result, "context") for result in results)
    return output, (query, key, value, output, log_sums)


def _backward(residuals: Any, gradient: Any) -> Any:
    inputs = residuals[:3]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
    workspace = jax.ShapeDtypeStruct(inputs[0].shape, "float32")  # sums the query's gradient
    results = jax.ffi.ffi_call("attention_gradient", (*shapes, workspace))(*residuals, gradient)
    return tuple(results[:3])
