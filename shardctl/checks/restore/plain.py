"""How a checkpoint is restored with no framework: into a tree that must be just like it."""

from collections.abc import Mapping

from shardctl.core.checkpoint import Cause, Checkpoint, Pairing, Wish
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.origin import COMMAND_LINE
from shardctl.core.stored_paths import state_of
from shardctl.core.wording import listed, plural


class PlainLoader:
    """Orbax's standard restore, and AXLearn's, which does not even cast."""

    def wishes(self, given: str | None) -> list[Wish]:
        if given is None:
            return []
        return [Wish(given, COMMAND_LINE, is_whole_state=True)]

    def pair(self, dump: Dump, wish: Wish, checkpoint: Checkpoint) -> Pairing:
        stored = {array.path: array for array in state_of(checkpoint)}
        asked = {_part(path) for path in dump.arrays}
        offered = {path: array for path, array in stored.items() if _part(path) in asked}

        remarks = []
        unasked = list(dict.fromkeys(_part(path) for path in stored if path not in offered))
        if unasked:
            remarks.append(
                f"The model has no {listed(unasked, 'or')}, which is not compared; "
                "Orbax leaves a part out only with partial_restore=True."
            )
        pairing = Pairing(dump.arrays, offered, refuses_others=True, remarks=remarks)
        if checkpoint.format != "AXLearn":
            return pairing

        cast = [
            path
            for path, array in offered.items()
            if array.dtype != dump.arrays.get(path, array).dtype
        ]
        if not cast:
            return pairing
        message = f"the dtypes of {plural(len(cast), 'array')} differ, and AXLearn does not cast"
        advice = f"use {offered[cast[0]].dtype}, or a state builder that converts it"
        return pairing._replace(problems=[Diagnostic(message, advice, tuple(cast))])

    def guess(self, cause: Cause) -> Mapping[str, str]:
        return {}

    def models_like(self, pairing: Pairing) -> list[Mapping[str, str]]:
        return []

    def changed(self, settings: Mapping[str, str]) -> Dump | None:
        return None


def _part(path: str) -> str:
    return path.partition("/")[0]
