"""From settings to traffic. This is where the user's files are read."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trilemma.analysis.targets import check_segments
from trilemma.analysis.verdict import DEFAULT_WINDOW_S, WARMUP_SHARE
from trilemma.errors import InputError, suggestion
from trilemma.files.tables import normalize_name
from trilemma.jobs.settings import Settings
from trilemma.records.manifest import Burst, RateStage, Window
from trilemma.records.storage import MANIFEST_FILE, RECORDS_FILE, folder_containing
from trilemma.units import counted, format_ms, format_share
from trilemma.workload.distributions import AFTER_BURST_S, BEFORE_BURST_S, MAX_TOKENS, apply_bursts, place_bursts
from trilemma.workload.prompt_files import NESTED_KEYS, TEXT_KEYS, PromptSet, read_prompts
from trilemma.workload.requests import Tokenizer, estimate_tokens
from trilemma.workload.trace_layout import TraceLayout
from trilemma.workload.traffic import DEFAULT_INPUT_TOKENS, Segment, Traffic

if TYPE_CHECKING:
    from trilemma.workload.trace import Trace

_USUAL_WARMUP_S = 10.0
_LONGEST_WARMUP_S = 120.0
MOST_CALLS_IN_A_TASK, MOST_ADDED_ROWS = 10_000, 5_000_000


class Workload:
    """`parts` are the settings of each of the traffic's segments. `notes` say what was left out or assumed."""

    def __init__(self, settings: Settings, *, generates: bool = True) -> None:
        self.notes: list[str] = []
        self._settings, self._generates = settings, generates
        self._tokenizer, self._prompt_sets = cache(Tokenizer), dict[Any, PromptSet]()
        self.parts = settings.segments or [settings]
        trace = self._read_trace() if settings["trace"] else None
        shares = self._shares_in(trace) if trace and trace.segment_names else _shares(self.parts)
        segments = [self._segment(part, share) for part, share in zip(self.parts, shares, strict=True)]
        self.notes += [
            f"{flag} has no effect, since each segment has its own." for flag in settings.overruled_by(self.parts)
        ]
        self.traffic = Traffic(
            rate=settings["rate"],
            arrival=settings["arrival"],
            trace=trace,
            concurrency=None if settings["rate"] or settings["stages"] or trace else settings["concurrency"] or 1,
            max_in_flight=settings["max_in_flight"],
            window=self._window_of(trace) if trace else self._steady_window(),
            segments=segments,
            seed=settings["seed"],
        )
        try:
            if trace and settings["burst"]:
                self._add_bursts(trace)
            elif settings["stages"] or settings["burst"]:
                self._give_shape()
        except InputError as error:
            raise InputError(f"{settings.place('burst')}: {error}") from None
        tenants = [part["tenant"] for part in self.parts if part["tenant"]]
        check_segments(settings["targets"], [part.name for part in self.parts if part.name], tenants)

    def describe(self) -> dict[str, Any]:
        traffic, window, trace = self.traffic, self.traffic.window, self.traffic.trace
        return {
            "rate": traffic.rate and _plain(traffic.rate),
            "arrival": str(traffic.arrival) if traffic.rate or traffic.stages else None,
            "concurrency": traffic.concurrency,
            "max_in_flight": traffic.max_in_flight,
            "warmup_s": _plain(window.warmup_s),
            "duration_s": window.duration_s and _plain(window.duration_s),
            "requests": window.requests,
            **({"budget_s": _plain(traffic.budget_s)} if traffic.budget_s else {}),
            "seed": traffic.seed,
            **(
                {"trace": Path(trace.source).name, "trace_digest": trace.digest, "speed": _plain(trace.speed)}
                if trace
                else {}
            ),
            **({"trace_of_rates": True} if trace and trace.from_rates else {}),
            **({} if traffic.segments[0].name else self.describe_segment(0)),
        }

    def describe_segment(self, number: int) -> dict[str, Any]:
        segment, trace = self.traffic.segments[number], self.traffic.trace
        prompts, tasks = segment.prompts, segment.has_tasks
        given = "trace" if trace and trace.input_tokens is not None else segment.input_tokens or DEFAULT_INPUT_TOKENS
        made = "trace" if trace and trace.output_tokens is not None else segment.output_tokens or segment.usual_output
        optional = {
            "share": segment.name and round(segment.share, 6),
            "prompts": prompts and Path(prompts.source).name,
            "prompts_digest": prompts and prompts.digest,
            "golden_cases": prompts and prompts.is_golden and len(prompts.prompts),
            "golden_digest": prompts and prompts.is_golden and _digest(prompts.rows),
            "tenant": self.parts[number]["tenant"],
            "prompts_have_media": prompts and any(prompt.has_media for prompt in prompts.prompts),
            **{
                key: getattr(segment, key)
                for key in ("shuffle", "salt_prompts", "shared_prefix", "batch_size", "calls")
            },
            "tokenizer": segment.tokenizer and segment.tokenizer.name,
            "turns": segment.turns and (str(segment.turns) if segment.turns.low else "all"),
            **{key: tasks and str(getattr(segment, key)) for key in ("think_time", "tool_time", "tool_tokens")},
        }
        return {
            "input_tokens": "prompts" if prompts and not segment.input_tokens else str(given),
            "output_tokens": str(made) if self._generates else None,
        } | {key: value for key, value in optional.items() if value}

    def _give_shape(self) -> None:
        settings, traffic = self._settings, self.traffic
        stages, bursts = settings["stages"], list[Burst]()
        duration_s = stages[-1].end_s if stages else settings["duration"]
        if settings["burst"]:
            bursts, duration_s = place_bursts(settings["burst"], duration_s)
            stages = apply_bursts(stages or [RateStage(0, duration_s, settings["rate"], settings["rate"])], bursts)
        window = Window(self._warmup_s(duration_s, _USUAL_WARMUP_S), duration_s)
        self.traffic = replace(traffic, stages=stages, bursts=bursts, window=window)

    def _add_bursts(self, trace: "Trace") -> None:
        """A single one without a start goes where the trace is busiest."""
        traffic, asked = self.traffic, list(self._settings["burst"])
        length_s = traffic.window.duration_s or float(trace.times_s[-1])
        last_s = length_s - asked[0].length_s - 2 * max(AFTER_BURST_S, asked[0].length_s)
        if len(asked) == 1 and asked[0].start_s is None and last_s > BEFORE_BURST_S:
            asked[0] = asked[0]._replace(start_s=trace.busiest(asked[0].length_s, BEFORE_BURST_S, last_s))
        bursts, _ = place_bursts(asked, length_s or 1e-3)
        if sum(map(trace.extra_rows, bursts)) > MOST_ADDED_ROWS:
            raise InputError(f"bursts may add up to {MOST_ADDED_ROWS:,} requests to a trace")
        trace = trace.with_bursts(bursts, traffic.seed_of("arrivals"))
        window = traffic.window if traffic.window.duration_s else Window(traffic.window.warmup_s, None, len(trace))
        self.traffic = replace(traffic, trace=trace, bursts=bursts, window=window)

    def _read_trace(self) -> "Trace":
        from trilemma.records.gateway_runs import find_gateway_runs
        from trilemma.workload.trace_files import read_run_as_trace, read_trace

        settings, parts = self._settings, self.parts
        stand_ins = {
            "input": all(part["input_tokens"] or part["prompts"] for part in parts),
            "output": all(part["output_tokens"] or part["prompts"] for part in parts) or not self._generates,
        }
        layout = TraceLayout(
            columns=settings["trace_columns"] or {},
            time_unit=settings["trace_time_unit"],
            rate_unit=settings["trace_rate_unit"],
            date_order=settings["date_order"],
            decimal=settings["decimal"],
            block_tokens=settings["trace_block_tokens"],
            optional=tuple(role for role, given in stand_ins.items() if given),
        )
        path, speed = settings["trace"], settings["speed"]
        is_run = (
            folder_containing(path, MANIFEST_FILE)
            or (path.name == RECORDS_FILE and folder_containing(path.parent, MANIFEST_FILE))
            or find_gateway_runs(path)
        )
        if is_run:
            trace = read_run_as_trace(path, speed)
        else:
            trace = read_trace(path, layout, speed, seed=settings["seed"], duration_s=settings["duration"])
        self.notes += trace.notes
        if trace.blocks and (own := next((p for p in parts if p["shared_prefix"] and not p["prompts"]), None)):
            fix = "remove it, or add --trace-columns blocks=none"
            raise InputError(f"{own.place('shared_prefix')}: the trace has its own prefix sharing; {fix}")
        if trace.segment_names and any(part["share"] for part in parts):
            self.notes.append("The trace says which segment each row is in, so the segments' shares are not used.")
        for role in stand_ins:
            overridden = next(
                (part for part in parts if part[f"{role}_tokens"] and not (role == "input" and part["prompts"])), None
            )
            if overridden and getattr(trace, f"{role}_tokens") is not None:
                place = overridden.place(f"{role}_tokens")
                self.notes.append(
                    f"The trace's lengths are used, not {place}; --trace-columns {role}=none ignores them."
                )
        return trace

    def _warmup_s(self, window_s: float, longest_s: float) -> float:
        """The user's, or one in proportion to the window. A load that changes warms up on its opening, so briefly."""
        if self._settings.is_given("warmup"):
            return float(self._settings["warmup"])
        return round(min(longest_s, window_s * WARMUP_SHARE), 6)

    def _steady_window(self) -> Window:
        settings = self._settings
        if not settings["requests"]:
            duration_s = settings["duration"] or DEFAULT_WINDOW_S
            return Window(self._warmup_s(duration_s, _LONGEST_WARMUP_S), duration_s)
        expected_s = settings["requests"] / settings["rate"] if settings["rate"] else DEFAULT_WINDOW_S
        return Window(self._warmup_s(expected_s, _LONGEST_WARMUP_S), None, settings["requests"])

    def _window_of(self, trace: "Trace") -> Window:
        duration_s = self._settings["duration"]
        requests = self._settings["requests"]
        last_s = float(trace.times_s[min(requests or len(trace), len(trace)) - 1])
        warmup_s = self._warmup_s(min(duration_s or last_s, last_s), _USUAL_WARMUP_S)
        if duration_s and duration_s <= trace.times_s[-1]:
            return Window(warmup_s, duration_s)
        if duration_s or (requests or 0) > len(trace):
            length = f"{counted(len(trace), 'row')} over {format_ms(trace.times_s[-1] * 1000)}"
            self.notes.append(f"The trace is shorter than was asked for; all of it is replayed: {length}.")
        return Window(warmup_s, None, min(requests or len(trace), len(trace)))

    def _shares_in(self, trace: "Trace") -> list[float]:
        """Its column names each row's segment. One that the settings lack is made up of the run's."""
        declared = {str(part.name).casefold(): part for part in self._settings.segments}
        named = {name.casefold() for name in trace.segment_names}
        if unused := next((part.name for key, part in declared.items() if key not in named), None):
            raise InputError(
                f"no row of {trace.source} is in segment {unused}; {suggestion(unused, trace.segment_names)}"
            )
        self.parts = [
            declared.get(name.casefold()) or self._settings.for_segment(name, {}) for name in trace.segment_names
        ]
        trace.segment_names = [str(part.name) for part in self.parts]
        return trace.shares()

    def _segment(self, settings: Settings, share: float) -> Segment:
        tokenizer = self._tokenizer(settings["tokenizer"]) if settings["tokenizer"] else None
        keys = (
            "input_tokens",
            "output_tokens",
            "batch_size",
            "shuffle",
            "salt_prompts",
            "turns",
            "think_time",
            "calls",
        )
        segment = Segment(
            name=settings.name,
            share=share,
            generates=self._generates,
            shared_prefix=settings["shared_prefix"] or 0.0,
            prompts=self._prompts(settings, tokenizer) if settings["prompts"] is not None else None,
            tokenizer=tokenizer,
            **{key: settings[key] for key in (*keys, "tool_time", "tool_tokens")},
        )
        _check(segment, settings)
        if segment.prompts and segment.prompts.has_conversations and not segment.turns:
            self.notes.append(
                f"{segment.prompts.source}: only each conversation's first turn is sent; see --turns all."
            )
        return segment

    def _prompts(self, settings: Settings, tokenizer: Tokenizer | None) -> PromptSet:
        source, column, golden = settings["prompts"], settings["prompt_column"], settings["golden"] is not None
        key = (source if isinstance(source, Path) else id(source), column, tokenizer, golden)
        if key not in self._prompt_sets:
            count = tokenizer.count if tokenizer else estimate_tokens
            self._prompt_sets[key] = read_prompts(source, count, column, golden=golden)
            self.notes += self._prompt_sets[key].notes
        return self._prompt_sets[key]


