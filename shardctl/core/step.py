"""A training step: the arrays that pass through it, and what would stop it from launching."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.rules import Rule

if TYPE_CHECKING:
    from shardctl.core.dump import Dump
    from shardctl.core.workload import Workload

BATCH = "batch"  # the path of the step's input

# What a message calls an activation, by the last part of its path.
_TITLES = {
    BATCH: "the batch",
    "residual": "the residual stream",
    "input": "the attention input",
    "query": "the attention query",
    "key": "the attention key",
    "value": "the attention value",
    "output": "the attention output",
    "qkv": "the fused query, key and value",
    "query_nope": "the query's part without positions",
    "query_rope": "the query's rotary part",
    "gated": "the gated attention output",
    "segment_ids": "the array of segment ids",
    "branches": "the MLP's fused hidden layer",
    "router_logits": "the router's output",
    "gathered_wo": "the experts' gathered weight",
    "dispatched": "the buffer of dispatched tokens",
    "hidden": "the MLP's hidden layer",
    "tokens": "the experts' input",
    "logits": "the logits array",
    "loss": "the loss per token",
    "buffer": "the pipeline's buffer",
}


def title_of(path: str) -> str:
    return _TITLES.get(path.rpartition("/")[2], path)


def is_per_layer(path: str) -> bool:
    """Whether each layer of its kind has such an activation, and not the step as a whole."""
    return path.partition("/")[0].endswith("layers")


class Step(Protocol):
    """What a source knows of the step. Each method is given a dump, which may be on any mesh."""

    @property
    def is_current(self) -> bool:
        """Whether the framework gives its activations the names that they have here."""

    def activations(self, dump: "Dump") -> dict[str, Array]:
        """The batch and one layer's activations of each kind, placed on the dump's mesh."""

    def faults(self, dump: "Dump", activations: Mapping[str, Array]) -> Iterable[Diagnostic]:
        """Why the framework would not launch, beyond "this array must divide"."""

    def waste(self, dump: "Dump") -> Iterable[Diagnostic]:
        """What it would launch, although nobody could have meant it."""

    def doubts(self, dump: "Dump") -> set[str]:
        """Names for what is unverified in this combination of mesh and settings."""

    def explained(
        self, fault: Diagnostic, dump: "Dump", array: Array, dimension: int, effect: str
    ) -> Diagnostic:
        """Adds, to the fault of an uneven dimension, what decides it, its effect, and fixes."""

    def with_rules(self, dump: "Dump", rules: Sequence[Rule]) -> Fix | None:
        """How to put these rules in place of those of their names, if a setting can."""

    def restoring(self, dump: "Dump", name: str) -> Fix | None:
        """How to give a logical name the framework's own rules again, if a setting can."""

    def resizing(self, dump: "Dump", name: str, size: int) -> Fix | None:
        """How to give the dimensions of a logical name this size, if that is a harmless change."""

    def changed(self, settings: Mapping[str, str]) -> "Step":
        """The same launch with other settings."""

    def workload(self, dump: "Dump") -> "Workload":
        """What the step holds, multiplies and sends, on the dump's mesh or any with its stages."""

    def restaged(self, dump: "Dump") -> Iterable["Dump"]:
        """The same model in other numbers of pipeline stages, for which it has other arrays."""
