"""An assistant: it takes a request through its stages, and has a model write the answer. A request takes

    transport + rules + max(routing, context + max(cache, guardrail)) + plugins + synthesis

Building an assistant loads its models, which blocks. Everything else runs on the event loop.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from trilemma.assistant.cache_stage import AnswerCache, SingleFlight
from trilemma.assistant.execution import (
    MODEL_POOL,
    BufferedReply,
    PipelineStage,
    Redactor,
    StagePaths,
    UserThreads,
    model_may_see,
    query_model,
    record_span,
    run_with_deadline,
)
from trilemma.assistant.guardrails import GuardrailStage, RulesStage
from trilemma.assistant.plugins import AssistantPlugin, CallablePlugin, CustomStage, PluginsStage
from trilemma.assistant.prompts import (
    CitationWriter,
    ContextStage,
    build_prompt,
    drop_refused_turns,
    find_citations,
    insert_sources_field,
    number_sources,
)
from trilemma.assistant.request import (
    ANSWER_PURPOSE,
    SCORING_PURPOSE,
    AssistantAnswer,
    AssistantOverloadedError,
    BlockedError,
    CacheKeys,
    CallResult,
    CallUsage,
    ModelCall,
    ModelCallError,
    PipelineRequest,
    ReplyWriter,
    StageEffect,
    StageError,
    hash_json,
)
from trilemma.assistant.routing import RoutingStage
from trilemma.assistant.settings import AssistantSettings, EscalationSettings, LiveScoringSettings, PluginSettings
from trilemma.errors import InputError
from trilemma.protocols.request import Fields
from trilemma.quality.sandbox import compile_pattern
from trilemma.quality.scoring import (
    CHECK_LIMIT_S,
    GoldenCase,
    Grade,
    ScoringRules,
    build_judge_messages,
    load_function,
    parse_judge_reply,
)
from trilemma.records.record import AssistantOutcome, QualityCheck

if TYPE_CHECKING:
    from trilemma.assistant.search import RetrievalPlugin

MAX_CONCURRENT_SCORING = 32
_HIGH_PRIORITY_BACKLOG_FACTOR = 2
_JUDGE_MAX_TOKENS = 2000
_LATENCY_SMOOTHING = 0.1  # the weight of the latest reply in the large model's mean latency


def build_assistant(settings: AssistantSettings) -> "Assistant":
    """Builds an assistant. Raises InputError, under the assistant's name, if a model, index or function is missing."""
    try:
        return Assistant(settings)
    except InputError as error:
        raise InputError(f"assistants.{settings.name}: {error}") from None


