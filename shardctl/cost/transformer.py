"""Makes a `StepCost` from a transformer's blocks, for each choice of options."""

import math
from functools import cached_property

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.core.step_cost import Amount, Collective, Kernel, Payload, Shares, Split, StepCost
from shardctl.core.workload import Options, RematBlock, Weight, Workload
from shardctl.cost import memory
from shardctl.cost.copies import Copies

# What each becomes in the backward pass.
_TRANSPOSES = {
    "all-gather": "reduce-scatter",
    "reduce-scatter": "all-gather",
    "all-to-all": "all-to-all",
}


class Transformer:
    def __init__(self, work: Workload, state: memory.State, copies: Copies) -> None:
        self._work = work
        self._state = state
        self._copies = copies
        self._passes: dict[tuple[object, ...], _Passes] = {}

    def step_cost(self, options: Options, logits_are_smaller: bool) -> StepCost:
        """It holds for any batch, and for any mesh on which `logits_are_smaller` is as given."""
        key = (options.policy, options.tiles > 1)
        if key not in self._passes:
            self._passes[key] = _Passes(self._work, options)
        passes = self._passes[key]
        buffers = memory.LiveBuffers(self._work, options, self._state, self._copies)
        return StepCost(
            flops=passes.flops,
            collectives=passes.collectives,
            phases=buffers.phases(logits_are_smaller),
            elementwise=passes.elementwise,
            dispatched=passes.dispatched,
            offloaded=buffers.offloaded_activations(),
            offloaded_state=self._state.offloaded,
        )

    def logits_are_smaller(self, shares: Shares) -> bool:
        """Than the gathered weight that makes them. The step holds the smaller of the two."""
        return self._work.head.logits.on(shares) <= self._head_bytes.on(shares)

    @cached_property
    def _head_bytes(self) -> Amount:
        return memory.gathered([self._work.head.weight]) * self._work.itemsizes.activation

    def batch_ways(self, mesh: Mesh) -> int:
        """The fewest sequences of which no device has to pad its share."""
        return math.lcm(*(mesh.ways(rows) * count for rows, count in self._batch_splits))

    @cached_property
    def _batch_splits(self) -> set[tuple[Axes, int]]:
        splits = [*self._work.head.logits.terms]
        for block in self._work.blocks:
            splits += block.layers[0][0].stream.size.terms
        return {(split.rows or (), split.microbatches) for split in splits}


class _Passes:
    """All that one forward and one backward pass compute and send."""

    def __init__(self, work: Workload, options: Options) -> None:
        self._work = work
        self._policy = options.policy
        self._trains = work.itemsizes.gradient > 0  # frozen weights have no gradient
        self._sent: dict[tuple[str, Axes, Payload], Amount] = {}
        self.flops: dict[tuple[Kernel, str], Amount] = {}
        head = work.head
        self.elementwise = head.logits * 3
        self.dispatched = Amount()
        # The logits of a tile are made again for the backward pass.
        self._multiply("dense", "", head.flops * (2 + self._trains + (options.tiles > 1)))
        for weight in (head.weight, *head.others):
            self._move_weight(weight, uses=1, copies=1)
        for block in work.blocks:
            self._add(block)
        if work.forward_only:
            self._add_forward_only(work.forward_only)
        self.collectives = [
            Collective(kind, axes, size, payload)
            for (kind, axes, payload), size in self._sent.items()
        ]

    def _forward_runs(self, remat_names: tuple[str, ...] | None) -> int:
        """Once, and again if the result is not kept."""
        if remat_names is None or not self._policy.recomputes or self._policy.place_of(remat_names):
            return 1
        return 2

    def _multiply(self, kernel: Kernel, precision: str, flops: Amount) -> None:
        key = (kernel, precision)
        self.flops[key] = self.flops.get(key, Amount()) + flops

    def _send(self, kind: str, axes: Axes, size: Amount, payload: Payload = "activations") -> None:
        if axes:
            key = (kind, axes, payload)
            self._sent[key] = self._sent.get(key, Amount()) + size

    def _add(self, block: RematBlock) -> None:
        for layer, count in block.layers:
            runs = count * block.runs
            for matmul in layer.matmuls:
                passes = (self._forward_runs(matmul.names) + matmul.backward) * matmul.padding
                flops = matmul.flops + matmul.tile_padding
                self._multiply(matmul.kernel, matmul.precision, flops * (passes * runs))
            for each in layer.collectives:
                self._send(
                    each.kind, each.axes, each.size * (self._forward_runs(each.names) * runs)
                )
                self._send(_TRANSPOSES[each.kind], each.axes, each.size * runs)
            for weight in layer.weights:
                self._move_weight(weight, runs, count * block.repeats, block.stages)
            self.elementwise += layer.elementwise * (3 * runs)
            self.dispatched += layer.routed * (3 * runs)
        stream = block.layers[0][0].stream.size
        self._send("collective-permute", block.stages, stream * (2 * block.runs))

    def _add_forward_only(self, work: Workload) -> None:
        self._multiply("dense", "", work.head.flops)
        self.elementwise += work.head.logits
        for weight in (work.head.weight, *work.head.others):
            self._send_weight("all-gather", weight, uses=1)
        for block in work.blocks:
            for layer, count in block.layers:
                runs = count * block.runs
                for matmul in layer.matmuls:
                    flops = (matmul.flops + matmul.tile_padding) * (matmul.padding * runs)
                    self._multiply(matmul.kernel, matmul.precision, flops)
                for each in layer.collectives:
                    self._send(each.kind, each.axes, each.size * runs)
                for weight in layer.weights:
                    self._send_weight("all-gather", weight, runs)
                self.elementwise += layer.elementwise * runs
                self.dispatched += layer.routed * runs

    def _send_weight(self, kind: str, weight: Weight, uses: int) -> None:
        size = Amount.of(uses * weight.values * self._work.itemsizes.activation, Split(weight.used))
        gathered_over = tuple(axis for axis in weight.stored if axis not in weight.used)
        self._send(kind, gathered_over, size, "weights")

    def _move_weight(self, weight: Weight, uses: int, copies: int, stages: Axes = ()) -> None:
        """It is gathered for each pass, and its gradient is scattered and then summed."""
        self._send_weight("all-gather", weight, 2 * uses)
        if not self._trains:
            return
        self._send_weight("reduce-scatter", weight, uses)
        size = weight.values * self._work.itemsizes.activation
        gradients = Amount.of(copies * size, Split((*weight.stored, *stages)))
        summed_over = tuple(axis for axis in weight.tokens if axis not in weight.stored)
        self._send("all-reduce", summed_over, gradients, "gradients")
