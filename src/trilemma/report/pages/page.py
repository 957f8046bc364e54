"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from dataclasses import dataclass, field
from typing import Any

from trilemma.report.document import Color, ReportDocument, ReportSection

Light = Color
Section = ReportSection


@dataclass(kw_only=True)
class Page:
    kind: str
    subject: str
    facts: list[str]
    light: Color
    word: str
    sentence: str
    warnings: list[Any] = field(default_factory=list)
    sections: list[ReportSection] = field(default_factory=list)
    tiles: list[Any] = field(default_factory=list)
    document: ReportDocument = field(default_factory=ReportDocument)


def as_page(document: ReportDocument) -> Page:
    sentence = document.sentence[:1].upper() + document.sentence[1:]
    page = Page(
        kind=document.kind,
        subject=document.subject,
        facts=document.context,
        light=document.color,
        word=document.verdict,
        sentence=sentence,
    )
    page.warnings = document.warnings
    page.sections = document.sections
    page.tiles = [
        Page(kind="", subject="", facts=[], light=figure.color, word=figure.verdict, sentence="")
        for figure in document.figures
    ]
    page.document = document
    return page
