"""What goes wrong where arrays do not pair up, and the settings that put it right."""

import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardctl.analysis.restore import causes
from shardctl.analysis.restore.causes import Mismatch
from shardctl.core.checkpoint import Cause, Checkpoint, Loader, Pairing, Problem, Wish

_MOST_ROUNDS = 4  # one difference can hide another
_WITHOUT_A_SETTING = {
    "stacked": "stack the layers in the model too, or convert the checkpoint",
    "unstacked": "keep the layers apart in the model too, or convert the checkpoint",
}
_OTHERWISE = "restore a checkpoint of this model, or convert this one"


class Attempt(NamedTuple):
    loader: Loader
    wish: Wish
    checkpoint: Checkpoint


def of(pairing: Pairing, attempt: Attempt) -> list[Problem]:
    """What would stop the restore, or else what it would get wrong in silence."""
    fatal = [problem for problem in pairing.problems if problem.is_fatal]
    fatal_causes = list(_fatal_causes(pairing))
    if fatal or fatal_causes:
        settings = _settings_that_agree(pairing, attempt) if fatal_causes else {}
        return [*_as_problems(fatal_causes, True, settings), *fatal]

    silent = list(_silent_causes(pairing))
    settings = _settings_that_agree(pairing, attempt) if silent else {}
    return [*_as_problems(silent, False, settings), *pairing.problems]


def _fatal_causes(pairing: Pairing) -> Iterator[Cause]:
    whole = causes.mismatch_of(pairing)
    fatal = Mismatch(
        missing=[array for array in whole.missing if array.path not in pairing.optional],
        extra=whole.extra,
        reshaped=[pair for pair in whole.reshaped if pairing.stretch(*pair) == "refused"],
    )
    for cause in causes.of(fatal, pairing):
        is_only_extra = all(
            path in pairing.offered and path not in pairing.wanted for path in cause.paths
        )
        if pairing.refuses_others or not is_only_extra:
            yield cause


def _silent_causes(pairing: Pairing) -> Iterator[Cause]:
    mismatch = causes.mismatch_of(pairing)
    repeated = [pair for pair in mismatch.reshaped if pairing.stretch(*pair) == "repeats"]
    for cause in causes.of_shapes(repeated):
        yield _with_effect(cause, "so the loader repeats what is stored to fill it")
    for cause in causes.of_absence(mismatch.missing, pairing, "missing"):
        yield _with_effect(cause, "so the run starts that afresh")
    for cause in causes.of_absence(mismatch.extra, pairing, "extra"):
        yield _with_effect(cause, "so the rest is dropped" if cause.stored else "so it is dropped")


def _with_effect(cause: Cause, effect: str) -> Cause:
    return cause._replace(message=f"{cause.message}, {effect}")


def _as_problems(
    found: list[Cause], is_fatal: bool, settings: Mapping[str, str]
) -> Iterator[Problem]:
    for cause in found:
        advice = _WITHOUT_A_SETTING.get(cause.kind, _OTHERWISE)
        if settings:
            words = " ".join(f"{key}={shlex.quote(value)}" for key, value in settings.items())
            advice = f"set {words}"
        elif not is_fatal:
            advice = "if that is meant, ignore restore-partial"
        yield Problem(is_fatal, cause.message, advice, cause.paths)


def _settings_that_agree(pairing: Pairing, attempt: Attempt) -> Mapping[str, str]:
    """Guesses are tried, and given only if every array then pairs up."""
    for model in attempt.loader.models_like(pairing):
        dump = attempt.loader.changed(model)
        if dump and dump.loader:
            paired = dump.loader.pair(dump, attempt.wish, attempt.checkpoint)
            if not any(causes.mismatch_of(paired)) and not paired.problems:
                return model

    settings: dict[str, str] = {}
    for _ in range(_MOST_ROUNDS):
        guessed = dict(settings)
        for cause in causes.of(causes.mismatch_of(pairing), pairing):
            guessed |= attempt.loader.guess(cause)
        dump = attempt.loader.changed(guessed) if guessed != settings else None
        if dump is None or dump.loader is None:
            return {}
        settings = guessed
        pairing = dump.loader.pair(dump, attempt.wish, attempt.checkpoint)
        if not any(causes.mismatch_of(pairing)) and not pairing.problems:
            return settings
    return {}
