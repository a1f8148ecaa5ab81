"""What takes the most memory at the peak, and the change of options that would shrink it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.units import size
from shardctl.core.workload import Options, Workload
from shardctl.cost import memory
from shardctl.search.candidates import Candidate

_LEAST_GAIN = 0.98


class Item(NamedTuple):
    title: str
    part: str
    size: int
    names: tuple[str, ...]
    grows_with_the_batch: bool


def items(candidate: Candidate) -> tuple[str, list[Item]]:
    """When the peak comes, and all but the state that is held then, the largest first."""
    moment, held = candidate.model.estimator.at_the_peak(candidate.estimate)
    found: dict[tuple[str, str], Item] = {}
    for each, nbytes in held:
        key = (each.title, each.part)
        before = found[key].size if key in found else 0
        grows = any(split.rows is not None for split in each.size.terms)
        found[key] = Item(each.title, each.part, before + nbytes, each.names, grows)
    largest_first = sorted(found.values(), key=lambda item: item.size, reverse=True)
    return moment, [item for item in largest_first if item.size > 0]


def suggestion(candidate: Candidate) -> Diagnostic | None:
    """How to shrink the largest item that a setting has a say in. Its title is the `cause`."""
    host = candidate.model.estimator.limits.host_to_spare
    for item in items(candidate)[1]:
        for settings, result in _tried(item, candidate):
            is_smaller = result.estimate.needed < _LEAST_GAIN * candidate.estimate.needed
            has_room = not host or result.estimate.host_bytes <= host
            if is_smaller and has_room and result.launches():
                needed = size(result.estimate.needed)
                message = f"To shrink the {item.title}, so that the step needs {needed}:"
                return Diagnostic.note(message)._replace(cause=item.title, fixes=(Fix(settings),))
    return None


def _tried(item: Item, candidate: Candidate) -> Iterator[tuple[Mapping[str, str], Candidate]]:
    model = candidate.model
    options = candidate.estimate.options
    assert options and model.work
    changes: Mapping[str, str] = {}
    if item.part == memory.GRADIENTS:
        changes = model.work.narrower_gradients
    elif item.part == memory.WORKING:
        changes = model.work.better_kernel
    if changes:
        result = model.with_settings(changes).candidate(candidate.topology, candidate.mesh, options)
        yield result.settings, result
    for result in model.on(
        candidate.topology, candidate.mesh, _shrinking(item, options, model.work)
    ):
        yield result.settings, result


def _shrinking(item: Item, options: Options, work: Workload) -> Iterator[Options]:
    if item.part == memory.LOGITS:
        yield options._replace(tiles=options.tiles * 4)
        yield options._replace(tiles=1)
    if item.part == memory.SAVED:
        for policy in work.sparing(options.policy, item.names):
            yield options._replace(policy=policy)
    if item.grows_with_the_batch and options.batch % 2 == 0:
        yield options._replace(batch=options.batch / 2, accumulation=options.accumulation * 2)
