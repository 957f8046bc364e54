"""Builds a run's `Traffic` from its settings. This is where the user's prompts and traces are read and checked."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trilemma.config.schema import Layer, Overrides, Setting, describe_stored
from trilemma.config.values import Scope
from trilemma.errors import InputError, suggestion
from trilemma.files.tables import normalize_name
from trilemma.records.manifest import Burst, RateStage, Window
from trilemma.records.storage import MANIFEST_FILE, RECORDS_FILE, folder_containing
from trilemma.units import counted, format_ms, format_share
from trilemma.workload.distributions import AFTER_BURST_S, BEFORE_BURST_S, MAX_TOKENS, apply_bursts, place_bursts
from trilemma.workload.prompt_files import NESTED_KEYS, TEXT_KEYS, PromptSet, read_prompts
from trilemma.workload.requests import Tokenizer, estimate_tokens
from trilemma.workload.settings import GoldenSetSettings, TaskSettings, TrafficSettings, WorkloadSettings
from trilemma.workload.trace_layout import TraceLayout
from trilemma.workload.traffic import DEFAULT_INPUT_TOKENS, Segment, Traffic

if TYPE_CHECKING:
    from trilemma.workload.trace import Trace

S = TypeVar("S", bound=WorkloadSettings)

_MAX_STEADY_WARMUP_S = 120.0
_MAX_CHANGING_WARMUP_S = 10.0  # a load that changes warms up on its opening rate, so only briefly
_MAX_CALLS_PER_TASK = 10_000
_MAX_BURST_ROWS = 5_000_000
_PROMPT_KEYS = (*TEXT_KEYS, *NESTED_KEYS, "system", "systemprompt", "instructions")


class Workload(Generic[S]):
    """A run's traffic, with the settings of each of its segments in `per_segment`.

    `notes` tell the user what was left out or assumed. `generates` is false for embeddings. A run whose length is not
    set measures for `default_window_s`, and its default warm-up is `warmup_share` of its window.
    """

    def __init__(self, settings: S, *, generates: bool, default_window_s: float, warmup_share: float) -> None:
        self._settings = settings
        self._generates = generates
        self._default_window_s = default_window_s
        self._warmup_share = warmup_share
        self._load_tokenizer = cache(Tokenizer)
        self._prompt_sets: dict[object, PromptSet] = {}
        self.notes: list[str] = []
        self.per_segment: list[S] = settings.segments or [settings]

        trace = self._read_trace(settings.trace.file) if settings.trace.file else None
        if trace and trace.segment_names:
            self._adopt_trace_segments(trace)
            shares = trace.shares()
        else:
            shares = _normalize_shares(self.per_segment)
        segments = [
            self._build_segment(segment_settings, share)
            for segment_settings, share in zip(self.per_segment, shares, strict=True)
        ]

        load = settings.traffic
        is_open_loop = load.rate or load.stages or trace
        self.traffic = Traffic(
            rate=load.rate,
            arrival=load.arrival,
            trace=trace,
            concurrency=None if is_open_loop else load.concurrency or 1,
            max_in_flight=load.max_in_flight,
            window=self._trace_window(trace) if trace else self._steady_window(),
            segments=segments,
            seed=load.seed,
        )
        try:
            if trace and load.burst:
                self._add_bursts_to_trace(trace)
            elif load.stages or load.burst:
                self._add_stages()
        except InputError as error:
            raise settings.error(TrafficSettings.burst, str(error)) from None

    def describe(self) -> dict[str, Any]:
        """Returns the settings of the load, as a run's manifest stores them."""
        traffic = self.traffic
        window = traffic.window
        description: dict[str, Any] = {
            "rate": _tidy_number(traffic.rate),
            "arrival": str(traffic.arrival) if traffic.rate or traffic.stages else None,
            "concurrency": traffic.concurrency,
            "max_in_flight": traffic.max_in_flight,
            "warmup_s": _tidy_number(window.warmup_s),
            "duration_s": _tidy_number(window.duration_s),
            "requests": window.requests,
        }
        if traffic.budget_s:
            description["budget_s"] = _tidy_number(traffic.budget_s)
        description["seed"] = traffic.seed
        if traffic.trace:
            description["trace"] = Path(traffic.trace.source).name
            description["trace_digest"] = traffic.trace.digest
            description["speed"] = _tidy_number(traffic.trace.speed)
            if traffic.trace.from_rates:
                description["trace_of_rates"] = True
        if not traffic.segments[0].name:
            description |= self.describe_segment(0)
        return description

    def describe_segment(self, number: int) -> dict[str, Any]:
        """Returns the settings of one segment's requests, as a run's manifest stores them."""
        segment = self.traffic.segments[number]
        optional: dict[str, Any] = {"share": round(segment.share, 6) if segment.name else None}
        prompts = segment.prompts
        if prompts:
            optional["prompts"] = Path(prompts.source).name
            optional["prompts_digest"] = prompts.digest
            if prompts.is_golden:
                optional["golden_cases"] = len(prompts.prompts)
                optional["golden_digest"] = _digest_expectations(prompts.rows)
        optional |= {
            "tenant": self.per_segment[number].traffic.tenant,
            "prompts_have_media": any(prompt.has_media for prompt in prompts.prompts) if prompts else None,
            "shuffle": segment.shuffle,
            "salt_prompts": segment.salt_prompts,
            "shared_prefix": segment.shared_prefix,
            "batch_size": segment.batch_size,
            "calls": segment.calls,
            "tokenizer": segment.tokenizer.name if segment.tokenizer else None,
            "options": describe_stored(self.per_segment[number]),
        }
        if segment.turns:
            optional["turns"] = str(segment.turns) if segment.turns.low else "all"
        if segment.has_tasks:
            optional["think_time"] = str(segment.think_time)
            optional["tool_time"] = str(segment.tool_time)
            optional["tool_tokens"] = str(segment.tool_tokens)
        lengths = {"input_tokens": self._describe_input(segment), "output_tokens": self._describe_output(segment)}
        return lengths | {key: value for key, value in optional.items() if value}

    def _describe_input(self, segment: Segment) -> str:
        trace = self.traffic.trace
        if segment.prompts and not segment.input_tokens:
            return "prompts"
        if trace and trace.input_tokens is not None:
            return "trace"
        return str(segment.input_tokens or DEFAULT_INPUT_TOKENS)

    def _describe_output(self, segment: Segment) -> str | None:
        trace = self.traffic.trace
        if not self._generates:
            return None
        if trace and trace.output_tokens is not None:
            return "trace"
        return str(segment.output_tokens or segment.default_output_tokens)

    def _warmup_s(self, window_s: float, max_s: float) -> float:
        """Returns the user's warm-up, or one in proportion to the window."""
        if self._settings.traffic.warmup_s is not None:
            return float(self._settings.traffic.warmup_s)
        return round(min(max_s, window_s * self._warmup_share), 6)

    def _steady_window(self) -> Window:
        load = self._settings.traffic
        if not load.requests:
            duration_s = load.duration_s or self._default_window_s
            return Window(self._warmup_s(duration_s, _MAX_STEADY_WARMUP_S), duration_s)
        expected_s = load.requests / load.rate if load.rate else self._default_window_s
        return Window(self._warmup_s(expected_s, _MAX_STEADY_WARMUP_S), requests=load.requests)

    def _trace_window(self, trace: "Trace") -> Window:
        duration_s = self._settings.traffic.duration_s
        requests = self._settings.traffic.requests
        rows = min(requests or len(trace), len(trace))
        last_row_s = float(trace.times_s[rows - 1])
        warmup_s = self._warmup_s(min(duration_s or last_row_s, last_row_s), _MAX_CHANGING_WARMUP_S)
        if duration_s and duration_s <= trace.times_s[-1]:
            return Window(warmup_s, duration_s)
        if duration_s or (requests or 0) > len(trace):
            length = f"{counted(len(trace), 'row')} over {format_ms(trace.times_s[-1] * 1000)}"
            self.notes.append(f"The trace is shorter than was asked for; all of it is replayed: {length}.")
        return Window(warmup_s, requests=rows)

    def _add_stages(self) -> None:
        """Makes the rate follow the stages, with any bursts on top of them or of the steady rate."""
        load = self._settings.traffic
        stages = load.stages or []
        bursts: list[Burst] = []
        if load.burst:
            bursts, duration_s = place_bursts(load.burst, stages[-1].end_s if stages else load.duration_s)
            if not stages:
                assert load.rate is not None
                stages = [RateStage(0, duration_s, load.rate, load.rate)]
            stages = apply_bursts(stages, bursts)
        else:
            duration_s = stages[-1].end_s
        window = Window(self._warmup_s(duration_s, _MAX_CHANGING_WARMUP_S), duration_s)
        self.traffic = replace(self.traffic, stages=stages, bursts=bursts, window=window)

    def _add_bursts_to_trace(self, trace: "Trace") -> None:
        """Adds rows for the bursts. A single burst without a start goes where the trace is busiest."""
        window = self.traffic.window
        length_s = window.duration_s or float(trace.times_s[-1])
        specs = self._settings.traffic.burst
        if len(specs) == 1 and specs[0].start_s is None:
            spec = specs[0]
            latest_start_s = length_s - spec.length_s - 2 * max(AFTER_BURST_S, spec.length_s)
            if latest_start_s > BEFORE_BURST_S:
                specs = (spec._replace(start_s=trace.busiest_start_s(spec.length_s, BEFORE_BURST_S, latest_start_s)),)
        bursts, _ = place_bursts(specs, length_s or 1e-3)
        if sum(map(trace.extra_rows, bursts)) > _MAX_BURST_ROWS:
            raise InputError(f"bursts may add up to {_MAX_BURST_ROWS:,} requests to a trace")
        trace = trace.with_bursts(bursts, self.traffic.seed_of("arrivals"))
        if not window.duration_s:
            window = Window(window.warmup_s, requests=len(trace))
        self.traffic = replace(self.traffic, trace=trace, bursts=bursts, window=window)

    def _read_trace(self, path: Path) -> "Trace":
        """Reads a trace from a file, or from the folder of a stored run or of a gateway's records."""
        from trilemma.records.reading import find_gateway_runs
        from trilemma.workload.trace_files import read_run_as_trace, read_trace

        settings = self._settings
        is_runs_records = path.name == RECORDS_FILE and folder_containing(path.parent, MANIFEST_FILE)
        if folder_containing(path, MANIFEST_FILE) or is_runs_records or find_gateway_runs(path):
            trace = read_run_as_trace(path, settings.trace.speed)
        else:
            trace = read_trace(
                path,
                self._trace_layout(),
                settings.trace.speed,
                seed=settings.traffic.seed,
                duration_s=settings.traffic.duration_s,
            )
        self.notes += trace.notes
        self._check_settings_against(trace)
        return trace

    def _trace_layout(self) -> TraceLayout:
        """Returns how to read a trace. It may lack a column of lengths if the settings give those for every segment."""
        optional_roles = []
        if all(each.traffic.input_tokens or each.prompt_source for each in self.per_segment):
            optional_roles.append("input")
        if not self._generates or all(each.traffic.output_tokens or each.prompt_source for each in self.per_segment):
            optional_roles.append("output")
        settings = self._settings.trace
        return TraceLayout(
            columns=settings.columns or {},
            time_unit=settings.time_unit,
            rate_unit=settings.rate_unit,
            date_order=settings.date_order,
            decimal=settings.decimal,
            block_tokens=settings.block_tokens,
            optional=tuple(optional_roles),
        )

    def _check_settings_against(self, trace: "Trace") -> None:
        """Refuses or notes the settings that the trace's columns replace."""
        synthetic = [settings for settings in self.per_segment if not settings.prompt_source]
        for settings in synthetic:
            if trace.blocks and settings.traffic.shared_prefix:
                cause = "the trace has its own prefix sharing; remove it, or add --trace-columns blocks=none"
                raise settings.error(TrafficSettings.shared_prefix, cause)
        if trace.segment_names and any(settings.segment.share for settings in self.per_segment):
            self.notes.append("The trace says which segment each row is in, so the segments' shares are not used.")
        if trace.input_tokens is not None:
            self._note_unused_lengths(synthetic, TrafficSettings.input_tokens, "input")
        if trace.output_tokens is not None:
            self._note_unused_lengths(self.per_segment, TrafficSettings.output_tokens, "output")

    def _note_unused_lengths(self, per_segment: Sequence[S], setting: Setting, role: str) -> None:
        name = next((settings.display_name(setting) for settings in per_segment if settings.value(setting)), None)
        if name:
            self.notes.append(f"The trace's lengths are used, not {name}; --trace-columns {role}=none ignores them.")

    def _adopt_trace_segments(self, trace: "Trace") -> None:
        """Makes the trace's segments the run's. One that the settings do not declare has the run's settings."""
        declared = {str(settings.name).casefold(): settings for settings in self._settings.segments}
        in_trace = {name.casefold() for name in trace.segment_names}
        for key, settings in declared.items():
            if key not in in_trace:
                hint = suggestion(str(settings.name), trace.segment_names)
                raise InputError(f"no row of {trace.source} is in segment {settings.name}; {hint}")
        self.per_segment = [
            declared.get(name.casefold()) or self._undeclared_segment(name) for name in trace.segment_names
        ]
        trace.segment_names = [str(settings.name) for settings in self.per_segment]

    def _undeclared_segment(self, name: str) -> S:
        settings = self._settings.with_overrides(Overrides(name, Layer(scope=Scope.SEGMENT)))
        settings.validate()
        return settings

    def _build_segment(self, settings: S, share: float) -> Segment:
        shape = settings.traffic
        tokenizer = self._load_tokenizer(shape.tokenizer) if shape.tokenizer else None
        segment = Segment(
            name=settings.name,
            share=share,
            generates=self._generates,
            input_tokens=shape.input_tokens,
            output_tokens=shape.output_tokens,
            batch_size=shape.batch_size,
            shared_prefix=shape.shared_prefix or 0.0,
            prompts=self._read_prompts(settings, tokenizer),
            shuffle=shape.shuffle,
            salt_prompts=shape.salt_prompts,
            tokenizer=tokenizer,
            turns=settings.tasks.turns,
            think_time=settings.tasks.think_time,
            calls=settings.tasks.calls,
            tool_time=settings.tasks.tool_time,
            tool_tokens=settings.tasks.tool_tokens,
        )
        _check_segment(segment, settings)
        if segment.prompts and segment.prompts.has_conversations and not segment.turns:
            source = segment.prompts.source
            self.notes.append(f"{source}: only each conversation's first turn is sent; see --turns all.")
        return segment

    def _read_prompts(self, settings: S, tokenizer: Tokenizer | None) -> PromptSet | None:
        """Returns a segment's prompts, if it has any. Segments that share a file read it once."""
        source = settings.prompt_source
        if source is None:
            return None
        column = settings.traffic.prompt_column
        is_golden = settings.golden.file is not None
        key = (source if isinstance(source, Path) else id(source), column, tokenizer, is_golden)
        if key not in self._prompt_sets:
            count_tokens = tokenizer.count if tokenizer else estimate_tokens
            self._prompt_sets[key] = read_prompts(source, count_tokens, column, golden=is_golden)
            self.notes += self._prompt_sets[key].notes
        return self._prompt_sets[key]


