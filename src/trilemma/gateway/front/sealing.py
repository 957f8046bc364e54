"""A relay that seals the ids of stored things in what another relay hands on."""

from trilemma.gateway.front.relays import Relay
from trilemma.gateway.isolation.replies import ReplySealer


class SealingRelay:
    """Only the replies that can name stored things pass through one."""

    __slots__ = ("_inner", "_sealer", "out", "reply", "streams")

    def __init__(self, inner: Relay, sealer: ReplySealer) -> None:
        self._inner = inner
        self._sealer = sealer
        self.reply = inner.reply
        self.streams = inner.streams
        self.out: list[bytes] = []

    def feed(self, data: bytes, at: int) -> None:
        try:
            self._inner.feed(data, at)
        finally:  # the events before an error still go to the client
            self.streams = self._inner.streams
            if self.streams:
                self._take_events()

    def close(self, *, clean: bool) -> None:
        try:
            self._inner.close(clean=clean)
        finally:
            if self.streams:
                self._take_events()
            else:
                self.out.append(self._sealer.whole(b"".join(self._inner.out)))

    def _take_events(self) -> None:
        events = self._inner.out
        self.out.extend(map(self._sealer.event, events))
        events.clear()
