"""`check` vouches for one release, so it must find out whether that is the one which would run."""

import json
import os
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, cli, write

LAUNCH = ["llama3.1-8b", "-t", "v5p-32", "per_device_batch_size=1"]


def fork_at(folder, version="0.2.7"):
    write(f"{folder}/configs/base.yml", "run_name: ''\n")
    write(f"{folder}/layers/linears.py", "")
    write(f"{folder}/__init__.py", f'__version__ = "{version}"\nopen("imported", "w")\n')


def in_the_working_folder(monkeypatch):
    fork_at("src/maxtext")
    return LAUNCH


def under_its_old_name(monkeypatch):
    fork_at("MaxText")
    return LAUNCH


def on_the_python_path(monkeypatch):
    fork_at("elsewhere/maxtext")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("elsewhere"))
    return LAUNCH


def in_the_active_environment(monkeypatch):
    fork_at("env/lib/python3.12/site-packages/maxtext")
    monkeypatch.setenv("VIRTUAL_ENV", os.path.abspath("env"))
    return LAUNCH


def installed_as_editable(monkeypatch):
    fork_at("my clone/src/maxtext")
    record = "env/lib/python3.12/site-packages/maxtext-0.2.7.dist-info/direct_url.json"
    write(record, json.dumps({"url": Path("my clone").absolute().as_uri()}))
    monkeypatch.setenv("CONDA_PREFIX", os.path.abspath("env"))
    return LAUNCH


def around_the_config(monkeypatch):
    fork_at("clone/src/maxtext")
    Path("clone/.git").mkdir()
    write("clone/runs/run.yml", "base_config: base.yml\nmodel_name: llama3.1-8b\n")
    return ["clone/runs/run.yml", *LAUNCH[1:]]


PLACES = [
    in_the_working_folder,
    under_its_old_name,
    on_the_python_path,
    in_the_active_environment,
    installed_as_editable,
    around_the_config,
]


@pytest.mark.parametrize("place", PLACES)
def test_a_fork_is_unverified_and_is_not_imported(place, monkeypatch):
    launch = place(monkeypatch)
    result = cli("check", *launch, "--format", "json")
    assert result.status == 1
    (finding,) = result.json["findings"]
    assert finding["code"] == "unverified"
    assert "differs from release 0.2.7" in finding["message"]
    assert "--live" in finding["help"]
    assert cli("plan", *launch).status == 1
    assert not Path("imported").exists()


def test_another_release_is_named():
    fork_at("maxtext", version="0.3.1")
    assert "the MaxText at hand is 0.3.1" in cli("check", *LAUNCH).words


def test_a_fork_still_gets_the_findings():
    fork_at("maxtext")
    result = cli("check", *LAUNCH, "max_target_length=3000", "--format", "json")
    assert {each["code"] for each in result.json["findings"]} == {"attention-kernel", "unverified"}


def test_the_other_commands_go_on_with_a_note():
    write("shardctl.toml", '[[matrix]]\nmodels = ["llama3.1-8b"]\ntopologies = ["v5p-32"]\n')
    assert cli("verify", "--update").status == 0
    assert cli("dump", *LAUNCH, "-o", "stock.json").status == 0
    fork_at("maxtext")
    diff = ["diff", "stock.json", " ".join(LAUNCH)]
    commands = [["show", *LAUNCH], ["dump", *LAUNCH], diff, ["verify"]]
    for command in commands:
        result = cli(*command)
        assert result.status == 0
        assert "differs from release 0.2.7" in result.words, command


def test_with_none_at_hand_the_verdict_names_the_release():
    assert "It launches and fits under MaxText 0.2.7" in cli("check", *LAUNCH).words


def test_a_config_of_another_date_is_unverified():
    result = cli("check", *LAUNCH, "--maxtext", "2026-01", "--format", "json")
    assert [each["code"] for each in result.json["findings"]] == ["unverified"]


@pytest.mark.frameworks
def test_the_release_itself_is_verified_until_a_line_of_it_changes():
    (installed,) = ROOT.glob(".envs/maxtext/lib/*/site-packages/maxtext")
    shutil.copytree(installed, "src/maxtext", ignore=shutil.ignore_patterns("*.pyc", "assets"))
    assert cli("check", *LAUNCH).status == 0

    linears = Path("src/maxtext/layers/linears.py")
    linears.write_bytes(linears.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("check", *LAUNCH).status == 0
    linears.write_text(linears.read_text().replace("= intermediate_dim", "= 8 * intermediate_dim"))
    assert "differs from release 0.2.7 in layers/linears.py" in cli("check", *LAUNCH).words
