"""The values that several kinds of file share: names, shapes, specs and rules."""

import math
import re
from typing import Any

from shardctl.core import limits
from shardctl.core.arrays import Shape
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.rules import Axes, Name, Names, PathRule, Rule, Spec
from shardctl.core.wording import did_you_mean, listed
from shardctl.io.documents import Table, item_origin

_LONGEST_SHOWN = 60
_WHOLE_NUMBER = r"\s*[-+]?\d{1,18}(_\d+){0,5}\s*"  # 8192 or 8_192


def shown(value: Any) -> str:
    """A value for a message. Containers are only named, since they can be huge."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    if value is None:
        return "nothing"
    return repr(value)[:_LONGEST_SHOWN]


def expected(what: str, value: Any, at: Origin | None, example: str) -> ShardctlError:
    return ShardctlError(
        f"expected {what}, found {shown(value)}", at=at, help=f"write it as {example}"
    )


def unknown_key(key: str, allowed: list[str], at: Origin) -> ShardctlError:
    advice = did_you_mean(key, allowed, f"the keys are {listed(allowed, most=20)}")
    return ShardctlError(f"unknown key {shown(key)}", at=at, help=advice)


def only_keys(table: dict[str, Any], allowed: list[str], at: Origin) -> None:
    """Refuse any other key, since a misspelt one would be dropped in silence."""
    for key in table:
        if key in allowed:
            continue
        if isinstance(table, Table) and table.lines.get(key):
            at = table.origin(key)
        raise unknown_key(key, allowed, at)


def name(value: Any, at: Origin | None) -> str:
    if not isinstance(value, str) or not value.strip():
        raise expected("a name", value, at, "plain text, in quotes if it looks like a number")
    if not value.isprintable():
        raise ShardctlError(
            f"the name {shown(value)} holds an invisible character", at=at, help="type it again"
        )
    return value


def names(value: Any, at: Origin) -> list[str]:
    return [name(item, at) for item in as_list(value)]


def as_list(value: Any) -> list[Any]:
    """A list of one item may be written without its brackets."""
    if isinstance(value, list):
        return value
    return [value]


def is_none(value: Any) -> bool:
    return value is None or value == "None"  # as Python spells it


def whole_number(value: Any) -> int | None:
    if type(value) is int:  # isinstance would let True pass
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(_WHOLE_NUMBER, value):
        return int(value)
    return None


def shape(value: Any, at: Origin) -> Shape:
    if not isinstance(value, list):
        raise expected("a shape", value, at, "[8192, 28672]")
    limits.require_within(len(value), limits.RANK, "dimensions", at)
    sizes = []
    for entry in value:
        size = whole_number(entry)
        if size is None or size < 0:
            raise expected("the size of a dimension", entry, at, "a whole number")
        sizes.append(size)
    require_possible(tuple(sizes), at)
    return tuple(sizes)


def require_possible(sizes: Shape, at: Origin | None) -> None:
    elements = math.prod(filter(None, sizes))  # an empty dimension must not excuse a huge one
    limits.require_within(elements, limits.ELEMENTS, "values in one array", at)


def axes(value: Any, at: Origin | None) -> Axes:
    entries = as_list(value)
    limits.require_within(len(entries), limits.RANK, "mesh axes", at)
    return tuple(name(axis, at) for axis in entries if not is_none(axis))


def spec(value: Any, at: Origin | None) -> Spec:
    if not isinstance(value, list):
        example = "[fsdp, null, [tensor, expert]]"
        raise expected("a list with one entry per dimension", value, at, example)
    limits.require_within(len(value), limits.RANK, "dimensions", at)
    return tuple(axes(entry, at) for entry in value)


def logical_names(value: Any, at: Origin | None) -> Names | None:
    dimensions: list[Name] = []
    all_names: list[str] = []
    for entry in spec(value, at):  # names are written just as a spec is
        all_names.extend(entry)
        if not entry:
            dimensions.append(None)
        elif len(entry) == 1:
            dimensions.append(entry[0])
        else:
            dimensions.append(entry)
    for logical_name in all_names:
        if all_names.count(logical_name) > 1:
            message = f"two dimensions are called {logical_name}"
            raise ShardctlError(message, at=at, help="Flax refuses that; rename one of them")
    return tuple(dimensions) or None


def rules(value: Any, at: Origin) -> tuple[Rule, ...]:
    written = _written_rules(value, at, example="[embed, [fsdp, context]]")
    return tuple(Rule(key, axes(entry, origin), origin) for key, entry, origin in written)


def path_rules(value: Any, at: Origin) -> tuple[PathRule, ...]:
    found = []
    for pattern, entry, origin in _written_rules(value, at, example="['kernel$', [null, tensor]]"):
        found.append(PathRule(regex(pattern, origin).pattern, spec(entry, origin), origin))
    return tuple(found)


def _written_rules(value: Any, at: Origin, example: str) -> list[tuple[str, Any, Origin]]:
    """Read each rule's name, unread value and origin from a list of pairs or from a mapping."""
    if isinstance(value, dict | list):
        limits.require_within(len(value), limits.RULES, "rules", at)
    found = []
    if isinstance(value, Table):
        for key in value:
            origin = value.origin(key) if at.line else at  # a command line has no lines
            found.append((name(key, at), value[key], origin))
    elif isinstance(value, list):
        for index, pair in enumerate(value):
            origin = item_origin(value, index, at)
            if not isinstance(pair, list) or len(pair) != 2:
                advice = f"write it as {example}"
                raise ShardctlError("a rule is a list of two items", at=origin, help=advice)
            found.append((name(pair[0], origin), pair[1], origin))
    else:
        raise expected("a list of rules", value, at, f"[{example}]")
    return found


def regex(text: str, at: Origin | None) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        advice = "it is a regular expression, not a glob: use .* for anything"
        raise ShardctlError(f"invalid pattern {shown(text)}: {error}", at=at, help=advice) from None