class Assistant:
    """The stages of one `[assistants.NAME]` section, with its cache and the answers that are being written."""

    def __init__(self, settings: AssistantSettings) -> None:
        self.settings = settings
        self._rules = RulesStage(settings.rules) if settings.rules else None
        self.cache = AnswerCache(settings, settings.cache) if settings.cache else None
        self._retrieval_plugins: list[RetrievalPlugin] = []
        plugins = {name: self._build_plugin(name, plugin) for name, plugin in settings.plugins.items()}
        self._plugins = PluginsStage(settings, plugins, self._redact)
        self._background_jobs: list[Callable[[], Coroutine[Any, Any, None]]] = [
            plugin.run for plugin in plugins.values()
        ]
        self._paths = self._build_paths()
        self._scoring = self._build_checker(settings.scoring, SCORING_PURPOSE)
        self._synthesis = SynthesisStage(settings, self._build_checker(settings.escalation, "escalation"))
        self._flights: dict[str, SingleFlight] = {}
        self._scoring_in_flight = 0
        self._index_version = ""

    async def run(self) -> None:
        """Keeps the assistant's sessions open, and its indexes and cache fresh, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for job in self._background_jobs:
                group.create_task(job())

    async def answer(self, request: PipelineRequest) -> bytes:
        """Writes the reply to the request's host, except for its last part, which is returned.

        Raises StageError, ModelCallError or AssistantOverloadedError.
        """
        trace = request.trace
        trace.is_sampled = self.settings.scoring is not None and random.random() < self.settings.scoring.sample
        if self.settings.needs_local_work:
            self._admit(request)
        try:
            await self._run_stages_before_plugins(request)
            if request.cache_hit:
                rest, answer = _serve_cached(request, request.cache_hit)
            else:
                rest, answer = await self._generate(request)
        except BlockedError as block:
            return self._refuse(request, block.reason)
        finally:
            for embedding in request.embeddings.values():
                embedding.cancel()
        trace.usage = answer.usage
        if answer.calls:
            trace.is_sampled = False
        if answer.is_sensitive:
            request.is_sensitive = True
        if trace.is_sampled and self._scoring and self._scoring_in_flight < MAX_CONCURRENT_SCORING:
            request.start_background_task(self._score(request, answer, self._scoring))
        return rest

    def _build_plugin(self, name: str, settings: PluginSettings) -> AssistantPlugin:
        """Builds a plugin. Retrieval and MCP need optional packages, so each is imported only if it is used."""
        if settings.index:
            from trilemma.assistant.search import RetrievalPlugin

            self._retrieval_plugins.append(RetrievalPlugin(name, settings))
            return self._retrieval_plugins[-1]
        if settings.tool:
            from trilemma.assistant.mcp import McpPlugin

            return McpPlugin(name, settings)
        return CallablePlugin(name, settings)

    def _build_paths(self) -> StagePaths:
        settings = self.settings
        paths = StagePaths(routing=[], context=[], cache=[], guardrail=[])
        if routing := settings.routing:
            route = RoutingStage(settings, routing).route
            paths.routing.append(PipelineStage("routing", route, routing.deadline_s, routing.on_failure))
        if context := settings.context:
            prepare = ContextStage(context, settings.sensitive_model, self._redact).prepare
            paths.context.append(PipelineStage("context", prepare, context.deadline_s, context.on_failure))
        if self.cache and settings.cache:
            self._background_jobs.append(self.cache.run)
            deadline_s = settings.cache.deadline_s
            paths.cache.append(
                PipelineStage("cache", self.cache.look_up, deadline_s, on_failure="skip", degrades=False)
            )
        if guardrail := settings.guardrail:
            checks = GuardrailStage(guardrail, settings.embedder, settings.sensitive_model)
            self._background_jobs.append(checks.run)
            paths.guardrail.append(PipelineStage("guardrail", checks.check, guardrail.deadline_s, guardrail.on_failure))
        for name, custom in settings.stages.items():
            assert custom.path is not None
            work = CustomStage(name, custom, settings.plugins.keys(), self._redact).run
            stage = PipelineStage(name, work, custom.deadline_s, custom.on_failure, degrades=custom.path != "cache")
            getattr(paths, custom.path).append(stage)
        return paths

    def _build_checker(
        self, settings: EscalationSettings | LiveScoringSettings | None, purpose: str
    ) -> "AnswerChecker | None":
        if settings is None:
            return None
        return AnswerChecker(settings, purpose, self.settings.sensitive_model, self._redact)

    def _admit(self, request: PipelineRequest) -> None:
        """Sheds the request if the local models are behind, or leave the loop too little CPU to read in time."""
        allowed_s = self.settings.max_backlog_s
        if request.principal.is_high_priority:
            allowed_s *= _HIGH_PRIORITY_BACKLOG_FACTOR
        delay_s = MODEL_POOL.backlog_s
        if MODEL_POOL.is_busy:
            delay_s += request.waited_s
        if delay_s > allowed_s:
            raise AssistantOverloadedError
        MODEL_POOL.reserve()

    async def _run_stages_before_plugins(self, request: PipelineRequest) -> None:
        settings = self.settings
        if settings.guards:
            request.fields["messages"] = drop_refused_turns(request.fields["messages"], settings.refusal)
        request.messages = request.fields["messages"]
        request.selected_plugins = {name for name, plugin in settings.plugins.items() if plugin.always_runs}
        request.user = request.fields.get("user")
        request.index_version = self._refresh_index_version()
        if self._rules and settings.rules:
            await PipelineStage("rules", self._rules.apply, settings.rules.deadline_s, on_failure="fail").run(request)
        await self._paths.run(request, serially=settings.serial)

    async def _redact(self, request: PipelineRequest, texts: list[str]) -> list[str]:
        if self._rules and texts:
            return await self._rules.redact_added_text(request, texts)
        return texts

    def _refresh_index_version(self) -> str:
        """Returns the version of all indexes together. Once it changes, answers from the earlier ones are dropped."""
        version = ",".join([plugin.index_version for plugin in self._retrieval_plugins])
        if version != self._index_version and self.cache:
            self.cache.store.drop_index_version(self._index_version)
        self._index_version = version
        return version

    async def _generate(self, request: PipelineRequest) -> tuple[bytes, AssistantAnswer]:
        """Runs the plugins and the synthesis. Identical requests in flight share one call to the model."""
        start_s = request.clock()
        keys = self.cache.get_keys(request) if self.cache else None
        await self._plugins.run(request)
        uncacheable = self._plugins.uncacheable_results(request)
        may_share = keys is not None and request.may_reuse
        if self.cache and keys and may_share and not uncacheable:
            self.cache.look_up_exact(request, keys)
            if request.cache_hit:  # an identical request finished while the plugins ran
                request.trace.degraded = []
                return _serve_cached(request, request.cache_hit)

        flight_key = request.id
        if keys:
            variant = [keys.exact, request.is_streaming, request.wants_usage, request.is_sensitive, uncacheable]
            flight_key = hash_json(variant)

        def forget_flight() -> None:
            if self._flights.get(flight_key) is flight:
                del self._flights[flight_key]

        with record_span(request, "synthesis"):
            if may_share and flight_key in self._flights:
                return await _join_flight(request, self._flights[flight_key])
            synthesize = partial(self._synthesize_and_store, request, None if uncacheable else keys, start_s)
            flight = SingleFlight(request, synthesize, on_end=forget_flight)
            if may_share:
                self._flights[flight_key] = flight
            return await flight.follow(request)

    async def _synthesize_and_store(
        self, request: PipelineRequest, keys: CacheKeys | None, start_s: float, writer: ReplyWriter
    ) -> tuple[bytes, AssistantAnswer]:
        rest, answer = await self._synthesis.write(request, writer)
        answer.took_ms = (request.clock() - start_s) * 1000
        if self.cache and keys and request.index_version == self._index_version:
            self.cache.save(request, keys, answer)
        return rest, answer

    def _refuse(self, request: PipelineRequest, reason: str) -> bytes:
        """Answers a blocked request with the assistant's refusal, as a normal reply."""
        trace = request.trace
        trace.outcome = AssistantOutcome.BLOCKED
        trace.blocked_by = reason
        trace.is_sampled = False
        trace.degraded = []
        name = self.settings.name
        usage = CallUsage(name, 0, 0)
        refusal = AssistantAnswer(
            content=self.settings.refusal, finish_reason="content_filter", model=name, usage=usage
        )
        return _replay(request, refusal)

    async def _score(self, request: PipelineRequest, answer: AssistantAnswer, checker: "AnswerChecker") -> None:
        """Scores a sampled answer after its reply has gone. If that fails, its score stays unknown."""
        self._scoring_in_flight += 1
        try:
            if request.is_sensitive and checker.settings.judge not in (None, self.settings.sensitive_model):
                return
            with contextlib.suppress(Exception), record_span(request, SCORING_PURPOSE):
                grade = await checker.grade(request, answer)
                request.trace.score = grade.score
                request.trace.missed = grade.missed
        finally:
            self._scoring_in_flight -= 1


