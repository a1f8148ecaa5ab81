"""Files as people really save them, files that are broken, and files that are hostile."""

import gzip
import json
import os
import resource
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import SHARDCTL, cli, shell, write
from hypothesis import given
from hypothesis import strategies as st

import shardctl
from shardctl.io.documents import parse_yaml
from shardctl.maxtext import families, keys

LIST = """\
# größe
topology: v5e-16
mesh: {fsdp: -1}
rules: [[embed, fsdp]]
arrays:
  params/größe: {shape: [64, 32], dtype: bfloat16, logical: [embed, null]}
"""
STORED = {
    "format": "shardctl/1",
    "model": "m",
    "topology": {"name": "v5e-4", "slices": 1},
    "mesh": {"x": 4},
    "across_slices": {},
    "layout": {"ici": {"x": -1}, "dcn": {}, "zero1": True},
    "rules": [["e", ["x"]]],
    "path_rules": [["b$", [["x"]]]],
    "arrays": {
        "params/a": {
            "shape": [8, 4],
            "dtype": "float32",
            "logical": ["e", None],
            "spec": [["x"], []],
        }
    },
}
GOLDEN = {
    ".params/['params']/['w']": {
        "mesh": {"axis_names": ["x"], "shape": {"x": 4}},
        "partition_spec": ["x"],
        "shape": [8],
    }
}
HUGGING_FACE = {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "mlp_only_layers": [],
    "limit": float("inf"),
}
MAXTEXT = """\
base_config: base.yml
base_emb_dim: 1_024
learning_rate: 1e-5
mesh_axes: [data,
  fsdp]
"""
RULES = """\
rules:
  - [embed, fsdp]
  - [mlp, [tensor]]
"""
TOML = """\
[[matrix]]
models = ["default"]
topologies = ["v5e-16"]
"""


class Kind(NamedTuple):
    """A kind of file: a sound one, and a command that reads it."""

    text: str
    command: str

    def words(self, file):
        return [word.format(file) for word in self.command.split()]


KINDS = {
    "array list": Kind(LIST, "dump {}"),
    "dump": Kind(json.dumps(STORED, indent=1), "dump {}"),
    "golden": Kind(json.dumps(GOLDEN, indent=1), "dump {}"),
    "config.json": Kind(json.dumps(HUGGING_FACE, indent=1), "dump {} -t v5e-16"),
    "MaxText": Kind(MAXTEXT, "dump {} -t v5e-16"),
    "rules": Kind(RULES, "dump default -t v5e-16 --rules {}"),
    "toml": Kind(TOML, "verify --config {}"),
}
SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}


def read(kind, data, name="file"):
    Path(name).write_bytes(data)
    return cli(*KINDS[kind].words(name))


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_takes_what_people_save(kind, saved):
    text = KINDS[kind].text
    clean = read(kind, text.encode())
    assert clean.status in (0, 1)
    result = read(kind, SAVED_AS[saved](text), name="my fïle.yaml")
    assert result.status == clean.status
    assert result.out == clean.out


def with_a_duplicate_key(kind):
    text = KINDS[kind].text
    if text.startswith("{"):
        return text.replace("{", '{"k": 1, "k": 2,', 1)
    if kind == "toml":
        return text + "k = 1\nk = 1\n"
    return text + "k: 1\nk: 1\n"


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_names_the_cause(kind):
    text = KINDS[kind].text
    causes = {
        text.rstrip()[:-1].encode(): "cut off",
        gzip.compress(text.encode())[:-9]: "cut off",
        f"<<<<<<< HEAD\n{text}\n=======\n>>>>>>> theirs\n".encode(): "merge-conflict",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n": "Git LFS",
        with_a_duplicate_key(kind).encode(): "duplicate key",
        f"```\n{text}\n```".encode(): "remove the ``` lines",
        b"": "empty",
        b"PK\x03\x04\x14\x00\x00\x00": "binary",
    }
    for data, cause in causes.items():
        result = read(kind, data)
        assert result.status == 2, cause
        assert cause in result.err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"model_type": "llama",\n}', "remove the comma"),
        ('// ours\n{"model_type": "llama", "a": 1}', "remove the comment on line 1"),
        ("base_config:\u00a0base.yml\nmodel_name: default", "no-break space on line 1"),
    ],
)
def test_slips_of_pasting_are_named(text, said):
    write("config", text)
    assert said in cli("dump", "config", "-t", "v5e-16").err


