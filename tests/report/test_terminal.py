import pytest

from tests.made_up import noisy, stored
from trilemma.records.manifest import Window
from trilemma.report.document import (
    BulletList,
    DataTable,
    FactList,
    FactRow,
    Paragraph,
    ReportDocument,
    ReportSection,
)
from trilemma.report.terminal import VERBOSE_HINT, has_details, render_text

ONE_SCREEN = 30


def document_of(*blocks):
    return ReportDocument(sections=[ReportSection("", list(blocks))])


def short_lines(*blocks):
    return render_text(document_of(*blocks), verbose=False).splitlines()


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for day, slower in enumerate((1, 1, 1, 1.4), 1):
        records = noisy(600, day, slower)
        folder = f"runs/2026-01-0{day}_12-00-00"
        stored(folder, records, "ttft.p95<90ms", "errors<1%", window=Window(duration_s=60), started_unix=1.7e9 + day)


@pytest.mark.parametrize(
    ("line", "opening"),
    [
        ("report runs/2026-01-04_12-00-00 --price-input 3 --price-output 15", "FAIL  1 of 2 targets missed"),
        ("compare runs/2026-01-01_12-00-00 runs/2026-01-04_12-00-00", "WORSE  2026-01-04_12-00-00 is worse"),
        ("history runs", 'WORSE  In run "2026-01-04_12-00-00"'),
    ],
)
def test_a_usual_report_leads_with_its_verdict_and_fits_one_screen(runs, cli, line, opening):
    short = cli(line)
    lines = (short.out + short.err).splitlines()
    assert short.out.startswith(opening)
    assert short.out.endswith(f"{VERBOSE_HINT}\n")
    assert len(lines) <= ONE_SCREEN
    assert max(map(len, lines)) <= 80

    verbose = cli(f"{line} --verbose")
    assert (verbose.code, verbose.err) == (short.code, short.err)
    assert VERBOSE_HINT not in verbose.out
    assert len(verbose.out) > len(short.out)


def test_only_the_verbose_report_has_the_details():
    document = document_of(
        Paragraph("a paragraph", detail=True),
        FactList([FactRow("Kept", "1"), FactRow("Fact", "2", detail=True)]),
        DataTable(
            ["Name", "p50", "p99.9"],
            [["first", "3", "4*"], ["second", "5", "6"], ["third", "7", "8"]],
            footnote="Thin.",
            detail_columns=["p99.9"],
            detail_rows=[1, 2],
        ),
        BulletList("Assumed", ["an item"], summary="1 point."),
    )
    short = render_text(document, verbose=False)
    assert short == "Kept  1\n\nName   p50\nfirst    3\nThis shows 1 of 3 rows.\n\nAssumed: 1 point."
    assert all(text in render_text(document) for text in ("a paragraph", "Fact", "4*", "* Thin.", "second", "an item"))
    assert has_details(document)
    assert not has_details(document_of(Paragraph("All of it.")))


def test_one_row_is_not_left_out_to_make_room_for_a_note():
    table = DataTable(["Name", "p50"], [["a", "1"], ["b", "2"]], detail_rows=[1])
    assert short_lines(table) == ["Name  p50", "a       1", "b       2"]


def test_empty_columns_and_blocks_are_left_out():
    table = DataTable(["Name", "Failed", "Ok"], [["a", "", "1"]])
    assert short_lines(DataTable(["Name"], []), BulletList("Next", []), table) == ["Name  Ok", "a      1"]


def test_a_wide_table_is_split_without_losing_a_figure():
    figures = [f"{1000 + column:,} ms" for column in range(12)]
    lines = short_lines(DataTable(["Name", *(f"c{column}" for column in range(12))], [["chat", *figures]]))
    rows = [line.removeprefix("chat") for line in lines if line.startswith("chat")]
    assert max(map(len, lines)) <= 80
    assert (len(rows), " ".join(rows).split()) == (2, " ".join(figures).split())


def test_a_long_name_stands_above_its_row_and_a_long_remark_below():
    name = "n" * 78
    remark = " ".join(["word"] * 20)
    lines = short_lines(DataTable(["Name", "p50", ""], [[name, "10 ms", remark]]))
    assert max(map(len, lines)) <= 80
    assert (lines[1], lines[2].strip(), " ".join(lines[3:]).split()) == (name, "10 ms", remark.split())


def test_a_number_stays_on_a_line_with_its_unit():
    assert short_lines(Paragraph(f"{'x' * 76} 165 ms"))[1] == "165 ms"
