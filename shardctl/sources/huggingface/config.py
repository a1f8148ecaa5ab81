"""The values of a config.json, with transformers' defaults."""

from collections.abc import Mapping
from typing import Any

from shardctl.core.errors import ShardctlError
from shardctl.io import fields
from shardctl.io.documents import Table

_OTHER_SPELLINGS = {
    "num_local_experts": ["num_experts", "n_routed_experts"],
    "hidden_size": ["n_embd"],
    "num_hidden_layers": ["n_layer"],
    "num_attention_heads": ["n_head"],
    "max_position_embeddings": ["n_positions"],
}
_PER_LAYER = {"head_dim", "num_key_value_heads"}


class Config:
    def __init__(self, table: Table, defaults: Mapping[str, Any]) -> None:
        self.table = table
        self.defaults = defaults

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    def value(self, key: str) -> Any:
        """Null is not absent: only an absent key takes the default."""
        for spelling in (key, *_OTHER_SPELLINGS.get(key, [])):
            if spelling in self.table:
                return self.table[spelling]
        return self.defaults.get(key)

    def size(self, key: str, if_null: int | None = None, least: int = 1) -> int:
        value = self.value(key)
        number = if_null if value is None else fields.whole_number(value)
        if number is None or number < least:
            raise ShardctlError(
                f"{key} must be a whole number, not {fields.shown(value)}",
                at=self.table.origin(key),
                help="correct it, or leave it out for the default",
            )
        return number

    def amount(self, key: str) -> float:
        """A number for which null means none of it, and gives 0."""
        value = self.value(key) or 0
        if type(value) not in (int, float) or value < 0:
            at = self.table.origin(key)
            raise fields.expected(f"a number or null for {key}", value, at, f'"{key}": 50')
        amount: float = value
        return amount

    def flag(self, key: str) -> bool:
        """A switch counts only in a model type that has a default for it."""
        if key not in self.defaults:
            return False
        value = self.value(key)
        if value not in (None, True, False):
            at = self.table.origin(key)
            raise fields.expected(f"true or false for {key}", value, at, f'"{key}": true')
        return bool(value)

    def indices(self, key: str) -> frozenset[int]:
        at = self.table.origin(key)
        written = self.value(key) or []
        if not isinstance(written, list):
            raise fields.expected(f"a list for {key}", written, at, "[0, 1]")
        found: set[int] = set()
        for index in written:
            found.update(fields.shape([index], at))
        return frozenset(found)

    def layers_of_kind(self, key: str, kind: str) -> frozenset[int] | None:
        """From a list that names the kind of each layer. None where the config has none."""
        written = self.value(key)
        if written is None:
            return None
        if not isinstance(written, list) or len(written) != self.layers:
            raise ShardctlError(
                f"{key} must be a list with one entry for each of the {self.layers} layers",
                at=self.table.origin(key),
                help="correct it, or leave it out for the default",
            )
        return frozenset(index for index, entry in enumerate(written) if entry == kind)

    def common_to_layers(self, key: str, layers: frozenset[int]) -> "Config":
        """From a mapping of layers to their own values, where only these have any, and the same."""
        written = self.value(key) or {}
        if not isinstance(written, dict):
            raise fields.expected(f"a mapping for {key}", written, self.table.origin(key), "{}")
        own: Any = next(iter(written.values()), {})
        numbers = {str(number).lstrip("0") or "0" for number in written}
        is_for_those = not written or numbers == set(map(str, layers))
        is_alike = all(values == own for values in written.values())
        if not (is_for_those and is_alike and isinstance(own, dict) and set(own) <= _PER_LAYER):
            raise self.not_built_in(key, "layers of one kind that differ in size")
        return Config(Table(self.table.file, own), {})

    def not_built_in(self, key: str, what: str) -> ShardctlError:
        return ShardctlError(
            f"{key} asks for {what}, which MaxText does not build",
            at=self.table.origin(key),
            help="give the model's code as file.py:NAME",
        )
