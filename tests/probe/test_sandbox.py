"""A script can harm nothing: no file, no network, and no process that outlives it."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import SHARDCTL, cli, running, write

STEP = """
import jax, jax.numpy as jnp
step = jax.jit(lambda w: w - jax.grad(lambda w: (w ** 2).sum())(w))
step(jnp.ones(8))
"""


def trace(source, *options):
    write("train.py", source)
    return cli("trace", "-t", "1xH100", "--no-compile", *options, "--", "python", "train.py")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.name != "train.py")
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in files}


def test_it_reads_back_what_it_wrote_and_nothing_is_changed(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere, with: marks")
    write("out/old.txt", "old")
    write("log.txt", "first")
    write(elsewhere / "ckpt/100", "weights")
    Path("link").symlink_to(elsewhere)
    before = contents("."), contents(elsewhere)
    harm = f"""
import ctypes, os, shutil, subprocess
shutil.rmtree("out"); os.mkdir("out"); assert os.listdir("out") == []
open("log.txt", "a").write(" second"); os.chmod("log.txt", 0o600)
assert open("log.txt").read() == "first second"
subprocess.run("echo made > by_shell.txt", shell=True, check=True)
assert open("by_shell.txt").read() == "made\\n"
assert ctypes.CDLL(None).unlink(b"link/ckpt/100") == 0
open({str(elsewhere / "new")!r}, "w").close()
"""
    result = trace(harm + STEP)
    assert result.status == 0, result.words
    assert (contents("."), contents(elsewhere)) == before


@pytest.mark.parametrize("remote", [False, True])
def test_it_has_the_network_only_with_remote(remote):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()!r})"
        result = trace(connect + STEP, *["--remote"] * remote)
    assert result.status == (0 if remote else 2)
    assert ("ConnectionRefusedError" in result.words) != remote


def test_a_daemons_socket_file_leads_nowhere():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("daemon.sock")
        server.listen()
        result = trace("import socket; socket.socket(socket.AF_UNIX).connect('daemon.sock')")
    assert "ConnectionRefusedError" in result.words


def test_it_cannot_signal_a_process_outside():
    with subprocess.Popen(["sleep", "60"]) as bystander:
        result = trace(f"import os; os.kill({bystander.pid}, 9)")
        assert bystander.poll() is None
        bystander.kill()
    assert "ProcessLookupError" in result.words


def test_a_process_that_detaches_itself_ends_too():
    marker = f"987.{os.getpid()}"
    detach = f"import subprocess; subprocess.Popen(['sleep', {marker!r}], start_new_session=True)"
    assert trace(detach + STEP).status == 0
    assert running(marker) == []


def test_nothing_is_left_when_shardctl_is_killed(tmp_path):
    marker = f"986.{os.getpid()}"
    write("train.py", f"import subprocess; subprocess.run(['sleep', {marker!r}])")
    (tmp_path / "tmp").mkdir()
    command = [*SHARDCTL, "trace", "-t", "1xH100", "--", "python", "train.py"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path / "tmp")}) as process:
        while not running(marker):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    for _ in range(400):
        if not running(marker) and not os.listdir(tmp_path / "tmp"):
            return
        time.sleep(0.05)
    pytest.fail(f"left: {running(marker)}, {os.listdir(tmp_path / 'tmp')}")


def test_a_function_that_is_a_whole_run_stops_at_its_step():
    write("result.txt", "kept")
    body = "".join(f"    {line}\n" for line in STEP.splitlines())
    write("loop.py", f"def run():\n    open('result.txt', 'w').close()\n{body}    raise OSError")
    for command in ("trace", "check"):
        result = cli(command, "loop.py:run", "-t", "1xH100")
        assert result.status == 0, result.words
        assert "the step is <lambda>" in result.words
    assert Path("result.txt").read_text() == "kept"


def test_with_no_sandbox_a_script_is_refused_and_a_function_runs(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    result = trace("open('ran', 'w')")
    assert result.status == 2
    assert "runs only in a sandbox" in result.words and "install" in result.words
    assert not Path("ran").exists()
    write("model.py", "import jax\ndef build(): return {'w': jax.numpy.ones(8)}")
    assert cli("dump", "model.py:build", "-t", "8xH100", "--mesh", "x=8").status == 0


def test_where_the_kernel_gives_no_namespaces_it_says_so():
    write("train.py", "open('ran', 'w')")
    forbid = (
        "echo 0 > /proc/sys/user/max_user_namespaces; echo 0 > /proc/sys/user/max_mnt_namespaces"
    )
    command = [*SHARDCTL, "trace", "-t", "1xH100", "--", "python", "train.py"]
    # The limits are those of the new user namespace alone.
    done = subprocess.run(
        ["unshare", "-Ur", "sh", "-c", f'{forbid}; exec "$@"', "sh", *command],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "making a user namespace" in " ".join(done.stderr.split())
    assert not Path("ran").exists()


def test_it_needs_no_privileges():
    write("kept.txt", "kept")
    write("train.py", "import os; os.remove('kept.txt')" + STEP)
    command = [*SHARDCTL, "trace", "-t", "1xH100", "--no-compile", "--", "python", "train.py"]
    as_a_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    done = subprocess.run([*as_a_user, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("kept.txt").exists()
