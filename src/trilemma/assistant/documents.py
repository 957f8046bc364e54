"""Reads a document into titled sections of text: plain text, Markdown, HTML, PDF, or a row of JSON Lines.

A document whose permissions are in any doubt is refused, and never taken as public. Nothing that a document links to
is fetched. Each reader raises InputError for a document that it cannot use.

The child process that reads PDFs imports this module under a memory limit, so it must not import numpy.
"""

import difflib
import json
import logging
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.assistant.index_files import MAX_CHUNKS, AccessLabels
from trilemma.assistant.settings import parse_label
from trilemma.errors import InputError, needs_extra, suggestion
from trilemma.files.text import FileLimits, TextFile, strip_line
from trilemma.quality.sandbox import Sandbox, SandboxLimitError

with needs_extra("pipeline", "Reading documents"):
    import pypdf
    from markdown_it import MarkdownIt

MAX_TEXT_BYTES = 10 * 10**6
_MAX_TITLE_LENGTH = 300
_TERMINAL_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufeff]")


class TextSection(NamedTuple):
    """The text under one heading, or on one page."""

    text: str
    heading: str = ""
    page: int | None = None


class ParsedDocument(NamedTuple):
    """What every format is read into."""

    title: str
    sections: list[TextSection]
    note: str = ""  # what was left out


def read_plain_text(file: Path) -> ParsedDocument:
    """Reads a text file as one section."""
    return ParsedDocument("", [TextSection(clean_text(_read_whole_file(file)))])


def clean_text(text: str) -> str:
    """Removes the characters that act on a terminal, or that UTF-8 cannot hold."""
    text = _TERMINAL_COLOR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL_CHARACTER.sub(" ", text)


def clean_title(text: str) -> str:
    """Returns a title or a heading as one short line."""
    return " ".join(clean_text(text[: 10 * _MAX_TITLE_LENGTH]).split())[:_MAX_TITLE_LENGTH]


def _read_whole_file(file: Path, *, any_encoding: bool = False) -> str:
    limits = FileLimits(file_bytes=MAX_TEXT_BYTES, row_bytes=MAX_TEXT_BYTES, rows=1)
    text = "".join(TextFile(file, limits, any_encoding=any_encoding).chunks())
    if "\0" in text:
        raise InputError("it is binary, not text")
    return text


class _SectionBuilder:
    """Gathers paragraphs under their headings. Without a stated title, an opening heading of level 1 is the title."""

    def __init__(self, title: str = "") -> None:
        self.title = clean_title(title)
        self._sections: list[TextSection] = []
        self._paragraphs: list[str] = []
        self._headings_by_level: dict[int, str] = {}

    def add_heading(self, level: int, text: str) -> None:
        """Ends the current section, and begins one under this heading."""
        self._end_section(is_leaf=level <= max(self._headings_by_level, default=0))
        text = clean_title(text)
        if level == 1 and not (self.title or self._headings_by_level):
            self.title = text
        parents = {above: heading for above, heading in self._headings_by_level.items() if above < level}
        self._headings_by_level = parents | {level: text}

    def add_paragraph(self, text: str) -> None:
        """Adds a paragraph to the current section, unless it is blank."""
        if text.strip():
            self._paragraphs.append(text.strip("\n").rstrip())

    def finish(self, note: str = "") -> ParsedDocument:
        """Ends the last section, and returns the document."""
        self._end_section(is_leaf=True)
        return ParsedDocument(self.title, self._sections, note)

    def _end_section(self, *, is_leaf: bool) -> None:
        headings = list(self._headings_by_level.values())
        text = "\n\n".join(self._paragraphs)
        if not text and is_leaf and headings:
            text = headings[-1]  # otherwise a heading with nothing under it could never be found
        if text:
            path = " > ".join(heading for heading in headings if heading and heading != self.title)
            self._sections.append(TextSection(clean_text(text), path))
        self._paragraphs = []