async def _join_flight(request: PipelineRequest, flight: SingleFlight) -> tuple[bytes, AssistantAnswer]:
    """Follows the answer that is being written for an identical request."""
    request.trace.outcome = AssistantOutcome.SHARED
    request.trace.degraded = []
    effect = request.trace.effects["cache"]
    head_start_ms = (request.clock() - flight.start_s) * 1000
    rest, answer = await flight.follow(request)
    effect.saved_ms = head_start_ms
    # If the first request left, the call went on for this one's sake, so no tokens were saved.
    effect.usage_without_stage = answer.usage if flight.leader_stayed else None
    return rest, answer


def _serve_cached(request: PipelineRequest, answer: AssistantAnswer) -> tuple[bytes, AssistantAnswer]:
    effect = request.trace.effects.setdefault("cache", StageEffect())
    effect.saved_ms = answer.took_ms
    effect.usage_without_stage = answer.usage
    return _replay(request, answer), answer


def _replay(request: PipelineRequest, answer: AssistantAnswer) -> bytes:
    """Opens the client's reply, and returns the whole of a finished answer as its last part."""
    request.host.open({}, streams=request.is_streaming)
    data = answer.encode_reply(request.id, streams=request.is_streaming, wants_usage=request.wants_usage)
    return insert_sources_field(data, answer.sources, is_streaming=request.is_streaming)


