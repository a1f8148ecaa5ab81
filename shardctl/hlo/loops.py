"""How often a loop of a compiled program turns."""

import math

from shardctl.hlo.flow import Flow, Value
from shardctl.hlo.parser import Instruction


def length(flow: Flow, loop: Instruction) -> int | None:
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

    first = _at_the_start(flow, counter)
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


def _is_the_same(flow: Flow, value: Value | None, carried: Value) -> bool:
    """The body and the condition each have a parameter of their own for what is carried."""
    return value is not None and _is_carried(flow, value) and value.members == carried.members


def _at_the_start(flow: Flow, value: Value) -> int | None:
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
        if not _is_the_same(flow, after_a_turn, value):
            return None
    return _at_the_start(flow, value)


def _step(flow: Flow, loop: Instruction, counter: Value) -> int | None:
    addition = _result(flow, loop, "body", counter.members)
    if addition is None or addition.opcode != "add":
        return None
    left, right = (flow.unpacked(operand) for operand in flow.operands(addition))
    if _is_the_same(flow, left, counter):
        return _unchanging(flow, loop, right)
    if _is_the_same(flow, right, counter):
        return _unchanging(flow, loop, left)
    return None
