"""`jit(f).lower(...).compile()` in a dry run, whose result can be called with abstract arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from . import dry_run, private_attribute, shardings, values

_FAST_COMPILE = {"xla_backend_optimization_level": 0}


class _Compiled:
    """A call is dry-run. The CPU's compiler is asked only if the code reads an analysis."""

    def __init__(self, compile: Callable[[], Any], lowered: Any, params: shardings.Params) -> None:
        self._compile = functools.cache(compile)
        self._out_tree = lowered.out_tree
        self._params = params

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = jax.tree_util.tree_leaves((args, kwargs))
        return self._out_tree.unflatten(dry_run.call_jitted(arguments, self._params))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._compile(), name)


def install(on_compile: Callable[[list[Any], shardings.Params], None]) -> Callable[[], None]:
    """Gives a function that undoes it. `on_compile` is told of each function that is compiled."""
    lower = jax.stages.Traced.lower
    compile = jax.stages.Lowered.compile
    calls: dict[Any, tuple[list[Any], shardings.Params]] = {}  # by what JAX has lowered

    def record_and_lower(traced: Any, *arguments: Any, **options: Any) -> Any:
        with values.LOCK:
            values.drop_stubbed_executables()
            lowered = lower(traced, *arguments, **options)
        calls[private_attribute(lowered, "_lowering")] = _call_of(traced)
        return lowered

    def compile_later(lowered: Any, *arguments: Any, **options: Any) -> Any:
        if lowered._lowering not in calls:
            return compile(lowered, *arguments, **options)
        inputs, params = calls[lowered._lowering]
        on_compile(inputs, params)
        # The code's own options are for another compiler.
        return _Compiled(lambda: compile(lowered, _FAST_COMPILE), lowered, params)

    def undo() -> None:
        jax.stages.Traced.lower = lower
        jax.stages.Lowered.compile = compile

    jax.stages.Traced.lower = record_and_lower
    jax.stages.Lowered.compile = compile_later
    return undo


def _call_of(traced: Any) -> tuple[list[Any], shardings.Params]:
    """The shapes and shardings of its arguments, and the parameters of its jitted call."""
    if hasattr(traced, "_params"):
        params = dict(traced._params)
    else:  # in an older JAX
        params = dict(private_attribute(traced, "_lower_callable.keywords"))
        params.pop("pgle_profiler", None)
    given = getattr(traced, "_meta_tys_flat", None) or getattr(traced, "_args_flat", None) or ()
    inputs = []
    for aval, argument in zip(params["jaxpr"].in_avals, given, strict=True):
        sharding = shardings.named(getattr(argument, "sharding", None))
        inputs.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding))
    return inputs, params
