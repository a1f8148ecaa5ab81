"""Files are replaced whole or not at all."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from shardctl.core.errors import Origin, ShardctlError


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its target first, so that a full disk or Ctrl-C leaves the old ones as they were."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            if path.exists() and not path.is_file():  # /dev/stdout or a pipe; a folder fails here
                path.write_bytes(data)
                continue
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary = staged[target] = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
            with temporary.open("wb") as file:
                file.write(_packed(path, data))
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
        for path, temporary in staged.items():
            temporary.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise ShardctlError(f"cannot write: {reason}", at=Origin(str(path)), help="the old file is untouched") from None
    finally:
        for temporary in staged.values():
            if os.path.lexists(temporary):
                temporary.unlink()


def _packed(path: Path, data: bytes) -> bytes:
    if path.suffix != ".gz":
        return data
    import gzip

    return gzip.compress(data, mtime=0)
