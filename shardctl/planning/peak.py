"""What takes the most memory at the peak, and the change of options that would shrink it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardctl.core.workload import Options, Workload
from shardctl.cost import memory
from shardctl.search.candidates import Candidate

_LEAST_GAIN = 0.98


class LiveBuffer(NamedTuple):
    title: str
    part: str
    size: int
    names: tuple[str, ...]
    grows_with_batch: bool


class Peak(NamedTuple):
    parts: dict[str, int]  # bytes per device
    phase: str = ""  # of the step, in which the peak comes
    buffers: Sequence[LiveBuffer] = ()  # all but the state, the largest first


def measure_peak(candidate: Candidate, lists_buffers: bool = True) -> Peak:
    estimator = candidate.model.estimator
    parts = estimator.breakdown(candidate.estimate)
    if candidate.estimate.options is None or not lists_buffers:
        return Peak(parts)

    phase, live = estimator.at_the_peak(candidate.estimate)
    found: dict[tuple[str, str], LiveBuffer] = {}
    for each, nbytes in live:
        key = (each.title, each.part)
        before = found[key].size if key in found else 0
        grows = any(split.rows is not None for split in each.size.terms)
        found[key] = LiveBuffer(each.title, each.part, before + nbytes, each.names, grows)
    largest_first = sorted(found.values(), key=lambda buffer: buffer.size, reverse=True)
    return Peak(parts, phase, [buffer for buffer in largest_first if buffer.size > 0])


class Suggestion(NamedTuple):
    buffer: LiveBuffer
    candidate: Candidate  # with the settings that shrink it


def suggest_shrinking(candidate: Candidate, peak: Peak) -> Suggestion | None:
    """Find the largest buffer that a setting can shrink, and that setting."""
    host = candidate.model.estimator.limits.host_to_spare
    for buffer in peak.buffers:
        for result in _alternatives(buffer, candidate):
            is_smaller = result.estimate.needed < _LEAST_GAIN * candidate.estimate.needed
            has_room = not host or result.estimate.host_bytes <= host
            if is_smaller and has_room and result.launches():
                return Suggestion(buffer, result)
    return None


def _alternatives(buffer: LiveBuffer, candidate: Candidate) -> Iterator[Candidate]:
    model = candidate.model
    options = candidate.estimate.options
    assert options and model.work
    changes: Mapping[str, str] = {}
    if buffer.part == memory.GRADIENTS:
        changes = model.work.narrower_gradients
    elif buffer.part == memory.WORKING:
        changes = model.work.better_kernel
    if changes:
        yield model.with_settings(changes).candidate(candidate.topology, candidate.mesh, options)
    choices = _smaller_options(buffer, options, model.work)
    yield from model.on(candidate.topology, candidate.mesh, choices)


def _smaller_options(buffer: LiveBuffer, options: Options, work: Workload) -> Iterator[Options]:
    if buffer.part == memory.LOGITS:
        yield options._replace(tiles=options.tiles * 4)
        yield options._replace(tiles=1)
    if buffer.part == memory.SAVED:
        for policy in work.sparing(options.policy, buffer.names):
            yield options._replace(policy=policy)
    if buffer.grows_with_batch and options.batch % 2 == 0:
        yield options._replace(batch=options.batch / 2, accumulation=options.accumulation * 2)
