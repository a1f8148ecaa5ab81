import contextlib
import io
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import pytest
from hypothesis import HealthCheck, settings

from shardctl.cli.main import run

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
EXAMPLES = ROOT / "examples"
SHARDCTL = [sys.executable, "-m", "shardctl"]

# Variables of the developer's shell that would change what a command does.
UNSET_PREFIXES = ("M_", "GIT_", "XLA_CLIENT_", "XLA_PYTHON_CLIENT_")
UNSET_NAMES = ("NO_COLOR", "FORCE_COLOR", "VIRTUAL_ENV", "CONDA_PREFIX")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_runtest_setup(item):
    major, minor, *_ = version("jax").split(".")
    if item.get_closest_marker("recent_jax") and (int(major), int(minor)) < (0, 7):
        pytest.skip("its reference is a newer JAX")
    if item.get_closest_marker("libtpu") and os.environ.get("WITHOUT_LIBTPU"):
        pytest.skip("WITHOUT_LIBTPU is set, so nothing compiles for a TPU")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """Both streams, however they were wrapped."""
        return " ".join((self.out + self.err).split())


def _captured_stream():
    return io.TextIOWrapper(io.BytesIO(), encoding="utf-8", errors="backslashreplace")


def _text_of(stream):
    stream.flush()
    return stream.buffer.getvalue().decode()


def cli(*arguments):
    """Runs the command line in this process. A bug fails the test, whatever status it expects."""
    out = _captured_stream()
    err = _captured_stream()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run([str(argument) for argument in arguments])
    result = Result(status, out=_text_of(out), err=_text_of(err))
    assert "shardctl has a bug" not in result.err, result.err
    return result


def shell(script, **options):
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True, **options
    )


def unprivileged(*arguments):
    """Runs the command line as one for whom permissions count, which they do not for root."""
    prefix = []
    if os.geteuid() == 0:
        prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    done = subprocess.run([*prefix, *SHARDCTL, *arguments], capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return path


def running(marker):
    """The command lines that have this in them, of the processes in sandboxes too."""
    listing = subprocess.run(["ps", "-eww", "-o", "args="], capture_output=True, text=True)
    return [line for line in listing.stdout.splitlines() if marker in line]


def environment(name):
    """The interpreter of an environment that the Makefile builds."""
    return ROOT / ".envs" / name / "bin" / "python"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(UNSET_PREFIXES) or name in UNSET_NAMES:
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("SHARDCTL_DEBUG", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def repository():
    shell("git init -q -b main .", check=True)
    shell("git config user.name test && git config user.email test@example.com", check=True)
