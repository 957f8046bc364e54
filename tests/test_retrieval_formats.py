"""Real files of each format, read and cut with the real tokenizer."""

import gzip
import io
import os
from pathlib import Path

import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from trilemma.pipeline.models.encoders import embedder
from trilemma.pipeline.models.names import EMBEDDER
from trilemma.pipeline.retrieval import stored
from trilemma.pipeline.retrieval.chunking import pieces_of
from trilemma.pipeline.retrieval.reading.prose import Prose, Section
from trilemma.pipeline.retrieval.terms import terms_of

MARKDOWN = """\
# The *Handbook*

Welcome.

<!-- a note to the editor -->

Leave
-----

### Sick days

```sh
# not a heading
```

## Nothing yet
"""
HTML = """\
<!doctype html><title>Caf&eacute; rules</title><style>p { color: red }</style>
<nav><a href="/">Home</a><nav>Inner</nav>More</nav><h1>Café rules</h1>
<p>No <b>dogs</b>
inside.<script>alert("<p>x")</script><div hidden><div>Old</div>rule</div>
<h2><span>Prices</span></h2><table><tr><td>Tea<td>2</table><pre>a
  b</pre>"""


def pdf(*pages, title=None, password=None):
    def names(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    writer, file = pypdf.PdfWriter(), io.BytesIO()
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = names(Font=names(F=font))
        content.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode() if text else b"0 0 600 800 re f")
        page.replace_contents(content)
    if title:
        writer.add_metadata({"/Title": title})
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file)
    return file.getvalue()


@pytest.fixture
def chunks(cli):
    def of(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        outcome = cli("index --out index --json", name)
        assert outcome.code == 0, outcome.err
        documents = [own for part in stored.read_parts(Path("index"))[1].values() for own in part]
        return [(own.title, chunk.page or chunk.heading, chunk.text) for own in documents for chunk in own.chunks]

    return of


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", MARKDOWN),
        ("A.MD", MARKDOWN.replace("\n", "\r\n").encode("utf-16")),
        ("a.md.gz", gzip.compress(MARKDOWN.encode("utf-8-sig"))),
    ],
)
def test_markdown(chunks, name, content):
    assert chunks(name, content) == [
        ("The Handbook", "", "Welcome."),
        ("The Handbook", "Leave > Sick days", "```sh\n# not a heading\n```"),
        ("The Handbook", "Nothing yet", "Nothing yet"),
    ]


def test_front_matter_gives_the_title(chunks):
    assert chunks("a.md", '---\ntitle: "Pay"\ndraft: false\n---\n# Dates\nMonthly.') == [("Pay", "Dates", "Monthly.")]


@pytest.mark.parametrize("content", [HTML, f'<meta charset="windows-1252">{HTML}'.encode("cp1252")])
def test_html(chunks, content):
    assert chunks("a.html", content) == [
        ("Café rules", "", "No dogs inside."),
        ("Café rules", "Prices", "| Tea | 2\n\na\n  b"),
    ]


@pytest.mark.parametrize("end", ["", "<a " * 50_000], ids=["whole", "cut"])
def test_html_of_any_depth(chunks, end):
    assert chunks("deep.html", "<div>" * 20_000 + "R&D" + end) == [("deep", "", "R&D")]


@pytest.mark.parametrize("password", [None, ""])
def test_pdf_keeps_its_pages(chunks, password):
    content = pdf("First words.", "", "Last words.", title="Manual", password=password)
    assert chunks("a.pdf", content) == [("Manual", 1, "First words."), ("Manual", 3, "Last words.")]


def test_a_pdf_that_is_partly_a_scan_is_named(cli):
    Path("a.pdf").write_bytes(pdf("Words.", ""))
    assert "1 of its 2 pages" in cli("index a.pdf --out index --json").warnings["partly_read"]
    assert cli("index --out index --search words --json").at("passages.0.label") == "a (a.pdf, page 1)"


