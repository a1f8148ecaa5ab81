"""Takes the call, runs its job, and writes the reply."""

import contextlib
import importlib
import json
import os
import sys
import traceback
from typing import NoReturn

from . import errors, files, watchdog
from .protocol import REPLY_FILE, Call, Reply

_STDIN = 0


def serve() -> NoReturn:
    call: Call = json.loads(sys.stdin.buffer.readline())
    watchdog.end_with_parent(call["scratch"])
    files_read = files.watch()

    # The user's code gets neither our input, which the watchdog reads, nor our arguments.
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    del sys.argv[1:]

    reply = Reply(answer=None, refused=None, crash=None, files=[])
    try:
        reply["answer"] = _run(call)
    except errors.Refusal as refusal:
        reply["refused"] = refusal.described()
    except BaseException as error:
        traceback.print_exc()  # for --verbose
        framework = call["job"].partition("_")[0]
        reply["crash"] = errors.describe_crash(error, framework)
    reply["files"] = files_read()

    _write(reply, os.path.join(call["scratch"], REPLY_FILE))
    _exit_at_once()


def _run(call: Call) -> object:
    # JAX is imported only now: after the watchdog has forked, and where its absence is reported.
    from . import compat

    compat.keep_to_the_cpu()
    job = importlib.import_module("." + call["job"], __package__)
    return job.run(call["question"], call["scratch"])


def _write(reply: Reply, path: str) -> None:
    """Whole or not at all."""
    partial = path + ".part"
    with open(partial, "w") as file:
        json.dump(reply, file)
    os.replace(partial, path)


def _exit_at_once() -> NoReturn:
    """A compiler may still be running, and frameworks are slow to shut down."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)
