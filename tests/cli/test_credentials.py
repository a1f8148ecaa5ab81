"""A credential reaches no output. Each command has a fresh process, which knows no secret yet."""

import shlex
import subprocess
from pathlib import Path

import pytest
from conftest import SHARDCTL, cli, write

import shardctl

SECRET = "s3cr3tValue"


def printed(command):
    words = shlex.split(command.replace("SECRET", SECRET))
    done = subprocess.run([*SHARDCTL, *words], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "show 'llama2-7b hf_access_token=SECRET' -t v5e-16",
        "show 'configs/run.yml hf_access_token=SECRET' -t v5e-16",
        "show 'llama2-7b hf_access_token SECRET' -t v5e-16",
        "verify hf_access_token=SECRET",
        "verify hf_access_token SECRET",
        "list hf_access_token=SECRET",
        "hf_access_token=SECRET show",
        "show llama2-7b -t v5e-16 hf_access_token:SECRET",
        "show llama2-7b -t v5e-16 hf_access_token: SECRET",
        "show llama2-7b -t v5e-16 hf_access_token= SECRET",
        "show llama2-7b -t v5e-16 hf_access_token = SECRET",
        "show llama2-7b -t v5e-16 --hf-access-token=SECRET",
        "show llama2-7b -t v5e-16 hf_acess_token=SECRET",
        "show llama2-7b -t v5e-16 'weight_dtype=bfloat16 hf_access_token=SECRET'",
        "show llama2-7b -t hf_access_token=SECRET",
        "show llama2-7b -t v5e-16 --slices hf_access_token=SECRET",
        "show llama2-7b -t v5e-16 --mesh hf_access_token=SECRET",
        "show llama2-7b -t v5e-16 --rules hf_access_token=SECRET",
        "show llama2-7b -t v5e-16 --ignore hf_access_token:SECRET",
        "show https://me:SECRET@example.com/config.json",
        "diff llama2-7b hf_access_token=SECRET -t v5e-16",
        "diff llama2-7b 'llama2-7b --slices hf_access_token=SECRET'",
    ],
)
def test_arguments(command):
    text = printed(command)
    assert "rror" in text  # ours is "error", and Typer's is "Error"
    assert SECRET.lower() not in text.lower()


@pytest.mark.parametrize(
    "statement",
    [
        "raise ValueError({'hf_access_token': TOKEN})",
        'raise ValueError(json.dumps({"hf_access_token": TOKEN}))',
        "raise ValueError([('hf_access_token', TOKEN)])",
        "print('Config param hf_access_token:', TOKEN); raise SystemExit",
        "raise ValueError('Authorization: Bearer ' + TOKEN)",
    ],
)
def test_what_live_code_says(statement):
    write("settings.py", f"TOKEN = {SECRET!r}")
    write("model.py", f"import json\nfrom settings import TOKEN\n{statement}")
    text = printed("show model.py:build --verbose")
    assert "***" in text
    assert SECRET not in text


def test_a_value_from_the_environment_is_known_without_its_key(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    write("model.py", "import os\nraise KeyError(os.environ['HF_TOKEN'])")
    assert "KeyError: '***'" in printed("show model.py:build")


@pytest.mark.parametrize("form", ["text", "json", "markdown", "github"])
def test_a_matrix(form):
    models = [f"default hf_access_token={SECRET}", f"default x=1 hf_access_token:{SECRET}"]
    write("shardctl.toml", f'[[matrix]]\nmodels = {models}\ntopologies = ["v5e-16"]')
    assert SECRET not in printed(f"verify --update --junit report.xml --format {form}")
    files = [Path("report.xml"), *Path("shardings").rglob("*.json")]
    for file in files:
        assert SECRET not in str(file)
        assert SECRET not in file.read_text()


@pytest.mark.parametrize("keyword", ["token", "auth", "api_key"])
def test_a_keyword_argument_reaches_no_snapshot_or_report(keyword):
    write("m.py", "import jax.numpy as jnp\ndef build(**_): return {'w': jnp.zeros((8, 8))}\n")
    models = f'models = ["m.py:build {keyword}={SECRET}"]'
    write("shardctl.toml", f'[[matrix]]\n{models}\ntopologies = ["v5e-8"]\nmesh = "x=8"\n')
    text = printed("verify --update --junit report.xml")
    (snapshot,) = Path("shardings").rglob("*.json")
    text += str(snapshot) + snapshot.read_text() + Path("report.xml").read_text()
    assert SECRET.lower() not in text.lower()


def test_the_python_api():
    with pytest.raises(shardctl.ShardctlError) as raised:
        shardctl.load(f"configs/run.yml hf_access_token:{SECRET}")
    assert SECRET not in str(raised.value)
    assert SECRET not in repr(raised.value)


def test_an_array_may_be_called_a_token():
    write("m.yml", "mesh: {x: 2}\narrays: {cls_token: [4], secret/kernel: [4]}")
    assert "***" not in cli("show", "m.yml").out
