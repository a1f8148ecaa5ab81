"""What MaxText needs to compile for GPUs on a machine that has none."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import PartitionSpec

from . import compat, gpu_libraries, maxtext_state, opaque_attention
from .errors import Refusal


def grid(config: Any, devices: list[Any]) -> Any:
    """These devices do not know their nodes, so the DCN sizes are made the outer ones here."""
    fill = maxtext_state.max_utils().fill_unspecified_mesh_axes
    nodes = config.compile_topology_num_slices
    ici = fill(list(config.ici_parallelism), len(devices) // nodes, "ICI")
    dcn = [1 for _ in ici]
    if nodes > 1:
        dcn = fill(list(config.dcn_parallelism), nodes, "DCN")
    return np.array(devices).reshape(np.multiply(ici, dcn))


def stand_in_for_transformer_engine(stand_ins: list[str]) -> None:
    """Only its layer is replaced, so MaxText's own conditions on that attention still hold."""
    layers = maxtext_state.module("maxtext.layers.attention_op", "MaxText.layers.attention_op")
    own_method = layers.AttentionOp.cudnn_flash_attention

    def with_the_stand_in(operation: Any, *arguments: Any, **options: Any) -> Any:
        gpu_libraries.note(stand_ins, gpu_libraries.CUDNN_ATTENTION)
        layer = mock.Mock(DotProductAttention=functools.partial(_layer, operation))
        with (
            _as_module("transformer_engine.jax.flax.transformer", layer),
            _as_module("transformer_engine.jax.attention", mock.Mock(SequenceDescriptor=_Segments)),
        ):
            return own_method(operation, *arguments, **options)

    layers.AttentionOp.cudnn_flash_attention = with_the_stand_in


class _Segments:
    """Where each sequence starts takes next to no memory, so it is left out."""

    @staticmethod
    def from_segment_ids_and_pos(*_arguments: Any, **_options: Any) -> None:
        return None


@contextlib.contextmanager
def _as_module(name: str, module: Any) -> Iterator[None]:
    """`mock.patch.dict` would also forget every module that is imported meanwhile."""
    real = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
        if real is not None:
            sys.modules[name] = real


def _layer(operation: Any, **options: Any) -> Any:
    """`options` are those of Transformer Engine's DotProductAttention."""
    linen = compat.flax_module("linen")
    axis = options.get("context_parallel_axis", "")
    ways = operation.mesh.shape.get(axis, 1)
    is_a_ring = str(options.get("context_parallel_strategy")).lower() == "ring"
    context = opaque_attention.Context(axis, ways, is_a_ring=is_a_ring and ways > 1)
    capability = float(operation.mesh.devices.flat[0].compute_capability)
    has_sinks = options.get("softmax_type") == "learnable"

    class Attention(linen.Module):  # type: ignore[name-defined, misc]
        @linen.compact  # type: ignore[untyped-decorator]
        def __call__(self, query: Any, key: Any, value: Any, *_masks: Any, **_others: Any) -> Any:
            if has_sinks:  # MaxText puts its own in the place of this
                shape = (1, options["num_attention_heads"], 1, 1)
                self.param("softmax_offset", linen.initializers.zeros, shape)
            if self.is_initializing():
                return query
            if not opaque_attention.can_be_fused(query, capability):
                return opaque_attention.unfused(query, key, value)
            return _on_each_device(operation, context, query, key, value)

    return Attention()


def _on_each_device(operation: Any, context: opaque_attention.Context, *arrays: Any) -> Any:
    batch, heads = operation._logical_to_mesh_axes(("activation_batch_attn", "activation_heads"))
    length = None
    if context.ways > 1:
        length = context.axis
        batch = _without(batch, context.axis)
    spec = PartitionSpec(batch, length, heads)

    attention = functools.partial(opaque_attention.attention, context)
    mapped = jax.shard_map(
        attention, mesh=operation.mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    try:
        return mapped(*arrays)
    except ValueError as error:  # this is no verdict of MaxText's
        shapes = " and ".join(str(array.shape) for array in arrays[:2])
        raise Refusal(
            f"the stand-in for cuDNN's attention cannot split {shapes} as {spec}",
            "use a batch and a number of heads that divide, or attention=dot_product",
        ) from error


def _without(entry: Any, axis: str) -> tuple[str, ...]:
    axes = (entry,) if isinstance(entry, str) else entry or ()
    return tuple(other for other in axes if other != axis)
