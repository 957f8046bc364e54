"""The text that a page shows, without its scripts and menus. Nothing that it links to is fetched."""

import contextlib
import re
from html.parser import HTMLParser
from pathlib import Path

from trilemma.errors import InputError
from trilemma.pipeline.retrieval.reading.prose import LARGEST_TEXT, Outline, Prose, name_from, text_of

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "iframe", "select"}
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "pre", "hr", "body"),
    *("ul", "ol", "dl", "table", "figure", "form", "fieldset", "details", "address", "title", *_HEADINGS),
}
_LINES = {"br", "li", "dt", "dd", "tr", "caption", "figcaption", "summary"}
_MAY_STAY_OPEN = {"p", "li", "dt", "dd", "tr", "td", "th", "option", "input", "img", "br", "hr", "meta", "link"}
_CHARSET = re.compile(rb"<meta[^>]+charset=[\"']?([\w-]+)", re.IGNORECASE)
_SPACE = re.compile(r"\s+")


def read_html(file: Path) -> Prose:
    page = _Page()
    try:
        page.feed(_markup_of(file) + "\n")  # never closed: the parser takes quadratic time over what is left open
    except (AssertionError, ValueError) as error:  # how the parser refuses a declaration or a character's number
        raise InputError(f"it is not valid HTML: {str(error)[:100]}") from None
    page.end_block()
    note = "it ends inside a tag, a comment or a script, and that part is left out" * bool(page.rawdata.strip())
    return page.outline.finished()._replace(note=note)


def _markup_of(file: Path) -> str:
    """A page that is not Unicode may name its encoding."""
    try:
        return text_of(file)
    except InputError:
        with contextlib.suppress(OSError, LookupError, UnicodeError):
            content = file.read_bytes()
            if len(content) <= LARGEST_TEXT and b"\0" not in content and (named := _CHARSET.search(content[:1024])):
                name = named[1].decode().lower()
                return content.decode("cp1252" if name == "iso-8859-1" else name)  # as browsers do
        raise


class _Page(HTMLParser):
    """It builds no tree, so nesting costs nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.outline = Outline()
        self._texts: list[str] = []
        self._block, self._unseen, self._depth = "", "", 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._depth:
            self._depth += tag == self._unseen
        elif tag in _UNSEEN or (
            dict(attrs).get("hidden", "until-found") != "until-found" and tag not in _MAY_STAY_OPEN
        ):
            self._unseen, self._depth = tag, 1
        elif tag in _BLOCKS:
            if tag != "div" or self._block not in _HEADINGS:
                self.end_block()
                self._block = tag
        elif tag in _LINES:
            self._texts.append("\n")
        elif tag in ("td", "th"):
            self._texts.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        if self._depth:
            self._depth -= tag == self._unseen
        elif tag in _BLOCKS:
            self.end_block()

    def handle_data(self, data: str) -> None:
        if not self._depth:
            self._texts.append(data if self._block == "pre" else _SPACE.sub(" ", data))

    def end_block(self) -> None:
        text = "".join(self._texts)
        if self._block == "title":
            self.outline.title = self.outline.title or name_from(text)
        elif self._block in _HEADINGS:
            self.outline.add_heading(_HEADINGS[self._block], text.strip().removesuffix("\u00b6"))
        elif self._block == "pre":
            self.outline.add_paragraph(text)
        else:
            self.outline.add_paragraph("\n".join(filter(None, (" ".join(own.split()) for own in text.split("\n")))))
        self._texts, self._block = [], ""