# Markdown

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n((?:#.*\n)*[\"']?[\w-]+[\"']? *[:=](?s:.*?))\n\1[ \t]*(?:\n|$)")
_FIELD = re.compile(r"^[\"']?([\w-]+)[\"']? *[:=](.*)", re.MULTILINE)
_PERMISSION = re.compile(
    r"(?:allowed.?)?(?:tenant|group|role)s?(?:.?(?:id|name)s?)?|acl|access|permissions?|visibility"
)
_MAX_HEADING_LENGTH = 1000


def read_markdown(file: Path, ignored_fields: frozenset[str] = frozenset()) -> ParsedDocument:
    """Reads Markdown as it is written, divided at its headings and without its comments."""
    text, fields = _split_front_matter(_read_whole_file(file))
    for name in fields:
        if _may_limit_access(name) and name not in ignored_fields:
            raise InputError(
                f"its front matter has {name}, and permissions are not read from there; "
                f"give --tenant or --group, with --ignore-field {name}"
            )
    builder = _SectionBuilder(fields.get("title", "").strip(" \t\"'"))
    lines = text.split("\n")
    next_line = 0
    inline_parser = MarkdownIt()
    tokens = MarkdownIt().disable("inline").parse(text)
    for position, token in enumerate(tokens):
        is_comment = token.type == "html_block" and token.content.lstrip().startswith("<!--")
        if token.map and not token.level and (is_comment or token.type == "heading_open"):
            builder.add_paragraph("\n".join(lines[next_line : token.map[0]]))
            next_line = token.map[1]
            if is_comment:
                builder.add_paragraph(token.content.partition("-->")[2])
            else:
                builder.add_heading(int(token.tag[1]), _strip_markup(inline_parser, tokens[position + 1].content))
    builder.add_paragraph("\n".join(lines[next_line:]))
    return builder.finish()


def _split_front_matter(text: str) -> tuple[str, dict[str, str]]:
    front_matter = _FRONT_MATTER.match(text)
    if front_matter is None:
        return text, {}
    return text[front_matter.end() :], {key.lower(): value for key, value in _FIELD.findall(front_matter[2])}


def _strip_markup(parser: MarkdownIt, heading: str) -> str:
    tokens = parser.parseInline(heading[:_MAX_HEADING_LENGTH])[0].children or []
    return "".join(" " if "break" in token.type else token.content for token in tokens if token.type != "html_inline")


def _may_limit_access(field: str) -> bool:
    return bool(_PERMISSION.fullmatch(field) or difflib.get_close_matches(field, ("tenant", "groups"), cutoff=0.8))


# HTML

_HIDDEN_TAGS = {"script", "style", "template", "noscript", "svg", "nav", "iframe", "select"}
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_BLOCK_TAGS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "pre", "hr", "body"),
    *("ul", "ol", "dl", "table", "figure", "form", "fieldset", "details", "address", "title", *_HEADING_LEVELS),
}
_LINE_TAGS = {"br", "li", "dt", "dd", "tr", "caption", "figcaption", "summary"}
_UNCLOSED_TAGS = {"p", "li", "dt", "dd", "tr", "td", "th", "option", "input", "img", "br", "hr", "meta", "link"}
_WHITESPACE = re.compile(r"\s+")


def read_html(file: Path) -> ParsedDocument:
    """Reads the text that a page shows, without its scripts and menus."""
    markup = _read_whole_file(file, any_encoding=True)
    parser = _VisibleTextParser()
    try:
        parser.feed(markup + "\n")  # never closed: the parser takes quadratic time over what is left open
    except (AssertionError, ValueError) as error:  # how the parser refuses a declaration or a character's number
        raise InputError(f"it is not valid HTML: {str(error)[:100]}") from None
    parser.end_block()
    if parser.rawdata.strip():
        return parser.builder.finish("it ends inside a tag, a comment or a script, and that part is left out")
    return parser.builder.finish()


