"""`sharding_tolerance`, which MaxText's trainer checks and its ahead-of-time compile skips."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.wording import listed
from shardctl.maxtext import jobs
from shardctl.maxtext.step.trial import Trial

_KEY = "sharding_tolerance"
_TARGET_AXES = (
    "fsdp", "fsdp_transpose", "sequence", "context", "context_usp_ulysses",
    "context_autoregressive", "tensor", "tensor_sequence", "stage", "expert",
)  # fmt: skip


class Weights(NamedTuple):
    """The parameters whose specs name the same mesh axes, whatever their sizes are."""

    axes: frozenset[str]
    values: int
    nbytes: int
    arrays: list[Array]


def by_axes(arrays: Iterable[Array]) -> list[Weights]:
    groups: dict[frozenset[str], list[Array]] = {}
    for array in arrays:
        if array.is_parameter:
            groups.setdefault(frozenset(array.axes), []).append(array)
    found = []
    for axes, members in groups.items():
        values = sum(math.prod(array.shape or ()) for array in members)
        nbytes = sum(array.nbytes or 0 for array in members)
        found.append(Weights(axes, values, nbytes, members))
    return found


def faults(trial: Trial, weights: list[Weights]) -> Iterator[Diagnostic]:
    if not jobs.TRAITS[trial.job].is_pre_training:
        return
    if trial.arch.pipeline or trial.settings.flag("use_multimodal"):
        return  # the trainer skips the test then
    targets = trial.mesh.splitting(_TARGET_AXES)
    short = [group for group in weights if not group.axes.issuperset(targets)]
    if not short:
        return
    # MaxText divides values by bytes, so its 2% is 8% of float32 weights.
    unsharded = sum(group.values for group in short)
    measure = unsharded / sum(group.nbytes for group in weights)
    tolerance = trial.settings.factor(_KEY)
    if measure <= tolerance:
        return

    largest = max(short, key=lambda group: group.values)
    missing = tuple(axis for axis in targets if axis not in largest.axes)
    share = unsharded / sum(group.values for group in weights)
    message = (
        f"{share:.0%} of the weights are not split over every axis, most of them not over "
        f"{listed(missing, 'or')}; MaxText counts that as {measure:.2%}, "
        f"and its {_KEY} is {tolerance:.2%}"
    )
    names = []
    paths = []
    for group in sorted(short, key=lambda group: group.values, reverse=True):
        if group.values * 100 >= unsharded:  # the norms would only be noise
            paths += [array.path for array in group.arrays]
            for array in group.arrays:
                names += trial.names(array)
    enough = {_KEY: math.ceil(measure * 100 + 1e-6) / 100}
    yield trial.fault(
        "sharding-tolerance",
        "tolerance",
        message,
        enough,
        axes=missing,
        paths=tuple(paths),
        names=names,
    )
