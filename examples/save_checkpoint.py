"""Saves a small sharded checkpoint with Orbax, on eight CPU devices.

python examples/save_checkpoint.py ckpt
"""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("fsdp", "tensor"))


def zeros(shape, *axes):
    return jax.device_put(np.zeros(shape, "float32"), NamedSharding(mesh, PartitionSpec(*axes)))


params = {
    "embedding": zeros((4096, 256), "tensor"),
    "up": zeros((256, 1024), "fsdp", "tensor"),
    "down": zeros((1024, 256), "tensor", "fsdp"),
}
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath(sys.argv[1]), {"params": params})
