"""YAML and JSON as plain values that remember their file and line."""

import json
import os
import re
from functools import lru_cache
from typing import Any, NamedTuple

import yaml

from shardctl.core import limits, secrets
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.io.limits import NESTING, VALUES
from shardctl.io.reading import STDIN, label, line_at, read_text, syntax_advice

_LARGEST_CACHED_BYTES = 2**20

_STARTS_WITH_A_BRACKET = r"\s*[{\[]"
_STARTS_AS_ONLY_JSON_DOES = r'\s*(\{\s*"|\{\s*$)'  # with a key in quotes, or with a lone brace
_TRAILING_COMMA = r",\s*[}\]]"
_FARTHEST_KEY = 4096  # characters after the last; with no bound, absent keys take quadratic time

_TYPED_TAGS = ("int", "float", "bool", "null")
_NUMBER_WITH_EXPONENT = r"[-+]?\d[\d_]*\.?[\d_]*[eE][-+]?\d+$"
_MERGE_KEY = "<<"


class Table(dict[str, Any]):
    """A mapping, and the line of each key where that is known."""

    __slots__ = ("file", "lines")

    def __init__(self, file: str, values: Any = ()) -> None:
        super().__init__(values)
        self.file = file
        self.lines: dict[str, int] = {}

    def origin(self, key: str = "") -> Origin:
        return Origin(self.file, self.lines.get(key))


class Items(list[Any]):
    """A list, and the line of each item."""

    __slots__ = ("lines", "meaning")

    def __init__(self) -> None:
        self.lines: list[int] = []
        self.meaning: Any = None  # what a reader has made of it, for the next case of a matrix


def item_origin(items: list[Any], index: int, whole: Origin) -> Origin:
    if isinstance(items, Items) and whole.line:
        return Origin(whole.file, items.lines[index])
    return whole


def read_document(path: str) -> Any:
    """The parsed file. Do not change it: callers share it for as long as the file is the same."""
    if path == STDIN or not os.path.isfile(path):
        return parse_document(read_text(path), label(path))
    if os.path.getsize(path) > _LARGEST_CACHED_BYTES:
        return parse_document(read_text(path), path)
    return _parse_once(read_text(path), path)


def read_table(path: str, what: str) -> Table:
    document = read_document(path)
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


def _duplicate(key: str, at: Origin, first_line: int | None = None) -> ShardctlError:
    message = f"duplicate key {key!r}"
    if first_line:
        message += f", here and on line {first_line}"
    return ShardctlError(message, at=at, help="remove the one that is not meant")


def _too_deep(at: Origin) -> ShardctlError:
    message = f"values are nested more than {NESTING} deep"
    return ShardctlError(message, at=at, help="flatten the file")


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
        """0 if it is not found."""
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
            rules = Items()
            for rule in value:
                rules.append(rule)
                rules.lines.append(finder.line_of(f'  ["{rule[0]}"'))  # as a dump indents it
            document[key] = rules


def _is_list_of_rules(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(rule) is list and len(rule) > 0 for rule in value)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads scalars as OmegaConf does: `1e-5` is a number, and a date is text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._scalars: dict[object, Any] = {}

    def scalar(self, event: yaml.ScalarEvent) -> Any:
        """Telling a scalar's type is slow, and most scalars come many times."""
        spelling = (event.value, event.tag, event.implicit)
        if spelling not in self._scalars:
            self._scalars[spelling] = self._convert(event)
        return self._scalars[spelling]

    def _convert(self, event: yaml.ScalarEvent) -> Any:
        text = event.value
        tag = event.tag or self.resolve(yaml.ScalarNode, text, event.implicit)
        _, _, short_tag = tag.rpartition(":")
        if short_tag not in _TYPED_TAGS:
            return text
        try:
            construct = self.yaml_constructors[tag]
            return construct(self, yaml.ScalarNode(tag, text))
        except (ValueError, KeyError, IndexError):
            return text


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(_NUMBER_WITH_EXPONENT), first="-+0123456789"
)


