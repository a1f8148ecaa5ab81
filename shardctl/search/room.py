"""Whether the configured launch fits, and the smallest change that makes room for it."""

from collections.abc import Iterator
from typing import NamedTuple

from shardctl.core.framework import Launch
from shardctl.cost.limits import limits_of
from shardctl.search import launches as search
from shardctl.search.candidates import Candidate, Model


class Usage(NamedTuple):
    """The estimate that a verdict rests on."""

    candidate: Candidate  # with no batch given, at the largest that fits, or else the smallest
    is_largest_batch: bool = False


def configured(launch: Launch) -> Candidate | None:
    """The estimate for the launch as it is, with no search. None where `plan` would refuse."""
    dump = launch.dump
    if dump.topology is None or dump.bytes_per_device is None:
        return None
    model = Model(launch, limits_of(dump.topology.chip))
    return model.candidate(dump.topology, dump.mesh, model.work.options if model.work else None)


def usage_of(launch: Launch, has_batch: bool) -> Usage | None:
    candidate = configured(launch)
    if candidate is None or candidate.estimate.options is None:
        return None
    if has_batch:
        return Usage(candidate)

    model = candidate.model
    largest = model.largest_batch(candidate)
    options = candidate.estimate.options._replace(batch=largest or model.smallest_batch(candidate))
    return Usage(model.candidate(candidate.topology, candidate.mesh, options), bool(largest))


def launch_that_fits(current: Candidate, may_grow: bool) -> Candidate | None:
    """With room to spare if any has. Only with `may_grow` are larger topologies tried."""
    tight = None
    for candidate in _changes(current):
        if candidate and candidate.is_settled:
            return candidate
        if candidate and candidate.fits:
            tight = tight or candidate
    if tight or not may_grow:
        return tight
    may_split = current.model.dump.layout.allow_split_physical_axes
    return search.smallest_that_fits(_use_sharded_attention(current), may_split)


def _use_sharded_attention(candidate: Candidate) -> Candidate:
    """No mesh or policy makes up for a kernel that is not split."""
    model = candidate.model.with_the_better_kernel()
    return model.candidate(candidate.topology, candidate.mesh, candidate.estimate.options)


def _changes(current: Candidate) -> Iterator[Candidate | None]:
    """The best with other options, then on another mesh, and then with a smaller batch."""
    options = current.estimate.options
    assert options is not None
    start = _use_sharded_attention(current)
    choices = [(options.batch, options.accumulation)]
    may_split = start.model.dump.layout.allow_split_physical_axes

    yield next(iter(search.launches(start, [start], choices, pipelines=[])), None)
    ranked = start.model.ranked(start.topology, options, may_split)
    yield next(iter(search.launches(start, ranked, choices, pipelines=[])), None)
    yield search.with_a_smaller_batch(start, may_split)
