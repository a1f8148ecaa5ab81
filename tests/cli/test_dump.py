import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from conftest import FIXTURES, ROOT, SHARDCTL, cli, shell, write
from hypothesis import given
from hypothesis import strategies as st

import shardctl
from shardctl.core.dumpfile import encode

SCHEMA = json.loads((ROOT / "docs/dump.schema.json").read_text())
ZERO1 = "shard_optimizer_over_data=true ici_fsdp_parallelism=1 ici_data_parallelism=-1"
SOURCES = [
    "llama2-13b",
    "deepseek3-671b-2dfsdp",
    "gpt-oss-20b optimizer_memory_host_offload=true",
    "gemma4-26b opt_type=muon",
    f"qwen3-next-80b-a3b {ZERO1}",
    "mixtral-8x7b ici_expert_parallelism=2 dcn_fsdp_parallelism=-1 dcn_data_parallelism=1",
    str(FIXTURES / "mistakes/renamed-axis.yml"),
    str(FIXTURES / "mistakes/patterns-from-another-model.yml"),
    str(FIXTURES / "mistakes/stacked-without-a-name.yml"),
]
MESHES = [None, None, "fsdp=-1", "data=-1", "data=2,fsdp=-1,expert=2", "data=-1,expert=4"]


def state(*words, **options):
    """The dump without its activations, which only a config can move."""
    try:
        return encode(shardctl.load(*words, **options)._replace(activations=None))
    except shardctl.ShardctlError:
        return "refused"


@given(
    source=st.sampled_from(SOURCES),
    topology=st.sampled_from(["v5e-16", "v5p-64", "8xH100", "32xH100", "tpu7x-8"]),
    slices=st.sampled_from([None, 2]),
    mesh=st.sampled_from(MESHES),
)
def test_sharding_a_dump_afresh_gives_the_state_of_its_source(source, topology, slices, mesh):
    if source.endswith(".yml"):  # it names its own topology
        words = [source]
        first = shardctl.load(source)
    else:
        words = source.split()
        first = shardctl.load(*words, topology="v6e-32")
    shardctl.save(first, "first.json")
    assert encode(shardctl.load("first.json")) == encode(first)
    target = {"topology": topology, "slices": slices, "mesh": mesh}
    assert state("first.json", **target) == state(*words, **target)
    jsonschema.validate(json.loads(encode(first)), SCHEMA)


def test_a_dump_is_not_taken_where_maxtext_would_build_other_arrays():
    source = ["llama3.1-8b", "-t", "v5p-32"]
    pipelined = ["--mesh", "stage=2,fsdp=-1"]
    cli("dump", *source, "-o", "a.json")
    assert "other arrays" in cli("dump", "a.json", *pipelined).err
    assert "pipeline_module" in cli("dump", *source, *pipelined).out


def test_the_format():
    write(
        "m.yml",
        "model: tiny\n"
        "topology: v5e-16\n"
        "mesh: {data: 1, fsdp: -1}\n"
        "rules: [[mlp, fsdp], [embed, data]]\n"
        "arrays: {params/mlp/kernel: {shape: [8192, 28673], logical: [embed, mlp]}}",
    )
    result = cli("dump", "m.yml")
    assert result.status == 0
    assert "[indivisible]" in result.err
    assert result.out.splitlines() == [
        "{",
        '  "format": "shardctl/1",',
        '  "model": "tiny",',
        '  "topology": {"name": "v5e-16", "slices": 1, "devices": 16},',
        '  "mesh": {"data": 1, "fsdp": 16},',
        '  "mesh_axes": ["data", "fsdp"],',
        '  "across_slices": {},',
        '  "layout": {"sizes": {"fsdp": -1}},',
        '  "rules": [',
        '    ["mlp", ["fsdp"]],',
        '    ["embed", ["data"]]',
        "  ],",
        '  "totals": {"parameters": 234889216, "bytes_per_device": 58753024},',
        '  "arrays": {',
        '    "params/mlp/kernel": {"shape": [8192, 28673], "dtype": "float32", '
        '"logical": ["embed", "mlp"], "spec": [["data"], ["fsdp"]], '
        '"shard_shape": [8192, 1793], "bytes_per_device": 58753024}',
        "  }",
        "}",
    ]


