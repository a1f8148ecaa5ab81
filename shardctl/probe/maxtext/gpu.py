"""A stand-in for Transformer Engine's attention, which cannot be compiled with no GPU.

It is made of opaque calls with the same inputs, outputs, residuals and collectives. The compiler
assigns their buffers, and only then fails on them.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from .. import compat
from ..errors import ProbeError
from ..jax_patches import fake_devices
from ..protocol import Hardware
from . import module

_LENGTH = 1
_HOPPER = 9


class _Context(NamedTuple):
    """The mesh axis that shards the sequences, and how a device gets the others' keys."""

    axis: str
    ways: int
    is_ring: bool


def install(hardware: Hardware, device: Any, stand_ins: list[str]) -> None:
    """Patches all that would ask for a real GPU. `device` is the real compiler's, or None."""
    fake_devices.patch_gpu_libraries(hardware, device, stand_ins)
    _replace_transformer_engine(stand_ins)


def _replace_transformer_engine(stand_ins: list[str]) -> None:
    """Replaces only Transformer Engine's layer, so that MaxText's conditions on it still hold."""
    layers = module("maxtext.layers.attention_op", "MaxText.layers.attention_op")
    own_method = layers.AttentionOp.cudnn_flash_attention

    def call_with_stand_in(operation: Any, *arguments: Any, **options: Any) -> Any:
        fake_devices.record_stand_in(stand_ins, fake_devices.CUDNN_ATTENTION)
        layer = mock.Mock(DotProductAttention=functools.partial(_layer, operation))
        with (
            _substitute_module("transformer_engine.jax.flax.transformer", layer),
            _substitute_module(
                "transformer_engine.jax.attention", mock.Mock(SequenceDescriptor=_Segments)
            ),
        ):
            return own_method(operation, *arguments, **options)

    layers.AttentionOp.cudnn_flash_attention = call_with_stand_in


class _Segments:
    """Where each sequence starts takes next to no memory, so it is left out."""

    @staticmethod
    def from_segment_ids_and_pos(*_arguments: Any, **_options: Any) -> None:
        return None


@contextlib.contextmanager
def _substitute_module(name: str, replacement: Any) -> Iterator[None]:
    """Substitutes one module. `mock.patch.dict` would forget all that is imported meanwhile."""
    real = sys.modules.get(name)
    sys.modules[name] = replacement
    try:
        yield
    finally:
        del sys.modules[name]
        if real is not None:
            sys.modules[name] = real


def _layer(operation: Any, **options: Any) -> Any:
    """The stand-in for Transformer Engine's DotProductAttention, which takes these options."""
    linen = compat.flax_module("linen")
    axis = options.get("context_parallel_axis", "")
    ways = operation.mesh.shape.get(axis, 1)
    is_ring = str(options.get("context_parallel_strategy")).lower() == "ring"
    context = _Context(axis, ways, is_ring=is_ring and ways > 1)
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
            if not _can_be_fused(query, capability):
                return _unfused_attention(query, key, value)
            return _sharded_attention(operation, context, query, key, value)

    return Attention()


def _sharded_attention(operation: Any, context: _Context, *arrays: Any) -> Any:
    batch, heads = operation._logical_to_mesh_axes(("activation_batch_attn", "activation_heads"))
    length = None
    if context.ways > 1:
        length = context.axis
        batch = tuple(axis for axis in compat.axis_names(batch) if axis != context.axis)
    spec = PartitionSpec(batch, length, heads)

    attend = functools.partial(_attention, context)
    mapped = jax.shard_map(
        attend, mesh=operation.mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    try:
        return mapped(*arrays)
    except ValueError as error:  # this is no verdict of MaxText's
        shapes = " and ".join(str(array.shape) for array in arrays[:2])
        raise ProbeError(
            f"the stand-in for cuDNN's attention cannot shard {shapes} as {spec}",
            "use a batch and a number of heads that divide, or attention=dot_product",
        ) from error


# The arrays below are batch × length × heads × width.


def _can_be_fused(query: Any, capability: float) -> bool:
    width = query.shape[-1]
    widest = 256 if capability >= _HOPPER else 128
    return bool(query.dtype.itemsize == 2 and width <= widest and width % 8 == 0)


def _unfused_attention(query: Any, key: Any, value: Any) -> Any:
    """What Transformer Engine falls back on. Unlike the opaque calls, it takes global arrays."""
    batch, length, heads, width = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, width)
    scores = jax.numpy.einsum("bqhgd,bkhd->bhgqk", grouped, key)
    output = jax.numpy.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores), value)
    return output.reshape(batch, length, heads, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(context: _Context, query: Any, key: Any, value: Any) -> Any:
    output, _residuals = _forward(context, query, key, value)
    return output


def _forward(context: _Context, query: Any, key: Any, value: Any) -> Any:
    output = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)
    log_sums = jax.ShapeDtypeStruct(query.shape[:-1], "float32")
    call = jax.ffi.ffi_call("attention", (output, log_sums))

    if context.is_ring:
        kv = (key, value)
        results = call(query, *kv)
        for _ in range(context.ways - 1):
            kv = _collective_permute(context, kv)
            results = call(query, *kv, *results)
    else:
        results = call(query, *_all_gather(context, (key, value)))

    output, log_sums = (checkpoint_name(result, "context") for result in results)
    return output, (query, key, value, output, log_sums)


def _backward(context: _Context, residuals: Any, gradient: Any) -> Any:
    query, key, value, *results = residuals
    if context.is_ring:
        return _ring_backward(context, query, (key, value), (*results, gradient))

    gathered = _all_gather(context, (key, value))
    query_gradient, *kv_gradients = _gradients(query, *gathered, *results, gradient)
    return query_gradient, *_reduce_scatter(context, kv_gradients)


def _ring_backward(context: _Context, query: Any, kv: Any, others: Any) -> Any:
    """The gradients of the keys and values travel with them, and one step more to get home."""
    query_gradient, *kv_gradients = _gradients(query, *kv, *others)
    for _ in range(context.ways - 1):
        kv, kv_gradients = _collective_permute(context, (kv, kv_gradients))
        query_gradient, *kv_gradients = _gradients(
            query, *kv, *others, query_gradient, *kv_gradients
        )
    return query_gradient, *_collective_permute(context, kv_gradients)


_attention.defvjp(_forward, _backward)


def _gradients(query: Any, key: Any, value: Any, *others: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (query, key, value)]
    workspace = jax.ShapeDtypeStruct(query.shape, "float32")  # sums the query's gradient
    call = jax.ffi.ffi_call("attention_gradient", (*shapes, workspace))
    *gradients, _workspace = call(query, key, value, *others)
    return gradients


def _all_gather(context: _Context, arrays: Any) -> Any:
    if context.ways == 1:
        return arrays
    return jax.lax.all_gather(arrays, context.axis, axis=_LENGTH, tiled=True)


def _reduce_scatter(context: _Context, arrays: Any) -> Any:
    if context.ways == 1:
        return arrays
    return jax.lax.psum_scatter(arrays, context.axis, scatter_dimension=_LENGTH, tiled=True)


def _collective_permute(context: _Context, arrays: Any) -> Any:
    pairs = [(device, (device + 1) % context.ways) for device in range(context.ways)]
    return jax.lax.ppermute(arrays, context.axis, pairs)
