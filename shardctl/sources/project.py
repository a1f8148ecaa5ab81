"""The project's own settings: shardctl.toml, or [tool.shardctl] in pyproject.toml."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.io import fields
from shardctl.io.reading import expanded, read_text, syntax_advice, working_folder

_PYPROJECT = "pyproject.toml"
_FILE_NAMES = ("shardctl.toml", _PYPROJECT)  # in order of precedence
_KEYS = ["snapshots", "matrix", "ignore"]


class Project(NamedTuple):
    file: Path
    settings: dict[str, Any]
    text: str

    def origin(self, key: str, after_line: int = 0) -> Origin:
        """The first line that starts with the key. tomllib keeps no line numbers."""
        key_or_header = rf"[\s\[]*{re.escape(key)}\b"
        for line in self.lines_matching(key_or_header):
            if line > after_line:
                return Origin(str(self.file), line)
        return Origin(str(self.file))

    def lines_matching(self, pattern: str) -> list[int]:
        matches = re.compile(pattern).match
        lines = self.text.split("\n")
        return [number for number, line in enumerate(lines, start=1) if matches(line)]

    def only_keys(self, table: dict[str, Any], allowed: list[str], after_line: int = 0) -> None:
        for key in table:
            if key not in allowed:
                raise fields.unknown_key(key, allowed, self.origin(key, after_line))

    @property
    def ignore(self) -> list[str]:
        return fields.names(self.settings.get("ignore", []), self.origin("ignore"))

    @property
    def snapshots(self) -> Path:
        written = self._snapshots_as_written
        if self._has_folder_called_tilde:
            return self.file.parent / written
        return self.file.parent / os.path.expanduser(written)

    @property
    def notes(self) -> list[Diagnostic]:
        if not self._has_folder_called_tilde:
            return []
        written = self._snapshots_as_written
        folder = Path(written).parts[0]
        note = Diagnostic.warning(
            f"the snapshots are in a folder called {folder}, not in your home",
            at=self.origin("snapshots"),
            help=f"move them, or write ./{written}",
        )
        return [note]

    @property
    def _snapshots_as_written(self) -> str:
        return fields.name(self.settings.get("snapshots", "shardings"), self.origin("snapshots"))

    @property
    def _has_folder_called_tilde(self) -> bool:
        """0.1.0 took `~` for a folder's name. Snapshots that it left there still count."""
        written = self._snapshots_as_written
        return written.startswith("~") and os.path.isdir(self.file.parent / written)


def find_project(path: str | None = None) -> Project | None:
    """The given file, else the nearest in the working folder or above it, within the repository."""
    if path is None:
        return _nearest_project()
    project = _read(Path(expanded(path)))
    if project is None:
        raise ShardctlError("the file has no [tool.shardctl] table", at=Origin(path))
    return project


def _nearest_project() -> Project | None:
    here = working_folder()
    if here is None:
        return None
    for folder in (here, *here.parents):
        for name in _FILE_NAMES:
            if not os.path.isfile(folder / name):
                continue
            project = _read(Path(os.path.relpath(folder / name)))
            if project is not None:
                return project
        if os.path.exists(folder / ".git"):
            break
    return None


def _read(file: Path) -> Project | None:
    """Read a project's file. None for a pyproject.toml that has no settings for shardctl."""
    text = read_text(str(file), errors="replace")  # stored ones have comments in legacy code pages
    if file.name == _PYPROJECT and "shardctl" not in text:
        return None
    document = _parse_toml(text, str(file))
    tools = document.get("tool")
    settings = tools.get("shardctl") if isinstance(tools, dict) else None
    if not isinstance(settings, dict):
        if file.name == _PYPROJECT:
            return None
        settings = document
    if "\ufffd" in str(settings):
        raise ShardctlError("this is not UTF-8 text", at=Origin(str(file)), help="save it as UTF-8")
    project = Project(file, settings, text)
    project.only_keys(settings, _KEYS)
    return project


def _parse_toml(text: str, file: str) -> dict[str, Any]:
    import tomllib  # most runs have no such file

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ShardctlError("values are nested too deeply", at=Origin(file)) from None
    except ValueError as error:
        raise _invalid_toml(error, text, file) from None


def _invalid_toml(error: ValueError, text: str, file: str) -> ShardctlError:
    # tomllib ends its messages with "(at line 3, column 7)" or "(at end of document)".
    reason, _, place = str(error).partition(" (at ")
    line = re.match(r"line (\d+)", place)
    if line:
        at = Origin(file, int(line[1]))
        problem = reason.lower()
    else:
        at = Origin(file)
        problem = "the file is cut off"
    if "overwrite" in reason:
        problem = "duplicate key"
    return ShardctlError(f"invalid TOML: {problem}", at=at, help=syntax_advice(text, ""))
