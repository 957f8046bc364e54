"""The manifest of a run, stored as run.json: its load, its costs, what served it and how it ended.

`Manifest`, at the end of the structs, is the whole file. The structs before it are its parts.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from trilemma.errors import InputError
from trilemma.records.record import MAX_COUNT, Count, Phase, Time
from trilemma.units import MONTH_S

RUN_FORMAT = "trilemma-run"
RUN_FORMAT_VERSION = 1

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]


# The load.


class Window(msgspec.Struct, frozen=True):
    """The measured part of a run, as it was planned. Either a duration or a number of requests sets its length."""

    warmup_s: Time = 0.0
    duration_s: Time | None = None
    requests: int | None = None
    warmup_requests: int = 0  # if this is not 0, `warmup_s` is the time that it took to send them

    def phase_at(self, moment_s: float) -> Phase:
        """Returns the phase of a request that starts this long after the start of the run."""
        if moment_s < self.warmup_s:
            return Phase.WARMUP
        if self.duration_s is not None and moment_s >= self.warmup_s + self.duration_s:
            return Phase.COOLDOWN
        return Phase.MEASURE


class RequestedLengths(msgspec.Struct, frozen=True):
    """The distribution that a workload draws its output lengths from. A run is only a sample of it."""

    mean: Time
    deviation: Time  # the standard deviation


class RateStage(msgspec.Struct, frozen=True):
    """A period in which the request rate changes linearly. Its times count from the start of the window."""

    start_s: Time
    end_s: Time
    rate_from: float
    rate_to: float


class Burst(msgspec.Struct, frozen=True):
    """A period in which the request rate is multiplied by a factor. Its times count from the start of the window."""

    factor: float
    start_s: Time
    end_s: Time


# The settings.

RawSettings = dict[str, Any]  # settings as a file holds them: in their order, and with any keys that we do not know


class JudgeUsage(msgspec.Struct, frozen=True, kw_only=True):
    """The model that graded a run's answers, with its calls and their cost."""

    url: str | None = None
    model: str | None = None
    requests: int | None = None
    usd: float | None = None


class StoredSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What a run, a segment or a sweep records about its settings. One that is absent has its default here.

    `RawSettings` is what is stored, printed and compared, and this is the view through which code reads it. A new
    setting is stored without a field here, and needs one only to be read.
    """

    # What was called.
    url: str | None = None
    address: str | None = None  # the IP address that was connected to
    function: str | None = None  # a Python function that was called instead of a URL
    tool: str | None = None  # the tool that measured an imported run
    api: str | None = None
    model: str | None = None
    stream: bool = False
    api_key_env: str | None = None  # the variable that held the key
    headers: Sequence[str] = ()  # the names of the extra headers, without their values
    body: Any = None  # the extra fields of each request, without secrets
    template: Any = None  # the body of a custom API's requests, without secrets
    reply_paths: dict[str, str] = {}  # where each part of a custom API's reply was found
    length_field: str | None = None  # the field that limits the output tokens
    sends_length: bool = True  # requests carried a limit on their output tokens
    proxy: str | None = None
    retries: int | None = None
    timeout_s: float | None = None
    max_reply_bytes: int | None = None

    # The load.
    rate: float | None = None
    arrival: str | None = None
    concurrency: int | None = None  # the clients of a closed loop
    max_in_flight: int | None = None
    warmup_s: float | None = None
    duration_s: float | None = None
    requests: int | None = None
    budget_s: Time | None = None  # the time limit of a run that chose its own length
    max_spend_usd: float | None = None
    seed: int | None = None
    trace: str | None = None  # the name of the file that was replayed
    trace_digest: str | None = None
    trace_of_rates: bool = False  # the trace held rates, and not single requests
    speed: float | None = None  # how many times faster than recorded the trace was replayed

    # The requests. Lengths, counts of turns and pauses are distributions, as the user would write them.
    share: float | None = None  # a segment's share of the load
    tenant: str | None = None
    input_tokens: str | None = None  # or `prompts` or `trace`, if the lengths came from there
    output_tokens: str | None = None
    tokenizer: str | None = None
    prompts: str | None = None  # the name of the file of prompts
    prompts_digest: str | None = None
    prompts_have_media: bool = False
    shuffle: bool = False
    salt_prompts: bool = False
    shared_prefix: float | None = None
    batch_size: int | None = None
    turns: str | None = None
    calls: Sequence[int] = ()  # how many calls each step of a turn makes at once
    think_time: str | None = None
    tool_time: str | None = None
    tool_tokens: str | None = None

    # Quality.
    golden_cases: int = 0  # the number of cases in the golden set
    golden_digest: str | None = None  # a digest of what those cases expect
    golden_rules: str | None = None  # a digest of the rules that scored the answers
    judge: JudgeUsage | None = None

    # What was watched.
    metrics: str | None = None  # the URL of the metrics page that was read
    process: str | None = None
    gpus: Sequence[int] = ()
    cold_starts: int | None = None
    idle_s: Time | None = None  # the pause before each cold start

    options: dict[str, Any] = {}  # by name, the settings that are declared `stored` and are not at their defaults
    lacks: Sequence[str] = ()  # only in an imported run: the metrics that its records only seem to have
    segments: dict[str, "StoredSettings"] = {}  # only in a sweep: each segment's settings, by its name

    @classmethod
    def from_raw(cls, raw: RawSettings) -> "StoredSettings":
        """Returns the view of these settings. Their types are checked once, when their file is read, and not here."""
        known = {name: raw[name] for name in cls.__struct_fields__ if name in raw}
        if "judge" in known:
            known["judge"] = msgspec.convert(known["judge"], JudgeUsage | None)
        if "segments" in known:
            known["segments"] = {name: cls.from_raw(segment) for name, segment in known["segments"].items()}
        return cls(**known)


class SegmentEntry(msgspec.Struct, kw_only=True):
    """One segment of a mixed workload, with the settings and prices that override those of the run."""

    name: str
    raw_settings: RawSettings = msgspec.field(name="settings", default_factory=dict)
    prices: dict[str, Any] | None = None

    @property
    def settings(self) -> StoredSettings:
        """The segment's settings alone. `Manifest.segment_settings` adds those of the run."""
        return StoredSettings.from_raw(self.raw_settings)


# Costs other than tokens, in US dollars.

PayFor = Literal["tokens", "replicas"]
_REPLICA_CHARGE_PREFIX = "replicas of "  # followed by a pool's name, it names the charge for that pool's replicas
_HOUR_S = 3600


class Charge(msgspec.Struct, frozen=True):
    """An indirect cost, such as monitoring or upkeep."""

    name: str
    usd: _Amount
    per: Literal["month", "request"]
    hosting: bool = False  # it applies only to self-hosted replicas


class ReplicaChange(msgspec.Struct, frozen=True):
    """The hourly cost of all replicas in each of a gateway's pools, from this moment until the next change."""

    at_unix: _Amount
    usd_an_hour: dict[str, _Amount]


