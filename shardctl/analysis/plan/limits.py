"""How much memory a launch may take."""

import os
from typing import NamedTuple

from shardctl.core.chips import CHIPS, JAX_GPU_SHARE, Chip
from shardctl.core.errors import ShardctlError

SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
LARGEST_SHARE = 0.95  # of a GPU; NCCL and the driver need the rest
_OLDER_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_HOST_SHARE = 0.85  # the rest is for the system, the input pipeline and checkpoints


class Limits(NamedTuple):
    device: int
    share: float | None  # of a GPU, that JAX takes
    host: int | None  # for each device

    @property
    def host_to_spare(self) -> float | None:
        return self.host and self.host * _HOST_SHARE


def limits_of(chip: Chip) -> Limits:
    """`--device-memory` says what the launch gets, so no share is taken of it."""
    if chip.platform != "gpu" or chip.memory != CHIPS[chip.name].memory:
        return Limits(chip.memory, None, chip.host_memory)
    share = _share_of_a_gpu()
    return Limits(int(chip.memory * share), share, chip.host_memory)


def _share_of_a_gpu() -> float:
    for name in (SHARE_VARIABLE, _OLDER_VARIABLE):
        written = os.environ.get(name, "").strip()
        if not written:
            continue
        try:
            share = float(written)
        except ValueError:
            share = 0
        if not share > 0:
            raise ShardctlError(f"{name}={written} is no share of a GPU", help="write one like 0.9")
        return min(share, 1)
    return JAX_GPU_SHARE
