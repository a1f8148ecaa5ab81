"""GLM-5: DeepSeek's layers, some of which may share an indexer."""

from collections.abc import Iterator

from shardctl.core.diagnostics import ShardctlError
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.families import deepseek
from shardctl.maxtext.family import EXPERTS, LATENT_ATTENTION, Family
from shardctl.maxtext.settings import Settings

_INDEX_SHARING = {"use_index_share", "index_share_pattern", "prune_shared_indexers"}


def _adjust(arch: Arch, settings: Settings) -> Arch:
    if arch.latent is None or arch.latent.indexer is None or not _prunes_indexers(arch, settings):
        return arch
    indexer = arch.latent.indexer._replace(cycle=_own_indexers(settings))
    return arch._replace(latent=arch.latent._replace(indexer=indexer))


def _prunes_indexers(arch: Arch, settings: Settings) -> bool:
    """A scan needs the same arrays in every layer."""
    if arch.scan or not settings.flag("use_index_share"):
        return False
    if settings.value("prune_shared_indexers") is None:
        return True
    return settings.flag("prune_shared_indexers")


def _own_indexers(settings: Settings) -> tuple[bool, ...]:
    """In the pattern F is a layer with a full indexer, and S one that shares the last."""
    key = "index_share_pattern"
    pattern = "".join(settings.text(key).upper().replace(",", " ").split())
    if not pattern.startswith("F") or not set(pattern) <= {"F", "S"}:
        raise settings.bad_value(key, f"{key} must be F and S only, and start with F")
    return tuple(letter == "F" for letter in pattern)


def _problems(arch: Arch, settings: Settings) -> Iterator[ShardctlError]:
    if not settings.flag("use_index_share"):
        return
    length = len(_own_indexers(settings))
    if arch.layers % length:
        key = "index_share_pattern"
        message = f"{key} has {length} letters, which do not divide {arch.layers} layers"
        yield settings.error(key, message, "write one letter for each layer")


FAMILY = Family(
    name="glm5",
    layer=deepseek.layer,
    stack=deepseek.DenseLayersFirst(),
    reads=LATENT_ATTENTION | EXPERTS | _INDEX_SHARING,
    takes_soft_cap=True,
    adjust=_adjust,
    problems=_problems,
    needs_expert_width=True,
    takes_explicit_mode=False,
    router_bias_is_a_buffer=True,
)