def _check_segment(segment: Segment, settings: WorkloadSettings) -> None:
    """Raises InputError if a segment's settings do not go together, or do not suit its prompts."""

    def first_in_use(*candidates: Setting) -> str | None:
        return next((settings.display_name(setting) for setting in candidates if settings.value(setting)), None)

    shape = TrafficSettings
    prompts = segment.prompts
    task_flag = first_in_use(TaskSettings.turns, TaskSettings.calls)

    altering_flag = task_flag or first_in_use(shape.batch_size, shape.input_tokens)
    if prompts and prompts.is_golden and (altering_flag or not segment.generates):
        golden_flag = settings.display_name(GoldenSetSettings.file)
        obstacle = altering_flag or "this API"
        raise InputError(f"{golden_flag} needs one answer to each whole prompt, which {obstacle} rules out")

    conflicting_flag = task_flag or first_in_use(shape.shared_prefix)
    if segment.batch_size and conflicting_flag:
        batch_flag = settings.display_name(shape.batch_size)
        raise InputError(f"{batch_flag} and {conflicting_flag} exclude each other; remove one")
    lengths = segment.input_tokens or DEFAULT_INPUT_TOKENS
    tokens_per_text = 1 if prompts and not segment.input_tokens else lengths.mean or lengths.high
    if (segment.batch_size or 1) * tokens_per_text > MAX_TOKENS:
        raise settings.error(shape.batch_size, f"a request may hold up to {MAX_TOKENS:,} tokens in all")

    if task_flag and (settings.trace.file or not segment.generates):
        raise InputError(
            f"{task_flag} needs a model that answers, and a load that is not a trace, whose rows are calls"
        )
    if prompts and segment.input_tokens and not segment.tokenizer:
        length_flag = settings.display_name(shape.input_tokens)
        raise InputError(f"{length_flag} can cut your prompts to a length only with --tokenizer; add it")
    turns = segment.turns
    if turns and not turns.low and not (prompts and prompts.has_conversations):
        raise settings.error(TaskSettings.turns, "all needs --prompts with recorded conversations, such as ShareGPT's")
    if turns and turns.low and turns.high * sum(segment.calls or (1,)) > _MAX_CALLS_PER_TASK:
        raise InputError(f"{task_flag}: a task may have up to {_MAX_CALLS_PER_TASK:,} calls")

    editing_flag = task_flag or first_in_use(
        shape.input_tokens, shape.shared_prefix, shape.salt_prompts, shape.batch_size
    )
    if prompts and editing_flag:
        for prompt in prompts.prompts:
            if not prompt.has_messages:
                cause = f"{editing_flag} needs a prompt or messages, and this row is in another form"
                raise prompts.error(prompt.line, cause)


