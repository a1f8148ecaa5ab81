"""What the axis names on the arrays of Python code mean, beside the shardings that they have."""

from shardctl.core.arrays import Array
from shardctl.core.dump import Layout
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.rules import Rule, Spec, resolve
from shardctl.core.wording import listed
from shardctl.io import fields
from shardctl.probe.protocol import PythonAnswer, PythonArray
from shardctl.sources.live import answers

Rules = tuple[Rule, ...] | None


def arrays_and_rules(
    answer: PythonAnswer, given: Layout, mesh_axes: set[str], at: Origin
) -> tuple[list[Array], Rules]:
    rules = given.rules
    if rules is None and answer["rules"]:
        rules = tuple(Rule(rule["name"], tuple(rule["axes"]), at) for rule in answer["rules"])

    # `with_partitioning` takes mesh axes and logical names alike. They are logical if a rule
    # mentions any of them.
    ambiguous = _ambiguous_names(answer["arrays"])
    ruled = {rule.name for rule in rules or ()}
    are_logical = not ambiguous.isdisjoint(ruled)
    if rules and are_logical:
        # Flax lets a name that has no rule through as a mesh axis.
        let_through = (ambiguous & mesh_axes) - ruled
        rules += tuple(Rule(axis, (axis,), at) for axis in sorted(let_through))
    elif not given.path_rules:
        unplaced = [entry for entry in answer["arrays"] if entry["spec"] is None]
        _require_mesh_axes(ambiguous if _ambiguous_names(unplaced) else set(), mesh_axes, at)

    arrays = []
    for entry in answer["arrays"]:
        array = answers.array(entry)._replace(origin=at)
        if entry["names"] is not None and (entry["logical"] or are_logical):
            array = _apply_logical_names(array, entry, rules, are_given=given.rules is not None)
        elif entry["names"] is not None and array.declared is None:
            array = array._replace(declared=fields.spec(entry["names"], at))
        arrays.append(array)

    has_logical_names = any(array.logical for array in arrays)
    if given.rules is not None and not given.path_rules and not has_logical_names:
        raise ShardctlError(
            "the model has no logical names that these rules mention", at=at, help="use path_rules"
        )
    return arrays, rules


def _ambiguous_names(entries: list[PythonArray]) -> set[str]:
    """The names that may be either logical names or mesh axes."""
    names = set()
    for entry in entries:
        if not entry["logical"]:
            for dimension in entry["names"] or ():
                names.update(dimension)
    return names


def _require_mesh_axes(names: set[str], mesh_axes: set[str], at: Origin) -> None:
    if names and mesh_axes and names.isdisjoint(mesh_axes):
        raise ShardctlError(
            f"the model's axis names ({listed(sorted(names))}) are not in the mesh, "
            "and no rule mentions them",
            at=at,
            help="name them in --mesh, or map them to its axes with --rules",
        )


def _apply_logical_names(array: Array, entry: PythonArray, rules: Rules, are_given: bool) -> Array:
    """Gives an array its logical names, and keeps its own spec only if the rules give another."""
    names = entry["names"] or []
    placed = array.declared
    if len(names) < len(entry["shape"]) and placed is not None and any(placed[len(names) :]):
        # As after an nnx.vmap that names no axis: the names are those of the last dimensions.
        names = [[] for _ in range(len(entry["shape"]) - len(names))] + names
        return _annotate(array, names, placed, rules)

    actual = None if are_given else placed
    if actual is None and entry["by_nnx"] is not None:
        actual = fields.spec(entry["by_nnx"], array.origin)
    return _annotate(array, names, actual, rules)


def _annotate(array: Array, names: list[list[str]], actual: Spec | None, rules: Rules) -> Array:
    every_name = [name for dimension in names for name in dimension]
    if actual is not None and len(set(every_name)) < len(every_name):  # only Linen refuses that
        return array._replace(declared=actual)
    array = array._replace(logical=fields.logical_names(names, array.origin), declared=actual)
    if rules is None or actual is None:
        return array
    resolved, _choices = resolve(array.logical or (), rules)
    if _trimmed(resolved) == _trimmed(actual):
        return array._replace(declared=None)
    return array


def _trimmed(spec: Spec) -> Spec:
    while spec and not spec[-1]:
        spec = spec[:-1]
    return spec
