"""Reads files of a checkpoint, on a disk or in a bucket. Nothing here can write."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardctl.core.checkpoint import NoCheckpoint
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.io import inputs
from shardctl.io.reading import is_remote

REMOTE = "gs://"
_CACHE_BYTES = 2**28  # without it, each read of an OCDBT database fetches its index again
_MOST_RETRIES = 2
_STDERR = 2
_DENIED = r"PERMISSION_DENIED|UNAUTHENTICATED|\b40[13]\b"


class _EndsBefore(NoCheckpoint):
    """A file ends before the bytes that were asked for."""


class Store(ABC):
    """A folder. Paths are relative to it, with `/` between their parts."""

    def __init__(self, folder: str, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._opened: dict[tuple[str, bool], Any] = {}

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes | None:
        """None if there is no such file. Fewer bytes than asked for if it ends before."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """List the files and folders in a folder."""

    @abstractmethod
    def _kvstore_spec(self, folder: str) -> dict[str, Any]: ...

    def kvstore(self, folder: str, in_ocdbt: bool) -> Any:
        """Open an item with tensorstore."""
        import tensorstore

        if (folder, in_ocdbt) not in self._opened:
            spec = self._kvstore_spec(folder)
            if in_ocdbt:
                cache = {"total_bytes_limit": _CACHE_BYTES}
                spec = {"driver": "ocdbt", "base": spec, "cache_pool": cache}
            try:
                opening = tensorstore.KvStore.open(spec)
            except ValueError as error:
                raise self._failure(error) from None
            self._opened[folder, in_ocdbt] = self.wait(opening)
        return self._opened[folder, in_ocdbt]

    def above(self) -> "Store":
        """Open the folder that holds this one."""
        if is_remote(self._folder):
            has_a_folder = "/" in self._folder.removeprefix(REMOTE)
            folder = self._folder.rpartition("/")[0] if has_a_folder else self._folder
        else:
            folder = os.path.join(self._folder, os.pardir)
        return open_store(folder, self._seconds)

    def read_all(self, folder: str, paths: Sequence[str], in_ocdbt: bool) -> list[bytes | None]:
        """Read many small files of one item at once."""
        files = self.kvstore(folder, in_ocdbt)
        readings = [files.read(path, staleness_bound=0) for path in paths]
        return [_content(self.wait(reading)) for reading in readings]

    def wait(self, future: Any) -> Any:
        """Return the result of a tensorstore future, within the time that is left."""
        try:
            if not self._seconds:
                return future.result()
            return future.result(timeout=max(self._deadline - time.monotonic(), 0.001))
        except TimeoutError:
            future.cancel()
            raise ShardctlError(
                f"the bucket did not answer in {self._seconds:g} s",
                at=Origin(self._folder),
                help="check the network and your credentials, or raise --timeout",
            ) from None
        except ValueError as error:  # tensorstore's class for every status
            raise self._failure(error) from None

    def _failure(self, error: ValueError) -> ShardctlError:
        text = str(error)
        at = Origin(self._folder)
        credentials = re.search(r"credentials file:? (\S+)", text)
        if credentials:
            return ShardctlError(
                "tensorstore cannot use these credentials: it takes a user's login or a service "
                "account's key, and no federated or impersonated identity",
                at=Origin(credentials[1]),
                help="mount the bucket (gcsfuse) and name the checkpoint by its local path, "
                "or set GOOGLE_APPLICATION_CREDENTIALS to a key",
            )
        if re.search(_DENIED, text) and is_remote(self._folder):
            advice = (
                "run `gcloud auth application-default login`, and check who may read the bucket"
            )
            return ShardctlError("the bucket denies access", at=at, help=advice)
        if "Invalid GCS bucket name" in text:
            return ShardctlError("that is no name of a bucket", at=at, help="check the path")
        if "OUT_OF_RANGE" in text:
            return _EndsBefore("a file is cut off", at=at, help="copy the checkpoint again")
        if re.match("DATA_LOSS|NOT_FOUND", text):
            message = "the checkpoint's database is cut off or damaged"
            return NoCheckpoint(message, at=at, help="copy it again, with all its files")
        reason = text.partition(" [")[0][:200]
        return ShardctlError(
            f"cannot read the checkpoint: {reason}", at=at, help="check the path and the network"
        )


def open_store(folder: str, seconds: float) -> Store:
    if not is_remote(folder):
        return _Disk(folder, seconds=0)
    if not folder.startswith(REMOTE):
        raise ShardctlError(
            f"only local paths and {REMOTE} can be read",
            at=Origin(folder),
            help="mount it, or copy its metadata here",
        )
    return _Bucket(folder, seconds)


class _Disk(Store):
    """tensorstore takes 0.3 s to import, so it is used only for a database."""

    def _kvstore_spec(self, folder: str) -> dict[str, Any]:
        return {"driver": "file", "path": os.path.join(os.path.abspath(self._folder), folder, "")}

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes | None:
        whole_path = os.path.join(self._folder, path)
        inputs.remember(whole_path)
        try:
            with open(whole_path, "rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except (OSError, ValueError, OverflowError) as error:
            raise _unreadable(whole_path, error) from None

    def names(self, folder: str) -> list[str]:
        whole_path = os.path.join(self._folder, folder)
        try:
            return sorted(os.listdir(whole_path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise _unreadable(whole_path, error) from None

    def read_all(self, folder: str, paths: Sequence[str], in_ocdbt: bool) -> list[bytes | None]:
        if in_ocdbt:
            return super().read_all(folder, paths, in_ocdbt)
        return [self.read(os.path.join(folder, path)) for path in paths]


def _unreadable(path: str, error: Exception) -> ShardctlError:
    reason = str(getattr(error, "strerror", error)).lower()
    return ShardctlError(f"cannot read: {reason}", at=Origin(path), help="check its permissions")


class _Bucket(Store):
    def __init__(self, folder: str, seconds: float) -> None:
        super().__init__(folder, seconds)
        self._listed: dict[str, list[str]] = {}

    def _kvstore_spec(self, folder: str) -> dict[str, Any]:
        bucket, _, within = self._folder.removeprefix(REMOTE).partition("/")
        path = "".join(f"{part}/" for part in f"{within}/{folder}".split("/") if part)
        retries = {"max_retries": _MOST_RETRIES}
        return {"driver": "gcs", "bucket": bucket, "path": path, "gcs_request_retries": retries}

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes | None:
        if not self._opened:
            with _silence_tensorstore():
                return self._read(path, start, end)
        return self._read(path, start, end)

    def _read(self, path: str, start: int, end: int | None) -> bytes | None:
        files = self.kvstore("", in_ocdbt=False)
        if end is None:
            return _content(self.wait(files.read(path)))
        try:
            return _content(self.wait(files.read(path, byte_range=slice(start, end))))
        except _EndsBefore:
            return b""

    def names(self, folder: str) -> list[str]:
        """A bucket has no folders, so this lists every file below, and keeps the list."""
        prefix = f"{folder}/" if folder else ""
        above = next((each for each in self._listed if prefix.startswith(each)), None)
        if above is None:
            keys = self.wait(self.kvstore(folder, in_ocdbt=False).list())
            self._listed[prefix] = [prefix + key.decode(errors="replace") for key in keys]
            above = prefix
        below = (path[len(prefix) :] for path in self._listed[above] if path.startswith(prefix))
        return sorted({path.partition("/")[0] for path in below} - {""})


@contextmanager
def _silence_tensorstore() -> Iterator[None]:
    """On its first request tensorstore logs an error for each place that has no credentials."""
    try:
        kept = os.dup(_STDERR)
    except OSError:  # the shell has closed it
        yield
        return
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(kept, _STDERR)
        os.close(kept)


def _content(reading: Any) -> bytes | None:
    return bytes(reading.value) if reading.state == "value" else None