class Costs(msgspec.Struct, frozen=True, kw_only=True):
    """What a service costs apart from its tokens, and the traffic that a month is priced for.

    Paying for tokens and paying for replicas are alternatives, and are never added. `pay_for` says which was measured.
    """

    pay_for: PayFor = "tokens"
    replicas: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = 1
    replica_hour: _Amount | None = None  # the price of one replica for an hour
    replica_rate: _Positive | None = None  # the requests a second that one replica can serve
    kwh: _Amount | None = None  # the price of a kilowatt-hour
    replica_watts: _Amount | None = None
    watts_measured: bool = False  # `replica_watts` was read during the run, and not stated
    pue: _Positive = 1.0  # the data center's power usage effectiveness
    charges: list[Charge] = []
    monthly_requests: _Positive | None = None
    utilisation: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0  # the share of the month for which this load runs
    replica_changes: list[ReplicaChange] = []  # the oldest first

    @property
    def can_host(self) -> bool:
        """Whether any price for self-hosting is known."""
        return self.replica_hour is not None or self.kwh is not None

    @property
    def has_replica_price(self) -> bool:
        """Whether a replica has a price, from its rent or from the power that it draws."""
        return self.replica_hour is not None or (self.kwh is not None and self.replica_watts is not None)

    @property
    def lacks_power(self) -> bool:
        """Whether electricity has a price while the power that a replica draws is unknown."""
        return self.kwh is not None and self.replica_watts is None

    def between(self, start_unix: float, end_unix: float) -> "Costs":
        """Returns these costs with a monthly charge for each pool's replicas, averaged over the time in this period."""
        changes = self.replica_changes
        if not changes:
            return self
        end_unix = max(end_unix, start_unix + 1e-3)
        later_starts = [min(max(change.at_unix, start_unix), end_unix) for change in changes[1:]]
        monthly_usd: dict[str, float] = {}
        for change, start, end in zip(changes, [start_unix, *later_starts], [*later_starts, end_unix], strict=True):
            share = (end - start) / (end_unix - start_unix)
            for pool, hourly_usd in change.usd_an_hour.items():
                name = _REPLICA_CHARGE_PREFIX + pool
                monthly_usd[name] = monthly_usd.get(name, 0.0) + hourly_usd * share * MONTH_S / _HOUR_S
        charges = [charge for charge in self.charges if charge.name not in monthly_usd]
        charges += [Charge(name, usd, "month") for name, usd in monthly_usd.items() if usd]
        return replace(self, charges=charges)

    def without_charges(self, names: set[str]) -> "Costs":
        """Returns these costs without the named charges, which may include those for a pool's replicas."""
        changes = []
        for change in self.replica_changes:
            hourly_usd = {
                pool: usd for pool, usd in change.usd_an_hour.items() if _REPLICA_CHARGE_PREFIX + pool not in names
            }
            changes.append(ReplicaChange(change.at_unix, hourly_usd))
        charges = [charge for charge in self.charges if charge.name not in names]
        return replace(self, charges=charges, replica_changes=changes)


def merge_costs(runs: Iterable[tuple[float, Costs | None]]) -> Costs | None:
    """Merges the replica costs of a gateway's runs, each paired with its start. Replicas stay up between the runs."""
    changes: dict[float, ReplicaChange] = {}
    for started_unix, costs in runs:
        for change in _replica_changes(started_unix, costs or Costs()):
            changes[change.at_unix] = change
    if not any(change.usd_an_hour for change in changes.values()):
        return None
    return Costs(replica_changes=[changes[at_unix] for at_unix in sorted(changes)])


def _replica_changes(started_unix: float, costs: Costs) -> list[ReplicaChange]:
    """Returns a run's replica changes. A run of Trilemma 1.0 has only monthly charges, which hold from its start."""
    if costs.replica_changes:
        return costs.replica_changes
    hourly_usd = {
        charge.name.removeprefix(_REPLICA_CHARGE_PREFIX): charge.usd * _HOUR_S / MONTH_S
        for charge in costs.charges
        if charge.name.startswith(_REPLICA_CHARGE_PREFIX)
    }
    return [ReplicaChange(started_unix, hourly_usd)]


# What served the run.

_MAX_COUNT_DIGITS = 20


class EngineInfo(msgspec.Struct, kw_only=True, frozen=True):
    """The settings that one replica of a self-hosted engine published on its metrics and info routes.

    A setting that it did not publish is None. If the replica holds `data_parallel` engines, `kv_tokens` and
    `max_sequences` are their sums.
    """

    name: str | None = None
    version: str | None = None
    prefix_caching: bool | None = None
    kv_tokens: Count | None = None
    kv_dtype: str | None = None
    block_tokens: Count | None = None
    context_tokens: Count | None = None
    max_sequences: Count | None = None
    max_batch_tokens: Count | None = None
    data_parallel: Count | None = None

    def filled_from(self, other: "EngineInfo") -> "EngineInfo":
        """Returns these settings, with the other's value for each one that is unknown here."""
        known = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(other, **known)


