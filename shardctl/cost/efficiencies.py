"""The shares of their peak rates that chips reach. `make calibrate` fits them to published runs."""

from typing import NamedTuple

from shardctl.core.chips import Chip


class Efficiencies(NamedTuple):
    # Of the peak rate of arithmetic
    dense: float
    attention: float
    routed: float
    quantized: float  # of the gain that eight bits promise
    # Of the links within a slice, and of the network between slices
    links: float
    network: float
    # The share of its time for which traffic holds up the arithmetic, however much of that there is
    weights_wait: float
    far_weights_wait: float  # those that cross slices
    gradients_wait: float
    activations_wait: float
    host_wait: float
    # How often a pass reads or writes each activation outside its matmuls: norms, sums, casts
    memory_passes: float
    routing_passes: float  # and each token that it sorts for an expert


def host_link(chip: Chip) -> float:
    """Bytes per second and device, each way. It is assumed, from the chip's generation of PCIe."""
    is_older = chip.name in ("v2", "v3", "v4", "v5e", "v5p") or chip.name.startswith(("A100", "L4"))
    return (16e9 if is_older else 32e9) / chip.devices_per_chip


_V5P = Efficiencies(
    dense=0.88,
    attention=0.39,
    routed=0.63,
    quantized=0.91,
    links=0.64,
    network=0.67,
    weights_wait=0.21,
    far_weights_wait=0.41,
    gradients_wait=0.31,
    activations_wait=0.5,
    host_wait=0.09,
    memory_passes=2.88,
    routing_passes=17.64,
)
_H100 = Efficiencies(
    dense=0.73,
    attention=0.52,
    routed=0.55,
    quantized=0.99,
    links=0.84,
    network=0.59,
    weights_wait=0.14,
    far_weights_wait=0.25,
    gradients_wait=0.84,
    activations_wait=0.5,
    host_wait=0.1,
    memory_passes=5.42,
    routing_passes=15.0,
)
# TPUs differ only in their arithmetic. A chip with no run of some work keeps the first guess.
MEASURED = {
    "v4": _V5P._replace(dense=0.75, attention=0.51, routed=0.55),
    "v5e": _V5P._replace(dense=0.82, attention=0.45, routed=0.55),
    "v5p": _V5P,
    "v6e": _V5P._replace(dense=0.6, attention=0.73, routed=0.55),
    "tpu7x": _V5P._replace(dense=0.73, attention=0.38, routed=0.42),
    "H100": _H100,
}


def measured_relative(chip: Chip) -> str:
    """The chip itself, or the nearest one of which there are runs."""
    if chip.name in MEASURED:
        return chip.name
    if chip.platform == "gpu":
        return "H100"
    return "v4" if chip.name in ("v2", "v3") else "tpu7x"
