"""The HTML pages: what they are made from, and what a reader can do with them in a browser."""

import itertools
import json
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import EXAMPLES, cli, write
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import mesh_utils

from shardctl.core.mesh import spell_sizes
from shardctl.core.request import Request
from shardctl.report.html import charts, chips
from shardctl.report.spans import AXIS_COLOURS, axis_colour
from shardctl.sources.load import load

FAULTY = "llama3.1-8b -t v5e-16 --mesh tensor=16"
SOUND = "llama3.1-70b -t v5p-128 --slices 2 ici_tensor_parallelism=4 per_device_batch_size=2"
HUGE = "qwen3-235b-a22b -t v5p-512 scan_layers=false per_device_batch_size=1 --all"


def html(launch, command="show"):
    return cli(command, *launch.split(), "--format", "html").out


@given(st.lists(st.lists(st.integers(1, 2**40), min_size=1, max_size=12), min_size=1, max_size=5))
def test_tiles_are_in_proportion_and_do_not_overlap(sizes):
    parts = []
    for counts in sizes:
        items = [charts.Piece("item", count) for count in counts]
        parts.append(charts.Part("part", sum(counts), items))
    tiles = list(charts.tiles(parts))
    total = sum(part.size for part in parts)
    for tile in tiles:
        area = tile.box.width * tile.box.height / 100**2
        assert area == pytest.approx(tile.piece.size / total, abs=1e-3)
    for one, other in itertools.combinations([tile.box for tile in tiles], 2):
        across = min(one.left + one.width, other.left + other.width) - max(one.left, other.left)
        down = min(one.top + one.height, other.top + other.height) - max(one.top, other.top)
        assert min(across, down) < 1e-6


def coloured_chips(planes):
    found = set()
    for z, patches in enumerate(planes):
        for left, top, width, height in patches:
            found |= set(
                itertools.product(range(left, left + width), range(top, top + height), [z])
            )
    return found


class Chip:
    platform = "tpu"
    device_kind = "TPU v4"
    core_on_chip = 0

    def __init__(self, coords):
        self.coords = coords


@pytest.mark.parametrize("sizes", [(16, 4), (4, 16), (4, 4, 4)])
def test_an_axis_is_drawn_on_the_chips_that_jax_gives_it(sizes):
    devices = [Chip(coords) for coords in itertools.product(range(4), repeat=3)]
    placed = mesh_utils.create_device_mesh(sizes, devices)
    mesh = dict(zip("abc", sizes, strict=False))
    launch = load(
        Request(write("m.yml", "arrays: {w: [8]}"), topology="v4-128", mesh=spell_sizes(mesh))
    )
    for index, panel in enumerate(chips.picture(launch).panels):
        group = np.moveaxis(placed, index, -1).reshape(-1, sizes[index])[0]
        assert coloured_chips(panel.slices[0]) == {chip.coords for chip in group}


def test_only_the_axis_that_crosses_nodes_is_slow():
    launch = load(Request("qwen3-8b", topology="32xH100", mesh="data=4,fsdp=8"))
    data, fsdp = chips.picture(launch).panels
    assert data.is_slow
    assert data.caption == "across 4 nodes, on the slow network"
    assert not fsdp.is_slow
    assert len(coloured_chips(fsdp.slices[0])) == 8
    assert coloured_chips(fsdp.slices[1]) == set()


@pytest.mark.parametrize("command", ["show", "plan"])
def test_the_command_is_there_without_its_secrets(command):
    secrets = ["hf_access_token=abc", "hf_path=https://me:pw@host/data"]
    cli(command, "qwen3-8b", "-t", "v5p-16", *secrets, "--format", "html", "-o", "page.html")
    page = Path("page.html").read_text()
    assert f"shardctl {command} qwen3-8b -t v5p-16 hf_access_token=***" in page
    assert "=abc" not in page
    assert ":pw@" not in page


def test_a_pasted_command_keeps_only_the_variables_that_count():
    before = ["DB_PASS=hidden1", "M_STEPS=3", "wrapper", "--login=hidden2"]
    launch = ["python3", "-m", "MaxText.train", "dataset_path=https://hidden3@host/x?sig=hidden4"]
    page = cli("show", "-t", "v5p-16", "--format", "html", "--", *before, *launch).out
    assert "-- M_STEPS=3 python3 -m MaxText.train" in page
    assert re.findall(r"hidden\d", page) == []


