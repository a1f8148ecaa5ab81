"""MaxText's train_compile for H100s, on a machine that has none. It takes the same arguments.

cuDNN's attention does not compile without a GPU, so an opaque call with its inputs, outputs and
residuals takes its place. The compiler assigns the buffers, and only then fails on that call.
"""

import sys
from pathlib import Path
from typing import Any

import jax
from maxtext.trainers.pre_train import train_compile

sys.path.insert(0, str(Path(__file__).parents[1]))

from shardctl.core.chips import CHIPS
from shardctl.probe import backends, maxtext_gpu
from shardctl.probe.protocol import Hardware

GPUS_PER_HOST = 8


def gpu_mesh(config: Any) -> Any:
    """MaxText's own function asks for a real GPU."""
    hardware = Hardware(
        platform="gpu",
        chip="H100",
        memory=CHIPS["H100"].memory,
        slice_devices=GPUS_PER_HOST,
        shape=[],
        slices=config.compile_topology_num_slices,
        ici=[],
        dcn=[],
    )
    grid = maxtext_gpu.grid(config, backends.devices(hardware))
    return jax.sharding.Mesh(grid, config.mesh_axes)


if __name__ == "__main__":
    maxtext_gpu.stand_in_for_transformer_engine(stand_ins=[])
    train_compile.get_topology_mesh = gpu_mesh
    train_compile.main(sys.argv)
