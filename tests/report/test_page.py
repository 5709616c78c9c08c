"""The page, in a real browser."""

import io
import shutil
from dataclasses import replace

import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread
from report.plans import HOSTILE, MIB, chain_plan, deep_plan, hostile_plan

from planner import Op, Placement, Plan, Tensor
from planner.outline import Node
from planner.report.words import colour

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

TIMES = "\N{MULTIPLICATION SIGN}"
DASH = "\N{EN DASH}"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a plan's page. The test fails on any console message, script error or request for another file."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000}, offline=True)
    file, problems = tmp_path / "plan.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def visit(plan, title="Plan", in_notebook=False):
        if in_notebook:
            file.write_text(f'<!doctype html><meta charset="utf-8">{plan._repr_html_()}', encoding="utf-8")
        else:
            plan.save(file, title=title)
        page.goto(file.as_uri())
        return page

    yield visit
    page.close()
    assert problems == []


def quarters():
    """Four tensors that fill the four quarters of the map."""
    corners = {"low early": (0, 0), "high early": (MIB, 0), "low late": (0, 50), "high late": (MIB, 50)}
    tensors = {
        name: Tensor(name, (512, 512), node=f"net.{name[:3]}", placements=(Placement(offset, start, start + 50),))
        for name, (offset, start) in corners.items()
    }
    tensors["alias"] = Tensor("alias", (4,), base="high late")
    steps = tuple(Op(f"op{index}", source=f"net.py:{index}") for index in range(100))
    return Plan(steps, tensors, 2 * MIB, 2 * MIB)


def point(page, across, down):
    box = page.locator("#charts").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def hover(page, across, down):
    page.mouse.move(*point(page, across, down))
    return page.locator("#tooltip")


def pixel(page, across, down):
    page.evaluate("() => new Promise(requestAnimationFrame)")
    image = imread(io.BytesIO(page.locator("#charts").screenshot()))
    return to_hex(image[int(down * len(image)), int(across * image.shape[1])])


def column(page, table, index):
    return page.locator(f"#{table} tbody td:nth-child({index})").all_inner_texts()


def test_hover_describes_the_tensor_under_the_pointer(visit):
    page = visit(quarters())
    expect(hover(page, 0.2, 0.9).locator("strong")).to_have_text("low early")
    tooltip = hover(page, 0.8, 0.4)
    for fact in ("high late", f"512{TIMES}512 float32", "1 MiB", f"steps 50{DASH}99", "net.hig", "net.py:50"):
        expect(tooltip).to_contain_text(fact)
    expect(hover(page, 0.2, 0.2)).to_contain_text("2 MiB alive")


def test_zoom_pan_and_reset(visit):
    page = visit(quarters())
    hover(page, 0.1, 0.92)
    for _ in range(3):
        page.mouse.wheel(0, -300)
    expect(page.locator("#range")).not_to_have_text(f"steps 0{DASH}99")
    expect(hover(page, 0.8, 0.4).locator("strong")).to_have_text("low early")
    for _ in range(4):
        hover(page, 0.95, 0.4)
        page.mouse.down()
        hover(page, 0.1, 0.4)
        page.mouse.up()
    expect(hover(page, 0.8, 0.4).locator("strong")).to_have_text("low late")
    page.click("#reset")
    expect(hover(page, 0.8, 0.4).locator("strong")).to_have_text("high late")


def test_search_fades_the_rest_and_finds_views(visit):
    page = visit(quarters())
    assert pixel(page, 0.2, 0.9) == colour("activation")
    page.fill("#search", "ALIAS")
    expect(page.locator("#found")).to_have_text("1 found")
    assert pixel(page, 0.2, 0.9) != pixel(page, 0.9, 0.4) == colour("activation")
    page.press("#search", "Enter")
    assert column(page, "alive", 1) == ["high late"]


