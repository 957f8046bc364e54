"""An assistant's settings, checked and resolved. A stage that is None is left out."""

from typing import Any, Literal

import msgspec

from trilemma.pipeline.models.names import EMBEDDER

Place = Literal["routing", "context", "cache", "guardrail"]


class Timed(msgspec.Struct, frozen=True, kw_only=True):
    """When it raises or misses its deadline, the request fails if it `is_needed`, and else goes on without it."""

    deadline_s: float
    is_needed: bool = False


class Service(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    headers: dict[str, str] = {}
    ca: str | None = None
    proxy: str | None = None


class Rules(Timed, frozen=True, kw_only=True):
    """The lists hold kinds: built-in ones, or names of `patterns`."""

    redact: list[str] = []
    sensitive: list[str] = []
    block: list[str] = []
    patterns: dict[str, str] = {}


class Context(Timed, frozen=True, kw_only=True):
    history_tokens: int = 4000
    rewriter: str | None = None


class Valkey(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    password: str | None = None
    ca: str | None = None
    prefix: str = "trilemma"
    timeout_s: float = 0.5


class Cache(Timed, frozen=True, kw_only=True):
    semantic: bool = False
    calibration: str | None = None
    ttl_s: float = 3600.0
    stale_s: float = 86_400.0
    max_entries: int = 10_000
    max_size: int = 128 * 10**6
    max_temperature: float | None = None
    valkey: Valkey | None = None


class Guardrail(Timed, frozen=True, kw_only=True):
    topics: dict[str, list[str]] = {}
    similarity: float = 0.6
    classifier: str | None = None
    labels: list[str] = []
    threshold: float = 0.5
    endpoint: Service | None = None
    is_trusted: bool = False
    model: str | None = None


class Checks(Timed, frozen=True, kw_only=True):
    """`row` holds the checks as a row of a golden set would."""

    row: dict[str, Any] = {}
    avoid: str | None = None
    cites: bool = False
    scorer: str | None = None
    judge: str | None = None


class Routing(Timed, frozen=True, kw_only=True):
    small: str | None = None
    hard: str | None = None
    router: str | None = None
    large_share: float | None = None
    picker: str | None = None


class Retrieval(msgspec.Struct, frozen=True, kw_only=True):
    index: str
    passages: int = 4
    reranker: str | None = None
    rerank_depth: int | None = None
    rerank_s: float = 0.5


class Mcp(msgspec.Struct, frozen=True, kw_only=True):
    """A server that we start with `command`, or one at the plugin's service."""

    tool: str
    arguments: dict[str, Any]
    command: list[str] = []
    environment: dict[str, str] = {}
    folder: str | None = None


class Plugin(Timed, frozen=True, kw_only=True):
    """It is one of a function, a service, an MCP tool and retrieval. Without a condition it always runs."""

    name: str
    function: str | None = None
    service: Service | None = None
    mcp: Mcp | None = None
    retrieval: Retrieval | None = None
    pattern: str | None = None
    examples: list[str] = []
    similarity: float = 0.5
    description: str | None = None
    is_trusted: bool = False
    is_cacheable: bool = False
    is_redacted: bool = True
    max_tokens: int = 2000

    @property
    def always_runs(self) -> bool:
        return not (self.pattern or self.examples or self.description)


class OwnStage(Timed, frozen=True, kw_only=True):
    name: str
    function: str
    place: Place


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Without a `model`, the one that the client names answers. `digest` covers the files and pools that it uses."""

    name: str
    model: str | None = None
    sensitive_model: str | None = None
    system: str | None = None
    refusal: str = "I can't help with that."
    embedder: str = EMBEDDER
    is_serial: bool = False
    marks_prefixes: bool = True
    lists_sources: bool = True
    max_backlog_s: float = 0.25
    rules: Rules | None = None
    context: Context | None = None
    cache: Cache | None = None
    guardrail: Guardrail | None = None
    routing: Routing | None = None
    escalation: Checks | None = None
    plugins: list[Plugin] = []
    stages: list[OwnStage] = []
    scoring: Checks | None = None
    scored_share: float = 0.0
    digest: str = ""

    @property
    def answering_models(self) -> list[str]:
        small = self.routing.small if self.routing else None
        return [own for own in (self.model, small, self.sensitive_model) if own]

    @property
    def models(self) -> list[str]:
        helpers: list[object] = [self.context and self.context.rewriter, self.guardrail and self.guardrail.model]
        helpers += [
            self.routing and self.routing.picker,
            *(own and own.judge for own in (self.escalation, self.scoring)),
        ]
        return list(dict.fromkeys([*self.answering_models, *(own for own in helpers if isinstance(own, str))]))

    @property
    def needs_local_work(self) -> bool:
        """Of models or patterns in this process. A cache does not count: it steps aside when those are busy."""
        guardrail, routing = self.guardrail, self.routing
        guards = self.rules or (guardrail and (guardrail.topics or guardrail.classifier))
        return bool(
            guards or (routing and routing.router) or any(own.retrieval or own.examples for own in self.plugins)
        )

    @property
    def guards(self) -> bool:
        return bool(self.rules or self.guardrail or any(own.place == "guardrail" for own in self.stages))
