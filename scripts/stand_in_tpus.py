"""TPU devices that are plain objects, so that MaxText's step can be lowered with no libtpu.

Lowering asks a device only for its kind and its place in the slice. Nothing can run on one.
"""

import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.extend
import numpy as np
from maxtext.trainers.pre_train import train_compile

_KINDS = {
    "v4": "TPU v4",
    "v5": "TPU v5",
    "v5e": "TPU v5 lite",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}
_MEGACORE = ("v4", "v5")  # a device is both cores of a chip


class StandInTpu:
    platform = "tpu"
    process_index = 0

    def __init__(self, number: int, generation: str, place: tuple[int, ...]) -> None:
        self._cpu = jax.devices("cpu")[0]
        self.client = self._cpu.client
        self.id = number
        self.device_kind = _KINDS[generation]
        self.num_cores = 2 if generation in _MEGACORE else 1
        self.slice_index, z, y, x, self.core_on_chip = place
        self.coords = (x, y, z)

    def default_memory(self) -> Any:
        return self._cpu.default_memory()

    def addressable_memories(self) -> list[str]:
        return [memory.kind for memory in self._cpu.addressable_memories()]


def _described(topology_name: str, num_slices: int, **_: Any) -> SimpleNamespace:
    generation, _colon, shape = topology_name.partition(":")
    x, y, *depth = (int(side) for side in shape.split("x"))
    devices_per_chip = 2 if generation == "tpu7x" else 1
    places = np.ndindex(num_slices, math.prod(depth), y, x, devices_per_chip)
    devices = [StandInTpu(number, generation, place) for number, place in enumerate(places)]
    jax.extend.backend.get_default_device = lambda: devices[0]  # Tokamax picks its kernels by it
    return SimpleNamespace(devices=devices)


def do_without_libtpu() -> None:
    train_compile.get_topology_desc = _described
