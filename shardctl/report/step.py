"""How reports speak of the step's arrays: the batch and the activations."""

from collections import Counter

from shardctl.core.arrays import Array, Role
from shardctl.core.dump import Dump
from shardctl.core.step import BATCH
from shardctl.core.wording import plural
from shardctl.report import notation
from shardctl.report.spans import Line, dim, line

SIZES_CAVEAT = (
    "Sizes are for one layer of each kind, and their sum is no peak of memory. "
    "`shardctl plan` estimates the peak."
)


def batch_size(batch: Array) -> str:
    if batch.shape is None or len(batch.shape) != 2:
        return notation.shape(batch.shape)
    sequences, length = batch.shape
    return f"{plural(sequences, 'sequence')} of {plural(length, 'token')}"


def main_dtype(dump: Dump) -> str | None:
    """The commonest dtype among the activations."""
    counts: Counter[str | None] = Counter()
    for array in (dump.activations or {}).values():
        if array.role is Role.ACTIVATION:
            counts[array.dtype] += 1
    return max(counts, key=lambda dtype: counts[dtype], default=None)


def batch_line(dump: Dump) -> Line:
    """The batch over all devices, and the dtype of the activations."""
    activations = dump.activations or {}
    said = [dim("not given")]
    if BATCH in activations:
        said = line(batch_size(activations[BATCH]))
    dtype = main_dtype(dump)
    if dtype:
        said += line(notation.DOT, f"activations in {dtype}")
    return said
