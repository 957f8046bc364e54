"""Requests to assistants. Each counts once against its tenant's rate and requests at once, whatever calls it makes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from trilemma.gateway.dispatch import refusals
from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.lanes import Lane, lane_of
from trilemma.gateway.dispatch.tickets import account_of
from trilemma.gateway.messages import Admit, Concluded, Enter, Left, Refusal, ToWorker
from trilemma.gateway.problems import BAD_KEY
from trilemma.gateway.setup import Tenant
from trilemma.pipeline.hosts import Use
from trilemma.pipeline.story import Story
from trilemma.policy.allowance import Amount, Denial
from trilemma.records.record import Failure, Record

_ONE = Amount(1)


@dataclass
class Visit:
    """`instead_usd` is the price of what each technique spared, where that is known."""

    entry: Enter
    worker: ToWorker
    is_held: bool = False
    record: Record | None = None
    story: Story = field(default_factory=Story)
    instead_usd: dict[str, float | None] = field(default_factory=dict)


class Visits:
    def __init__(self, dispatcher: Dispatcher, conclude: Callable[[Visit], None], clock: Callable[[], float]) -> None:
        self._dispatcher, self._conclude, self._clock = dispatcher, conclude, clock
        self.open: dict[str, Visit] = {}  # the oldest first

    def receive(self, worker: ToWorker, report: Enter | Left | Concluded) -> None:
        if isinstance(report, Enter):
            self.open[report.ticket] = visit = Visit(report, worker)
            if (tenant := self._dispatcher.setup.tenants.get(report.tenant)) is None:
                worker.tell(Refusal(report.ticket, BAD_KEY))
            else:
                self._dispatcher.ledger.take(account_of(tenant.name), _ONE, partial(self._admit, visit, tenant))
        elif isinstance(report, Left):
            self._leave(self.open[report.ticket], report.record)
        else:
            visit = self.open.pop(report.ticket)
            visit.story, effects = report.story, report.story.effects.items()
            visit.instead_usd = {name: self._price(visit, own.instead) for name, own in effects if own.instead}
            self._conclude(visit)

    def forget(self, worker: ToWorker) -> None:
        for visit in [own for own in self.open.values() if own.worker is worker]:
            if visit.record is None:
                record = Record(index=0, start_s=0.0, e2e_ms=round((self._clock() - visit.entry.arrived_s) * 1000, 3))
                record.error, record.error_message = Failure.LOST, "the gateway's worker died"
                self._leave(visit, record)
            self._conclude(self.open.pop(visit.entry.ticket))

    def _admit(self, visit: Visit, tenant: Tenant, denial: Denial | None) -> None:
        """It stands on the highest ladder among its models'."""
        dispatcher, ticket = self._dispatcher, visit.entry.ticket
        if denial:
            visit.worker.tell(Refusal(ticket, refusals.denied(denial, tenant.terms, _ONE)))
        elif visit.record is not None:
            dispatcher.ledger.settle(account_of(tenant.name), _ONE, Amount())
        else:
            homes = (self._lane(tenant, model).home for model in visit.entry.models if not tenant.exempt)
            visit.is_held = True
            visit.worker.tell(
                Admit(ticket, max((dispatcher.pressure.rungs_at(own) for own in homes if own), key=len, default=()))
            )

    def _leave(self, visit: Visit, record: Record) -> None:
        visit.record, was_held, visit.is_held = record, visit.is_held, False
        if was_held:
            self._dispatcher.ledger.settle(account_of(visit.entry.tenant), _ONE, _ONE)

    def _lane(self, tenant: Tenant, model: str) -> Lane:
        return lane_of(self._dispatcher.setup, self._dispatcher.groups, tenant, "chat", model, smaller=False)

    def _price(self, visit: Visit, use: Use) -> float | None:
        """At the first pool that would have been asked. A count below 0 is of tokens that were added."""
        tenant, now_unix = self._dispatcher.setup.tenants.get(visit.entry.tenant), self._dispatcher.ledger.unix()
        stop = next(self._lane(tenant, use.model).stops, None) if tenant else None
        if stop is None or use.input is None or (prices := stop.group.prices_of(stop.model, now_unix)) is None:
            return None
        return prices.cost_of_one(now_unix, abs(use.input), use.output or 0, 0, 0, 0, 0) * (-1 if use.input < 0 else 1)
