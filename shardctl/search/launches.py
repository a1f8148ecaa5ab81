"""What to launch, and the smallest change that makes room: mesh, pipeline, remat and tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh, divisors
from shardctl.core.workload import Options, Policy, Workload
from shardctl.cost.limits import limits_of
from shardctl.search import launches as search
from shardctl.search.candidates import Candidate, Variant
from shardctl.search.meshes import larger_topologies

_COST_OF_A_CHANGE = 0.005  # of the step's time, so that the simplest of equals comes first
_SHORTLIST = 6  # meshes of each kind that get every choice of options
_MOST_VERDICTS = 60  # on a list of meshes, before it is given up
_TILES = 8
_SMALL_BATCHES = (1, 1 / 2, 1 / 8)
_MOST_ACCUMULATIONS = 5
_LEAST_GAIN = 0.99  # more devices that save less memory than this will never do

Batching = tuple[float, int]  # sequences per device, and accumulation steps


def batchings(global_batch: int, devices: int) -> list[Batching]:
    """From no accumulation to as much as leaves each device a whole sequence."""
    found = [(global_batch / devices, 1)]
    if global_batch % devices == 0:
        for steps in divisors(global_batch // devices)[1:]:
            found.append((global_batch / devices / steps, steps))
    return found


def batched(options: Options, batching: Batching) -> Options:
    return options._replace(batch=batching[0], accumulation=batching[1])


def around(options: Options, choices: Sequence[Batching]) -> Sequence[Batching]:
    """The few that are nearest to that of the options."""
    index = choices.index((options.batch, options.accumulation))
    start = max(index - _MOST_ACCUMULATIONS // 2, 0)
    return choices[start : start + _MOST_ACCUMULATIONS]


def launching(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    return (candidate for candidate in candidates if candidate.launches())


def pipelines(variant: Variant) -> list[Variant]:
    """The model in other numbers of stages. `--optimizer` may have given it a state they lack."""
    dump, framework = variant.launch
    found = []
    for other in framework.other_pipelines(dump):
        if _state_bytes(other.dump) == _state_bytes(dump):
            launch = other._replace(dump=other.dump._replace(topology=dump.topology))
            staged = Variant(launch, variant.estimator.limits)
            found.append(staged.use_sharded_attention())
    return found


def _state_bytes(dump: Dump) -> int:
    return sum(array.nbytes or 0 for array in dump.arrays.values())


def shortlist(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The best as they are, the fastest if memory were no object, and the leanest."""
    holding = [
        each for each in ranked if each.estimate.state < each.variant.estimator.limits.device
    ]
    holding = [_enable_context_parallelism(each) for each in holding]
    by_time = sorted(holding, key=lambda each: each.seconds)
    by_memory = sorted(holding, key=lambda each: each.estimate.needed)
    found = {}
    for order in (holding, by_time, by_memory):
        for candidate in islice(launching(order[:_MOST_VERDICTS]), _SHORTLIST):
            found[id(candidate)] = candidate
    return list(found.values())


def _enable_context_parallelism(candidate: Candidate) -> Candidate:
    variant = candidate.variant
    if not candidate.mesh.splitting(variant.launch.framework.sequence_axes):
        return candidate
    if variant.context_parallel is variant:
        return candidate
    options = candidate.estimate.options
    return variant.context_parallel.candidate(candidate.topology, candidate.mesh, options)


def launches(
    current: Candidate,
    ranked: list[Candidate],
    choices: Sequence[Batching],
    pipelines: list[Variant],
) -> list[Candidate]:
    """The best that fit, of the `ranked` meshes and of those of the pipelines."""
    options = current.estimate.options
    if options is None:
        return [candidate for candidate in ranked if candidate.fits]
    topology = current.topology
    meshes = shortlist(ranked)
    may_split = current.variant.dump.layout.allow_split_physical_axes
    for variant in pipelines:
        meshes += shortlist(variant.ranked(topology, options, may_split))
    if all(each.mesh != current.mesh for each in meshes):
        meshes += [each for each in ranked if each.mesh == current.mesh]
    found = best_launches(meshes, current, choices)
    if any(each.is_settled for each in found) or len(choices) > 1:
        return found
    # Accumulation trains the same model, but takes longer and is the last resort.
    return best_launches(meshes, current, [*choices, *_accumulated(options, topology.devices)])


