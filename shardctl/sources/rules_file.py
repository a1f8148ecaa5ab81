"""The file that `--rules` names."""

from shardctl.core.dump import Layout
from shardctl.core.errors import ShardctlError
from shardctl.io import fields
from shardctl.io.documents import read_table
from shardctl.sources import sections


def read_rules(path: str) -> Layout:
    """Its `rules` and `path_rules`. A MaxText config or a dump serves too."""
    document = read_table(path, "a rules file")
    key = "rules" if "rules" in document else "logical_axis_rules"
    if document.get(key) is None and document.get("path_rules") is None:
        raise ShardctlError(
            "the file has neither rules nor path_rules",
            at=document.origin(),
            help="write `rules: [[embed, fsdp]]` or `path_rules: [['kernel$', [null, tensor]]]`",
        )
    if key == "rules" and "arrays" not in document:
        fields.only_keys(document, ["rules", "path_rules"], document.origin())
    return sections.rules(document, key)