def _check(segment: Segment, settings: Settings) -> None:
    place, prompts = settings.place, segment.prompts
    task = next((place(key) for key in ("turns", "calls") if settings[key]), None)
    altered = task or next((place(key) for key in ("batch_size", "input_tokens") if settings[key]), None)
    if prompts and prompts.is_golden and (altered or not segment.generates):
        raise InputError(
            f"{place('golden')} needs one answer to each whole prompt, which {altered or 'this API'} rules out"
        )
    if segment.batch_size and (other := task or (segment.shared_prefix and place("shared_prefix"))):
        raise InputError(f"{place('batch_size')} and {other} exclude each other; remove one")
    lengths = segment.input_tokens or DEFAULT_INPUT_TOKENS
    if (segment.batch_size or 1) * (
        1 if prompts and not segment.input_tokens else lengths.centre or lengths.high
    ) > MAX_TOKENS:
        raise InputError(f"{place('batch_size')}: a request may hold up to {MAX_TOKENS:,} tokens in all")
    if task and (settings["trace"] or not segment.generates):
        raise InputError(f"{task} needs a model that answers, and a load that is not a trace, whose rows are calls")
    if prompts and segment.input_tokens and not segment.tokenizer:
        raise InputError(f"{place('input_tokens')} can cut your prompts to a length only with --tokenizer; add it")
    if segment.turns and not segment.turns.low and not (prompts and prompts.has_conversations):
        raise InputError(f"{place('turns')}: all needs --prompts with recorded conversations, such as ShareGPT's")
    if segment.turns and segment.turns.low and segment.turns.high * sum(segment.calls or (1,)) > MOST_CALLS_IN_A_TASK:
        raise InputError(f"{task}: a task may have up to {MOST_CALLS_IN_A_TASK:,} calls")
    changed = task or next(
        (place(key) for key in ("input_tokens", "shared_prefix", "salt_prompts", "batch_size") if settings[key]), None
    )
    if prompts and changed and (opaque := next((p for p in prompts.prompts if not p.has_messages), None)):
        raise prompts.error(opaque.line, f"{changed} needs a prompt or messages, and this row is in another form")


