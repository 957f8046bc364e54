"""Replies whose HTTP status is not a success: what kind of failure each is, and when to try again."""

import contextlib
import math
import re
from collections.abc import Mapping

from trilemma.records.record import Failure
from trilemma.wire.documents import error_text

SIMULATED_HEADER = "x-trilemma-simulated"
SHED_HEADER, DEGRADED_HEADER = "x-trilemma-shed", "x-trilemma-degraded"  # a gateway's
_KINDS = {
    401: Failure.AUTH,
    402: Failure.QUOTA,
    403: Failure.AUTH,
    404: Failure.NOT_FOUND,
    405: Failure.NOT_FOUND,
    407: Failure.PROXY,
    408: Failure.TIMEOUT,
    429: Failure.QUOTA,
}
_MOST_LIMIT_HEADERS = 20
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,9}(?:\.\d{1,9})?)s"')


def failure_of(status: int) -> Failure:
    if 300 <= status < 400:
        return Failure.NOT_FOUND  # a redirect is never followed: it leads to a place that the user did not name
    return _KINDS.get(status, Failure.SERVER_ERROR if status >= 500 else Failure.REJECTED)


def describe(status: int, headers: Mapping[str, str], body: bytes) -> str:
    detail = f"redirected to {headers['location']}" if "location" in headers else error_text(body)
    return f"HTTP {status}: {detail}" if detail else f"HTTP {status}"


def limit_headers(headers: Mapping[str, str]) -> list[str]:
    wanted = (name for name in headers if "ratelimit" in name.replace("-", "") or name.startswith("retry-after"))
    return [f"{name}: {headers[name]}" for name in wanted][:_MOST_LIMIT_HEADERS]


def may_retry(status: int, headers: Mapping[str, str], body: bytes) -> bool:
    if advice := headers.get("x-should-retry"):
        return advice == "true"
    return (status in (408, 409, 429) or status >= 500) and b"insufficient_quota" not in body


def retry_after_s(headers: Mapping[str, str], now_unix: float, body: bytes = b"") -> float | None:
    """How long the server asks us to wait. Google says it in the body, as the `retryDelay` of a RetryInfo."""
    for name, scale in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) * scale):
                return max(0.0, wait)
    if "retry-after" not in headers:
        delay = _RETRY_DELAY.search(body)
        return float(delay[1]) if delay else None
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - now_unix)
    except (ValueError, OverflowError):
        return None
