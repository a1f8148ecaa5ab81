"""Follows a value of a compiled program back to its instruction, and counts a loop's trips."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardctl.hlo import parser
from shardctl.hlo.parser import Instruction, Module

_CALLED = re.compile(
    r"\b(?:calls|body|condition|to_apply|true_computation|false_computation)=%?([\w.<>-]+)"
)
# As in `f32[8] %while.1#3`. An older XLA writes the type, and a newer one a tuple's member.
_OPERAND = re.compile(r"%?(?P<name>[\w.<>-]+)(?P<members>(?:#\d+)*)$")
_PARENTHESIS = re.compile(r"[()]")

_UNCHANGED = ("copy", "bitcast", "opt-barrier")
# Their result is their first operand in another place, shape or dtype.
_MOVES = (
    *_UNCHANGED,
    "reshape",
    "transpose",
    "convert",
    "reduce-precision",
    "broadcast",
    "slice",
    "dynamic-slice",
    "all-gather",
    "collective-permute",
)
_CALLS = ("fusion", "call", "async-start", "while")
_STARTED_RESULT = {"copy-start": 0}  # for any other, the second member is the result


class Value(NamedTuple):
    instruction: str
    members: tuple[int, ...] = ()  # the way to it within a tuple


def called_by(instruction: Instruction) -> list[str]:
    called = _CALLED.findall(instruction.rest)
    branches = instruction.attribute(r"branch_computations=\{([^}]*)")
    if branches:
        called += re.findall(r"[\w.<>-]+", branches)
    return called


class Flow:
    def __init__(self, program: Module) -> None:
        self.program = program
        self.instructions: dict[str, Instruction] = {}
        self._computation_of: dict[str, str] = {}
        self._caller_of: dict[str, Instruction] = {}
        for computation, instructions in program.computations.items():
            for instruction in instructions:
                self.instructions[instruction.name] = instruction
                self._computation_of[instruction.name] = computation
                if instruction.opcode in _CALLS:
                    for called in called_by(instruction):
                        self._caller_of[called] = instruction

    def operands(self, instruction: Instruction) -> list[Value]:
        values = []
        for operand in parser.split(_operands_text(instruction.rest)):
            match = _OPERAND.search(operand)
            if match and match["name"] in self.instructions:
                members = tuple(int(number) for number in match["members"].split("#")[1:])
                values.append(Value(match["name"], members))
        return values

    def type_of(self, value: Value) -> str:
        type = self.instructions[value.instruction].type
        for member in value.members:
            type = parser.members(type)[member]
        return type

    def is_argument(self, instruction: Instruction) -> bool:
        """Of the whole step."""
        is_outermost = self._computation_of[instruction.name] == self.program.entry
        return instruction.opcode == "parameter" and is_outermost

    def result_of(self, computation: str, members: tuple[int, ...] = ()) -> Value | None:
        root = self.program.roots.get(computation)
        if root is None:
            return None
        return Value(root.name, members)

    def trail(self, value: Value) -> Iterator[Instruction]:
        """All that moved the value, from the last, and then what computed it."""
        seen = set()
        current: Value | None = value
        while current is not None and current not in seen:
            seen.add(current)
            instruction = self.instructions[current.instruction]
            yield instruction
            current = self._before(instruction, current.members)

    def unpacked(self, value: Value) -> Value:
        """The very same value before any tuple or copy, within its own computation."""
        while True:
            instruction = self.instructions[value.instruction]
            if instruction.opcode not in (*_UNCHANGED, "tuple", "get-tuple-element"):
                return value
            earlier = self._before(instruction, value.members)
            if earlier is None:
                return value
            value = earlier

    def _before(self, instruction: Instruction, members: tuple[int, ...]) -> Value | None:
        opcode = instruction.opcode
        if opcode == "parameter":
            return self._passed_in(instruction, members)
        if opcode == "get-tuple-element":
            number = int(instruction.attribute(r"\), index=(\d+)") or 0)
            return self._operand(instruction, 0, (number, *members))
        if opcode == "tuple" and members:
            return self._operand(instruction, members[0], members[1:])
        if opcode.endswith("-done"):
            number = _STARTED_RESULT.get(opcode.replace("-done", "-start"), 1)
            return self._operand(instruction, 0, (number, *members))
        if opcode.endswith("-start"):
            members = members[1:]
        if opcode in _CALLS:
            inside = instruction.attribute(r"\b(?:calls|body|to_apply)=%?([\w.<>-]+)")
            return self.result_of(inside or "", members)
        if opcode.startswith("dynamic-update-slice"):  # a stack is known by what is put on it
            return self._operand(instruction, 1, ())
        if opcode == "opt-barrier" or opcode == "copy":
            return self._operand(instruction, 0, members)
        if opcode.removesuffix("-start") in _MOVES:  # combined collectives give a tuple
            return self._operand(instruction, members[0] if members else 0, ())
        return None

    def _passed_in(self, parameter: Instruction, members: tuple[int, ...]) -> Value | None:
        """For a loop, that is the value before its first iteration."""
        caller = self._caller_of.get(self._computation_of[parameter.name])
        if caller is None:
            return None
        return self._operand(caller, int(parameter.attribute(r"^(\d+)") or 0), members)

    def _operand(
        self, instruction: Instruction, position: int, members: tuple[int, ...]
    ) -> Value | None:
        operands = self.operands(instruction)
        if position >= len(operands):
            return None
        operand = operands[position]
        return Value(operand.instruction, operand.members + members)


def _operands_text(rest: str) -> str:
    """The operands, whose opening parenthesis is already cut off."""
    depth = 1
    for match in _PARENTHESIS.finditer(rest):
        depth += 1 if match[0] == "(" else -1
        if depth == 0:
            return rest[: match.start()]
    return rest


def trip_count(flow: Flow, loop: Instruction) -> int | None:
    """None unless it counts from one constant up to another, in constant steps."""
    known = loop.attribute(r'known_trip_count"?:\{"?n"?:"?(\d+)')
    if known:
        return int(known)

    test = _result(flow, loop, "condition", ())
    if test is None or test.opcode != "compare" or "direction=LT" not in test.rest:
        return None
    counter, bound = (flow.unpacked(operand) for operand in flow.operands(test))
    if not _is_carried(flow, counter):
        return None

    first = _initial_value(flow, counter)
    step = _step(flow, loop, counter)
    end = _unchanging(flow, loop, bound)
    if first is None or end is None or step is None or step < 1:
        return None
    return max(math.ceil((end - first) / step), 0)


def _next_value(flow: Flow, loop: Instruction, part: str, members: tuple[int, ...]) -> Value | None:
    computation = loop.attribute(rf"\b{part}=%?([\w.<>-]+)") or ""
    result = flow.result_of(computation, members)
    if result is None:
        return None
    return flow.unpacked(result)


def _result(
    flow: Flow, loop: Instruction, part: str, members: tuple[int, ...]
) -> Instruction | None:
    value = _next_value(flow, loop, part, members)
    if value is None:
        return None
    return flow.instructions[value.instruction]


def _is_carried(flow: Flow, value: Value) -> bool:
    return flow.instructions[value.instruction].opcode == "parameter"


def _is_same_value(flow: Flow, value: Value | None, carried: Value) -> bool:
    """The body and the condition each have a parameter of their own for what is carried."""
    return value is not None and _is_carried(flow, value) and value.members == carried.members


def _initial_value(flow: Flow, value: Value) -> int | None:
    *moves, maker = flow.trail(value)
    if maker.opcode != "constant" or any(move.opcode == "while" for move in moves):
        return None
    number = maker.attribute(r"^(-?\d+)\)")
    if number is None:
        return None
    return int(number)


def _unchanging(flow: Flow, loop: Instruction, value: Value) -> int | None:
    """A constant, which the compiler may have made a part of what is carried."""
    if _is_carried(flow, value):
        after_a_turn = _next_value(flow, loop, "body", value.members)
        if not _is_same_value(flow, after_a_turn, value):
            return None
    return _initial_value(flow, value)


def _step(flow: Flow, loop: Instruction, counter: Value) -> int | None:
    addition = _result(flow, loop, "body", counter.members)
    if addition is None or addition.opcode != "add":
        return None
    left, right = (flow.unpacked(operand) for operand in flow.operands(addition))
    if _is_same_value(flow, left, counter):
        return _unchanging(flow, loop, right)
    if _is_same_value(flow, right, counter):
        return _unchanging(flow, loop, left)
    return None


class Site(NamedTuple):
    instruction: Instruction
    callers: tuple[Instruction, ...]  # outermost first
    trips: int  # how often a step runs it
    exact: bool  # false inside a branch, or a loop of unknown length


def walk(flow: Flow, is_wanted: Callable[[Instruction], bool]) -> Iterator[Site]:
    """Each wanted instruction, once for each way in which the step comes to it."""

    def sites_in(
        computation: str, callers: tuple[Instruction, ...], trips: int, exact: bool
    ) -> Iterator[Site]:
        for instruction in flow.program.computations.get(computation, ()):
            opcode = instruction.opcode
            if is_wanted(instruction):
                yield Site(instruction, callers, trips, exact)
                continue
            if opcode.endswith(("-done", "-update")):  # what it calls was counted at its start
                continue

            length = trip_count(flow, instruction) if opcode == "while" else 1
            inner_trips = trips if length is None else trips * length
            inner_exact = exact and length is not None and opcode != "conditional"
            for called in called_by(instruction):
                yield from sites_in(called, (*callers, instruction), inner_trips, inner_exact)

    return sites_in(flow.program.entry, callers=(), trips=1, exact=True)
