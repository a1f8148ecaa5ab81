"""Steps in between tracing and compiling, where JAX has no public way to."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax

from .. import compat
from ..errors import ProbeError
from . import SHARD_MAP, jaxprs, patch, private, private_attribute
from .fake_devices import record_stand_in

PALLAS_KERNEL = "a Pallas kernel"

_MLIR = "jax._src.interpreters.mlir"
_PALLAS = "jax._src.pallas.pallas_call"


class LoweredStep(NamedTuple):
    step: Any
    options: dict[str, Any]  # for the compiler
    jaxpr: Any  # None under a JAX that has no stage for it


class _Captured(BaseException):
    """Ends the framework's own compile. It is no Exception, so that nothing there catches it."""

    def __init__(self, lowered: LoweredStep) -> None:
        self.lowered = lowered


def capture(
    compile_step: Callable[[], object], platforms: Sequence[str | None] = (None,)
) -> LoweredStep:
    """Runs the framework's own way to compile ahead of time, up to its call of the compiler.

    The step is lowered for each of `platforms`, where None is that of its devices. The last counts.
    """
    traced_jaxprs = [None]

    def intercept(
        step: Any, compiler_options: dict[str, Any] | None = None, **_others: Any
    ) -> None:
        raise _Captured(LoweredStep(step, dict(compiler_options or {}), traced_jaxprs[-1]))

    with (
        _record_jaxprs(traced_jaxprs, platforms),
        mock.patch.object(jax.stages.Lowered, "compile", intercept),
    ):
        try:
            compile_step()
        except _Captured as captured:
            return captured.lowered
    raise ProbeError(
        "the framework ended without compiling a train step",
        "--verbose shows all that it printed",
    )


def _record_jaxprs(
    traced_jaxprs: list[Any], platforms: Sequence[str | None]
) -> contextlib.AbstractContextManager[Any]:
    if not hasattr(jax.stages, "Traced"):
        return contextlib.nullcontext()
    lower = jax.stages.Traced.lower

    def record_and_lower(traced: Any, *arguments: Any, **options: Any) -> Any:
        for platform in platforms:
            chosen = {"lowering_platforms": (platform,)} if platform else {}
            lowered = lower(traced, *arguments, **options | chosen)
        traced_jaxprs.append(jaxprs.open_jaxpr(traced.jaxpr))
        return lowered

    return mock.patch.object(jax.stages.Traced, "lower", record_and_lower)


@contextlib.contextmanager
def disable_replication_check() -> Iterator[None]:
    """Turns off the check of every shard_map that is made in here. JAX has no public switch."""
    original = private(SHARD_MAP, "_shard_map")

    def unchecked(*arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **options)
        bound.arguments[compat.CHECK_KEYWORD] = False
        return original(*bound.args, **bound.kwargs)

    jax.clear_caches()  # or what was traced with the check on would be used again
    with mock.patch(f"{SHARD_MAP}._shard_map", unchecked):
        yield


def drop_host_callbacks(lowered: Any) -> None:
    """Drops the Python functions behind `jax.debug.print`, which a deviceless compiler refuses.

    Only a run needs them. The calls stay in the program, with their all-gathers.
    """
    if not isinstance(lowered, jax.stages.Lowered):  # such as NNX's wrapper around one
        return
    arguments = private_attribute(lowered, "_lowering.compile_args")
    if "host_callbacks" in arguments:
        arguments["host_callbacks"] = []


def stand_in_for_accelerator(stand_ins: list[str]) -> None:
    """From now on the CPU lowers what only an accelerator can, as calls with the same buffers."""
    lower = inspect.unwrap(private(_MLIR, "lower_jaxpr_to_module"))

    @functools.wraps(lower)
    def lower_with_stand_ins(*arguments: Any, **options: Any) -> Any:
        _make_kernels_opaque(stand_ins)  # only by now has the step imported its kernels
        return lower(*arguments, **options)

    patch(_MLIR, "lower_jaxpr_to_module", lower_with_stand_ins)


def _make_kernels_opaque(stand_ins: list[str]) -> None:
    rules = private(_MLIR, "_platform_specific_lowerings")
    lowerable = {*private(_MLIR, "_lowerings"), *rules["cpu"]}
    register = private(_MLIR, "register_lowering")
    for primitive in {*rules["cuda"], *rules["tpu"]} - lowerable:
        register(primitive, functools.partial(_opaque_call, primitive.name, stand_ins), "cpu")
    if _PALLAS in sys.modules:
        primitive = private(_PALLAS, "pallas_call_p")
        register(primitive, functools.partial(_opaque_call, PALLAS_KERNEL, stand_ins), "cpu")


def lower_like_accelerator() -> None:
    """Has the CPU's lowering keep the buffers that an accelerator's would. It can then not run."""
    # Only the CPU runs threefry as a loop, whose state for each dropout mask would be stored.
    rules = private(_MLIR, "_platform_specific_lowerings")["cpu"]
    for primitive in [each for each in rules if each.name == "threefry2x32"]:
        del rules[primitive]
    device_put = private("jax._src.dispatch", "device_put_p")
    private(_MLIR, "register_lowering")(device_put, _mark_offloading, "cpu")

    def leave_unmarked(*arguments: Any) -> Any:
        """The CPU's partitioner fails on JAX's own mark of where a result goes."""
        return arguments[-3]  # its kind and its type follow

    patch(_MLIR, "wrap_with_memory_kind", leave_unmarked)


def _mark_offloading(context: Any, /, *operands: Any, **params: Any) -> list[Any]:
    """The CPU would drop these moves. XLA shards its own two marks as it does their operands."""
    results = []
    moves = zip(operands, context.avals_in, params.get("devices", [None]), strict=True)
    for operand, aval, destination in moves:
        kind = str(getattr(destination, "memory_kind", destination)).lower()
        is_a_space = destination is not None and not hasattr(destination, "device_set")
        if "host" in kind and "unpinned" not in kind:
            target = "MoveToHost"
        elif is_a_space or "host" in str(getattr(aval, "memory_space", "")).lower():
            target = "MoveToDevice"
        else:
            results.append(operand)
            continue
        call = private(_MLIR, "custom_call")
        results.append(call(target, result_types=[operand.type], operands=[operand]).result)
    return results


def _opaque_call(
    name: str, stand_ins: list[str], context: Any, /, *operands: Any, **params: Any
) -> Any:
    if name == PALLAS_KERNEL:
        record_stand_in(stand_ins, name)
    to_type = private(_MLIR, "aval_to_ir_type")
    if "ctx" in inspect.signature(to_type).parameters:  # in a newer JAX
        to_type = functools.partial(to_type, context.module_context)
    call = private(_MLIR, "custom_call")(
        "opaque_kernel",
        result_types=[to_type(aval) for aval in context.avals_out],
        operands=operands,
    )
    return call.results
