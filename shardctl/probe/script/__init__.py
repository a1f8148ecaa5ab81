"""Runs a training script as Python would. JAX is patched only when the script imports it.

Until then the script may set variables that JAX reads once, such as JAX_ENABLE_X64.
"""

import importlib.util
import os
import runpy
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any

from .. import errors, imports
from ..errors import ProbeError
from ..protocol import SCRIPT, ScriptQuestion, StepAnswer

if TYPE_CHECKING:
    from .training import Run

# These keep the dry run on the CPU, with a device for each of the target's.
_PINNED = ("JAX_PLATFORMS", "XLA_FLAGS", "JAX_PLATFORM_NAME", "JAX_NUM_CPU_DEVICES")
_THREAD_SECONDS = 20  # a loader may wait for ever on a full queue


@SCRIPT.handler
def run(question: ScriptQuestion, scratch: str) -> StepAnswer:
    before = dict(os.environ)
    runs: list[Run] = []

    def begin(jax: Any) -> None:
        own = {name: os.environ.get(name) for name in _PINNED}
        _set_variables({name: before.get(name) for name in _PINNED})
        jax.config.update("jax_platforms", "cpu")
        if own["JAX_PLATFORM_NAME"]:
            jax.config.update("jax_platform_name", "cpu")
        from .training import Run

        runs.append(Run(question, scratch, before))
        _set_variables({"XLA_FLAGS": own["XLA_FLAGS"]})

    imports.once_imported("jax", begin)
    try:
        _execute(question, runs)
    except BaseException as error:
        has_ended = isinstance(error, SystemExit) and not error.code
        if not has_ended:
            if not runs:
                raise
            traceback.print_exc()  # for --verbose
            return runs[0].after_crash(error)
    if not runs:
        raise ProbeError(
            "the script never imported JAX",
            "if it starts the trainer as another process, give that process's command",
        )
    for thread in threading.enumerate():  # as Python does; the step may run in one
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(_THREAD_SECONDS)
    return runs[0].after_end()


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _execute(question: ScriptQuestion, runs: "list[Run]") -> None:
    code = question["code"]
    target = code["target"]
    sys.argv[:] = [target, *code["settings"]]
    if question["kind"] == "file":
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        errors.claim_for_user([os.path.abspath(target)])
        runpy.run_path(os.path.abspath(target), run_name="__main__")
    elif question["kind"] == "module":
        package = target.partition(".")[0]
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
        folders = [os.path.join(each, "") for each in spec.submodule_search_locations or ()]
        errors.claim_for_user(folders or [spec.origin or package])
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif question["kind"] == "text":
        sys.argv[0] = "-c"
        errors.claim_for_user(["<command>"])
        exec(compile(target, "<command>", "exec"), {"__name__": "__main__"})
    else:
        del sys.argv[1:]
        importlib.import_module("jax")
        runs[0].call_function()
