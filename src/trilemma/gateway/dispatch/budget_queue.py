"""Lists the requests that wait for money which others have reserved. No clock or I/O.

Smaller requests may pass them at first. Once one has waited for a while, later ones wait behind it, or it could starve.
"""

from collections.abc import Iterator

from trilemma.gateway.dispatch.tickets import Ticket

_PASSED_FOR_S = 2.0
_WOKEN_A_TICK = 32  # of one account


class BudgetQueue:
    """A request stays listed until it is granted or ends. It `is_idle` except while it tries again."""

    def __init__(self) -> None:
        self.lines: dict[str, dict[Ticket, float]] = {}  # by account, the oldest first, each with when it began to wait

    def add(self, ticket: Ticket, account: str, now_s: float, most_waiting: int) -> bool:
        """Lists a request, unless the account's line is full."""
        if ticket.waits_for != account:
            self.remove(ticket)
            if len(self.lines.get(account, ())) >= most_waiting:
                return False
            self.lines.setdefault(account, {})[ticket] = now_s
            ticket.waits_for = account
        ticket.is_idle = True
        return True

    def remove(self, ticket: Ticket) -> None:
        if ticket.waits_for is not None:
            del self.lines[ticket.waits_for][ticket]
            if not self.lines[ticket.waits_for]:
                del self.lines[ticket.waits_for]
            ticket.waits_for = None
            ticket.is_idle = False

    def blocks(self, ticket: Ticket, account: str, now_s: float) -> bool:
        """Says whether an earlier request has waited for so long that this one must not pass it."""
        for other, since_s in self.lines.get(account, {}).items():
            if other is ticket or now_s - since_s < _PASSED_FOR_S:
                return False
            if other.is_idle:
                return True
        return False

    def overdue(self, now_s: float, longest_wait_s: float) -> list[Ticket]:
        """Returns the idle requests that have waited for too long, or for longer than their client allows."""
        late = []
        for line in self.lines.values():
            for ticket, since_s in line.items():
                allowed_s = longest_wait_s if ticket.ask.max_wait_s is None else ticket.ask.max_wait_s
                if ticket.is_idle and now_s - since_s > min(allowed_s, longest_wait_s):
                    late.append(ticket)
        return late

    def wake(self) -> Iterator[Ticket]:
        """Yields each account's oldest idle requests, which are to try again."""
        for line in list(self.lines.values()):
            for ticket in [ticket for ticket in line if ticket.is_idle][:_WOKEN_A_TICK]:
                if ticket.is_idle:
                    ticket.is_idle = False
                    yield ticket
