"""Steps in between tracing and compiling, where JAX has no public way to."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax

from .. import compat
from ..errors import ProbeError
from . import SHARD_MAP, jaxprs, private, private_attribute


class LoweredStep(NamedTuple):
    step: Any
    options: dict[str, Any]  # for the compiler
    jaxpr: Any  # None under a JAX that has no stage for it


class _Captured(BaseException):
    """Ends the framework's own compile. It is no Exception, so that nothing there catches it."""

    def __init__(self, lowered: LoweredStep) -> None:
        self.lowered = lowered


def capture(compile_step: Callable[[], object]) -> LoweredStep:
    """Runs the framework's own way to compile ahead of time, up to its call of the compiler."""
    traced_jaxprs = [None]

    def intercept(
        step: Any, compiler_options: dict[str, Any] | None = None, **_others: Any
    ) -> None:
        raise _Captured(LoweredStep(step, dict(compiler_options or {}), traced_jaxprs[-1]))

    with _record_jaxprs(traced_jaxprs), mock.patch.object(jax.stages.Lowered, "compile", intercept):
        try:
            compile_step()
        except _Captured as captured:
            return captured.lowered
    raise ProbeError(
        "the framework ended without compiling a train step",
        "--verbose shows all that it printed",
    )


def _record_jaxprs(traced_jaxprs: list[Any]) -> contextlib.AbstractContextManager[Any]:
    if not hasattr(jax.stages, "Traced"):
        return contextlib.nullcontext()
    lower = jax.stages.Traced.lower

    def record_and_lower(traced: Any, *arguments: Any, **options: Any) -> Any:
        lowered = lower(traced, *arguments, **options)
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
