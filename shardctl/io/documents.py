"""YAML and JSON as plain values that remember their file and line."""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import yaml

from shardctl.core import limits, secrets
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.limits import NESTING, VALUES
from shardctl.io.reading import STDIN, label, line_at, read_text, syntax_advice

_LARGEST_CACHED_BYTES = 2**20

_STARTS_WITH_A_BRACKET = r"\s*[{\[]"
_STARTS_AS_ONLY_JSON_DOES = r'\s*(\{\s*"|\{\s*$)'  # with a key in quotes, or with a lone brace
_TRAILING_COMMA = r",\s*[}\]]"
_FARTHEST_KEY = 4096  # characters after the last; with no bound, absent keys take quadratic time

_TYPED_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")]
_NUMBER_WITH_EXPONENT = r"[-+]?\d[\d_]*\.?[\d_]*[eE][-+]?\d+$"


class Table(dict[str, Any]):
    """A mapping, and the line of each key where that is known."""

    __slots__ = ("file", "files", "lines")

    def __init__(self, file: str, values: Any = ()) -> None:
        super().__init__(values)
        self.file = file
        self.lines: dict[str, int] = {}
        self.files: dict[str, str] = {}  # of the keys that stand in another

    def origin(self, key: str = "") -> Origin:
        return Origin(self.files.get(key, self.file), self.lines.get(key))


class Items(list[Any]):
    """A list, and the line of each item."""

    __slots__ = ("lines", "meaning")

    def __init__(self, values: Iterable[Any], lines: list[int]) -> None:
        super().__init__(values)
        self.lines = lines
        self.meaning: Any = None  # what a reader has made of it, for the next case of a matrix


def item_origin(items: list[Any], index: int, whole: Origin) -> Origin:
    if isinstance(items, Items) and whole.line:
        return Origin(whole.file, items.lines[index])
    return whole


def read_table(path: str, what: str) -> Table:
    """Parse a file. Do not change the result: callers share it while the file stays the same."""
    text = read_text(path)
    if path != STDIN and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CACHED_BYTES:
        document = _parse_once(text, path)
    else:
        document = parse_document(text, label(path))
    if not isinstance(document, Table):
        message = f"this is not {what}: it has no keys at the top level"
        raise ShardctlError(message, at=Origin(label(path)))
    return document


def parse_document(text: str, file: str) -> Any:
    document = _parse(text, file)
    if isinstance(document, Table):
        secrets.remember_settings(document.items())
    return document


_parse_once = lru_cache(maxsize=128)(parse_document)


def _parse(text: str, file: str) -> Any:
    if not re.match(_STARTS_WITH_A_BRACKET, text):
        return parse_yaml(text, file)
    try:
        return _parse_json(text, file)
    except ShardctlError:
        # YAML may start with a bracket too.
        is_named_yaml = file.lower().endswith((".yml", ".yaml"))
        if re.match(_STARTS_AS_ONLY_JSON_DOES, text) and not is_named_yaml:
            raise
        return parse_yaml(text, file)


def _parse_json(text: str, file: str) -> Any:
    def to_table(pairs: list[tuple[str, Any]]) -> Table:
        table = Table(file, pairs)
        if len(table) < len(pairs):
            _refuse_duplicates(pairs, text, file)
        return table

    try:
        # Not orjson: it lets duplicate keys pass, and refuses Hugging Face's Infinity.
        document = json.loads(text, object_pairs_hook=to_table)
    except RecursionError:
        raise _too_deep(Origin(file)) from None
    except json.JSONDecodeError as error:
        raise _invalid_json(error, text, file) from None
    except ValueError:
        raise ShardctlError("a number has too many digits", at=Origin(file)) from None
    if isinstance(document, Table):
        _find_lines(document, text)
    return document


def _refuse_duplicates(pairs: list[tuple[str, Any]], text: str, file: str) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            position = max(text.rfind(f'"{key}"'), 0)  # not found if it is spelt with escapes
            raise _duplicate(key, Origin(file, line_at(text, position)))
        seen.add(key)


def _invalid_json(error: json.JSONDecodeError, text: str, file: str) -> ShardctlError:
    at = Origin(file, error.lineno)
    if text.count("{") > text.count("}"):
        return ShardctlError("the JSON is cut off", at=at, help="write or download the file again")
    last_comma = text.rfind(",", 0, error.pos + 1)
    if re.match(_TRAILING_COMMA, text[last_comma:]):
        advice = "remove the comma before the closing bracket"
    else:
        advice = f"see column {error.colno}"
    message = f"invalid JSON: {error.msg.lower()}"
    return ShardctlError(message, at=at, help=syntax_advice(text, advice))


class _LineFinder:
    """Finds pieces of a text, each after the one before, since `json` reports no positions."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._line = 1

    def line_of(self, piece: str) -> int:
        """Return the line of the piece's next occurrence, or 0."""
        found = self._text.find(piece, self._position, self._position + _FARTHEST_KEY)
        if found < 0:
            return 0
        self._line += self._text.count("\n", self._position, found)
        self._position = found + 1
        return self._line


def _find_lines(document: Table, text: str) -> None:
    """Lines for the top-level keys, and for the rules and arrays of a dump."""
    finder = _LineFinder(text)
    for key, value in document.items():
        document.lines[key] = finder.line_of(f'"{key}"')
        if key == "arrays" and isinstance(value, Table):
            value.lines = {path: finder.line_of(f'"{path}"') for path in value}
        elif key == "rules" and _is_list_of_rules(value):
            starts = [f'  ["{rule[0]}"' for rule in value]  # as a dump indents them
            document[key] = Items(value, [finder.line_of(start) for start in starts])


