"""The built-in models, as `shardctl list models` shows them."""

import math
from typing import NamedTuple

from shardctl.io.documents import Table
from shardctl.maxtext import presets
from shardctl.maxtext.config.derive import derive_arch, derive_family
from shardctl.maxtext.family import model_variables
from shardctl.maxtext.settings import Settings


class Entry(NamedTuple):
    name: str
    family: str
    parameters: int
    width: int
    experts: int


def entries() -> list[Entry]:
    return [_entry(name) for name in presets.built_in()]


def _entry(name: str) -> Entry:
    settings = Settings((presets.model(name), Table(name, {"model_name": name})))
    family = derive_family(settings)
    arch = derive_arch(settings, family)
    parameters = 0
    for array in model_variables(family, arch):
        if array.trainable:
            parameters += math.prod(array.shape or ())
    return Entry(name, family.name, parameters, arch.embed, arch.experts.number)
