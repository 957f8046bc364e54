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

from trilemma.assistant import index_files
from trilemma.assistant.documents import ParsedDocument, TextSection
from trilemma.assistant.indexing import split_into_chunks
from trilemma.assistant.models import load_embedder
from trilemma.assistant.search import count_terms
from trilemma.assistant.settings import DEFAULT_EMBEDDER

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

    writer = pypdf.PdfWriter()
    file = io.BytesIO()
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page = writer.add_blank_page(600, 800)
        content = DecodedStreamObject()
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
        documents = [document for part in index_files.read_index(Path("index"))[1].values() for document in part]
        return [
            (document.title, chunk.page or chunk.heading, chunk.text)
            for document in documents
            for chunk in document.chunks
        ]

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


def test_text_may_be_windows_1252(chunks):
    assert chunks("menu.txt", "Un café au lait, s'il vous plaît.".encode("cp1252")) == [
        ("menu", "", "Un café au lait, s'il vous plaît.")
    ]


def test_a_page_may_declare_any_charset(chunks):
    page = '<meta charset="koi8-r"><title>Меню</title><p>Чай и кофе</p>'
    assert chunks("a.html", page.encode("koi8-r")) == [("Меню", "", "Чай и кофе")]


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
        "latin.txt": (b"caf\x81 au lait", "UTF-8"),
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
    reasons = {Path(skipped["file"]).name: skipped["reason"] for skipped in outcome.at("skipped")}
    assert outcome.code == 0
    assert outcome.at("documents") == 1
    assert set(reasons) == {*bad, "pipe.txt"}
    for name, (_, cause) in bad.items():
        assert cause in reasons[name]
        assert f"skipped docs/{name}" in outcome.err


def test_names_and_texts_cannot_act_on_a_terminal(cli):
    Path("docs").mkdir()
    Path(os.fsdecode(b"docs/\x1b[2J\xff[red].txt")).write_text("Tea \x1b]0;x\x07 [bold]\u202e")
    Path("docs/\x1b[2J.bin").touch()
    outcomes = [cli("index docs --out index"), cli("index --out index --search tea")]
    assert all("".join((outcome.out + outcome.err).split("\n")).isprintable() for outcome in outcomes)
    assert "[bold]" in outcomes[1].out
    assert cli("index docs --out index --json").at("unchanged") == 1


parts = ["word ", "It ends. ", "\n", "\n\n", "- item\n", "x" * 900, "\u6771\u4eac" * 80, "1,2;" * 90, " " * 5000]


@given(st.lists(st.tuples(st.sampled_from(parts), st.integers(1, 8)), max_size=8), st.sampled_from(["", "T-" * 150]))
def test_pieces_lose_nothing_and_fit_the_embedder(runs, title):
    text = "".join(part * times for part, times in runs)
    model = load_embedder(DEFAULT_EMBEDDER)
    pieces = list(split_into_chunks(ParsedDocument(title, [TextSection(text)]), model))
    assert "".join("".join(chunk.text for chunk in pieces).split()) == "".join(text.split())
    assert all(model.model.count_tokens(chunk.with_caption) <= model.model.max_tokens - 2 for chunk in pieces)


def test_pieces_end_with_sentences_and_are_of_one_size():
    prose = ParsedDocument("Title", [TextSection("The cat sat on the mat. " * 40)])
    assert [chunk.text for chunk in split_into_chunks(prose, load_embedder(DEFAULT_EMBEDDER))] == [
        ("The cat sat on the mat. " * 20).strip()
    ] * 2


def test_terms():
    assert count_terms("The CAF\u00c9's \ufb01les, running") == count_terms("cafe file run")
    assert count_terms("\u6771\u4eac").keys() < count_terms("\u79c1\u306f\u6771\u4eac\u306b").keys()
