"""No output loses a file."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import cli, shell, write

import shardctl

MODEL = ["gpt3-52k", "-t", "v5e-4"]
MATRIX = '[[matrix]]\nmodels = ["run.yml"]\ntopologies = ["v5e-4"]\n'


@pytest.fixture(autouse=True)
def project():
    write("parent.yml", "base_config: base.yml")
    write("run.yml", "base_config: parent.yml\nmodel_name: gpt3-52k")
    write("models/gpt3-52k.yml", "base_emb_dim: 64")
    write("rules.yml", "rules: [[embed, fsdp]]")
    write("shardctl.toml", MATRIX)


@pytest.mark.parametrize(
    "redirected",
    [
        "/dev/stdout >> log",
        "/dev/stderr 2>> log",
        "/dev/fd/3 3>> log",
        "/proc/self/fd/1 >> log",
        "link >> log",
        "log >> log",
        "- >> log",
    ],
)
@pytest.mark.parametrize(
    ("command", "printed"),
    [("show gpt3-52k -t v5e-4 --format markdown -o", "### gpt3"), ("verify --junit", "<testsuite")],
)
def test_a_stream_is_appended_to(command, printed, redirected):
    write("log", "earlier\n")
    Path("link").symlink_to("/dev/stdout")
    shell(f"shardctl {command} {redirected}")
    assert Path("log").read_text().startswith("earlier\n")
    assert printed in Path("log").read_text()


def test_two_writes_to_one_stream_do_not_overlap():
    shell("shardctl verify --junit /dev/stdout > log")
    assert Path("log").read_text().startswith("<?xml")
    assert "1 missing" in Path("log").read_text()


def test_a_pipe_stays_a_pipe():
    os.mkfifo("pipe")
    printed = shell("shardctl dump gpt3-52k -t v5e-4 -o pipe & cat pipe; wait").stdout
    assert json.loads(printed)["model"] == "gpt3-52k"
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("dump run.yml -t v5e-4 -o run.yml", "run.yml"),
        ("dump run.yml -t v5e-4 -o ./models/../parent.yml", "parent.yml"),
        ("dump run.yml -t v5e-4 -o models/gpt3-52k.yml", "models/gpt3-52k.yml"),
        ("dump run.yml -t v5e-4 -o soft", "run.yml"),
        ("dump run.yml -t v5e-4 -o hard", "run.yml"),
        ("dump - -t v5e-4 -o parent.yml < parent.yml", "parent.yml"),
        ("dump gpt3-52k -t v5e-4 --rules rules.yml -o rules.yml", "rules.yml"),
        ("show gpt3-52k -t v5e-4 -o shardctl.toml", "shardctl.toml"),
        ("show a.json --format html -o a.json", "a.json"),
        ("verify --junit shardctl.toml", "shardctl.toml"),
        ("verify --junit run.yml", "run.yml"),
    ],
)
def test_an_input_is_never_replaced(command, file):
    cli("dump", *MODEL, "-o", "a.json")
    os.symlink("run.yml", "soft")
    os.link("run.yml", "hard")
    before = Path(file).read_text()
    done = shell(f"shardctl {command}")
    assert done.returncode == 2
    assert "one of the inputs" in done.stderr
    assert Path(file).read_text() == before


@pytest.mark.parametrize("file", ["model.py", "sizes.py", "width.txt"])
def test_what_live_code_reads_is_an_input(file):
    write("width.txt", "8")
    write("sizes.py", "WIDTH = int(open('width.txt').read())")
    write("model.py", "import jax, sizes\ndef build(): return jax.numpy.zeros(sizes.WIDTH)")
    assert "one of the inputs" in cli("dump", "model.py:build", "--mesh", "x=1", "-o", file).err


def test_the_python_api_spares_its_input_too():
    dump = shardctl.load("run.yml", topology="v5e-4")
    with pytest.raises(shardctl.ShardctlError, match="one of the inputs"):
        shardctl.save(dump, "run.yml")


def test_a_dump_may_replace_a_dump():
    cli("dump", *MODEL, "-o", "a.json")
    assert cli("dump", "a.json", "-t", "v5e-8", "-o", "a.json").status == 0
    assert shardctl.load("a.json").topology.devices == 8


def test_a_link_stays_a_link():
    write("real.json", "old")
    os.symlink("real.json", "link.json")
    cli("dump", *MODEL, "-o", "link.json")
    assert Path("link.json").is_symlink()
    assert shardctl.load("real.json").model == "gpt3-52k"


def test_a_read_only_file_is_refused():
    Path(write("a.json", "old")).chmod(0o444)
    assert "read-only" in cli("dump", *MODEL, "-o", "a.json").err
    assert Path("a.json").read_text() == "old"


@pytest.mark.parametrize("path", ["newdir/", "newdir/.", "models", ""])
def test_a_folder_is_no_file_name(path):
    assert cli("dump", *MODEL, "-o", path).status == 2
    assert not Path("newdir").exists()


def test_a_socket_is_refused():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        assert "a disk or a socket" in cli("dump", *MODEL, "-o", "socket").err


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli("dump", *MODEL, "--output=~/a.json")
    assert Path("home/a.json").exists()
    assert cli("show", "~/a.json").status == 0


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_a_write_leaves_no_temporary_file(name):
    script = f"""
import os, signal
from shardctl.cli.main import main
signal.signal(signal.{name}, signal.SIG_DFL)
os.fsync = lambda _: signal.raise_signal(signal.{name})
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "verify", "--update"])
    assert done.returncode < 0
    assert [path for path in Path("shardings").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("command", ["--help", "show --help", "--version", "list checks"])
def test_a_full_disk_is_a_message(command):
    done = shell(f"shardctl {command} > /dev/full")
    assert done.returncode == 2
    assert done.stderr == "error: cannot write the output: no space left on device\n"


@pytest.mark.parametrize("module", ["typer", "shardctl.cli.plan"])
def test_ctrl_c_during_start_up_prints_nothing(module):
    interrupting = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda _, of: of[:1] == ("{module}",) and signal.raise_signal(signal.SIGINT))
from shardctl.__main__ import main
main()
"""
    done = subprocess.run([sys.executable, "-c", interrupting, "plan"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_long_list_of_options_is_in_groups():
    sections = cli("plan", "--help").out.split("\n\n")
    counts = [section.count("\n  -") for section in sections]
    assert sum(counts) > 25
    assert max(counts) < 10
