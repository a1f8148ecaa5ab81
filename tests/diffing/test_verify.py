import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import FIXTURES, cli, shell, unprivileged, write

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
    files = [path for path in Path("shardings").rglob("*") if path.is_file()]
    return sorted(str(file.relative_to("shardings")) for file in files)


def test_missing_then_written_then_same(monkeypatch):
    assert cli("verify").status == 1
    assert not Path("shardings").exists()
    assert cli("verify", "--update").out == "8 cases: 8 written.\n"
    assert snapshots()[-4:] == [
        "llama3.1-8b/8xH100.json",
        "llama3.1-8b/8xH100_4-slices.json",
        "llama3.1-8b/v5e-256.json",
        "llama3.1-8b/v5e-256_4-slices.json",
    ]
    monkeypatch.chdir("configs")
    result = cli("verify")
    assert result.status == 0
    assert result.out == "8 cases: 8 same.\n"
    assert cli("verify", "-k", "LLAMA*h100").out == "2 cases: 2 same.\n"
    assert cli("verify", "-k", "mistral").status == 2


def test_one_cause_over_all_cases_is_reported_once(snapshot):
    cli("verify", "--update")
    with_a_rule = '"weight_dtype=bfloat16", "logical_axis_rules=[[embed_vocab,[]]]"'
    write("shardctl.toml", MATRIX.replace('"weight_dtype=bfloat16"', with_a_rule))
    result = cli("verify", "--junit", "report.xml")
    assert result.status == 1
    assert result.out.count("placement:") == 1
    assert result.out == snapshot

    suites = ElementTree.parse("report.xml").getroot()
    assert suites.attrib == {"tests": "8", "failures": "8", "errors": "0"}
    annotations = cli("verify", "--format", "github").out
    assert annotations.startswith("::error file=shardctl.toml,line=7,")


def test_update_deletes_only_what_it_wrote():
    cli("verify", "--update")
    write("shardings/README.md", "ours")
    write("shardings/other.json", '{"ours": true}')
    shutil.copy("shardings/llama3.1-8b/v5e-256.json", "shardings/kept.json")
    write("shardctl.toml", MATRIX.replace("[1, 4]", "[1]"))
    assert "5 orphaned" in cli("verify").out
    assert cli("verify", "--update", "-k", "H100").status == 0
    assert len(snapshots()) == 9
    assert "this config did not write these" in cli("verify", "--update").out
    assert len(snapshots()) == 7
    assert {"README.md", "other.json", "kept.json"} < set(snapshots())


def test_a_broken_case_hides_no_other_and_keeps_its_snapshot():
    cli("verify", "--update")
    before = snapshots()
    write("configs/run.yml", "base_config: [")
    write("shardctl.toml", MATRIX.replace("bfloat16", "float16"))
    result = cli("verify")
    assert result.status == 2
    assert "4 changed, 4 broken" in result.out
    assert result.out.count("broken:") == 1
    assert cli("verify", "--update").status == 2
    assert snapshots() == before


def test_update_mends_a_conflict_but_leaves_a_newer_format():
    cli("verify", "--update")
    conflicted = Path("shardings/llama3.1-8b/v5e-256.json")
    newer = Path("shardings/llama3.1-8b/8xH100.json")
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
        (
            MATRIX + '[[matrix]]\nmodels = "llama3.1-8b"\ntopologies = "v5e-256"',
            "give each [[matrix]] a name",
        ),
    ],
)
def test_mistakes_in_the_file(text, said):
    write("shardctl.toml", text)
    result = cli("verify")
    assert result.status == 2, result.err
    assert said in result.words


def test_a_misspelt_topology_deletes_nothing():
    cli("verify", "--update")
    write("shardctl.toml", MATRIX.replace("v5e-256", "v5e-255"))
    assert "--update" not in cli("verify").out
    result = cli("verify", "--update")
    assert result.status == 2
    assert len(snapshots()) == 8
    assert "nothing is deleted while a case is broken" in result.words


def test_a_change_is_placed_at_the_rule_that_made_it_and_says_what_no_longer_fits(
    monkeypatch, repository
):
    rules = "base_config: base.yml\nlogical_axis_rules:\n- [norm, []]\n- [embed, [{}]]"
    write(
        "shardctl.toml",
        '[[matrix]]\nmodels = ["configs/run.yml model_name=llama3.1-8b"]\ntopologies = ["8xH100"]',
    )
    write("configs/run.yml", rules.format("fsdp"))
    cli("verify", "--update")
    assert snapshots() == ["configs_run.yml_llama3.1-8b/8xH100.json"]
    write("configs/run.yml", rules.format(""))
    monkeypatch.chdir("configs")
    annotations = cli("verify", "--format", "github").out
    assert annotations.startswith("::error file=configs/run.yml,line=4,")
    assert "more than a device holds in 1 case" in cli("verify").words
    assert "run `shardctl verify --update`." in cli("verify", "--format", "markdown").out


