"""What MaxText's trainer checks before its first step, and its train_compile does not."""

from typing import Any, NamedTuple

import jax

from . import compat, imports, maxtext_state


class Launch(NamedTuple):
    config: Any
    mesh: Any
    state: Any
    batch: Any


class _WithARunName:
    """A launcher adds the run's name, so its absence is no fault of the launch."""

    run_name = "shardctl"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, key: str) -> Any:
        return getattr(self._config, key)


def _settings(launch: Launch) -> None:
    train_utils = imports.first_of("maxtext.utils.train_utils", "MaxText.train_utils")
    if hasattr(train_utils, "validate_train_config"):
        train_utils.validate_train_config(_WithARunName(launch.config))  # type: ignore[union-attr]


def _tolerance(launch: Launch) -> None:
    config = launch.config
    if config.using_pipeline_parallelism or getattr(config, "use_multimodal", False):
        return
    if hasattr(launch.state, "apply_fn"):
        parameters = launch.state.params
    else:
        nnx = compat.flax_module("nnx")
        parameters = nnx.state(launch.state.model, nnx.Param)
    sharding = maxtext_state.module(
        "maxtext.utils.sharding", "MaxText.sharding", "MaxText.maxtext_utils"
    )
    sharding.assert_params_sufficiently_sharded(parameters, launch.mesh, config.sharding_tolerance)


def _load_balance(launch: Launch) -> None:
    """The loader reorders each sequence for context parallelism."""
    max_utils = maxtext_state.max_utils()
    if not hasattr(max_utils, "reordered_cp_size"):
        return
    ways = max_utils.reordered_cp_size(launch.config, launch.mesh)
    if ways == 1 or launch.config.hardware.startswith("gpu"):  # there Transformer Engine does it
        return
    order = max_utils.resolve_reorder_strategy(launch.config)
    with jax.set_mesh(launch.mesh):
        reorder = max_utils.reorder_causal_load_balanced
        reorder.eval_shape(launch.batch, ways, order, launch.config.hardware)


CHECKS = (_settings, _tolerance, _load_balance)
