"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from typing import Any

from trilemma.report.pages.page import Page, as_page
from trilemma.report.sweep import build_sweep_document


def sweep_page(sweep: Any) -> Page:
    return as_page(build_sweep_document(sweep))
