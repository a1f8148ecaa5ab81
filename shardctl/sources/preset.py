"""One of MaxText's models, by its name."""

import os

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.maxtext import presets
from shardctl.sources import config
from shardctl.sources.kinds import preset_name
from shardctl.sources.source import Found, Given


def as_settings(request: Request) -> Request:
    """With the preset's name as MaxText takes it."""
    name = preset_name(request.model) or request.model
    if name == presets.DEFAULT:
        return request
    setting = f"model_name={name}"
    for word in request.overrides:
        if word.startswith("model_name=") and word != setting:
            message = f"both {name} and {word} name the model"
            raise ShardctlError(message, help="keep one of them")
    return request._replace(overrides=(setting, *request.overrides))


def read(given: Given) -> Found:
    request = given.request
    name = preset_name(request.model) or request.model
    found = config.read(given._replace(request=as_settings(request)))
    if not os.path.exists(request.model):
        return found
    advice = f"for the file or folder, write ./{request.model}"
    note = Diagnostic.note(f"{name} is taken to be the preset", help=advice)
    return found._replace(dump=found.dump.noting(note))
