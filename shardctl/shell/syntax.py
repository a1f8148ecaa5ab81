"""A script's statements, as tree-sitter parses them, with the text and the lines of each."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate

import tree_sitter
import tree_sitter_bash

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.shell.text import Text, join

_EXPRESSIONS = ("binary", "unary", "parenthesized", "ternary", "postfix")


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


class Node:
    def __init__(
        self, node: tree_sitter.Node, source: Text, offsets: dict[int, int] | None
    ) -> None:
        """`offsets` lead from bytes to characters, where those differ."""
        self._node = node
        self._source = source
        self._offsets = offsets
        self.type = node.type
        self.start, self.end = (
            offsets[each] if offsets else each for each in (node.start_byte, node.end_byte)
        )

    @property
    def text(self) -> Text:
        return self._source.part(self.start, self.end)

    @property
    def at(self) -> Origin | None:
        return self._source.part(self.start, self.start + 1).origin

    @property
    def children(self) -> "list[Node]":
        """With keywords and punctuation."""
        return self._wrap(self._node.children)

    @property
    def parts(self) -> "list[Node]":
        return self._wrap(self._node.named_children)

    def fields(self, name: str) -> "list[Node]":
        return self._wrap(self._node.children_by_field_name(name))

    def between(self, start: int, end: int) -> Text:
        return self._source.part(start, end)

    def _wrap(self, nodes: Iterable[tree_sitter.Node]) -> "list[Node]":
        return [Node(each, self._source, self._offsets) for each in nodes if each.type != "comment"]

    def words(self, nodes: "Iterable[Node]") -> list[Text]:
        """The parser cuts some words in two, such as one with a continued line in it."""
        found: list[Text] = []
        end = None
        for node in nodes:
            is_joined = end is not None and not self._source[end : node.start].replace("\\\n", "")
            found.append(join([found.pop(), node.text]) if is_joined else node.text)
            end = node.end
        return found

    def tokens(self) -> "Iterator[Node]":
        """The words and operators of a test, in order."""
        for child in self.children:
            if child.type.removesuffix("_expression") in _EXPRESSIONS:
                yield from child.tokens()
            else:
                yield child


def parse(source: Text) -> Node:
    source = join([source, Text.at(source.part(-1).origin, "\n")])
    encoded = source.encode(errors="replace")
    offsets = None
    if len(encoded) != len(source):
        sizes = (len(each.encode(errors="replace")) for each in source)
        offsets = {offset: index for index, offset in enumerate(accumulate(sizes, initial=0))}
    root = _parser().parse(encoded).root_node
    error = _first_error(root)
    if error is not None:
        at = Node(error, source, offsets).at or source.part(-1).origin
        raise ShardctlError(
            "cannot read the shell's syntax here",
            at=at,
            help="`bash -n` checks a script; if it passes, write this line more plainly",
        )
    return Node(root, source, offsets)


def _first_error(node: tree_sitter.Node) -> tree_sitter.Node | None:
    """What stands within a word is read again when it is expanded, so it does not count."""
    if node.is_error or node.is_missing:
        return node
    if not node.has_error or node.type in ("expansion", "arithmetic_expansion", "heredoc_body"):
        return None
    return next(filter(None, map(_first_error, node.children)), None)
