"""The two ways in which a job fails: the probe refuses it, or the code crashes."""

import difflib
import os
import re
import sys
import traceback
from collections.abc import Iterable
from traceback import FrameSummary

from .files import is_users
from .protocol import SHARDING_TYPE_ERRORS, WANTS_A_DEVICE, Crash, Place, Refused

_MOST_FRAMES = 8
_MOST_CHOICES = 8


class Refusal(Exception):
    """A mistake that the probe recognises, as opposed to a crash."""

    def __init__(self, message: str, help: str) -> None:
        super().__init__(message)
        self.message = message
        self.help = help

    def described(self) -> Refused:
        return Refused(message=self.message, help=self.help)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=3, cutoff=0.5)
    if close:
        return f"did you mean {' or '.join(close)}?"
    if names:
        return f"it has {', '.join(names[:_MOST_CHOICES])}"
    return "it has none"


def users_frames(error: BaseException) -> list[FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_users(frame.filename)]


def innermost(frames: list[FrameSummary]) -> Place | None:
    if not frames:
        return None
    return Place(file=frames[-1].filename, line=frames[-1].lineno)


def is_about_sharding_types(error: BaseException) -> bool:
    """On Explicit axes, JAX refuses an operation whose operands do not settle its sharding."""
    return type(error).__name__ in SHARDING_TYPE_ERRORS


def wants_a_device(error: BaseException) -> bool:
    """The code has asked this machine for an accelerator, which says nothing of the launch."""
    return re.search(WANTS_A_DEVICE, f"{type(error).__name__}: {error}") is not None


def is_a_kernel_on_the_cpu(error: BaseException) -> bool:
    """Pallas has no compiler for the CPU, which says nothing of the launch."""
    return "Only interpret mode is supported on CPU" in str(error)


def describe_crash(error: BaseException, framework: str) -> Crash:
    """With the user's frames, or the framework's where none is the user's."""
    frames = users_frames(error) or frames_of_package(error, framework)
    return describe(error, frames)


def describe(error: BaseException, frames: list[FrameSummary]) -> Crash:
    at = innermost(frames)
    if isinstance(error, SyntaxError) and error.filename:  # that file never ran, so has no frame
        at = Place(file=error.filename, line=error.lineno)

    if isinstance(error, SystemExit):
        message = f"the code called exit({error.code!r})"
    else:
        message = f"{type(error).__name__}: {error}"

    return Crash(
        message=message,
        at=at,
        frames="".join(traceback.format_list(frames[-_MOST_FRAMES:])),
        missing_module=_missing_module(error),
        jax=getattr(sys.modules.get("jax"), "__version__", None),
    )


def _missing_module(error: BaseException) -> str | None:
    """Code that falls back on another import blames that one, although the first was the cause."""
    if isinstance(error, ModuleNotFoundError):
        return error.name
    if isinstance(error, ImportError) and error.__context__ is not None:
        return _missing_module(error.__context__)
    return None


def frames_of_package(error: BaseException, package: str) -> list[FrameSummary]:
    """Its name counts in either case, since MaxText's once had capitals."""
    folders = []
    for name, module in list(sys.modules.items()):
        if name.lower() == package:
            folders += [os.path.join(folder, "") for folder in getattr(module, "__path__", ())]
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if frame.filename.startswith(tuple(folders))]
