import contextlib
import csv
import io
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import trilemma
from tests.made_up import noisy, record, stored
from tests.report.showcase import COMMANDS, SAMPLES, ParsedHtml, hostile_run, make_sources
from trilemma.cli.main import main
from trilemma.records.record import Failure
from trilemma.report import results
from trilemma.report.document import Color
from trilemma.report.formats import render_html, render_notebook
from trilemma.report.terminal import VERBOSE_HINT, render_text
from trilemma.text import printable

KINDS = [pytest.param(kind, marks=pytest.mark.slow) if kind == "frontier" else kind for kind in COMMANDS]
EVERY_TARGET = [
    *("ttft.p95<1.5s", "itl.p99<100ms", "e2e.tm99<3s", "cost.mean<0.02usd", "errors<1%", "throughput.tokens>100k/min"),
    *("throughput.requests>500/s", "cost.month<12000usd", "cache.hits>40%", "quality>90%", "burst.degraded<30s"),
    *("autoscale.lag<30s", "failover.lost<=0"),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    with contextlib.chdir(folder):
        make_sources()
    return folder


@pytest.fixture(scope="module", params=KINDS)
def report(request, sources):
    """One result of each kind in every format, with the documents that the terminal and the files were given."""
    kind = request.param
    files = {flag: sources / f"{kind}.{flag}" for flag in ("html", "markdown", "junit", "csv")}
    flags = [word for flag, path in files.items() for word in (f"--{flag}", str(path))]
    built = []
    build_document = results.build_document

    def record_document(loaded):
        built.append((loaded.result, build_document(loaded)))
        return built[-1][1]

    printed = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.chdir(sources)
        patch.setenv("COLUMNS", "80")
        patch.setattr(results, "build_document", record_document)
        assert main([*COMMANDS[kind].split(), *flags]) in (0, 1, 3), printed.getvalue()
    (result, for_terminal), (_, for_files) = built
    return SimpleNamespace(
        kind=kind,
        result=result,
        document=for_files,
        short=printed.getvalue(),
        verbose=render_text(for_terminal),
        html=ParsedHtml(files["html"].read_text()),
        markdown=ParsedHtml(MarkdownIt("commonmark").enable("table").render(files["markdown"].read_text())),
        junit=ElementTree.parse(files["junit"]).find("testsuite"),
        csv=list(csv.reader(files["csv"].read_text().splitlines())),
    )


def letters(text):
    """Returns text without what a format may change: its spaces, its line breaks, its case and its code marks."""
    return re.sub(r"[\s`\u2060]", "", printable(text).replace("\\u2060", "")).lower()


def test_text_stays_text_in_every_format(report):
    for page in (report.html, report.markdown):
        assert not {"script", "img", "a"} & {tag for tag, _ in page.tags}
        if report.kind not in ("comparison", "explanation"):
            assert ("<script>alert(1)</script>" in page.text) == (report.kind in ("run", "history"))
        assert not {"\x1b", "\u202e"} & set(page.text)
    assert (report.short + report.verbose).replace("\n", "").isprintable()
    assert int(report.junit.get("tests")) == len(report.junit.findall("testcase"))
    assert bool(int(report.junit.get("failures"))) == (report.result.verdict in ("fail", "worse"))
    assert not any(cell.startswith(("=", "@", "+")) for row in report.csv for cell in row)


def test_every_format_has_the_verdict_and_all_that_qualifies_it(report):
    document = report.document
    assert document.verdict.lower().startswith(report.result.verdict)
    assert report.short.count(f"{document.verdict.upper()}  ") == 1
    wanted = [document.verdict, document.reason, document.banner, *(warning.message for warning in document.warnings)]
    for text in (
        report.short,
        report.verbose,
        report.html.text,
        report.markdown.text,
        report.junit.findtext("system-out"),
    ):
        assert [part for part in wanted if letters(part) not in letters(text)] == []


def test_every_format_has_each_figure_with_its_verdict(report):
    cases = {case.get("name"): case[0] for case in report.junit.findall("testcase")[1:]}
    judged = [figure for figure in report.document.figures if figure.judged]
    assert list(cases) == [figure.name for figure in judged] != []
    for figure in judged:
        case = cases[figure.name]
        assert (case.get("message") or case.text).startswith(f"{figure.verdict}: {figure.value}")
        assert (case.tag == "failure") == (figure.color is Color.RED)

    for figure in report.document.figures:
        in_terminal = f"{figure.full_title}: {figure.value} ({figure.verdict}"
        if figure.target:
            in_terminal = f"{figure.name} {figure.value} {figure.interval} {figure.verdict}"
        assert letters(in_terminal) in letters(report.verbose)
        if figure.target and figure.color is not Color.GREEN:
            assert letters(in_terminal) in letters(report.short)
        if figure.target or not figure.minor:
            assert letters(f"{figure.full_title} {figure.value}") in letters(report.markdown.text)
        if not figure.minor:
            assert letters(f"{figure.title} {figure.scope} {figure.value} {figure.verdict}") in letters(
                report.html.text
            )
        elif figure.target:
            assert letters(f"{figure.scope or 'all'} {figure.value}") in letters(report.html.text)


def test_every_format_has_each_number_of_the_short_report(report):
    shown = report.short[report.short.index(f"{report.document.verdict.upper()}  ") :].partition("Wrote ")[0]
    shown = re.sub(r"This shows .* rows|Based on: \d+ assumptions?|^\S+[<>]\S+", "", shown, flags=re.MULTILINE)
    numbers = set(re.findall(r"\d[\d,]*(?:\.\d+)?", shown))
    assert len(numbers) > 5
    for text in (report.verbose, report.html.text, report.markdown.text):
        assert [number for number in numbers if number not in text] == []


def test_the_terminal_report_fits_80_columns_and_points_to_the_rest(report):
    lines = [line for line in report.short.splitlines() if not line.startswith(("Wrote ", "Run  ", "Sweep  "))]
    assert lines[-1] == VERBOSE_HINT
    verbose_lines = [line for line in report.verbose.splitlines() if str(SAMPLES) not in line]
    assert [line for line in (*lines, *verbose_lines) if len(line) > 80 and " " in line.strip()] == []


def test_a_notebook_gets_the_page_in_a_frame_that_runs_nothing(report):
    ((tag, frame),) = ParsedHtml(render_notebook(report.document)).tags
    assert (tag, frame["sandbox"], frame["srcdoc"]) == ("iframe", None, render_html(report.document))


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
    page = ParsedHtml(Path("r.html").read_text())
    expected = {
        "ttft.p95<90ms": ["red"],
        "cost.month<2000usd": ["amber"],
        "quality>50%": ["green"],
        "errors<9%": ["green"],
    }
    assert page.tiles == expected | {"autoscale.lag<30s": ["green", "declared"], "failover.lost<=0": ["amber"]}
    assert all(
        words in page.text for words in ("misses 1 of its 6 targets", "Pass, but close", "Next step", "<b>a drill</b>")
    )
    assert [(target["verdict"], target["close"]) for target in result.at("targets") if target["unit"] == "usd"] == [
        ("pass", True)
    ]


def test_every_target_of_the_design_has_a_place(cli):
    cli(f"report {stored('run', noisy(), *EVERY_TARGET)} --html r.html")
    assert set(ParsedHtml(Path("r.html").read_text()).tiles) == set(EVERY_TARGET)


def test_a_declared_figure_is_judged_and_never_replaces_a_measured_one(cli):
    stored("run", noisy(), "ttft.p50<1s", "failover.lost<=0")
    result = cli("report run --json --declare ttft.p50=9s --declare failover.lost=3")
    assert [(target["verdict"], bool(target["declared"])) for target in result.at("targets")] == [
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
    assert (ElementTree.parse("r.xml").find("*/*/error") is None) == any(request.error is None for request in records)


@pytest.mark.slow
def test_a_page_does_not_grow_with_the_run():
    for name, count in (("small", 3000), ("large", 30_000)):
        trilemma.open_run(stored(name, noisy(count))).write_html(f"{name}.html")
    assert Path("large.html").stat().st_size < 1.1 * Path("small.html").stat().st_size


@pytest.mark.parametrize("path", ["run/run.json", "run", "bill.csv", "bill.csv/inside.html", "/dev/null"])
def test_an_output_never_replaces_an_input(cli, path):
    Path("bill.csv").write_text("cost\n1\n")
    result = cli(f"report {stored('run', noisy(30))} --billing-csv bill.csv --csv {path}")
    assert (result.code, "--csv" in result.err, Path("bill.csv").read_text()) == (2, True, "cost\n1\n")


def test_new_targets_name_the_stored_ones_that_they_replace(cli):
    run = SAMPLES / "run-v1"
    assert "not judged: ttft.p50<1.5s, throughput.tokens>1k/min." in cli(f"report {run} --target errors<1%").err
    assert "not judged" not in cli(f"report {run}").err
