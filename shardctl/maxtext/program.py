"""Which MaxText a config is for, and whether shardctl can vouch for its launch."""

from collections.abc import Iterator

from shardctl.core.diagnostics import Diagnostic, Origin
from shardctl.core.dump import Dump, Program
from shardctl.core.request import Job, Request
from shardctl.core.wording import listed
from shardctl.io.documents import Table
from shardctl.maxtext import checkouts, jobs, keys
from shardctl.maxtext.history import Version
from shardctl.maxtext.settings import Settings

NAME = f"MaxText {keys.RELEASE}"

_COMPILE = "`shardctl trace` compiles its step"
_PEAK = "`shardctl trace` has the compiler's own peak"
_ONLY_A_RUN = "only a run can tell, such as one with steps=1"


def how_to_verify(job: Job, request: Request) -> str:
    if not jobs.TRAITS[job].is_pre_training:
        return _ONLY_A_RUN
    if request.live:
        return f"--live has had your MaxText build the state; {_COMPILE}"
    return f"--live has your MaxText build its config and state, and {_COMPILE}"


def program_of(config: Table | None, request: Request, settings: Settings, job: Job) -> Program:
    """With nothing against it yet."""
    is_a_launch = config is not None or request.command is not None
    key = "per_device_batch_size"
    has_batch = is_a_launch or settings.is_set(key)
    origin = settings.origin(key) if settings.is_overridden(key) else None
    how_to_measure = _PEAK if jobs.TRAITS[job].is_pre_training else _ONLY_A_RUN
    return Program(NAME, (), how_to_measure, has_batch, origin, is_pasted=bool(request.command))


def doubting(dump: Dump, *notes: Diagnostic) -> Dump:
    assert dump.program is not None
    program = dump.program._replace(unverified=dump.program.unverified + notes)
    return dump._replace(program=program)


def other_source(config: Table | None, request: Request, advice: str) -> Iterator[Diagnostic]:
    other = checkouts.other_maxtext(config.file if config else None, request)
    if other is None:
        return
    at = Origin.in_source(str(other.folder), None)
    if other.version not in (None, keys.RELEASE):
        message = f"the MaxText at hand is {other.version}, and shardctl knows {keys.RELEASE}"
    else:
        files = listed(other.edited, most=2)
        message = f"the MaxText at hand differs from release {keys.RELEASE} in {files}"
    yield Diagnostic.note(message, at, advice)


def other_config(
    settings: Settings, version: Version, job: Job, advice: str
) -> Iterator[Diagnostic]:
    """A config of another date, or with keys that the release would refuse."""
    if not version.is_current:
        yield Diagnostic.warning(
            f"this launch is for {version}, and shardctl knows {keys.RELEASE}", help=advice
        )
        return
    accepted = keys.ACCEPTED | keys.OF_RL if job == "rl" else keys.ACCEPTED
    for layer in settings.layers[: settings.files]:
        unknown = [key for key in layer if key.partition(".")[0] not in accepted]
        if unknown:
            message = f"{NAME} has no {listed(unknown, 'or', 3)}, so this config is for another"
            yield Diagnostic.warning(message, layer.origin(unknown[0]), advice)
            return


def other_command(request: Request) -> Iterator[Diagnostic]:
    """Where what was checked may not be what the pasted command runs."""
    if request.command is None:
        return
    if request.command.redirections:
        words = listed(request.command.redirections)
        message = f"shardctl does not follow {words}, which may change the code or the devices"
        advice = "run shardctl in the launch's folder, name its devices with -t, and leave that out"
        yield Diagnostic.warning(message, help=advice)
    options = [name for name in ("optimizer", "accumulate", "rules") if getattr(request, name)]
    if options:
        flags = listed(f"--{name}" for name in options)
        message = f"the verdict is about a launch with {flags}, which the command does not have"
        yield Diagnostic.warning(message, help="put MaxText's own settings into the command")
