"""Which settings decide a dimension of an activation, and how they could make it divide."""

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes
from shardctl.core.step import BATCH
from shardctl.maxtext.blocks.activations import EXPLICIT_MODE
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.trial import Changes, Trial


def explained(fault: Diagnostic, trial: Trial, array: Array, dimension: int) -> Diagnostic:
    name = array.name_of(dimension)
    ways = trial.mesh.ways((array.spec or ())[dimension])
    message = fault.message
    changes: list[Changes] = []
    keys = []
    wanted_axes: Axes = ()
    if name.endswith("batch_sequence"):
        changes.append({"num_vocab_tiling": 1})
    elif "batch" in name:
        keys = ["per_device_batch_size", "num_pipeline_microbatches", "expansion_factor_real_data"]
        message += f" ({_where_rows_come_from(trial, array, dimension)})"
        changes += _batches(trial, array, dimension, ways)
        wanted_axes = ("tensor",)  # its devices share their sequences
    elif "length" in name:
        changes += sizes.lengths(trial, ways)
    if array.must_divide == EXPLICIT_MODE:
        keys.append("shard_mode")
        changes.append({"shard_mode": "auto"})
    return trial.fault(
        fault.code,
        fault.cause,
        message,
        *changes,
        keys=keys,
        axes=fault.axes_to_shrink,
        wanted_axes=wanted_axes,
        paths=fault.paths,
        names=trial.names(array),
    )._replace(bytes_per_device=fault.bytes_per_device)


def _is_in_a_microbatch(trial: Trial, array: Array, dimension: int) -> bool:
    return trial.batch.microbatches > 1 and (array.shape or ())[dimension] == trial.batch.rows


def _where_rows_come_from(trial: Trial, array: Array, dimension: int) -> str:
    batch = trial.batch
    product = f"per_device_batch_size={batch.per_device:g} on {trial.mesh.devices:,} devices"
    if array.path == BATCH and batch.loaded != batch.micro:
        return f"as loaded for {product}"
    if _is_in_a_microbatch(trial, array, dimension):
        return f"{product}, in {batch.microbatches} microbatches"
    return product


def _batches(trial: Trial, array: Array, dimension: int, ways: int) -> list[Changes]:
    if _is_in_a_microbatch(trial, array, dimension):
        return sizes.layer_batches(trial, ways)
    changes = sizes.batches(trial, ways)
    if trial.settings.factor("expansion_factor_real_data"):
        changes.append({"expansion_factor_real_data": -1})
    return changes
