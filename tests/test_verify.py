import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import cli, write

MATRIX = """\
snapshots = "shardings"

[[matrix]]
models = ["llama3.1-8b", "configs/run.yml model_name=qwen3-4b"]
topologies = ["v5e-256", "8×H100"]
slices = [1, 4]
set = ["weight_dtype=bfloat16"]
"""


@pytest.fixture(autouse=True)
def project():
    write("shardctl.toml", MATRIX)
    write("configs/run.yml", "base_config: base.yml")


def snapshots():
    return sorted(str(path.relative_to("shardings")) for path in Path("shardings").rglob("*") if path.is_file())


def test_missing_then_written_then_same(monkeypatch):
    assert (cli("verify").status, Path("shardings").exists()) == (1, False)
    assert cli("verify", "--update").out == "8 cases: 8 written.\n"
    assert snapshots()[-4:] == [
        f"llama3.1-8b/{name}.json" for name in ("8xH100", "8xH100_4-slices", "v5e-256", "v5e-256_4-slices")
    ]
    monkeypatch.chdir("configs")
    assert cli("verify")[:2] == (0, "8 cases: 8 same.\n")
    assert cli("verify", "-k", "LLAMA*h100").out == "2 cases: 2 same.\n"
    assert cli("verify", "-k", "mistral").status == 2


def test_one_cause_over_all_cases_is_reported_once(snapshot):
    cli("verify", "--update")
    write("shardctl.toml", MATRIX.replace('16"]', '16", "logical_axis_rules=[[embed_vocab,[]]]"]'))
    result = cli("verify", "--junit", "report.xml")
    assert (result.status, result.out.count("placement:")) == (1, 1)
    assert result.out == snapshot
    assert ElementTree.parse("report.xml").getroot().attrib == {"tests": "8", "failures": "8", "errors": "0"}
    assert cli("verify", "--format", "github").out.startswith("::error file=shardings/llama3.1-8b/v5e-256.json,line=")


def test_update_deletes_only_what_it_wrote():
    cli("verify", "--update")
    write("shardings/README.md", "ours")
    write("shardings/other.json", '{"ours": true}')
    shutil.copy("shardings/llama3.1-8b/v5e-256.json", "shardings/kept.json")
    write("shardctl.toml", MATRIX.replace("[1, 4]", "[1]"))
    assert "5 orphaned" in cli("verify").out
    assert cli("verify", "--update", "-k", "H100").status == 0
    assert len(snapshots()) == 9
    assert "verify did not write these" in cli("verify", "--update").out
    assert len(snapshots()) == 7
    assert {"README.md", "other.json", "kept.json"} < set(snapshots())


def test_a_broken_case_hides_no_other_and_keeps_its_snapshot():
    cli("verify", "--update")
    before = snapshots()
    write("configs/run.yml", "base_config: [")
    write("shardctl.toml", MATRIX.replace("bfloat16", "float16"))
    result = cli("verify")
    assert (result.status, "4 changed, 4 broken" in result.out, result.out.count("broken:")) == (2, True, 1)
    assert (cli("verify", "--update").status, snapshots()) == (2, before)


def test_update_mends_a_conflict_but_leaves_a_newer_format():
    cli("verify", "--update")
    conflicted, newer = Path("shardings/llama3.1-8b/v5e-256.json"), Path("shardings/llama3.1-8b/8xH100.json")
    conflicted.write_text("<<<<<<< HEAD\n" + conflicted.read_text())
    newer.write_text(newer.read_text().replace("shardctl/1", "shardctl/2"))
    assert "merge-conflict" in cli("verify").out
    assert "1 written, 6 same, 1 broken" in cli("verify", "--update").out
    assert "shardctl/2" in newer.read_text()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MATRIX.replace("topologies", "topology"), "shardctl.toml:5 help did you mean topologies"),
        (MATRIX.replace("[1, 4]", "[0]"), "shardctl.toml:6"),
        (MATRIX + "slices = 2", "duplicate key"),
        (MATRIX[:-5], "cut off"),
        ('snapshots = "x"', "no [[matrix]]"),
        (MATRIX + '[[matrix]]\nmodels = "llama3.1-8b"\ntopologies = "v5e-256"', "give each [[matrix]] a name"),
    ],
)
def test_mistakes_in_the_file(text, said):
    write("shardctl.toml", text)
    result = cli("verify")
    assert (result.status, said in result.words) == (2, True), result.err


def test_a_misspelt_topology_deletes_nothing():
    cli("verify", "--update")
    write("shardctl.toml", MATRIX.replace("v5e-256", "v5e-255"))
    assert "--update" not in cli("verify").out
    result = cli("verify", "--update")
    assert (result.status, len(snapshots())) == (2, 8)
    assert "nothing is deleted while a case is broken" in result.words


def test_a_change_is_placed_at_the_rule_that_made_it_and_says_what_no_longer_fits(monkeypatch):
    rules = "base_config: base.yml\nlogical_axis_rules:\n- [norm, []]\n- [embed, [{}]]"
    write("shardctl.toml", '[[matrix]]\nmodels = ["configs/run.yml model_name=llama3.1-8b"]\ntopologies = ["8xH100"]')
    write("configs/run.yml", rules.format("fsdp"))
    cli("verify", "--update")
    assert snapshots() == ["configs_run.yml_llama3.1-8b/8xH100.json"]
    write("configs/run.yml", rules.format(""))
    monkeypatch.chdir("configs")
    assert cli("verify", "--format", "github").out.startswith("::error file=run.yml,line=4,")
    assert "more than a device holds in 1 case" in cli("verify").words
    assert "run `shardctl verify --update`." in cli("verify", "--format", "markdown").out
