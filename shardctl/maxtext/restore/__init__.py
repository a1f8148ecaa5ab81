"""MaxText's loaders: the trainer's, and from_pretrained, which post-training and decoding use."""

import os
import shlex
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from shardctl.core.diagnostics import COMMAND_LINE, Diagnostic, Origin, ShardctlError
from shardctl.core.dump import Dump
from shardctl.core.framework import Launch
from shardctl.maxtext.config.refusals import needs_to_be_absolute
from shardctl.maxtext.framework import MaxText
from shardctl.maxtext.settings import BOOLEANS, Changes, Settings

if TYPE_CHECKING:
    from shardctl.core.checkpoint import Cause, Checkpoint, Pairing, RestoreRequest

PARAMETERS = "load_parameters_path"
FULL_STATE = "load_full_state_path"

Reload = Callable[[Changes], Launch]  # builds the launch again, with settings on top


class LoadedConfig(NamedTuple):
    """A launch's config as it was loaded, whatever settings a fix has tried on it since."""

    settings: Settings
    is_pretraining: bool
    reload: Reload | None = None
    may_rename: bool = False  # false where MODEL names the model, so that no setting can


class ConfiguredMaxText(MaxText):
    """With a config it is known which checkpoints MaxText would load, and how."""

    has_config = True

    def __init__(self, config: LoadedConfig) -> None:
        self._config = config
        self._settings = config.settings

    def restore_requests(self, given: str | None) -> "list[RestoreRequest]":
        named = self._named(given)
        is_off = BOOLEANS.get(self._settings.path("enable_checkpointing").lower()) is False
        if not self._config.is_pretraining or is_off:
            return named
        return [*self._resume_requests(), *named]

    def _named(self, given: str | None) -> "list[RestoreRequest]":
        settings = self._settings
        is_whole_state = self._config.is_pretraining and bool(settings.path(FULL_STATE))
        key = FULL_STATE if is_whole_state else PARAMETERS
        if given is not None:
            return [_restore_request(given, COMMAND_LINE, is_whole_state)]
        if settings.path(key):
            request = _restore_request(settings.path(key), settings.origin(key), is_whole_state)
            return [request._replace(refusal=self._relative(key))]
        return []

    def _relative(self, key: str) -> Diagnostic | None:
        path = self._settings.path(key)
        if not needs_to_be_absolute(path):
            return None
        if self._settings.path("source_checkpoint_layout") != "orbax":  # it may be a repository
            return None
        whole = shlex.quote(os.path.abspath(os.path.expanduser(path)))
        message = f"Orbax needs an absolute path, and {path} is relative"
        return Diagnostic(message, f"set {key}={whole}")

    def _resume_requests(self) -> "list[RestoreRequest]":
        settings = self._settings
        folder = settings.path("checkpoint_dir") if settings.is_set("checkpoint_dir") else ""
        if not folder and settings.path("run_name") and settings.path("base_output_directory"):
            run = os.path.join(settings.path("base_output_directory"), settings.path("run_name"))
            folder = os.path.join(run, "checkpoints")
        if not folder:
            return []
        at = settings.origin("run_name")
        return [_restore_request(folder, at, is_whole_state=True, is_resume=True)]

    def pair(self, dump: Dump, request: "RestoreRequest", checkpoint: "Checkpoint") -> "Pairing":
        from shardctl.maxtext.restore import pairing

        if self._config.is_pretraining:
            return pairing.pair_for_trainer(dump, request, checkpoint, self._settings)

        # from_pretrained stacks layers as the checkpoint does, unless the command line says how.
        saved = checkpoint.custom.get("scan_layers")
        is_open = isinstance(saved, bool) and not self._settings.is_typed("scan_layers")
        if is_open and saved != self._settings.flag("scan_layers"):
            restacked = self.rebuild({"scan_layers": str(saved).lower()})
            dump = restacked.dump if restacked else dump
        return pairing.pair_for_from_pretrained(dump, checkpoint, self._settings)

    def guess_settings(self, cause: "Cause") -> Mapping[str, str]:
        from shardctl.maxtext.restore import pairing

        return self._settings.fix(pairing.guess_settings(cause)).settings

    def models_like(self, pairing: "Pairing") -> list[Mapping[str, str]]:
        from shardctl.maxtext.restore.pairing import models_like

        return models_like(pairing, self._settings) if self._config.may_rename else []

    def rebuild(self, settings: Mapping[str, str]) -> Launch | None:
        if self._config.reload is None:
            return None
        try:
            return self._config.reload(settings)
        except ShardctlError:
            return None


def _restore_request(
    path: str, at: Origin | None, is_whole_state: bool, is_resume: bool = False
) -> "RestoreRequest":
    from shardctl.core.checkpoint import RestoreRequest  # most launches name no checkpoint

    return RestoreRequest(path, at, is_whole_state, is_resume)
