"""What to launch: the mesh, the pipeline, the remat policy and the tiles, chosen together."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product

from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh, divisors
from shardctl.core.workload import Options, Policy, Workload
from shardctl.search.candidates import Candidate, Model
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


def pipelines(model: Model) -> list[Model]:
    """The model in other numbers of stages. `--optimizer` may have given it a state they lack."""
    dump, framework = model.launch
    found = []
    for other in framework.other_pipelines(dump):
        if _state_bytes(other.dump) == _state_bytes(dump):
            launch = other._replace(dump=other.dump._replace(topology=dump.topology))
            staged = Model(launch, model.estimator.limits)
            found.append(staged.with_the_better_kernel())
    return found


def _state_bytes(dump: Dump) -> int:
    return sum(array.nbytes or 0 for array in dump.arrays.values())


def shortlist(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The best as they are, the fastest if memory were no object, and the leanest."""
    holding = [each for each in ranked if each.estimate.state < each.model.estimator.limits.device]
    holding = [_enable_context_parallelism(each) for each in holding]
    by_time = sorted(holding, key=lambda each: each.seconds)
    by_memory = sorted(holding, key=lambda each: each.estimate.needed)
    found = {}
    for order in (holding, by_time, by_memory):
        for candidate in islice(launching(order[:_MOST_VERDICTS]), _SHORTLIST):
            found[id(candidate)] = candidate
    return list(found.values())


def _enable_context_parallelism(candidate: Candidate) -> Candidate:
    model = candidate.model
    if not candidate.mesh.splitting(model.launch.framework.sequence_axes):
        return candidate
    if model.context_parallel is model:
        return candidate
    options = candidate.estimate.options
    return model.context_parallel.candidate(candidate.topology, candidate.mesh, options)


def launches(
    current: Candidate,
    ranked: list[Candidate],
    choices: Sequence[Batching],
    pipelines: list[Model],
) -> list[Candidate]:
    """The best that fit, of the `ranked` meshes and of those of the pipelines."""
    options = current.estimate.options
    if options is None:
        return [candidate for candidate in ranked if candidate.fits]
    topology = current.topology
    meshes = shortlist(ranked)
    may_split = current.model.dump.layout.allow_split_physical_axes
    for model in pipelines:
        meshes += shortlist(model.ranked(topology, options, may_split))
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
        tried = start.model.on(start.topology, start.mesh, _options(start, choices))
        within = sorted((each for each in tried if not each.is_over), key=rank)
        found += islice(launching(within), 1)
    return sorted(found, key=rank)


def _changed_axes(mesh: Mesh, configured: Mesh) -> int:
    return sum(size != configured.sizes[axis] for axis, size in mesh.sizes.items())


def _options(start: Candidate, choices: Sequence[Batching]) -> Iterator[Options]:
    given = start.estimate.options
    work = start.model.work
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


def with_a_smaller_batch(current: Candidate, may_split: bool) -> Candidate | None:
    """That changes the training, which accumulation does not."""
    options = current.estimate.options
    if options is None:
        return None
    for batch in _SMALL_BATCHES:
        if batch >= options.batch:
            continue
        ranked = current.model.ranked(current.topology, options._replace(batch=batch), may_split)
        found = best_launches(shortlist(ranked), current, [(batch, options.accumulation)])
        if found:
            return found[0]
    return None


def smallest_that_fits(current: Candidate, may_split: bool) -> Candidate | None:
    """On more of the same chips, with the same batch for each, and with room to spare."""
    model = current.model
    estimator = model.estimator
    options = current.estimate.options
    lean = _leanest_options(current)
    whole = sum(array.nbytes or 0 for array in model.dump.arrays.values() if not array.host)
    least = math.inf
    gained_at = current.topology.devices
    for larger in larger_topologies(model.launch, current.topology):
        if whole / larger.devices > estimator.limits.device:
            gained_at = larger.devices
            continue
        if larger.devices > 4 * gained_at:
            return None
        promising = []
        for mesh in model.meshes(larger, options, may_split):
            estimate = estimator.estimate(estimator.shares(mesh, lean), lean)
            if estimate.verdict in ("fits", "unknown"):
                promising.append(model.candidate(larger, mesh, options))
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
    tried = current.model.on(current.topology, current.mesh, _options(current, [leanest]))
    return min(tried, key=_needs).estimate.options


def _needs(candidate: Candidate) -> tuple[bool, int]:
    host = candidate.model.estimator.limits.host_to_spare
    return bool(host and candidate.estimate.host_bytes > host), candidate.estimate.needed
