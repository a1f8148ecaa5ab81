import json
from pathlib import Path

import pytest
from conftest import cli, shell, write

ARRAYS = """
topology: v5e-16
mesh: {data: 1, fsdp: 4, tensor: 4}
rules: [[embed, fsdp], [mlp, tensor], [batch, [data, fsdp]]]
arrays:
  params/up: {shape: [64, 256], logical: [embed, mlp]}
  params/scale: {shape: [64]}
"""


@pytest.mark.parametrize(
    ("old", "new", "kinds", "fails_on"),
    [
        ("[embed, fsdp]", "[embed, [fsdp]]", [], []),
        ("[embed, fsdp], [mlp, tensor]", "[mlp, tensor], [embed, fsdp]", [], []),
        (
            "[[embed, fsdp], [mlp, tensor], [batch, [data, fsdp]]]",
            "[[batch, [data, fsdp]], [embed, fsdp], [mlp, tensor]]",
            ["rule"],
            ["any"],
        ),
        ("[embed, fsdp]", "[embed, [data, fsdp]]", ["latent", "rule"], ["any"]),
        ("[embed, fsdp]", "[embed, []]", ["placement", "rule"], ["any", "placement", "memory"]),
        ("{shape: [64]}", "{shape: [64], spec: [fsdp]}", ["placement"], ["any", "placement"]),
        ("{shape: [64]}", "{shape: [64], host: true}", ["placement"], ["any", "placement"]),
        ("{shape: [64]}", "{shape: [128], dtype: bf16}", ["shape", "dtype"], ["any", "placement"]),
        ("params/scale", "params/gain", ["added", "removed"], ["any", "placement"]),
        ("[embed, mlp]}", "[embed, hidden], spec: [fsdp, tensor]}", ["logical"], ["any"]),
        ("v5e-16", "v6e-16", ["mesh"], ["any"]),
        ("fsdp: 4, tensor: 4", "tensor: 4, fsdp: 4", ["mesh", "placement"], ["any", "placement"]),
    ],
)
def test_kinds_and_exit_statuses(old, new, kinds, fails_on):
    write("a.yml", ARRAYS)
    write("b.yml", ARRAYS.replace(old, new))
    changes = cli("diff", "a.yml", "b.yml", "--format", "json").json["changes"]
    assert [change["kind"] for change in changes] == kinds
    for threshold in ("any", "placement", "memory"):
        expected = 1 if threshold in fails_on else 0
        assert cli("diff", "a.yml", "b.yml", "--fail-on", threshold).status == expected, threshold


def test_the_report(snapshot):
    before = "llama3.1-70b -t v5e-256 scan_layers=false"
    after = f"{before} 'logical_axis_rules=[[embed_vocab,[]],[embed,[]],[kv,[data]]]'"
    assert cli("diff", before, after).out == snapshot
    assert cli("diff", before, before).out == "No differences in 2,172 arrays.\n"


def golden(key, spec, shape=(8, 8)):
    entry = {
        "mesh": {"axis_names": ["data", "fsdp"], "shape": {"data": 1, "fsdp": 4}},
        "partition_spec": spec,
    }
    if shape:
        entry["shape"] = shape
    return {key: entry}


def test_linen_and_nnx_spell_the_same_thing():
    linen = golden(".opt_state/[0]/.mu/['params']/['w']", [["data", "fsdp"]], shape=None)
    nnx = golden("['optimizer']/['opt_state']/[0]/['mu']/['w']/.value", ["fsdp", None])
    nnx |= golden("['model']/['rngs']/['key']/.value", [])
    write("a.json", json.dumps(linen))
    write("b.json", json.dumps(nnx))
    assert cli("diff", "a.json", "b.json").status == 0
    assert cli("diff", "a.json", "b.json", "--fail-on", "memory").status == 2


def test_memory_is_counted_in_values_where_there_is_no_dtype():
    key = ".params/['params']/['w']"
    write("a.json", json.dumps(golden(key, ["fsdp"])))
    write("b.json", json.dumps(golden(key, [])))
    result = cli("diff", "a.json", "b.json", "--fail-on", "memory", "--format", "json")
    assert result.status == 1
    assert result.json["per_device"] == {"unit": "values", "before": 16, "after": 64}


@pytest.mark.parametrize(
    "text", ["", "{}", "[]", '{"format": "shardctl/1", "arrays": {}}', "# nothing"]
)
def test_an_empty_side_is_never_no_differences(text):
    assert cli("diff", write("a.json", text), "a.json").status == 2


