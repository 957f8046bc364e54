import csv
import json
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import trilemma
from tests.made_up import noisy, record, stored
from tests.showcase import COMMANDS, HOSTILE, SAMPLES, hostile_run, make_sources
from trilemma.records.packs import write_sums
from trilemma.records.record import Failure

EVERY_TARGET = [
    *("ttft.p95<1.5s", "itl.p99<100ms", "e2e.tm99<3s", "cost.mean<0.02usd", "errors<1%", "throughput.tokens>100k/min"),
    *("throughput.requests>500/s", "cost.month<12000usd", "cache.hits>40%", "quality>90%", "burst.degraded<30s"),
    *("autoscale.lag<30s", "failover.lost<=0"),
]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def tiles(self):
        return {own["title"]: own["class"].split()[1:] for tag, own in self.tags if tag == "article"}


@pytest.mark.parametrize("kind", COMMANDS)
def test_text_stays_text_in_every_form(cli, kind):
    make_sources()
    result = cli(f"{COMMANDS[kind]} --json --html r.html --markdown r.md --junit r.xml --csv r.csv")
    assert result.code in (0, 1, 3), result.err
    for page in (
        Parsed(Path("r.html").read_text()),
        Parsed(MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text())),
    ):
        assert not {"script", "img", "a"} & {tag for tag, _ in page.tags}
        assert ("<script>alert(1)</script>" in page.text) == (kind in ("run", "history")) or kind in (
            "comparison",
            "explanation",
        )
        assert not {"\x1b", "\u202e"} & set(page.text)
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (int(suite.get("tests")), bool(int(suite.get("failures")))) == (
        len(suite.findall("testcase")),
        result.at("verdict") in ("fail", "worse"),
    )
    with Path("r.csv").open() as file:
        assert not any(cell.startswith(("=", "@", "+")) for row in csv.reader(file) for cell in row)


def test_requests_are_exported_with_their_cost_and_errors(cli):
    result = cli(f"report {hostile_run('run')} --json --requests-csv rows.csv")
    with Path("rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[7]["error"], rows[7]["error_message"][:5], rows[0]["cached_tokens"]) == (
        400,
        "server_error",
        "'=1+1",
        "",
    )
    assert sum(float(row["cost_usd"]) for row in rows) == pytest.approx(result.at("cost_usd.total"))


def test_the_scoreboard_has_three_lights_and_marks_what_is_declared(cli):
    result = cli(f"report {hostile_run('run')} --json --html r.html")
    page = Parsed(Path("r.html").read_text())
    expected = {
        "ttft.p95<90ms": ["red"],
        "cost.month<2000usd": ["amber"],
        "quality>50%": ["green"],
        "errors<9%": ["green"],
    }
    assert page.tiles == expected | {"autoscale.lag<30s": ["green", "declared"], "failover.lost<=0": ["amber"]}
    assert all(
        words in page.text for words in ("misses 1 of its 6 targets", "Met, but close", "Next step", "<b>a drill</b>")
    )
    assert [(own["verdict"], own["close"]) for own in result.at("targets") if own["unit"] == "usd"] == [("pass", True)]


def test_every_target_of_the_design_has_a_place(cli):
    cli(f"report {stored('run', noisy(), *EVERY_TARGET)} --html r.html")
    assert set(Parsed(Path("r.html").read_text()).tiles) == set(EVERY_TARGET)


def test_a_declared_figure_is_judged_and_never_replaces_a_measured_one(cli):
    stored("run", noisy(), "ttft.p50<1s", "failover.lost<=0")
    result = cli("report run --json --declare ttft.p50=9s --declare failover.lost=3")
    assert [(own["verdict"], bool(own["declared"])) for own in result.at("targets")] == [
        ("pass", False),
        ("fail", True),
    ]
    assert (result.code, "declared_unused" in result.warnings) == (1, True)
    swept = cli(f"report {SAMPLES}/sweep-v1 --json --target quality>90% --declare quality=50%")
    assert (swept.at("verdict"), swept.at("others.0.declared")) == ("fail", "no source given")


@pytest.mark.parametrize(
    "records",
    [
        [],
        [record(0)],
        [record(n, error=Failure.CONNECT) for n in range(30)],
        [record(n, None, (), e2e_ms=0.0) for n in range(300)],
    ],
    ids=["empty", "one", "failed", "instant"],
)
def test_an_odd_run_still_has_a_page(cli, records):
    result = cli(f"report {stored('run', records, *EVERY_TARGET)} --html r.html --junit r.xml --price-replica-hour 1")
    assert (result.code in (1, 3, 4), "Disclosure" in Path("r.html").read_text()) == (True, True), result.err
    assert (ElementTree.parse("r.xml").find("*/*/error") is None) == any(own.error is None for own in records)


