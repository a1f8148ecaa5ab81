"""How much memory a launch may take."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from shardctl.core.chips import CHIPS, Chip
from shardctl.core.diagnostics import ShardctlError

SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
LARGEST_SHARE = 0.95  # of a GPU; NCCL and the driver need the rest

_OLDER_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATED_SHARE = 0.75
_POOL_GROWS_SINCE = (0, 12, 1)
_PINS_THE_POOL = r"--xla_gpu_enable_nccl_user_buffers_in_default_space(=true)?(\s|$)"
_HOST_SHARE = 0.85  # the rest is for the system, the input pipeline and checkpoints


class Limits(NamedTuple):
    device: int
    share: float | None  # of a GPU, that JAX may take
    host: int | None  # for each device

    @property
    def host_to_spare(self) -> float | None:
        return self.host and self.host * _HOST_SHARE


def limits_of(
    chip: Chip, jax_version: str | None = None, variables: Mapping[str, str] = os.environ
) -> Limits:
    """`--device-memory` says what the launch gets, so no share is taken of it.

    With no `jax_version`, the limits are those of the newest JAX.
    """
    if chip.platform != "gpu" or chip.memory != CHIPS[chip.name].memory:
        return Limits(chip.memory, None, chip.host_memory)
    share = _configured_share(variables)
    if share is None:
        share = LARGEST_SHARE if _pool_grows(jax_version, variables) else _PREALLOCATED_SHARE
    return Limits(int(chip.memory * share), share, chip.host_memory)


def _configured_share(variables: Mapping[str, str]) -> float | None:
    names = [name for name in (SHARE_VARIABLE, _OLDER_VARIABLE) if variables.get(name, "").strip()]
    if not names:
        return None
    if len(names) > 1:
        message = f"JAX refuses {SHARE_VARIABLE} together with {_OLDER_VARIABLE}"
        raise ShardctlError(message, help=f"unset {_OLDER_VARIABLE}")
    written = variables[names[0]].strip()
    try:
        share = float(written)
    except ValueError:
        share = 0
    if not share > 0:
        raise ShardctlError(f"{names[0]}={written} is no share of a GPU", help="write one like 0.9")
    return min(share, 1)


def _pool_grows(jax_version: str | None, variables: Mapping[str, str]) -> bool:
    """Whether JAX goes past what it preallocates. Only its preallocated BFC pool can."""
    if jax_version is not None:
        version = tuple(int(number) for number in re.findall(r"\d+", jax_version)[:3])
        if version < _POOL_GROWS_SINCE:
            return False
    if variables.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return False
    if variables.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower() not in ("default", "bfc"):
        return False
    return not re.search(_PINS_THE_POOL, variables.get("XLA_FLAGS", ""))
