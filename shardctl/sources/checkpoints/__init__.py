"""Works out what a path holds: a run, the root of its steps, a step, an item, or a file.

Only a checkpoint's metadata is read.
"""

import os
import re
from collections import defaultdict
from typing import Any

from shardctl.core.checkpoint import Checkpoint, Level, NoCheckpoint, Stored, state_of
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.dump import Layout, build
from shardctl.core.mesh import Mesh, MeshPlan
from shardctl.core.request import Request
from shardctl.core.wording import listed, plural
from shardctl.io.reading import is_remote, no_such_file
from shardctl.sources.checkpoints import formats
from shardctl.sources.checkpoints.formats import joined
from shardctl.sources.checkpoints.stores import Store, open_store
from shardctl.sources.source import Found, Given, Placing

_STEP = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(?P<prefix>.*_)?(?P<number>\d+)")
_RUN_SUBFOLDER = "checkpoints"
_BUCKET_SECONDS = 60


class NoFinishedStep(NoCheckpoint):
    """There is no finished step, as in the folder of a run that has not saved one."""


def read(given: Given) -> Found:
    request = given.request
    checkpoint = find(request.model, request)
    at = Origin(checkpoint.location)
    arrays = [array._replace(origin=at) for array in state_of(checkpoint)]
    if not arrays:
        raise ShardctlError("the checkpoint holds no arrays", at=at, help="name another item")

    layout = Layout()
    mesh = Mesh({})
    if checkpoint.mesh:
        plan = MeshPlan(dict(checkpoint.mesh))
        layout = Layout(plan, omits_size_one_axes=True)  # JAX may have cut them from the specs
        mesh = plan.alone()
    # Its name is not the folder's, which would make the dump depend on where that is.
    dump = build(f"{checkpoint.format} checkpoint", arrays, layout, None, mesh)
    if checkpoint.level in ("run", "root"):
        which = f"the newest of {plural(checkpoint.steps, 'finished step')}"
        if checkpoint.steps == 1:
            which = "the only finished step"
        dump = dump.noting(Diagnostic.note(f"this is {checkpoint.location}, {which}"))
    return Found(dump, Placing.IF_ASKED)


def find(path: str, request: Request) -> Checkpoint:
    """Read the checkpoint at a path, or the newest finished one under it."""
    seconds = request.timeout
    if request.timeout == Request._field_defaults["timeout"]:
        seconds = _BUCKET_SECONDS
    path = path.rstrip("/") or "/"
    folder, _, name = path.rpartition("/")
    if name.endswith((formats.SAFETENSORS, formats.SAFETENSORS_INDEX)):
        store = open_store(folder or os.path.dirname(path), seconds)
        return formats.read_safetensors(store, [name], folder)
    if not is_remote(path) and not os.path.exists(path):
        raise no_such_file(path)
    if not is_remote(path) and not os.path.isdir(path):
        raise NoCheckpoint("this file is no checkpoint", at=Origin(path), help="name its folder")
    if _UNFINISHED in "/".join(path.split("/")[-2:]):
        raise _unfinished(path)
    return _Finder(open_store(path, seconds), path).find()


