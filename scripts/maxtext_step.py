"""MaxText's train step as a user's own function, so that `trace` times it as it does any other.

`scripts/time_recipes.py` runs it, in MaxText's environment.
"""

import shlex
from pathlib import Path

import flax.linen as nn
import jax
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding


def build(launch: str):
    base = Path(pyconfig.__file__).parent / "base.yml"
    words = ["", str(base), "log_config=false", "skip_jax_distributed_system=true"]
    config = pyconfig.initialize([*words, "enable_checkpointing=false", *shlex.split(launch)])
    mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
    nn.set_logical_axis_rules(config.logical_axis_rules)

    arguments, _, state_shardings, _, model = train_compile.get_shaped_inputs(mesh, config)
    parameter_shardings, state_shardings = sharding.maybe_update_params_sharding_with_opt(
        config, state_shardings
    )
    batch_sharding = sharding.get_input_data_sharding(config, mesh)
    step, inputs, outputs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, batch_sharding, state_shardings, model, config, parameter_shardings
    )
    jitted = jax.jit(
        step,
        in_shardings=inputs,
        out_shardings=outputs,
        static_argnums=static,
        donate_argnums=donated,
    )
    return jitted, arguments
