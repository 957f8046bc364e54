"""From a sweep's settings to its aim, and from each of its steps to a run's plan."""

from dataclasses import replace
from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.jobs.plan import Plan
from trilemma.jobs.settings import Settings
from trilemma.plan.stages import Step
from trilemma.plan.sweep_aim import LONGEST_DEFAULT_S, Aim
from trilemma.plan.sweep_result import is_searched
from trilemma.records.sweeps import Kind, SweepFile
from trilemma.report.sweep import SweepForecast
from trilemma.version import __version__
from trilemma.workload.lengths import Lengths
from trilemma.workload.mean_lengths import mean_lengths
from trilemma.workload.segments import Segment

_CONCURRENCY_A_REPLICA = 1024
_MAY_CHANGE = (
    *("rate", "warmup_s", "duration_s", "requests", "concurrency", "max_in_flight", "max_spend_usd"),
    *("metrics", "gpus", "api_key_env", "headers", "proxy", "timeout_s"),
)


def sweep_settings(settings: Settings) -> Settings:
    """A sweep chooses its own loads, so its plan is made at any rate."""
    return settings.changed(rate=1.0)


class SweepPlan:
    def __init__(self, settings: Settings, *, discover: bool, function: bool = False, for_a_twin: bool = False) -> None:
        self.settings, self._searched = settings, [target for target in settings["targets"] if is_searched(target)]
        self.plan = plan = Plan(settings, discover=discover, function=function)
        plan.traffic = replace(plan.traffic, segments=list(map(self._salted, plan.parts, plan.traffic.segments)))
        plan.workload.traffic = plan.traffic
        self.forecast = plan.with_traffic(plan.traffic, settings.changed(targets=self._searched), asks=False).forecast()
        if discover and (stuck := next((need for need in self.forecast.targets if need.obstacle), None)):
            raise InputError(f"no rate could ever meet {stuck.target}: {stuck.obstacle}")
        if discover and settings["max_spend"] and self.forecast.per_request_usd is None:
            raise InputError("--max-spend needs a price, and none is known; give --price-input and --price-output")
        if for_a_twin and len(set(plan.models)) > 1:
            raise InputError("--twin: the segments use different models, and a twin is of one; sweep each by itself")
        first, replicas = plan.traffic.segments[0], settings["replicas"] or 1
        self.budget_s: float | None = settings["budget"] if settings.is_given("budget") else None
        lengths = mean_lengths(plan.traffic)
        # A function's thread cannot be stopped, and a provider may bill all of a reply that was given up.
        can_hang_up = plan.endpoint is not None and plan.endpoint.stream and not settings["max_spend"]
        self.aim = Aim(
            budget_s=self.budget_s or LONGEST_DEFAULT_S,
            targets=self._searched,
            lengths=lengths,
            may_cut=can_hang_up and lengths is not None and lengths.output_tokens > 1,
            replicas=replicas,
            max_concurrency=settings["max_concurrency"] or _CONCURRENCY_A_REPLICA * replicas,
            fewest=(self.forecast.for_verdict and self.forecast.for_verdict.requests) or len(self._searched),
            batches=first.name is None and bool(first.batch_size or not first.generates),
            fit_lengths=self._lengths() if for_a_twin else None,
            prefixes=first.generates and not first.batch_size,
        )

    def describe(self) -> dict[str, Any]:
        """What must stay the same for stages to belong together."""
        plan = self.plan
        described = {key: value for key, value in plan.describe().items() if key not in _MAY_CHANGE}
        segments = {
            entry.name: {key: value for key, value in entry.settings.items() if key not in _MAY_CHANGE}
            for entry in plan.segment_entries()
        }
        return dict(msgspec.json.decode(msgspec.json.encode(described | ({"segments": segments} if segments else {}))))

    def new_file(self) -> SweepFile:
        """Of a sweep that has no stages yet."""
        settings = self.settings
        return SweepFile(
            trilemma_version=__version__,
            settings=self.describe(),
            replicas=self.aim.replicas,
            max_concurrency=self.aim.max_concurrency,
            targets=[target.full_text for target in settings["targets"]],
            declared=[figure.text for figure in settings["declared"]],
            margin=settings["margin"],
            lengths=self.aim.lengths,
            budget_s=self.aim.budget_s,
        )

    def dry_run(self) -> SweepForecast:
        own = self.forecast
        limit, each = self.settings["max_spend"], own.per_request_usd
        return SweepForecast(
            budget_s=self.aim.budget_s,
            budget_is_given=self.budget_s is not None,
            replicas=self.aim.replicas,
            max_concurrency=self.aim.max_concurrency,
            batches=self.aim.batches,
            fit_lengths=self.aim.fit_lengths,
            per_request_usd=each,
            prices=own.prices,
            max_spend_usd=limit,
            most_requests=int(limit / each) if limit and each else None,
            for_verdict=own.for_verdict,
            targets=own.targets,
        )

    def for_step(self, step: Step, number: int, max_spend: float | None) -> Plan:
        """Closed loops share their lengths, so that they compare. Open ones each have their own luck."""
        traffic, timed = self.plan.traffic, step.kind is Kind.LATENCY
        segments = [replace(own, batch_size=step.batch_size or own.batch_size) for own in traffic.segments]
        if step.lengths:
            first, (given, made) = segments[0], (_around(n, 0.1 if step.shared_prefix else 0.4) for n in step.lengths)
            kept = {name: getattr(first, name) for name in ("name", "generates", "batch_size", "tokenizer")}
            segments = [Segment(input_tokens=given, output_tokens=made, shared_prefix=step.shared_prefix, **kept)]
        traffic = replace(traffic, rate=step.rate, concurrency=step.concurrency, window=step.window)
        traffic = replace(traffic, segments=segments, seed=traffic.seed + number * timed)
        return self.plan.with_traffic(
            traffic, self.settings.changed(targets=self._searched * timed, max_spend=max_spend)
        )

    def _salted(self, settings: Settings, segment: Segment) -> Segment:
        """Every stage sends the same prompts, which a cache would otherwise answer from the second stage on."""
        if segment.prompts is None or settings.is_given("salt_prompts"):
            return segment
        if not all(prompt.has_messages for prompt in segment.prompts.prompts):
            self.plan.notes.append(f"{segment.prompts.source} cannot be salted, so a cache may answer later stages.")
            return segment
        return replace(segment, salt_prompts=True)

    def _lengths(self) -> tuple[int, int]:
        sizes = [
            (given / (own.batch_size or 1), made) for own in self.plan.traffic.sample for given, made in own.sizes()
        ]
        given, made = (round(sum(column) / len(sizes)) for column in zip(*sizes, strict=True))
        return given, made


def _around(length: int, share: float) -> Lengths:
    """Equal lengths would end together, and a closed loop would go in waves."""
    return Lengths(max(1, round(length * (1 - share))), max(1, round(length * (1 + share))))
