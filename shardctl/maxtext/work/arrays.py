"""One layer's weights and activations, placed by the rules, and their sizes on any mesh."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from shardctl.core.arrays import Array, Arrays
from shardctl.core.dump import place
from shardctl.core.rules import Axes
from shardctl.core.step_cost import Amount, Split
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import residual
from shardctl.maxtext.jobs import TRAITS
from shardctl.maxtext.step.launch import MaxTextLaunch

_LOCAL_SHARES = {"local_layers": 1.0, "global_layers": 0.0}


class AttentionSpan(NamedTuple):
    """How many keys a query meets, on average."""

    keys: float  # that the mask leaves it
    visited: float  # in the blocks that the kernel works through


def _attention_span(launch: MaxTextLaunch, kind: str) -> AttentionSpan:
    length = launch.batch.length
    window = min(launch.window_size, length)
    local = window - window**2 / (2 * length)
    if launch.window == "chunked":
        local = window / 2
    cycle = launch.family.stack.recomputed_together(launch.arch)
    local_share = _LOCAL_SHARES.get(kind, 1 - 1 / cycle) if launch.window else 0
    keys = local_share * local + (1 - local_share) * length / 2
    if not launch.has_fused_attention:
        return AttentionSpan(keys, length)
    if not launch.uses_splash:
        return AttentionSpan(keys, keys)
    # Half a block is wasted at the diagonal, and another half where a window slides.
    block = min(launch.settings.integer("sa_block_kv"), length)
    local_block = block
    if launch.settings.value("local_sa_block_kv"):
        local_block = min(launch.settings.integer("local_sa_block_kv"), length)
    edges = 2 if launch.window == "sliding" else 1
    everywhere = (length + block) / 2
    nearby = min(local + edges * local_block / 2, everywhere)
    return AttentionSpan(keys, local_share * nearby + (1 - local_share) * everywhere)


def leaf_of(array: Array) -> str:
    return array.path.rpartition("/")[2]


def sorted_axes(axes: Iterable[str]) -> Axes:
    """Each axis once and in order, so that equal sets of axes compare equal."""
    return tuple(sorted(set(axes)))


def axes_except(axes: Iterable[str], others: Iterable[str]) -> Axes:
    return sorted_axes(set(axes) - set(others))


def axes_named(array: Array, *words: str) -> Axes:
    """The mesh axes of the dimensions whose logical names hold one of these words."""
    axes: list[str] = []
    for index, splitting in enumerate(array.spec or ()):
        if any(word in array.name_of(index) for word in words):
            axes += splitting
    return sorted_axes(axes)


def row_axes(array: Array) -> Axes:
    return axes_named(array, "batch")


def length_axes(array: Array) -> Axes:
    return axes_named(array, "length")


def width_axes(array: Array) -> Axes:
    return axes_except(array.axes, axes_named(array, "batch", "length"))


def has_length(array: Array) -> bool:
    """Whether it has the sequence as a dimension, which the experts' buffers do not."""
    return any("length" in array.name_of(index) for index in range(len(array.shape or ())))


class LayerArrays:
    def __init__(
        self, launch: MaxTextLaunch, arch: Arch, kind: str, arrays: Arrays, microbatches: int
    ) -> None:
        assert arch.tokens is not None
        self.launch = launch
        self.settings = launch.settings
        self.arch = arch
        self.tokens = arch.tokens
        self.microbatches = microbatches
        self.span = _attention_span(launch, kind)
        layout = launch.dump.layout._replace(path_rules=(), zero1=False)
        # The first residual is for a layer that leaves its own to the compiler.
        placed = place([*residual(arch), *arrays], layout, launch.mesh).values()
        self.activations = [array for array in placed if array.is_step_array]
        self.parameters = [
            array for array in placed if not array.is_step_array and len(array.shape or ()) > 1
        ]
        self.residual = self.all_named("residual")[-1]
        self.query = self.all_named("query")[0]
        self.stream = self.size(self.residual)

    def all_named(self, leaf: str) -> list[Array]:
        return [array for array in self.activations if leaf_of(array) == leaf]

    def per_sequence(self, whole: float, rows: Axes, axes: Iterable[str]) -> Amount:
        whole *= TRAITS[self.launch.job].sequences
        return Amount.of(whole, Split(tuple(sorted(axes)), rows, self.microbatches))

    def size(self, array: Array) -> Amount:
        rows = row_axes(array)
        whole = self.bytes_per_sequence(array)
        return self.per_sequence(whole, rows, axes_except(array.axes, rows))

    def per_token(self, whole: float, like: Array, axes: Iterable[str] = ()) -> Amount:
        """For tokens that are split as those of this array are."""
        splitting = {*length_axes(like), *axes}
        return self.per_sequence(whole * self.tokens.length, row_axes(like), splitting)

    def unsplit(self, per_sequence: float) -> Amount:
        """For every sequence on every device, and in a pipeline for every stage."""
        stages = self.arch.pipeline.stages if self.microbatches > 1 and self.arch.pipeline else 1
        return self.per_sequence(per_sequence * stages, rows=(), axes=())

    def bytes_per_sequence(self, array: Array) -> float:
        return (array.nbytes or 0) / self.tokens.rows

    def gathered_for_triton(self) -> Amount:
        """The query, the key and the value, and a byte for each pair of tokens as the mask."""
        arrays = [self.query, *self.keys_and_values()]
        return self.unsplit(sum(map(self.bytes_per_sequence, arrays)) + self.tokens.length**2)

    @cached_property
    def itemsize(self) -> float:
        return (self.residual.nbytes or 0) / math.prod(self.residual.shape or ())

    @cached_property
    def has_softmax(self) -> bool:
        return bool(self.all_named("output"))

    @cached_property
    def dense_hidden(self) -> list[Array]:
        return [array for array in self.all_named("hidden") if has_length(array)]

    @cached_property
    def widened(self) -> Amount:
        """The stream as a matmul needs it: at its full width, for all the tokens of its result."""
        return self.per_token(self.arch.embed * self.itemsize, self.query)

    def keys_and_values(self) -> list[Array]:
        return [self.all_named("key")[0], self.all_named("value")[0]]

    def whole_keys(self) -> Amount:
        sizes = []
        for array in self.keys_and_values():
            whole = self.bytes_per_sequence(array)
            sizes.append(self.per_sequence(whole, row_axes(array), width_axes(array)))
        return Amount.sum(sizes)

    @cached_property
    def expert_axes(self) -> Axes:
        for array in (*self.all_named("gathered_wo"), *self.all_named("dispatched")):
            return (array.spec or ((),))[0]
        return self.launch.first_rule("activation_exp")

    @cached_property
    def expert_width_axes(self) -> Axes:
        for array in self.all_named("gathered_wo"):
            return (array.spec or ())[1]
        return self.launch.first_rule("activation_mlp")

    @cached_property
    def expert_width(self) -> int:
        (down,) = [array for array in self.parameters if leaf_of(array) == "wo"]
        return (down.shape or ())[1]

    @cached_property
    def matmul_axes(self) -> set[str]:
        """An axis that splits the result of a matmul also keeps splitting its weight."""
        axes = set(width_axes(self.query))
        for array in self.dense_hidden:
            axes.update(width_axes(array))
        return axes
