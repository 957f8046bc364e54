"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from typing import Any

from trilemma.report.pages.page import Page, as_page
from trilemma.report.run import build_run_document


def run_page(summary: Any, part: Any, timeline: Any) -> Page:
    return as_page(build_run_document(summary, part, timeline))
