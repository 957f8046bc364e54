"""Markdown, kept as it is written, and divided at its headings."""

import difflib
import re
from pathlib import Path

from trilemma.errors import InputError, needs_extra
from trilemma.pipeline.retrieval.reading.prose import Outline, Prose, text_of

with needs_extra("pipeline", "Reading Markdown"):
    from markdown_it import MarkdownIt

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n((?:#.*\n)*[\"']?[\w-]+[\"']? *[:=](?s:.*?))\n\1[ \t]*(?:\n|$)")
_FIELD = re.compile(r"^[\"']?([\w-]+)[\"']? *[:=](.*)", re.MULTILINE)
_PERMISSION = re.compile(
    r"(?:allowed.?)?(?:tenant|group|role)s?(?:.?(?:id|name)s?)?|acl|access|permissions?|visibility"
)


def read_markdown(file: Path, ignored: frozenset[str] = frozenset()) -> Prose:
    text, fields = text_of(file), {}
    if front := _FRONT_MATTER.match(text):
        text, fields = text[front.end() :], {key.lower(): value for key, value in _FIELD.findall(front[2])}
    if name := next((own for own in fields if _may_limit_access(own) and own not in ignored), None):
        raise InputError(
            f"its front matter has {name}, and permissions are not read from there; "
            f"give --tenant or --group, with --ignore-field {name}"
        )
    outline, lines, done = Outline(fields.get("title", "").strip(" \t\"'")), text.split("\n"), 0
    parser = MarkdownIt()
    tokens = MarkdownIt().disable("inline").parse(text)
    for number, token in enumerate(tokens):
        is_comment = token.type == "html_block" and token.content.lstrip().startswith("<!--")
        if token.map and not token.level and (is_comment or token.type == "heading_open"):
            outline.add_paragraph("\n".join(lines[done : token.map[0]]))
            done = token.map[1]
            if is_comment:
                outline.add_paragraph(token.content.partition("-->")[2])
            else:
                words = parser.parseInline(tokens[number + 1].content[:1000])[0].children or []
                plain = (" " if "break" in own.type else own.content for own in words if own.type != "html_inline")
                outline.add_heading(int(token.tag[1]), "".join(plain))
    outline.add_paragraph("\n".join(lines[done:]))
    return outline.finished()


def _may_limit_access(field: str) -> bool:
    return bool(_PERMISSION.fullmatch(field) or difflib.get_close_matches(field, ("tenant", "groups"), cutoff=0.8))
