"""The same model in a pipeline of another length, or in none."""

from collections.abc import Iterator

from shardctl.core.errors import ShardctlError
from shardctl.core.framework import Launch
from shardctl.core.mesh import FILL, divisors
from shardctl.maxtext.keys import NETWORKS, parallelism_key
from shardctl.maxtext.restore import Reload
from shardctl.maxtext.step.trial import Changes, Trial

_MOST_STAGES = 8
_MOST_PIPELINES = 2  # each takes as long to search as the launch itself


def restaged(trial: Trial, reload: Reload) -> Iterator[Launch]:
    if "stage" not in trial.mesh.sizes:
        return
    for network, stages in _choices(trial):
        try:
            staged = reload(_settings(trial, network, stages))
        except ShardctlError:
            continue
        # In a pipeline MaxText builds some families wrongly, and that would be another model.
        if staged.dump.parameters == trial.dump.parameters:
            yield staged


def _choices(trial: Trial) -> list[tuple[str, int]]:
    """A pipeline gains most where it spares the slow network the weights and the gradients."""
    topology = trial.dump.topology
    assert topology is not None
    network, devices = "ici", topology.slice_devices
    if topology.slices > 1:
        network, devices = "dcn", topology.slices
    layers = trial.arch.layers - trial.family.stack.layers_before_pipeline(trial.arch)
    counts = [count for count in divisors(devices) if 1 < count <= _MOST_STAGES]
    counts = [count for count in counts if layers % count == 0]
    configured = trial.mesh.sizes["stage"]
    return [(network, count) for count in (1, *counts[-_MOST_PIPELINES:]) if count != configured]


def _settings(trial: Trial, network: str, stages: int) -> Changes:
    """Any mesh with these stages will do, since the search tries the others."""
    sizes = {}
    for each in NETWORKS:
        for axis in trial.mesh.sizes:
            key = parallelism_key(each, axis)
            if trial.settings.value(key) not in (None, 1):
                sizes[key] = 1
        sizes[parallelism_key(each, "data")] = FILL
    return sizes | {parallelism_key(network, "stage"): stages}