class _VisibleTextParser(HTMLParser):
    """Turns HTML into sections. It builds no tree, so nesting costs nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = _SectionBuilder()
        self._texts: list[str] = []
        self._block_tag = ""
        self._hidden_tag = ""
        self._hidden_depth = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        """Begins a block, a line or a table cell, or an element whose content is not shown."""
        is_marked_hidden = dict(attrs).get("hidden", "until-found") != "until-found"
        if self._hidden_depth:
            if tag == self._hidden_tag:
                self._hidden_depth += 1
        elif tag in _HIDDEN_TAGS or (is_marked_hidden and tag not in _UNCLOSED_TAGS):
            self._hidden_tag = tag
            self._hidden_depth = 1
        elif tag in _BLOCK_TAGS:
            if tag != "div" or self._block_tag not in _HEADING_LEVELS:
                self.end_block()
                self._block_tag = tag
        elif tag in _LINE_TAGS:
            self._texts.append("\n")
        elif tag in ("td", "th"):
            self._texts.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        """Ends a block, or an element whose content is not shown."""
        if self._hidden_depth:
            if tag == self._hidden_tag:
                self._hidden_depth -= 1
        elif tag in _BLOCK_TAGS:
            self.end_block()

    def handle_data(self, data: str) -> None:
        """Collects visible text."""
        if not self._hidden_depth:
            self._texts.append(data if self._block_tag == "pre" else _WHITESPACE.sub(" ", data))

    def end_block(self) -> None:
        """Turns the collected text into the title, a heading or a paragraph."""
        text = "".join(self._texts)
        if self._block_tag == "title":
            self.builder.title = self.builder.title or clean_title(text)
        elif self._block_tag in _HEADING_LEVELS:
            self.builder.add_heading(_HEADING_LEVELS[self._block_tag], text.strip().removesuffix("\u00b6"))
        elif self._block_tag == "pre":
            self.builder.add_paragraph(text)
        else:
            lines = (" ".join(line.split()) for line in text.split("\n"))
            self.builder.add_paragraph("\n".join(filter(None, lines)))
        self._texts = []
        self._block_tag = ""


# PDF

MAX_PDF_PAGES = 5000
PDF_BASE_LIMIT_S = 20
_PDF_LIMIT_S_PER_MB = 60
_PDF_MAX_LIMIT_S = 600
_PDF_SANDBOX = Sandbox(processes=1, memory_bytes=10**9)
_PLACEHOLDER_TITLE = re.compile(
    r"untitled|\(anonymous\)|microsoft word - .*|.*\.(docx?|dvi|tex|indd|pdf)", re.IGNORECASE
)
logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it would write the file's bytes to the terminal


def read_pdf(file: Path) -> ParsedDocument:
    """Reads a PDF's text layer, page by page. That runs in a child process, since a small file can take any time."""
    try:
        limit_s = min(PDF_BASE_LIMIT_S + _PDF_LIMIT_S_PER_MB * file.stat().st_size // 10**6, _PDF_MAX_LIMIT_S)
        title, pages = _PDF_SANDBOX.run(limit_s, _extract_pdf, file.absolute())
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    except SandboxLimitError as error:
        raise InputError(f"reading it {error}; split it, or convert it to text") from None
    sections = [TextSection(text, page=number) for number, text in enumerate(pages, 1) if text.strip()]
    if not sections:
        raise InputError("it has no text, as a scan has none; run OCR on it first")
    note = ""
    if blank_pages := len(pages) - len(sections):
        note = f"no text on {blank_pages} of its {len(pages)} pages; if they are scans, run OCR on it"
    return ParsedDocument("" if _PLACEHOLDER_TITLE.fullmatch(title) else title, sections, note)


def _extract_pdf(file: Path) -> tuple[str, list[str]]:
    """Returns the title and the text of each page. This runs in the child process."""
    try:
        with file.open("rb") as source:
            return _extract_pages(pypdf.PdfReader(source))
    except (InputError, MemoryError):
        raise
    except pypdf.errors.DependencyError as error:
        raise InputError(f"it needs another package: {error}; for AES, run pip install cryptography") from None
    except pypdf.errors.LimitReachedError as error:
        raise InputError(f"a part of it is too large once unpacked ({str(error)[:100]})") from None
    except Exception as error:  # a broken file raises any kind
        raise InputError(f"it is a broken PDF, or none ({str(error)[:100] or type(error).__name__})") from None


def _extract_pages(reader: pypdf.PdfReader) -> tuple[str, list[str]]:
    if reader.is_encrypted and not reader.decrypt(""):
        raise InputError("it is encrypted; save a copy without the password")
    if len(reader.pages) > MAX_PDF_PAGES:
        raise InputError(f"it passes the limit of {MAX_PDF_PAGES:,} pages; split it")
    pages = []
    size = 0
    for page in reader.pages:
        pages.append(clean_text(page.extract_text()))
        size += len(pages[-1])
        if size > MAX_TEXT_BYTES:
            raise InputError(f"its text passes the limit of {MAX_TEXT_BYTES // 10**6} MB; split it")
    title = reader.metadata.title if reader.metadata else None
    return clean_title(title) if isinstance(title, str) else "", pages


# JSON Lines, with one document on each line

_ROW_FIELDS = ("text", "id", "title", "url", "tenant", "groups", "metadata")
_ROW_LIMITS = FileLimits(file_bytes=2 * 10**9, row_bytes=MAX_TEXT_BYTES, rows=MAX_CHUNKS)
_MAX_LABELS = 1000
_MAX_VALUE_LENGTH = 2048
_MISPLACED_PERMISSION = re.compile(r"(?:allowed.?)?(tenant|group)s?(?:.?(?:id|name)s?)?", re.IGNORECASE)


class DocumentRow(NamedTuple):
    """One row of JSON Lines. A row without an id is known by its hash, so the order of these fields is fixed."""

    id: str
    title: str
    text: str
    url: str
    labels: AccessLabels


def read_row_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yields each row's line number and text. They are parsed one by one, so that a broken row costs only itself."""
    source = TextFile(file, _ROW_LIMITS)
    opening = source.first_chunk()
    if opening.partition("\n")[0].strip() == "{" or opening.startswith("["):
        raise InputError("expected one whole JSON object on each line; `jq -c '.[]'` makes that of an array")
    for number, line in enumerate(source.lines(), 1):
        source.check_rows(number)
        line = strip_line(line)
        if line and not line.startswith("```"):
            yield number, line


def parse_row(line: str, flag_labels: AccessLabels, ignored_fields: frozenset[str]) -> DocumentRow:
    """Parses one row. It can narrow what the command's flags allow, and never widen it."""
    fields = {key: value for key, value in _parse_fields(line).items() if key not in ignored_fields}
    _reject_unknown_fields(fields)
    text = _text_field(fields, "text")
    title = _text_field(fields, "title")
    url = _text_field(fields, "url")
    if "text" not in fields or not (text.strip() or title.strip()):
        raise InputError("it has no text")
    if len(url) > _MAX_VALUE_LENGTH:
        raise InputError(f"its url is longer than {_MAX_VALUE_LENGTH:,} characters")
    row_id = "" if fields.get("id") in (None, "") else parse_label(fields["id"], "id")
    labels = _row_labels(fields, flag_labels, ignored_fields)
    return DocumentRow(row_id, clean_title(title), text if text.strip() else title, url.strip(), labels)


def _parse_fields(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line.removesuffix(","), object_pairs_hook=_unique_keys, parse_float=_parse_float, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error.msg.removesuffix(' at').lower()}") from None
    except (ValueError, RecursionError):
        raise InputError("it is nested too deeply, or has a number with too many digits") from None
    if not isinstance(row, dict):
        raise InputError('expected an object, such as {"text": "..."}')
    return _unique_keys([("id" if key == "_id" else key.strip().lower(), value) for key, value in row.items()])


def _parse_float(text: str) -> int | float:
    """Reads 7.0 as 7, since that is how a table's export writes the id 7."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"it has the field {key[:60]!r} twice")
        fields[key] = value
    return fields


def _reject_unknown_fields(fields: dict[str, Any]) -> None:
    """Raises InputError for an unknown field, since it may be a misspelt permission."""
    unknown = next((key for key in fields if key not in _ROW_FIELDS), None)
    if unknown is None:
        return
    hint = suggestion(unknown, _ROW_FIELDS)
    if hint.startswith("did you mean"):
        fix = hint
    elif "text" not in fields:
        fix = "if it holds the document, rename it to text"
    else:
        fix = f"move it into metadata, or give --ignore-field {unknown[:60]}"
    raise InputError(f"the field {unknown[:60]!r} is unknown, and may be meant to limit access; {fix}")


def _text_field(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if value is not None and type(value) not in (str, int, float):
        raise InputError(f"{key} must be a string")
    return "" if value is None else clean_text(str(value))


def _row_labels(fields: dict[str, Any], flag_labels: AccessLabels, ignored_fields: frozenset[str]) -> AccessLabels:
    """Combines a row's labels with the flags'. A flag's metadata replaces the row's for its key."""
    metadata = _row_metadata(fields.get("metadata"), ignored_fields)
    tenant = _row_tenant(fields, flag_labels.tenant)
    groups = _row_groups(fields, flag_labels.groups)
    for key, _ in metadata:
        misplaced = _MISPLACED_PERMISSION.fullmatch(key)
        if misplaced and not (tenant if misplaced[1].lower() == "tenant" else groups):
            raise InputError(
                f"metadata.{key} limits nobody's access; use the row's own tenant or groups, or give it another name"
            )
    flag_keys = {key for key, _ in flag_labels.metadata}
    merged = {*flag_labels.metadata, *(pair for pair in metadata if pair[0] not in flag_keys)}
    return AccessLabels(tenant, groups, tuple(sorted(merged)))


def _has_permission_field(fields: dict[str, Any], key: str, *, has_flag: bool) -> bool:
    """Returns whether a row sets this. An empty value needs a flag: it may mean everyone, nobody or a bad export."""
    is_empty = fields.get(key) in (None, "", [])
    if is_empty and key in fields and not has_flag:
        raise InputError(f"{key} is empty; fill it in, or leave the field out if that limit does not apply")
    return not is_empty


def _row_tenant(fields: dict[str, Any], flag_tenant: str) -> str:
    if not _has_permission_field(fields, "tenant", has_flag=bool(flag_tenant)):
        return flag_tenant
    tenant = parse_label(fields["tenant"], "tenant")
    if flag_tenant not in ("", tenant):
        raise InputError(f"it belongs to the tenant {tenant}, and --tenant is {flag_tenant}")
    return tenant


def _row_groups(fields: dict[str, Any], flag_groups: tuple[str, ...]) -> tuple[str, ...]:
    if not _has_permission_field(fields, "groups", has_flag=bool(flag_groups)):
        return flag_groups
    groups = {parse_label(group, "each of groups") for group in _as_list(fields["groups"])}
    if len(groups) > _MAX_LABELS:
        raise InputError(f"it passes the limit of {_MAX_LABELS:,} groups")
    if flag_groups:
        groups.intersection_update(flag_groups)
    if not groups:
        raise InputError("none of its groups is among those of --group")
    return tuple(sorted(groups))


def _row_metadata(metadata: Any, ignored_fields: frozenset[str]) -> set[tuple[str, str]]:
    if metadata is not None and not isinstance(metadata, dict):
        raise InputError('metadata must be an object, such as {"product": "mail"}')
    pairs = set()
    for key, values in (metadata or {}).items():
        if f"metadata.{key.lower()}" in ignored_fields:
            continue
        for value in _as_list(values):
            if value is not None:
                text = _metadata_text(key, value)
                pairs.add((parse_label(key, "a key of metadata"), text))
    if len(pairs) > _MAX_LABELS:
        raise InputError(f"it passes the limit of {_MAX_LABELS:,} values of metadata")
    return pairs


def _metadata_text(key: str, value: Any) -> str:
    if not isinstance(value, dict | list):
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) <= _MAX_VALUE_LENGTH:
            return clean_text(text)
    raise InputError(
        f"metadata.{key[:60]} must be a value of up to {_MAX_VALUE_LENGTH:,} characters, or a list of such; "
        f"change it, or give --ignore-field metadata.{key[:60]}"
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