def test_sorting_a_dumps_keys_moves_nothing():
    dump = cli("dump", "default", "-t", "v5e-16", "ici_tensor_parallelism=4").json
    write("a.json", json.dumps(dump))
    write("sorted.json", json.dumps(dump, sort_keys=True))
    assert shardctl.load("sorted.json").mesh.sizes == shardctl.load("a.json").mesh.sizes
    assert (
        list(shardctl.load("sorted.json").mesh.sizes) == dump["mesh_axes"] != sorted(dump["mesh"])
    )
    assert cli("diff", "a.json", "sorted.json").status == 0

    del dump["mesh_axes"]  # as earlier releases wrote it
    write("older.json", json.dumps(dump, sort_keys=True))
    assert "order of its mesh axes may be lost" in cli("check", "older.json").err


def test_letter_case_and_other_spellings():
    typed = (
        LIST.replace("v5e", "V5E")
        .replace("bfloat16", "BF16")
        .replace("null", "None")
        .replace("{fsdp: -1}", "fsdp=-1")
        .replace("[[embed, fsdp]]", "{embed: fsdp}")
    )
    assert read("array list", typed.encode()) == read("array list", LIST.encode())

    legacy = read("array list", LIST.encode("cp1252"))
    assert legacy.status == 2
    assert "this is not UTF-8 text" in legacy.err

    misspelt = LIST.replace("logical", "logicl")
    assert "did you mean logical" in read("array list", misspelt.encode()).err


def test_a_stored_project_may_have_a_legacy_code_page_in_its_comments_only():
    assert read("toml", f"# größe\n{TOML}".encode("cp1252")) == read("toml", TOML.encode())
    assert "not UTF-8" in read("toml", f'{TOML}name = "größe"\n'.encode("cp1252")).err


def test_scalars_are_read_as_omegaconf_reads_them():
    text = "[1e-5, 3.e-5, 10_000, .inf, 'true', yes, ~, 2026-01-01, {<<: {a: 1, b: 2}, b: 3}]"
    assert parse_yaml(text, "f") == [
        1e-5,
        3e-5,
        10000,
        float("inf"),
        "true",
        True,
        None,
        "2026-01-01",
        {"a": 1, "b": 3},
    ]


@pytest.mark.parametrize(
    ("text", "said", "line"),
    [
        ("a: 1\nb: &b [*b]\n", "nested more than", 2),
        ("a: 1\nb: *c\n", "undefined alias", 2),
        ("a: 1\n[b]: 2\n", "a key must be plain text", 2),
        ("a: 1\n<<: 2\n", "expected a mapping", 2),
        ("a: 1\n---\nb: 2\n", "several YAML documents", 3),
        ("a: !!int s3cr3t\n", "a number or a boolean cannot be read", None),
    ],
)
def test_yaml_that_means_nothing_is_refused_by_its_cause(text, said, line):
    with pytest.raises(shardctl.ShardctlError, match=said) as raised:
        parse_yaml(text, "f")
    assert raised.value.at.line == line


def test_no_yaml_tag_runs_code():
    assert parse_yaml("!!python/object/apply:os.getcwd []", "f") == []


def test_a_base_config_cycle():
    write("a.yml", "base_config: b.yml")
    write("b.yml", "base_config: a.yml")
    assert "cycle: a.yml → b.yml → a.yml" in cli("dump", "a.yml").err


def alias_bomb():
    """Each line holds the one before nine times."""
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]\n"]
    for level in range(1, 31):
        aliases = f"*a{level - 1}," * 9
        lines.append(f"a{level}: &a{level} [{aliases}]\n")
    return "".join(lines).encode()


def merge_bomb():
    lines = ["a0: &a0 {x: 1}\n"]
    for level in range(1, 31):
        aliases = f"*a{level - 1}," * 9
        lines.append(f"a{level}: &a{level} {{<<: [{aliases}]}}\n")
    return "".join(lines).encode()


def config_of_too_many_arrays():
    return (
        b"{base_config: base.yml, compile_topology: v5e-4, decoder_block: olmo3,"
        b" base_num_decoder_layers: 9999, inhomogeneous_layer_cycle_interval: 9999,"
        b" mtp_num_layers: 9999}"
    )


