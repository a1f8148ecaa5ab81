"""One module for each value of `decoder_block`, holding its record as `FAMILY`."""

import os
from functools import cache
from importlib import import_module

from shardctl.maxtext import keys
from shardctl.maxtext.family import Family


@cache
def names() -> list[str]:
    files = os.listdir(os.path.dirname(__file__))
    modules = [file.removesuffix(".py") for file in files if file.endswith(".py")]
    return sorted(module for module in modules if not module.startswith("_"))


def named(name: str) -> Family:
    """Only the family in use is imported, which keeps start-up short."""
    family: Family = import_module(f"{__name__}.{name}").FAMILY
    return family


@cache
def every_key_read() -> frozenset[str]:
    """The keys that can change an answer."""
    found = {*keys.READ_FOR_ALL, *keys.size_keys()}
    for name in names():
        found |= named(name).reads
    return frozenset(found)
