"""The functions that `shardctl` exports."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from shardctl.analysis.checks import Finding, ignoring, run_checks, unchecked
from shardctl.analysis.diff import Change, compare
from shardctl.core.arrays import Array
from shardctl.core.dump import Dump
from shardctl.core.dumpfile import encode
from shardctl.core.errors import ShardctlError
from shardctl.core.mesh import spell_sizes
from shardctl.core.writing import write_files
from shardctl.sources.load import load as load_request
from shardctl.sources.request import Request

__all__ = ["Array", "Change", "Dump", "Finding", "ShardctlError", "check", "diff", "load", "save"]

_Path = str | os.PathLike[str]


def load(
    model: _Path,
    *overrides: str,
    topology: str | None = None,
    slices: int | None = None,
    mesh: str | Mapping[str, int] | None = None,
    rules: _Path | None = None,
    optimizer: str | None = None,
    accumulate: int | None = None,
    device_memory: str | None = None,
    maxtext: str | None = None,
    live: bool = False,
    mesh_selector: str | None = None,
    python: _Path | None = None,
    timeout: float = 600,
) -> Dump:
    """Load any MODEL, with the command line's KEY=VALUE arguments and options. Its warnings are in `notes`."""
    request = Request(
        os.fspath(model),
        overrides,
        topology=topology,
        slices=slices,
        mesh=spell_sizes(mesh) if isinstance(mesh, Mapping) else mesh,
        rules=None if rules is None else os.fspath(rules),
        optimizer=optimizer,
        accumulate=accumulate,
        device_memory=device_memory,
        maxtext=maxtext,
        live=live,
        mesh_selector=mesh_selector,
        python=None if python is None else os.fspath(python),
        timeout=timeout,
    )
    return load_request(request)


def save(dump: Dump, path: _Path) -> None:
    """Write a dump as `shardctl dump -o` does."""
    write_files({Path(path): encode(dump)})


def diff(before: Dump, after: Dump) -> list[Change]:
    """What differs in effect. Empty if nothing does."""
    return list(compare(before, after).changes)


def check(dump: Dump, ignore: Iterable[str] = ()) -> list[Finding]:
    """Errors first, then warnings. `ignore` holds `CODE` or `CODE:PATTERN`; shardctl.toml is not read."""
    unchecked(dump)
    return ignoring(run_checks(dump), [ignore] if isinstance(ignore, str) else ignore)