def parse_engine_count(value: object) -> int | None:
    """Returns a positive integer from an engine's JSON or metric label. Engines write 0, -1 or None for "not set"."""
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_COUNT_DIGITS:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 1 <= value <= MAX_COUNT else None


class DisclosedFact(msgspec.Struct, frozen=True):
    """A fact about what served a run, and its source. Results cannot be compared or reproduced without these."""

    value: str
    source: Literal["server", "machine", "user", "run", "none"]  # who told it; `none` marks a gap


NOT_DISCLOSED = DisclosedFact("not disclosed", "none")
# The facts that a run should disclose, each with a description and an example.
EXECUTOR_FACTS = {
    "model_size": ("the model's size", "8B parameters"),
    "precision": ("the precision of its weights", "FP8"),
    "accelerator": ("the accelerators and their number, or the CPU", "2 x H100 80GB"),
    "driver": ("the accelerator's driver", "NVIDIA 570.86"),
    "runtime": ("the compute runtime", "CUDA 12.8"),
    "framework": ("the framework", "PyTorch 2.7"),
    "server": ("the model server", "vLLM 0.10"),
    "batch_policy": ("how requests are batched", "continuous, up to 256 sequences"),
}
_PLACEHOLDERS = (NOT_DISCLOSED.value, "undisclosed", "unknown", "?", "-", "tbd", "todo")


def parse_stated_facts(values: Mapping[str, str | None]) -> dict[str, DisclosedFact]:
    """Returns the facts that the user stated. A placeholder such as "unknown" does not count as one."""
    return {
        name: DisclosedFact(text.strip(), "user")
        for name, text in values.items()
        if text and text.strip().lower() not in _PLACEHOLDERS
    }


def merge_facts(known: Mapping[str, DisclosedFact], stated: Mapping[str, DisclosedFact]) -> dict[str, DisclosedFact]:
    """Adds stated facts to known ones. What a server or machine reported is kept, with any contradiction beside it."""
    facts = dict(known)
    for name, fact in stated.items():
        reported = known.get(name)
        if reported is None or reported.source == "user":
            facts[name] = fact
        elif fact.value.casefold() not in reported.value.casefold():
            facts[name] = DisclosedFact(f"{reported.value} (stated: {fact.value})", reported.source)
    return facts


def require_disclosure(facts: Mapping[str, DisclosedFact], *, model_known: bool) -> None:
    """Raises an InputError unless the model and every executor fact are known, as --strict demands."""
    if not model_known:
        raise InputError("--strict: the model is not disclosed; name it with --model")
    missing = [name for name in EXECUTOR_FACTS if name not in facts]
    if missing:
        flag = f"--executor-{missing[0].replace('_', '-')}"
        _, example = EXECUTOR_FACTS[missing[0]]
        raise InputError(
            f"--strict: not disclosed: {', '.join(missing)}. State each under [executor] in trilemma.toml, or with a "
            f"flag, as in {flag} '{example}'; 'none' is an answer too"
        )


# What wrote the run: a gateway or the load generator.


class RouteEntry(msgspec.Struct, kw_only=True):
    """One model on one of a gateway's backends."""

    pool: str
    backend: str
    model: str
    url: str
    prices: str | None = None  # where its prices came from
    generates: bool = True  # false for embeddings


class Checkpoint(msgspec.Struct, kw_only=True):
    """The progress of a gateway's run at one moment, from which a reader can tell which records are missing."""

    at_s: Time
    oldest_open_s: Time  # every request that arrived before this had ended
    open_requests: Count
    records: Count  # the records created so far, whether or not they reached the disk


