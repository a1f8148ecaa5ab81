"""The batch size against vocabulary tiles, ramp-up and the TPU's attention kernel."""

import math
from collections.abc import Iterator

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.mesh import divisors
from shardctl.core.step import BATCH
from shardctl.core.wording import plural
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.trial import Changes, Trial

CODE = "batch-size"
_SIZE = "per_device_batch_size"


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from _vocabulary_tiles(trial)
    yield from _ramp_up(trial)
    yield from _splash_batch(trial)


def _vocabulary_tiles(trial: Trial) -> Iterator[Diagnostic]:
    """MaxText does this sum in floating point, and with one tile too."""
    batch = trial.batch
    tiles = trial.settings.integer("num_vocab_tiling")
    tokens = batch.per_device * batch.length
    if tokens % tiles == 0:
        return
    product = f"{_SIZE} × max_target_length is {batch.per_device:g} × {batch.length} = {tokens:g}"
    changes: list[Changes] = []
    if tokens.is_integer():
        message = f"{product}, which does not divide into {tiles} vocabulary tiles"
        counts = divisors(int(tokens))
        more = [count for count in counts if tiles < count <= 2 * tiles]
        fewer = [count for count in counts if count < tiles]
        changes += [{"num_vocab_tiling": count} for count in (*more[:1], fewer[-1])]
    else:
        message = f"{product}, and MaxText needs a whole number of tokens per device"
        changes += sizes.layer_batches(trial, trial.ways("activation_batch"))
        changes.append({_SIZE: math.ceil(batch.per_device)})
    keys = [_SIZE, "max_target_length", "num_vocab_tiling"]
    yield trial.fault(CODE, "vocabulary tiles", message, *changes, keys=keys, paths=(BATCH,))


def _ramp_up(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    if not settings.flag("enable_rampup_batch_size"):
        return
    end = trial.batch.per_device
    start = settings.number(f"{_SIZE}_start")
    increment = settings.number(f"{_SIZE}_increment")
    changes: list[Changes] = []
    if end <= start:
        message = f"the ramp-up starts at a batch of {start:g}, which is not below its end, {end:g}"
    elif (end - start) % increment:
        message = f"the ramp-up cannot go from {start:g} to {end:g} in steps of {increment:g}"
        steps = [step for step in (1, end - start) if (end - start) % step == 0]
        changes.append({f"{_SIZE}_increment": steps[0]})
    else:
        return
    changes.append({"enable_rampup_batch_size": False})
    yield trial.fault(CODE, "ramp-up", message, *changes, keys=[_SIZE, f"{_SIZE}_start"])


def _splash_batch(trial: Trial) -> Iterator[Diagnostic]:
    """MaxText asserts this of these two axes, whatever the rules say."""
    queries = trial.paths("splash/query")
    axes = trial.mesh.splitting(["data", "fsdp"])
    ways = trial.mesh.ways(axes)
    rows = trial.batch.rows
    if not queries or rows % ways == 0:
        return
    by_rules = trial.splits(trial.activations[queries[0]])[0]
    if rows % trial.mesh.ways(by_rules):
        return  # that the query does not divide says it all
    message = (
        f"flash attention needs a multiple of {ways} sequences for {trial.spell(axes)}, "
        f"and a layer sees {plural(rows, 'sequence')}"
    )
    changes = sizes.layer_batches(trial, ways)
    yield trial.fault(
        CODE, "splash batch", message, *changes, axes=axes, wanted_axes=("tensor",), paths=queries
    )
