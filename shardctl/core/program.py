"""The program that would run a config, and how far shardctl can vouch for it."""

from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.origin import Origin


class Program(NamedTuple):
    name: str  # the release that the answer is about
    unverified: tuple[Diagnostic, ...]  # each says why there is no vouching for this launch
    how_to_measure: str  # what would tell whether its step fits
    has_batch: bool  # a preset or a Hub config with none is no launch yet
    batch_origin: Origin | None = None  # where the user has set it
    faults: tuple[
        Diagnostic, ...
    ] = ()  # of a launch with no train step; else see `Framework.faults`
    is_pasted: bool = False  # then options go before its `--`
