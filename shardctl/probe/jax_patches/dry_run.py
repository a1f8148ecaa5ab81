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
import numpy as np

from .. import compat
from . import UnsupportedJax, abstract_array, patch, private, private_attribute, shardings
from .abstract_array import AbstractArray

_JIT_PARAMS = ("jaxpr", "in_shardings", "out_shardings", "donated_invars")


class _Mode:
    is_real = False  # while a value that the code reads is being computed
    key_type: Any = None  # the class of a typed random key, which JAX does not publish


meshes_used: set[Any] = set()


def begin() -> None:
    """Starts the dry run, which lasts as long as the process."""
    abstract_array.register()
    key = jax.random.wrap_key_data(np.zeros(2, "uint32"), impl="threefry2x32")
    private_attribute(key, "_base_array")
    private_attribute(key.dtype, "_impl.key_shape")
    _Mode.key_type = type(key)
    _replace_jit()
    _replace_device_put()
    _replace_full()
    _replace_assembly()
    register = private("jax._src.interpreters.mlir", "register_constant_handler")
    register(AbstractArray, _lower_constant)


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
    """The integers that a random key wraps. Any other array stays as it is."""
    return getattr(array, "_base_array", array)


def _materialize(array: Any) -> Any:
    data = _unwrap_key(array)
    if not isinstance(data, AbstractArray):
        return array
    if data is array:
        return data.computed()
    return type(array)(array.dtype._impl, data.computed())


def _make_abstract(like: Any, placement: shardings.Placement, compute: Callable[[], Any]) -> Any:
    def checked() -> Any:
        if not shardings.can_compute_on(placement.sharding):
            raise abstract_array.unreadable_error(like, "is on more devices than are here")
        with _real_execution():
            return _unwrap_key(compute())

    if shardings.named(placement.sharding):
        meshes_used.add(placement.sharding.mesh)
    if not compat.is_random_key(like):
        return AbstractArray(like, *placement, checked)
    generator = like.dtype._impl
    data = jax.ShapeDtypeStruct((*like.shape, *generator.key_shape), "uint32")
    return _Mode.key_type(generator, AbstractArray(data, *placement, checked))


# jax.jit, and with it every eager operation


def _replace_jit() -> None:
    original = private("jax._src.pjit", "_pjit_call_impl_python")

    # Beside the results it returns the executable, and in some releases more.
    extras: list[Any] = [None, None, []]
    nothing_else = extras[: len(original(**_sample_jit_params(original))) - 1]

    def call(*arguments: Any, **params: Any) -> Any:
        @functools.cache
        def results() -> Any:
            kept = (False,) * len(arguments)
            return original(*map(_materialize, arguments), **{**params, "donated_invars": kept})[0]

        def result(index: int) -> Any:
            return results()[index]

        placements = shardings.result_placements(original, arguments, params)
        made = []
        for index, aval in enumerate(params["jaxpr"].out_avals):
            made.append(_make_abstract(aval, placements[index], functools.partial(result, index)))
        return (made, *nothing_else)

    patch("jax._src.pjit", "_pjit_call_impl_python", _during_dry_run(original, call))


def _sample_jit_params(original: Callable[..., Any]) -> Any:
    """What JAX passes to this function, which runs a jitted call, for a trivial one."""
    with mock.patch("jax._src.pjit._pjit_call_impl_python", wraps=original) as spy:
        jax.jit(lambda: 0)()
    params = spy.call_args.kwargs if spy.called else {}
    for name in _JIT_PARAMS:
        if name not in params:
            raise UnsupportedJax(f"call of jax._src.pjit._pjit_call_impl_python with {name}")
    return params


def _lower_constant(array: AbstractArray, *others: Any, **options: Any) -> Any:
    """Lowers an abstract array that a jitted function closes over."""
    value = np.broadcast_to(np.zeros((), array.dtype), array.shape)
    if not shardings.is_compiling():  # a step's compiler may fold it, so its value counts
        value = _value_or_noise(array)
    handlers = private("jax._src.interpreters.mlir", "_constant_handlers")
    return handlers[np.ndarray](value, *others, **options)


def _value_or_noise(array: AbstractArray) -> Any:
    if shardings.can_compute_on(array.sharding):
        return np.asarray(array)
    return np.resize(np.arange(2, 9).astype(array.dtype), array.shape)


# jax.device_put


def _replace_device_put() -> None:
    def put_all(*arrays: Any, devices: Sequence[Any], **_others: Any) -> list[Any]:
        return [_put(array, device) for array, device in zip(arrays, devices, strict=True)]

    original = private("jax._src.dispatch", "_batched_device_put_impl")
    replacement = _during_dry_run(original, put_all)
    patch("jax._src.dispatch", "_batched_device_put_impl", replacement)
    private("jax._src.dispatch", "device_put_p").def_impl(replacement)


def _put(array: Any, destination: Any) -> Any:
    placement = shardings.device_put_placement(_unwrap_key(array), destination)
    like = private("jax.api_util", "shaped_abstractify")(array)

    def compute() -> Any:
        return jax.device_put(
            _materialize(array), placement.sharding if placement.committed else None
        )

    return _make_abstract(like, placement, compute)


# The functions that make an array shard by shard


def _replace_full() -> None:
    """Replaces `lax.full`, which is behind `zeros_like`, and behind `zeros` with a `device`."""
    original = private("jax._src.lax.lax", "full")

    def full(shape: Any, fill_value: Any, dtype: Any = None, *, sharding: Any = None) -> Any:
        if not shardings.has_devices(sharding):
            return original(shape, fill_value, dtype, sharding=sharding)
        replicated = original(shape, fill_value, dtype)
        if isinstance(replicated, jax.core.Tracer):
            return original(shape, fill_value, dtype, sharding=sharding)
        made = _put(replicated, sharding)
        if isinstance(made, AbstractArray):  # it may only have copied an unplaced array's sharding
            made.is_placed = shardings.is_sharded(sharding)
        return made

    jax.lax.full = _during_dry_run(original, full)
    patch("jax._src.lax.lax", "full", jax.lax.full)


def _replace_assembly() -> None:
    """Replaces the functions with which code loads a checkpoint or a batch."""

    def from_callback(shape: Any, sharding: Any, data_callback: Any, dtype: Any = None) -> Any:
        placement = shardings.device_put_placement(None, sharding)
        if dtype is None:
            first_shard = tuple(map(slice, placement.sharding.shard_shape(tuple(shape))))
            dtype = data_callback(first_shard).dtype
        like = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
        return _make_abstract(like, placement, lambda: by_callback(shape, sharding, data_callback))

    def from_shards(shape: Any, sharding: Any, arrays: Sequence[Any], **_others: Any) -> Any:
        like = jax.ShapeDtypeStruct(shape, arrays[0].dtype)
        placement = shardings.device_put_placement(None, sharding)
        return _make_abstract(
            like, placement, lambda: by_shards(shape, sharding, list(map(_materialize, arrays)))
        )

    by_callback = private("jax._src.array", "make_array_from_callback")
    by_shards = private("jax._src.array", "make_array_from_single_device_arrays")
    for module in ("jax", "jax._src.array"):
        patch(module, "make_array_from_callback", _during_dry_run(by_callback, from_callback))
        patch(
            module, "make_array_from_single_device_arrays", _during_dry_run(by_shards, from_shards)
        )
