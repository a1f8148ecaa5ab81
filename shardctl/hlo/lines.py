"""The line of the model that an instruction comes from."""

import re
from collections import defaultdict
from itertools import chain, pairwise

from shardctl.core.diagnostics import Origin
from shardctl.core.step_cost import SourceLine
from shardctl.hlo import parser
from shardctl.hlo.parser import Instruction, Module
from shardctl.probe.protocol import LIBRARIES

_LIBRARY = re.compile(
    rf"-packages/({'|'.join(LIBRARIES)})/"
    r"|/lib/python[\d.]+/(?!site-packages|dist-packages)|/shardctl/probe/|^<"
)
_CALLERS_OF_A_HELPER = 3
_DEEPEST_HELPER = 4
_JAX_SCOPES = (
    "while",
    "body",
    "cond",
    "checkpoint",
    "rematted_computation",
    "closed_call",
    "shard_map",
)
_SCOPES_SHOWN = 2


def is_library(place: Origin) -> bool:
    return _LIBRARY.search(place.file) is not None


class Lines:
    def __init__(self, program: Module) -> None:
        self._program = program
        self._has_lines = bool(program.frames) or _has_source_lines(program)
        self._callers: dict[Origin, set[Origin]] = defaultdict(set)
        for frame in program.frames.values():
            caller = program.frames.get(frame.caller)
            while caller is not None and is_library(caller.place):
                caller = program.frames.get(caller.caller)
            if caller is not None:
                self._callers[frame.place].add(caller.place)

    def source(self, instruction: Instruction) -> SourceLine:
        stack = list(parser.places(self._program, instruction))
        if not stack and self._has_lines:
            return SourceLine()
        if not stack:
            return SourceLine(scope=_scope(instruction.operation))
        own = [place for place in stack if not is_library(place)]
        if not own:
            return SourceLine(_relative(stack[0]))

        called_from = None
        for place, caller in pairwise(own[: _DEEPEST_HELPER + 1]):
            if len(self._callers[place]) >= _CALLERS_OF_A_HELPER:
                called_from = _relative(caller)
        return SourceLine(_relative(own[0]), called_from)


def _has_source_lines(program: Module) -> bool:
    instructions = chain.from_iterable(program.computations.values())
    return any("source_file=" in instruction.rest for instruction in instructions)


def _scope(operation: str) -> str:
    """Of `jit(step)/jvp(decoder)/while/body/o_proj[Linear]/dot_general`: `decoder/o_proj`."""
    names = []
    for part in re.sub(r"\[[^\]]*\]", "", operation).split("/")[1:-1]:
        name = re.sub(r"^(?:(?:transpose|jvp|vmap)\()+|\)+$", "", part)
        if name.isidentifier() and name not in _JAX_SCOPES:
            names.append(name)
    return "/".join(names[-_SCOPES_SHOWN:])


def _relative(place: Origin) -> Origin:
    return Origin.in_source(place.file, place.line)
