"""Calls with the inputs, outputs, residuals and traffic of Transformer Engine's attention.

The compiler assigns their buffers, and only then fails on them. The arrays are one device's,
as batch × length × heads × width.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

_LENGTH = 1
_HOPPER = 9


class Context(NamedTuple):
    """The mesh axis that splits the sequences, and how a device gets the others' keys."""

    axis: str
    ways: int
    is_a_ring: bool


def can_be_fused(query: Any, capability: float) -> bool:
    width = query.shape[-1]
    widest = 256 if capability >= _HOPPER else 128
    return bool(query.dtype.itemsize == 2 and width <= widest and width % 8 == 0)


def unfused(query: Any, key: Any, value: Any) -> Any:
    """What Transformer Engine falls back on. These arrays are whole, and no one device's."""
    batch, length, heads, width = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, width)
    scores = jax.numpy.einsum("bqhgd,bkhd->bhgqk", grouped, key)
    output = jax.numpy.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores), value)
    return output.reshape(batch, length, heads, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(context: Context, query: Any, key: Any, value: Any) -> Any:
    output, _residuals = _forward(context, query, key, value)
    return output


def _forward(context: Context, query: Any, key: Any, value: Any) -> Any:
    output = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)
    log_sums = jax.ShapeDtypeStruct(query.shape[:-1], "float32")
    call = jax.ffi.ffi_call("attention", (output, log_sums))

    if context.is_a_ring:
        passing = (key, value)
        results = call(query, *passing)
        for _ in range(context.ways - 1):
            passing = _to_the_next(context, passing)
            results = call(query, *passing, *results)
    else:
        results = call(query, *_gathered(context, (key, value)))

    output, log_sums = (checkpoint_name(result, "context") for result in results)
    return output, (query, key, value, output, log_sums)


def _backward(context: Context, residuals: Any, gradient: Any) -> Any:
    query, key, value, *results = residuals
    if context.is_a_ring:
        return _backward_in_a_ring(context, query, (key, value), (*results, gradient))

    gathered = _gathered(context, (key, value))
    of_query, *of_keys = _gradients(query, *gathered, *results, gradient)
    return of_query, *_scattered(context, of_keys)


def _backward_in_a_ring(context: Context, query: Any, passing: Any, others: Any) -> Any:
    """The gradients of the keys and values travel with them, and one step more to get home."""
    of_query, *of_keys = _gradients(query, *passing, *others)
    for _ in range(context.ways - 1):
        passing, of_keys = _to_the_next(context, (passing, of_keys))
        of_query, *of_keys = _gradients(query, *passing, *others, of_query, *of_keys)
    return of_query, *_to_the_next(context, of_keys)


attention.defvjp(_forward, _backward)


def _gradients(query: Any, key: Any, value: Any, *others: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (query, key, value)]
    workspace = jax.ShapeDtypeStruct(query.shape, "float32")  # sums the query's gradient
    call = jax.ffi.ffi_call("attention_gradient", (*shapes, workspace))
    *gradients, _workspace = call(query, key, value, *others)
    return gradients


def _gathered(context: Context, arrays: Any) -> Any:
    if context.ways == 1:
        return arrays
    return jax.lax.all_gather(arrays, context.axis, axis=_LENGTH, tiled=True)


def _scattered(context: Context, arrays: Any) -> Any:
    if context.ways == 1:
        return arrays
    return jax.lax.psum_scatter(arrays, context.axis, scatter_dimension=_LENGTH, tiled=True)


def _to_the_next(context: Context, arrays: Any) -> Any:
    pairs = [(device, (device + 1) % context.ways) for device in range(context.ways)]
    return jax.lax.ppermute(arrays, context.axis, pairs)
