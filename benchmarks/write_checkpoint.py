"""Writes an Orbax checkpoint of so many sharded arrays: python write_checkpoint.py FOLDER COUNT."""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import numpy as np
import orbax.checkpoint as ocp

folder, count = sys.argv[1:]
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("fsdp", "tensor"))
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("fsdp"))
array = jax.device_put(np.ones((8, 8), "float32"), sharding)
tree = {f"layer_{number}": {"kernel": array} for number in range(int(count))}
ocp.PyTreeCheckpointer().save(os.path.abspath(folder), {"params": tree})
