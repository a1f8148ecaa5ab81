"""The shardings of the results of a jitted call. Where it is not plain, the compiler says."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from . import compat, shardings
from .hollow import internal
from .shardings import Placing

_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_PLACING = ("device_put", "sharding_constraint", "shard_map", "reshard", "custom_partitioning")

Params = dict[str, Any]


class _Compiler:
    is_running = False
    has_run = False
    answers: dict[object, list[Any]] = {}  # noqa: RUF012 - layers repeat the same few operations


class _Compiled(BaseException):
    """Ends JAX's call before it runs anything."""

    def __init__(self, out_shardings: Sequence[Any]) -> None:
        self.out_shardings = list(out_shardings)


def is_compiling() -> bool:
    return _Compiler.is_running


def forget_what_was_compiled() -> None:
    """It has no random numbers in it, so it must never be run."""
    if _Compiler.has_run:
        _Compiler.has_run = False
        jax.clear_caches()


def of_call(call: Callable[..., Any], arguments: Sequence[Any], params: Params) -> list[Placing]:
    """`call` is JAX's own function that compiles and runs it."""
    given = [each.sharding for each in arguments if getattr(each, "_committed", False)]
    given += [each for each in params["in_shardings"] if shardings.has_devices(each)]
    stated = [each if shardings.is_settled(each) else None for each in params["out_shardings"]]
    mesh = _mesh_of(params, [*stated, *given])

    if all(each is not None for each in stated):
        found = stated
    elif mesh is not None and compat.is_all_explicit(mesh):
        found = [_by_its_type(aval, mesh) for aval in params["jaxpr"].out_avals]
    elif any(map(shardings.matters, [*given, *stated])) or _places_something(params["jaxpr"]):
        found = _compiled(call, arguments, params)
    else:
        found = [_whole(mesh, given)] * len(stated)

    placings = []
    for chosen, sharding in zip(stated, found, strict=True):
        sharding = shardings.by_name(sharding if chosen is None else chosen, mesh)
        is_committed = bool(given) or chosen is not None or shardings.named(sharding) is not None
        is_placed = chosen is not None or shardings.matters(sharding)
        placings.append(Placing(sharding, is_committed, is_placed))
    return placings


def _mesh_of(params: Params, known: Sequence[Any]) -> Any:
    in_force = params.get("ctx_mesh")
    if in_force is None and params.get("resource_env") is not None:  # in an older JAX
        in_force = params["resource_env"].physical_mesh
    meshes = [in_force, *(getattr(sharding, "mesh", None) for sharding in known)]
    for mesh in meshes:
        if isinstance(mesh, jax.sharding.Mesh) and mesh.axis_names:
            return _with_the_types_of_the_results(mesh, params["jaxpr"].out_avals)
    return None


def _with_the_types_of_the_results(mesh: Any, avals: Sequence[Any]) -> Any:
    """`auto_axes` changes the types of the axes, and leaves the mesh in force as it is."""
    if not avals or compat.VERSION < (0, 6, 0):
        return mesh
    own = avals[0].sharding.mesh
    if own.axis_names != mesh.axis_names or own.axis_types == mesh.axis_types:
        return mesh
    return jax.sharding.Mesh(mesh.devices, mesh.axis_names, axis_types=own.axis_types)


def _by_its_type(aval: Any, mesh: Any) -> Any:
    return jax.sharding.NamedSharding(mesh, aval.sharding.spec)


def _whole(mesh: Any, given: Sequence[Any]) -> Any:
    if mesh is not None:
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return given[0] if given else shardings.on_the_first_device()


@functools.cache
def _places_something(jaxpr: Any) -> bool:
    for equation in compat.open_jaxpr(jaxpr).eqns:
        if equation.primitive.name in _PLACING and any(equation.params.get("devices", [True])):
            return True
        for value in equation.params.values():
            for each in value if isinstance(value, tuple | list) else [value]:
                if isinstance(each, jax.sharding.Sharding) and shardings.splits(each):
                    return True
                if compat.open_jaxpr(each) is not None and _places_something(each):
                    return True
    return False


def _compiled(call: Callable[..., Any], arguments: Sequence[Any], params: Params) -> list[Any]:
    placed = [
        (getattr(each, "sharding", None), getattr(each, "_committed", 0)) for each in arguments
    ]
    key = (*placed, *params.values())
    if key not in _Compiler.answers:
        try:
            with _stopping_after_the_compile(), _without_random_numbers():
                call(*arguments, **params)
        except _Compiled as compiled:
            _Compiler.answers[key] = compiled.out_shardings
    return _Compiler.answers[key]


@contextlib.contextmanager
def _stopping_after_the_compile() -> Iterator[None]:
    computation = internal("interpreters.pxla").MeshComputation
    compile = computation.compile

    def stop(lowered: Any, *_arguments: Any, **_options: Any) -> None:
        raise _Compiled(compile(lowered, compiler_options=_QUICKLY)._out_shardings)

    _Compiler.has_run = True
    with (
        mock.patch.object(computation, "compile", stop),
        mock.patch.object(_Compiler, "is_running", True),
    ):
        yield


@contextlib.contextmanager
def _without_random_numbers() -> Iterator[None]:
    """They take most of the compiler's time. What stands in passes shardings on just as they do."""
    from jax.extend.core import primitives

    mlir = internal("interpreters.mlir")
    stand_ins = {
        primitives.random_bits_p: _bits,
        primitives.erf_inv_p: lambda array: array,
    }
    with contextlib.ExitStack() as stack:
        for platform in ("cpu", "tpu", "cuda"):
            stack.enter_context(mock.patch.dict(mlir._platform_specific_lowerings[platform]))
            for primitive, stand_in in stand_ins.items():
                rule = mlir.lower_fun(stand_in, multiple_results=False)
                mlir.register_lowering(primitive, rule, platform=platform)
        yield


def _bits(keys: Any, *, bit_width: int, shape: tuple[int, ...], **_others: Any) -> Any:
    """Keys under vmap may be split, and then so are their bits."""
    dtype = f"uint{bit_width}"
    if not keys.shape:
        return jax.lax.broadcast(np.zeros((), dtype), shape)
    words = jax.random.key_data(keys)[..., 0].astype(dtype)
    return jax.lax.broadcast_in_dim(words, (*keys.shape, *shape), range(keys.ndim))