def _is_list_of_rules(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(rule) is list and len(rule) > 0 for rule in value)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads scalars as OmegaConf does: `1e-5` is a number, and a date is text."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text)
        self._file = file
        self._depth = 0
        self._nodes = 0
        self._sizes: dict[yaml.Node, int] = {}

    # The composer calls these two around each node. It recurses in C, where too deep is a crash.

    def descend_resolver(self, parent: yaml.Node | None, index: object) -> None:
        self._depth += 1
        self._nodes += 1
        if parent and self._depth > NESTING + 1:
            raise _too_deep(self._origin(parent))
        if self._nodes > VALUES:
            limits.require_within(self._nodes, VALUES, "values", Origin(self._file))

    def ascend_resolver(self) -> None:
        self._depth -= 1

    def documents(self) -> list[tuple[Any, Origin]]:
        found = []
        while self.check_node():
            node = self.get_node()
            self._check(node, depth=0)
            found.append((self.construct_document(node), self._origin(node)))
        return found

    def _origin(self, node: yaml.Node) -> Origin:
        return Origin(self._file, _line(node))

    def _check(self, node: yaml.Node, depth: int) -> int:
        """Refuse what PyYAML would let pass. Return the number of values, with aliases expanded."""
        if isinstance(node, yaml.ScalarNode):
            return 1
        if node not in self._sizes:
            if depth >= NESTING:  # as is an alias inside its own anchor
                raise _too_deep(self._origin(node))
            children = node.value
            if isinstance(node, yaml.MappingNode):
                self._check_keys([key for key, _ in node.value])
                children = [value for _, value in node.value]
            size = 1 + sum(self._check(child, depth + 1) for child in children)
            limits.require_within(size, VALUES, "values, with aliases expanded", self._origin(node))
            self._sizes[node] = size
        return self._sizes[node]

    def _check_keys(self, keys: list[yaml.Node]) -> None:
        lines: dict[str, int] = {}
        for key in keys:
            if not isinstance(key, yaml.ScalarNode):
                at = self._origin(key)
                raise ShardctlError("a key must be plain text", at=at, help="check the brackets")
            if key.value in lines:
                raise _duplicate(key.value, self._origin(key), first_line=lines[key.value])
            lines[key.value] = _line(key)

    def construct_untyped(self, node: yaml.Node) -> Any:
        """Text, or a container that remembers its lines."""
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return Items(self.construct_sequence(node), [_line(child) for child in node.value])
        self.flatten_mapping(node)  # applies `<<`
        table = Table(self._file)
        for key, value in node.value:
            table[key.value] = self.construct_object(value)  # a key is text, even if it is 1 or no
            table.lines[key.value] = _line(key)
        return table


_Loader.yaml_constructors = {tag: _Loader.yaml_constructors[tag] for tag in _TYPED_TAGS}
_Loader.add_constructor(None, _Loader.construct_untyped)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(_NUMBER_WITH_EXPONENT), first="-+0123456789"
)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def parse_yaml_documents(text: str, file: str) -> list[Any]:
    return [document for document, _at in _documents(text, file)]


def _documents(text: str, file: str) -> Any:
    try:
        return _Loader(str(text), file).documents()
    except yaml.MarkedYAMLError as error:
        raise _invalid_yaml(error, text, file) from None
    except (yaml.YAMLError, UnicodeError):
        message = "the file holds control characters"
        raise ShardctlError(message, at=Origin(file), help="save it as plain text") from None
    except (ValueError, LookupError):  # PyYAML's own words would quote the value
        message = "a number or a boolean cannot be read"
        raise ShardctlError(message, at=Origin(file), help="if it is text, quote it") from None


def parse_yaml(text: str, file: str) -> Any:
    filled = [(document, at) for document, at in _documents(text, file) if document is not None]
    if not filled:
        return None
    if len(filled) > 1:
        _, at = filled[1]
        raise ShardctlError("the file holds several YAML documents", at=at, help="keep one")
    document, _ = filled[0]
    return document


def _invalid_yaml(error: yaml.MarkedYAMLError, text: str, file: str) -> ShardctlError:
    """The line itself is never quoted: it may hold a credential."""
    if "nesting" in str(error.problem):
        return _too_deep(Origin(file))

    mark = error.problem_mark
    is_at_the_end = mark is not None and mark.index >= len(text.rstrip())
    if is_at_the_end and error.context_mark:
        at = Origin(file, error.context_mark.line + 1)
        return ShardctlError("the YAML is cut off: what opens here never closes", at=at)

    at = Origin(file)
    advice = "check its indentation, quotes and brackets"
    if mark is not None:
        at = Origin(file, mark.line + 1)
        lines = text.split("\n")
        if mark.line < len(lines) and "\t" in lines[mark.line]:
            advice = "indent with spaces, not tabs"
    return ShardctlError(f"invalid YAML: {error.problem}", at=at, help=syntax_advice(text, advice))


def _duplicate(key: str, at: Origin, first_line: int | None = None) -> ShardctlError:
    message = f"duplicate key {key!r}"
    if first_line:
        message += f", here and on line {first_line}"
    return ShardctlError(message, at=at, help="remove the one that is not meant")


def _too_deep(at: Origin) -> ShardctlError:
    message = f"values are nested more than {NESTING} deep"
    return ShardctlError(message, at=at, help="flatten the file")
