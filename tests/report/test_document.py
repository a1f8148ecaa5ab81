"""The document tree: its writers, and that building one works nothing out."""

import sys

import pytest
from conftest import ROOT
from markdown_it import MarkdownIt

from shardctl import inspecting, planning
from shardctl.checking import Ignores, check
from shardctl.core.request import Request
from shardctl.report import check as check_report
from shardctl.report import github, markdown, plan, show, text
from shardctl.report.document import (
    Document,
    Drawing,
    Facts,
    Heading,
    Item,
    Items,
    Memory,
    Paragraph,
    Row,
    simple_table,
)
from shardctl.report.html import pages, write_notebook
from shardctl.report.spans import AXIS_COLOURS, line, plain
from shardctl.sources.load import load

NASTY = "<b>*a*|[b](c)"
BLOCKS = [
    Heading(line(NASTY)),
    Paragraph(line(NASTY)),
    Paragraph([], arguments=NASTY),
    Facts([("label", line(NASTY))]),
    Items([Item("error", "label", line(NASTY))]),
    simple_table([NASTY], ">", []),
    simple_table(["title"], ">", [Row([line(NASTY)])]),
    Memory({NASTY: 1}, limit=2, totals=[]),
    Drawing(lambda columns: [line(NASTY)]),
]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: type(block).__name__)
def test_every_block_keeps_a_users_text_as_text(block):
    document = Document("show", [[block]])
    assert NASTY in text.write(document)
    escaped = "&lt;b&gt;*a*|[b](c)"
    assert escaped in write_notebook(document)
    assert escaped in MarkdownIt("commonmark").enable("table").render(markdown.write(document))


def test_a_terminal_ends_with_the_conclusion_and_a_page_starts_with_it():
    item = Item("error", "label", line("the cause"))
    document = Document("check", [[Items([item])]], [[Paragraph(line("It fails."))]])
    assert text.write(document) == "label: the cause\n\nIt fails.\n"
    assert markdown.write(document).startswith("### shardctl check\n\nIt fails.\n\n- **label**")
    assert github.write(document).endswith("::the cause\nshardctl check: It fails.\n")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (40, ["mesh    notes", "fsdp=8  keep the keys and the values"]),
        (28, ["mesh    notes", "fsdp=8  keep the keys and", "        the values"]),
        (24, ["mesh", "fsdp=8", "  with keep the keys and", "    the values"]),
    ],
)
def test_a_column_wraps_and_then_goes_under_its_row(columns, expected):
    row = Row([line("fsdp=8"), line("keep the keys and the values")])
    table = simple_table(["mesh", "notes"], "<<", [row])
    mesh, notes = table.columns
    table = table._replace(columns=[mesh, notes._replace(narrowest=20, label_below="with")])
    assert list(map(plain, text.lines(Document("plan", [[table]]), columns))) == expected


def test_every_axis_colour_has_a_class_for_each_theme():
    css = (ROOT / "shardctl/report/html/templates/page.css").read_text()
    assert {css.count(f".c{colour[1:]} ") for colour in AXIS_COLOURS} == {2}


ANALYSIS = tuple(f"shardctl.{name}" for name in ("planning", "checks", "search", "cost", "sources"))
# These compare, spell or look up what a result already has.
MERE_READING = {
    "fails",
    "is_same_launch",
    "is_clearly_faster_than",
    "settings_for",
    "limits_of",
    "measured_relative",
}


def analysis_run_by(render):
    """The functions of the analysis that report/ calls, other than its records' properties."""
    called = set()

    def watch(frame, event, argument):
        if event != "call" or not frame.f_globals.get("__name__", "").startswith(ANALYSIS):
            return
        name = frame.f_code.co_name
        is_property = isinstance(getattr(type(frame.f_locals.get("self")), name, None), property)
        if frame.f_back.f_globals["__name__"].startswith("shardctl.report") and not is_property:
            called.add(name)

    sys.setprofile(watch)
    try:
        render()
    finally:
        sys.setprofile(None)
    return called


@pytest.mark.parametrize(
    "asked",
    [
        Request("qwen3-0.6b", ("per_device_batch_size=2",), "v5e-8"),
        Request("llama3.1-70b", ("per_device_batch_size=2",), "v5e-16"),
        Request("llama3.1-8b", ("ici_tensor_parallelism=16",), "v5e-16"),
        Request("llama3.1-8b", (), "v5e-8", serve=True),
    ],
    ids=["fits", "over", "refused", "serving"],
)
def test_a_result_is_complete_before_it_is_rendered(asked):
    launch = load(asked)
    summary = planning.plan(launch, Ignores())
    chart = planning.complete(summary.search, detail="chart")
    survey = planning.complete(summary.search, detail="survey")
    shown = inspecting.show(launch, asked, inspecting.View(), Ignores(), is_reviewed=True)
    checked = check(asked, Ignores())

    def render():
        plan.document(summary)
        plan.to_json(survey)
        pages.plan_page(chart, "")
        show.document(shown)
        pages.show_page(shown, "")
        check_report.document(checked)
        check_report.to_json(checked, largest_batch=None)

    called = analysis_run_by(render)
    assert "is_same_launch" in called  # so the watch does see calls
    assert called <= MERE_READING
