"""What a restore that goes through does to the arrays, and how much it reads."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.checkpoint import Checkpoint, Pairing
from shardctl.core.dump import Dump, shard_shape
from shardctl.core.mesh import Mesh


class Summary(NamedTuple):
    location: str
    arrays: int
    bytes: int  # as they are stored
    casts: dict[tuple[str, str], int]  # how many go from one dtype to another
    resharded: int
    host_bytes: int | None  # the most that one host can have to read
    remarks: Sequence[str]


def summary_of(pairing: Pairing, checkpoint: Checkpoint, dump: Dump) -> Summary | None:
    pairs = [
        (array, pairing.offered[path])
        for path, array in pairing.wanted.items()
        if path in pairing.offered
    ]
    if not pairs and not pairing.remarks:
        return None
    saved_on = Mesh(dict(checkpoint.mesh))
    casts: Counter[tuple[str, str]] = Counter()
    for wanted, stored in pairs:
        if wanted.shape and wanted.dtype and stored.dtype and wanted.dtype != stored.dtype:
            casts[stored.dtype, wanted.dtype] += 1

    host_bytes = None
    if dump.topology is not None:
        host_bytes = sum(_host_read_bytes(*pair, dump.topology.host_devices) for pair in pairs)
    return Summary(
        location=checkpoint.location,
        arrays=len(pairs),
        bytes=sum(stored.nbytes or 0 for _wanted, stored in pairs),
        casts=dict(casts),
        resharded=sum(_is_resharded(*pair, saved_on) for pair in pairs),
        host_bytes=host_bytes,
        remarks=pairing.remarks,
    )


def _is_resharded(wanted: Array, stored: Array, saved_on: Mesh) -> bool:
    if wanted.shard_shape is None or stored.shape is None:
        return False
    spec = (*(stored.declared or ()), *[()] * len(stored.shape))
    return shard_shape(stored.shape, spec, saved_on) != wanted.shard_shape


def _host_read_bytes(wanted: Array, stored: Array, devices: int) -> int:
    """A shard for each of its devices, or less where those hold the same one."""
    shard = wanted._replace(dtype=stored.dtype).bytes_per_device
    whole = stored.nbytes or 0
    return whole if shard is None else min(shard * devices, whole)
