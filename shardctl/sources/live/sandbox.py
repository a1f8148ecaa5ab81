"""Runs a program so that it can harm nothing: `sandbox.py SETTINGS PROGRAM...`.

It sees every file, through overlays whose writes go to a folder that is thrown away. Linux's
namespaces hold its subprocesses and native code too, and end them all when it ends.
It is started by its path, and imports only the standard library.
"""

import contextlib
import ctypes
import errno
import json
import os
import re
import shutil
import signal
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from typing import NoReturn, TypedDict


class Settings(TypedDict):
    layers: str  # an empty folder, for the writes
    shared: str  # the one folder in which writes last
    writable: list[str]  # paths that it is likely to write under
    network: bool


REFUSAL_FILE = "no-sandbox.txt"  # in the shared folder; it says why there is none

# From the kernel's headers.
_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_RECURSIVE, _AT_WORKING_FOLDER = 442, 0x8000, -100
_SET_PARENT_DEATH_SIGNAL, _DROP_CAPABILITY, _NO_NEW_PRIVILEGES = 1, 24, 38
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_FILE_CAPABILITIES = (0, 1, 3)  # with these root still reads, and writes to, others' files

_DEVICES = ("null", "zero", "full", "random", "urandom")
_REPLACED = ("/proc", "/sys", "/dev")
_LARGEST_COPIED = 2**20  # a file beside a mount point has no overlay
_SIGNALLED = 128

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, doing: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{doing}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    done = _libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_ or None)
    _checked(done, f"mounting {source}")


def _bind(source: str, target: str, is_writable: bool = False) -> None:
    if not os.path.lexists(target):
        os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.lexists(target):
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, flags=_BIND | _RECURSIVE)
    if not is_writable:
        attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        where = (ctypes.c_long(_AT_WORKING_FOLDER), os.fsencode(target), _AT_RECURSIVE)
        if _libc.syscall(_MOUNT_SETATTR, *where, attributes, ctypes.c_size_t(len(attributes))) < 0:
            raise RuntimeError(f"{source} cannot be made read-only")  # which nothing may pass over


def _enter_namespaces(network: bool) -> bool:
    """True if that took a user namespace, as it does for all but root."""
    flags = _NEW_MOUNTS | _NEW_HOSTNAME | _NEW_IPC | _NEW_PIDS | (0 if network else _NEW_NETWORK)
    if _libc.unshare(flags) == 0:
        return False
    user, group = os.geteuid(), os.getegid()
    _checked(_libc.unshare(flags | _NEW_USERS), "making a user namespace")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def _mount_points() -> Iterator[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            path = re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])
            yield os.fsdecode(path)


class _Root:
    """A copy-on-write view of the whole file system."""

    def __init__(self, settings: Settings, is_unprivileged: bool) -> None:
        self._settings = settings
        self._mounts = list(_mount_points())
        self._options = ",userxattr" if is_unprivileged else ""
        self._count = 0
        self.overlaid: list[str] = []
        self.path = os.path.join(settings["layers"], "root")
        self._memory = os.path.join(settings["layers"], "memory")
        for folder in (self.path, self._memory):
            os.mkdir(folder)
            _mount("tmpfs", folder, "tmpfs")

    def build(self) -> None:
        self._mirror("/")
        self._mirror("/dev/shm")
        for name in _DEVICES:
            _bind(f"/dev/{name}", f"{self.path}/dev/{name}", is_writable=True)
        for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
            os.symlink(f"/proc/self/fd{target}", f"{self.path}/dev/{name}")
        _bind("/sys", f"{self.path}/sys")
        os.mkdir(f"{self.path}/proc")
        _mount("proc", f"{self.path}/proc", "proc")
        for name in ("sys", "sysrq-trigger", "irq", "bus"):  # root could set the kernel's options
            if os.path.exists(f"{self.path}/proc/{name}"):
                _bind(f"{self.path}/proc/{name}", f"{self.path}/proc/{name}")
        shared = os.path.realpath(self._settings["shared"])
        _bind(shared, self.path + shared, is_writable=True)

    def _mirror(self, path: str) -> None:
        """An overlay hides the mounts below it, so a folder that has any is mirrored by entry."""
        if path in _REPLACED:
            return
        target = self.path + path
        # What cannot be mirrored is missing, or an empty folder. It is never writable.
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(path), target)
            elif stat.S_ISREG(status.st_mode):
                if status.st_size <= _LARGEST_COPIED:
                    shutil.copy2(path, target)
                else:
                    _bind(path, target)
            elif stat.S_ISDIR(status.st_mode):
                os.makedirs(target, exist_ok=True)
                below = os.path.join(path, "")
                if any(mount.startswith(below) and mount != path for mount in self._mounts):
                    for name in self._entries(path):
                        self._mirror(below + name)
                elif not self._overlay(path, target):
                    _bind(path, target)

    def _entries(self, folder: str) -> set[str]:
        """A folder such as /home may let one pass through it, and not list it."""
        below = os.path.join(folder, "")
        known = [*self._mounts, *self._settings["writable"]]
        names = {path[len(below) :].partition("/")[0] for path in known if path.startswith(below)}
        with contextlib.suppress(PermissionError):
            names.update(os.listdir(folder))
        return names - {""}

    def _overlay(self, folder: str, target: str) -> bool:
        """The writes go to the disk if its file system can hold a layer, and else to memory."""
        lower = os.open(folder, os.O_PATH)  # a comma or a colon in a path would end the option
        try:
            for base in (self._settings["layers"], self._memory):
                self._count += 1
                os.chdir(base)
                upper, work = f"upper{self._count}", f"work{self._count}"
                os.mkdir(upper)
                os.mkdir(work)
                self._prepare(folder, upper)
                options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
                with contextlib.suppress(OSError):
                    _mount("overlay", target, "overlay", options=options + self._options)
                    self.overlaid.append(folder)
                    return True
        finally:
            os.close(lower)
        return False

    def _prepare(self, folder: str, upper: str) -> None:
        """In a user namespace the kernel cannot copy another's folder up, to write below it."""
        for path in self._settings["writable"]:
            if path.startswith(folder + "/") and os.path.isdir(path):
                os.makedirs(upper + path.removeprefix(folder), exist_ok=True)


