"""Why each dimension of an array is split as it is: the rules that were tried, and their fate."""

from collections.abc import Iterator, Sequence

from shardctl.core.arrays import Array
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.origin import Origin
from shardctl.core.rules import Axes, Blocked, Choice, Rule, spell_spec
from shardctl.core.wording import listed
from shardctl.report import notation
from shardctl.report.report import Detail
from shardctl.report.spans import Line, dim, joined, line, wrapped

_INDENT = "  "
_LABEL_WIDTH = 8
_USED = "won"
_SKIPPED = "skipped"


def reasons(array: Array, dump: Dump, columns: int) -> Iterator[Line]:
    yield from _source_of_spec(array, columns)
    if array.shape == ():
        return
    for index, label in enumerate(_dimension_labels(array, dump.mesh)):
        outcome = _outcome(array, index, dump.mesh)
        heading = line(dim(f"dimension {index}  "), label, "  ", outcome)
        yield from wrapped(heading, columns, line(_INDENT))
        for word, reason in _dimension_reasons(array, index, dump):
            style = "good" if word == _USED else "dim"
            prefix = line(_INDENT, _INDENT, (word.ljust(_LABEL_WIDTH), style))
            yield from wrapped(reason, columns, prefix)


def rules_of(name: str, dump: Dump, columns: int) -> Iterator[Line]:
    """The rules for a logical name, in the order in which they are tried."""
    prefix = line(_INDENT, dim("rule".ljust(_LABEL_WIDTH)))
    for rule in dump.layout.rules or ():
        if rule.name == name:
            yield from wrapped(_rule(rule, dump.mesh), columns, prefix)


def _source_of_spec(array: Array, columns: int) -> Iterator[Line]:
    """Says where the spec comes from, unless that is the rules for its logical names."""
    if array.path_rule:
        rule = array.path_rule
        said = f"the path rule {rule.pattern!r} gives {spell_spec(rule.spec)}"
        yield from wrapped(line(said, _at(rule.origin)), columns, line(_INDENT))
    elif array.declared is not None:
        said = f"the source gives the PartitionSpec {spell_spec(array.declared)}"
        yield from wrapped(line(said, _at(array.origin)), columns, line(_INDENT))
    elif not array.logical:
        yield line(_INDENT, "it has no logical axis names and no PartitionSpec")


def _dimension_labels(array: Array, mesh: Mesh) -> list[Line]:
    """Each dimension's size and name, without the mesh axes, which its outcome spells out."""
    unsplit = tuple(() for _ in array.spec or ())
    return notation.dimensions(array._replace(spec=unsplit), mesh)


def _splitting_axes(array: Array, index: int, mesh: Mesh) -> Axes:
    if array.spec is None or index >= len(array.spec):
        return ()
    return mesh.splitting(array.spec[index])


def _outcome(array: Array, index: int, mesh: Mesh) -> Line:
    if array.spec is None:
        return []
    axes = _splitting_axes(array, index, mesh)
    if not axes:
        return line("not sharded")

    ways = mesh.ways(axes)
    sizes = [(axis, mesh.sizes[axis]) for axis in axes]
    outcome = line(f"split {ways} ways by ", notation.sized_axes(sizes))
    if array.shape is None or index >= len(array.shape):
        return outcome
    shard_length, remainder = divmod(array.shape[index], ways)
    if not remainder:
        return line(outcome, f", {shard_length} each")
    if array.must_divide:
        return line(outcome, (f", which does not divide it as {array.must_divide} needs", "error"))
    if array.is_in_the_step:  # inside a step, the compiler pads
        return line(outcome, f", padded to {shard_length + 1} each")
    return line(outcome, (", which does not divide it", "error"))


def _dimension_reasons(array: Array, index: int, dump: Dump) -> Iterator[Detail]:
    choices = [choice for choice in array.choices if choice.dimension == index]
    if dump.layout.rules is not None:
        for choice in choices:
            yield from _choice_reasons(choice, dump.mesh)

    is_split_by_data = "data" in _splitting_axes(array, index, dump.mesh)
    if dump.layout.zero1 and is_split_by_data and "data" not in _written_axes(array, choices):
        yield "added", line(notation.axis("data"), " by ZeRO-1 (shard_optimizer_over_data)")


def _written_axes(array: Array, choices: Sequence[Choice]) -> set[str]:
    """The mesh axes that these choices, a path rule or the source's own spec ask for."""
    written: set[str] = set()
    for choice in choices:
        if choice.winner:
            written.update(choice.winner.axes)
    spec = array.path_rule.spec if array.path_rule else array.declared
    for axes in spec or ():
        written.update(axes)
    return written


def _choice_reasons(choice: Choice, mesh: Mesh) -> Iterator[Detail]:
    for blocked in choice.blocked:
        yield _SKIPPED, _rule(blocked.rule, mesh)
        yield "", _why_blocked(blocked, mesh)

    if choice.winner:
        yield _USED, _rule(choice.winner, mesh)
        absent = [axis for axis in choice.winner.axes if axis not in mesh.sizes]
        if absent:
            yield "", [(f"the mesh has no {listed(absent, 'or')}", "warning")]
    elif choice.blocked:
        yield "", line("no rule is left, so it is not sharded")
    else:
        yield "", line(f"no rule mentions {choice.name}, so it is not sharded")


def _why_blocked(blocked: Blocked, mesh: Mesh) -> Line:
    reason = f" went to {blocked.holder} first"
    if mesh.sizes.get(blocked.axis) == 1:
        reason += ", although its size is 1"
    return line("blocked: ", notation.axis(blocked.axis), reason)


def _rule(rule: Rule, mesh: Mesh) -> Line:
    """Axes of size 1 are dimmed, not hidden: they block rules like any other."""
    axes = []
    for axis in rule.axes:
        if axis in mesh.active:
            axes.append([notation.axis(axis)])
        else:
            axes.append([dim(axis)])
    target = joined(dim(", "), axes) or line("nothing")
    return line(f"{rule.name} → ", target, _at(rule.origin))


def _at(origin: Origin | None) -> Line:
    if origin is None:
        return []
    return [dim(f"  {origin}")]
