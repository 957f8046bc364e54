"""The settings that describe traffic: when requests arrive, what they hold, and how they are split into segments."""

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from msgspec.structs import replace

from trilemma import units
from trilemma.config import values
from trilemma.config.loading import NamedOverrides, parse_part_name
from trilemma.config.schema import (
    Layer,
    Option,
    Overrides,
    Section,
    Setting,
    SettingField,
    Settings,
    all_fields,
    get_field,
    select_fields,
)
from trilemma.config.values import CommaList, Count, Number, Scope, TimeSyntax, ValueSource, ValueType
from trilemma.errors import InputError
from trilemma.net.url import Url
from trilemma.records.manifest import RateStage
from trilemma.workload.distributions import (
    MAX_SEGMENTS,
    ArrivalPattern,
    BurstSpec,
    LengthDistribution,
    PauseDistribution,
    parse_stages,
)
from trilemma.workload.prompt_files import PROMPT_FILE_LIMITS
from trilemma.workload.trace_layout import SECONDS_PER_UNIT, RateUnit, parse_rate_unit, parse_trace_columns

MAX_TURNS = 1000
MAX_AGENT_STEPS = 100
MAX_PARALLEL_CALLS = 256
_PER_SEGMENT = Scope.RUN | Scope.SEGMENT
_PER_SEGMENT_OR_VARIANT = Scope.RUN | Scope.SEGMENT | Scope.VARIANT

PromptSource = Path | list[Any]  # a file, or rows that were given in Python
Scorer = str | Callable[..., Any]  # FILE.py:FUNCTION, MODULE:FUNCTION, or the function itself


class ShareOrWeight(NamedTuple):
    """A number that was written either as a percentage or as a plain amount."""

    value: float
    is_percentage: bool

    @classmethod
    def parse(cls, text: str) -> "ShareOrWeight":
        """Parses `70%` or `7`. Zero is refused."""
        is_percentage = "%" in text
        value = units.parse_share(text) if is_percentage else units.parse_number(text)
        if not value:
            raise InputError("expected a share above 0, such as 70%")
        return cls(value, is_percentage)


class _PromptSourceType(ValueType[PromptSource]):
    """A file of prompts or, in Python, a list of texts or rows, or a data frame."""

    def read(self, value: Any, source: ValueSource) -> PromptSource:
        """Returns the file's path, or the rows. One row more than the limit is kept, so that the reader refuses it."""
        if not values.is_list(value):
            return values.PATH.read(value, source)
        rows: Any = value
        if hasattr(rows, "to_dicts"):  # Polars
            rows = rows.to_dicts()
        elif hasattr(rows, "columns"):  # pandas, which would iterate over its columns
            rows = json.loads(rows.to_json(orient="records"))
        return list(itertools.islice(rows, PROMPT_FILE_LIMITS.rows + 1))


class _TokenizerType(ValueType[str]):
    """A tokenizer's file or folder, or `hf:NAME`."""

    def read(self, value: object, source: ValueSource) -> str:
        """Returns the name, with a relative path resolved against the folder of its source."""
        name = super().read(value, source)
        if name.startswith(("hf:", "~")) or not source.folder:
            return name
        return str(Path(source.folder, name))


class _ScorerType(ValueType[Scorer]):
    """The place of a function, or in Python the function itself."""

    def read(self, value: object, source: ValueSource) -> Scorer:
        """Returns the function or its place, with a relative path resolved against the folder of its source."""
        if callable(value):
            return value
        place = values.NAME.read(value, source)
        if ".py:" not in place or place.startswith("~") or not source.folder:
            return place
        return str(Path(source.folder, place))


def _parse_turns(text: str) -> LengthDistribution:
    if text.strip().lower() == "all":
        return LengthDistribution(0, MAX_TURNS)
    turns = LengthDistribution.parse(text)
    if (turns.mean or turns.high) > MAX_TURNS:
        raise InputError(f"expected up to {MAX_TURNS:,} turns, not {text[:60]!r}")
    return replace(turns, high=min(turns.high, MAX_TURNS))