def _start_loopback() -> None:
    """A data loader's workers may talk to each other over it."""
    with socket.socket() as any_socket:
        request = struct.pack("16sH22x", b"lo", _UP)
        _checked(_libc.ioctl(any_socket.fileno(), _SET_INTERFACE_FLAGS, request), "starting lo")


def _drop_privileges() -> None:
    for capability in range(64):
        if capability not in _FILE_CAPABILITIES:
            done = _libc.prctl(_DROP_CAPABILITY, capability, 0, 0, 0)
            if ctypes.get_errno() != errno.EINVAL:  # the kernel has fewer
                _checked(done, "dropping a capability")
    _checked(_libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "dropping privileges")
    with open("/proc/self/oom_score_adj", "w") as file:  # if memory runs out, it goes first
        file.write("1000")


def _confine(settings: Settings, is_unprivileged: bool) -> None:
    working_folder = os.getcwd()
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    root = _Root(settings, is_unprivileged)
    root.build()
    if not root.overlaid:
        raise OSError(errno.ENODEV, "the kernel mounts no overlay")
    if not settings["network"]:
        _start_loopback()
    os.chroot(root.path)
    os.chdir(working_folder)
    _drop_privileges()


def _supervise(program: list[str]) -> NoReturn:
    """This is process 1 of the namespace. When it ends, the kernel ends all the others."""
    child = os.fork()
    if child == 0:
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has had them ignored
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execv(program[0], program)
        except OSError as error:
            print(f"cannot start {program[0]}: {error.strerror}", flush=True)
            os._exit(127)
    while True:
        ended, status = os.wait()
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else _SIGNALLED - code)


def _remove(folder: str) -> None:
    for parent, folders, _files in os.walk(folder):
        for name in folders:  # an overlay leaves one that nobody may enter
            if not os.path.islink(os.path.join(parent, name)):
                with contextlib.suppress(OSError):
                    os.chmod(os.path.join(parent, name), 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _run_confined(settings: Settings, program: list[str]) -> NoReturn:
    refusal = os.open(os.path.join(settings["shared"], REFUSAL_FILE), os.O_WRONLY | os.O_CREAT)
    try:
        is_unprivileged = _enter_namespaces(settings["network"])
        first = os.fork()
        if first != 0:
            os._exit(os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]))
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        _confine(settings, is_unprivileged)
    except (OSError, RuntimeError) as error:
        os.write(refusal, os.fsencode(getattr(error, "strerror", None) or str(error)))
        os._exit(1)
    os.close(refusal)
    _supervise(program)


def main() -> None:
    """This process stays outside, so that it can clean up after a shardctl that was killed."""
    settings: Settings = json.loads(sys.argv[1])
    parent = os.getppid()
    child = os.fork()
    if child == 0:
        _run_confined(settings, sys.argv[2:])
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if os.getppid() != parent:
        _remove(settings["layers"])
        _remove(settings["shared"])
    if code > _SIGNALLED and code - _SIGNALLED in signal.valid_signals():
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(code - _SIGNALLED, signal.SIG_DFL)
        _libc.prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, so that it leaves no core file
        signal.raise_signal(code - _SIGNALLED)
    sys.exit(code)


if __name__ == "__main__":
    main()
