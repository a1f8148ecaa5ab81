"""Facts about accelerators. docs/topologies.md names their sources."""

from typing import Literal, NamedTuple

from shardctl.core.units import GIB, MIB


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


_TPUS = [
    Chip(
        name="v2",
        platform="tpu",
        memory=8_034_172_928,
        teraflops=23,
        link=None,
        network=None,
        most=256,
        torus=2,
        devices_per_chip=2,
        counted_per_chip=2,
        memory_speed=358,
    ),
    Chip(
        name="v3",
        platform="tpu",
        memory=16_624_107_520,
        teraflops=61.5,
        link=100,
        network=None,
        most=1024,
        torus=2,
        devices_per_chip=2,
        counted_per_chip=2,
        memory_speed=450,
    ),
    Chip(
        name="v4",
        platform="tpu",
        memory=33_014_413_312,
        teraflops=275,
        link=45,
        network=None,
        most=4096,
        torus=3,
        counted_per_chip=2,
        memory_speed=1230,
        host_memory=407 * GIB // 4,
    ),
    Chip(
        name="v5e",
        platform="tpu",
        memory=16_909_334_528,
        teraflops=197,
        link=45,
        network=3.125,
        most=256,
        torus=2,
        memory_speed=819,
        host_memory=48 * GIB,
        fast_types=("int8",),
    ),
    Chip(
        name="v5p",
        platform="tpu",
        memory=102_786_660_352,
        teraflops=459,
        link=90,
        network=6.25,
        most=8960,
        torus=3,
        counted_per_chip=2,
        memory_speed=2765,
        host_memory=112 * GIB,
        fast_types=("int8",),
    ),
    Chip(
        name="v6e",
        platform="tpu",
        memory=33_546_041_344,
        teraflops=918,
        link=90,
        network=12.5,
        most=256,
        torus=2,
        memory_speed=1638,
        host_memory=180 * GIB,
        fast_types=("int8",),
    ),
    Chip(
        name="tpu7",
        platform="tpu",
        memory=101_724_450_816,
        teraflops=1153.5,
        link=90,
        network=6.25,
        most=9216,
        torus=3,
        devices_per_chip=2,
        counted_per_chip=2,
        memory_speed=3690,
        host_memory=120 * GIB,
        fast_types=("fp8",),
    ),
    Chip(
        name="tpu7x",
        platform="tpu",
        memory=101_724_450_816,
        teraflops=1153.5,
        link=90,
        network=6.25,
        most=9216,
        torus=3,
        devices_per_chip=2,
        counted_per_chip=2,
        memory_speed=3690,
        host_memory=120 * GIB,
        fast_types=("fp8",),
    ),
    Chip(
        name="tpu8t",
        platform="tpu",
        memory=231_000_000_000,
        teraflops=996.1,
        link=None,
        network=None,
        most=2**14,
        memory_speed=6400,
        fast_types=("fp8",),
    ),
    Chip(
        name="tpu8i",
        platform="tpu",
        memory=154_500_000_000,
        teraflops=550.5,
        link=None,
        network=None,
        most=2**14,
        devices_per_chip=2,
        counted_per_chip=2,
        memory_speed=4300,
        fast_types=("fp8",),
    ),
]
_GPUS = [
    Chip(
        name="A100-40GB",
        platform="gpu",
        memory=40 * GIB,
        teraflops=312,
        link=300,
        network=6.25,
        most=8,
        memory_speed=1555,
        host_memory=85 * GIB,
        fast_types=("int8",),
    ),
    Chip(
        name="A100-80GB",
        platform="gpu",
        memory=80 * GIB,
        teraflops=312,
        link=300,
        network=25,
        most=8,
        memory_speed=2039,
        host_memory=170 * GIB,
        fast_types=("int8",),
    ),
    Chip(
        name="H100",
        platform="gpu",
        memory=81_559 * MIB,
        teraflops=989,
        link=450,
        network=25,
        most=8,
        memory_speed=3350,
        host_memory=234 * GIB,
        fast_types=("int8", "fp8"),
    ),
    Chip(
        name="H200",
        platform="gpu",
        memory=143_771 * MIB,
        teraflops=989,
        link=450,
        network=50,
        most=8,
        memory_speed=4800,
        host_memory=369 * GIB,
        fast_types=("int8", "fp8"),
    ),
    Chip(
        name="B200",
        platform="gpu",
        memory=183_359 * MIB,
        teraflops=2250,
        link=900,
        network=50,
        most=8,
        memory_speed=8000,
        fast_types=("int8", "fp8"),
    ),
    Chip(
        name="GB200",
        platform="gpu",
        memory=189_471 * MIB,
        teraflops=2500,
        link=900,
        network=50,
        most=72,
        memory_speed=8000,
        fast_types=("int8", "fp8"),
    ),
    Chip(
        name="GB300",
        platform="gpu",
        memory=284_208 * MIB,
        teraflops=2500,
        link=900,
        network=100,
        most=72,
        memory_speed=8000,
        fast_types=("fp8",),
    ),
    Chip(
        name="L4",
        platform="gpu",
        memory=23_034 * MIB,
        teraflops=121,
        link=32,
        network=1.56,
        most=8,
        memory_speed=300,
        host_memory=48 * GIB,
        fast_types=("int8", "fp8"),
    ),
    Chip(
        name="MI300X",
        platform="gpu",
        memory=196_592 * MIB,
        teraflops=1307,
        link=448,
        network=None,
        most=8,
        memory_speed=5300,
        fast_types=("int8", "fp8"),
    ),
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
    "a4x-highgpu-4g": Machine("GB200", gpus=4),
    "p6e-gb200.36xlarge": Machine("GB200", gpus=4),  # 28.8 Tb/s over the 72 GPUs of a rack
    "a4x-maxgpu-4g-metal": Machine("GB300", gpus=4),
    "gb200-nvl72": Machine("GB200", gpus=72),
    "gb300-nvl72": Machine("GB300", gpus=72),
}