def _parse_calls(text: str) -> tuple[int, ...]:
    calls = tuple(Count(1, MAX_PARALLEL_CALLS).parse(part) for part in text.split(","))
    if len(calls) > MAX_AGENT_STEPS:
        raise InputError(f"expected up to {MAX_AGENT_STEPS} steps")
    return calls


LENGTHS = ValueType("N", LengthDistribution.parse)
PAUSE = TimeSyntax(PauseDistribution.parse)
URL = ValueType("URL", Url.parse)
_PROMPTS = _PromptSourceType("FILE", values.parse_path)


class TrafficSettings(Settings, frozen=True):
    """The load, and the shape of its requests."""

    section = Section("traffic", "load")

    rate: Annotated[
        float | None,
        Option(
            values.REQUEST_RATE,
            "Send this many requests a second (QPS), however slowly the server answers. This is an open loop.",
            example=20,
            peer_flags=("--request-rate", "--qps", "--rps", "--target-qps"),
        ),
    ] = None
    arrival: Annotated[
        ArrivalPattern,
        Option(
            ValueType("PATTERN", ArrivalPattern.parse),
            "How the requests of a rate are spaced: poisson, constant, or gamma:CV for burstier traffic. "
            "CV is 1/sqrt(burstiness) in vLLM's terms.",
            default="poisson",
            peer_flags=("--burstiness", "--request-rate-mode", "--arrival-pattern", "--rate-type"),
        ),
    ] = ArrivalPattern()
    stages: Annotated[
        list[RateStage] | None,
        Option(
            CommaList("STAGES", parse_stages),
            "Follow these steps and ramps of the rate, such as '10 for 30s, 10..50 for 2m'.",
            example=["10 for 30s", "10..50 for 2m"],
            peer_flags=("--ramp-up-strategy", "--ramp-up-start-rps", "--ramp-up-end-rps"),
        ),
    ] = None
    burst: Annotated[
        tuple[BurstSpec, ...],
        Option(
            ValueType("BURST", BurstSpec.parse),
            "Multiply the rate for a while, such as '10x for 60s' or '10x for 60s at 30s'.",
            example="10x for 60s",
            repeated=True,
        ),
    ] = ()
    max_in_flight: Annotated[
        int | None,
        Option(
            Count(1, 10**6),
            "In an open loop, hold requests back while this many are in flight. The wait counts in their latency.",
            example=100,
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        Option(
            Count(1, 10**6),
            "Keep this many requests in flight. This is a closed loop.",
            default="1 if there is no rate",
            example=8,
            peer_flags=("--max-concurrency", "--num-concurrent-requests", "--users", "--vus"),
        ),
    ] = None
    duration_s: Annotated[
        float | None,
        Option(
            values.DURATION,
            "Measure for this long.",
            default="until the targets are decided, or 60s without targets, or all of a trace, stages or a burst",
            example="60s",
            peer_flags=("--benchmark-duration", "--max-seconds", "--run-time"),
        ),
    ] = None
    requests: Annotated[
        int | None,
        Option(
            Count(1, 10**9),
            "Measure this many requests, or tasks, in place of a duration.",
            example=1000,
            peer_flags=(
                "--num-prompts",
                "--request-count",
                "--num-requests",
                "--max-requests",
                "--max-num-completed-requests",
            ),
        ),
    ] = None
    warmup_s: Annotated[
        float | None,
        Option(
            values.DELAY,
            "Send load for this long before measuring.",
            default="until the server is steady if the run picks its own length, else a sixth of the duration",
            example="10s",
            peer_flags=("--warmup-request-count", "--warmup-duration", "--num-warmups", "--warmup-percent"),
        ),
    ] = None
    input_tokens: Annotated[
        LengthDistribution | None,
        Option(
            LENGTHS,
            "The prompt length (ISL): a count, a range such as 100..300, lognormal:MEAN:SD or normal:MEAN:SD.",
            default="200, or each prompt's own",
            example=200,
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=(
                "--isl",
                "--isl-stddev",
                "--input-len",
                "--random-input-len",
                "--random-range-ratio",
                "--synthetic-input-tokens-mean",
                "--synthetic-input-tokens-stddev",
                "--prompt-input-tokens-mean",
                "--mean-input-tokens",
                "--prompt-tokens",
            ),
        ),
    ] = None
    output_tokens: Annotated[
        LengthDistribution | None,
        Option(
            LENGTHS,
            "The limit on the reply's length (OSL), written like the prompt length.",
            default="100, or each prompt's own",
            example=100,
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=(
                "--osl",
                "--osl-stddev",
                "--output-len",
                "--random-output-len",
                "--output-tokens-mean",
                "--output-tokens-stddev",
                "--mean-output-tokens",
                "--max-tokens",
            ),
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(
            Count(1, 100_000),
            "Put this many texts in each request. It is for embeddings, a request template or a function.",
            example=32,
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--batch-size-text", "--random-batch-size"),
        ),
    ] = None
    shared_prefix: Annotated[
        float | None,
        Option(
            values.share(0, 0.99, "a share from 0% to 99%"),
            "Start every prompt with the same text, for this share of its length.",
            example="50%",
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--random-prefix-len", "--prefix-prompt-length", "--prompt-prefix-length"),
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(
            _TokenizerType("FILE", values.parse_name),
            "Make lengths exact with this tokenizer.json or its folder. hf:NAME downloads one.",
            example="tokenizer.json",
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--processor",),
        ),
    ] = None
    prompts: Annotated[
        PromptSource | None,
        Option(
            _PROMPTS,
            "Send your own prompts, from a text file, a table, JSON Lines, ShareGPT or a batch file.",
            example="prompts.jsonl",
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--dataset", "--dataset-path", "--dataset-name", "--input-file", "--data"),
        ),
    ] = None
    prompt_column: Annotated[
        str | None,
        Option(
            values.NAME,
            "The column or key that holds the prompts.",
            default="prompt, messages or another usual name",
            example="question",
            scopes=_PER_SEGMENT,
        ),
    ] = None
    shuffle: Annotated[bool, Option(values.SWITCH, "Send the prompts in a random order.", scopes=_PER_SEGMENT)] = False
    salt_prompts: Annotated[
        bool,
        Option(
            values.SWITCH,
            "Start each of your prompts with eight random words, so that none is answered from a cache.",
            scopes=_PER_SEGMENT,
        ),
    ] = False
    tenant: Annotated[
        str | None,
        Option(
            ValueType("NAME", parse_part_name),
            "The tenant that this traffic belongs to. Give each segment one to get a bill by tenant.",
            example="acme",
            scopes=_PER_SEGMENT,
        ),
    ] = None
    seed: Annotated[
        int, Option(values.SEED, "The random seed for arrivals and lengths.", peer_flags=("--random-seed",))
    ] = 0


class TraceSettings(Settings, frozen=True):
    """A recorded trace of traffic to replay."""

    section = Section("trace", "replaying a trace", prefix="trace_")

    file: Annotated[
        Path | None,
        Option(
            values.PATH,
            "Replay the arrival times and lengths in this file, or follow a dashboard's export of rates over time.",
            name="trace",
            example="trace.csv",
            peer_flags=("--fixed-schedule", "--custom-dataset-type"),
        ),
    ] = None
    speed: Annotated[
        float,
        Option(
            Number("X", units.parse_factor, 1e-3, 1e6, "a factor from 0.001 to 1M"),
            "Replay the trace this many times as fast.",
            name="speed",
        ),
    ] = 1.0
    columns: Annotated[
        dict[str, str] | None,
        Option(
            CommaList("ROLE=NAME,...", parse_trace_columns),
            "The trace's columns for the roles time, date, input, output, segment, blocks and rate.",
            default="Azure's, Mooncake's, BurstGPT's or the usual names",
            example={"time": "ts"},
        ),
    ] = None
    time_unit: Annotated[
        str | None,
        Option(
            values.choice("UNIT", *SECONDS_PER_UNIT),
            "The unit of times that are plain numbers, if the file does not show it: s, ms, us, ns, min, h or d.",
            example="ms",
        ),
    ] = None
    rate_unit: Annotated[
        RateUnit | None,
        Option(
            ValueType("UNIT", parse_rate_unit),
            "What a table of rates holds: requests per s, per min or per a time such as 5m, the count in each row "
            "(interval), or a running total (total).",
            example="min",
        ),
    ] = None
    block_tokens: Annotated[
        int, Option(Count(1, 10**6), "The number of tokens in one of the trace's prefix blocks.")
    ] = 512
    date_order: Annotated[
        str | None,
        Option(
            values.choice("ORDER", "day-first", "month-first"),
            "Say day-first or month-first if a file's dates could be either.",
            name="date_order",
            example="day-first",
        ),
    ] = None
    decimal: Annotated[
        str | None,
        Option(
            values.choice("MARK", "point", "comma"),
            "Say point or comma if a file's numbers could have either decimal mark.",
            name="decimal",
            example="comma",
        ),
    ] = None


class TaskSettings(Settings, frozen=True):
    """Conversations and agents, in which one arrival makes several requests."""

    section = Section("tasks", "conversations and agents", scopes=_PER_SEGMENT)

    turns: Annotated[
        LengthDistribution | None,
        Option(
            ValueType("N", _parse_turns),
            "Make each arrival a conversation of this many turns. It may be a range, or all for every recorded turn.",
            example=4,
            peer_flags=("--conversation-turn-mean", "--session-turns-mean"),
        ),
    ] = None
    think_time: Annotated[
        PauseDistribution,
        Option(
            PAUSE,
            "The user's pause between turns. It may be a range such as 2s..10s.",
            default="0",
            peer_flags=("--conversation-turn-delay-mean",),
        ),
    ] = PauseDistribution()
    calls: Annotated[
        tuple[int, ...] | None,
        Option(
            CommaList("N,N,...", _parse_calls),
            "Make each turn a series of an agent's steps. 1,4,1 is one call, then four in parallel, then one.",
            example=[1, 4, 1],
        ),
    ] = None
    tool_time: Annotated[
        PauseDistribution, Option(PAUSE, "The pause between an agent's steps, or a range.", default="0")
    ] = PauseDistribution()
    tool_tokens: Annotated[
        LengthDistribution, Option(LENGTHS, "The length of the tool result that each later call adds.", default="100")
    ] = LengthDistribution(100, 100)


class GoldenSetSettings(Settings, frozen=True):
    """Prompts whose answers are scored after the load."""

    section = Section("golden", "quality", prefix="golden_", scopes=Scope.RUN | Scope.VARIANT)

    file: Annotated[
        PromptSource | None,
        Option(
            _PROMPTS,
            "A golden set: prompts with their right answers. They are sent in place of --prompts, and scored after "
            "the load.",
            name="golden",
            example="golden.jsonl",
            scopes=_PER_SEGMENT_OR_VARIANT,
        ),
    ] = None
    check: Annotated[
        str | None,
        Option(
            values.choice("CHECK", "exact", "contains", "regex", "number", "schema", "judge"),
            "How an answer is compared with the expected one: exact, contains, regex, number, schema or judge.",
            default="by --judge or --scorer if one is given, else exact",
            example="number",
            scopes=_PER_SEGMENT_OR_VARIANT,
        ),
    ] = None
    ignore_case: Annotated[
        bool,
        Option(values.SWITCH, "Ignore case in the checks exact, contains and regex.", scopes=_PER_SEGMENT_OR_VARIANT),
    ] = False
    scorer: Annotated[
        Scorer | None,
        Option(
            _ScorerType("FILE.py:FUNCTION", values.parse_name),
            "Score with your own function. It takes the answer and its row, and returns True, False or 0 to 1.",
            name="scorer",
            example="checks.py:score",
            scopes=_PER_SEGMENT_OR_VARIANT,
        ),
    ] = None
    judge: Annotated[
        Url | None,
        Option(
            URL,
            "The server of a model that grades answers by their rubrics.",
            name="judge",
            example="http://judge.internal:8000",
        ),
    ] = None
    judge_model: Annotated[
        str | None,
        Option(
            values.NAME,
            "The judge's model.",
            name="judge_model",
            default="the one that its server lists",
            example="my-judge",
        ),
    ] = None
    judge_key_env: Annotated[
        str | None,
        Option(
            values.VARIABLE,
            "The environment variable that holds the judge's API key.",
            name="judge_key_env",
            default="TRILEMMA_JUDGE_API_KEY, and on a provider's own host also its usual variable",
            example="MY_JUDGE_KEY",
        ),
    ] = None
    judge_limit: Annotated[
        int, Option(Count(1, 10**6), "The most answers that the judge is asked to grade.", name="judge_limit")
    ] = 1000


class SegmentSettings(Settings, frozen=True):
    """What only a segment can set."""

    section = Section(scopes=Scope.SEGMENT)

    share: Annotated[
        ShareOrWeight | None,
        Option(
            ValueType("SHARE", ShareOrWeight.parse), "The segment's share of the arrivals, or a weight.", example="70%"
        ),
    ] = None
    priority: Annotated[int, Option(Count(0, 100), "In a simulated queue, a higher one, up to 100, goes first.")] = 0
    exempt: Annotated[bool, Option(values.SWITCH, "A simulated ladder never degrades its requests.")] = False


TRACE_REPLAY = select_fields(TraceSettings, without=[TraceSettings.decimal])


class WorkloadSettings(Settings, frozen=True):
    """All that describes traffic. The settings of one segment are of this type too, with its `name`."""

    section = Section(title="segments")

    traffic: TrafficSettings = TrafficSettings()
    trace: TraceSettings = TraceSettings()
    tasks: TaskSettings = TaskSettings()
    golden: GoldenSetSettings = GoldenSetSettings()
    segment: SegmentSettings = SegmentSettings()
    segment_overrides: Annotated[
        tuple[Overrides, ...],
        Option(
            NamedOverrides(Scope.SEGMENT),
            "A part of the traffic with its own settings and verdict, such as 'rag share=30% input-tokens=2000'.",
            name="segments",
            flag="--segment",
            key="segments",
            repeated=True,
        ),
    ] = ()
    name: str | None = None  # of the segment, pool or tier that these settings are for

    @property
    def segments(self) -> list[Self]:
        """The settings of each segment, which has its own values over the run's."""
        return [self.with_overrides(overrides) for overrides in self.segment_overrides]

    @property
    def prompt_setting(self) -> SettingField:
        """The setting that names the prompts. A golden set is prompts that are scored too."""
        return get_field(TrafficSettings.prompts if self.golden.file is None else GoldenSetSettings.file)

    @property
    def prompt_source(self) -> PromptSource | None:
        """The user's own prompts, or None if prompts are synthetic."""
        return self.traffic.prompts if self.golden.file is None else self.golden.file

    def with_overrides(self, overrides: Overrides) -> Self:
        """Returns the settings of one segment, pool or tier."""
        return replace(self.apply(overrides.layer), name=overrides.name, segment_overrides=())

    @classmethod
    def alternatives(cls) -> list[tuple[Sequence[Setting], Sequence[Setting]]]:
        """Returns the ways to give a load, or a run's length, that exclude each other."""
        traffic = TrafficSettings
        open_loop = [traffic.rate, traffic.arrival, traffic.max_in_flight, traffic.stages, traffic.burst, *TRACE_REPLAY]
        return [
            (open_loop, [traffic.concurrency]),
            ([traffic.rate, traffic.arrival, traffic.stages], TRACE_REPLAY),
            ([traffic.rate, traffic.duration_s, traffic.requests], [traffic.stages]),
            ([traffic.duration_s, traffic.burst], [traffic.requests]),
            ([GoldenSetSettings.file], [traffic.prompts]),
        ]

    @classmethod
    def superseded_by(cls, layer: Layer) -> set[SettingField]:
        """Adds that prompts bring their own lengths, and that a trace or a burst brings its own duration."""
        traffic = TrafficSettings
        superseded = super().superseded_by(layer)
        if layer.has_any([traffic.prompts, GoldenSetSettings.file]):
            superseded.add(get_field(traffic.input_tokens))
        if traffic.prompts in layer:
            superseded.update(all_fields(GoldenSetSettings))
        if layer.has_any([TraceSettings.file, traffic.burst]):
            superseded.update(select_fields(traffic.duration_s, traffic.requests))
        if not layer.has_any([traffic.rate, traffic.stages, TraceSettings.file, traffic.concurrency]):
            # A duration alone must not change the load, so its conflict with the file is reported.
            superseded.difference_update(select_fields(traffic.stages, traffic.burst))
        return superseded

    def validate(self) -> None:
        """Refuses a setting that would have no effect, in the run or in one of its segments."""
        super().validate()
        traffic = TrafficSettings
        golden = GoldenSetSettings
        self.require([traffic.arrival], needs=[traffic.rate, traffic.stages])
        self.require([traffic.burst, traffic.max_in_flight], needs=[traffic.rate, traffic.stages, TraceSettings.file])
        self.require(TRACE_REPLAY, needs=[TraceSettings.file])
        self.require([golden.judge_model, golden.judge_key_env, golden.judge_limit], needs=[golden.judge])
        if self.name is None:
            self._validate_segments()

    def _validate_segments(self) -> None:
        names = [overrides.name for overrides in self.segment_overrides]
        if len(names) > MAX_SEGMENTS or len(set(names)) < len(names):
            cause = f"expected up to {MAX_SEGMENTS}, each with a name of its own"
            raise self.error(WorkloadSettings.segment_overrides, cause)
        segments = self.segments
        for segment in segments:
            segment.validate()
        for setting, needs in _NEEDED_IN_SOME_SEGMENT:
            if self.is_set(setting):
                self._require_in_any(setting, needs, segments or [self])
            for segment in segments:
                if segment.is_set_for(setting, Scope.SEGMENT):
                    segment._require_in_any(setting, needs, [segment])

    def _require_in_any(self, setting: Setting, needs: Sequence[Setting], segments: Sequence[Self]) -> None:
        if self.value(setting) and not any(segment.value(needed) for segment in segments for needed in needs):
            raise InputError(f"{self.display_name(setting)} needs {get_field(needs[0]).flag} too")


_USER_PROMPTS = [TrafficSettings.prompts, GoldenSetSettings.file]
_NEEDED_IN_SOME_SEGMENT: list[tuple[Setting, Sequence[Setting]]] = [
    (TrafficSettings.prompt_column, _USER_PROMPTS),
    (TrafficSettings.shuffle, _USER_PROMPTS),
    (TrafficSettings.salt_prompts, _USER_PROMPTS),
    (GoldenSetSettings.check, [GoldenSetSettings.file]),
    (GoldenSetSettings.ignore_case, [GoldenSetSettings.file]),
    (GoldenSetSettings.scorer, [GoldenSetSettings.file]),
    (GoldenSetSettings.judge, [GoldenSetSettings.file]),
    (TaskSettings.think_time, [TaskSettings.turns]),
    (TaskSettings.tool_time, [TaskSettings.calls]),
    (TaskSettings.tool_tokens, [TaskSettings.calls]),
]
