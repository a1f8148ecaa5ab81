"""Writes the pages that come from the code: the commands, the checks, and the README's picture."""

import io
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from shardctl.checks import CHECKS
from shardctl.cli.main import application
from shardctl.core.request import OPTIONS

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = "<!-- Written by `make docs`. -->\n"
EXAMPLES_HEADING = "\b\nExamples:\n"  # in a command's help

COMMANDS_INTRODUCTION = """\
# Commands: every option

Exit status: **0** fine, **1** differences or findings, **2** could not run.
Results go to standard output; warnings, progress and errors to standard error.
`shardctl --install-completion` sets up your shell.

## Shared arguments
"""

CHECKS_INTRODUCTION = """\
# Checks: every finding

Each finding gives the numbers, the cost per device, the file and line, and a fix. Arrays with one
cause are one finding, and a finding that follows from another gives that one's fix.
[MaxText](maxtext.md#what-is-unverified) says what `check` vouches for, and how fixes are found.
`check` exits 1 on an error, or on a warning with `--fail-on warning`.

To ignore findings, give `--ignore CODE` or `--ignore CODE:PATTERN`, \
or list them in `shardctl.toml`.
A pattern is found anywhere in a path, `*` matches anything, \
and a parameter's optimizer slots go with it.

```toml
ignore = ["slow-axis", "replicated:token_embedder", "*:vision_encoder/"]
```"""

PICTURE_COLUMNS = 80
BLACK = (0, 0, 0)
RED = (255, 123, 114)
GREEN = (86, 211, 100)
YELLOW = (227, 179, 65)
THEME = TerminalTheme(
    background=(22, 27, 34),
    foreground=(230, 237, 243),
    normal=[BLACK, RED, GREEN, YELLOW] * 2,  # a theme needs eight
)
PICTURED = "show llama3.1-70b -t v5p-128 --mesh fsdp=-1,tensor=4"
SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: Menlo, "DejaVu Sans Mono", Consolas, monospace; \
font-size: {char_height}px; }}
.{unique_id}-title {{ font: bold 18px sans-serif; }}
{styles}
</style>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">\
<g class="{unique_id}-matrix">{matrix}</g></g>
<defs>{lines}</defs>
</svg>
"""


def commands() -> str:
    group = typer.main.get_command(application())
    context = typer.Context(group)
    shared_names = {"model", "overrides", *OPTIONS}
    dump_parameters = group.commands["dump"].params
    shared = [parameter for parameter in dump_parameters if parameter.name in shared_names]

    lines = [GENERATED, COMMANDS_INTRODUCTION, *option_table(shared, context)]
    for name, command in group.commands.items():
        lines += ["", f"## {name}", ""]
        lines += description(command)
        lines += arguments(command, shared, context)
    return "\n".join(lines).rstrip() + "\n"


def description(command: Any) -> list[str]:
    text, _, examples = command.help.partition(EXAMPLES_HEADING)
    example_lines = [line.strip() for line in examples.splitlines()]
    return [text.strip(), "", "```text", *example_lines, "```", ""]


def arguments(command: Any, shared: list[Any], context: typer.Context) -> list[str]:
    """A line that names the shared arguments which a command takes, and a table of its own."""
    shared_names = {parameter.name for parameter in shared}
    taken = [parameter for parameter in command.params if parameter.name in shared_names]
    own = [parameter for parameter in command.params if parameter.name not in shared_names]

    lines = []
    if len(taken) == len(shared):
        lines += ["Shared arguments: all.", ""]
    elif taken:
        names = ", ".join(f"`{short_name(parameter)}`" for parameter in taken)
        lines += [f"Shared arguments: {names}.", ""]
    if own:
        lines += option_table(own, context)
    return lines


def short_name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar
    return parameter.opts[-1]


def option_table(parameters: list[Any], context: typer.Context) -> list[str]:
    rows = ["| | |", "|---|---|"]
    for parameter in parameters:
        spelling, meaning = parameter.get_help_record(context)
        rows.append(f"| `{in_a_cell(spelling)}` | {in_a_cell(meaning)} |")
    return rows


def in_a_cell(text: str) -> str:
    return text.replace("|", "\\|")


def checks() -> str:
    sections = {"check": [], "trace": []}
    for check in CHECKS.values():
        command = "trace" if check.run is None else "check"
        sections[command] += ["", f"### `{check.code}` ({check.severity})", "", check.doc]

    lines = [GENERATED, CHECKS_INTRODUCTION]
    for command, section in sections.items():
        lines += ["", f"## Findings of `{command}`", *section]
    return "\n".join(lines) + "\n"


def picture() -> str:
    variables = os.environ | {
        "COLUMNS": str(PICTURE_COLUMNS),
        "FORCE_COLOR": "1",
        "NO_COLOR": "",
        "COLORTERM": "truecolor",
        "TERM": "xterm-256color",
    }
    command = [sys.executable, "-m", "shardctl", *PICTURED.split()]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    console = Console(
        record=True, width=PICTURE_COLUMNS, file=io.StringIO(), color_system="truecolor"
    )
    console.print(Text.from_ansi(done.stdout.rstrip()), crop=False)
    return console.export_svg(
        title=f"shardctl {PICTURED}", theme=THEME, code_format=SVG, unique_id="show"
    )


PAGES = {"commands.md": commands, "checks.md": checks, "show.svg": picture}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (DOCS / name).write_text(make())