class GatewayInfo(msgspec.Struct, kw_only=True):
    """The gateway that recorded a run. A target may name these tenants and models, even if they had no requests."""

    routes: dict[str, RouteEntry] = {}
    tenants: list[str] = []
    models: list[str] = []
    checkpoint: Checkpoint | None = None


class NodeEntry(msgspec.Struct, kw_only=True):
    """One machine of a distributed load generator."""

    address: str
    workers: list[int]  # the numbers of the workers that ran on it
    clock_offset_ms: float  # how far its wall clock was ahead of the coordinator's
    clock_error_ms: float  # the uncertainty of that offset
    clock_drift_ms: float | None = None  # the change of that offset over the run
    lost: bool = False  # it was lost during the run


class GeneratorStats(msgspec.Struct, kw_only=True):
    """The health of the load generator during a run."""

    timestamps: Literal["kernel", "clock"] | None = None  # what timed the arrival of each chunk
    workers: int = 0
    cores: int | None = None
    peak_cpu: float | None = None  # the busiest worker's share of one core
    clock_steps: int = 0  # how often the wall clock jumped
    lost_requests: int = 0
    nodes: list[NodeEntry] = []


# The whole file.


class RunEnding(StrEnum):
    """Why a run ended."""

    COMPLETE = "complete"
    MAX_SPEND = "max_spend"
    HOPELESS = "hopeless"  # it stopped early because every request was failing
    INTERRUPTED = "interrupted"
    WORKER_DIED = "worker_died"
    WRITE_FAILED = "write_failed"
    UNFINISHED = "unfinished"  # the value while it runs, and so also that of a killed run


class Notice(msgspec.Struct):
    """A warning for the user. Programs may rely on the code, but not on the wording of the message."""

    code: str
    message: str


class Manifest(msgspec.Struct, kw_only=True):
    """The content of run.json: everything about a run that its request records do not hold."""

    format: str = RUN_FORMAT
    format_version: int = RUN_FORMAT_VERSION
    trilemma_version: str
    source: Literal["measured", "simulated", "imported"] = "measured"
    label: str | None = None
    started_unix: Time  # the moment from which every `start_s` counts
    window: Window
    raw_settings: RawSettings = msgspec.field(name="settings", default_factory=dict)
    seeds: dict[str, int | str] = {}  # one for each source of randomness, and the salt of the prompts
    asked_output_tokens: RequestedLengths | None = None
    prices: dict[str, Any] | None = None
    costs: Costs | None = None
    targets: list[str] = []  # the SLO targets, as the user wrote them
    declared: list[str] = []  # figures that were measured elsewhere, as the user wrote them
    margin: float | None = None  # a pass by less than this share of the limit is shown as close
    segments: list[SegmentEntry] = []
    gateway: GatewayInfo | None = None
    stages: list[RateStage] = []
    bursts: list[Burst] = []
    executor: dict[str, DisclosedFact] = {}  # the disclosed facts about the model server and its hardware
    engine: EngineInfo | None = None
    dns_ms: Time | None = None
    unwatched: dict[str, str] = {}  # for each figure that the timeline lacks, the reason
    notices: list[Notice] = []  # warnings that cannot be derived from the records
    generator: GeneratorStats = msgspec.field(default_factory=GeneratorStats)
    ending: RunEnding = RunEnding.UNFINISHED
    ending_detail: str | None = None
    stopped_s: Time | None = None
    records: int | None = None  # the number of records written, set when the run ends

    @property
    def settings(self) -> StoredSettings:
        """The run's settings. Each use builds the view anew, so read it before a loop over records."""
        return StoredSettings.from_raw(self.raw_settings)

    def segment_settings(self, segment: SegmentEntry) -> StoredSettings:
        """Returns the run's settings, overridden by those of one of its segments."""
        return StoredSettings.from_raw(self.raw_settings | segment.raw_settings)
