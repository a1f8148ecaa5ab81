"""The tiles into which a TPU's kernels cut the experts' grouped matmuls."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.step.trial import LANES, Trial

CODE = "experts"
_PADDED_TO = "wi_tile_fwd_batch_seq"  # every product's rows are, whatever its own tile
_TOKAMAX_ROWS = 1024
# Along these a product's operand has a scale for each channel.
_SCALED = ("wi_tile_fwd_mlp_dim", "wo_tile_fwd_embed_dim")


class _Tile(NamedTuple):
    key: str
    length: int
    whole: int  # the dimension that it cuts


def faults(trial: Trial) -> Iterator[Diagnostic]:
    kernel = _kernel(trial)
    if kernel == "tokamax" and trial.dump.topology and trial.dump.topology.chip.name == "v4":
        message = "use_tokamax_gmm has no kernel for a v4"
        yield trial.fault(CODE, "tokamax", message, {"use_tokamax_gmm": False})
    if kernel == "megablox":
        yield from _off_the_lanes(trial)
        yield from _quantized(trial)


def doubts(trial: Trial) -> Iterator[tuple[str, str]]:
    """Tiles that may not divide what they cut. Each with the key to point at."""
    kernel = _kernel(trial)
    if not kernel:
        return
    settings = trial.settings
    padded_to = settings.integer(_PADDED_TO)
    keys = [f"{weight}_tile_{stage}_batch_seq" for weight, stage in _products(trial)]
    for key in keys if kernel == "megablox" else [_PADDED_TO]:
        tile = settings.integer(key) if kernel == "megablox" else _TOKAMAX_ROWS
        if padded_to % tile and _least_rows(trial) % math.lcm(tile, padded_to):
            yield key, f"experts whose rows need not fill tiles of {tile}"
            break
    if kernel == "megablox" and _scales_are_tiled(trial):
        uneven = [tile for tile in _tiles(trial) if tile.whole % tile.length]
        if uneven and not any(tile.key in _SCALED for tile in uneven):
            yield uneven[0].key, "quantized experts whose gradients fill no whole tiles"


def _kernel(trial: Trial) -> str:
    if not (trial.is_on_tpu and trial.arch.experts.number > 1 and trial.expert_path == "sparse"):
        return ""
    if trial.settings.flag("use_tokamax_gmm"):
        return "tokamax"
    return "megablox" if trial.settings.flag("megablox") else ""


def _products(trial: Trial) -> list[tuple[str, str]]:
    """Under LoRA the experts are frozen, and nothing computes their gradient."""
    stages = ["fwd", "dlhs"] if trial.settings.flag("lora.enable_lora") else ["fwd", "dlhs", "drhs"]
    return list(product(("wi", "wo"), stages))


def _least_rows(trial: Trial) -> float:
    """A device's routed tokens are a multiple of this, whichever axes split them."""
    routed = trial.batch.micro * trial.batch.length * trial.arch.experts.per_token
    parts = trial.mesh.devices * trial.batch.microbatches // trial.mesh.ways(["stage", "tensor"])
    return routed / (parts * trial.settings.integer("num_moe_token_chunks"))


def _tiles(trial: Trial) -> list[_Tile]:
    paths = trial.paths("/gathered_wo")
    if not paths:
        return []
    _, width, embed = trial.activations[paths[0]].shard_shape or ()
    tiles = []
    for dimension, whole in (("mlp", width), ("embed", embed)):
        for weight, stage in _products(trial):
            key = f"{weight}_tile_{stage}_{dimension}_dim"
            tiles.append(_Tile(key, trial.settings.integer(key), whole))
    return tiles


def _dividing(tile: _Tile) -> int:
    if tile.whole % LANES:
        return tile.whole
    return math.gcd(tile.whole, math.ceil(tile.length / LANES) * LANES)


def _off_the_lanes(trial: Trial) -> Iterator[Diagnostic]:
    wrong = []
    for tile in _tiles(trial):
        is_doubled = trial.arch.experts.fused and tile.key.startswith("wi") and "mlp" in tile.key
        if tile.length % LANES and tile.length != tile.whole * (2 if is_doubled else 1):
            wrong.append(tile)
    if wrong:
        first = wrong[0]
        message = f"{first.key}={first.length} is no multiple of {LANES}, nor the whole dimension"
        changes = {tile.key: math.ceil(tile.length / LANES) * LANES for tile in wrong}
        yield trial.fault(CODE, "lanes", message, changes)


def _scales_are_tiled(trial: Trial) -> bool:
    """Qwix reaches into megablox only for fp8_full."""
    if trial.settings.flag("use_qwix_quantization"):
        return trial.settings.text("quantization") == "fp8_full"
    return bool(trial.precision)


def _quantized(trial: Trial) -> Iterator[Diagnostic]:
    """Megablox cuts a weight's scales into its tiles, and cannot pad them."""
    if not _scales_are_tiled(trial):
        return
    uneven = [tile for tile in _tiles(trial) if tile.whole % tile.length]
    for tile in uneven:
        if tile.key in _SCALED:
            message = (
                "quantized experts need whole tiles, "
                f"and {tile.key}={tile.length} does not divide {tile.whole}"
            )
            changes = {each.key: _dividing(each) for each in uneven}
            paths = trial.paths("/gathered_wo")[:1]
            yield trial.fault(CODE, "tiles", message, changes, keys=["quantization"], paths=paths)
            return
