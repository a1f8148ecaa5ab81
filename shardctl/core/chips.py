"""Facts about accelerators. docs/inputs.md names their sources."""

from functools import partial
from typing import Literal, NamedTuple

from shardctl.core.wording import GIB, MIB


class Chip(NamedTuple):
    """Figures are per JAX device.

    Bandwidths are decimal GB/s, one way, and None where none is published.
    """

    name: str
    platform: Literal["tpu", "gpu"]
    memory: int
    teraflops: float
    link: float | None  # TPU: one ICI link. GPU: all of NVLink
    network: float | None
    most: int  # chips in the largest slice, or GPUs in an NVLink domain
    torus: int = 0  # dimensions of the interconnect; 0 where there is none, or none published
    devices_per_chip: int = 1
    counted_per_chip: int = 1  # what one chip adds to the N in a name such as v5p-N
    memory_speed: float = 0
    host_memory: int | None = None  # this device's share of its host's, on Google Cloud
    fast_types: tuple[str, ...] = ()  # it multiplies these twice as fast as bfloat16


# What the chips of one line or architecture have in common is said once, in its partial.
_tpu = partial(Chip, platform="tpu", link=None, network=None)
_two_device_tpu = partial(_tpu, devices_per_chip=2, counted_per_chip=2)
_early_tpu = partial(_two_device_tpu, torus=2)
_efficiency_tpu = partial(_tpu, most=256, torus=2, fast_types=("int8",))
_performance_tpu = partial(_tpu, torus=3, counted_per_chip=2)
_ironwood = partial(
    _two_device_tpu,
    memory=101_724_450_816,
    teraflops=1153.5,
    link=90,
    network=6.25,
    most=9216,
    torus=3,
    memory_speed=3690,
    host_memory=120 * GIB,
    fast_types=("fp8",),
)
_TPUS = [
    _early_tpu("v2", memory=8_034_172_928, teraflops=23, most=256, memory_speed=358),
    _early_tpu("v3", memory=16_624_107_520, teraflops=61.5, link=100, most=1024, memory_speed=450),
    _performance_tpu(
        "v4",
        memory=33_014_413_312,
        teraflops=275,
        link=45,
        most=4096,
        memory_speed=1230,
        host_memory=407 * GIB // 4,
    ),
    _efficiency_tpu(
        "v5e",
        memory=16_909_334_528,
        teraflops=197,
        link=45,
        network=3.125,
        memory_speed=819,
        host_memory=48 * GIB,
    ),
    _performance_tpu(
        "v5p",
        memory=102_786_660_352,
        teraflops=459,
        link=90,
        network=6.25,
        most=8960,
        memory_speed=2765,
        host_memory=112 * GIB,
        fast_types=("int8",),
    ),
    _efficiency_tpu(
        "v6e",
        memory=33_546_041_344,
        teraflops=918,
        link=90,
        network=12.5,
        memory_speed=1638,
        host_memory=180 * GIB,
    ),
    _ironwood("tpu7"),
    _ironwood("tpu7x"),
    _tpu(
        "tpu8t",
        memory=231_000_000_000,
        teraflops=996.1,
        most=2**14,
        memory_speed=6400,
        fast_types=("fp8",),
    ),
    _two_device_tpu(
        "tpu8i",
        memory=154_500_000_000,
        teraflops=550.5,
        most=2**14,
        memory_speed=4300,
        fast_types=("fp8",),
    ),
]

_gpu = partial(Chip, platform="gpu", network=None, most=8, fast_types=("int8", "fp8"))
_ampere = partial(_gpu, teraflops=312, link=300, fast_types=("int8",))
_hopper = partial(_gpu, teraflops=989, link=450)
_blackwell = partial(_gpu, teraflops=2250, link=900, memory_speed=8000)
_grace_blackwell = partial(_blackwell, teraflops=2500, most=72)
_ada = partial(_gpu, link=32)
_cdna3 = partial(_gpu, teraflops=1307, link=448)
_GPUS = [
    _ampere("A100-40GB", memory=40 * GIB, network=6.25, memory_speed=1555, host_memory=85 * GIB),
    _ampere("A100-80GB", memory=80 * GIB, network=25, memory_speed=2039, host_memory=170 * GIB),
    _hopper("H100", memory=81_559 * MIB, network=25, memory_speed=3350, host_memory=234 * GIB),
    _hopper("H200", memory=143_771 * MIB, network=50, memory_speed=4800, host_memory=369 * GIB),
    _hopper("GH200", memory=97_871 * MIB, network=25, most=4, memory_speed=4000),
    _blackwell("B200", memory=183_359 * MIB, network=50),
    _blackwell("B300", memory=275_040 * MIB, network=100, fast_types=("fp8",)),
    _grace_blackwell("GB200", memory=189_471 * MIB, network=50),
    _grace_blackwell("GB300", memory=284_208 * MIB, network=100, fast_types=("fp8",)),
    _ada(
        "L4",
        memory=23_034 * MIB,
        teraflops=121,
        network=1.56,
        memory_speed=300,
        host_memory=48 * GIB,
    ),
    _ada("L40S", memory=46_068 * MIB, teraflops=362, memory_speed=864),
    _ada("RTX4090", memory=24_564 * MIB, teraflops=165, memory_speed=1008),
    _gpu("RTX5090", memory=32_607 * MIB, teraflops=210, link=64, memory_speed=1792),
    _cdna3("MI300X", memory=196_592 * MIB, memory_speed=5300),
    _cdna3("MI325X", memory=256 * GIB, memory_speed=6000),
    _gpu("MI355X", memory=294_896 * MIB, teraflops=2500, link=538, memory_speed=8000),
]
CHIPS = {chip.name: chip for chip in _TPUS + _GPUS}

