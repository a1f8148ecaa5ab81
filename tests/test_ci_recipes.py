"""The recipes of docs/ci.md, run by git, pre-commit and actionlint themselves."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, cli, shell, write
from test_docs import follow

WORKFLOW = Path(".github/workflows/sharding.yml")
SNAPSHOT = "shardings/llama3.1-70b/v5p-128.json"


@pytest.fixture(autouse=True)
def project(repository, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path_factory.mktemp("pre-commit")))
    shell("git commit -q --allow-empty -m start && git tag before-snapshots", check=True)
    follow(ROOT / "docs/ci.md")
    shell("git add . && git commit -qm recipes", check=True)


def change_the_dtype(dtype="float32"):
    write("shardctl.toml", Path("shardctl.toml").read_text().replace("bfloat16", dtype))


def run_the_workflow(base):
    """The exit status of each shardctl step that GitHub would run, and the job's summary."""
    shell(f"git update-ref refs/remotes/origin/main {base}", check=True)
    variables = os.environ | {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": "summary.md"}
    statuses = []
    for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["sharding"]["steps"]:
        is_skipped = any(statuses) and step.get("if") != "${{ !cancelled() }}"
        if step.get("run", "").startswith("shardctl") and not is_skipped:
            statuses.append(shell(step["run"], env=variables).returncode)
    return statuses, Path("summary.md").read_text()


def test_the_script_catches_a_change():
    assert shell("sh check-sharding.sh").returncode == 0
    change_the_dtype()
    assert shell("sh check-sharding.sh").returncode == 1


def test_the_workflow_summarizes_updated_snapshots():
    change_the_dtype()
    cli("verify", "--update")
    statuses, summary = run_the_workflow("HEAD")
    assert statuses == [0, 0, 0]
    assert "bfloat16 → float32" in summary


def test_the_summary_is_written_after_verify_fails():
    change_the_dtype()
    statuses, _ = run_the_workflow("HEAD")
    assert statuses == [0, 1, 0]


def test_each_recipe_stops_a_launch_that_does_not_fit():
    matrix = Path("shardctl.toml").read_text()
    write("shardctl.toml", matrix.replace("set = [", 'set = ["per_device_batch_size=64", '))
    cli("verify", "--update")
    assert run_the_workflow("HEAD")[0] == [1, 0, 0]
    assert shell("sh check-sharding.sh").returncode == 1
    shell("pre-commit install", check=True)
    assert "exceeds-memory" in shell("git commit -am larger").stderr


def test_the_pull_request_that_adds_the_first_snapshots():
    statuses, summary = run_the_workflow("before-snapshots")
    assert statuses == [0, 0, 0]
    assert "8 added" in summary


@pytest.mark.actionlint
def test_the_workflow_passes_actionlint():
    done = subprocess.run([os.environ["ACTIONLINT"], WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_hook_stops_a_commit_until_the_snapshots_are_updated():
    shell("pre-commit install", check=True)
    change_the_dtype()
    stopped = shell("git commit -am wider")
    assert stopped.returncode == 1
    assert "bfloat16 → float32" in stopped.stderr
    cli("verify", "--update")
    assert shell("git commit -am wider").returncode == 0


def test_the_hook_takes_the_launch_files_that_changed():
    shell("pre-commit install", check=True)
    write("launches/large.sh", (ROOT / "examples/launch.sh").read_text())
    stopped = shell("git add . && git commit -m launch")
    assert stopped.returncode == 1
    assert "launches/large.sh:6" in stopped.stderr


def test_the_diff_driver_shows_what_moved():
    change_the_dtype()
    cli("verify", "--update")
    assert shell("git diff shardings", check=True).stdout.count("bfloat16 → float32") == 8


def test_the_diff_driver_on_new_deleted_and_renamed_files():
    shell(f"git mv {SNAPSHOT} shardings/moved.json", check=True)
    shown = shell("git diff --cached --no-renames", check=True).stdout
    assert "shardings/moved.json is new" in shown
    assert f"{SNAPSHOT} is deleted" in shown
    assert "No differences" in shell("git diff --cached -M", check=True).stdout


def test_the_diff_driver_during_a_conflict():
    for branch, dtype in (("theirs", "float16"), ("ours", "float32")):
        shell(f"git checkout -q -b {branch} main", check=True)
        change_the_dtype(dtype)
        cli("verify", "--update")
        shell(f"git commit -qam {branch}", check=True)
    assert shell("git merge theirs").returncode == 1
    assert f"{SNAPSHOT} is unmerged" in shell("git diff --cached", check=True).stdout
    assert "merge-conflict markers" in shell("git diff HEAD", check=True).stderr