def test_a_page_does_not_grow_with_the_run():
    for name, count in (("small", 3000), ("large", 30_000)):
        trilemma.open_run(stored(name, noisy(count))).write_html(f"{name}.html")
    assert Path("large.html").stat().st_size < 1.1 * Path("small.html").stat().st_size


@pytest.mark.parametrize("path", ["run/run.json", "run", "bill.csv", "bill.csv/inside.html", "/dev/null"])
def test_an_output_never_replaces_an_input(cli, path):
    Path("bill.csv").write_text("cost\n1\n")
    result = cli(f"report {stored('run', noisy(30))} --billing-csv bill.csv --csv {path}")
    assert (result.code, "--csv" in result.err, Path("bill.csv").read_text()) == (2, True, "cost\n1\n")


@pytest.fixture
def pack(cli):
    Path(hostile_run("run"), "texts.jsonl").write_text("a secret prompt")
    Path("plan.md").write_text(f"Shed the free tier.\n{HOSTILE}")
    made = cli(
        f"report run --evidence pack --include {SAMPLES}/sweep-v1 --degradation-plan plan.md --price-replica-hour 9"
    )
    shutil.rmtree("run")
    return made.err.split("another way: ")[1].split()[0]


def test_a_pack_stands_alone_and_claims_nothing(pack, cli):
    Path("pack").rename("moved")
    result, page = cli(f"verify moved --digest {pack} --json"), Parsed(Path("moved/index.html").read_text())
    assert (result.code, len(result.at("verdicts")), "Cybersecurity is not covered." in result.at("missing")) == (
        0,
        2,
        True,
    )
    assert all(
        words in page.text
        for words in ("Article 15", "clause 9.1", "not show or claim compliance", "Shed the free", "Saturation")
    )
    assert all(Path("moved", own["href"]).is_file() for tag, own in page.tags if tag == "a")
    assert json.loads(Path("moved/summary-1.json").read_text())["cost_usd"]["month"] == pytest.approx(9 * 730 + 100)
    assert not list(Path("moved").rglob("texts.jsonl"))
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd="moved", check=True)


@pytest.mark.parametrize("new_sums", [False, True])
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("summary-1.json", '"verdict": "fail"', '"verdict": "pass"'),
        ("index.html", "Missed", "Met"),
        ("report-2.html", "Saturation", "Limit"),
        ("records/1/requests.jsonl", '"server_error"', "null"),
        ("evidence.json", '"replica_hour": 9.0', '"replica_hour": 1.0'),
        ("degradation-plan.md", "free", "paid"),
    ],
)
def test_a_changed_pack_does_not_verify(pack, cli, file, old, new, new_sums):
    path = Path("pack", file)
    path.write_text(path.read_text().replace(old, new))
    if new_sums:
        write_sums(Path("pack"))
    result = cli("verify pack --json")
    assert (result.code, result.at("verified"), bool(result.at("problems"))) == (1, False, True)


def test_a_pack_lists_what_it_lacks_and_is_never_overwritten(cli):
    cli(f"report {stored('run', noisy())} --evidence")
    missing = " ".join(cli("verify evidence --json").at("missing"))
    assert all(
        words in missing for words in ("No peak load", "no degradation plan", "No target", "--golden", "Not disclosed")
    )
    assert (cli("report run --evidence").code, cli("verify run").code, cli("verify evidence --digest 00").code) == (
        2,
        2,
        1,
    )
    Path("evidence/extra.html").touch()
    assert cli("verify evidence --json").at("problems") == ["extra.html was added"]


def test_a_pack_that_claims_another_version_is_not_trusted_for_it(pack, cli):
    for name, old, new in (("evidence.json", trilemma.__version__, "0.0.1"), ("index.html", "Missed", "Met")):
        Path("pack", name).write_text(Path("pack", name).read_text().replace(old, new))
    Path("pack/summary-1.json").write_text("{}")
    write_sums(Path("pack"))
    result = cli("verify pack")
    assert (result.code, result.out.startswith("PARTLY"), "Missed." in result.out) == (3, True, True)


def test_another_tools_prompts_stay_out_of_a_pack(cli):
    report = json.loads((SAMPLES / "peers/guidellm.json").read_text())
    report["benchmarks"][0]["requests"]["successful"][0] |= {"request_args": "a secret", "output": "a secret"}
    Path("theirs.json").write_text(json.dumps(report))
    cli(f"report {SAMPLES}/peers/inference-perf --evidence pack --include theirs.json")
    assert not any(b"a secret" in file.read_bytes() for file in Path("pack").rglob("*.*"))
    assert (cli("verify pack").code, cli("report theirs.json --evidence new --html new/index.html").code) == (0, 2)


def test_new_targets_name_the_stored_ones_that_they_replace(cli):
    run = Path(__file__).parent / "samples/run-v1"
    assert "not judged: ttft.p50<1.5s, throughput.tokens>1k/min." in cli(f"report {run} --target errors<1%").err
    assert "not judged" not in cli(f"report {run}").err
