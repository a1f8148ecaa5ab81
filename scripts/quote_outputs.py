"""Runs the commands in the docs, and puts what each prints in the `text printed` block after it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(?P<kind>[^\n]+)\n(?P<text>.*?)^```", re.MULTILINE | re.DOTALL)
PRINTED = "text printed"
LENIENT = 'set -e; shardctl() { command shardctl "$@" || test $? = 1; }\n'
REPOSITORY = "git init -q . && git config user.name docs && git config user.email docs@example.com"


def run(script: str, folder: Path) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "COLUMNS": "80", "NO_COLOR": "1"}
    command = ["bash", "-c", LENIENT + script]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{script}\n{done.stderr}")
    return done.stdout


def with_outputs(page: str, folder: Path) -> str:
    run(REPOSITORY, folder)
    (folder / "examples").symlink_to(ROOT / "examples")
    printed = ""

    def follow(block: re.Match[str]) -> str:
        nonlocal printed
        _, _, file = block["kind"].partition(" file=")
        if file:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(block["text"])
        elif block["kind"] == "sh":
            printed = run(block["text"], folder)
        elif block["kind"] == PRINTED:
            return f"```{PRINTED}\n{printed}```"
        return block[0]

    return BLOCK.sub(follow, page)


if __name__ == "__main__":
    for file in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if f"```{PRINTED}\n" in file.read_text():
            with tempfile.TemporaryDirectory() as scratch:
                file.write_text(with_outputs(file.read_text(), Path(scratch)))