def test_unknown_fields_are_ignored_and_a_newer_format_is_refused():
    dump = cli("dump", "default", "-t", "v5e-16").json
    dump["later"] = 1
    dump["layout"]["later"] = 1
    dump["arrays"]["step"]["later"] = 1
    write("a.json", json.dumps(dump))
    assert cli("diff", "a.json", "default -t v5e-16").status == 0

    dump["format"] = "shardctl/2"
    write("b.json", json.dumps(dump))
    result = cli("show", "b.json")
    assert result.status == 2
    assert "shardctl/2" in result.err


def test_path_rules_reach_the_slots_and_spare_the_counters():
    write("r.yml", "path_rules:\n  - ['^params/.*wo/', [null, null, fsdp]]\n  - ['.*', [null]]")
    dump = shardctl.load("default", topology="v5e-16", rules="r.yml")
    sharded = [path for path, array in dump.arrays.items() if array.axes]
    assert sharded == [
        "params/decoder/layers/mlp/wo/kernel",
        "opt_state/0/mu/decoder/layers/mlp/wo/kernel",
        "opt_state/0/nu/decoder/layers/mlp/wo/kernel",
    ]
    assert dump.arrays["step"].spec == ()


@pytest.mark.parametrize(
    "release", sorted((FIXTURES / "releases").iterdir()), ids=lambda folder: folder.name
)
def test_what_a_release_stored_still_opens_whole(release):
    assert cli("verify", "--config", release / "shardctl.toml").status == 0
    for file in release.glob("*.json"):
        stored = json.loads(file.read_text())
        again = cli("dump", file).json
        jsonschema.validate(again, SCHEMA)
        arrays = stored.pop("arrays")
        assert stored.items() <= again.items()
        for path, fields in arrays.items():
            assert fields.items() <= again["arrays"][path].items(), path
    for file in release.glob("shardings/**/*.json"):
        jsonschema.validate(json.loads(file.read_text()), SCHEMA)
    for file in release.glob("traces/*.json"):
        assert cli("diff", file, file).status == 0


def test_a_full_disk_leaves_the_old_dump():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    write("a.json", "old")
    done = subprocess.run(
        [*SHARDCTL, "dump", "default", "-t", "v5e-16", "-o", "a.json"],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.returncode == 2
    assert "cannot write" in done.stderr
    assert os.listdir() == ["a.json"]
    assert Path("a.json").read_text() == "old"


def test_ctrl_c_and_a_failed_run_leave_the_old_dump(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    write("a.json", "old")
    assert cli("dump", "default", "-t", "v5e-17", "-o", "a.json").status == 2
    monkeypatch.setattr(os, "fsync", interrupt)
    assert cli("dump", "default", "-t", "v5e-16", "-o", "a.json").status == 130
    assert os.listdir() == ["a.json"]
    assert Path("a.json").read_text() == "old"


@pytest.mark.parametrize("command", ["dump", "show --all"])
def test_head_is_quiet(command):
    done = shell(f"shardctl {command} llama3.1-70b -t v5p-128 scan_layers=false | head -n 1")
    assert done.returncode == 0
    assert done.stderr == ""
    assert done.stdout.count("\n") == 1


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "dump default -t v5e-16",
        "show a.json",
        "diff a.json a.json",
        "check a.json",
        "plan a.json",
    ],
)
def test_jax_is_not_imported(words):
    cli("dump", "default", "-t", "v5e-16", "-o", "a.json")
    script = """
import sys
from shardctl.cli.main import run
assert run(sys.argv[1:]) == 0
assert "jax" not in sys.modules, "jax is imported"
assert "numpy" not in sys.modules, "numpy is imported"
"""
    command = [sys.executable, "-c", script, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_dump_without_its_format_is_an_array_list():
    dump = cli("dump", "default", "-t", "v5e-16").json
    del dump["format"], dump["activations"]
    listed = cli("dump", write("list.json", json.dumps(dump)))
    assert listed.status == 0, listed.err
    assert listed.json["arrays"] == dump["arrays"]