def _accumulated(options: Options, devices: int) -> Sequence[Batching]:
    """A few ways to take the same batch in smaller passes, the smallest among them."""
    smaller = []
    for batch, steps in batchings(int(devices * options.batch), devices)[1:]:
        smaller.append((batch, steps * options.accumulation))
    return smaller[:: -max(len(smaller) // _MOST_ACCUMULATIONS, 1)]


def best_launches(
    meshes: Sequence[Candidate], current: Candidate, choices: Sequence[Batching]
) -> list[Candidate]:
    """For each of these meshes its best options, unless even those do not fit. Best first."""

    def rank(candidate: Candidate) -> tuple[float, ...]:
        group, seconds, *rest = candidate.rank()
        changes = len(candidate.settings) + _changed_axes(candidate.mesh, current.mesh)
        return group, seconds * (1 + _COST_OF_A_CHANGE * changes), *rest

    found: list[Candidate] = []
    for start in meshes:
        tried = start.variant.on(start.topology, start.mesh, _options(start, choices))
        within = sorted((each for each in tried if not each.is_over), key=rank)
        found += islice(launching(within), 1)
    return sorted(found, key=rank)


def _changed_axes(mesh: Mesh, configured: Mesh) -> int:
    return sum(size != configured.sizes[axis] for axis, size in mesh.sizes.items())


def _options(start: Candidate, choices: Sequence[Batching]) -> Iterator[Options]:
    given = start.estimate.options
    work = start.variant.work
    assert given is not None and work is not None
    policies = dict.fromkeys([given.policy, *work.policies])
    if given.policy not in work.policies:  # it may be a tensor or so away from fitting
        for names in _kept_tensors(work, given.policy):
            policies |= dict.fromkeys(work.sparing(given.policy, names))
    tiles = dict.fromkeys([given.tiles, 1, _TILES])
    for (batch, accumulation), policy, count in product(choices, policies, tiles):
        yield Options(batch, accumulation, policy, count)


def _kept_tensors(work: Workload, policy: Policy) -> list[tuple[str, ...]]:
    names: set[tuple[str, ...]] = set()
    for block in work.blocks:
        for layer, _ in block.layers:
            names.update(tensor.names for tensor in (layer.stream, *layer.tensors))
    return sorted(each for each in names if policy.place_of(each) == "device")


def find_smaller_batch(current: Candidate, may_split: bool) -> Candidate | None:
    """That changes the training, which accumulation does not."""
    options = current.estimate.options
    if options is None:
        return None
    for batch in _SMALL_BATCHES:
        if batch >= options.batch:
            continue
        ranked = current.variant.ranked(current.topology, options._replace(batch=batch), may_split)
        found = best_launches(shortlist(ranked), current, [(batch, options.accumulation)])
        if found:
            return found[0]
    return None


def smallest_that_fits(current: Candidate, may_split: bool) -> Candidate | None:
    """On more of the same chips, with the same batch for each, and with room to spare."""
    variant = current.variant
    estimator = variant.estimator
    options = current.estimate.options
    lean = _leanest_options(current)
    whole = sum(array.nbytes or 0 for array in variant.dump.arrays.values() if not array.host)
    least = math.inf
    gained_at = current.topology.devices
    for larger in larger_topologies(variant.launch, current.topology):
        if whole / larger.devices > estimator.limits.device:
            gained_at = larger.devices
            continue
        if larger.devices > 4 * gained_at:
            return None
        promising = []
        for mesh in variant.meshes(larger, options, may_split):
            estimate = estimator.estimate(estimator.shares(mesh, lean), lean)
            if estimate.verdict in ("fits", "unknown"):
                promising.append(variant.candidate(larger, mesh, options))
            if estimate.needed < _LEAST_GAIN * least:
                least = estimate.needed
                gained_at = larger.devices
        promising.sort(key=Candidate.rank)
        choices = [(options.batch, options.accumulation)] if options else []
        found = launches(current._replace(topology=larger), promising, choices, pipelines=[])
        if found and found[0].is_settled:
            return found[0]
    return None


def _leanest_options(current: Candidate) -> Options | None:
    """Of those that the search tries."""
    options = current.estimate.options
    if options is None:
        return None
    choices = [(options.batch, options.accumulation), *_accumulated(options, current.mesh.devices)]
    leanest = min(choices)
    tried = current.variant.on(current.topology, current.mesh, _options(current, [leanest]))
    return min(tried, key=_needs).estimate.options


def _needs(candidate: Candidate) -> tuple[bool, int]:
    host = candidate.variant.estimator.limits.host_to_spare
    return bool(host and candidate.estimate.host_bytes > host), candidate.estimate.needed


class Usage(NamedTuple):
    """The estimate that a verdict rests on."""

    candidate: Candidate  # with no batch given, at the largest that fits, or else the smallest
    is_largest_batch: bool = False


def configured(launch: Launch) -> Candidate | None:
    """The estimate for the launch as it is, with no search. None where `plan` would refuse."""
    dump = launch.dump
    if dump.topology is None or dump.bytes_per_device is None:
        return None
    variant = Variant(launch, limits_of(dump.topology.chip))
    return variant.candidate(
        dump.topology, dump.mesh, variant.work.options if variant.work else None
    )


def usage_of(launch: Launch, has_batch: bool) -> Usage | None:
    candidate = configured(launch)
    if candidate is None or candidate.estimate.options is None:
        return None
    if has_batch:
        return Usage(candidate)

    variant = candidate.variant
    largest = variant.largest_batch(candidate)
    options = candidate.estimate.options._replace(
        batch=largest or variant.smallest_batch(candidate)
    )
    return Usage(variant.candidate(candidate.topology, candidate.mesh, options), bool(largest))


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
    may_split = current.variant.dump.layout.allow_split_physical_axes
    return search.smallest_that_fits(_use_sharded_attention(current), may_split)


def _use_sharded_attention(candidate: Candidate) -> Candidate:
    """No mesh or policy makes up for a kernel that is not split."""
    variant = candidate.variant.use_sharded_attention()
    return variant.candidate(candidate.topology, candidate.mesh, candidate.estimate.options)


def _changes(current: Candidate) -> Iterator[Candidate | None]:
    """The best with other options, then on another mesh, and then with a smaller batch."""
    options = current.estimate.options
    assert options is not None
    start = _use_sharded_attention(current)
    choices = [(options.batch, options.accumulation)]
    may_split = start.variant.dump.layout.allow_split_physical_axes

    yield next(iter(search.launches(start, [start], choices, pipelines=[])), None)
    ranked = start.variant.ranked(start.topology, options, may_split)
    yield next(iter(search.launches(start, ranked, choices, pipelines=[])), None)
    yield search.find_smaller_batch(start, may_split)
