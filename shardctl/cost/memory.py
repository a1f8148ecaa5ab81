"""What a device holds at each moment of a step at which its memory can peak.

docs/plan.md explains the terms.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardctl.core.amounts import Amount, Split
from shardctl.core.workload import Layer, Options, Tensor, Turn, Weight, Workload
from shardctl.cost.copies import Copies

STATE = "state"
GRADIENTS = "gradients"
SAVED = "saved activations"
LOGITS = "logits"
WORKING = "working buffers"
SLACK = "slack"  # what the compiler takes where it is free, and does without otherwise
PARTS = (STATE, GRADIENTS, SAVED, LOGITS, WORKING, SLACK)


class Held(NamedTuple):
    title: str
    part: str
    size: Amount
    names: tuple[str, ...] = ()  # by which the remat policy keeps it


class Moment(NamedTuple):
    title: str
    held: list[Held]
    is_certain: bool = True


class State(NamedTuple):
    """What the estimate of a step needs to know of the train state."""

    offloaded: Amount
    zero1_axes: tuple[str, ...]  # they split the optimizer's state, and not the parameters


def stored(weights: Iterable[Weight]) -> Amount:
    """In values, between steps."""
    return Amount.sum(Amount.of(each.values, Split(each.stored)) for each in weights)


def in_use(weights: Iterable[Weight]) -> Amount:
    """In values, once they are gathered for a product."""
    return Amount.sum(Amount.of(each.values, Split(each.used)) for each in weights)


def stored_by_layers(turns: Iterable[Turn]) -> Amount:
    amounts = []
    for turn in turns:
        for layer, count in turn.layers:
            one = stored(layer.weights).split_over(turn.stages)
            amounts.append(one * (count * turn.repeats))
    return Amount.sum(amounts)


class Memory:
    def __init__(self, work: Workload, options: Options, state: State, copies: Copies) -> None:
        self._work = work
        self._options = options
        self._policy = options.policy
        self._state = state
        self._copies = copies
        self._bytes = work.itemsizes
        self._scanned = stored_by_layers(turn for turn in work.turns if turn.is_scanned)
        self._all = stored_by_layers(work.turns) + stored([work.head.weight, *work.head.others])

    def moments(self, logits_are_smaller: bool) -> list[Moment]:
        """`logits_are_smaller` than the gathered weight that makes them."""
        throughout = list(self._accumulators())
        saved = [*throughout, *self._saved()]
        moments = [Moment("at the loss", [*saved, *self._loss()])]
        backward = [*saved, *self._backward(logits_are_smaller)]
        for turn in self._work.turns:
            for layer, _ in turn.layers:
                others = list(self._other_layers(turn, layer))
                for block, title in (("attention", "attention"), ("mlp", "MLP")):
                    held = [*backward, *others, *self._working(layer, block)]
                    moments.append(Moment(f"in the backward pass of a layer's {title}", held))
        for turn in self._work.turns:
            if turn.queued:  # the compiler forgets that the rows of their gradient are split
                queued = Held("waiting microbatches, gathered", WORKING, turn.queued * 2)
                moments.append(Moment("between a pipeline's iterations", [*saved, queued]))
        updating = [*throughout, *self._update()]
        for turn in self._work.turns:
            held = [*updating, self._matrices(turn)]
            moments.append(Moment("in the optimizer's update", held))
        if self._policy.offloaded.intersection(self._work.copied_if_offloaded):
            moments += self._copying(saved)
        return moments

    def on_the_host(self) -> Amount:
        """Besides the offloaded state."""
        return Amount.sum(held.size for held in self._placed("host"))

    def _times(self, moment: str, kind: str, size: Amount) -> Amount:
        return size * self._copies[moment, kind]

    # What the forward pass leaves

    def _saved(self) -> Iterator[Held]:
        if self._policy.recomputes:
            yield from self._placed("device")
            return
        for turn in self._work.turns:
            for layer, count in turn.layers:
                for tensor in _working_tensors(layer):
                    size = self._times("not recomputed", tensor.kind or "", tensor.size)
                    yield Held(tensor.title, SAVED, size * (count * turn.runs))

    def _placed(self, place: str) -> Iterator[Held]:
        for turn in self._work.turns:
            stream = turn.layers[0][0].stream
            input_place = self._policy.place_of(stream.names)
            if place == (input_place or "device"):  # a turn's own input is kept in any case
                inputs = turn.named_inputs if input_place else 1
                yield Held(stream.title, SAVED, stream.size * (inputs * turn.runs), stream.names)
            for layer, count in turn.layers:
                for tensor in layer.tensors:
                    if self._policy.place_of(tensor.names) == place:
                        size = tensor.size * (count * turn.runs)
                        yield Held(tensor.title, SAVED, size, tensor.names)

    def _accumulators(self) -> Iterator[Held]:
        if self._options.accumulation > 1:
            # Under ZeRO-1 the weights are cast once for all passes, and their gradients follow.
            itemsize = self._bytes.activation if self._state.zero1_axes else self._bytes.accumulator
            yield Held("accumulated gradients", GRADIENTS, self._all * itemsize)

    # The loss

    def _loss(self) -> Iterator[Held]:
        head = self._work.head
        tiles = self._options.tiles
        gathered = in_use([head.weight]) * self._bytes.activation
        if tiles == 1:
            yield Held("logits", LOGITS, self._times("loss", "logits", head.logits))
            yield Held("logits", LOGITS, head.copied_logits)
            yield Held("gathered output weight", WORKING, self._times("loss", "head", gathered))
        else:
            yield Held("logits", LOGITS, self._times("loss", "tile", head.logits * (1 / tiles)))
            yield Held("whole batch, gathered for the tiles", LOGITS, head.regathered)
            size = self._times("loss", "tiled head", gathered)
            yield Held("gathered output weight", WORKING, size)
        yield Held("residual stream", WORKING, self._times("loss", "stream", head.stream))
        yield self._cast_weights("loss")

    def _cast_weights(self, moment: str) -> Held:
        """The compiler casts a scan's weights once, before the loop."""
        size = Amount()
        if self._bytes.weight > self._bytes.activation:
            size = self._times(moment, "cast weights", self._scanned * self._bytes.activation)
        return Held("weights in the compute dtype", WORKING, size)

    def _copying(self, saved: list[Held]) -> Iterator[Moment]:
        """To change an offloaded tensor's layout, the compiler fetches all its layers."""
        head = self._work.head
        logits = Held("logits", LOGITS, head.logits * (1 / self._options.tiles))
        gathered = in_use([head.weight]) * self._bytes.activation
        beside = [*saved, logits, Held("gathered output weight", WORKING, gathered)]
        for offloaded in self._placed("host"):
            copies = Held(offloaded.title, WORKING, offloaded.size * 2)
            yield Moment("between the passes", [*beside, copies], is_certain=False)

    # The backward pass

    def _backward(self, logits_are_smaller: bool) -> Iterator[Held]:
        # A scan's gradients are one buffer from the start. Others take the place of what is saved.
        kind = "accumulated gradients" if self._options.accumulation > 1 else "gradients"
        values = self._scanned.split_over(self._state.zero1_axes)
        gradients = self._times("backward", kind, values * self._bytes.gradient)
        yield Held("gradients", GRADIENTS, gradients)
        yield self._cast_weights("backward")
        if self._options.tiles == 1:
            yield from self._waiting_head(logits_are_smaller)
        early = self._times("slack", "offloaded state", self._state.offloaded)
        yield Held("offloaded state, fetched early", SLACK, early)
        for turn in self._work.turns:
            if turn.stages:
                size = self._times("backward", "microbatches", self._work.head.stream)
                yield Held("microbatches in the pipeline", WORKING, size)
            if not turn.is_scanned and self._policy.recomputes:
                size = self._recomputed(turn.layers) * turn.runs
                yield Held("unscanned layers", SLACK, self._times("slack", "unscanned", size))

    def _waiting_head(self, logits_are_smaller: bool) -> Iterator[Held]:
        """The output weight's gradient is put off, or its sum over the devices is.

        Within a loop of accumulation it is always the former.
        """
        head = self._work.head
        if logits_are_smaller or self._options.accumulation > 1:
            yield Held("logits", LOGITS, self._times("backward", "waiting head", head.logits))
            return
        gradient = in_use([head.weight]) * self._bytes.activation
        size = self._times("backward", "waiting head", gradient)
        yield Held("output weight's gradient", WORKING, size)
        longest = max(sum(count for _, count in turn.layers) for turn in self._work.turns)
        kind = "logits" if longest <= 2 else "logits, past long turns"
        yield Held("logits, kept on", SLACK, self._times("slack", kind, head.logits - gradient))

    def _working(self, layer: Layer, block: str) -> Iterator[Held]:
        for tensor in _working_tensors(layer):
            yield Held(tensor.title, WORKING, self._times(block, tensor.kind or "", tensor.size))
        weights = in_use(layer.weights) * self._bytes.activation
        yield Held("gathered weights", WORKING, self._times(block, "weights", weights))

    def _recomputed(self, layers: Iterable[tuple[Layer, int]]) -> Amount:
        sizes = []
        for layer, count in layers:
            for tensor in _working_tensors(layer):
                sizes.append(self._times("other layers", tensor.kind or "", tensor.size) * count)
        return Amount.sum(sizes)

    def _other_layers(self, turn: Turn, current: Layer) -> Iterator[Held]:
        """A turn is recomputed whole, before its last layer's backward pass begins."""
        yield Held("offloaded tensors, fetched", WORKING, self._staged(turn))
        others = []
        for layer, count in turn.layers:
            others.append((layer, count - 1 if layer is current else count))
        if not any(count for _, count in others):
            return
        title = "other layers of the scan's turn"
        if turn.named_inputs > 1 and self._policy.place_of(current.stream.names):
            # With every layer's input at hand, it need not.
            recomputed = self._recomputed(others)
            yield Held(title, WORKING, self._times("backward", "layers with inputs", recomputed))
            yield Held(title, SLACK, self._times("slack", "layers with inputs", recomputed))
        elif self._policy.recomputes:
            yield Held(title, WORKING, self._recomputed(others))
        values = Amount.sum(in_use(layer.weights) * count for layer, count in others)
        weights = values * self._bytes.activation
        yield Held("gathered weights", WORKING, self._times("other layers", "weights", weights))
        yield Held("weights, gathered early", SLACK, self._times("slack", "weights", weights))

    def _staged(self, turn: Turn) -> Amount:
        sizes = []
        for layer, count in turn.layers:
            if self._policy.place_of(layer.stream.names) == "host":
                sizes.append(self._times("backward", "staged stream", layer.stream.size))
            for tensor in layer.tensors:
                if self._policy.place_of(tensor.names) == "host":
                    sizes.append(self._times("backward", "staged", tensor.size) * count)
        return Amount.sum(sizes)

    # The update

    def _matrices(self, turn: Turn) -> Held:
        """A scan's weights are updated for all its turns at once."""
        size = max(
            (layer.update for layer, _ in turn.layers), key=lambda each: sum(each.terms.values())
        )
        if turn.is_scanned:
            size = size.split_over(turn.stages) * turn.repeats
        return Held(
            "matrices that the optimizer gathers", WORKING, self._times("update", "matrices", size)
        )

    def _update(self) -> Iterator[Held]:
        if self._options.accumulation == 1 and not self._state.zero1_axes:
            size = self._times("update", "gradients", self._all * self._bytes.gradient)
            yield Held("gradients", GRADIENTS, size)
        fetched = self._times("update", "offloaded state", self._state.offloaded)
        yield Held("offloaded state, fetched", WORKING, fetched)
        if self._state.zero1_axes:
            size = self._times("update", "gathered updates", self._all * self._bytes.weight)
            yield Held("updates, gathered", WORKING, size)


def _working_tensors(layer: Layer) -> list[Tensor]:
    stream = layer.stream._replace(title="residual stream")
    return [stream, *(tensor for tensor in layer.tensors if tensor.kind)]
