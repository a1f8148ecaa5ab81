"""Makes the user's code see the devices of the topology, where there are only the CPU's."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from . import compat, gpu_libraries
from .errors import Refusal
from .protocol import Hardware, Sizes

# What `device_kind` says of each chip. Any other goes by its name.
_KINDS = {
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "tpu7": "TPU7",
    "tpu7x": "TPU7x",
    "A100-40GB": "NVIDIA A100-SXM4-40GB",
    "A100-80GB": "NVIDIA A100-SXM4-80GB",
    "H100": "NVIDIA H100 80GB HBM3",
    "MI300X": "AMD Instinct MI300X",
}
_CHIPS_PER_TPU_HOST = 4
_NO_GRID = "JAX cannot lay out these devices: they are of several slices, or no whole part of one"
_GPU_PLATFORMS = ("gpu", "cuda", "rocm")


class _Device:
    """What JAX's functions that lay out a mesh read of a real device."""

    def __init__(self, hardware: Hardware, number: int, coordinates: Sequence[Any]) -> None:
        slice_number, within = divmod(number, hardware["slice_devices"])
        self.id = number
        self.platform = hardware["platform"]
        self.device_kind = kind_of(hardware)
        self.process_index = slice_number
        if hardware["slices"] > 1:
            self.slice_index = slice_number
        if hardware["shape"]:
            cores = hardware["slice_devices"] // len(coordinates)
            chip, self.core_on_chip = divmod(within, cores)
            self.coords = list(coordinates[chip])
            self.process_index = number // min(
                _CHIPS_PER_TPU_HOST * cores, hardware["slice_devices"]
            )


def kind_of(hardware: Hardware) -> str:
    maker = "TPU" if hardware["platform"] == "tpu" else "NVIDIA"
    return _KINDS.get(hardware["chip"], f"{maker} {hardware['chip']}")


def described(hardware: Hardware) -> list[_Device]:
    sides = [*hardware["shape"], 1, 1, 1][:3]
    coordinates = [place[::-1] for place in itertools.product(*map(range, reversed(sides)))]
    count = hardware["slice_devices"] * hardware["slices"]
    return [_Device(hardware, number, coordinates) for number in range(count)]


