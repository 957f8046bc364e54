"""Bytes become the right text, or an error that names the line."""

import gzip
import itertools
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.saving import save
from trilemma.errors import InputError
from trilemma.files.text import FileLimits, TextFile, decode_text, open_stored, read_json_values

LIMITS = FileLimits(10**6, 10**6, 99)


def read(content, **options):
    file = TextFile(save(content), LIMITS, **options)
    return "".join(file.chunks()), file.notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "café", "€5", "£", 'name = "Zoë"\n', "\u201chi\u201d", "BM25 à la carte"])
def test_a_short_text_is_read_in_each_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_bom(encoding):
    assert decode_text("prompt\r\ncafé\r".encode(encoding)) == "prompt\ncafé\n"


@given(
    st.sampled_from(["a", "GIF89a", '<meta charset="windows-1252">', "# coding: latin-1\n"]),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r")),
)
def test_valid_utf_8_is_never_changed(opening, text):
    assert decode_text((opening + text).encode()) == opening + text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_bytes", [15, 16, 63, 100])
def test_the_only_accent_may_come_in_any_chunk(encoding, ascii_bytes):
    text = "a" * ascii_bytes + "é and more\r\n" + "b" * 40
    with mock.patch("trilemma.files.text.CHUNK_BYTES", 16):
        decoded, notes = read(gzip.compress(text.encode(encoding)))
    assert decoded == text.replace("\r", "")
    assert len(notes) == (1 if encoding == "cp1252" else 0)


def test_windows_1252_is_noted():
    assert read(b"caf\xe9") == ("café", ["file.csv: it is not UTF-8, and is read as Windows-1252."])


def test_a_byte_that_does_not_fit_is_never_replaced():
    with mock.patch("trilemma.files.text.CHUNK_BYTES", 16), pytest.raises(InputError, match="line 31: this is not"):
        read("é\n".encode() * 30 + b"\xe9\n")
    with pytest.raises(UnicodeError):
        decode_text(b"caf\x81")


def test_utf_16_that_cannot_be_told_without_a_bom_is_refused():
    with pytest.raises(InputError, match="lacks a BOM"):
        read(("prompt\n" + "日本語のテキストです" * 50).encode("utf-16-le"))


def test_a_page_may_declare_any_encoding():
    page = '<meta charset="koi8-r"><p>Привет'
    assert read(page.encode("koi8-r"), any_encoding=True) == (page, [])


def test_a_stored_file_may_have_gained_a_bom():
    with open_stored(save("é".encode("utf-8-sig"))) as file:
        assert file.read() == "é"


@given(st.lists(st.dictionaries(st.text(max_size=9), st.text() | st.integers() | st.none()), max_size=6), st.data())
def test_json_rows_keep_their_lines_wherever_the_reads_fall(tmp_path_factory, rows, data):
    texts = [json.dumps(row, indent=data.draw(st.sampled_from([None, 1]))) for row in rows]
    text = data.draw(st.sampled_from(["\n".join(texts), "[" + ",\n".join(texts) + "]"]))
    path = save(text, tmp_path_factory.mktemp("json") / "rows.json")
    lines = itertools.accumulate((row_text.count("\n") + 1 for row_text in texts), initial=1)
    with mock.patch("trilemma.files.text.CHUNK_BYTES", data.draw(st.integers(8, 40))):
        assert list(read_json_values(TextFile(path, FileLimits(10**6, 10**6, 99)))) == list(
            zip(lines, rows, strict=False)
        )


@pytest.mark.parametrize(
    "data",
    [
        "café crème\n".encode() + b"caf\xe9\n",
        "it\u2019s fine\n".encode() + b"\xff\n",
        "你好世界\n".encode() + b"\xe9\n",
        "Привет, как дела?".encode("cp1251"),
    ],
    ids=["mixed", "damaged quote", "damaged Chinese", "Cyrillic"],
)
def test_what_windows_1252_would_garble_is_refused(data):
    with pytest.raises(UnicodeError):
        decode_text(data)


def test_french_punctuation_is_not_taken_for_utf_8():
    text = "Il a dit «\u00a0café\u00a0» à l\u2019été dernier…"
    assert decode_text(text.encode("cp1252")) == text
