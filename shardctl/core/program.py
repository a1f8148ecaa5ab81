"""The program that would run a config, and how far shardctl can vouch for it."""

from typing import NamedTuple

from shardctl.core.errors import Note
from shardctl.core.origin import Origin
from shardctl.core.step import Fault


class Program(NamedTuple):
    name: str  # the release that the answer is about
    unverified: tuple[Note, ...]  # each says why there is no vouching for this launch
    how_to_measure: str  # what would tell whether its step fits
    has_batch: bool  # a preset or a Hub config with none is no launch yet
    batch_origin: Origin | None = None  # where the user has set it
    faults: tuple[Fault, ...] = ()  # of a launch with no train step; a `Step` reports its own
