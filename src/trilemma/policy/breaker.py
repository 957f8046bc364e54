"""A circuit breaker. It opens on five failures in a row, or when over a third keep failing.

While it is open, one request is let through after each rest. The rest doubles for as long as those fail.
"""

_OPENS_AT, _FORGIVEN = 5.0, 0.5
_FIRST_REST_S, _LONGEST_REST_S = 2.0, 30.0


class Breaker:
    def __init__(self) -> None:
        self.is_open = False
        self.probes = 0  # requests under way that were sent while it was open
        self._score = self._until_s = 0.0
        self._rest_s = _FIRST_REST_S
        self.refusals = 0  # for lack of room, since the last success
        self.quiet_until_s = 0.0  # before then, a fault of the account is not logged again

    def allows(self, now_s: float) -> bool:
        return not self.is_open or (not self.probes and now_s >= self._until_s)

    def succeed(self, *, probe: bool) -> None:
        """After a probe it is on trial: the next failure opens it again."""
        self.refusals = 0
        if self.is_open:
            self.is_open, self._score = not probe, _OPENS_AT - _FORGIVEN
        elif self._score:
            self._score = max(0.0, self._score - _FORGIVEN)
            self._rest_s = self._rest_s if self._score else _FIRST_REST_S

    def fail(self, now_s: float, *, probe: bool) -> None:
        self._score = min(_OPENS_AT, self._score + 1)
        if self._score >= _OPENS_AT and (probe or not self.is_open):
            self.is_open, self._until_s = True, now_s + self._rest_s
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)

    def hasten(self) -> None:
        """There is another sign of life, so the next probe need not wait."""
        self._until_s = 0.0