class SynthesisStage:
    """Has the right model write the answer. With escalation, the small model's is held back and checked first."""

    def __init__(self, settings: AssistantSettings, escalation: "AnswerChecker | None") -> None:
        self._settings = settings
        self._escalation = escalation
        self._small_model = settings.routing.small if settings.routing else None
        self._large_latency = _MeanReplyLatency()

    async def write(self, request: PipelineRequest, writer: ReplyWriter) -> tuple[bytes, AssistantAnswer]:
        """Writes the reply except for its last part, and returns that part with the whole answer."""
        results = request.all_results
        messages = build_prompt(request.messages, self._settings.system, results, request.missing_plugins)
        fields = request.fields | {"messages": messages}
        is_free_text = (fields.get("response_format") or {"type": "text"}) == {"type": "text"}
        has_one_choice = (fields.get("n") or 1) == 1
        lists_sources = self._settings.list_sources and is_free_text and has_one_choice
        citations = CitationWriter(writer, results, lists=lists_sources)

        result = await self._choose_model_and_call(request, fields, citations)
        for step in result.degraded:
            request.mark_degraded(step)
        if effect := request.trace.effects.get("reranking"):
            effect.usage_without_stage = CallUsage(result.usage.model, request.tokens_saved_by_reranking, 0)

        rest = citations.changed(result.last_part)
        answer = citations.transcript.answer()
        answer.sources = citations.sources
        answer.usage = result.usage
        answer.listed_from = citations.list_offset
        answer.is_sensitive = request.is_sensitive
        if self._settings.scoring:
            answer.passages = [source.text for source in results]
        return rest, answer

    async def _choose_model_and_call(
        self, request: PipelineRequest, fields: Fields, citations: CitationWriter
    ) -> CallResult:
        trace = request.trace
        if request.is_sensitive:
            assert self._settings.sensitive_model is not None
            trace.outcome = AssistantOutcome.SENSITIVE
            return await self._call(request, self._settings.sensitive_model, fields, citations)

        large_model = self._settings.model or request.fields.get("model") or ""
        trace.outcome = AssistantOutcome.LARGE if self._small_model else AssistantOutcome.ANSWERED
        if self._small_model and request.is_easy:
            trace.outcome = AssistantOutcome.SMALL
            effect = trace.effects.setdefault("routing", StageEffect())
            start_s = request.clock()
            result = await self._try_small_model(request, self._small_model, fields, citations)
            small_s = request.clock() - start_s
            if result:
                effect.usage_without_stage = CallUsage(large_model, result.usage.input, result.usage.output)
                large_s = self._large_latency.estimate_s(result.usage.output)
                effect.saved_ms = None if large_s is None else (large_s - small_s) * 1000
                return result
            trace.outcome = AssistantOutcome.ESCALATED
            effect.added_ms += small_s * 1000

        start_s = request.clock()
        result = await self._call(request, large_model, fields, citations)
        if not result.degraded:
            self._large_latency.add(result, request.clock() - start_s)
        return result

    async def _try_small_model(
        self, request: PipelineRequest, model: str, fields: Fields, citations: CitationWriter
    ) -> CallResult | None:
        """Returns None if the large model must answer: the small one failed before any output, or failed its check."""
        buffer = BufferedReply()
        try:
            result = await self._call(request, model, fields, buffer if self._escalation else citations)
        except ModelCallError:
            if citations.has_begun:
                raise
            return None
        if self._escalation is None:
            return result
        answer = buffer.parse_answer(result.last_part)
        answer.usage = result.usage
        if not await _passes_escalation_check(request, self._escalation, answer):
            return None
        citations.open(buffer.headers, streams=buffer.is_streaming)
        return result._replace(last_part=b"".join([*buffer.parts, result.last_part]))

    async def _call(self, request: PipelineRequest, model: str, fields: Fields, writer: ReplyWriter) -> CallResult:
        sensitive_model = self._settings.sensitive_model
        if request.is_sensitive and model != sensitive_model:  # the check of a buffered answer found it sensitive
            model = sensitive_model or model
            request.trace.outcome = AssistantOutcome.SENSITIVE
        marks_prefixes = bool(self._settings.cache_markers)
        call = ModelCall(model, fields, ANSWER_PURPOSE, is_pinned=request.is_sensitive, marks_prefixes=marks_prefixes)
        return await request.host.call(call, writer)


async def _passes_escalation_check(request: PipelineRequest, checker: "AnswerChecker", answer: AssistantAnswer) -> bool:
    """Returns whether the small model's answer may be sent. A check that cannot tell counts as failed."""
    if answer.calls:  # a tool call is not an answer yet, so there is nothing to check
        return answer.finish_reason != "length"
    if not answer.is_complete(request.fields) or not answer.content.strip():
        return False
    answer.sources = number_sources(request.all_results)
    answer.passages = [result.text for result in request.all_results]
    with contextlib.suppress(Exception), record_span(request, "check"):
        grade = await checker.grade(request, answer)
        return grade.score == 1
    return False


