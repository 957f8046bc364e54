"""What a run folder says about itself, in run.json."""

from enum import StrEnum
from typing import Any, Literal, TypedDict

import msgspec

from trilemma.records.costs import Costs
from trilemma.records.engine import EngineInfo
from trilemma.records.record import Count, Phase, Time

FORMAT = "trilemma-run"
FORMAT_VERSION = 1


class Ending(StrEnum):
    COMPLETE = "complete"
    MAX_SPEND = "max_spend"
    HOPELESS = "hopeless"
    INTERRUPTED = "interrupted"
    WORKER_DIED = "worker_died"
    WRITE_FAILED = "write_failed"
    UNFINISHED = "unfinished"  # stands until the run ends, so it is also what a kill leaves


class Window(msgspec.Struct, frozen=True):
    """The measured part of a run as planned. It is set by a length of time or by a number of requests."""

    warmup_s: Time = 0.0
    duration_s: Time | None = None
    requests: int | None = None
    warmup_requests: int = 0  # if it is not 0, `warmup_s` is how long these took to leave

    def phase_at(self, moment_s: float) -> Phase:
        if moment_s < self.warmup_s:
            return Phase.WARMUP
        if self.duration_s is not None and moment_s >= self.warmup_s + self.duration_s:
            return Phase.COOLDOWN
        return Phase.MEASURE


class AskedLengths(msgspec.Struct, frozen=True):
    """The distribution from which the workload draws its output lengths, of which a run is only a sample."""

    mean: Time
    deviation: Time


class Stage(msgspec.Struct, frozen=True):
    """A stretch of the window over which the rate goes evenly from one value to another."""

    start_s: Time  # like every time of a shape, from the start of the window
    end_s: Time
    rate_from: float
    rate_to: float


class Burst(msgspec.Struct, frozen=True):
    factor: float
    start_s: Time
    end_s: Time


class SegmentEntry(msgspec.Struct, kw_only=True):
    """What a segment has in place of the run's own."""

    name: str
    settings: dict[str, Any] = {}
    prices: dict[str, Any] | None = None


class Route(msgspec.Struct, kw_only=True):
    """One model on one back end. `prices` says where its rates came from."""

    pool: str
    backend: str
    model: str
    url: str
    prices: str | None = None
    generates: bool = True


class Checkpoint(msgspec.Struct, kw_only=True):
    """How far a gateway's run had come at `at_s`. Every request that arrived before `oldest_open_s` had ended.

    `records` counts the records that it had made, whether or not they reached the disk.
    """

    at_s: Time
    oldest_open_s: Time
    open_requests: Count
    records: Count


class Gateway(msgspec.Struct, kw_only=True):
    """Of production traffic. A target may name these tenants and models, though they had no request in this run."""

    routes: dict[str, Route] = {}
    tenants: list[str] = []
    models: list[str] = []
    checkpoint: Checkpoint | None = None


class Fact(msgspec.Struct, frozen=True):
    value: str
    source: Literal["server", "machine", "user", "run", "none"]


class Notice(msgspec.Struct):
    code: str
    message: str


class NodeEntry(msgspec.Struct, kw_only=True):
    """A cluster's node. Its wall clock was ahead of the conductor's by the offset, give or take the error."""

    address: str
    workers: list[int]
    clock_offset_ms: float
    clock_error_ms: float
    clock_drift_ms: float | None = None  # over the run
    lost: bool = False


class Generator(msgspec.Struct, kw_only=True):
    """How the load generator fared."""

    timestamps: Literal["kernel", "clock"] | None = None
    workers: int = 0
    cores: int | None = None
    peak_cpu: float | None = None
    clock_steps: int = 0
    lost_requests: int = 0
    nodes: list[NodeEntry] = []


class ReadSettings(TypedDict, total=False):
    """The settings that figures and views depend on. The others are only passed on."""

    url: str
    api: str
    function: str
    model: str | None
    stream: bool
    sends_length: bool
    rate: float | None
    concurrency: int | None
    max_in_flight: int | None
    trace: str
    prompts: str
    turns: str
    calls: list[int]
    process: str
    metrics: str
    idle_s: Time | None
    max_spend_usd: float | None
    budget_s: Time
    tenant: str
    golden_cases: int
    lacks: list[str]
    judge: dict[str, str | float | None]


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str
    source: Literal["measured", "simulated", "imported"] = "measured"
    label: str | None = None
    started_unix: Time
    window: Window
    settings: dict[str, Any] = {}
    seeds: dict[str, int | str] = {}
    asked_output_tokens: AskedLengths | None = None
    prices: dict[str, Any] | None = None
    costs: Costs | None = None
    targets: list[str] = []
    declared: list[str] = []
    margin: float | None = None
    segments: list[SegmentEntry] = []
    gateway: Gateway | None = None
    stages: list[Stage] = []
    bursts: list[Burst] = []
    executor: dict[str, Fact] = {}
    engine: EngineInfo | None = None
    dns_ms: Time | None = None
    unwatched: dict[str, str] = {}  # why the timeline lacks a figure
    notices: list[Notice] = []  # warnings that the records cannot show
    generator: Generator = msgspec.field(default_factory=Generator)
    ending: Ending = Ending.UNFINISHED
    ending_detail: str | None = None
    stopped_s: Time | None = None
    records: int | None = None
