"""Takes a framework's train step from it just as it would compile it, and compiles it for it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax

from . import compat, compiler, errors, named_values, step_answer, step_arrays
from .errors import Refusal
from .leaves import Path
from .protocol import ArrayEntry, Compiling, Crash, StepAnswer

# JAX makes this the cause of an error in a gradient. It has the right line, and the wrong words.
_TRACEBACK_OF_THE_FORWARD_PASS = "JaxStackTraceBeforeTransformation"


class Lowered(NamedTuple):
    step: Any
    options: dict[str, Any]  # for the compiler
    jaxpr: Any  # None under a JAX that has no stage for it


class _Taken(BaseException):
    """Ends the framework's own compile. It is no Exception, so that nothing there catches it."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered


def lowered_by(compile_the_step: Callable[[], object]) -> Lowered:
    """Runs the framework's own way to compile ahead of time, up to its call of the compiler."""
    jaxprs = [None]

    def take(step: Any, compiler_options: dict[str, Any] | None = None, **_others: Any) -> None:
        raise _Taken(Lowered(step, dict(compiler_options or {}), jaxprs[-1]))

    with _noting_jaxprs(jaxprs), mock.patch.object(jax.stages.Lowered, "compile", take):
        try:
            compile_the_step()
        except _Taken as taken:
            return taken.lowered
    raise Refusal(
        "the framework ended without compiling a train step",
        "--verbose shows all that it printed",
    )


def _noting_jaxprs(jaxprs: list[Any]) -> contextlib.AbstractContextManager[Any]:
    if not hasattr(jax.stages, "Traced"):
        return contextlib.nullcontext()
    lower = jax.stages.Traced.lower

    def noting(traced: Any, *arguments: Any, **options: Any) -> Any:
        lowered = lower(traced, *arguments, **options)
        jaxprs.append(compat.open_jaxpr(traced.jaxpr))
        return lowered

    return mock.patch.object(jax.stages.Traced, "lower", noting)


@contextlib.contextmanager
def noting_refusals(answer: StepAnswer, framework: str) -> Iterator[None]:
    """What the framework raises in here is its verdict on the launch, and ends the block."""
    try:
        yield
    except (Refusal, ImportError, OSError, MemoryError):  # this machine is at fault
        raise
    except (Exception, SystemExit) as error:
        if not errors.frames_of_package(error, framework) or errors.wants_a_device(error):
            raise
        answer["refusals"].extend(_refusals(error, framework))


def _refusals(error: BaseException, framework: str) -> Iterator[Crash]:
    while error.__cause__ is not None and errors.frames_of_package(error.__cause__, framework):
        if type(error.__cause__).__name__ == _TRACEBACK_OF_THE_FORWARD_PASS:
            yield errors.describe(error, errors.frames_of_package(error.__cause__, framework))
            return
        error = error.__cause__  # AXLearn wraps an error once for each layer that it passes
    frames = errors.frames_of_package(error, framework)
    if not type(error).__module__.startswith("pydantic"):
        yield errors.describe(error, frames)
        return

    # Pydantic's own text quotes the whole config, and its traceback ends before the validator.
    for problem in error.errors():  # type: ignore[attr-defined]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, BaseException):
            yield errors.describe(cause, errors.frames_of_package(cause, framework) or frames)
            continue
        refusal = errors.describe(error, frames)
        key = ".".join(str(part) for part in problem["loc"])
        refusal["message"] = f"{key}: {problem['msg']}"
        yield refusal


def describe_batch(batch: Any, specs: Any) -> list[ArrayEntry]:
    """`specs` has a PartitionSpec for each array of the batch, in order."""
    leaves, _ = jax.tree_util.tree_flatten_with_path(batch)
    entries = []
    for (keys, array), spec in zip(leaves, specs, strict=False):
        entry = step_arrays.describe_array(("batch", *compat.path_of(keys)), array, None)
        entry["spec"] = compat.spec_entries(spec)
        entries.append(entry)
    return entries


def finish(
    answer: StepAnswer,
    lowered: Lowered,
    state_path: Callable[[Path], Path],
    compiling: Compiling,
    scratch: str,
) -> None:
    """`state_path` turns a path within the framework's state into that of a dump."""
    answer["donates"] = step_answer.donates(lowered.step)
    answer["outputs"] = _outputs(lowered.step, state_path)
    if compiling["depth"] == "lowered" or answer["backend"] is None:
        return
    if lowered.jaxpr is not None:
        answer["named_values"] = named_values.find(lowered.jaxpr)
    answer["compilation"] = compiler.compile_step(
        lowered.step, lowered.options, answer["backend"], compiling, scratch
    )


def _outputs(step: Any, state_path: Callable[[Path], Path]) -> list[ArrayEntry]:
    """The new state is the first of the results. An older JAX does not tell them."""
    leaves, _ = jax.tree_util.tree_flatten_with_path(getattr(step, "out_info", ()))
    entries = []
    for keys, array in leaves:
        position, *within = compat.path_of(keys)
        path = tuple(within)
        if position == "0":
            path = state_path(path)
        entries.append(step_arrays.describe_array(("out", position, *path), array, None))
    return entries
