"""`$(( ))`, with bash's operators and its 64-bit integers."""

import operator
import re
from collections.abc import Callable

from shardctl.core.diagnostics import Origin
from shardctl.shell.state import State
from shardctl.shell.text import Text, first_unknown, unknown

_NAME = r"[A-Za-z_]\w*(?:\[\w+\])?"
_TOKEN = rf"\d+#\w+|\d\w*|{_NAME}|\*\*|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|&&|\|\||\S"
_MOST_NESTING = 20  # a variable may hold an expression


def _divide(left: int, right: int) -> int:
    """Toward zero, as in C."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise ValueError(right)
    return pow(left, right, 2**64)


# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
    {"**": _power},
]
_BINARY = {symbol: function for level in _LEVELS for symbol, function in level.items()}
_ASSIGNING = {
    "=",
    *(f"{symbol}=" for symbol in ("+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>")),
}


class _NotKnown(Exception):
    def __init__(self, value: Text) -> None:
        self.value = value


def evaluate(expression: Text, state: State, at: Origin | None) -> Text:
    """The expression's `$` parts have been expanded."""
    try:
        return Text.at(at, str(_Parser(expression, state, at).whole()))
    except _NotKnown as error:
        result = error.value
    except (ValueError, ZeroDivisionError, IndexError):
        result = unknown("$((…))", "is arithmetic on which bash fails", at)
    for name in re.findall(r"([A-Za-z_]\w*) *(?:[-+*/%]?=(?!=)|\+\+|--)", expression):
        state.set(name, result)
    return result


class _Parser:
    def __init__(self, text: Text, state: State, at: Origin | None, depth: int = 0) -> None:
        if value := first_unknown(text):
            raise _NotKnown(value)
        if depth > _MOST_NESTING:
            raise ValueError(text)
        self._tokens: list[str] = re.findall(_TOKEN, text)[::-1]
        self._state = state
        self._at = at
        self._depth = depth
        self._is_skipping = False  # in the side of && or ?: that is not taken

    def whole(self) -> int:
        value = self._sequence() if self._tokens else 0
        if self._tokens:
            raise ValueError(self._tokens[-1])
        return value

    def _takes(self, *symbols: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in symbols else None

    def _sequence(self) -> int:
        value = self._assignment()
        while self._takes(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        if len(self._tokens) > 1 and self._tokens[-2] in _ASSIGNING:
            name, symbol = self._tokens.pop(), self._tokens.pop()
            value = self._assignment()
            if symbol != "=":
                value = _BINARY[symbol[:-1]](self._read(name), value)
            return self._write(name, value)
        condition = self._binary(0)
        if not self._takes("?"):
            return condition
        chosen = self._unless(not condition, self._sequence)
        if not self._takes(":"):
            raise ValueError(":")
        other = self._unless(bool(condition), self._assignment)
        return chosen if condition else other

    def _unless(self, is_skipped: bool, parse: Callable[[], int]) -> int:
        before = self._is_skipping
        self._is_skipping = before or is_skipped
        value = parse()
        self._is_skipping = before
        return value

    def _binary(self, level: int) -> int:
        if level == len(_LEVELS):
            return self._unary()
        left = self._binary(level + 1)
        while symbol := self._takes(*_LEVELS[level]):
            is_decided = (symbol, bool(left)) in (("&&", False), ("||", True))
            tighter = level if symbol == "**" else level + 1
            right = self._unless(is_decided, lambda: self._binary(tighter))  # noqa: B023
            result = 0 if self._is_skipping else int(_BINARY[symbol](left, right))
            left = (result + 2**63) % 2**64 - 2**63
        return left

    def _unary(self) -> int:
        token = self._tokens.pop()
        if token in ("++", "--") and re.fullmatch(_NAME, self._tokens[-1]):
            name = self._tokens.pop()
            return self._write(name, self._read(name) + (1 if token == "++" else -1))
        if token in ("+", "++", "--", "-", "!", "~"):
            value = self._unary()
            return {"-": -value, "!": int(not value), "~": ~value}.get(token, value)
        if token == "(":
            value = self._sequence()
            if not self._takes(")"):
                raise ValueError(")")
            return value
        if not re.fullmatch(_NAME, token):
            return _number(token)
        value = self._read(token)
        if step := self._takes("++", "--"):
            self._write(token, value + (1 if step == "++" else -1))
        return value

    def _element(self, token: str) -> tuple[str, str]:
        name, _, index = token.removesuffix("]").partition("[")
        if not index or "A" in self._state.kinds.get(name, ""):
            return name, index or "0"
        return name, str(_Parser(Text.at(self._at, index), self._state, self._at).whole())

    def _read(self, token: str) -> int:
        if self._is_skipping:
            return 0
        name, key = self._element(token)
        value = self._state.get(name, self._at, key)
        if value is None:
            raise _NotKnown(unknown(f"${name}", "is not set", self._at))
        return _Parser(value, self._state, self._at, self._depth + 1).whole()

    def _write(self, token: str, value: int) -> int:
        if not self._is_skipping:
            name, key = self._element(token)
            self._state.set(name, Text.at(self._at, str(value)), key)
        return value


def _number(token: str) -> int:
    base, has_base, digits = token.partition("#")
    if has_base:
        return int(digits, int(base))
    if token.lower().startswith("0x"):
        return int(token, 16)
    return int(token, 8 if token.startswith("0") else 10)
