"""MaxText's train_compile for H100s, on a machine that has none. It takes the same arguments.

cuDNN's attention does not compile without a GPU, so an opaque call with its inputs, outputs and
residuals takes its place. The compiler assigns the buffers, and only then fails on that call.
With any other attention it runs to its end.
"""

import sys
from pathlib import Path
from typing import Any

import jax
from maxtext.trainers.pre_train import train_compile

sys.path.insert(0, str(Path(__file__).parents[1]))

from shardctl.core.chips import CHIPS
from shardctl.probe.maxtext import gpu
from shardctl.probe.maxtext.step import topology_mesh
from shardctl.probe.protocol import Hardware
from shardctl.probe.step import backends

GPUS_PER_HOST = 8


def hosts_of_h100s(count: int) -> Hardware:
    return Hardware(
        platform="gpu",
        chip="H100",
        memory=CHIPS["H100"].memory,
        slice_devices=GPUS_PER_HOST,
        shape=[],
        slices=count,
        ici=[],
        dcn=[],
    )


def gpu_mesh(config: Any) -> jax.sharding.Mesh:
    hardware = hosts_of_h100s(config.compile_topology_num_slices)
    return topology_mesh(config, hardware, backends.devices(hardware))


def do_without_a_gpu() -> None:
    """MaxText's own way to make the mesh asks for a real one, and so do its kernels."""
    hardware = hosts_of_h100s(1)
    gpu.install(hardware, backends.devices(hardware)[0], stand_ins=[])
    train_compile.get_topology_mesh = gpu_mesh


if __name__ == "__main__":
    do_without_a_gpu()
    train_compile.main(sys.argv)
