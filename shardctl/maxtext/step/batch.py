"""How many sequences a step loads, and how many pass through a layer at once."""

from typing import NamedTuple

from shardctl.maxtext.arch import Arch
from shardctl.maxtext.settings import Settings


class Batch(NamedTuple):
    per_device: float
    length: int
    accumulation: int
    loaded: int  # the rows of the step's input
    micro: int  # of one forward pass, which the step cuts out of them
    microbatches: int  # that a pipeline cuts those into; 1 without one

    @property
    def rows(self) -> int:
        """What one layer sees."""
        return self.micro // self.microbatches


def derive_batch(settings: Settings, arch: Arch, devices: int) -> Batch:
    per_device = settings.number("per_device_batch_size")
    accumulation = settings.integer("gradient_accumulation_steps")
    expansion = settings.factor("expansion_factor_real_data") or 1
    # A device loads at least one row, even where it trains on less.
    if per_device < 1:
        loaded = int(devices * expansion * accumulation)
    else:
        loaded = int(devices * per_device * expansion) * accumulation
    return Batch(
        per_device=per_device,
        length=settings.integer("max_target_length"),
        accumulation=accumulation,
        loaded=loaded,
        micro=min(int(devices * per_device), loaded // accumulation),
        microbatches=_microbatches(settings, arch),
    )


def _microbatches(settings: Settings, arch: Arch) -> int:
    if arch.pipeline is None:
        return 1
    key = "num_pipeline_microbatches"
    if settings.integer(key, least=-1) != -1:
        return settings.integer(key)
    if settings.flag("pipeline_delay_activation_forwarding"):
        return 2 * arch.pipeline.stages
    return arch.pipeline.stages
