"""Builds train states in the real MaxText, all in one process, for the benchmark to time.

The mesh is one of CPU devices, which is quicker to make than libtpu's and gives the same state.
"""

import importlib.resources
import sys
from pathlib import Path

from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train_compile
from maxtext.utils.accelerator_to_spec_map import get_system_characteristics

sys.path.insert(0, str(Path(__file__).parents[1]))

from shardctl.probe.maxtext import mesh_for

BASE = str(importlib.resources.files("maxtext") / "configs" / "base.yml")

for case in sys.argv[1:]:
    config = pyconfig.initialize(["", BASE, "log_config=false", *case.split()])
    slices = config.compile_topology_num_slices
    devices = slices * get_system_characteristics(config.compile_topology).devices_per_slice
    train_compile.get_shaped_inputs(mesh_for(config, devices, slices), config)
