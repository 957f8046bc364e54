"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from typing import Any

from trilemma.analysis.summary import LoadedResult
from trilemma.report.results import AnyResult, build_document

Result = AnyResult
page_of = build_document


def board_of(result: AnyResult) -> Any:
    return build_document(LoadedResult(result))
