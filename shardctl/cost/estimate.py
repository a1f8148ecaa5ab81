"""The memory and the time of one step, on any mesh and with any options."""

import math
from functools import cached_property
from typing import Literal, NamedTuple

from shardctl.core.amounts import Amount, Shares, Split
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.sample import Sample
from shardctl.core.topology import Topology
from shardctl.core.workload import Options, Workload
from shardctl.cost import copies, efficiencies, memory
from shardctl.cost.limits import Limits
from shardctl.cost.timing import Clock, Schedule, Timing

Verdict = Literal["fits", "tight", "over", "unknown"]

# A launch fits if it still does with this much more of all that is estimated.
MARGIN = 0.25
UNCALIBRATED_MARGIN = 0.5
FULLEST = 0.93  # the compiler fills no more of the memory with what it could do without


class Estimate(NamedTuple):
    mesh: Mesh
    options: Options | None  # None where only the state is known
    state: int
    needed: int  # the state, and all that the compiler cannot do without
    peak_bytes: int
    host_bytes: int  # for each device
    verdict: Verdict

    @property
    def fits(self) -> bool:
        return self.verdict in ("fits", "tight")


class _Sum(NamedTuple):
    moment: memory.Moment
    needed: Amount
    slack: Amount
    parts: dict[str, Amount]


