"""Gemma 3: cycles of five local layers and a global one, all with the same arrays."""

from shardctl.maxtext.arch import Arch
from shardctl.maxtext.families import gemma
from shardctl.maxtext.family import GROUPED_ATTENTION, POST_NORMS, Family
from shardctl.maxtext.settings import Settings
from shardctl.maxtext.stacks import FixedCycles

CYCLE = 6


def force_qk_norm(arch: Arch, settings: Settings) -> Arch:
    """Queries and keys are normalized whatever use_qk_norm says."""
    return arch._replace(attention=arch.attention._replace(qk_norm="head"))


FAMILY = Family(
    name="gemma3",
    layer=gemma.layer,
    stack=FixedCycles(CYCLE),
    reads=GROUPED_ATTENTION | POST_NORMS | {"use_qk_norm"},
    takes_soft_cap=True,
    adjust=force_qk_norm,
    takes_muon=True,
    window="sliding",
    is_calibrated=True,
    wide_adapters="run",
)
