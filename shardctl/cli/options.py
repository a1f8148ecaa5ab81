"""The arguments and options that commands share, and the loading of what they name."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardctl.cli import invocation
from shardctl.core.chips import CHIPS
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.framework import Launch
from shardctl.core.request import OPTIONS, Request, flag
from shardctl.core.topology import slices_of
from shardctl.core.wording import listed
from shardctl.maxtext import presets
from shardctl.report import terminal
from shardctl.sources import launches
from shardctl.sources.load import load, runs_code

if TYPE_CHECKING:
    from shardctl.checking import Ignores


CommandFunction = Callable[..., Any]
# An option of one value is parsed as a list, so that a second value can be refused.
_PARSED_AS = {"count": list[int] | None, "seconds": float, "switch": bool}
MODEL_HELP = (
    "A preset, MaxText YAML, launch script or manifest, config.json, dump, array list, "
    "file.py:NAME or axlearn:MODULE:CONFIG."
)
_OVERRIDES = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="MaxText settings, or your function's keyword arguments."
    ),
]

# A fix is pasted after a command's own --mesh, and --job after that of a pasted command.
_REPLACEABLE = ("mesh", "job")
Output = Annotated[
    str | None,
    typer.Option("-o", "--output", metavar="PATH", help="Write here, not to standard output."),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore", metavar="CODE[:PATTERN]", help="Leave out these findings. Repeatable."
    ),
]
CaseFilter = Annotated[
    str,
    typer.Option(
        "-k",
        "--filter",
        metavar="PATTERN",
        help="Check only the cases whose name contains this.",
        show_default=False,
    ),
]
Config = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="FILE", help="Use this file in place of the nearest shardctl.toml."
    ),
]


def _complete_model(incomplete: str) -> list[str]:
    return [name for name in presets.built_in() if name.startswith(incomplete)]


def complete_topology(incomplete: str) -> list[str]:
    names = []
    for chip in CHIPS.values():
        for topology in slices_of(chip):
            if topology.name.startswith(incomplete):
                names.append(topology.name)
    return names


_MODEL = Annotated[
    str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=_complete_model)
]
_OPTIONAL_MODEL = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP, autocompletion=_complete_model)
]


def takes_request(
    *names: str, once: bool = False, needs_model: bool = True, reads_launch: bool = True
) -> Callable[[CommandFunction], CommandFunction]:
    """Turns a function's first parameter, a Request, into arguments and options.

    `names` are the fields of Request that the command takes: all of them by default. A second value
    of an option is refused, except of `--mesh`, so that a fix can be pasted after a command. `once`
    refuses that too.
    Without `needs_model`, a MODEL that is left out is empty in the Request. Without
    `reads_launch`, a launch file is left for the function to read.
    """
    fields = names or ("model", "overrides", *OPTIONS)

    def decorate(function: CommandFunction) -> CommandFunction:
        def command(**given: Any) -> Any:
            values = {name: given.pop(name) for name in fields}
            if not needs_model:
                values["model"] = _optional_model(values["model"])
            request = _request(values, once)
            if reads_launch and needs_model and not once and request.model:
                request = launches.resolve(request)
            with request.environment():
                return function(request, **given)

        # Typer learns a command's arguments and its help from these three.
        parameters = _parameters(function, fields, needs_model)
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = function.__doc__
        return command

    return decorate


def _parameters(
    function: CommandFunction, fields: Sequence[str], needs_model: bool
) -> list[Parameter]:
    """MODEL, the function's own arguments, KEY=VALUE, the shared options, then its own options."""
    _request_parameter, *own = signature(function).parameters.values()
    parameters = []
    if not needs_model:
        parameters.append(_parameter("model", _OPTIONAL_MODEL, default=None))
    elif "model" in fields:
        parameters.append(_parameter("model", _MODEL))
    for parameter in own:
        if parameter.default is Parameter.empty:
            parameters.append(_parameter(parameter.name, parameter.annotation))
    if "overrides" in fields:
        parameters.append(_parameter("overrides", _OVERRIDES, default=None))
    for name in OPTIONS:
        if name in fields:
            parameters.append(_parameter(name, _annotation(name), Request._field_defaults[name]))
    for parameter in own:
        if parameter.default is not Parameter.empty:
            parameters.append(_parameter(parameter.name, parameter.annotation, parameter.default))
    return parameters


def _annotation(name: str) -> Any:
    option = OPTIONS[name]
    declared = typer.Option(
        *filter(None, [option.short_flag, flag(name)]),
        metavar=option.metavar,
        help=option.help,
        show_default=False,
        min=0 if option.kind == "seconds" else None,
        autocompletion=complete_topology if name == "topology" else None,
    )
    return Annotated[_PARSED_AS.get(option.kind, list[str] | None), declared]


def _parameter(name: str, annotation: Any, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _optional_model(model: str | None) -> str:
    if model == "":  # a script's unset variable must not pass for no MODEL
        raise ShardctlError("MODEL is empty", help="name a model, or leave the argument out")
    return model or ""


def _request(values: dict[str, Any], once: bool) -> Request:
    # Not every command takes a model.
    fields: dict[str, Any] = {"model": "", "command": invocation.pasted_command()}
    fields["pasted"] = invocation.launcher_words()
    for name, value in values.items():
        if name == "overrides":
            fields[name] = tuple(value or ())
        elif isinstance(value, list):
            fields[name] = _single_value(name, value, once)
        else:
            fields[name] = value
    return Request(**fields)


def _single_value(name: str, values: list[Any], once: bool) -> Any:
    if not values:
        return None
    is_replaceable = name in _REPLACEABLE and not once
    if len(set(values)) > 1 and not is_replaceable:
        advice = "keep one; a [[matrix]] in shardctl.toml checks several"
        if once:
            example = f'shardctl diff "MODEL {flag(name)} A" "MODEL {flag(name)} B"'
            advice = f"keep one; to compare two, quote each side: {example}"
        raise ShardctlError(f"{flag(name)} is given more than once: {listed(values)}", help=advice)
    return values[-1]


def loading_spinner(request: Request) -> AbstractContextManager[object]:
    """A spinner, for a model that runs code or a checkpoint that may be far away."""
    if runs_code(request):
        # With --verbose the code's own output is on the terminal, and a spinner would garble it.
        return terminal.spinner(f"Running {request.model}", wanted=not request.verbose)
    is_slow = request.remote or request.restore is not None
    return terminal.spinner("Reading the checkpoint", wanted=is_slow)


def load_interactively(request: Request) -> Launch:
    """Loads a model, and shows its notes."""
    with loading_spinner(request):
        launch = load(request)
    terminal.show_notes(launch.dump.notes)
    return launch


def read_ignores(ignore: Sequence[str] | None, config: str | None) -> "Ignores":
    """Gather what `--ignore` and the nearest shardctl.toml leave out."""
    from shardctl.checking import Ignores  # `dump` needs neither of these
    from shardctl.sources.project import find_project

    entries = [entry for text in ignore or () for entry in text.split(",")]
    return Ignores(entries, find_project(config))