def _shares(parts: list[Settings]) -> list[float]:
    """Percentages add up to 100, and those left out split the rest. Bare numbers are weights."""
    given = [part["share"] for part in parts if part["share"]]
    total, left_out = sum(share.value for share in given), len(parts) - len(given)
    if given and not any(share.is_percentage for share in given) and not left_out:
        return [share.value / total for share in given]
    if not all(share.is_percentage for share in given):
        raise InputError("write every segment's share with %, or give each a weight")
    if total > 0.999 if left_out else abs(total - 1) > 0.0101:
        rest = ", which leaves nothing for those without one" * bool(left_out)
        raise InputError(f"the segments' shares add up to {format_share(total)}{rest}; make them 100% in all")
    shares = [part["share"].value if part["share"] else (1 - total) / left_out for part in parts]
    return [share / sum(shares) for share in shares]


def _digest(rows: list[dict[str, Any]]) -> str:
    """Of what the cases expect, so that variants which only word their prompts differently can be compared."""
    asked = (*TEXT_KEYS, *NESTED_KEYS, "system", "systemprompt", "instructions")
    expected = [
        {str(name): value for name, value in row.items() if normalize_name(str(name)) not in asked} for row in rows
    ]
    return hashlib.sha256(json.dumps(expected, default=str).encode()).hexdigest()[:16]


def _plain(value: float) -> float:
    return int(value) if value == int(value) else float(f"{value:.10g}")
