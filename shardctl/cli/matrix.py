"""What the command line does to the cases of a matrix, in `verify` and in `check`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from shardctl.core.arrays import path_matcher
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.core.wording import listed
from shardctl.sources import matrix
from shardctl.sources.matrix import Case
from shardctl.sources.project import Project


def cases_of(project: Project, options: Request) -> list[Case]:
    return [_with_options(case, options) for case in matrix.cases(project)]


def _with_options(case: Case, options: Request) -> Case:
    """The case with the command line's --python, --verbose and --remote."""
    python = options.python
    if not python:
        python = case.request.python
    elif "/" in python:
        # A case runs in the config's folder, where a relative path would mean another file.
        python = str(Path(python).absolute())
    request = case.request._replace(python=python, verbose=options.verbose, remote=options.remote)
    return case._replace(request=request)


def selector(pattern: str) -> Callable[[str], bool]:
    """Whether `-k PATTERN` selects the case of some name."""
    matches = path_matcher(pattern.lower())
    return lambda name: matches(name.lower())


def nothing_selected(pattern: str, cases: Sequence[Case]) -> ShardctlError:
    names = listed(case.name for case in cases)
    return ShardctlError(f"no case has {pattern!r} in its name", help=f"the cases are {names}")