@pytest.mark.parametrize("command", ["show", "plan"])
def test_a_page_has_the_notes_that_limit_its_answer(command):
    assert "the sampler" in html("llama3.1-8b -t v5p-64 --job rl", command)


@pytest.mark.parametrize(
    ("launch", "verdict"),
    [
        (FAULTY, "It would not launch"),
        (SOUND, "It fits"),
        (f"{SOUND} max_target_length=65536", "It does not fit"),
        ("gemma3-4b -t v5p-8 use_multimodal=true per_device_batch_size=1", "It is unverified"),
        ("qwen3-8b -t v5p-8 --serve", "What a step adds is not known"),
    ],
)
def test_the_verdict(launch, verdict):
    assert verdict in html(launch)


def test_a_filtered_page_says_so():
    assert "made with <code>-k mlp</code>" in html(f"{SOUND} -k mlp")
    assert "made with" not in html(SOUND)


@pytest.mark.parametrize(
    "launch", ["a.json", "qwen3-8b -t v5e-1", "llama3.1-405b -t v5e-4 max_target_length=3000"]
)
def test_a_plan_has_a_page_with_no_step_or_no_launch(launch):
    cli("dump", "qwen3-8b", "-t", "v5p-16", "-o", "a.json")
    assert 'class="launch"' in html(launch, "plan")


# In a browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser):
    """Opens a page. Whatever is done with it, it may make no request and have no error."""
    requests = []
    errors = []

    def open_page(text, address="", **options):
        page = browser.new_page(**options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path(write("page.html", text)).resolve().as_uri() + address)
        return page

    yield open_page
    assert [url for url in requests if "/page.html" not in url] == []
    assert errors == []


def names(page):
    return page.locator("a.name").all_inner_texts()


@pytest.mark.browser
def test_a_filter_a_sort_order_and_a_row_have_an_address_and_back_restores_them(opened):
    text = html(FAULTY)
    page = opened(text)
    everything = names(page)
    assert len(everything) == 12

    page.get_by_role("button", name="per device").click()
    by_size = names(page)
    assert by_size[0] == "decoder/layers/mlp/wi_0/kernel"
    page.get_by_label("Filter the arrays").press_sequentially("indivisible value")
    assert names(page) == ["decoder/layers/self_attention/value/kernel"]
    page.locator("a.name").click()
    assert "kv_heads → " in page.locator(".why").inner_text()
    assert "The devices that hold each shard" in page.locator(".why").inner_text()

    again = opened(text, "#" + page.url.partition("#")[2])
    assert again.locator("tbody").inner_text() == page.locator("tbody").inner_text()

    page.go_back()
    assert page.locator(".why").count() == 0
    page.go_back()
    assert page.get_by_label("Filter the arrays").input_value() == ""
    assert names(page) == by_size
    page.go_back()
    assert names(page) == everything


@pytest.mark.browser
def test_what_is_not_split_over_an_axis(opened):
    page = opened(html(SOUND))
    page.get_by_label("Not split over").select_option("fsdp")
    assert len(names(page)) == 3
    assert all(name.endswith("norm/scale") for name in names(page))
    page.get_by_role("link", name="Show all").click()
    assert len(names(page)) == 12


@pytest.mark.browser
def test_a_finding_leads_to_its_rows(opened):
    page = opened(html(FAULTY), "#filter=mlp")
    finding = page.locator(".finding").first
    finding.get_by_role("link", name="value/kernel").click()
    page.wait_for_selector(".open")
    assert "value/kernel" in page.locator(".open").inner_text()
    assert 0 <= page.locator(".open").bounding_box()["y"] < page.viewport_size["height"]
    finding.get_by_role("link", name="in the table").click()
    page.wait_for_selector(".open", state="detached")
    assert [name.split("/")[-2] for name in names(page)] == ["key", "value"]


@pytest.mark.browser
def test_the_treemap_has_the_activations(opened):
    tile = opened(html(SOUND)).locator(".tile[title^='saved activations']")
    assert "decoder_layer_input" in tile.inner_text()