@dataclass
class _MeanReplyLatency:
    """Moving averages of a model's recent replies, from which the time that routing saved is estimated."""

    ttft_s: float = 0.0
    decode_s: float = 0.0
    output_tokens: float = 0.0

    def add(self, result: CallResult, e2e_s: float) -> None:
        """Adds one reply, unless its length is unknown."""
        if not result.usage.output:
            return
        weight = _LATENCY_SMOOTHING if self.output_tokens else 1.0
        ttft_s = result.ttft_s or 0.0
        self.ttft_s += weight * (ttft_s - self.ttft_s)
        self.decode_s += weight * (e2e_s - ttft_s - self.decode_s)
        self.output_tokens += weight * (result.usage.output - self.output_tokens)

    def estimate_s(self, output_tokens: int | None) -> float | None:
        """Returns how long a reply of this length would take, or None if that is unknown."""
        if not (self.output_tokens and output_tokens):
            return None
        return self.ttft_s + self.decode_s * output_tokens / self.output_tokens


class AnswerChecker:
    """Applies the checks of a golden set to a live answer, to escalate it or to score a sample."""

    def __init__(
        self,
        settings: EscalationSettings | LiveScoringSettings,
        purpose: str,
        sensitive_model: str | None,
        redact: Redactor,
    ) -> None:
        self.settings = settings
        self._purpose = purpose
        self._sensitive_model = sensitive_model
        self._redact = redact
        scorer = load_function(settings.scorer, f"{purpose}.scorer", takes=2) if settings.scorer else None
        self._case = GoldenCase(row={}, tests=[], scorer=None, rubric=None)
        if settings.golden_row or scorer:
            rules = ScoringRules(QualityCheck.SCORER, scorer=scorer, has_judge=bool(settings.judge))
            self._case = GoldenCase.from_row(settings.golden_row, rules)
        self._avoid = compile_pattern(settings.avoid) if settings.avoid else None
        self._threads = UserThreads()

    async def grade(self, request: PipelineRequest, answer: AssistantAnswer) -> Grade:
        """Returns the answer's grade. Raises if the checks cannot tell, or miss their deadline."""
        return await run_with_deadline(self.settings.deadline_s, self._run_checks(request, answer))

    async def _run_checks(self, request: PipelineRequest, answer: AssistantAnswer) -> Grade:
        text = answer.content[: answer.listed_from]
        source_numbers = {source["number"] for source in answer.sources}
        if self.settings.cites and source_numbers and source_numbers.isdisjoint(find_citations(text)):
            return Grade(0.0, QualityCheck.CITES)
        row = {"prompt": request.query, "tenant": request.principal.tenant or None, "passages": list(answer.passages)}
        grade = await self._threads.run(self._run_local_checks, text, row)
        if grade.score and self._case.rubric and self.settings.judge:
            verdict = await self._query_judge(request, self.settings.judge, self._case.rubric, text, answer.passages)
            if not verdict.score:
                grade = verdict
        if grade.score is None:
            raise StageError(grade.problem or "")
        return grade

    def _run_local_checks(self, text: str, row: dict[str, Any]) -> Grade:
        try:
            if self._avoid and self._avoid.search(text, concurrent=True, timeout=CHECK_LIMIT_S):
                return Grade(0.0, QualityCheck.AVOID)
        except TimeoutError:
            return Grade(None, problem=f"its pattern to avoid ran for over {CHECK_LIMIT_S:g} s", timed_out=True)
        return GoldenCase(row, self._case.tests, self._case.scorer, rubric=None).grade(text)

    async def _query_judge(
        self, request: PipelineRequest, judge: str, rubric: str, text: str, passages: list[str]
    ) -> Grade:
        (text,) = await self._redact(request, [text])
        if not model_may_see(request, judge, self._sensitive_model):
            raise StageError("the request is sensitive, and the judge may not see such text")
        numbered_passages = [f"[{number}] {passage}" for number, passage in enumerate(passages, 1)]
        messages = build_judge_messages("\n\n".join([*numbered_passages, request.query]), text, rubric)
        reply = await query_model(request, judge, messages, purpose=self._purpose, max_tokens=_JUDGE_MAX_TOKENS)
        return parse_judge_reply(reply)