class Estimator:
    def __init__(self, dump: Dump, work: Workload | None, limits: Limits) -> None:
        assert dump.topology is not None
        self.dump = dump
        self.work = work
        self.limits = limits
        self.sample = Sample(dump)
        self.chip = dump.topology.chip
        self.copies = copies.for_platform(self.chip.platform)
        self.efficiencies = efficiencies.MEASURED[efficiencies.measured_relative(self.chip)]
        self.margin = UNCALIBRATED_MARGIN if work and work.uncalibrated else MARGIN
        self._sums: dict[tuple[object, ...], list[_Sum]] = {}
        self._hosted: dict[object, Amount] = {}
        self._schedules: dict[tuple[object, ...], Schedule] = {}
        self._clocks: dict[Topology, Clock] = {}

    # The state

    def _state_amount(self, host: bool) -> Amount:
        amounts = []
        for array in self.sample.arrays:
            if array.host == host:
                whole = (array.nbytes or 0) * self.sample.counts[array.path]
                amounts.append(Amount.of(whole, Split(tuple(sorted(array.axes)))))
        return Amount.sum(amounts)

    @cached_property
    def state(self) -> Amount:
        return self._state_amount(host=False)

    @cached_property
    def offloaded_state(self) -> Amount:
        return self._state_amount(host=True)

    @cached_property
    def _zero1_axes(self) -> tuple[str, ...]:
        if not self.dump.layout.zero1:
            return ()
        axes: set[str] = set()
        for array in self.sample.arrays:
            if array.is_optimizer_state:
                axes.update(array.axes)
        for array in self.sample.arrays:
            if array.is_parameter:
                axes.difference_update(array.axes)
        return tuple(sorted(axes))

    def state_bytes(self, shares: Shares) -> int:
        """A sum will do, except where shards are padded or ZeRO-1 picks dimensions by the mesh."""
        mesh = shares.mesh
        if self.dump.layout.zero1 or mesh is self.dump.mesh:
            return self.sample.bytes_per_device(self.sample.on(mesh))
        return round(self.state.on(shares))

    # Memory

    def sequences(self, mesh: Mesh, options: Options | None) -> int:
        """In one forward pass, on all devices together."""
        return int(mesh.devices * options.batch) if options else 0

    def shares(self, mesh: Mesh, options: Options | None) -> Shares:
        return Shares(mesh, self.sequences(mesh, options))

    def batch_ways(self, mesh: Mesh) -> int:
        """The fewest sequences of which no device has to pad its share."""
        return math.lcm(*(mesh.ways(rows) * count for rows, count in self._batch_splits))

    @cached_property
    def _batch_splits(self) -> set[tuple[tuple[str, ...], int]]:
        assert self.work is not None
        splits = [*self.work.head.logits.terms]
        for turn in self.work.turns:
            splits += turn.layers[0][0].stream.size.terms
        return {(split.rows or (), split.microbatches) for split in splits}

    def memory_of(self, options: Options, table: copies.Copies) -> memory.Memory:
        assert self.work is not None
        state = memory.State(self.offloaded_state, self._zero1_axes)
        return memory.Memory(self.work, options, state, table)

    def _sums_for(self, options: Options, logits_are_smaller: bool) -> list[_Sum]:
        key = (options.policy, options.tiles, options.accumulation > 1, logits_are_smaller)
        if key not in self._sums:
            self._sums[key] = list(
                map(_summed, self.memory_of(options, self.copies).moments(logits_are_smaller))
            )
        return self._sums[key]

    @cached_property
    def _head_bytes(self) -> Amount:
        assert self.work is not None
        return memory.in_use([self.work.head.weight]) * self.work.itemsizes.activation

    def logits_are_smaller(self, shares: Shares) -> bool:
        assert self.work is not None
        return self.work.head.logits.on(shares) <= self._head_bytes.on(shares)

    def _sums_on(self, options: Options, shares: Shares) -> list[_Sum]:
        return self._sums_for(options, self.logits_are_smaller(shares))

    def _offloaded(self, options: Options) -> Amount:
        if options.policy not in self._hosted:
            self._hosted[options.policy] = self.memory_of(options, self.copies).on_the_host()
        return self._hosted[options.policy]

    def estimate(self, shares: Shares, options: Options | None) -> Estimate:
        state = self.state_bytes(shares) + (self.work.adapters if self.work else 0)
        host = self.offloaded_state.on(shares)
        needed = relaxed = possible = 0.0
        if options:
            host += self._offloaded(options).on(shares)
            for each in self._sums_on(options, shares):
                size = each.needed.on(shares)
                if each.moment.is_certain:
                    needed = max(needed, size)
                possible = max(possible, size)
                relaxed = max(relaxed, size + each.slack.on(shares))
        peak = max(state + needed, min(state + relaxed, FULLEST * self.limits.device))
        verdict = self._verdict(state, needed, possible, host)
        return Estimate(
            shares.mesh, options, state, round(state + needed), round(peak), round(host), verdict
        )

    def _verdict(self, state: int, estimated: float, possible: float, host: float) -> Verdict:
        if state + estimated > self.limits.device or host > (self.limits.host or math.inf):
            return "over"
        if state + possible > self.limits.device or (self.work and self.work.missing):
            return "unknown"
        if state + possible * (1 + self.margin) > self.limits.device:
            return "tight"
        if host > (self.limits.host_to_spare or math.inf):
            return "tight"
        return "fits"

    def _peak(self, estimate: Estimate) -> tuple[_Sum, Shares]:
        assert estimate.options is not None
        shares = self.shares(estimate.mesh, estimate.options)
        sums = self._sums_on(estimate.options, shares)
        certain = [each for each in sums if each.moment.is_certain]
        return max(certain, key=lambda each: each.needed.on(shares)), shares

    def at_the_peak(self, estimate: Estimate) -> tuple[str, list[tuple[memory.Held, int]]]:
        """When it needs the most, and each thing that is held then with its bytes."""
        peak, shares = self._peak(estimate)
        held = [each for each in peak.moment.held if each.part != memory.SLACK]
        return peak.moment.title, [(each, round(each.size.on(shares))) for each in held]

    def breakdown(self, estimate: Estimate) -> dict[str, int]:
        if estimate.options is None:
            return {memory.STATE: estimate.state}
        peak, shares = self._peak(estimate)
        parts = {part: round(size.on(shares)) for part, size in peak.parts.items()}
        parts[memory.STATE] = estimate.state
        parts[memory.SLACK] = estimate.peak_bytes - estimate.needed
        parts[memory.WORKING] += estimate.peak_bytes - sum(parts.values())  # lost in rounding
        return parts

    def most_sequences(self, estimate: Estimate, step: int) -> int:
        """The largest multiple of `step` that fits one forward pass, with the margin to spare."""
        options = estimate.options
        assert options is not None
        none = Shares(estimate.mesh, 0)
        some = Shares(estimate.mesh, step)
        room = (self.limits.device - estimate.state) / (1 + self.margin)
        most = 0.0
        # The step holds the smaller of two buffers, so the better of their bounds holds.
        for logits_are_smaller in (True, False):
            sums = self._sums_for(options, logits_are_smaller)
            most = max(most, min(_steps_within(room, each.needed, none, some) for each in sums))
        if self.limits.host_to_spare:
            hosted = self._offloaded(options) + self.offloaded_state
            most = min(most, _steps_within(self.limits.host_to_spare, hosted, none, some))
        return int(most) * step

    # Time

    def schedule(self, options: Options) -> Schedule:
        assert self.work is not None
        key = (options.policy, options.tiles > 1)
        if key not in self._schedules:
            offloaded = self._offloaded(options)
            self._schedules[key] = Schedule(self.work, options, offloaded, self.offloaded_state)
        return self._schedules[key]

    def timing(self, topology: Topology, shares: Shares, options: Options) -> Timing:
        if topology not in self._clocks:
            self._clocks[topology] = Clock(topology, self.efficiencies)
        return self._clocks[topology].timing(self.schedule(options), shares, options.accumulation)


def _summed(moment: memory.Moment) -> _Sum:
    parts = {}
    for part in memory.PARTS:
        parts[part] = Amount.sum(held.size for held in moment.held if held.part == part)
    needed = Amount.sum(size for part, size in parts.items() if part != memory.SLACK)
    return _Sum(moment, needed, parts[memory.SLACK], parts)


def _steps_within(room: float, amount: Amount, none: Shares, one_step: Shares) -> float:
    fixed = amount.on(none)
    growth = amount.on(one_step) - fixed
    if fixed > room:
        return 0
    return (room - fixed) / growth if growth > 0 else math.inf