def test_rows(chunks):
    rows = (
        b'{"_id": 7.0, "Title": "Tea", "text": "Hot.\\ud800", "url": null}\r\n\r\n{broken\n{"text": "\\u001b[1mCold."}'
    )
    assert chunks("a.jsonl.gz", gzip.compress(rows)) == [("Tea", "", "Hot."), ("", "", "Cold.")]


def test_each_unreadable_file_is_named_and_skipped(cli):
    bad = {
        "cut.pdf": (pdf("Words.")[:300], "broken PDF"),
        "locked.pdf": (pdf("Words.", password="secret"), "encrypted"),
        "scan.pdf": (pdf(""), "OCR"),
        "binary.txt": (b"abcdefgh\0\1\2", "binary"),
        "latin.txt": (b"caf\xe9 au lait", "UTF-8"),
        "empty.md": (b" \n", "no text"),
        "private.md": (b"---\ngroups: [hr]\n---\nPay.", "--group"),
        "large.txt": (b"a" * (10**7 + 1), "10 MB"),
        "cut.jsonl.gz": (gzip.compress(b'{"text": "a"}\n' * 9)[:-9], "cut short"),
        "array.jsonl": (b'[{"text": "a"}]', "one whole JSON object"),
        "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "nested"),
        "sheet.xlsx": (b"PK", "not named as"),
    }
    Path("docs/.git").mkdir(parents=True)
    for name, (content, _) in {**bad, "good.txt": (b"Fine.", ""), ".git/a.txt": (b"Hidden.", "")}.items():
        Path("docs", name).write_bytes(content)
    os.mkfifo("docs/pipe.txt")
    outcome = cli("index docs --out docs/index --json")
    reasons = {Path(own["file"]).name: own["reason"] for own in outcome.at("skipped")}
    assert (outcome.code, outcome.at("documents"), set(reasons)) == (0, 1, {*bad, "pipe.txt"})
    for name, (_, cause) in bad.items():
        assert cause in reasons[name] and f"skipped docs/{name}" in outcome.err


def test_names_and_texts_cannot_act_on_a_terminal(cli):
    Path("docs").mkdir()
    Path(os.fsdecode(b"docs/\x1b[2J\xff[red].txt")).write_text("Tea \x1b]0;x\x07 [bold]\u202e")
    Path("docs/\x1b[2J.bin").touch()
    outcomes = [cli("index docs --out index"), cli("index --out index --search tea")]
    assert all("".join((own.out + own.err).split("\n")).isprintable() for own in outcomes)
    assert "[bold]" in outcomes[1].out
    assert cli("index docs --out index --json").at("unchanged") == 1


parts = ["word ", "It ends. ", "\n", "\n\n", "- item\n", "x" * 900, "\u6771\u4eac" * 80, "1,2;" * 90, " " * 5000]


@given(st.lists(st.tuples(st.sampled_from(parts), st.integers(1, 8)), max_size=8), st.sampled_from(["", "T-" * 150]))
def test_pieces_lose_nothing_and_fit_the_embedder(runs, title):
    text, model = "".join(part * times for part, times in runs), embedder(EMBEDDER)
    pieces = list(pieces_of(Prose(title, [Section(text)]), model))
    assert "".join("".join(own.text for own in pieces).split()) == "".join(text.split())
    assert all(model.network.count(own.whole) <= model.network.longest - 2 for own in pieces)


def test_pieces_end_with_sentences_and_are_of_one_size():
    prose = Prose("Title", [Section("The cat sat on the mat. " * 40)])
    assert [own.text for own in pieces_of(prose, embedder(EMBEDDER))] == [("The cat sat on the mat. " * 20).strip()] * 2


def test_terms():
    assert terms_of("The CAF\u00c9's \ufb01les, running") == terms_of("cafe file run")
    assert terms_of("\u6771\u4eac").keys() < terms_of("\u79c1\u306f\u6771\u4eac\u306b").keys()
