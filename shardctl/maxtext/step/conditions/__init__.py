"""MaxText's own conditions on a launch, beyond "this array must divide". One topic to a module."""

from collections.abc import Iterator

from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.step.conditions import (
    batch,
    context,
    experts,
    explicit,
    gpu_kernels,
    settings,
    splash,
)
from shardctl.maxtext.step.launch import MaxTextLaunch


def faults(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    for topic in (settings, batch, context, splash, gpu_kernels, experts, explicit):
        yield from topic.faults(launch)
