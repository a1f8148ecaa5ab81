"""MaxText's own conditions on a launch, beyond "this array must divide". One topic to a module."""

from shardctl.maxtext.step.conditions import (
    batch,
    context,
    experts,
    explicit,
    gpu_kernels,
    pairs,
    pipeline,
    settings,
    splash,
    tiles,
)

CONDITIONS = (
    settings.faults,
    pairs.faults,
    batch.faults,
    pipeline.faults,
    context.faults,
    splash.faults,
    gpu_kernels.faults,
    experts.faults,
    tiles.faults,
    explicit.faults,
)