# A function that makes the file, and what is said of it.
HOSTILE = {
    "aliases": (alias_bomb, "aliases expanded"),
    "merges": (merge_bomb, "aliases expanded"),
    "deep YAML": (lambda: b"a: " + b"[" * 200_000, "nested"),
    "deep JSON": (lambda: b'{"a":' * 200_000, "nested"),
    "gzip": (lambda: gzip.compress(b" " * 2**24) * 200, "limit of 256 MiB"),
    "devices": (lambda: b"mesh: {a: 1000000, b: 1000000}\narrays: {w: [1]}", "too many devices"),
    "values": (lambda: b"mesh: {a: 1}\narrays: {w: [99999999999, 99999999999]}", "too many values"),
    "layers": (
        lambda: b'{"model_type": "llama", "num_hidden_layers": 1000000000}',
        "too many layers",
    ),
    "arrays": (config_of_too_many_arrays, "too many arrays"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_limits_hold_under_a_cap_on_memory_and_time(name):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    make_file, said = HOSTILE[name]
    Path("file").write_bytes(make_file())
    command = [*SHARDCTL, "dump", "file"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 2, done.stderr
    assert said in done.stderr


def test_no_credential_reaches_any_output(monkeypatch):
    secret = "s3cr3t-value"
    write("ok.yml", f"base_config: base.yml\nhf_access_token: {secret}\ncompile_topology: v5e-16")
    write("bad.yml", f"base_config: base.yml\nhf_access_token: '{secret}\n")
    write("shardctl.toml", f'[[matrix]]\nmodels = ["ok.yml hf_access_token={secret}"]')
    for command in ("dump", "show", "check", "plan"):
        assert secret not in cli(command, "ok.yml").words
        assert secret not in cli(command, "bad.yml").words

    slips = [
        f"hf_access_token={secret} x",
        f"hf_access_token {secret}",
        f"hf_access_token= {secret}",
        f"hf_acess_token={secret}",
    ]
    for slip in slips:
        assert secret not in cli("dump", "ok.yml", *slip.split()).words
        assert secret not in cli("diff", "ok.yml", f"ok.yml {slip}").words
        assert secret not in cli("diff", "ok.yml", f"ok.yml {slip} '").words

    assert secret not in cli("verify", "--update").words
    for path in Path("shardings").rglob("*.json"):
        assert secret not in str(path)
        assert secret not in path.read_text()

    monkeypatch.setenv("M_HF_ACCESS_TOKEN", secret)
    assert secret not in cli("dump", "ok.yml").words


WORDS = [
    "x",
    "e",
    "fsdp",
    "data",
    "params/a",
    "opt_state/mu/a",
    "v5e-4",
    "llama",
    "gemma3",
    "maxtext",
    "int4",
    "${x}",
    "",
    "(",
    "\ud800",
]
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 9),
    st.just(10**30),
    st.floats(),
    st.sampled_from(WORDS),
)
KEYS = st.sampled_from([*WORDS, "shape", "name"])


def containers_of(values):
    return st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=2)


VALUES = st.recursive(SCALARS, containers_of, max_leaves=5)
YAML_PUNCTUATION = st.text("[]{}:,-&*!|>'\"#\n\t ?<=", max_size=4).map(str.encode)


def one_time_in_ten(data):
    return data.draw(st.integers(0, 9)) == 9


def mutated(data, value):
    """The value, with one part of it replaced or taken out."""
    has_parts = isinstance(value, dict | list) and len(value) > 0
    if not has_parts or one_time_in_ten(data):
        return data.draw(VALUES)
    places = list(value) if isinstance(value, dict) else range(len(value))
    place = data.draw(st.sampled_from(places))
    copy = value.copy()
    if one_time_in_ten(data):
        del copy[place]
    else:
        copy[place] = mutated(data, value[place])
    return copy


def assert_answers_or_refuses(result):
    if result.status in (0, 1):
        return
    if "broken" in result.out:  # how `verify` reports a case that it cannot run
        return
    assert result.status == 2
    assert "error" in result.words.lower()


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_damaged_bytes_give_no_traceback(kind, data):
    sound = KINDS[kind].text.encode()
    start = data.draw(st.integers(0, len(sound)))
    noise = data.draw(st.binary(max_size=4) | YAML_PUNCTUATION)
    end = start + data.draw(st.integers(0, 9))
    assert_answers_or_refuses(read(kind, sound[:start] + noise + sound[end:]))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "toml"])
@given(data=st.data())
def test_values_of_the_wrong_kind_give_no_traceback(kind, data):
    document = mutated(data, parse_yaml(KINDS[kind].text, "file"))
    if read(kind, json.dumps(document).encode()).status != 0:
        return
    _command, model, *options = KINDS[kind].words("file")
    assert_answers_or_refuses(cli("show", model, *options))
    assert_answers_or_refuses(cli("check", model, *options))
    assert_answers_or_refuses(cli("plan", model, *options))
    assert_answers_or_refuses(cli("explain", "file", "a", *options))
    assert_answers_or_refuses(cli("diff", "file", model, *options))
    assert_answers_or_refuses(cli("dump", "--optimizer", "muon", model, *options))


