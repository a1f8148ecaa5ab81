"""A MaxText config, built by the built-in families or by the installed MaxText."""

from shardctl.core import optimizers
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.request import Request
from shardctl.io.documents import Table
from shardctl.maxtext import presets
from shardctl.maxtext.launch import Launch, load_launch, with_other_source
from shardctl.sources.source import Found, Given, Placing

_SIZING_KEYS = ("model_name", "base_emb_dim", "global_parameter_scale")


def read(given: Given) -> Found:
    """With no document, the config is MaxText's own base.yml."""
    config = given.documents[0] if given.documents else None
    if given.request.live:
        from shardctl.sources.live import maxtext

        return Found(maxtext.load(config, given.request), Placing.DONE)

    launch = load_launch(config, given.request, given.rules)
    is_sized = any(launch.settings.is_overridden(key) for key in _SIZING_KEYS)
    if config is not None and launch.dump.model == presets.DEFAULT and not is_sized:
        message = "no model is named, so this is MaxText's default"
        note = Diagnostic.note(message, help="add model_name=NAME")
        launch = launch._replace(dump=launch.dump.noting(note))
    return built_in(launch, config, given.request)


def built_in(launch: Launch, config: Table | None, request: Request) -> Found:
    return Found(
        with_other_source(launch, config, request).dump,
        Placing.DONE,
        took_logical_rules=True,
        took_optimizer=request.optimizer in (None, *optimizers.NAMES),
    )
