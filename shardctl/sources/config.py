"""A MaxText config or preset, built by the built-in families or by the installed MaxText."""

import os

from shardctl.core import optimizers
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.request import Request
from shardctl.io.documents import Table
from shardctl.maxtext import goldens, presets
from shardctl.maxtext.load import Loaded, load_launch, note_other_source
from shardctl.sources.kinds import preset_name
from shardctl.sources.source import Found, Given, Placing

_SIZING_KEYS = ("model_name", "base_emb_dim", "global_parameter_scale")


def read_config(given: Given) -> Found:
    """With no document, the config is MaxText's own base.yml."""
    config = given.documents[0] if given.documents else None
    if given.request.live:
        from shardctl.sources.live import maxtext as live

        dump, framework = live.load(config, given.request)
        return Found(dump, Placing.DONE, framework)

    loaded = load_launch(config, given.request, given.rules)
    is_sized = any(loaded.settings.is_overridden(key) for key in _SIZING_KEYS)
    if config is not None and loaded.launch.dump.model == presets.DEFAULT and not is_sized:
        message = "no model is named, so this is MaxText's default"
        note = Diagnostic.note(message, help="add model_name=NAME")
        loaded = loaded._replace(launch=loaded.launch.noting(note))
    return built_in(loaded, config, given.request)


def built_in(loaded: Loaded, config: Table | None, request: Request) -> Found:
    dump, framework = note_other_source(loaded, config, request)
    return Found(
        dump,
        Placing.DONE,
        framework,
        took_logical_rules=True,
        took_optimizer=request.optimizer in (None, *optimizers.NAMES),
    )


def expand_preset(request: Request) -> Request:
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


def read_preset(given: Given) -> Found:
    request = given.request
    name = preset_name(request.model) or request.model
    found = read_config(given._replace(request=expand_preset(request)))
    if not os.path.exists(request.model):
        return found
    advice = f"for the file or folder, write ./{request.model}"
    note = Diagnostic.note(f"{name} is taken to be the preset", help=advice)
    return found._replace(dump=found.dump.noting(note))


def read_stock_config(given: Given) -> Found:
    """One of MaxText's own that is not on this machine, as a pasted command may name it."""
    return read_config(given._replace(documents=[presets.stock_config(given.request.model)]))


def read_goldens(given: Given) -> Found:
    """The files of MaxText's own dump script."""
    return Found(goldens.read(given.documents), Placing.IF_ASKED)
