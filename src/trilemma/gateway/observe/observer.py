"""Takes each finished request to the recorder, the metrics and the spans, a few at a time and after its reply."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from trilemma.explain import otlp
from trilemma.explain.span import Span
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.dispatch.visits import Visit
from trilemma.gateway.messages import Finished
from trilemma.gateway.observe.assisted import Call, Troubles, complete
from trilemma.gateway.observe.metrics import Metrics
from trilemma.gateway.observe.recorder import Recorder
from trilemma.gateway.observe.spans import Exporter, spans_of, spans_of_a_visit
from trilemma.gateway.setup import Setup
from trilemma.records.manifest import Route
from trilemma.records.record import Failure, Phase, Record

MOST_UNLISTED_MODELS, OTHER_MODELS = 64, "(other)"
_BATCH = 32


class Observer:
    def __init__(self, setup: Setup, say: Callable[[str], None]) -> None:
        self.recorder, self.metrics = Recorder(setup, say, time.time()), Metrics(say)
        self._exporter = Exporter(setup.tracing) if setup.tracing and setup.tracing.url else None
        self._finished: list[tuple[Finished, Ticket | None]] = []
        self._unlisted, self._calls, self._troubles = set[str](), dict[str, list[Call]](), Troubles(say)
        self.configure(setup)

    def configure(self, setup: Setup) -> None:
        self.recorder.configure(setup)
        self._tracing = setup.tracing
        self._listed = set(setup.model_names)
        self._routes: dict[str, Route] = {}
        self.recorder.replicas.note(setup.pools, time.time())

    def finished(self, report: Finished, ticket: Ticket | None) -> None:
        if report.inner:
            self._calls.setdefault(report.inner.parent, []).append(Call(report, ticket))
            return
        self._finished.append((report, ticket))
        if len(self._finished) == _BATCH:
            asyncio.get_running_loop().call_soon(self.catch_up)

    def catch_up(self) -> None:
        finished, self._finished, to_unix_s = self._finished, [], time.time() - time.monotonic()
        for report, ticket in finished:
            record, route, spans = report.record, None, b""
            record.client_fault = _is_the_clients_fault(report, ticket)
            if ticket is not None:
                route = self._name(record, ticket, report.arrived_s + to_unix_s)
                if self._tracing and ticket.ask.trace and ticket.ask.trace.sampled:
                    spans = self._sent(spans_of(ticket, record, to_unix_s, self._tracing.service))
            self.metrics.add(record, route.pool if route else "")
            self.recorder.add(record, report.arrived_s + to_unix_s, route, spans, simulated=report.simulated)

    def concluded(self, visit: Visit) -> None:
        """A request to an assistant is written with its calls, which follow it."""
        calls, to_unix_s, entry = self._calls.pop(visit.entry.ticket, []), time.time() - time.monotonic(), visit.entry
        record, spans = complete(visit, calls), b""
        if record.error is Failure.REJECTED:  # the assistant's other calls are of its own making
            record.client_fault = any(call.answers and _is_the_clients_fault(*call) for call in calls)
        routes = [
            self._name(own.record, ticket, entry.arrived_s + to_unix_s) if ticket else None for own, ticket in calls
        ]
        self._name_the_model(record, entry.name)
        if self._tracing and entry.trace and entry.trace.sampled:
            spans = self._sent(spans_of_a_visit(visit, calls, to_unix_s, self._tracing.service))
        pools = [route.pool for route, own in zip(routes, calls, strict=True) if route and own.answers]
        self.metrics.add(record, pools[-1] if pools else "")
        self.metrics.add_stages(record, visit.story)
        self._troubles.note(entry.name if entry.name in self._listed else OTHER_MODELS, visit.story)
        simulated = any(own.report.simulated for own in calls)
        arrived_unix = entry.arrived_s + to_unix_s
        self.recorder.add(record, arrived_unix, None, spans, simulated=simulated)
        for (report, _), route in zip(calls, routes, strict=True):
            call = report.record
            call.phase, call.segment, call.request_id = Phase.INNER, record.segment, entry.ticket
            self.metrics.add_call(call, route.pool if route else "")
            called_unix = report.arrived_s + to_unix_s
            self.recorder.add(call, called_unix, route, b"", simulated=simulated, request_arrived_unix=arrived_unix)

    def close(self) -> None:
        self.recorder.close(time.time())
        if self._exporter:
            self._exporter.close()

    def _sent(self, spans: list[Span]) -> bytes:
        """Gives what the run folder keeps of them."""
        if self._exporter:
            self._exporter.send(spans)
        return otlp.as_json(spans) if self._tracing and self._tracing.record else b""

    def _name_the_model(self, record: Record, model: str) -> bool:
        """Clients can make up any number of models, so only so many of those that were served get a name."""
        if model not in self._listed and record.error is Failure.NOT_FOUND:  # the client named one that nobody has
            record.phase = Phase.UNROUTED
            return False
        has_room = len(self._unlisted) < MOST_UNLISTED_MODELS
        if model not in self._listed and record.error is None and has_room and model.isprintable():
            self._unlisted.add(model)
        is_named = model in self._listed or model in self._unlisted
        record.segment = (model or "(default)") if is_named else OTHER_MODELS
        return is_named

    def _name(self, record: Record, ticket: Ticket, at_unix: float) -> Route | None:
        is_named = self._name_the_model(record, model := ticket.ask.model)
        if record.segment is None or not ticket.tries:
            return None
        member, stop, *_ = ticket.tries[-1]
        theirs = stop.model if is_named and model else record.segment
        generates = ticket.ask.api != "embeddings"
        record.route = name = f"{member.name} {theirs}" + " embeddings" * (not generates)
        if name not in self._routes:
            prices = stop.group.prices_of(stop.model, at_unix)
            url, entry = str(member.backend.url), prices.entry if prices else None
            self._routes[name] = Route(
                pool=stop.group.name, backend=member.name, model=theirs, url=url, prices=entry, generates=generates
            )
        return self._routes[name]


def _is_the_clients_fault(report: Finished, ticket: Ticket | None) -> bool:
    """Tells whether a request was rejected as invalid, and would have been by a healthy service too."""
    record = report.record
    if record.error is not Failure.REJECTED or ticket is None:
        return False
    if report.fault is not None:  # a backend found it invalid
        return True
    if record.status == HTTPStatus.FORBIDDEN:  # its model has no price, which only the operator can mend
        return False
    could_have_gone_elsewhere = bool(ticket.tries and ticket.lane.left())
    return not could_have_gone_elsewhere
