"""The text layer of a PDF, page by page. It is read in a child process, since a small file can take any time."""

import logging
import re
from pathlib import Path

from trilemma.errors import InputError, needs_extra
from trilemma.pipeline.retrieval.reading.prose import LARGEST_TEXT, Prose, Section, cleaned, name_from
from trilemma.quality.sandbox import LimitError, Sandbox

with needs_extra("pipeline", "Reading PDF"):
    import pypdf

MOST_PAGES = 5000
BASE_LIMIT_S = 20
_LIMIT_S_PER_MB = 60
_LONGEST_LIMIT_S = 600
_READER = Sandbox(processes=1, memory_bytes=10**9)
_NO_TITLE = re.compile(r"untitled|\(anonymous\)|microsoft word - .*|.*\.(docx?|dvi|tex|indd|pdf)", re.IGNORECASE)
logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it would write the file's bytes to the terminal


def read_pdf(file: Path) -> Prose:
    try:
        limit_s = min(BASE_LIMIT_S + _LIMIT_S_PER_MB * file.stat().st_size // 10**6, _LONGEST_LIMIT_S)
        title, pages = _READER.run(limit_s, _title_and_pages, file.absolute())
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    except LimitError as error:
        raise InputError(f"reading it {error}; split it, or convert it to text") from None
    sections = [Section(text, page=number) for number, text in enumerate(pages, 1) if text.strip()]
    if not sections:
        raise InputError("it has no text, as a scan has none; run OCR on it first")
    blank = len(pages) - len(sections)
    note = f"no text on {blank} of its {len(pages)} pages; if they are scans, run OCR on it" * bool(blank)
    return Prose("" if _NO_TITLE.fullmatch(title) else title, sections, note)


def _title_and_pages(file: Path) -> tuple[str, list[str]]:
    try:
        with file.open("rb") as source:
            return _pages_of(pypdf.PdfReader(source))
    except (InputError, MemoryError):
        raise
    except pypdf.errors.DependencyError as error:
        raise InputError(f"it needs another package: {error}; for AES, run pip install cryptography") from None
    except pypdf.errors.LimitReachedError as error:
        raise InputError(f"a part of it is too large once unpacked ({str(error)[:100]})") from None
    except Exception as error:  # a broken file raises any kind
        raise InputError(f"it is a broken PDF, or none ({str(error)[:100] or type(error).__name__})") from None


def _pages_of(reader: pypdf.PdfReader) -> tuple[str, list[str]]:
    if reader.is_encrypted and not reader.decrypt(""):
        raise InputError("it is encrypted; save a copy without the password")
    if len(reader.pages) > MOST_PAGES:
        raise InputError(f"it passes the limit of {MOST_PAGES:,} pages; split it")
    pages, size = [], 0
    for page in reader.pages:
        pages.append(cleaned(page.extract_text()))
        if (size := size + len(pages[-1])) > LARGEST_TEXT:
            raise InputError(f"its text passes the limit of {LARGEST_TEXT // 10**6} MB; split it")
    title = reader.metadata.title if reader.metadata else None
    return name_from(title) if isinstance(title, str) else "", pages
