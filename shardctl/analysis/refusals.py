"""A config that cannot be loaded hides the faults of its launch. This looks past the refusal."""

import shlex
from collections.abc import Mapping

from shardctl.analysis.checks import launch_errors, run_checks
from shardctl.analysis.fix import Fix
from shardctl.analysis.subject import Subject
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.sources.load import load

_MOST_ROUNDS = 3  # one refusal can hide another
_MESH = ShardctlError.MESH


def with_all_faults(error: ShardctlError, request: Request, must_fit: bool) -> ShardctlError:
    """The error with a fix that launches and fits, and with the faults that it was hiding."""
    refusals = [error, *error.others]
    loaded = _load_past(refusals, request)
    if loaded is None:
        return error
    dump, settings = loaded

    subject = Subject(dump, must_fit=must_fit)
    launching = subject.completed(Fix())
    if launching is None:
        return error
    fix = subject.with_room(launching)
    words = _spelt(fix or launching, settings, dump)
    advice = f"use {words}" if fix else f"{words} clears this, but then the step does not fit"

    codes = {finding.code for finding in launch_errors(dump)} - {"exceeds-memory"}
    for finding in run_checks(dump, codes):
        if finding.severity == "error":
            at = finding.origins[0] if finding.origins else None
            refusals.append(ShardctlError(f"after that, {finding.message}", at=at))
    for refusal in refusals:
        refusal.help = f"{refusal.help}: {advice}".removeprefix(": ")
    error.others = tuple(refusals[1:])
    return error


def _spelt(fix: Fix, settings: Mapping[str, str], dump: Dump) -> str:
    """The settings that got past the refusals, and then the fix. The last value of a key counts."""
    words = {key: f"{key}={shlex.quote(value)}" for key, value in settings.items()}
    if _MESH in words:
        fix = fix._replace(mesh=fix.mesh or dump.mesh)
    words.pop(_MESH, None)
    more = fix.arguments(dump)
    for word in shlex.split(more):
        words.pop(word.partition("=")[0], None)
    return " ".join([*words.values(), more]).strip()


def _load_past(
    refusals: list[ShardctlError], request: Request
) -> tuple[Dump, Mapping[str, str]] | None:
    """Adds the refusals that it meets on the way to the list."""
    settings: dict[str, str] = {}
    latest = list(refusals)
    hidden: list[ShardctlError] = []
    for _ in range(_MOST_ROUNDS):
        if not all(refusal.guess for refusal in latest):
            return None
        for refusal in latest:
            settings |= refusal.guess
        words = [f"{key}={value}" for key, value in settings.items() if key != _MESH]
        mesh = settings.get(_MESH, request.mesh)
        try:
            dump = load(request._replace(overrides=(*request.overrides, *words), mesh=mesh))
        except ShardctlError as error:
            latest = [error, *error.others]
            hidden += latest
            continue
        refusals += hidden
        return dump, settings
    return None
