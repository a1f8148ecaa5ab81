"""The line of the model that an instruction comes from."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from shardctl.analysis.trace import hlo
from shardctl.analysis.trace.hlo import Instruction, Program
from shardctl.core.origin import Origin

# What models are written with. Any other installed package may be the model itself.
_LIBRARY = re.compile(
    r"-packages/(jax|jaxlib|flax|optax|equinox|haliax|keras|chex|jaxtyping|typeguard|absl)/"
    r"|/lib/python[\d.]+/(?!site-packages|dist-packages)|/shardctl/probe/|^<"
)
_CALLERS_OF_A_HELPER = 3
_DEEPEST_HELPER = 4


class Source(NamedTuple):
    at: Origin | None = None
    called_from: Origin | None = None  # where `at` is in a helper that many lines call

    @property
    def telling(self) -> Origin | None:
        return self.called_from or self.at


def is_library(place: Origin) -> bool:
    return _LIBRARY.search(place.file) is not None


class Lines:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._callers: dict[Origin, set[Origin]] = defaultdict(set)
        for frame in program.frames.values():
            caller = program.frames.get(frame.caller)
            while caller is not None and is_library(caller.place):
                caller = program.frames.get(caller.caller)
            if caller is not None:
                self._callers[frame.place].add(caller.place)

    def of(self, instruction: Instruction) -> Source:
        stack = list(hlo.places(self._program, instruction))
        if not stack:
            return Source()
        own = [place for place in stack if not is_library(place)]
        if not own:
            return Source(_relative(stack[0]))

        called_from = None
        for place, caller in pairwise(own[: _DEEPEST_HELPER + 1]):
            if len(self._callers[place]) >= _CALLERS_OF_A_HELPER:
                called_from = _relative(caller)
        return Source(_relative(own[0]), called_from)


def _relative(place: Origin) -> Origin:
    return Origin.of_code(place.file, place.line)
