"""What a device holds in each phase of a transformer's step in which its memory can peak.

docs/plan.md explains the terms.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardctl.core.step_cost import Amount, LiveBuffer, Phase, Split
from shardctl.core.workload import Layer, Options, RematBlock, Tensor, Weight, Workload
from shardctl.cost.copies import Copies

STATE = "state"
GRADIENTS = "gradients"
SAVED = "saved activations"
LOGITS = "logits"
WORKING = "working buffers"
SLACK = "slack"  # what the compiler prefetches when there is room
PARTS = (STATE, GRADIENTS, SAVED, LOGITS, WORKING, SLACK)


class State(NamedTuple):
    """What the estimate of a step needs to know of the train state."""

    offloaded: Amount
    undonated: Amount  # the step returns a new copy of this
    zero1_axes: tuple[str, ...]  # they split the optimizer's state, and not the parameters


def stored(weights: Iterable[Weight]) -> Amount:
    """In values, between steps."""
    return Amount.sum(Amount.of(each.values, Split(each.stored)) for each in weights)


def gathered(weights: Iterable[Weight]) -> Amount:
    """In values, once they are gathered for a matmul."""
    return Amount.sum(Amount.of(each.values, Split(each.used)) for each in weights)


def stored_by_layers(blocks: Iterable[RematBlock]) -> Amount:
    amounts = []
    for block in blocks:
        for layer, count in block.layers:
            one = stored(layer.weights).split_over(block.stages)
            amounts.append(one * (count * block.repeats))
    return Amount.sum(amounts)


class LiveBuffers:
    def __init__(self, work: Workload, options: Options, state: State, copies: Copies) -> None:
        self._work = work
        self._options = options
        self._policy = options.policy
        self._state = state
        self._copies = copies
        self._bytes = work.itemsizes
        self._scanned = stored_by_layers(block for block in work.blocks if block.is_scanned)
        self._all = stored_by_layers(work.blocks) + stored([work.head.weight, *work.head.others])

    def phases(self, logits_are_smaller: bool) -> list[Phase]:
        """`logits_are_smaller` than the gathered weight that makes them."""
        throughout = list(self._accumulators())
        returned = LiveBuffer("returned weights, not donated", WORKING, self._state.undonated)
        if returned.size.terms:  # the gradients are written where the new weights will be
            beside = returned._replace(size=returned.size - self._all * self._bytes.gradient)
        else:
            beside = returned
        saved = [*throughout, *self._saved()]
        phases = [Phase("at the loss", [*saved, returned, *self._loss()])]
        backward = [*saved, beside, *self._backward(logits_are_smaller)]
        for block in self._work.blocks:
            for layer, _ in block.layers:
                others = list(self._other_layers(block, layer))
                for phase, title in (("attention", "attention"), ("mlp", "MLP")):
                    live = [*backward, *others, *self._working(layer, phase)]
                    phases.append(Phase(f"in the backward pass of a layer's {title}", live))
        phases += self._forward_only([*throughout, returned])
        for block in self._work.blocks:
            if block.queued:  # the compiler forgets that the rows of their gradient are split
                queued = LiveBuffer("waiting microbatches, gathered", WORKING, block.queued * 2)
                phases.append(Phase("between a pipeline's iterations", [*saved, queued]))
        updating = [*throughout, beside, *self._update()]
        for block in self._work.blocks:
            live = [*updating, self._matrices(block)]
            phases.append(Phase("in the optimizer's update", live))
        if self._policy.offloaded.intersection(self._work.copied_if_offloaded):
            phases += self._copying(saved)
        return phases

    def offloaded_activations(self) -> Amount:
        return Amount.sum(live.size for live in self._placed("host"))

    def _times(self, phase: str, kind: str, size: Amount) -> Amount:
        return size * self._copies[phase, kind]

    # What the forward pass leaves

    def _saved(self) -> Iterator[LiveBuffer]:
        if self._policy.recomputes:
            yield from self._placed("device")
            return
        for block in self._work.blocks:
            for layer, count in block.layers:
                for tensor in _working_tensors(layer):
                    size = self._times("not recomputed", tensor.kind or "", tensor.size)
                    yield LiveBuffer(tensor.title, SAVED, size * (count * block.runs))

    def _placed(self, place: str) -> Iterator[LiveBuffer]:
        for block in self._work.blocks:
            stream = block.layers[0][0].stream
            input_place = self._policy.place_of(stream.names)
            if place == (input_place or "device"):  # a block's own input is kept in any case
                inputs = block.named_inputs if input_place else 1
                yield LiveBuffer(
                    stream.title, SAVED, stream.size * (inputs * block.runs), stream.names
                )
            for layer, count in block.layers:
                for tensor in layer.tensors:
                    if self._policy.place_of(tensor.names) == place:
                        size = tensor.size * (count * block.runs)
                        yield LiveBuffer(tensor.title, SAVED, size, tensor.names)

    def _accumulators(self) -> Iterator[LiveBuffer]:
        if self._options.accumulation > 1:
            # Under ZeRO-1 the weights are cast once for all passes, and their gradients follow.
            itemsize = self._bytes.activation if self._state.zero1_axes else self._bytes.accumulator
            yield LiveBuffer("accumulated gradients", GRADIENTS, self._all * itemsize)

    def _forward_only(self, throughout: list[LiveBuffer]) -> Iterator[Phase]:
        """A teacher's layers may be wider than any of its student's."""
        teacher = self._work.forward_only
        for block in teacher.blocks if teacher else ():
            for layer, _ in block.layers:
                live = [
                    LiveBuffer(each.title, WORKING, each.size) for each in _working_tensors(layer)
                ]
                weights = gathered(layer.weights) * self._bytes.activation
                live.append(LiveBuffer("gathered weights", WORKING, weights))
                yield Phase("in the frozen model's forward pass", [*throughout, *live])

    # The loss

    def _loss(self) -> Iterator[LiveBuffer]:
        head = self._work.head
        tiles = self._options.tiles
        weight = gathered([head.weight]) * self._bytes.activation
        if tiles == 1:
            yield LiveBuffer("logits", LOGITS, self._times("loss", "logits", head.logits))
            yield LiveBuffer("logits", LOGITS, head.copied_logits)
            yield LiveBuffer("gathered output weight", WORKING, self._times("loss", "head", weight))
        else:
            yield LiveBuffer(
                "logits", LOGITS, self._times("loss", "tile", head.logits * (1 / tiles))
            )
            yield LiveBuffer("whole batch, gathered for the tiles", LOGITS, head.regathered)
            size = self._times("loss", "tiled head", weight)
            yield LiveBuffer("gathered output weight", WORKING, size)
        if self._work.distills:
            size = self._times("loss", "teacher's logits", head.logits)
            yield LiveBuffer("teacher's logits", LOGITS, size)
        yield LiveBuffer("residual stream", WORKING, self._times("loss", "stream", head.stream))
        yield self._cast_weights("loss")

    def _cast_weights(self, phase: str) -> LiveBuffer:
        """The compiler casts a scan's weights once, before the loop."""
        size = Amount()
        if self._bytes.weight > self._bytes.activation:
            size = self._times(phase, "cast weights", self._scanned * self._bytes.activation)
        return LiveBuffer("weights in the compute dtype", WORKING, size)

    def _copying(self, saved: list[LiveBuffer]) -> Iterator[Phase]:
        """To change an offloaded tensor's layout, the compiler fetches all its layers."""
        head = self._work.head
        logits = LiveBuffer("logits", LOGITS, head.logits * (1 / self._options.tiles))
        weight = gathered([head.weight]) * self._bytes.activation
        beside = [*saved, logits, LiveBuffer("gathered output weight", WORKING, weight)]
        for offloaded in self._placed("host"):
            copies = LiveBuffer(offloaded.name, WORKING, offloaded.size * 2)
            yield Phase("between the passes", [*beside, copies], is_certain=False)

    # The backward pass

    def _backward(self, logits_are_smaller: bool) -> Iterator[LiveBuffer]:
        # A scan's gradients are one buffer from the start. Others take the place of what is saved.
        kind = "accumulated gradients" if self._options.accumulation > 1 else "gradients"
        values = self._scanned.split_over(self._state.zero1_axes)
        gradients = self._times("backward", kind, values * self._bytes.gradient)
        yield LiveBuffer("gradients", GRADIENTS, gradients)
        yield self._cast_weights("backward")
        if self._options.tiles == 1:
            yield from self._waiting_head(logits_are_smaller)
        early = self._times("slack", "offloaded state", self._state.offloaded)
        yield LiveBuffer("offloaded state, fetched early", SLACK, early)
        for block in self._work.blocks:
            if block.stages:
                size = self._times("backward", "microbatches", self._work.head.stream)
                yield LiveBuffer("microbatches in the pipeline", WORKING, size)
            if not block.is_scanned and self._policy.recomputes:
                size = self._recomputed(block.layers) * block.runs
                yield LiveBuffer("unscanned layers", SLACK, self._times("slack", "unscanned", size))

    def _waiting_head(self, logits_are_smaller: bool) -> Iterator[LiveBuffer]:
        """The output weight's gradient is put off, or its sum over the devices is.

        Within a loop of accumulation it is always the former.
        """
        head = self._work.head
        if logits_are_smaller or self._options.accumulation > 1:
            yield LiveBuffer("logits", LOGITS, self._times("backward", "waiting head", head.logits))
            return
        gradient = gathered([head.weight]) * self._bytes.activation
        size = self._times("backward", "waiting head", gradient)
        yield LiveBuffer("output weight's gradient", WORKING, size)
        longest = max(sum(count for _, count in block.layers) for block in self._work.blocks)
        kind = "logits" if longest <= 2 else "logits, past long blocks"
        yield LiveBuffer(
            "logits, kept on", SLACK, self._times("slack", kind, head.logits - gradient)
        )

    def _working(self, layer: Layer, phase: str) -> Iterator[LiveBuffer]:
        for tensor in _working_tensors(layer):
            yield LiveBuffer(
                tensor.title, WORKING, self._times(phase, tensor.kind or "", tensor.size)
            )
        weights = gathered(layer.weights) * self._bytes.activation
        yield LiveBuffer("gathered weights", WORKING, self._times(phase, "weights", weights))
        fetched = weights - stored(layer.weights) * self._bytes.activation
        size = self._times("backward", "pipelined weights", fetched)
        yield LiveBuffer("weights of pipelined collectives", WORKING, size)

    def _recomputed(self, layers: Iterable[tuple[Layer, int]]) -> Amount:
        sizes = []
        for layer, count in layers:
            for tensor in _working_tensors(layer):
                sizes.append(self._times("other layers", tensor.kind or "", tensor.size) * count)
        return Amount.sum(sizes)

    def _other_layers(self, block: RematBlock, current: Layer) -> Iterator[LiveBuffer]:
        """A remat block is recomputed whole, before its last layer's backward pass begins."""
        yield LiveBuffer("offloaded tensors, fetched", WORKING, self._staged(block))
        others = []
        for layer, count in block.layers:
            others.append((layer, count - 1 if layer is current else count))
        if not any(count for _, count in others):
            return
        title = "other layers of the remat block"
        if block.named_inputs > 1 and self._policy.place_of(current.stream.names):
            # With every layer's input at hand, it need not.
            recomputed = self._recomputed(others)
            yield LiveBuffer(
                title, WORKING, self._times("backward", "layers with inputs", recomputed)
            )
            yield LiveBuffer(title, SLACK, self._times("slack", "layers with inputs", recomputed))
        elif self._policy.recomputes:
            yield LiveBuffer(title, WORKING, self._recomputed(others))
        values = Amount.sum(gathered(layer.weights) * count for layer, count in others)
        weights = values * self._bytes.activation
        yield LiveBuffer(
            "gathered weights", WORKING, self._times("other layers", "weights", weights)
        )
        yield LiveBuffer("weights, gathered early", SLACK, self._times("slack", "weights", weights))

    def _staged(self, block: RematBlock) -> Amount:
        sizes = []
        for layer, count in block.layers:
            if self._policy.place_of(layer.stream.names) == "host":
                sizes.append(self._times("backward", "staged stream", layer.stream.size))
            for tensor in layer.tensors:
                if self._policy.place_of(tensor.names) == "host":
                    sizes.append(self._times("backward", "staged", tensor.size) * count)
        return Amount.sum(sizes)

    # The update

    def _matrices(self, block: RematBlock) -> LiveBuffer:
        """A scan's weights are updated for all its iterations at once."""
        size = max(
            (layer.update for layer, _ in block.layers), key=lambda each: sum(each.terms.values())
        )
        if block.is_scanned:
            size = size.split_over(block.stages) * block.repeats
        return LiveBuffer(
            "matrices that the optimizer gathers", WORKING, self._times("update", "matrices", size)
        )

    def _update(self) -> Iterator[LiveBuffer]:
        if self._options.accumulation == 1 and not self._state.zero1_axes:
            size = self._times("update", "gradients", self._all * self._bytes.gradient)
            yield LiveBuffer("gradients", GRADIENTS, size)
        fetched = self._times("update", "offloaded state", self._state.offloaded)
        yield LiveBuffer("offloaded state, fetched", WORKING, fetched)
        if self._state.zero1_axes:
            size = self._times("update", "gathered updates", self._all * self._bytes.weight)
            yield LiveBuffer("updates, gathered", WORKING, size)


def _working_tensors(layer: Layer) -> list[Tensor]:
    stream = layer.stream._replace(title="residual stream")
    return [stream, *(tensor for tensor in layer.tensors if tensor.kind)]