def _normalize_shares(per_segment: Sequence[WorkloadSettings]) -> list[float]:
    """Returns shares that add up to 1. Segments without a percentage split the rest, and bare numbers are weights."""
    stated = [settings.segment.share for settings in per_segment if settings.segment.share]
    total = sum(share.value for share in stated)
    unstated_count = len(per_segment) - len(stated)
    if not unstated_count and not any(share.is_percentage for share in stated):
        return [share.value / total for share in stated]
    if not all(share.is_percentage for share in stated):
        raise InputError("write every segment's share with %, or give each a weight")

    problem = f"the segments' shares add up to {format_share(total)}"
    if unstated_count and total > 0.999:
        raise InputError(f"{problem}, which leaves nothing for those without one; make them 100% in all")
    if not unstated_count and abs(total - 1) > 0.0101:  # three times 33% is allowed
        raise InputError(f"{problem}; make them 100% in all")
    shares = [
        settings.segment.share.value if settings.segment.share else (1 - total) / unstated_count
        for settings in per_segment
    ]
    return [share / sum(shares) for share in shares]


def _digest_expectations(rows: list[dict[str, Any]]) -> str:
    """Returns a hash of a golden set without its prompts, so that variants which only reword them can be compared."""
    expectations = []
    for row in rows:
        cells = {str(name): value for name, value in row.items() if normalize_name(str(name)) not in _PROMPT_KEYS}
        expectations.append(cells)
    return hashlib.sha256(json.dumps(expectations, default=str).encode()).hexdigest()[:16]


def _tidy_number(value: float | None) -> float | None:
    """Returns a whole number as an int, and any other without the noise of floating point."""
    if value is None:
        return None
    return int(value) if value == int(value) else float(f"{value:.10g}")
