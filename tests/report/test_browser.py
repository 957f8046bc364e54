import contextlib
import io

import pypdf
import pytest

from tests.browser import chromium
from tests.gateways import pool, section
from tests.report.showcase import COMMANDS, make_sources
from trilemma.cli.main import main

pytestmark = pytest.mark.slow
PAGES = [*(f"{kind}.html" for kind in COMMANDS), "pack/index.html"]
A4_WIDTH = 703  # in CSS pixels, inside the page's margins
OUTSIDE = """() => [...document.querySelectorAll('main *')]
    .filter(e => !e.closest('.scroll') || matchMedia('print').matches)
    .map(e => [e, e.getBoundingClientRect()])
    .filter(([e, box]) => box.width && (box.left < -1 || box.right > innerWidth + 1))
    .map(([e]) => e.outerHTML.slice(0, 80))"""
CLASHES = """() => [...document.querySelectorAll('svg.plot')].flatMap(plot => {
    const boxes = [...plot.querySelectorAll('text:not(.note)')]
        .map(e => [e.textContent, e.getBoundingClientRect()]);
    const apart = (a, b) => a.right <= b.left || b.right <= a.left
        || a.bottom - 2 <= b.top || b.bottom - 2 <= a.top;
    return boxes.filter(([, a], n) => a.width && boxes.slice(0, n).some(([, b]) => !apart(a, b)))
        .map(([name]) => name);
})"""
UNDRAWN_KEYS = """() => [...document.querySelectorAll('figure')].flatMap(figure => {
    const colour = e => getComputedStyle(e).getPropertyValue('--series');
    const drawn = [...figure.querySelectorAll('.plot .line, .plot .dot, .strip .bar')].map(colour);
    return [...figure.querySelectorAll('.key :is(.line, .dot, .bar)')]
        .filter(e => !drawn.includes(colour(e))).map(e => e.closest('.key').textContent);
})"""
SMALLEST = """() => Math.min(...[...document.querySelectorAll('p, td, th, text, dd, li')]
    .map(e => parseFloat(getComputedStyle(e).fontSize)))"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("pages")
    with contextlib.chdir(home):
        make_sources()
        for kind, line in COMMANDS.items():
            main([*line.split(), "--json", "--html", f"{kind}.html"])
        main(["report", "runs/1", "--json", "--evidence", "pack"])
    return home


@pytest.fixture
def opened(folder):
    """A browser for each test, since Playwright holds this thread's event loop while it is open."""
    with chromium() as browser:

        def open_page(name, width):
            page = browser.new_page(viewport={"width": width, "height": 900})
            seen = []
            page.on("request", lambda request: seen.append(request.url))
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda what: seen.append(str(what)))
            page.goto((folder / name).as_uri())
            return page, seen

        yield open_page


@pytest.mark.parametrize("name", PAGES)
def test_a_page_loads_nothing_and_fits_a_phone_a_desk_and_paper(folder, opened, name):
    for width in (400, 1400):
        page, seen = opened(name, width)
        assert seen == [(folder / name).as_uri()]
        assert (page.evaluate(OUTSIDE), page.evaluate(CLASHES), page.evaluate(SMALLEST) >= 12) == ([], [], True)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator(".scoreboard h2").all_inner_texts() == ["Latency", "Cost", "Scale"]
        assert page.locator("h1").bounding_box()["y"] < 300
    page, _ = opened(name, A4_WIDTH)
    page.emulate_media(media="print")
    assert page.evaluate(OUTSIDE) == []
    first = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4", prefer_css_page_size=True))).pages[0].extract_text()
    assert "Latency" in first


@pytest.mark.parametrize("name", PAGES)
def test_every_colour_of_a_legend_is_drawn(opened, name):
    assert opened(name, 1400)[0].evaluate(UNDRAWN_KEYS) == []


@pytest.mark.parametrize(("limit", "outcome"), [("200ms", "met"), ("20.8ms", "undecided")])
def test_a_frontiers_dots_have_the_outcomes_of_its_table(folder, opened, limit, outcome):
    with contextlib.chdir(folder):
        main([*COMMANDS["frontier"].split(), "--target", f"ttft.p95<{limit}", "--json", "--html", "limited.html"])
    page, _ = opened("limited.html", 1400)
    words = ("met", "undecided", "missed")
    unbeaten = page.locator("table", has_text="The frontier").locator("tr", has_not_text="(spill only)")
    listed = unbeaten.locator("td:is(.red, .amber, .green)").all_inner_texts()
    plot = page.locator("figure", has_text="Max burst").locator(".plot")
    assert set(listed) == {outcome, "missed"}
    assert [plot.locator(f".dot.s{word}").count() for word in words] == [listed.count(word) for word in words]


def test_the_lights_differ_without_colour(opened):
    page, _ = opened("run.html", 1400)
    words = [page.locator(f".tile.{light} .word").first for light in ("green", "amber", "red")]
    assert len({word.inner_text() for word in words}) == 3
    assert len({word.locator("svg > *").first.evaluate("e => e.tagName") for word in words}) == 3


def test_a_runs_page_draws_every_chart(opened):
    page, _ = opened("run.html", 1400)
    wanted = {
        "Over time",
        "Latency against rate",
        "Where a request's time goes",
        "Segments",
        "Quality",
        "Failures",
        "Disclosure",
    }
    assert wanted <= set(page.locator("h2").all_inner_texts())
    widths = page.locator(".plot path").evaluate_all("paths => paths.map(path => path.getBoundingClientRect().width)")
    assert (len(widths) > 12, min(widths) > 100) == (True, True)
    assert opened("sweep.html", 1400)[0].locator(".plot .rule.limit").count() > 0


def test_load_replicas_and_latency_share_one_time_axis(opened):
    page, _ = opened("deployment.html", 1400)
    titles = page.locator(".stacked figcaption strong").all_inner_texts()
    assert titles[:4] == ["Requests a second", "Replicas of gpu", "Instances of spill", "Time to first token"]
    bands = page.locator(".stacked .band").evaluate_all("all => all.map(e => e.getBoundingClientRect().left)")
    assert (len(bands), len(set(bands))) == (len(titles), 1)
    assert page.locator("h1").inner_text().startswith("With an 8x burst")


def test_a_waterfall_marks_the_critical_path_and_the_first_token(opened):
    page, _ = opened("explanation.html", 1400)
    rows = page.locator("figure:has(.thin)").first.locator(".thin")
    boxes = rows.locator(".spath, .smodel").evaluate_all("all => all.map(e => e.getBoundingClientRect().width)")
    model, mark = (rows.locator(selector).first.bounding_box() for selector in (".smodel", ".moment"))
    assert sum(boxes) == pytest.approx(rows.first.locator("svg").bounding_box()["width"], abs=len(boxes) + 1)
    assert model["x"] < mark["x"] < model["x"] + model["width"]


def test_a_gateways_status_fits_a_phone_and_loads_nothing(serve, gateway):
    server = gateway(pool("p", serve(), price_input=1, price_output=2), section("tenants.search", budget="5usd/month"))
    assert {server.chat("search", model="<i>m").status for _ in range(5)} == {200}
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 375, "height": 800})
        asked = []
        page.on("request", asked.append)
        page.set_content(server.send("GET", "/status").body.decode())
        assert (page.evaluate(OUTSIDE), asked, "<i>m" in page.inner_text("h1")) == ([], [], True)
        assert "of $5.00" in page.inner_text("tr:has-text('search')")
