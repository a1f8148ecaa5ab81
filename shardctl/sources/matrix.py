"""The cases of a project: each model of each [[matrix]], on each of its topologies."""

import contextlib
import itertools
import os
import re
import shlex
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardctl.core import limits, secrets
from shardctl.core.arrays import path_matcher
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.request import OPTIONS, Argument, Request
from shardctl.core.topology import parse_topology
from shardctl.core.wording import listed
from shardctl.io import fields
from shardctl.sources import launches
from shardctl.sources.project import Project

# A matrix has lists of topologies and slices, and the other two say nothing of a snapshot.
_NOT_SINGLE_KEYS = ("topology", "slices", "device_memory", "verbose")
_OPTIONS = {name: option for name, option in OPTIONS.items() if name not in _NOT_SINGLE_KEYS}
_KEYS = ["name", "models", "topologies", "slices", "set", *_OPTIONS]
_HEADER = r"\s*\[\[[\w.]*matrix\]\]"  # [[matrix]] or [[tool.shardctl.matrix]]
_UNSAFE_IN_A_FILE_NAME = r"[^\w.=,+-]+"
_LONGEST_SLUG_BYTES = 120
_KEPT_OF_A_LONG_SLUG = 40


class Case(NamedTuple):
    name: str  # also the snapshot's path, less .json
    request: Request
    origin: Origin  # its line, in a file that is named from that file's own folder


class _Matrix:
    """One [[matrix]] table. A value of the wrong kind is refused at its line."""

    def __init__(self, project: Project, table: dict[str, Any], line: int) -> None:
        project.only_keys(table, _KEYS, after_line=line)
        self._project = project
        self._table = table
        self._line = line
        self.origin = Origin(str(project.file), line)

    def key_origin(self, key: str) -> Origin:
        if key in self._table:
            return self._project.origin(key, after_line=self._line)
        return self.origin

    def texts(self, key: str) -> list[str]:
        return fields.names(self._table.get(key, []), self.key_origin(key))

    def counts(self, key: str) -> list[int]:
        return [self._count(key, value) for value in fields.as_list(self._table.get(key, []))]

    def entry_origin(self, key: str, entry: str) -> Origin:
        """Where one entry of a list stands, which may be some lines below its key."""
        start = self.key_origin(key).line or 0
        lines = self._project.lines_matching(f".*[\"']{re.escape(entry)}[\"']")
        return Origin(
            self._project.file.name, next((n for n in lines if n >= start), start or None)
        )

    def options(self) -> dict[str, Any]:
        """Read the keys that go into each request as they are."""
        options: dict[str, Any] = {}
        for key, value in self._table.items():
            if key not in _OPTIONS:
                continue
            if _OPTIONS[key].kind == "switch":
                if not isinstance(value, bool):
                    at = self.key_origin(key)
                    raise fields.expected("true or false", value, at, f"{key} = true")
                options[key] = value
            elif _OPTIONS[key].kind in ("count", "seconds"):
                options[key] = self._count(key, value)
            else:
                options[key] = self._text(key)
        return options

    def prefix(self) -> str:
        """Name the folder for this matrix's snapshots, if it has a name."""
        if "name" not in self._table:
            return ""
        return _slug(self._text("name")) + "/"

    def _text(self, key: str) -> str:
        return fields.name(self._table[key], self.key_origin(key))

    def _count(self, key: str, value: Any) -> int:
        if type(value) is not int or value < 1:
            what = f"a positive whole number for {key}"
            raise fields.expected(what, value, self.key_origin(key), f"{key} = 2")
        return value


def cases(project: Project) -> list[Case]:
    header_lines = iter(project.lines_matching(_HEADER))
    found: dict[str, Case] = {}
    for table in _tables(project):
        matrix = _Matrix(project, table, line=next(header_lines, 0))  # an inline table has none
        with contextlib.chdir(project.file.parent):
            expanded = [
                each for case in _expand(matrix, project.file.parent) for each in launches_of(case)
            ]
        for case in expanded:
            # Some file systems ignore case.
            first_of_that_name = found.setdefault(case.name.lower(), case)
            if first_of_that_name.request != case.request:
                raise ShardctlError(
                    f"two different cases would share the snapshot {case.name}",
                    at=matrix.origin,
                    help='give each [[matrix]] a name = "..."',
                )
    return list(found.values())