class Target:
    """`devices` are those of the real compiler, or else the CPU's, repeated if they are too few."""

    def __init__(self, hardware: Hardware, devices: Sequence[Any] | None = None) -> None:
        self._hardware = hardware
        self._described = described(hardware)
        self._is_the_cpu = devices is None
        if devices is None:
            devices = list(
                itertools.islice(itertools.cycle(compat.cpu_devices()), len(self._described))
            )
        self._devices = list(devices)
        self._number_of = {device: number for number, device in enumerate(self._devices)}
        self._repeats = len(self._number_of) < len(self._devices)
        self._slices_of_grids: dict[tuple[int, ...], Any] = {}
        self.stand_ins: list[str] = []

    def pretend(self) -> None:
        """It lasts as long as the process."""
        self._replace_the_lists_of_devices()
        self._replace_the_makers_of_meshes()
        if self._is_the_cpu:
            self._disguise_the_cpu()
        real_device = None if self._is_the_cpu else self._devices[0]
        gpu_libraries.pretend(self._hardware, real_device, self.stand_ins)

    def across_slices(self, mesh: Any) -> Sizes | None:
        """How many slices each axis of a mesh spans, where that is known."""
        if self._hardware["slices"] == 1 or mesh.size != len(self._devices):
            return None
        if not self._repeats and isinstance(mesh, jax.sharding.Mesh):
            slices = _mapped(mesh.devices, lambda device: self._describe(device).slice_index)
        else:
            slices = self._slices_of_grids.get(tuple(mesh.shape.values()))
        if slices is None:
            return None
        spans = {}
        for position, axis in enumerate(mesh.axis_names):
            spans[axis] = len(
                set(np.moveaxis(slices, position, -1).reshape(-1, mesh.shape[axis])[0])
            )
        return spans if math.prod(spans.values()) == self._hardware["slices"] else None

    def _describe(self, device: Any) -> _Device:
        return self._described[self._number_of.get(device, 0)]

    def _replace_the_lists_of_devices(self) -> None:
        platform = self._hardware["platform"]
        own_names = _GPU_PLATFORMS if platform == "gpu" else (platform,)

        def devices(backend: Any = None) -> list[Any]:
            if backend == "cpu":
                return compat.cpu_devices()[:1]
            if isinstance(backend, str) and backend not in own_names:
                raise RuntimeError(f"Unknown backend {backend}: the target is a {platform.upper()}")
            return list(self._devices)

        def local_devices(
            process_index: Any = None, backend: Any = None, host_id: Any = None
        ) -> Any:
            return devices(backend)

        jax.devices = devices
        jax.local_devices = local_devices
        jax.device_count = jax.local_device_count = lambda backend=None: len(devices(backend))
        jax.default_backend = lambda: platform

    def _replace_the_makers_of_meshes(self) -> None:
        for name in ("create_device_mesh", "create_hybrid_device_mesh"):
            position = 2 if "hybrid" in name else 1
            setattr(mesh_utils, name, self._laying_out(getattr(mesh_utils, name), position))
        if hasattr(jax, "make_mesh"):
            jax.make_mesh = self._laying_out(jax.make_mesh, position=None)

    def _laying_out(self, original: Callable[..., Any], position: int | None) -> Any:
        """JAX's own function decides, so it succeeds and fails as it would on the real devices."""

        @functools.wraps(original)
        def lay_out(*arguments: Any, **options: Any) -> Any:
            given = options.pop("devices", None)
            if position is not None and len(arguments) > position:
                arguments, given = arguments[:position], arguments[position]
            devices = self._devices if given is None else list(given)
            if not self._is_the_cpu and self._hardware["platform"] == "tpu":
                return original(*arguments, devices=devices, **options)
            if devices and isinstance(devices[0], _Device):  # one of these functions calls another
                return original(*arguments, devices=devices, **options)

            described = [self._describe(device) for device in devices]
            if self._repeats:
                described = self._described[: len(devices)]
            try:
                made = original(*arguments, devices=described, **options)
            except AssertionError:  # its own message lists every device
                raise AssertionError(_NO_GRID) from None
            return self._with_real_devices(made)

        return lay_out

    def _with_real_devices(self, made: Any) -> Any:
        grid = getattr(made, "devices", made)
        if self._hardware["slices"] > 1:
            self._slices_of_grids[grid.shape] = _mapped(grid, lambda device: device.slice_index)
        real = _mapped(grid, lambda device: self._devices[device.id])
        if made is grid:
            return real
        return compat.with_devices(made, real)

    def _disguise_the_cpu(self) -> None:
        device = self._devices[0]
        for name in ("platform", "device_kind", "coords", "core_on_chip", "slice_index"):
            _disguise(type(device), name, functools.partial(self._attribute, name))
        _disguise(type(device.client), "platform", lambda client: self._hardware["platform"])

    def _attribute(self, name: str, device: Any) -> Any:
        value = getattr(self._describe(device), name)
        if self._repeats and name in ("coords", "slice_index"):
            raise Refusal(
                f"the code reads a device's {name}, which is not known on so many devices",
                "make the mesh with jax.make_mesh or mesh_utils, or take it as the argument `mesh`",
            )
        return value


def _mapped(grid: Any, function: Callable[[Any], Any]) -> Any:
    return np.array([function(device) for device in grid.flat], dtype=object).reshape(grid.shape)


def _disguise(owner: type, name: str, pretended: Callable[[Any], Any]) -> None:
    """JAX itself must go on seeing the CPU, for which it compiles."""
    original = vars(owner).get(name)

    def read(instance: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_jax = caller.startswith(("jax._src.", "jaxlib.")) and ".pallas." not in caller
        if not is_jax:
            return pretended(instance)
        if original is None:
            raise AttributeError(name)
        return original.__get__(instance, owner)

    setattr(owner, name, property(read))
