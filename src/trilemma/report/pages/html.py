"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from dataclasses import replace

from trilemma.report.document import ReportDocument
from trilemma.report.formats import render_html
from trilemma.report.pages.page import Page


def as_html(page: Page | ReportDocument) -> str:
    if isinstance(page, ReportDocument):
        return render_html(page)
    document = replace(
        page.document,
        kind=page.kind,
        subject=page.subject,
        context=page.facts,
        verdict=page.word,
        summary=page.sentence,
    )
    return render_html(replace(document, warnings=page.warnings, sections=page.sections))