@pytest.mark.browser
def test_a_huge_model_draws_few_rows_and_reaches_any(opened):
    last = "opt_state/0/nu/token_embedder/embedding"
    page = opened(html(HUGE))
    assert int(page.locator("#count").inner_text().split()[0]) > 3000
    assert page.locator("*").count() < 10_000
    drawn = len(names(page))
    page.get_by_role("button", name="more rows").click()
    assert len(names(page)) == 2 * drawn
    page.evaluate(f"location.hash = 'row={last}'")
    page.wait_for_selector(".open")
    assert last in page.locator(".open").inner_text()
    assert len(names(page)) <= drawn


@pytest.mark.browser
def test_headings_and_names_stay_in_view_on_a_phone(opened):
    page = opened(html(HUGE), viewport={"width": 390, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    box = page.locator(".scroll")
    box.scroll_into_view_if_needed()
    box.evaluate("box => box.scrollTo(10000, 3000)")
    frame = box.bounding_box()
    assert page.locator("th").last.bounding_box()["y"] == pytest.approx(frame["y"], abs=1)
    assert page.locator(".row td").first.bounding_box()["x"] == pytest.approx(frame["x"], abs=1)


CONTRASTS = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const linear = c => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = element => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    const holdsItsText = !element.matches(".point");
    return colour[3] !== 0 && holdsItsText ? colour : behind(element.parentElement);
  };
  const hasText = element => [...element.childNodes].some(node => node.nodeValue?.trim());
  return [...document.querySelectorAll("body :not(script)")].filter(hasText).map(element => {
    const pair = [channels(getComputedStyle(element).color), behind(element)].map(luminance);
    return [(Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05), element.outerHTML];
  });
}"""


@pytest.mark.browser
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_text_can_be_read(opened, theme):
    axes = ["fsdp", "tensor", "data", "expert", "context", "stage", "fsdp_transpose", *"xyz"]
    axes += ["replica", "tensor_transpose"]
    assert set(map(axis_colour, axes)) == set(AXIS_COLOURS)
    array = {"shape": [2] * len(axes), "spec": axes}
    write("m.json", json.dumps({"mesh": dict.fromkeys(axes, 2), "arrays": {"w": array}}))
    pages = [
        opened(html("m.json"), "#row=w", color_scheme=theme),
        opened(html(FAULTY), "#row=decoder/layers/self_attention/key/kernel", color_scheme=theme),
        opened(html(SOUND, "plan"), color_scheme=theme),
    ]
    for page in pages:
        assert [each for each in page.evaluate(CONTRASTS) if each[0] < 4.5] == []


@pytest.mark.browser
def test_a_users_text_stays_text_in_the_table(opened):
    name = "</script><img src=x onerror=alert(1)>&#"
    array = {"shape": [2], "logical": [name], "spec": [name]}
    write("m.json", json.dumps({"mesh": {name: 2}, "arrays": {name: array}}))
    page = opened(html("m.json"))
    page.locator("a.name").click()
    assert names(page) == [name]
    assert name in page.locator(".why").inner_text()
    assert page.locator("img").count() == 0


@pytest.mark.browser
def test_a_plan_shows_the_launch_that_is_picked(opened):
    launch = "llama3.1-70b -t v5p-128 per_device_batch_size=4 max_target_length=8192"
    plan = cli("plan", *launch.split(), "--format", "json").json
    page = opened(html(launch, "plan"))
    shown = page.locator(".launch:visible")
    assert shown.locator("code").inner_text() == plan["launches"][0]["arguments"]

    ceiling = page.locator(".ceiling").bounding_box()["y"]
    for verdict, is_below in (("good", True), ("error", False)):
        point = page.locator(f".chart .point.{verdict}").first.bounding_box()
        assert (point["y"] + point["height"] / 2 > ceiling) == is_below

    page.locator(".chart .point.error").last.click()
    page.wait_for_selector(".launch:visible h2 .error")
    page.go_back()
    page.wait_for_selector(".launch:visible h2 .good")


OFFLOADED = (
    "llama3.1-70b -t v6e-256 per_device_batch_size=4 max_target_length=8192 remat_policy=custom"
    " decoder_layer_input=offload mlpwi_0=offload mlpwi_1=offload"
)
KEPT = "llama3.1-70b -t v5p-128 per_device_batch_size=2 max_target_length=8192"
ON_GPUS = "llama3.1-70b -t 32xH100 per_device_batch_size=1 max_target_length=8192"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}


def is_in_view(page, locator):
    box, screen = locator.bounding_box(), page.viewport_size
    is_across = box["x"] >= 0 and box["x"] + box["width"] <= screen["width"]
    return is_across and box["y"] >= -1 and box["y"] + box["height"] <= screen["height"] + 1


def focused(page):
    return page.evaluate("document.activeElement.innerText")


@pytest.mark.browser
@pytest.mark.parametrize("more", ["", "--ignore exceeds-memory"])
def test_a_launch_that_does_not_fit_has_one_verdict_with_its_step(opened, more):
    page = opened(html(f"{SOUND} max_target_length=65536 {more}"))
    assert "It does not fit: a step of 2 × 65,536 tokens" in page.locator("#verdict").inner_text()
    assert page.locator("#verdict .good").count() == 0
    assert ("use " in page.locator("body").inner_text()) == (not more)


@pytest.mark.browser
@pytest.mark.parametrize("command", ["show", "plan"])
def test_the_host_has_its_memory_and_its_limit(opened, command):
    page = opened(html(OFFLOADED, command))
    assert "on the host" in page.locator("#verdict").inner_text()
    hosts = page.locator(".host").all_text_contents()
    assert any("On the host 320 GiB" in each for each in hosts)
    assert len(hosts) == page.locator(".treemap").count()
    assert all("180 GiB" in each for each in hosts)


@pytest.mark.browser
def test_a_plan_gives_one_answer(opened):
    page = opened(html(KEPT, "plan"))
    assert "so keep it" in page.locator("#verdict").inner_text()
    shown = page.locator(".launch:visible")
    assert "(advised) (as configured)" in shown.locator("h2").inner_text()
    assert page.locator("dt").all_text_contents().count("use") == 1
    for launch in page.locator(".launch").all():
        needs = re.findall(r"needs ([\d.]+ GiB)", launch.text_content())
        assert len(set(needs)) == 1


@pytest.mark.browser
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_launch_that_is_picked_comes_into_view(opened, screen):
    page = opened(html(KEPT, "plan"), "#launch=3", **screen)
    assert is_in_view(page, page.locator(".launch:visible header"))
    for _ in range(2):
        page.locator("a.mesh").nth(1).click()
        page.wait_for_selector("a.mesh[href='#launch=1'][aria-current=true]")
        assert is_in_view(page, page.locator(".launch:visible header"))


@pytest.mark.browser
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_no_point_hides_another(opened, screen):
    page = opened(html(ON_GPUS, "plan"), **screen)
    boxes = [point.bounding_box() for point in page.locator(".chart .point").all()]
    assert len(boxes) > 15
    for one, other in itertools.combinations(boxes, 2):
        assert math.dist((one["x"], one["y"]), (other["x"], other["y"])) > one["width"]
    *near, slow = sorted(box["x"] for box in boxes)
    assert near[-1] - near[0] > (slow - near[0]) / 2


@pytest.mark.browser
def test_the_plans_names_stay_on_a_phone(opened):
    page = opened(html(ON_GPUS, "plan"), **PHONE)
    page.locator(".scroll").scroll_into_view_if_needed()
    page.locator(".scroll").evaluate("box => box.scrollTo(10000, 0)")
    assert is_in_view(page, page.locator("a.mesh").first)
    heading, name = (page.locator(cell).first.bounding_box() for cell in ("th", "td"))
    assert heading["x"] == name["x"]


@pytest.mark.browser
def test_every_tile_is_named_by_touch_and_by_keyboard(opened):
    page = opened(html(SOUND), **PHONE)
    tiles = page.locator(".tile").all()
    assert len({tile.get_attribute("title") for tile in tiles}) == len(tiles) > 10
    for tile in tiles:
        tile.tap()
        assert tile.get_attribute("title") in page.locator(".named").inner_text()
    tiles[0].focus()
    for tile in tiles:
        assert tile.get_attribute("title") in page.locator(".named").inner_text()
        page.keyboard.press("Tab")
    page.locator(".tile[title*='wi_0']").first.press("Enter")
    page.wait_for_selector(".open")
    assert "wi_0" in focused(page)


@pytest.mark.browser
def test_the_focus_goes_to_the_row(opened):
    page = opened(html(HUGE))
    drawn = len(names(page))
    page.get_by_role("button", name="more rows").press("Enter")
    assert focused(page) == names(page)[drawn]

    page = opened(html(FAULTY))
    for _ in range(2):  # the second time, the address is the same
        page.locator(".finding").first.get_by_role("link", name="value/kernel").press("Enter")
        page.wait_for_function("document.activeElement.matches('.open .name')")
        assert is_in_view(page, page.locator(".open .name"))


@pytest.mark.browser
def test_a_sort_goes_to_the_top_and_back_goes_to_the_row(opened):
    page = opened(html(HUGE))
    page.get_by_role("button", name="more rows").click()
    name = names(page)[100]
    page.locator("a.name").nth(100).click()
    page.go_back()
    page.wait_for_selector(".open", state="detached")
    assert is_in_view(page, page.get_by_role("link", name=name, exact=True))
    page.get_by_role("button", name="per device").click()
    assert page.locator(".scroll").evaluate("box => box.scrollTop") == 0
    assert page.get_by_role("button", name="earlier rows").count() == 0


@pytest.mark.browser
def test_axes_of_size_one_leave_the_sizes_in_view_and_all_is_printed(opened):
    page = opened(html("qwen3-0.6b -t v5p-8 scan_layers=false --all"))
    page.locator(".scroll").scroll_into_view_if_needed()
    assert is_in_view(page, page.get_by_role("button", name="per device"))

    rows = int(page.locator("#count").inner_text().split()[0])
    page.set_viewport_size({"width": 720, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert len(names(page)) == rows > 900
    table, frame = (page.locator(each).bounding_box() for each in ("table", ".scroll"))
    assert table["width"] <= 720
    assert table["height"] <= frame["height"]


def test_a_plan_for_serving_has_the_weights_and_the_cache():
    page = html("qwen3-8b -t v5p-8 --serve", "plan")
    assert 'title="parameters, ' in page
    assert 'title="KV cache, ' in page


@pytest.mark.parametrize("command", ["show", "plan"])
@pytest.mark.parametrize(("name", "start"), [("a.html", "<!doctype"), ("a.MD", "#"), ("a", "qwen")])
def test_the_format_follows_the_ending(command, name, start):
    cli(command, "qwen3-8b", "-t", "v5p-16", "-o", name)
    assert Path(name).read_text().lstrip().startswith(start)
    cli(command, "qwen3-8b", "-t", "v5p-16", "-o", name, "--format", "text")
    assert Path(name).read_text().startswith("qwen")


@pytest.mark.parametrize(("command", "name"), [("show", "a.json"), ("dump", "a.html")])
def test_an_ending_that_the_command_cannot_write_is_refused(command, name):
    result = cli(command, "qwen3-8b", "-t", "v5p-16", "-o", name)
    assert (result.status, "JSON" in result.words) == (2, True)
    assert not Path(name).exists()


@pytest.mark.browser
def test_a_comparison_charts_time_against_chip_hours(opened):
    text = html("qwen3-8b -t v5p-32 -t v5p-64 -t 8xH100 --global-batch 256 --tokens 1T", "plan")
    page = opened(text)
    small, large = (page.locator(f".point[title={name}]") for name in ("v5p-32", "v5p-64"))
    assert large.bounding_box()["x"] < small.bounding_box()["x"]
    large.click()
    assert "-t v5p-64 ici_" in page.locator(":target").inner_text()
    assert [each for each in page.evaluate(CONTRASTS) if each[0] < 4.5] == []


@pytest.mark.browser
def test_a_trace_has_a_page(opened):
    step = f"{EXAMPLES}/fsdp_step.py:build"
    result = cli("trace", step, "-t", "v5e-8", "--mesh", "fsdp=8,tensor=1", "-o", "a.html")
    page = opened(Path("a.html").read_text())
    assert page.locator("#verdict p").first.inner_text() == result.out.splitlines()[0]
    assert page.locator(".tile").count() > 2
    assert re.search(
        r"all-gather\s+fsdp.*fsdp_step.py:\d+", page.locator("table").last.inner_text()
    )
