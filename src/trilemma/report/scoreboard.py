"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from typing import Any

from trilemma.report import terminal
from trilemma.report.run import build_run_document


def scoreboard(summary: Any) -> Any:
    return terminal._render(build_run_document(summary), False, terminal.MIN_WIDTH)