# Other names for a chip, in lower case, with "tpu-" cut off and spaces turned into hyphens.
ALIASES = {
    "v4": ["v4-podslice", "ct4p-hightpu-4t"],
    "v5e": [
        "v5litepod",
        "v5-lite",
        "v5lite",
        "v5-lite-podslice",
        "ct5lp-hightpu-1t",
        "ct5lp-hightpu-4t",
        "ct5lp-hightpu-8t",
    ],
    "v5p": ["v5", "v5p-slice", "ct5p-hightpu-4t"],
    "v6e": [
        "trillium",
        "v6-lite",
        "v6e-slice",
        "ct6e-standard-1t",
        "ct6e-standard-4t",
        "ct6e-standard-8t",
    ],
    "tpu7x": ["7x", "v7x", "ironwood", "tpu7x-standard-4t"],
    "tpu8t": ["8t", "v8t"],
    "tpu8i": ["8i", "v8i"],
    "A100-40GB": ["a100-40", "a100-40g"],
    "A100-80GB": ["a100-80", "a100-80g"],
    "H100": ["h100-80gb", "h100-mega-80gb", "h100-sxm"],
    "H200": ["h200-141gb"],
    "RTX4090": ["rtx-4090"],
    "RTX5090": ["rtx-5090"],
    "GB200": ["gb200-nvl72"],
    "GB300": ["gb300-nvl72"],
}


class Machine(NamedTuple):
    """GPUs as a cloud rents them out."""

    chip: str
    gpus: int
    network: float | None = None  # where it differs from the chip's


MACHINES = {
    "a3": Machine("H100", gpus=8, network=12.5),
    "a3-highgpu-1g": Machine("H100", gpus=1, network=12.5),
    "a3-highgpu-2g": Machine("H100", gpus=2, network=12.5),
    "a3-highgpu-4g": Machine("H100", gpus=4, network=12.5),
    "a3-highgpu-8g": Machine("H100", gpus=8, network=12.5),
    "a3-megagpu-8g": Machine("H100", gpus=8),
    "a3-edgegpu-8g": Machine("H100", gpus=8, network=12.5),
    "p5.48xlarge": Machine("H100", gpus=8, network=50),
    "a3-ultragpu-8g": Machine("H200", gpus=8),
    "p5e.48xlarge": Machine("H200", gpus=8),
    "p5en.48xlarge": Machine("H200", gpus=8),
    "a2-highgpu-1g": Machine("A100-40GB", gpus=1, network=1.56),
    "a2-highgpu-2g": Machine("A100-40GB", gpus=2, network=1.56),
    "a2-highgpu-4g": Machine("A100-40GB", gpus=4, network=1.56),
    "a2-highgpu-8g": Machine("A100-40GB", gpus=8, network=1.56),
    "a2-megagpu-16g": Machine("A100-40GB", gpus=16, network=1.56),
    "a2-ultragpu-1g": Machine("A100-80GB", gpus=1, network=1.56),
    "a2-ultragpu-2g": Machine("A100-80GB", gpus=2, network=1.56),
    "a2-ultragpu-4g": Machine("A100-80GB", gpus=4, network=1.56),
    "a2-ultragpu-8g": Machine("A100-80GB", gpus=8, network=1.56),
    "p4d.24xlarge": Machine("A100-40GB", gpus=8),
    "p4de.24xlarge": Machine("A100-80GB", gpus=8, network=6.25),
    "g2-standard-12": Machine("L4", gpus=1),
    "g2-standard-24": Machine("L4", gpus=2),
    "g2-standard-48": Machine("L4", gpus=4),
    "g2-standard-96": Machine("L4", gpus=8),
    "a4-highgpu-8g": Machine("B200", gpus=8),
    "p6-b200.48xlarge": Machine("B200", gpus=8),
    "p6-b300.48xlarge": Machine("B300", gpus=8),
    "a4x-highgpu-4g": Machine("GB200", gpus=4),
    "p6e-gb200.36xlarge": Machine("GB200", gpus=4),  # 28.8 Tb/s over the 72 GPUs of a rack
    "a4x-maxgpu-4g-metal": Machine("GB300", gpus=4),
    "gb200-nvl72": Machine("GB200", gpus=72),
    "gb300-nvl72": Machine("GB300", gpus=72),
}
