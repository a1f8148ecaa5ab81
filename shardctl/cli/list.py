from enum import StrEnum
from typing import Annotated

import typer

from shardctl.maxtext import catalog, presets
from shardctl.report import lists, terminal


class Subject(StrEnum):
    models = "models"
    topologies = "topologies"
    checks = "checks"


def command(
    what: Annotated[
        Subject, typer.Argument(metavar="models|topologies|checks", help="What to list.")
    ],
) -> None:
    """List the presets, the topologies or the checks.

    \b
    Examples:
      shardctl list models
      shardctl list topologies
    """
    columns = terminal.columns()
    if what == "models":
        terminal.show(lists.models(catalog.entries(), presets.live_only(), columns))
    elif what == "topologies":
        terminal.show(lists.topologies(columns))
    else:
        terminal.show(lists.checks(columns))
