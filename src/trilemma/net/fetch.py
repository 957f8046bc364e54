"""One small GET, on the same route and with the same checks as the measured requests."""

import contextlib
from collections.abc import Mapping
from time import monotonic

from trilemma.net.connection import Pool
from trilemma.net.poller import MS, Poller
from trilemma.net.response import Inflater, Response
from trilemma.net.route import NetError, Route
from trilemma.net.url import Url
from trilemma.records.record import Failure

LARGEST_BODY = 16 * 10**6


class Fetched:
    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = b""
        self.done = False
        self.error: NetError | None = None
        self._ends_by_closing = False

    def on_response(self, response: Response, at: int) -> None:
        self.status, self.headers, self._ends_by_closing = response.status, response.headers, response.ends_by_closing
        self.body += b"".join(response.parts)
        response.parts.clear()
        self.done = response.ended
        inflater = Inflater.for_response(response) if self.done else None
        if inflater:
            self.body = inflater.inflate(self.body, LARGEST_BODY)
        if len(self.body) > LARGEST_BODY:
            raise NetError(Failure.TOO_LARGE, f"the reply passed the limit of {LARGEST_BODY // 10**6} MB")

    def on_chunks(self, response: Response, times: list[int]) -> None:
        self.on_response(response, times[-1])

    def on_closed(self, error: NetError | None, at: int) -> None:
        self.done = True
        if error or not self._ends_by_closing:
            self.error = error or NetError(Failure.CUT, "the server closed the connection before it had replied")


def fetch(route: Route, url: Url, headers: Mapping[str, str], timeout_s: float) -> Fetched:
    """Raises NetError if no whole reply comes in time."""
    fetched, deadline = Fetched(), monotonic() + timeout_s
    with contextlib.closing(Poller()) as poller, contextlib.closing(Pool(route, poller).take()) as connection:
        connection.send(route.head("GET", url, {**headers, "accept-encoding": "identity"}) + b"\r\n", fetched)
        while not fetched.done:
            if monotonic() > deadline:
                raise NetError(Failure.TIMEOUT, f"no reply within {timeout_s:g} s")
            poller.turn(20 * MS)
    if fetched.error:
        raise fetched.error
    return fetched
