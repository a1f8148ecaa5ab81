import contextlib
import json
import os
import pty
import re
import subprocess
from html.parser import HTMLParser

import pytest
from conftest import SHARDCTL, cli, shell, write
from markdown_it import MarkdownIt
from rich.cells import cell_len

from shardctl.cli.main import COMMANDS

TARGET = ["-t", "v5p-128", "--mesh", "fsdp=-1,tensor=4"]
LLAMA = ["llama3.1-70b", *TARGET]
NASTY = "[bold]<script>alert(1)</script>|`x`%0A::error::@team"


@pytest.mark.parametrize("columns", [80, 160])
def test_show(columns, snapshot, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert cli("show", *LLAMA).out == snapshot


@pytest.mark.parametrize("columns", [80, 160])
def test_show_wide(columns, snapshot, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert cli("show", *LLAMA, "--wide").out == snapshot


def table_rows(text):
    """The lines of the table that have a size."""
    table = text.split("\n\n")[1]
    return [line for line in table.splitlines() if re.search(r"\d (B|[KMGT]iB)", line)]


@pytest.mark.parametrize(
    "launch",
    [
        "llama3.1-70b -t v5p-128 --mesh fsdp=16,tensor=4",
        "llama3.1-70b -t v5p-128 --mesh data=4,fsdp=4,tensor=4",
        "llama3.1-70b -t v5p-128 --mesh data=4,fsdp=4,tensor=4 --sort bytes",
        "deepseek3-671b -t v5p-1024 --mesh fsdp=8,expert=8,tensor=8",
        "qwen3-235b-a22b -t v5p-128 --mesh fsdp=4,expert=4,tensor=4 scan_layers=false",
        "gpt-oss-120b -t v6e-256 --mesh fsdp=16,expert=16",
    ],
)
def test_a_parameter_takes_one_line_at_80_columns(launch):
    shown = cli("show", *launch.split()).out
    rows = table_rows(shown)
    assert len(rows) == cli("show", *launch.split(), "--format", "markdown").out.count("\n| `")
    assert all(re.match(r"[ !✗] +[a-zA-Z*]", row) for row in rows)  # its name is on that line
    assert max(map(len, rows)) <= 80


def test_the_70b_fits_in_30_lines():
    assert len(cli("show", *LLAMA).out.splitlines()) <= 30


def test_a_shortened_name_is_a_pattern_for_its_array():
    (name,) = re.findall(r"post_\S*\*\S+", cli("show", *LLAMA).out)
    (row,) = table_rows(cli("show", *LLAMA, "-k", name, "--wide").out)
    assert "post_self_attention_layer_norm" in cli("show", *LLAMA, "-k", name, "--wide").out
    assert "640 KiB" in row


def test_a_column_names_the_dimension_or_shows_a_hole():
    write(
        "m.yml",
        "mesh: {x: 2, y: 2, z: 1}\n"
        "arrays:\n"
        "  both: {shape: [4, 8], spec: [null, [x, y]]}\n"
        "  named: {shape: [4, 8], logical: [rows, null], spec: [y], dtype: int8}\n"
        "  whole: [4]",
    )
    shown = cli("show", "m.yml").out
    both, named, whole = (re.split(r"  +", row.strip())[:4] for row in table_rows(shown))
    assert both == ["both", "4×8", "dim 1", "dim 1"]
    assert named == ["named", "4×8", "·", "rows"]
    assert whole == ["whole", "4", "·", "·"]
    assert "¹ int8" in shown
    assert (
        "| `named` int8 | 4×8 | · | rows | 16 B |"
        in cli("show", "m.yml", "--format", "markdown").out
    )


def test_a_width_under_a_stacks_name_is_not_taken_for_the_number_of_layers():
    shown = cli("show", "qwen3-next-80b-a3b", "-t", "v5p-256", "-k", "input_layernorm").out
    assert "2048×12" in shown
    assert "×2048" not in shown


def test_the_layers_of_a_numbered_module_are_folded():
    shown = cli("show", "gemma3-4b", "-t", "v5p-8", "use_multimodal=true").out
    assert "encoderblock_{0..26}" in shown


def test_a_size_has_the_colour_of_its_axis():
    coloured = on_a_terminal("show", *LLAMA)
    (of_tensor,) = set(re.findall(r"\x1b\[([\d;]+)mtensor", coloured))
    assert set(re.findall(r"\x1b\[([\d;]+)m28672", coloured)) == {of_tensor}


def test_explain(snapshot):
    target = ["-t", "v5p-4096", "--mesh", "data=4,fsdp=-1,tensor=8"]
    assert cli("explain", "llama3.1-70b", "mlp/wo", *target).out == snapshot


def test_explain_names_the_path_rule_and_the_nearest_path():
    write(
        "m.yml", "mesh: {x: 2}\npath_rules: [[kernel$, [null, x]]]\narrays: {dense/kernel: [4, 4]}"
    )
    explained = cli("explain", "m.yml", "kernel")
    assert "the path rule 'kernel$' gives [null, x] m.yml:2" in explained.words
    assert "did you mean kernel" in cli("explain", "m.yml", "kernal").err


@pytest.mark.parametrize("columns", [80, 100, 120])
@pytest.mark.parametrize(
    "command",
    [
        "show deepseek3-671b -t v5p-4096 --mesh data=2,fsdp=-1,expert=8,tensor=4 --all",
        "show gemma4-26b -t 64xH100 --sort bytes opt_type=muon --slots",
        "show qwen3-next-80b-a3b -t v5p-128 scan_layers=false",
        "explain deepseek3-671b MoeBlock_0/wo -t v5p-16384 --slices 4"
        " --mesh data=4,fsdp=-1,expert=16,tensor=4",
        "explain gemma3-4b kernel -t v6e-256 --mesh fsdp=4,context=4,expert=4,tensor=4",
        "list topologies",
        "list models",
        "list checks",
    ],
)
def test_output_fits_and_is_never_cut_off(command, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    result = cli(*command.split())
    assert result.status == 0
    assert max(map(cell_len, result.out.splitlines())) <= columns
    if command.startswith("show"):
        outside_braces = re.sub(r"\{.*?\}", "", result.out)  # folded layers may have a …
        assert "…" not in outside_braces


def test_folding_filtering_and_sorting():
    def shown(*options):
        return cli("show", *LLAMA, "scan_layers=false", *options).out

    plain = shown()
    assert "layers_{0..79}/" in plain
    assert "layers_79/" in shown("--layers")
    assert "mu/" not in plain
    assert "mu/" in shown("--slots")
    assert "diloco" not in plain
    assert "diloco" in shown("--all-axes")
    assert "query" not in shown("-k", "mlp")
    first_row = shown("--sort", "bytes").splitlines()[6]
    assert "mlp/wi_0" in first_row


def test_slots_that_are_laid_out_otherwise_get_rows_and_findings_get_marks():
    zero1 = ["qwen3-4b", "-t", "v5p-64", "--mesh", "data=-1", "shard_optimizer_over_data=true"]
    assert "opt_state/" in cli("show", *zero1).out
    assert "embed/data" in cli("show", *zero1, "--wide").out
    marked = cli("show", "llama3.1-8b", "-t", "v5e-16", "--mesh", "tensor=16")
    assert marked.status == 0
    assert re.findall(r"✗ +(\S+)", marked.out) == ["key", "value"]


def on_a_terminal(*words, **variables):
    ours, theirs = pty.openpty()
    child = subprocess.Popen(
        [*SHARDCTL, *words],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm-256color"} | variables,
    )
    os.close(theirs)
    shown = b""
    # When the child closes its end, a read raises on Linux and gives nothing on macOS.
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    child.wait()
    return shown.decode().replace("\r\n", "\n")


def test_colour_adds_nothing_but_colour():
    coloured = on_a_terminal("show", *LLAMA)
    plain = cli("show", *LLAMA).out
    colour_code = r"\x1b\[[\d;]*m"

    colours_of_fsdp = set(re.findall(r"\x1b\[([\d;]+)mfsdp", coloured))
    assert len(colours_of_fsdp) == 1
    uncoloured = re.sub(colour_code, "", coloured)
    assert [line.rstrip() for line in uncoloured.splitlines()] == plain.splitlines()
    assert on_a_terminal("show", *LLAMA, NO_COLOR="1") == plain


def test_verify_shows_progress_on_a_terminal():
    write("shardctl.toml", '[[matrix]]\nmodels = ["default"]\ntopologies = ["v5e-16"]')
    assert "of 1 cases" in on_a_terminal("verify")
    assert cli("verify").err == ""


def line_lengths(text):
    return [len(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    "words",
    [["show", *LLAMA], ["plan", *LLAMA], ["explain", "llama3.1-70b", "wo", *TARGET]],
    ids=["show", "plan", "explain"],
)
def test_an_ascii_terminal(words):
    variables = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*SHARDCTL, *words], capture_output=True, env=variables)
    assert line_lengths(done.stdout.decode("ascii")) == line_lengths(cli(*words).out)


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def nasty():
    array = {"shape": [3], "spec": [NASTY]}
    model = {"model": NASTY, "mesh": {NASTY: 2}, "arrays": {f"params/{NASTY}": array}}
    return write("a.json", json.dumps(model))


def test_a_users_text_stays_text(nasty, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert NASTY in cli("show", nasty).out

    page = Tags(cli("show", nasty, "--format", "html").out)
    assert page.tags.count("script") == 1  # the page's own
    assert NASTY in page.text

    other = write("b.yml", "mesh: {x: 1}\narrays: {b: [1]}")
    markdown = MarkdownIt("commonmark").enable("table")
    for words in (["show", nasty], ["check", nasty], ["diff", nasty, other]):
        page = Tags(markdown.render(cli(*words, "--format", "markdown").out))
        assert NASTY in page.text
        assert "script" not in page.tags
        assert "a" not in page.tags

    annotation, note, closing = cli("check", nasty, "--format", "github").out.splitlines()
    assert note.startswith("::notice")
    assert annotation.startswith(
        "::error file=a.json,line=1,title=shardctl check%3A error[indivisible]::"
    )
    assert "%250A" in annotation
    assert closing.startswith("shardctl")


def test_escape_codes_never_reach_the_terminal():
    write("a.json", '{"mesh": {"x": 1}, "arrays": {"a\\u001b[2J": [1]}}')
    result = cli("show", "a.json")
    assert result.status == 2
    assert "\x1b" not in result.err
    assert "\x1b" not in cli("show", "\x1b[2J.yml").err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    _, _, examples = cli(command, "--help").out.partition("Examples:")
    assert f"shardctl {command} " in examples


def test_help_groups_the_commands_and_cuts_no_summary_short():
    result = cli("--help")
    assert "Before a launch:" in result.out
    for command in COMMANDS:
        summary = cli(command, "--help").out.split("\n\n")[1]
        assert " ".join([command, *summary.split()]) in result.words


def completions(typed):
    last_word = len(typed.split()) - 1
    variables = f"_SHARDCTL_COMPLETE=complete_bash COMP_WORDS='{typed}' COMP_CWORD={last_word}"
    return shell(f"{variables} shardctl").stdout.split()


def test_version_and_completion():
    assert re.fullmatch(r"shardctl \d+\.\d+\.\d+\n", cli("--version").out)
    assert completions("shardctl show mixtral-8x2") == ["mixtral-8x22b"]
    assert "v5e-16" in completions("shardctl show default -t v5e-1")
