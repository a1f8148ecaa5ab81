"""Lets code run eagerly, just as it would on devices, while nothing is computed or allocated.

Tracing would not do: under a trace `zeros_like` forgets a sharding, `x.sharding` does not exist,
and `jit(f)(x)` cannot be told from `f(x)`. All eager work goes through a few of JAX's functions,
and these are replaced with ones that give abstract arrays.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.api_util
import numpy as np

from .. import compat
from . import abstract_array, internal, shardings
from .abstract_array import AbstractArray


class _Mode:
    is_real = False  # while a value that the code reads is being computed
    key_type: Any = None  # the class of a typed random key, which JAX does not publish


meshes_used: set[Any] = set()


def begin() -> None:
    """It lasts as long as the process."""
    abstract_array.register()
    _Mode.key_type = type(jax.random.wrap_key_data(np.zeros(2, "uint32"), impl="threefry2x32"))
    _replace_jit()
    _replace_device_put()
    _replace_full()
    _replace_assembly()
    internal("interpreters.mlir").register_constant_handler(AbstractArray, _lower_constant)


@contextlib.contextmanager
def _real_execution() -> Iterator[None]:
    shardings.drop_stubbed_executables()
    with mock.patch.object(_Mode, "is_real", True), jax.ensure_compile_time_eval():
        yield


def _during_dry_run(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def either(*arguments: Any, **options: Any) -> Any:
        return (original if _Mode.is_real else replacement)(*arguments, **options)

    return either


def _unwrap_key(array: Any) -> Any:
    """A random key wraps an array of integers."""
    return getattr(array, "_base_array", array)


def _materialize(array: Any) -> Any:
    data = _unwrap_key(array)
    if not isinstance(data, AbstractArray):
        return array
    if data is array:
        return data.computed()
    return type(array)(array.dtype._impl, data.computed())


def _make_abstract(like: Any, placing: shardings.Placement, compute: Callable[[], Any]) -> Any:
    def checked() -> Any:
        if not shardings.can_compute_on(placing.sharding):
            raise abstract_array.unreadable_error(like, "is on more devices than are here")
        with _real_execution():
            return _unwrap_key(compute())

    if shardings.named(placing.sharding):
        meshes_used.add(placing.sharding.mesh)
    if not compat.is_random_key(like):
        return AbstractArray(like, *placing, checked)
    generator = like.dtype._impl
    data = jax.ShapeDtypeStruct((*like.shape, *generator.key_shape), "uint32")
    return _Mode.key_type(generator, AbstractArray(data, *placing, checked))


# jax.jit, and with it every eager operation


def _replace_jit() -> None:
    pjit = internal("pjit")
    original = pjit._pjit_call_impl_python

    # Beside the results it returns the executable, and in some releases more.
    with mock.patch.object(pjit, "_pjit_call_impl_python", wraps=original) as spy:
        jax.jit(lambda: 0)()
    extras: list[Any] = [None, None, []]
    nothing_else = extras[: len(original(**spy.call_args.kwargs)) - 1]

    def call(*arguments: Any, **params: Any) -> Any:
        @functools.cache
        def results() -> Any:
            kept = (False,) * len(arguments)
            return original(*map(_materialize, arguments), **{**params, "donated_invars": kept})[0]

        def result(index: int) -> Any:
            return results()[index]

        placings = shardings.result_placements(original, arguments, params)
        made = []
        for index, aval in enumerate(params["jaxpr"].out_avals):
            made.append(_make_abstract(aval, placings[index], functools.partial(result, index)))
        return (made, *nothing_else)

    pjit._pjit_call_impl_python = _during_dry_run(original, call)


def _lower_constant(array: AbstractArray, *others: Any, **options: Any) -> Any:
    """For a jitted function that closes over it."""
    value = np.broadcast_to(np.zeros((), array.dtype), array.shape)
    if not shardings.is_compiling():  # a step's compiler may fold it, so its value counts
        value = _value_or_noise(array)
    handlers = internal("interpreters.mlir")._constant_handlers
    return handlers[np.ndarray](value, *others, **options)


def _value_or_noise(array: AbstractArray) -> Any:
    if shardings.can_compute_on(array.sharding):
        return np.asarray(array)
    return np.resize(np.arange(2, 9).astype(array.dtype), array.shape)


# jax.device_put


def _replace_device_put() -> None:
    dispatch = internal("dispatch")

    def put_all(*arrays: Any, devices: Sequence[Any], **_others: Any) -> list[Any]:
        return [_put(array, device) for array, device in zip(arrays, devices, strict=True)]

    replacement = _during_dry_run(dispatch._batched_device_put_impl, put_all)
    dispatch._batched_device_put_impl = replacement
    dispatch.device_put_p.def_impl(replacement)


def _put(array: Any, destination: Any) -> Any:
    placing = shardings.device_put_placement(_unwrap_key(array), destination)
    like = jax.api_util.shaped_abstractify(array)

    def compute() -> Any:
        return jax.device_put(_materialize(array), placing.sharding if placing.committed else None)

    return _make_abstract(like, placing, compute)


# The functions that make an array shard by shard


def _replace_full() -> None:
    """It is behind `zeros_like`, and behind `zeros` with a `device`."""
    lax = internal("lax.lax")
    original = lax.full

    def full(shape: Any, fill_value: Any, dtype: Any = None, *, sharding: Any = None) -> Any:
        if not shardings.has_devices(sharding):
            return original(shape, fill_value, dtype, sharding=sharding)
        whole = original(shape, fill_value, dtype)
        if isinstance(whole, jax.core.Tracer):
            return original(shape, fill_value, dtype, sharding=sharding)
        made = _put(whole, sharding)
        if isinstance(made, AbstractArray):  # it may only have copied an unplaced array's sharding
            made.is_placed = shardings.is_sharded(sharding)
        return made

    lax.full = jax.lax.full = _during_dry_run(original, full)


def _replace_assembly() -> None:
    """With these, code loads a checkpoint or a batch."""
    array = internal("array")

    def from_callback(shape: Any, sharding: Any, data_callback: Any, dtype: Any = None) -> Any:
        placing = shardings.device_put_placement(None, sharding)
        if dtype is None:
            first_shard = tuple(map(slice, placing.sharding.shard_shape(tuple(shape))))
            dtype = data_callback(first_shard).dtype
        like = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
        return _make_abstract(like, placing, lambda: by_callback(shape, sharding, data_callback))

    def from_shards(shape: Any, sharding: Any, arrays: Sequence[Any], **_others: Any) -> Any:
        like = jax.ShapeDtypeStruct(shape, arrays[0].dtype)
        placing = shardings.device_put_placement(None, sharding)
        return _make_abstract(
            like, placing, lambda: by_shards(shape, sharding, list(map(_materialize, arrays)))
        )

    by_callback = array.make_array_from_callback
    by_shards = array.make_array_from_single_device_arrays
    for module in (jax, array):
        module.make_array_from_callback = _during_dry_run(by_callback, from_callback)
        module.make_array_from_single_device_arrays = _during_dry_run(by_shards, from_shards)
