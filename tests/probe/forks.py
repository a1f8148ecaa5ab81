"""A real package, as a release or a fork that has changed something in it would have it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

FIND = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


def use_fork(monkeypatch, python, package, pattern, replacement):
    """Puts a copy of the package, with this substitution made in its source, first on the path."""
    found = subprocess.run(
        [python, "-c", FIND, package], capture_output=True, text=True, check=True
    )
    changed = []

    def copy(source, destination):
        if source.endswith((".py", ".yml")):
            text, count = re.subn(pattern, replacement, Path(source).read_text())
            if count:
                changed.append(source)
                Path(destination).write_text(text)
                return
        os.symlink(source, destination)

    folder = Path("site-packages").resolve()
    shutil.copytree(Path(found.stdout.strip()).parent, folder / package, copy_function=copy)
    assert changed, f"{package} has no {pattern}"
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return folder / package