def parse_yaml(text: str, file: str) -> Any:
    try:
        documents = _Assembler(file).read(_Loader(text))
    except yaml.MarkedYAMLError as error:
        raise _invalid_yaml(error, text, file) from None
    except (yaml.YAMLError, UnicodeError):
        message = "the file holds control characters"
        raise ShardctlError(message, at=Origin(file), help="save it as plain text") from None

    filled = [document for document in documents if document is not None]
    if not filled:
        return None
    if len(filled) > 1:
        at = Origin(file, documents.lines[1])
        raise ShardctlError("the file holds several YAML documents", at=at, help="keep one")
    return filled[0]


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


class _Opening(NamedTuple):
    """Where a mapping or a list began, kept until it ends."""

    parent: Table | Items
    key: str | None  # under which it goes into its parent
    line: int
    anchor: str | None
    values_before: int


class _Anchored(NamedTuple):
    value: Any
    size: int  # in values, with aliases expanded


class _Assembler:
    """Builds values from the parser's events.

    It does not recurse, so that depth and aliases can be bounded as they come.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._documents = Items()
        self._container: Table | Items = self._documents
        self._key: str | None = None  # one that waits for its value
        self._openings: list[_Opening] = []
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0

    def read(self, loader: _Loader) -> Items:
        while (event := loader.get_event()) is not None:
            kind = type(event)
            line = event.start_mark.line + 1
            if kind is yaml.ScalarEvent:
                # A key stays text, even if it looks like a number.
                is_key = self._key is None and type(self._container) is Table
                value = event.value if is_key else loader.scalar(event)
                self._add(value, line)
                if event.anchor:
                    self._anchors[event.anchor] = _Anchored(value, size=1)
            elif kind is yaml.MappingStartEvent:
                self._open(Table(self._file), line, event.anchor)
            elif kind is yaml.SequenceStartEvent:
                self._open(Items(), line, event.anchor)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self._close()
            elif kind is yaml.AliasEvent:
                self._add_alias(event.anchor, line)
        return self._documents

    def _open(self, container: Table | Items, line: int, anchor: str | None) -> None:
        if len(self._openings) == NESTING:
            raise _too_deep(Origin(self._file, line))
        self._openings.append(_Opening(self._container, self._key, line, anchor, self._values))
        self._container = container
        self._key = None

    def _close(self) -> None:
        finished = self._container
        if type(finished) is Table and _MERGE_KEY in finished:
            _merge_parents(finished)
        opening = self._openings.pop()
        self._container = opening.parent
        self._key = opening.key
        self._add(finished, opening.line)
        if opening.anchor:
            size = self._values - opening.values_before
            self._anchors[opening.anchor] = _Anchored(finished, size)

    def _add_alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            at = Origin(self._file, line)
            raise ShardctlError(f"the alias *{anchor} has no finished anchor", at=at)
        anchored = self._anchors[anchor]
        self._values += anchored.size
        self._add(anchored.value, line)

    def _add(self, value: Any, line: int) -> None:
        """Takes a finished value as the next item, the value of a key, or a key."""
        self._values += 1
        if self._values > VALUES:
            at = Origin(self._file, line)
            limits.require_within(self._values, VALUES, "values, with aliases expanded", at)

        container = self._container
        if isinstance(container, Items):
            container.append(value)
            container.lines.append(line)
        elif self._key is not None:
            container[self._key] = value
            self._key = None
        elif not isinstance(value, str):
            at = Origin(self._file, line)
            raise ShardctlError("a key must be plain text", at=at, help="check the brackets")
        elif value in container:
            raise _duplicate(value, Origin(self._file, line), first_line=container.lines[value])
        else:
            self._key = value
            container.lines[value] = line


def _merge_parents(table: Table) -> None:
    """Applies YAML's `<<` key."""
    parents = table.pop(_MERGE_KEY)
    if not isinstance(parents, list):
        parents = [parents]
    for parent in parents:
        if not isinstance(parent, Table):
            raise ShardctlError("`<<` takes a mapping", at=table.origin(_MERGE_KEY))
        for key, value in parent.items():  # in order, since that of mesh axes counts
            if key not in table:
                table[key] = value
                table.lines[key] = parent.lines[key]
