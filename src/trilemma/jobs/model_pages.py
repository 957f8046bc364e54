"""A list of models that comes in pages, as Anthropic's and Gemini's do."""

from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from trilemma.jobs.lookup import models_in
from trilemma.net.url import NetError, Url
from trilemma.records.record import Failure

MOST_PAGES = 100


def all_models(listing: Url, get: Callable[[Url, float], Any], timeout_s: float) -> dict[str, dict[str, Any]]:
    """Each model's entry by its name. `get` fetches a URL's JSON within a time, and `timeout_s` covers all pages.

    It raises NetError rather than return part of the list, from which a model would seem to be missing.
    """
    deadline = monotonic() + timeout_s
    models: dict[str, dict[str, Any]] = {}
    url = listing
    for _ in range(MOST_PAGES):
        left_s = deadline - monotonic()
        if left_s <= 0:
            raise NetError(Failure.TIMEOUT, f"its list of models took over {timeout_s:g} s")
        page = get(url, left_s)
        listed = models_in(page)
        if listed is None:
            raise NetError(Failure.NOT_FOUND, "its reply is not a list of models")
        next_query = _next_query(page)
        is_repeated = bool(listed) and listed.keys() <= models.keys()  # a server that ignores the cursor
        models |= listed
        if next_query is None or is_repeated:
            return models
        url = replace(listing, query="&".join(filter(None, (listing.query, next_query))))
    raise NetError(Failure.NOT_FOUND, f"its list of models has over {MOST_PAGES} pages")


def _next_query(page: Any) -> str | None:
    if not isinstance(page, dict):
        return None
    if page.get("has_more") is True:
        name = "after_id"
        cursor = page.get("last_id")
    else:
        name = "pageToken"
        cursor = page.get("nextPageToken")
    if not cursor or not isinstance(cursor, str):
        return None
    return f"{name}={quote(cursor, safe='')}"
