"""A step's time: its arithmetic, and the traffic that this does not hide."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardctl.core.amounts import Amount, Shares, Split
from shardctl.core.rules import Axes
from shardctl.core.topology import Topology
from shardctl.core.workload import Options, Turn, Weight, Workload
from shardctl.cost.efficiencies import Efficiencies, host_link

HOST = "host"
_FORWARD = 0.27  # its share of the arithmetic, between a third and a quarter
# GB/s, where a chip has no published figure
_ASSUMED_LINK = 45.0
_ASSUMED_NETWORK = 6.25

Cargo = Literal["weights", "gradients", "activations"]
_Leg = tuple[str, float, float]  # an axis, its seconds, and the share of them that is waited for


class _Route(NamedTuple):
    cargo: Cargo
    pattern: str
    axes: Axes


class Timing(NamedTuple):
    """Seconds per step."""

    compute: float
    traffic: dict[str, float]  # for each mesh axis, and for the host
    waiting: dict[str, float]  # the part of that which no computation hides

    @property
    def step(self) -> float:
        return self.compute + sum(self.waiting.values())

    @property
    def limit(self) -> str:
        """The axis that costs the most time, or compute if they cost less than a fifth together."""
        if self.step < 1.2 * self.compute:
            return "compute"
        return max(self.waiting, key=self.waiting.__getitem__)


class Schedule:
    """All that one forward and backward pass multiplies and sends."""

    def __init__(self, work: Workload, options: Options, offloaded: Amount, state: Amount) -> None:
        """`offloaded` activations and `state` are those on the host."""
        self._work = work
        self._policy = options.policy
        self.operations: dict[tuple[str, str], Amount] = {}
        self.routes: dict[_Route, Amount] = {}
        self.offloaded = offloaded
        self.offloaded_state = state
        head = work.head
        self.touched = head.logits * 3
        self.routed = Amount()
        # The logits of a tile are made again for the backward pass.
        self._multiply("dense", "", head.operations * (3 if options.tiles == 1 else 4))
        for weight in (head.weight, *head.others):
            self._move_weight(weight, uses=1, copies=1)
        for turn in work.turns:
            self._add(turn)

    def _passes(self, names: tuple[str, ...] | None) -> int:
        """Forward, and again if the result is not kept."""
        if names is None or not self._policy.recomputes or self._policy.place_of(names):
            return 1
        return 2

    def _multiply(self, work: str, precision: str, operations: Amount) -> None:
        key = (work, precision)
        self.operations[key] = self.operations.get(key, Amount()) + operations

    def _send(self, route: _Route, size: Amount) -> None:
        if route.axes:
            self.routes[route] = self.routes.get(route, Amount()) + size

    def _add(self, turn: Turn) -> None:
        for layer, count in turn.layers:
            runs = count * turn.runs
            for product in layer.products:
                passes = (self._passes(product.names) + product.backward) * product.padding
                self._multiply(
                    product.work, product.precision, product.operations * (passes * runs)
                )
            for exchange in layer.exchanges:
                route = _Route("activations", exchange.pattern, exchange.axes)
                self._send(route, exchange.size * ((self._passes(exchange.names) + 1) * runs))
            for weight in layer.weights:
                self._move_weight(weight, runs, count * turn.repeats, turn.stages)
            self.touched += layer.touched * (3 * runs)
            self.routed += layer.routed * (3 * runs)
        stream = turn.layers[0][0].stream.size
        self._send(_Route("activations", "pass on", turn.stages), stream * (2 * turn.runs))

    def _move_weight(self, weight: Weight, uses: int, copies: int, stages: Axes = ()) -> None:
        """It is gathered for each pass, and its gradient is scattered and then summed."""
        size = weight.values * self._work.itemsizes.activation
        gathered_over = tuple(axis for axis in weight.stored if axis not in weight.used)
        gathers = Amount.of(3 * uses * size, Split(weight.used))
        self._send(_Route("weights", "gather", gathered_over), gathers)
        summed_over = tuple(axis for axis in weight.tokens if axis not in weight.stored)
        sums = Amount.of(2 * copies * size, Split((*weight.stored, *stages)))
        self._send(_Route("gradients", "gather", summed_over), sums)


class Clock:
    def __init__(self, topology: Topology, efficiencies: Efficiencies) -> None:
        chip = topology.chip
        self._topology = topology
        self._efficiencies = efficiencies
        self._link = efficiencies.links * (chip.link or _ASSUMED_LINK) * 1e9 / chip.devices_per_chip
        self._network = efficiencies.network * (chip.network or _ASSUMED_NETWORK) * 1e9
        self._links = _links(topology)
        self._waits = {  # within a slice, and across slices
            "weights": (efficiencies.weights_wait, efficiencies.far_weights_wait),
            "gradients": (efficiencies.gradients_wait, efficiencies.gradients_wait),
            "activations": (efficiencies.activations_wait, efficiencies.activations_wait),
        }

    def timing(self, schedule: Schedule, shares: Shares, accumulation: int) -> Timing:
        compute = accumulation * self._compute(schedule, shares)
        traffic: dict[str, float] = {}
        waiting: dict[str, float] = {}
        for route, amount in schedule.routes.items():
            repeats = 1 if route.cargo == "gradients" else accumulation
            for axis, seconds, wait in self._by_axis(route, amount, shares):
                seconds *= repeats
                traffic[axis] = traffic.get(axis, 0) + seconds
                waiting[axis] = waiting.get(axis, 0) + seconds * wait
        for axis, seconds in traffic.items():
            # The rest runs beside the arithmetic, for as long as there is any.
            waiting[axis] += max(seconds - waiting[axis] - compute, 0)

        link = host_link(self._topology.chip)
        outward = accumulation * schedule.offloaded.on(shares) / link
        state = 2 * schedule.offloaded_state.on(shares) / link
        if outward or state:
            traffic[HOST] = 2 * outward + state
            # They leave during the forward pass, and come back during the longer backward pass.
            behind = max(outward - _FORWARD * compute, 0) + max(
                outward - (1 - _FORWARD) * compute, 0
            )
            waiting[HOST] = state + max(behind, 2 * outward * self._efficiencies.host_wait)
        return Timing(compute, traffic, waiting)

    def _compute(self, schedule: Schedule, shares: Shares) -> float:
        chip = self._topology.chip
        moved = self._efficiencies.memory_passes * schedule.touched.on(shares)
        moved += self._efficiencies.routing_passes * schedule.routed.on(shares)
        seconds = moved / (chip.memory_speed * 1e9)
        for (work, precision), operations in schedule.operations.items():
            rate = chip.teraflops * 1e12 * getattr(self._efficiencies, work)
            if precision in chip.fast_types:
                rate *= 1 + self._efficiencies.quantized
            seconds += operations.on(shares) / rate
        return seconds

    def _by_axis(self, route: _Route, amount: Amount, shares: Shares) -> Iterator[_Leg]:
        """Axes that carry something together share its time, by their sizes."""
        mesh = shares.mesh
        axes = mesh.splitting(route.axes)
        if not axes:
            return
        size = amount.on(shares)
        near_wait, far_wait = self._waits[route.cargo]
        across = math.prod(map(mesh.dcn, axes))
        within = mesh.ways(axes) // across
        near, far = self.transfer(route.pattern, size, within, across)
        if within > 1:
            yield from _shared(near, {axis: mesh.ici(axis) for axis in axes}, near_wait)
        if across > 1:
            yield from _shared(far, {axis: mesh.dcn(axis) for axis in axes}, far_wait)

    def transfer(self, pattern: str, size: float, within: int, across: int) -> tuple[float, float]:
        """The seconds within a slice and across slices, for a group of `within` × `across`."""
        near = 0.0
        if within > 1:
            near = self._within_a_slice(pattern, size, within)
        if across == 1:
            return near, 0.0
        if pattern == "gather":  # each device carries its own piece across
            size *= (1 - 1 / across) / within
        elif pattern == "shuffle":
            size *= 1 - 1 / across
        return near, size / self._network

    def _within_a_slice(self, pattern: str, size: float, devices: int) -> float:
        if pattern == "pass on":
            return size / self._link
        topology = self._topology
        size *= 1 - 1 / devices
        if not topology.shape:  # a switch gives any group all of its bandwidth
            return size / self._link
        # A group has the links of the sides of the grid that it spans.
        span = math.log(devices) / math.log(topology.slice_devices)
        if pattern == "shuffle":
            side = devices ** (1 / max(span * len(topology.shape), 1))
            size *= max(side / 4, 1)  # each piece is passed along
        return size / (self._link * max(span * self._links, 1))


def _shared(seconds: float, sizes: dict[str, int], wait: float) -> Iterator[_Leg]:
    whole = math.log(math.prod(sizes.values()))
    for axis, size in sizes.items():
        if size > 1:
            yield axis, seconds * math.log(size) / whole, wait


def _links(topology: Topology) -> int:
    """Of one chip. A side of the grid that closes into a ring has two."""
    sides = [side for side in topology.shape if side > 1]
    if topology.chip.torus == 3:
        has_rings = all(side % 4 == 0 for side in topology.shape)
        return len(sides) * (2 if has_rings else 1)
    return sum(2 if side == 16 else 1 for side in sides)
