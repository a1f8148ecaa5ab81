"""Which MaxText would run a launch? Its files are read, and nothing of it is imported."""

import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import orjson

from shardctl.core.request import Request
from shardctl.io import inputs
from shardctl.io.reading import expanded, repository_root, working_folder
from shardctl.maxtext import keys

_PACKAGES = ("maxtext", "MaxText")
_SITES = ("lib*/python*/site-packages", "lib/python*/dist-packages", "local/lib/python*/*-packages")
_VERSION = r"""(?m)^__version__ = ["']([\w.+-]+)["']"""


class Checkout(NamedTuple):
    """A MaxText on this machine, installed or not."""

    folder: Path
    version: str | None
    edited: list[str]  # the files that differ from the built-in release's, or are gone


def other_maxtext(config_file: str | None, request: Request) -> Checkout | None:
    """The first one at hand that is not the built-in release."""
    entry_point = request.command and request.command.entry_point
    interpreter = request.command and request.command.interpreter
    where = (working_folder(), config_file, entry_point, request.python, interpreter)
    for folder in inputs.once_a_run(_packages_at_hand, *where):
        # A config that was read for this launch counts as it is, so it may differ.
        differing = inputs.once_a_run(_differing_files, folder)
        edited = [name for name in differing if not inputs.was_read(folder / name)]
        if edited:
            return Checkout(folder, _version(folder), edited)
    return None


def _packages_at_hand(
    here: Path | None,
    config_file: str | None,
    entry_point: str | None,
    python: str | None,
    interpreter: str | None,
) -> list[Path]:
    """`python` is the option, and `interpreter` that of a pasted command."""
    folders = [*_around(config_file), *_around(entry_point)]
    if here:
        folders += _local_checkouts(here)
    folders += _importable(_environments(python, interpreter))
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def holds(script: str) -> bool:
    """Whether this file is a part of some MaxText."""
    return os.path.isfile(script) and any(map(_is_maxtext, Path(script).resolve().parents))


def _is_maxtext(folder: Path) -> bool:
    """Under any name, since a fork may have its own."""
    return os.path.isfile(folder / "configs/base.yml") and os.path.isfile(
        folder / "layers/linears.py"
    )


def _packages_in(folder: Path) -> list[Path]:
    return [folder / name for name in _PACKAGES if _is_maxtext(folder / name)]


def _around(file: str | None) -> list[Path]:
    """The package that holds this file, or else that of the repository which does."""
    if not file or not os.path.isfile(file):
        return []
    above = Path(file).resolve().parents
    for folder in above:
        if _is_maxtext(folder):
            return [folder]
    root = repository_root(above[0])
    return _checked_out_in(root) if root else []


def _checked_out_in(root: Path) -> list[Path]:
    return [*_packages_in(root), *_packages_in(root / "src")]


def _local_checkouts(here: Path) -> list[Path]:
    found = _checked_out_in(here) or _checked_out_in(here / "maxtext")  # a clone, or a submodule
    return found or _checked_out_in(repository_root(here) or here)


def _importable(environments: list[Path]) -> list[Path]:
    """The first on the path of the launch's Python."""
    for folder in _import_path(environments):
        packages = _packages_in(folder)
        if packages:
            return packages
    return []


def _import_path(environments: list[Path]) -> Iterator[Path]:
    yield from map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    for prefix in environments:
        for pattern in _SITES:
            for site in prefix.glob(pattern):
                yield site
                yield from _editable(site)


def _environments(python: str | None, pasted: str | None) -> list[Path]:
    """That of the interpreter which is named. Otherwise the active one, and shardctl's own."""
    if python and os.path.isdir(expanded(python)):
        return [Path(expanded(python))]
    named = python or pasted
    if named and (python or os.sep in named):
        interpreter = shutil.which(expanded(named))
        return [Path(interpreter).absolute().parents[1]] if interpreter else []

    prefixes = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    on_the_path = shutil.which(named or "python3")
    prefixes.append(on_the_path and os.path.dirname(os.path.dirname(on_the_path)))
    prefixes += [sys.prefix, os.path.expanduser("~/.local")]
    return [Path(prefix) for prefix in dict.fromkeys(prefixes) if prefix]


def _editable(site: Path) -> Iterator[Path]:
    """`pip install -e` notes where the source is."""
    for record in site.glob("[Mm]ax[Tt]ext-*.dist-info/direct_url.json"):
        from urllib.parse import unquote, urlparse

        try:
            source = orjson.loads(record.read_bytes())
            root = Path(unquote(urlparse(source["url"]).path))
        except (OSError, ValueError, KeyError, TypeError):
            continue
        yield from (root / "src", root)


@cache
def _release_checksums() -> dict[str, int]:
    return dict(keys.read_data("checksums"))


def _differing_files(package: Path) -> list[str]:
    differing = []
    for name, checksum in _release_checksums().items():
        try:
            is_the_same = _checksum(os.path.join(package, name)) == checksum
        except OSError:
            is_the_same = False
        if not is_the_same:
            differing.append(name)
    return differing


def _checksum(file: str) -> int:
    with open(file, "rb", buffering=0) as stream:
        content = stream.read()
    if b"\r" in content:  # git on Windows checks files out so
        content = content.replace(b"\r\n", b"\n")
    return zlib.crc32(content)


def _version(package: Path) -> str | None:
    for name in ("version.py", "__init__.py"):
        try:
            match = re.search(_VERSION, (package / name).read_text(errors="replace"))
        except OSError:
            continue
        if match:
            return match[1]
    return None