class _Finder:
    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._path = path

    def _shown(self, folder: str) -> str:
        return joined(self._path, folder)

    def _has(self, folder: str, name: str) -> bool:
        return self._store.read(joined(folder, name)) is not None

    def find(self) -> Checkpoint:
        # Files are asked for by name first, since a bucket can list only all that is below.
        found = self._item() or self._step("")
        if found is not None:
            return found
        names = self._store.names("")
        indexes = [name for name in names if name.endswith(formats.SAFETENSORS_INDEX)]
        files = indexes[:1] or [name for name in names if name.endswith(formats.SAFETENSORS)]
        if files:
            formats.require_all_parts(files, self._path)
            return formats.read_safetensors(self._store, files, self._path)
        if _RUN_SUBFOLDER in names:
            return self._newest(_RUN_SUBFOLDER, "run")
        return self._newest("", "root")

    def _item(self) -> Checkpoint | None:
        item = formats.read_orbax_item(self._store, "", self._path)
        if item is None:
            return None
        step = self._store.above()
        if is_remote(self._path):
            is_finished = self._has("", _COMMITTED) or step.read(_COMMITTED) is not None
        elif self._has("", _STEP):  # it is a step and an item at once
            is_finished = self._is_finished("")
        else:
            is_finished = step.read(_STEP) is None or _Finder(step, self._path)._is_finished("")
        if not is_finished:
            raise _unfinished(self._path)
        metadata = _step_metadata(self._store.read(_STEP) or step.read(_STEP), self._path)
        return item._replace(custom=metadata["custom_metadata"])

    def _is_finished(self, folder: str) -> bool:
        """In a bucket a step has its name from the start, and a marker once it is complete.

        On a disk an older Orbax writes no marker, so one is required only where others are near.
        """
        if self._has(folder, _COMMITTED):
            return True
        if is_remote(self._path):
            return False
        if any(self._has(joined(folder, item), _COMMITTED) for item in self._store.names(folder)):
            return False
        root, _, _ = folder.rpartition("/")
        store = self._store if folder else self._store.above()
        siblings = filter(_STEP_NAME.fullmatch, store.names(root))
        return all(store.read(joined(root, name, _COMMITTED)) is None for name in siblings)

    def _step(self, folder: str) -> Checkpoint | None:
        shown = self._shown(folder)
        found = formats.read_axlearn_step(self._store, folder, shown)
        if found is not None:
            return found

        content = self._store.read(joined(folder, _STEP))
        metadata = _step_metadata(content, shown)
        names = metadata.get("item_handlers")
        if not isinstance(names, dict):
            names = self._store.names(folder)
        items = {}
        for name in sorted(names):
            if content is None and _STEP_NAME.fullmatch(name.partition(_UNFINISHED)[0]):
                continue  # that is a step of a root
            if item := self._item_at(joined(folder, name)):
                items[name] = item
        if not items and folder and (item := self._item_at(folder)):  # it is a step and an item
            items[""] = item
        if not items:
            return None
        if not self._is_finished(folder):
            raise _unfinished(shown)
        return _join_items(items, shown)._replace(custom=metadata["custom_metadata"])

    def _item_at(self, folder: str) -> Checkpoint | None:
        return formats.read_orbax_item(self._store, folder, self._shown(folder))

    def _newest(self, root: str, level: Level) -> Checkpoint:
        names = self._store.names(root)
        folders = [joined(root, name) for name in self._steps_newest_first(root, names)]
        finished = [folder for folder in folders if self._is_finished_step(folder)]
        if finished:
            found = self._step(finished[0])
            if found is None:
                raise self._why_unreadable(finished[0], self._store.names(finished[0]))
            return found._replace(level=level, steps=len(finished))
        if any(_UNFINISHED in name for name in names) or folders:
            message = "no step here is finished: one is still being written, or its job has died"
            at = Origin(self._shown(root))
            raise NoFinishedStep(message, at=at, help="wait for one, or name another")
        raise self._why_unreadable(root, names)

    def _steps_newest_first(self, root: str, names: list[str]) -> list[str]:
        """A run's steps have one prefix or none, so a folder such as backup_20261229 is no step."""
        by_prefix: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for match in filter(None, map(_STEP_NAME.fullmatch, names)):
            if self._store.names(joined(root, match[0])):  # an empty folder is no step
                by_prefix[match["prefix"] or ""].append((int(match["number"]), match[0]))
        if "" not in by_prefix and len(by_prefix) > 1:
            newest = listed((max(steps)[1] for steps in by_prefix.values()), "or")
            message = "the steps here have several prefixes, so the newest is not clear"
            raise NoCheckpoint(message, at=Origin(self._shown(root)), help=f"name one: {newest}")
        steps = by_prefix.get("") or next(iter(by_prefix.values()), [])
        return [name for _number, name in sorted(steps, reverse=True)]

    def _is_finished_step(self, folder: str) -> bool:
        names = self._store.names(folder)
        if "gda" in names:
            return formats.AXLEARN_INDEX in names
        if is_remote(self._path):
            return _COMMITTED in names
        return self._is_finished(folder)

    def _why_unreadable(self, folder: str, names: list[str]) -> NoCheckpoint:
        at = Origin(self._shown(folder))
        if not names:
            return NoFinishedStep("there is nothing here", at=at, help="check the path")
        if "gda" in names:
            return _unfinished(self._shown(folder))
        if any(name.endswith((".bin", ".pt", ".pth", ".distcp")) for name in names):
            message = "this is a PyTorch checkpoint, which cannot be read without running it"
            return NoCheckpoint(message, at=at, help="convert it to safetensors")
        if any(re.fullmatch(r"checkpoint(_\d+)?|.*\.msgpack", name) for name in names):
            message = "this is a msgpack checkpoint of Flax or an early Orbax, with no metadata"
            return NoCheckpoint(message, at=at, help="restore it, and save it again with Orbax")
        if not {_STEP, "manifest.ocdbt", "_sharding"}.isdisjoint(names):
            message = f"this Orbax checkpoint has no {formats.ORBAX_METADATA} of any arrays"
            return NoCheckpoint(message, at=at, help="copy it again, with all its files")
        message = "this folder holds no Orbax, safetensors or AXLearn checkpoint"
        return NoFinishedStep(
            message, at=at, help="name a step, or the folder that holds the steps"
        )


def _unfinished(path: str) -> NoCheckpoint:
    message = "this checkpoint is unfinished: it is still being written, or its job has died"
    return NoCheckpoint(message, at=Origin(path), help="use an earlier step")


def _step_metadata(content: bytes | None, shown: str) -> dict[str, Any]:
    if not content:
        return {"custom_metadata": {}}
    file = joined(shown, _STEP)
    with formats.expecting_layout(file):
        metadata = dict(formats.parse_json(content, file))
        metadata["custom_metadata"] = dict(metadata.get("custom_metadata") or {})
    return metadata


def _join_items(items: dict[str, Checkpoint], shown: str) -> Checkpoint:
    """Several items become the parts of one tree."""
    first = next(iter(items.values()))
    step = first._replace(level="step", location=shown, items=list(items))
    if len(items) == 1:
        return step

    mesh = next((item.mesh for item in items.values() if item.mesh), {})
    arrays = []
    for name, item in items.items():
        for array in item.arrays:
            spec = array.spec if item.mesh == mesh else None
            arrays.append(Stored((name, *array.keys), array.shape, array.dtype, spec))
    return Checkpoint("Orbax", "step", shown, arrays, list(items), mesh)
