"""MaxText's own conditions on a launch, beyond "this array must divide". One topic to a module."""

from shardctl.maxtext.step.conditions import (
    batch,
    context,
    experts,
    explicit,
    gpu_kernels,
    settings,
    splash,
)

CONDITIONS = (
    settings.faults,
    settings.pair_faults,
    batch.faults,
    batch.pipeline_faults,
    context.faults,
    splash.faults,
    gpu_kernels.faults,
    experts.faults,
    experts.tile_faults,
    explicit.faults,
)