def test_empty_folders_are_never_no_differences():
    Path("a").mkdir()
    assert cli("diff", "a", "a").status == 2


def test_standard_input_and_process_substitution():
    dump = "shardctl dump default -t v5e-16"
    assert shell(f"{dump} | shardctl diff - <({dump})").stdout.startswith("No differences")
    assert shell(f"{dump} | shardctl diff - <({dump} head_dim=64)").returncode == 1


def test_a_side_in_git(repository):
    write("configs/base.yml", "mesh_axes: [fsdp]\nlogical_axis_rules: [[embed, fsdp]]")
    write("configs/run.yml", "base_config: base.yml\ncompile_topology: v5e-16")
    cli("dump", "configs/run.yml", "-o", "trees/one/a.json")
    shell("git add . && git commit -qm first", check=True)
    write("configs/base.yml", "mesh_axes: [fsdp]\nlogical_axis_rules: [[embed, []]]")
    assert cli("diff", "main:trees", "trees").out == "1 case: 1 same.\n"
    assert "9 of 39 arrays changed" in cli("diff", "HEAD:configs/run.yml", "configs/run.yml").out
    cli("dump", "configs/run.yml", "-o", "trees/one/a.json")
    cli("dump", "configs/run.yml", "-o", "trees/b.json")
    assert "2 cases: 1 added, 1 changed" in cli("diff", "HEAD:trees", "trees").out
    assert cli("diff", "HEAD:none", "trees").status == 2
    assert cli("diff", "origin/none:trees", "trees").status == 2


def test_forgotten_quotes_are_no_silent_pass():
    assert cli("diff", "default", "-t", "v5p-128", "default", "-t", "v5p-256").status == 2
    assert "both sides are the same" in cli("diff", "default", "-t", "v5p-128", "default").err


@pytest.fixture
def linked_folders():
    for side, topology in (("a", "v5e-4"), ("b", "v5e-8")):
        cli("dump", "gpt3-52k", "-t", "v5e-4", "-o", f"{side}/same.json")
        cli("dump", "gpt3-52k", "-t", topology, "-o", f"elsewhere/{side}/other.json")
        Path(side, "sub").symlink_to(f"../elsewhere/{side}")
        Path(side, "loop").symlink_to(".")


def test_links_to_folders_are_followed(linked_folders):
    assert "2 cases: 1 same, 1 changed" in cli("diff", "a", "b").out


def test_links_are_followed_in_git_too(linked_folders, repository):
    shell("git add . && git commit -qm first", check=True)
    assert "2 cases: 1 same, 1 changed" in cli("diff", "HEAD:a", "HEAD:b").out


def test_a_broken_link_is_no_pass(linked_folders):
    shell("rm -r elsewhere", check=True)
    assert cli("diff", "a", "b").status == 2


def test_a_compressed_dump_hides_no_plain_one():
    for side, topology in (("a", "v5e-4"), ("b", "v5e-8")):
        cli("dump", "gpt3-52k", "-t", topology, "-o", f"{side}/x.json")
        cli("dump", "gpt3-52k", "-t", "v5e-4", "-o", f"{side}/x.json.gz")
    assert "1 changed, 1 same" in cli("diff", "a", "b").out


def test_folders_with_no_case_in_common_do_not_pass_on_memory():
    for side in "ab":
        cli("dump", "gpt3-52k", "-t", "v5e-4", "-o", f"{side}/{side}.json")
    assert cli("diff", "a", "b", "--fail-on", "memory").status == 1


@pytest.mark.parametrize(
    ("sides", "said"),
    [
        (["llama2-7b", "weight_dtype=bfloat16"], "B is missing"),
        (["llama2-7b", "weight_dtype=bfloat16", "scan_layers=false"], "B is missing"),
        (["llama2-7b", "weight_dtype=bfloat16 scan_layers=false"], "B is missing"),
        (["weight_dtype=bfloat16", "llama2-7b"], "A is missing"),
    ],
)
def test_a_setting_is_not_a_side(sides, said):
    result = cli("diff", *sides, "-t", "v5e-16")
    assert result.status == 2
    assert said in result.err


def test_a_side_may_still_name_its_model_by_a_setting():
    assert cli("diff", "llama2-7b", "model_name=llama2-7b", "-t", "v5e-16").status == 0
