"""What goes wrong where arrays do not pair up, and the settings that put it right."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from shardctl.checks.fix import FixSearch, setting_arguments
from shardctl.checks.restore import causes
from shardctl.checks.restore.causes import Mismatch
from shardctl.core.checkpoint import Cause, Checkpoint, Pairing, RestoreRequest
from shardctl.core.diagnostics import Diagnostic, Fix, Severity
from shardctl.core.framework import Framework

_WITHOUT_A_SETTING = {
    "stacked": "stack the layers in the model too, or convert the checkpoint",
    "unstacked": "keep the layers apart in the model too, or convert the checkpoint",
}
_OTHERWISE = "restore a checkpoint of this model, or convert this one"


class Attempt(NamedTuple):
    framework: Framework
    asked: RestoreRequest
    checkpoint: Checkpoint


def of(pairing: Pairing, attempt: Attempt) -> list[Diagnostic]:
    """What would stop the restore, or else what it would get wrong in silence."""
    fatal = [problem for problem in pairing.problems if problem.severity == "error"]
    fatal_causes = list(_fatal_causes(pairing))
    if fatal or fatal_causes:
        fix = _fix_that_pairs_up(pairing, attempt) if fatal_causes else None
        return [*(_diagnostic(cause, "error", fix) for cause in fatal_causes), *fatal]

    silent = list(_silent_causes(pairing))
    fix = _fix_that_pairs_up(pairing, attempt) if silent else None
    return [*(_diagnostic(cause, "warning", fix) for cause in silent), *pairing.problems]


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


def _diagnostic(cause: Cause, severity: Severity, fix: Fix | None) -> Diagnostic:
    advice = _WITHOUT_A_SETTING.get(cause.kind, _OTHERWISE)
    if fix:
        advice = f"set {setting_arguments(fix)}"
    elif severity == "warning":
        advice = "if that is meant, ignore restore-partial"
    fixes = (fix,) if fix else ()
    return Diagnostic(cause.message, advice, cause.paths, severity=severity, fixes=fixes)


def _fix_that_pairs_up(pairing: Pairing, attempt: Attempt) -> Fix | None:
    """Another model whose checkpoint this is, or else the settings that differ."""

    def diagnose(fix: Fix) -> list[Diagnostic]:
        if not fix.settings:
            return _mismatches(pairing, attempt.framework)
        launch = attempt.framework.rebuild(fix.settings)
        if launch is None:
            return [Diagnostic("the launch cannot be built so")]
        paired = launch.framework.pair(launch.dump, attempt.asked, attempt.checkpoint)
        return _mismatches(paired, attempt.framework)

    search = FixSearch(diagnose)
    for model in attempt.framework.models_like(pairing):
        if not search.faults(Fix(model)):
            return Fix(model)
    return search.complete(Fix())


def _mismatches(pairing: Pairing, framework: Framework) -> list[Diagnostic]:
    """One diagnostic for all, since the guess for one cause often clears the others."""
    mismatch = causes.mismatch_of(pairing)
    if not any(mismatch):
        return list(pairing.problems)
    found = list(causes.of(mismatch, pairing))
    guess = reduce(Fix.then, (Fix(framework.guess_settings(cause)) for cause in found), Fix())
    message = "; ".join(cause.message for cause in found)
    return [Diagnostic(message, cause=message, fixes=(guess,) if guess.settings else ())]