def matrix(topology, more=""):
    return f'[[matrix]]\nmodels = ["gpt3-52k"]\ntopologies = ["{topology}"]\n{more}'


def as_released():
    """Makes the snapshots those of 0.1.0, which did not name their config."""
    for file in Path("shardings").rglob("*.json"):
        file.write_text(re.sub(r'  "config": .*\n', "", file.read_text()))


@pytest.mark.parametrize("are_old", [False, True])
def test_two_configs_share_a_folder(are_old):
    write("tpu.toml", matrix("v5e-4"))
    write("team/gpu.toml", 'snapshots = "../shardings"\n' + matrix("8xH100"))
    cli("verify", "--update", "--config", "tpu.toml")
    if are_old:
        as_released()
    assert cli("verify", "--update", "--config", "team/gpu.toml").status == 0
    assert snapshots() == ["gpt3-52k/8xH100.json", "gpt3-52k/v5e-4.json"]
    assert cli("verify", "--config", "tpu.toml").status == 0


def test_each_config_deletes_its_own_orphans_only():
    for name, topology in (("tpu", "v5e-4"), ("gpu", "8xH100")):
        cli("verify", "--update", "--config", write(f"{name}.toml", matrix(topology)))
    write("tpu.toml", matrix("v5e-8"))
    write("gpu.toml", matrix("16xH100"))
    cli("verify", "--update", "--config", "gpu.toml")
    assert snapshots() == ["gpt3-52k/16xH100.json", "gpt3-52k/v5e-4.json"]


def test_one_config_does_not_overwrite_anothers_snapshot():
    cli("verify", "--update", "--config", write("a.toml", matrix("v5e-4")))
    write("b.toml", matrix("v5e-4", 'set = ["weight_dtype=bfloat16"]'))
    assert "belongs to a.toml" in cli("verify", "--update", "--config", "b.toml").words
    assert cli("verify", "--config", "a.toml").status == 0


def test_the_snapshots_of_a_release_update_and_their_orphans_go():
    shutil.copytree(FIXTURES / "releases/0.1.0", ".", dirs_exist_ok=True)
    write("shardctl.toml", Path("shardctl.toml").read_text().replace("[2]", "[4]"))
    assert cli("verify", "--update").status == 0
    assert snapshots() == ["by-hand/arrays.yml/16xH100.json", "gpt3-52k/v5e-4_4-slices.json"]
    assert cli("verify").status == 0


def test_a_snapshot_that_a_matrix_starts_from_is_kept():
    cli("verify", "--update", "--config", write("shardctl.toml", matrix("v5e-4")))
    write("shardctl.toml", matrix("v5e-8").replace("gpt3-52k", "shardings/gpt3-52k/v5e-4.json"))
    assert cli("verify", "--update").status == 0
    assert "gpt3-52k/v5e-4.json" in snapshots()


@pytest.mark.parametrize("threshold", ["any", "placement", "memory"])
def test_a_missing_or_orphaned_snapshot_fails_every_threshold(threshold):
    assert cli("verify", "--fail-on", threshold).status == 1
    cli("verify", "--update")
    write("shardctl.toml", MATRIX.replace("[1, 4]", "[1]"))
    assert cli("verify", "--fail-on", threshold).status == 1


def test_a_case_that_would_not_launch_gets_a_warning():
    write("shardctl.toml", matrix("v5e-4").replace("gpt3-52k", "llama3.1-70b"))
    cli("verify", "--update")
    result = cli("verify")
    assert result.status == 0
    assert "llama3.1-70b/v5e-4 would not launch" in result.err
    write("shardctl.toml", 'ignore = ["exceeds-memory"]\n' + Path("shardctl.toml").read_text())
    assert cli("verify").err == ""


def test_two_settings_in_one_string_get_a_warning():
    write("shardctl.toml", matrix("v5e-4", 'set = ["run_name=x ici_tensor_parallelism=4"]'))
    assert "ici_tensor_parallelism has no effect" in cli("verify").err


def test_an_unreadable_subfolder_is_named():
    cli("verify", "--update")
    Path("shardings/private").mkdir(mode=0)
    result = unprivileged("verify")
    assert result.status == 2
    assert "cannot read the folder: permission denied at shardings/private" in result.words


def test_a_name_that_the_locale_cannot_spell():
    write("shardctl.toml", matrix("v5e-4", 'name = "café"'))
    ascii_only = "LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0"
    assert shell(f"{ascii_only} shardctl verify --update").returncode == 0
    assert snapshots() == ["café/gpt3-52k/v5e-4.json"]
    assert shell(f"{ascii_only} shardctl verify").returncode == 0


def test_snapshots_in_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("shardctl.toml", 'snapshots = "~/snap"\n' + matrix("v5e-4"))
    cli("verify", "--update")
    assert Path("home/snap/gpt3-52k/v5e-4.json").exists()
    assert not Path("~").exists()

    Path("home").rename("~")  # where 0.1.0 put them
    result = cli("verify")
    assert result.status == 0
    assert "a folder called ~" in result.err