@given(
    st.sampled_from(["default", "deepseek3-tiny", "gemma4-26b", "qwen3.5-9b", "llama4-17b-128e"]),
    st.dictionaries(
        st.sampled_from([*sorted(families.every_key_read()), *keys.NOT_MODELLED, keys.RULES]),
        VALUES | st.integers(-1, 4),
        max_size=2,
    ),
    st.sampled_from(["show", "plan"]),
)
def test_any_setting_gives_no_traceback(model, settings, command):
    words = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    result = cli(command, model, "-t", "v5p-8", "override_model_config=true", *words)
    assert_answers_or_refuses(result)


@given(
    text=st.text("v5ep-x:0148Hh a3.×,=", max_size=14),
    option=st.sampled_from(
        ["--topology", "--mesh", "--device-memory", "--maxtext", "--filter", "--ignore"]
    ),
)
def test_any_option_gives_no_traceback(text, option):
    assert_answers_or_refuses(cli("show", "default", "-t", "v5e-16", f"{option}={text}"))


def test_the_slices_of_a_list_count_those_of_the_topology_option():
    write("m.yml", "slices: 4\nmesh: {fsdp: -1}\narrays: {w: [64]}")
    assert cli("dump", "m.yml", "-t", "v5e-16").json["topology"]["devices"] == 64
    assert cli("dump", "m.yml", "-t", "v5e-16", "--slices", "2").json["topology"]["devices"] == 32


def test_slices_count_beside_a_topology_that_is_a_mapping():
    write("m.yml", "topology: {name: v5e-16}\nslices: 4\nmesh: {fsdp: -1}\narrays: {w: [64]}")
    assert cli("dump", "m.yml").json["topology"]["devices"] == 64


def test_across_slices_in_a_list_is_not_dropped_in_silence():
    write("m.yml", "topology: 16xH100\nmesh: {a: 8, b: 2}\nacross_slices: {b: 2}\narrays: {w: [8]}")
    assert "across_slices has no effect" in cli("dump", "m.yml").err


def test_a_blank_dtype_is_float32():
    write(
        "m.yml", "topology: v5e-1\nmesh: {x: 1}\narrays:\n  w:\n    shape: [5000000000]\n    dtype:"
    )
    assert "error[exceeds-memory]" in cli("check", "m.yml").out


@pytest.mark.parametrize("key", ["rules", "path_rules"])
def test_rules_in_a_mapping_have_the_same_limit(key):
    rules = {f"name{number}": ["fsdp"] for number in range(10_001)}
    write("r.json", json.dumps({key: rules}))
    assert "too many rules" in cli("dump", "default", "-t", "v5e-16", "--rules", "r.json").err


@pytest.mark.parametrize("where", ["--rules=r.yml", r"trainable_parameters_mask=['(\w+/?)*bias$']"])
def test_a_pattern_that_would_never_finish_is_refused_by_name(where):
    write("r.yml", r"path_rules: [['(\w+/?)*bias$', [fsdp]]]")
    result = cli("dump", "llama3.1-8b", "-t", "v5e-16", where)
    assert result.status == 2
    assert r"the pattern '(\w+/?)*bias$' takes too long" in result.err


def test_a_total_over_64_bits():
    arrays = {f"w{number}": {"shape": [2**50], "dtype": "complex128"} for number in range(1100)}
    write("m.json", json.dumps({"topology": "v5e-1", "mesh": {"x": 1}, "arrays": arrays}))
    total = 1100 * 2**54
    assert cli("dump", "m.json").json["totals"]["bytes_per_device"] == total
    assert cli("plan", "m.json", "--format", "json").json["current"]["peak_bytes"] == total


def test_a_file_name_that_is_not_utf8_in_json():
    name = write(os.fsdecode(b"\xff.yml"), "mesh: {x: 2}\narrays: {w: {shape: [3], spec: [x]}}")
    (finding,) = cli("check", name, "--format", "json").json["findings"]
    assert finding["at"][0]["file"] == name


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("check gpt3-52k -t v5e-4 --format github", 0),
        ("show gpt3-52k -t v5e-4", 0),
        ("dump gpt3-52k -t v5e-4 -o a.json", 2),
        ("verify", 2),
    ],
)
def test_a_working_folder_that_has_been_deleted(command, status):
    done = shell(f"mkdir gone && cd gone && rmdir ../gone && shardctl {command}")
    assert done.returncode == status
    assert "has a bug" not in done.stderr


@pytest.mark.parametrize("command", ["show", "dump", "plan", "explain", "diff", "trace", "list"])
def test_a_command_with_no_arguments_says_which_is_missing(command):
    assert "Missing argument" in cli(command).err


def test_merged_keys_keep_their_order():
    axes = ["data", "fsdp", "tensor", "expert", "stage", "context"]
    sizes = ", ".join(f"{axis}: 1" for axis in axes)
    assert list(parse_yaml(f"<<: {{{sizes}}}", "a.yml")) == axes
