"""The shares of their peak rates that chips reach. `make calibrate` fits them to published runs."""

from typing import NamedTuple

from shardctl.core.chips import Chip


class Efficiencies(NamedTuple):
    # Of the peak rate of arithmetic
    dense: float
    attention: float
    routed: float
    quantized: float  # of the gain that eight bits promise
    # TFLOP/s of a gated delta net, whose scan and triangular solve gain little from a faster chip
    recurrent: float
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
    dense=0.87,
    attention=0.55,
    routed=0.6,
    quantized=0.89,
    recurrent=1.16,
    links=0.76,
    network=0.68,
    weights_wait=0.46,
    far_weights_wait=0.41,
    gradients_wait=0.31,
    activations_wait=0.6,
    host_wait=0.1,
    memory_passes=2.7,
    routing_passes=17.17,
)
_H100 = Efficiencies(
    dense=0.75,
    attention=0.49,
    routed=0.55,
    quantized=1.0,
    recurrent=1.7,
    links=0.85,
    network=0.54,
    weights_wait=0.14,
    far_weights_wait=0.22,
    gradients_wait=0.95,
    activations_wait=0.5,
    host_wait=0.1,
    memory_passes=5.7,
    routing_passes=15.0,
)
# TPUs differ only in their arithmetic. A chip with no run of some work keeps the first guess.
MEASURED = {
    "v4": _V5P._replace(dense=0.76, attention=0.51, routed=0.55),
    "v5e": _V5P._replace(dense=0.84, attention=0.43, routed=0.55),
    "v5p": _V5P,
    "v6e": _V5P._replace(dense=0.62, attention=0.7, routed=0.55),
    "tpu7x": _V5P._replace(dense=0.73, attention=0.37, routed=0.43),
    "H100": _H100,
}
# The error that four in five of a chip's runs are within, when their model is left out of the fit.
# The few runs on a v4 are of one kind, so it has the figure of all chips together.
_ERRORS = {"v4": 0.17, "v5e": 0.2, "v5p": 0.11, "v6e": 0.08, "tpu7x": 0.28, "H100": 0.13}
_ERROR_OF_ANOTHER_CHIP = 0.3  # assumed, since it has no runs


def time_error(chip: Chip) -> float:
    return _ERRORS.get(chip.name, _ERROR_OF_ANOTHER_CHIP)


def measured_relative(chip: Chip) -> str:
    """The chip itself, or the nearest one of which there are runs."""
    if chip.name in MEASURED:
        return chip.name
    if chip.platform == "gpu":
        return "H100"
    return "v4" if chip.name in ("v2", "v3") else "tpu7x"