def test_table_follows_the_selected_step_and_sorts(visit):
    plan = deep_plan()
    page = visit(plan)
    page.locator("#charts").focus()
    for step in range(plan.peak_step, plan.peak_step - 4, -1):
        assert column(page, "alive", 1) == [tensor.name for tensor in plan.alive_at(step)]
        page.keyboard.press("ArrowLeft")
    page = visit(quarters())
    page.mouse.click(*point(page, 0.8, 0.5))
    page.click("#alive th:first-child button")
    assert column(page, "alive", 1) == ["high late", "low late"]
    page.click("#alive th:first-child button")
    assert column(page, "alive", 1) == ["low late", "high late"]


def test_modules_add_up_and_the_graph_opens(visit):
    page = visit(chain_plan())
    # At the peak, body holds its four outputs of 1 to 4 MiB, and three weights of 1 MiB.
    expect(page.locator("#modules tr", has_text="body").first.locator("td")).to_have_text(
        ["▾ body", "10 MiB", "3 MiB", "", "13 MiB"]
    )
    graph = page.locator("#graph")
    expect(graph.locator(".leaf")).to_have_count(3)
    graph.locator(".closed > rect").first.click()
    expect(graph.locator(".leaf")).to_have_count(5)
    expect(graph.locator(".leaf.shared")).to_contain_text("shares body.0.fc:weight")
    expect(graph.locator(".dangled")).to_contain_text("body.0.act:output1")
    expect(graph).to_contain_text(f"256{TIMES}5120")
    graph.locator(".leaf.shared > rect").click()
    expect(page.locator("#search")).to_have_value("body.0.fc")
    page.click("#collapse")
    expect(graph.locator(".closed")).to_have_count(1)


def test_partitions_have_their_colours(visit):
    nodes = (Node("input0"), Node("fc@0", partition=0), Node("fc@1", partition=1))
    page = visit(replace(chain_plan(), nodes=nodes))
    boxes = page.locator("#graph .partitioned > rect")
    expect(boxes).to_have_count(2)
    expect(boxes.first).to_have_css("stroke", "rgb(102, 114, 138)")
    expect(boxes.last).to_have_css("stroke", "rgb(217, 83, 79)")
    boxes.last.click()
    expect(page.locator("#search")).to_have_value("fc")


def test_names_stay_text(visit):
    page = visit(hostile_plan(), title=HOSTILE)
    page.click("#expand")
    assert page.locator("h1").text_content() == HOSTILE
    for part in ("#alive", "#modules", "#graph"):
        assert "<b>" in page.locator(part).text_content()
    assert f"{HOSTILE}:output0" in page.locator("#alive").text_content()
    page.locator("#graph .leaf > rect").nth(2).hover()
    expect(page.locator("#tooltip strong")).to_have_text("<b>")
    assert page.locator("img, b").count() == 0 and page.evaluate("() => window.hacked") is None


def test_text_has_contrast_in_light_and_dark(visit):
    page = visit(chain_plan())

    def brightness(selector, key):
        value = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{key}")
        return sum(map(int, value[4:-1].split(","))) / 3

    assert brightness("section", "backgroundColor") > 220 and brightness("h2", "color") < 60
    page.emulate_media(color_scheme="dark")
    assert brightness("section", "backgroundColor") < 60 and brightness("h2", "color") > 220
    page.click("#theme")
    assert brightness("section", "backgroundColor") > 220


def test_thirty_thousand_tensors_stay_out_of_the_document(visit):
    count = 30_000
    tensors = {f"t{i}": Tensor(f"t{i}", (16,), placements=(Placement(64 * i, i // 100, 300),)) for i in range(count)}
    page = visit(Plan(tuple(Op(f"op{i}") for i in range(300)), tensors, 64 * count, 64 * count))
    assert page.locator("*").count() < 2000
    page.click("text=Show more (29,900 left)")
    expect(page.locator("#alive tbody tr")).to_have_count(201)
    page.fill("#search", "t2999")
    expect(page.locator("#found")).to_have_text("11 found")


def test_empty_plan_loads(visit):
    page = visit(Plan((), {}, 0, 0))
    hover(page, 0.5, 0.2)
    expect(page.locator("#peak")).to_have_text("0 bytes")


def test_plan_shows_itself_in_a_notebook(visit):
    page = visit(hostile_plan(), in_notebook=True)
    expect(page.frame_locator("iframe").locator("#peak")).to_have_text("21 MiB")
