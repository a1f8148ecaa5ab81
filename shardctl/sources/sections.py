"""The sections that a dump and an array list share. A list is a dump written by hand."""

from typing import Any

from shardctl.core import limits
from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.dump import Layout
from shardctl.core.mesh import MeshPlan, axis_size, parse_sizes
from shardctl.core.request import InlineRules
from shardctl.core.topology import Topology, parse_topology
from shardctl.core.wording import parse_dtype
from shardctl.io import fields
from shardctl.io.documents import Table, parse_document, read_table
from shardctl.io.reading import expanded
from shardctl.maxtext.framework import LAYOUT as MAXTEXT


def model(document: Table) -> str:
    name = document.get("model")
    if name is None:
        return "array list"
    if type(name) in (int, float):
        name = str(name)
    return fields.name(name, document.origin("model"))


def sizes(value: Any, at: Origin) -> dict[str, int]:
    if isinstance(value, str):
        return parse_sizes(value, at)
    if not isinstance(value, dict):
        raise fields.expected("mesh axes with their sizes", value, at, "{fsdp: -1, tensor: 4}")
    limits.require_within(len(value), limits.RANK, "mesh axes", at)
    found = {}
    for axis, size in value.items():
        name = fields.name(axis, at)
        found[name] = axis_size(name, fields.whole_number(size) or fields.shown(size), at)
    return found


def topology(document: Table) -> Topology | None:
    value = document.get("topology")
    if value is None:
        return None
    if isinstance(value, dict):
        value = value.get("name")
    at = document.origin("topology")
    return parse_topology(fields.name(value, at), at).times(slices(document))


def slices(document: Table) -> int:
    """Read the number of slices, which may be written inside `topology` or beside it."""
    at = document.origin("slices" if "slices" in document else "topology")
    counts = set()
    for table in (document.get("topology"), document):
        if not isinstance(table, dict) or "slices" not in table:
            continue
        count = fields.whole_number(table["slices"])
        if count is None or count < 1:
            raise fields.expected("a number of slices", table["slices"], at, "slices: 2")
        counts.add(count)
    if len(counts) > 1:
        message = "`slices` is given twice, with different values"
        raise ShardctlError(message, at=at, help="keep one")
    return counts.pop() if counts else 1


def rules(document: Table, key: str = "rules") -> Layout:
    logical_rules = None
    if document.get(key) is not None:
        logical_rules = fields.rules(document[key], document.origin(key))
    path_rules = fields.path_rules(document.get("path_rules") or [], document.origin("path_rules"))
    return Layout(rules=logical_rules, path_rules=path_rules)


def read_rules(path: str) -> Layout:
    """Read the `rules` and `path_rules` of a rules file, a MaxText config or a dump."""
    if isinstance(path, InlineRules):
        document: Table = parse_document(path, "rules")
    else:
        document = read_table(expanded(path), "a rules file")
    key = "rules" if "rules" in document else "logical_axis_rules"
    if document.get(key) is None and document.get("path_rules") is None:
        raise ShardctlError(
            "the file has neither rules nor path_rules",
            at=document.origin(),
            help="write `rules: [[embed, fsdp]]` or `path_rules: [['kernel$', [null, tensor]]]`",
        )
    if key == "rules" and "arrays" not in document:
        fields.only_keys(document, ["rules", "path_rules"], document.origin())
    return rules(document, key)


def layout_origin(document: Table) -> Origin:
    return document.origin("layout" if "layout" in document else "mesh")


def layout(document: Table) -> Layout:
    section = document.get("layout") or {}
    at = layout_origin(document)
    if not isinstance(section, dict):
        example = "layout: {allow_split_physical_axes: true}"
        raise fields.expected("a mapping", section, at, example)

    def is_on(key: str) -> bool:
        return _switch(section, key, at) or _switch(document, key, at)

    def text(key: str) -> str:
        return fields.name(section[key], at) if section.get(key) else ""

    mesh_plan = _mesh_plan(document, section, at)
    return rules(document)._replace(
        mesh_plan=mesh_plan,
        zero1=is_on("zero1"),
        allow_split_physical_axes=is_on("allow_split_physical_axes"),
        framework=text("framework") or None,
        drops_unknown_axes=text("framework") == MAXTEXT.framework,
        omits_size_one_axes=is_on("omits_size_one_axes"),
        custom_mesh=text("custom_mesh"),
    )


def _mesh_plan(document: Table, section: dict[str, Any], at: Origin) -> MeshPlan | None:
    """`mesh` has the axes and their order, and `layout` the sizes as they were asked for."""
    if document.get("mesh") is None:
        return None
    whole = sizes(document["mesh"], document.origin("mesh"))
    ones = dict.fromkeys(whole, 1)
    if "ici" in section:
        ici = ones | sizes(section["ici"], at)
        dcn = ones | sizes(section.get("dcn", {}), at)
        plan = MeshPlan(ici, dcn, at)
    elif "sizes" in section:
        plan = MeshPlan(ones | sizes(section["sizes"], at), None, at)
    else:
        plan = MeshPlan(whole, None, at)
    return plan._replace(ignores_slices=_switch(section, "ignores_slices", at))


def array_table(document: Table, key: str = "arrays") -> Table:
    table = document.get(key)
    if not isinstance(table, Table) or not table:
        example = f"{key}: {{params/kernel: {{shape: [8192, 28672]}}}}"
        at = document.origin(key)
        raise fields.expected("one or more arrays by path", table or None, at, example)
    limits.require_within(len(table), limits.ARRAYS, "arrays", document.origin())
    return table


def array_fields(entry: Any, at: Origin) -> dict[str, Any]:
    if isinstance(entry, list):
        return {"shape": entry}
    if not isinstance(entry, dict):
        example = "{shape: [8192, 28672], logical: [embed, mlp]}"
        raise fields.expected("an array's fields", entry, at, example)
    return entry


def array(entry: dict[str, Any], at: Origin) -> Array:
    """Read an array, without its path. What the entry leaves out is None."""
    found = Array("", shape=None, dtype=None)
    if entry.get("shape") is not None:
        found = found._replace(shape=fields.shape(entry["shape"], at))
    if entry.get("dtype") is not None:
        found = found._replace(dtype=parse_dtype(fields.name(entry["dtype"], at), at))
    if entry.get("logical") is not None:
        found = found._replace(logical=fields.logical_names(entry["logical"], at))
    if entry.get("spec") is not None:
        found = found._replace(spec=fields.spec(entry["spec"], at))
    return found._replace(
        trainable=_switch(entry, "trainable", at, default=True), host=_switch(entry, "host", at)
    )


def _switch(table: dict[str, Any], key: str, at: Origin, default: bool = False) -> bool:
    value = table.get(key, default)
    if not isinstance(value, bool):
        raise fields.expected(f"true or false for {key}", value, at, f"{key}: true")
    return value