def launches_of(case: Case) -> list[Case]:
    """A case for each launch of a launch file that has several."""
    try:
        found = launches.read(case.request)
        chosen = found.chosen() if found else []
    except ShardctlError:  # that case fails when it is run, and the others go on
        return [case]
    if found is None or len(chosen) < 2:
        return [case]
    return [
        Case(
            f"{case.name}/{_slug(found.names[index])}",
            case.request._replace(launch=str(index + 1)),
            case.origin,
        )
        for index in chosen
    ]


def apply_options(case: Case, options: Request) -> Case:
    """Give a case those of the command line's options that are for all cases."""
    python = options.python
    if not python:
        python = case.request.python
    elif "/" in python:
        # A case runs in the config's folder, where a relative path would mean another file.
        python = str(Path(python).absolute())
    remote = options.remote or case.request.remote
    request = case.request._replace(python=python, verbose=options.verbose, remote=remote)
    return case._replace(request=request)


def selector(pattern: str) -> Callable[[str], bool]:
    """Make the test of whether `-k PATTERN` selects a case, by that case's name."""
    matches = path_matcher(pattern.lower())
    return lambda name: matches(name.lower())


def nothing_selected(pattern: str, cases: Sequence[Case]) -> ShardctlError:
    names = listed(case.name for case in cases)
    return ShardctlError(f"no case has {pattern!r} in its name", help=f"the cases are {names}")


def _tables(project: Project) -> list[dict[str, Any]]:
    tables = project.settings.get("matrix")
    if tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables):
        return tables
    raise ShardctlError(
        "there is no [[matrix]] to verify",
        at=Origin(str(project.file)),
        help='add [[matrix]] with models = ["llama3.1-8b"] and topologies = ["v5e-16"]',
    )


def _expand(matrix: _Matrix, folder: Path) -> list[Case]:
    models_at = matrix.key_origin("models")
    models = matrix.texts("models")
    # None leaves the choice to the model's own config.
    topologies: Sequence[str | None] = matrix.texts("topologies") or [None]
    overrides = [
        Argument.at(matrix.entry_origin("set", word), word) for word in matrix.texts("set")
    ]
    secrets.remember_arguments([*models, *overrides])
    slice_counts: Sequence[int | None] = matrix.counts("slices") or [None]
    if not models:
        raise fields.expected("one or more models", None, models_at, 'models = ["llama3.1-8b"]')
    case_count = len(models) * len(topologies) * len(slice_counts)
    limits.require_within(case_count, limits.CASES, "cases", models_at)
    options = matrix.options()
    prefix = matrix.prefix()

    lines = {entry: matrix.entry_origin("models", entry) for entry in models}
    found = []
    for entry, topology, slices in itertools.product(models, topologies, slice_counts):
        model, *words = _words(entry, folder, models_at)
        own = [Argument.at(lines[entry], word) for word in words]
        # A model's own settings beat those of `set`, as its case's name says.
        own_keys = {word.partition("=")[0] for word in own}
        shared = [word for word in overrides if word.partition("=")[0] not in own_keys]
        request = Request(model, (*own, *shared), topology, slices, **options)
        found.append(Case(prefix + _case_name(entry, topology, slices), request, lines[entry]))
    return found


def _words(model: str, folder: Path, at: Origin) -> list[str]:
    """Split an entry into a model and any KEY=VALUE arguments of its own."""
    if "=" not in model or os.path.exists(folder / model):
        return [model]
    try:
        return shlex.split(model)
    except ValueError:
        raise ShardctlError("a quote in this model's arguments is not closed", at=at) from None


def _case_name(model: str, topology: str | None, slices: int | None) -> str:
    folder = _slug(model.replace(" model_name=", " "))
    name = f"{folder}/{_topology_slug(topology)}"
    if slices is not None and slices > 1:
        name += f"_{slices}-slices"
    return name


def _topology_slug(text: str | None) -> str:
    if text is None:
        return "default"
    try:
        topology = parse_topology(text)
    except ShardctlError:
        return _slug(text)  # that case fails when it is run, and the others go on
    return str(topology).replace(" ", "").replace("×", "x")


def _slug(text: str) -> str:
    """A file name that stands for the text, and is the same on every system."""
    public_text = secrets.without_keyed_values(text)
    slug = re.sub(_UNSAFE_IN_A_FILE_NAME, "_", public_text).strip("._")
    if not slug:
        return "_"
    if len(slug.encode()) <= _LONGEST_SLUG_BYTES:
        return slug
    checksum = zlib.crc32(slug.encode())
    return f"{slug[:_KEPT_OF_A_LONG_SLUG]}_{checksum:08x}"
