"""An assistant's call to a model. It passes admission, failover and metering as any request does."""

import asyncio
from collections.abc import Mapping

import msgspec

from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.degrading import plain
from trilemma.gateway.front.passage import Passage
from trilemma.gateway.messages import Ask, Finished, Inner, Trace
from trilemma.gateway.problems import Problem
from trilemma.gateway.setup import Pool, Tenant
from trilemma.gateway.translation.capabilities import capabilities_of
from trilemma.gateway.translation.stage_calls import REASONING_ROOM, fitted_stage_call, needs_reasoning_room
from trilemma.pipeline.hosts import ANSWER, CallError, Ending, ModelCall, Outlet, Use
from trilemma.pipeline.prompts import with_cache_markers
from trilemma.records.record import Failure, Record
from trilemma.wire.ask import Fields


class InnerCall(Passage):
    """It is its own sink, and hands what comes to an outlet."""

    def __init__(
        self, context: Context, tenant: Tenant, call: ModelCall, inner: Inner, trace: Trace | None, outlet: Outlet
    ) -> None:
        super().__init__(context, _Sink(outlet, ended := asyncio.get_running_loop().create_future()), tenant)
        self._call, self._inner, self._given_trace = call, inner, trace
        self._ended: asyncio.Future[bytes | Problem] = ended
        self._record: Record | None = None

    async def run(self, headers: Mapping[str, str]) -> Ending:
        call = self._call
        self.start("chat", msgspec.json.encode(self._request()), headers)
        try:
            result = await self._ended
        finally:
            if self.ticket in self._context.passages:
                self._finish(200 if self._has_begun else None, Failure.CANCELLED, "its answer was no longer wanted")
        if isinstance(result, Problem):
            raise CallError(f"its call to {call.model[:80] or 'the model'} failed with {result.code}", result)
        record = self._record
        assert record is not None
        degraded, first_s = (record.degraded or "").split(","), record.ttft_ms and record.ttft_ms / 1000
        return Ending(
            result, Use(call.model, record.input_tokens, record.output_tokens), tuple(filter(None, degraded)), first_s
        )

    def _request(self) -> Fields:
        """Returns the call's body. Room for reasoning is added here, so that budgets and quotas count it."""
        call = self._call
        fields = dict(call.fields)
        if call.model:
            fields["model"] = call.model
        if call.purpose != ANSWER and "max_tokens" in fields:
            pools = self._context.setup.pools_of(call.model)
            if any(needs_reasoning_room(capabilities_of(pool, model)) for pool, model in pools):
                fields["max_tokens"] += REASONING_ROOM
        return fields

    def _check(self, body: Body) -> None:
        """The tenant may use the assistant, and so its models."""

    def _asked(self, ask: Ask) -> Ask:
        ask.inner, ask.trace, self._trace = self._inner, self._given_trace, self._given_trace
        return ask

    def _fitted(self, fields: Fields, pool: Pool, model: str) -> Fields:
        capabilities = capabilities_of(pool, model)
        if self._call.purpose != ANSWER:
            return fitted_stage_call(fields, capabilities)
        if self._call.marks_prefixes and "messages" in capabilities.family.cache_marks:
            return fields | {"messages": with_cache_markers(plain(fields["messages"]))}
        return fields

    def _reported(self, report: Finished) -> Finished:
        self._record, report.inner = report.record, self._inner
        return report


class _Sink:
    def __init__(self, outlet: Outlet, ended: "asyncio.Future[bytes | Problem]") -> None:
        self._outlet, self._ended = outlet, ended

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self._outlet.open(headers, streams=False)
        self.end(body, None)

    def refuse(self, problem: Problem, headers: dict[str, str]) -> None:
        self.end(b"", problem)

    def begin(self, headers: dict[str, str], data: bytes, *, last: bool) -> None:
        self._outlet.open(headers, streams=True)
        if last:
            self.end(data, None)
        else:
            self.write(data)

    def write(self, data: bytes) -> bool:
        self._outlet.write(data)
        return False

    def end(self, data: bytes, problem: Problem | None) -> None:
        if problem and data:
            self.write(data)
        if not self._ended.done():
            self._ended.set_result(problem or data)

    def drop(self) -> None:
        raise AssertionError("an outlet is never behind")
