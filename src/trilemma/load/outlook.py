"""Notices a run that can only fail, so that nobody waits for it or pays for it."""

from trilemma.records.record import Failure, Record

_LASTING = (Failure.CONNECT, Failure.TLS, Failure.PROXY, Failure.AUTH, Failure.NOT_FOUND)
_LASTING_IF_ALL = (*_LASTING, Failure.REJECTED, Failure.MALFORMED, Failure.RAISED)

# (failures in a row, seconds since the first of them): any one pair is enough.
_WRONG_SETTINGS = ((10, 0.0), (1, 2.0))
_REFUSED_REQUESTS = ((20, 0.0), (3, 2.0))
_NEVER_WORKED = ((20, 10.0), (3, 30.0))
_STOPPED_WORKING = ((20, 30.0),)


class Outlook:
    def __init__(self) -> None:
        self._worked = False
        self._kinds: set[Failure] = set()
        self._failures = 0
        self._since_s = self._latest_start_s = 0.0
        self._proven_at_s: float | None = None

    def add(self, record: Record) -> None:
        if record.error is None:
            self._worked, self._failures, self._proven_at_s = True, 0, None
            self._kinds.clear()
        elif record.error is not Failure.CANCELLED:
            if not self._failures:
                self._since_s = record.start_s + record.e2e_ms / 1000
            self._failures += 1
            self._latest_start_s = max(self._latest_start_s, record.start_s)
            self._kinds.add(record.error)

    def hopeless(self, now_s: float, oldest_start_s: float | None) -> bool:
        """Failures come back sooner than successes, so those count only once all sent before them have ended."""
        if not any(self._failures >= count and now_s - self._since_s >= seconds for count, seconds in self._bars()):
            self._proven_at_s = None
            return False
        if self._proven_at_s is None:
            self._proven_at_s = self._latest_start_s
        return oldest_start_s is None or oldest_start_s > self._proven_at_s

    def _bars(self) -> tuple[tuple[int, float], ...]:
        if self._kinds.issubset(_LASTING):
            return _STOPPED_WORKING if self._worked else _WRONG_SETTINGS
        if self._worked:
            return ()
        return _REFUSED_REQUESTS if self._kinds.issubset(_LASTING_IF_ALL) else _NEVER_WORKED
