"""A whole model: the family's stack of layers, and what surrounds it."""

from typing import NamedTuple

from shardctl.core.arrays import Arrays, under
from shardctl.core.request import Job
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks.basic import dense, embedding, norms
from shardctl.maxtext.family import Family
from shardctl.maxtext.settings import Settings


class Model(NamedTuple):
    settings: Settings
    family: Family
    arch: Arch
    job: Job = "train"
    changed: tuple[str, ...] = ()  # the keys that differ from the release's own files


def variables(family: Family, arch: Arch) -> Arrays:
    """Every array of the model, with its full path."""
    yield from under("params/token_embedder", embedding(arch, arch.vocab))
    if arch.positions > 0:
        yield from under("params/decoder/position_embedder", embedding(arch, arch.positions))
    for array in family.stack.arrays(arch, family.layer):
        yield array._replace(path=f"params/decoder/{array.path}", logical=array.logical or None)
    yield from family.final_norm("params/decoder/decoder_norm", arch.embed, arch.dtype)
    if not arch.tied:
        head = "params/decoder/logits_dense"
        yield from dense(head, (arch.embed,), (arch.vocab,), arch.head_names, arch.dtype)
    for number in range(1, arch.predicted_tokens + 1):
        predictor = _token_predictor(family, arch, f"mtp_{number}")
        yield from under(f"params/mtp_block/mtp_layer_{number}", predictor)


def _token_predictor(family: Family, arch: Arch, name: str) -> Arrays:
    yield from norms(
        arch, f"{name}_embedding_norm", f"{name}_hidden_state_norm", f"{name}_final_norm"
    )
    both = (2 * arch.embed,)
    yield from dense(f"{name}_projection", both, (arch.embed,), ("embed", None), arch.dtype)
    yield from under(f"{name}_transformer_layer", family.stack.unit(arch, family.layer))
