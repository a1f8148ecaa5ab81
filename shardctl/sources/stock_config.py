"""One of MaxText's own configs that is not on this machine, as a pasted command may name it."""

from shardctl.maxtext import presets
from shardctl.sources import config
from shardctl.sources.source import Found, Given


def read(given: Given) -> Found:
    return config.read(given._replace(documents=[presets.stock_config(given.request.model)]))
