"""What `explain` answers. docs/explain.md describes each key."""

from typing import Literal

import msgspec

from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.statistics import Spread
from trilemma.records.manifest import Notice

Side = Literal["model", "orchestration"]


class Tokens(msgspec.Struct):
    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None


class Cost(msgspec.Struct, kw_only=True):
    """Of all traces, since one that fails costs money too."""

    total: float | None = None
    per_task: Spread = msgspec.field(default_factory=Spread)
    sources: list[str] = []


class Part(msgspec.Struct):
    """Of the critical path: its mean length, and that as a share of the traces'."""

    ms: float
    share: float


class Parts(msgspec.Struct, kw_only=True):
    typical: Part
    slowest: Part
    all: Part


class PathLine(Parts, kw_only=True):
    """With `uncovered`, it is the stage's time that none of its children covers."""

    stage: str
    uncovered: bool
    side: Side | None


class StageFigures(msgspec.Struct, kw_only=True):
    """`critical` includes the stages inside it. Tokens and dollars do not, so that they add up."""

    stage: str
    name: str
    identifier: str
    parent: str | None
    depth: int
    side: Side | None
    traces: int
    failed: int
    optional: bool
    repeats: float
    most_repeats: int
    beside: list[str]
    waited: bool
    time_ms: Spread
    own_ms: Spread | None
    critical: Parts
    tokens: Tokens
    cost_usd: float | None


class Route(msgspec.Struct):
    """Traces with the same optional stages."""

    stages: list[str]
    traces: int
    e2e_ms: Spread


class Gain(msgspec.Struct, kw_only=True):
    """`at_most` is if the stage took no time."""

    what_if: str
    stage: str
    beside: str | None = None
    side: Side | None = None
    p50_ms: float
    p99_ms: float
    at_most_p50_ms: float | None = None
    at_most_p99_ms: float | None = None


class Allowance(msgspec.Struct, kw_only=True):
    """What one stage may take, with the others as they are. `factor` is None if even 0 would miss the target."""

    stage: str
    target: str
    factor: float | None
    now_ms: float
    allowed_ms: float | None


class Bar(msgspec.Struct, kw_only=True):
    stage: str
    depth: int
    side: Side | None
    start_ms: float
    end_ms: float
    critical: list[tuple[float, float]]


class Example(msgspec.Struct, kw_only=True):
    trace_id: str | None
    e2e_ms: float
    first_token_ms: float | None
    spans: list[Bar]
    more_spans: int


class RequestType(msgspec.Struct, kw_only=True):
    name: str
    traces: int
    failed: int
    e2e_ms: Spread
    ttft_ms: Spread
    formula: str | None = None
    short_formula: str | None = None
    formula_fit: float | None = None
    formula_ms: Spread | None = None
    formula_notes: list[str] = []
    model: Parts | None
    orchestration: Parts | None
    uncovered: Parts
    critical_path: list[PathLine]
    stages: list[StageFigures]
    routes: list[Route]
    gains: list[Gain] = []
    questions: list[Gain] = []
    ranked_on: int = 0
    budget: list[Allowance] = []
    tokens: Tokens
    cost_usd: Cost
    examples: dict[str, Example] = {}


class Outcome(msgspec.Struct, kw_only=True):
    """Of changes, by replaying every trace."""

    changes: list[str]
    e2e_ms: Spread
    cost_usd: float | None  # of a task
    targets: list[Judgement]
    each: list["Outcome"] = []


class Explanation(msgspec.Struct, kw_only=True):
    """`formula` is that of the first type, which is the one with the most time in all."""

    source: Literal["measured", "simulated"]
    subject: str
    verdict: Verdict | None = None
    exit_code: int = 0
    traces: int
    failed: int
    spans: int
    until: str
    formula: str | None
    e2e_ms: Spread
    ttft_ms: Spread
    tokens: Tokens
    cost_usd: Cost
    what_if: Outcome | None = None
    targets: list[Judgement] = []
    types: list[RequestType]
    repairs: dict[str, int]
    warnings: list[Notice]
