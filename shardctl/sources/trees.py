"""Folders of dumps."""

import os
from pathlib import Path

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.io.reading import read_text
from shardctl.maxtext.goldens import LOGICAL, NAMED

DUMP_ENDINGS = (".json", ".json.gz")
_GOLDEN_FILES = (NAMED, LOGICAL)
_SIGNS_OF_A_CHECKPOINT = (
    "*.safetensors",
    *(f"{above}_*METADATA" for above in ("", "*/", "*/*/", "checkpoints/*/*/")),
    *(f"{above}gda" for above in ("", "step_*/", "checkpoints/step_*/")),
)


def is_tree(path: str) -> bool:
    """Whether this is a folder of dumps, as opposed to one that stands for one model."""
    if not os.path.isdir(path):
        return False
    signs_of_one_model = (*_GOLDEN_FILES, "config.json")
    if any(os.path.exists(Path(path, name)) for name in signs_of_one_model):
        return False
    return not any(any(Path(path).glob(pattern)) for pattern in _SIGNS_OF_A_CHECKPOINT)


def cases(root: Path) -> dict[str, Path]:
    """Each dump, and each folder of MaxText's files, by its path under `root`."""
    found: dict[str, Path] = {}
    _collect(root, root, frozenset(), found)
    return dict(sorted(found.items()))


def _collect(folder: Path, root: Path, above: frozenset[str], found: dict[str, Path]) -> None:
    real_path = os.path.realpath(folder)
    if real_path in above:  # a link that leads back up
        return
    names = _names_in(folder)
    if any(name in names for name in _GOLDEN_FILES):
        found[folder.relative_to(root).as_posix()] = folder
    for name in names:
        path = folder / name
        relative = path.relative_to(root).as_posix()
        is_hidden = name.startswith(".")
        if os.path.isdir(path):
            if not is_hidden:
                _collect(path, root, above | {real_path}, found)
        elif not os.path.exists(path) and not is_hidden:
            found[relative.removesuffix(".json")] = path  # a broken link may have led to dumps
        elif name not in _GOLDEN_FILES and _may_be_dump(path):
            case = relative.removesuffix(".gz").removesuffix(".json")
            if case in found:  # a.json and a.json.gz are two cases
                case = relative
            found[case] = path


def _names_in(folder: Path) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
        os.stat(os.path.join(folder, "."))  # a folder can be listed and still not be entered
    except OSError as error:
        reason = (error.strerror or "").lower()
        raise ShardctlError(
            f"cannot read the folder: {reason}",
            at=Origin(str(folder)),
            help="it may hold dumps, so make it readable or move it away",
        ) from None
    return names


def _may_be_dump(path: Path) -> bool:
    """A file that cannot be read counts, so that it is reported."""
    if not path.name.lower().endswith(DUMP_ENDINGS):
        return False
    try:
        text = read_text(str(path))
    except ShardctlError:
        return True
    if '"shardctl/' in text:  # the value of "format"
        return True
    return '"partition_spec"' in text and '"mesh"' in text  # a golden file under another name
