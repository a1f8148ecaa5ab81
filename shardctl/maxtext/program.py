"""Which MaxText would run a launch, and whether shardctl can vouch for it.

A MaxText on this machine is known by its files, and nothing of it is imported.
"""

import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import orjson

from shardctl.core.diagnostics import Diagnostic, Origin
from shardctl.core.dump import Dump, Program
from shardctl.core.request import Job, Request
from shardctl.core.wording import listed
from shardctl.io import inputs
from shardctl.io.documents import Table
from shardctl.io.reading import expanded, repository_root, working_folder
from shardctl.maxtext import jobs, keys
from shardctl.maxtext.history import Version
from shardctl.maxtext.settings import Settings

NAME = f"MaxText {keys.RELEASE}"

_LIVE = "--live has your MaxText build and lower its step"
_PEAK = "`shardctl trace` has the compiler's own peak"
_ONLY_A_RUN = "only a run can tell, such as one with steps=1"

_PACKAGES = ("maxtext", "MaxText")
_SITES = ("lib*/python*/site-packages", "lib/python*/dist-packages", "local/lib/python*/*-packages")
_VERSION = r"""(?m)^__version__ = ["']([\w.+-]+)["']"""


def how_to_verify(job: Job, request: Request) -> str:
    if not jobs.TRAITS[job].has_train_step:
        return _ONLY_A_RUN
    if not jobs.TRAITS[job].is_pre_training:
        return "--live runs your trainer as far as it gets with the data at hand"
    if request.live:
        return "`shardctl check --live` lowers its step too"
    return _LIVE


def program_of(config: Table | None, request: Request, settings: Settings, job: Job) -> Program:
    """With nothing against it yet."""
    is_a_launch = config is not None or request.command is not None
    key = "per_device_batch_size"
    has_batch = is_a_launch or settings.is_set(key)
    origin = settings.origin(key) if settings.is_overridden(key) else None
    how_to_measure = _PEAK if jobs.TRAITS[job].is_pre_training else _ONLY_A_RUN
    program = Program(NAME, (), how_to_measure, has_batch, origin)
    if request.command is None:
        return program
    return program._replace(is_pasted=request.command.is_pasted, launcher=request.command.launcher)


def doubting(dump: Dump, *notes: Diagnostic) -> Dump:
    assert dump.program is not None
    program = dump.program._replace(unverified=dump.program.unverified + notes)
    return dump._replace(program=program)


def other_config(
    settings: Settings, version: Version, job: Job, advice: str
) -> Iterator[Diagnostic]:
    """A config of another date, or with keys that the release would refuse."""
    if not version.is_current:
        message = f"this launch is for {version}, and shardctl knows {keys.RELEASE}"
        yield Diagnostic.warning(message, help=advice)
        return
    accepted = keys.ACCEPTED | keys.OF_RL if job == "rl" else keys.ACCEPTED
    for layer in settings.layers[: settings.files]:
        unknown = [key for key in layer if key.partition(".")[0] not in accepted]
        if unknown:
            message = f"{NAME} has no {listed(unknown, 'or', 3)}, so this config is for another"
            yield Diagnostic.warning(message, layer.origin(unknown[0]), advice)
            return


def other_source(config: Table | None, request: Request, advice: str) -> Iterator[Diagnostic]:
    """A note on the first MaxText at hand, installed or not, that is not the built-in release."""
    config_file = config.file if config else None
    entry_point = request.command and request.command.entry_point
    interpreter = request.command and request.command.interpreter
    folder = request.command and request.command.folder
    here = Path(folder).absolute() if folder else working_folder()
    where = (here, config_file, entry_point, request.python, interpreter)
    for package in inputs.once_a_run(_packages_at_hand, *where):
        # A config that was read for this launch counts as it is, so it may differ.
        differing = inputs.once_a_run(_differing_files, package)
        edited = [name for name in differing if not inputs.was_read(package / name)]
        if not edited:
            continue
        version = _version(package)
        if version not in (None, keys.RELEASE):
            message = f"the MaxText at hand is {version}, and shardctl knows {keys.RELEASE}"
        else:
            files = listed(edited, most=2)
            message = f"the MaxText at hand differs from release {keys.RELEASE} in {files}"
        yield Diagnostic.note(message, Origin.in_source(str(package), None), advice)
        return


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
        found = _checked_out_in(here) or _checked_out_in(here / "maxtext")  # a clone or submodule
        folders += found or _checked_out_in(repository_root(here) or here)
    folders += _importable(_environments(python, interpreter))
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def is_in_maxtext(script: str) -> bool:
    """Whether this file is a part of some MaxText."""
    return os.path.isfile(script) and any(map(_is_maxtext, Path(script).resolve().parents))


def _is_maxtext(folder: Path) -> bool:
    """Under any name, since a fork may have its own."""
    return all(os.path.isfile(folder / name) for name in ("configs/base.yml", "layers/linears.py"))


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


def _differing_files(package: Path) -> list[str]:
    checksums = keys.read_data("checksums")
    return [name for name in checksums if _checksum(os.path.join(package, name)) != checksums[name]]


def _checksum(file: str) -> int | None:
    try:
        with open(file, "rb", buffering=0) as stream:
            content = stream.read()
    except OSError:
        return None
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
