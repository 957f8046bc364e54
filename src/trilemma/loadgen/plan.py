"""Plans a run: all that it needs and that can be checked without sending load, and a forecast of what it will send."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from trilemma.analysis.overrides import is_provider_url, select_costs, select_prices
from trilemma.analysis.settings import AnalysisSettings, SloSettings
from trilemma.analysis.targets import Target, check_segments, select_targets
from trilemma.analysis.verdict import (
    DEFAULT_TIME_BUDGET_S,
    DEFAULT_WINDOW_S,
    WARMUP_SHARE,
    max_warmup_s,
    min_requests_to_pass,
    why_unmeasurable,
)
from trilemma.config.schema import Setting, all_fields, get_field, select_fields
from trilemma.config.values import Scope
from trilemma.errors import InputError
from trilemma.loadgen.coordinator import WorkerConfig
from trilemma.loadgen.endpoint import Endpoint
from trilemma.loadgen.engine_info import fetch_server_info
from trilemma.loadgen.messages import WorkerSetup
from trilemma.loadgen.settings import (
    EndpointSettings,
    ExecutionSettings,
    RunSettings,
    RunTracingSettings,
    TemplateSettings,
)
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import SegmentEntry, Window
from trilemma.units import counted, format_usd
from trilemma.workload.builder import Workload
from trilemma.workload.settings import GoldenSetSettings, TraceSettings, TrafficSettings
from trilemma.workload.traffic import Segment, Traffic

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

S = TypeVar("S", bound=AnalysisSettings)
# A function to measure, and the loop that it awaits on.
FunctionAndLoop = tuple[Callable[..., Any], "AbstractEventLoop"]

_HTTP_ONLY_SETTINGS = select_fields(
    EndpointSettings,
    TemplateSettings,
    RunTracingSettings,
    ExecutionSettings.workers,
    ExecutionSettings.ray,
    ExecutionSettings.timestamps,
    without=[EndpointSettings.model, EndpointSettings.timeout_s],
)


class RunPlan:
    """A run's traffic, endpoint, models and prices. `per_segment` holds each segment's settings.

    Without `discover` it contacts nobody, and a model that was not named stays unknown. With `function`, a Python
    function is measured, and there is no endpoint.
    """

    def __init__(self, settings: RunSettings, *, discover: bool, function: bool = False) -> None:
        if function:
            _refuse_http_settings(settings)
        self.settings = settings
        self.endpoint = None if function else Endpoint(settings)
        self._generates = self.endpoint is None or self.endpoint.api != "embeddings"
        self.workload = build_workload(settings, generates=self._generates)
        self.per_segment = self.workload.per_segment
        self.notes = self.workload.notes
        self.models = [
            self._named_model(segment_settings, segment)
            for segment_settings, segment in zip(self.per_segment, self.traffic.segments, strict=True)
        ]
        if self.endpoint:
            for segment_settings, segment, model in zip(
                self.per_segment, self.traffic.segments, self.models, strict=True
            ):
                self.endpoint.check_segment(segment, segment_settings, model)
            self._raise_output_limits(self.endpoint.min_output_tokens(ask_server=discover))

        self.prices = self._find_prices()  # before the server is asked, so that a mistake in them fails first
        if discover and self.endpoint and self.endpoint.needs_model and None in self.models:
            listed_model = self.endpoint.discover_model()
            self.models = [model or listed_model for model in self.models]
            self.prices = self._find_prices()
        url = self.endpoint.url if self.endpoint else None
        first_prices = msgspec.to_builtins(next(iter(self.prices.values())))
        self.costs = select_costs(settings, from_a_provider=is_provider_url(url, first_prices))

    @property
    def traffic(self) -> Traffic:
        """The load to send."""
        return self.workload.traffic

    @traffic.setter
    def traffic(self, traffic: Traffic) -> None:
        """Replaces the load."""
        self.workload.traffic = traffic

    @cached_property
    def facts(self) -> dict[str, str]:
        """What the server tells about itself, for the disclosure."""
        return fetch_server_info(self.settings, self.endpoint, self.models).facts

    def choose_length(self) -> None:
        """Sets the window of a run that stands alone. It sizes itself if it has targets and no fixed length."""
        traffic = self.traffic
        warmup_s = self.settings.traffic.warmup_s
        requests = traffic.window.requests
        budget_s = find_time_budget(self.settings)
        if budget_s:
            if warmup_s is None:
                warmup_s = max_warmup_s(budget_s)
            if warmup_s >= budget_s:
                flag = self.settings.display_name(TrafficSettings.warmup_s)
                raise InputError(f"{flag} leaves nothing of a budget of {budget_s:g} s; raise --budget")
            # This is the latest window that it can have. The run moves both of its ends earlier as it goes.
            self.traffic = replace(traffic, window=Window(warmup_s, budget_s - warmup_s), budget_s=budget_s)
        elif warmup_s is None and traffic.concurrency and requests:
            # A closed loop of a number of requests has no known duration, so its warm-up is a number too. That is at
            # least one for each client, so that the window does not open with all of them starting at once.
            count = max(math.ceil(requests * WARMUP_SHARE), min(traffic.concurrency, requests))
            self.traffic = replace(traffic, window=Window(requests=requests, warmup_requests=count))

    def with_traffic(self, traffic: Traffic, settings: RunSettings, *, ask_server: bool = True) -> "RunPlan":
        """Returns a plan for another load on the same server, without reading any file or asking the server again.

        The traffic may keep only the first of the segments. Without `ask_server`, it is not asked a first time.
        """
        segment_count = len(traffic.segments)
        plan = copy.copy(self)
        plan.facts = self.facts if ask_server else {}
        plan.settings = settings
        plan.workload = copy.copy(self.workload)
        plan.traffic = traffic
        plan.notes = list(self.notes)
        plan.per_segment = self.per_segment[:segment_count]
        plan.models = self.models[:segment_count]
        plan.prices = {
            segment_settings.name: self.prices[segment_settings.name] for segment_settings in plan.per_segment
        }
        return plan

    def build_worker_config(self, salt: str, function: FunctionAndLoop | None) -> tuple[WorkerConfig, dict[str, str]]:
        """Returns how to start the workers, and what the manifest should say about the server or function they call."""
        traffic = self.traffic
        vocabularies = [set(segment.tokenizer.words) for segment in traffic.segments if segment.tokenizer]
        setup = WorkerSetup(
            calls=None,
            window=traffic.window,
            timeout_s=self.settings.endpoint.timeout_s,
            segments=[segment.name for segment in traffic.segments],
            prompt_seed=traffic.seed_of("prompts"),
            salt=salt,
            keeps_text=self.settings.run.keep_text,
            words=sorted(set.intersection(*vocabularies)) if vocabularies else None,
        )
        endpoint = self.endpoint
        if endpoint is None:
            assert function is not None
            return self._configure_function_worker(setup, *function)
        setup.calls = endpoint.build_call_config(self.per_segment, self.models)
        _, dialect = setup.calls.destinations[0]
        setup.sends_history = dialect.sends_history
        config = WorkerConfig(setup, workers=self.settings.run.workers, get_credentials=endpoint.get_cloud_credentials)
        return config, {"address": endpoint.route.address[0]}

    def forecast(self) -> "RunForecast":
        """Returns what the run would send and cost, and what each target needs for a verdict."""
        settings = self.settings
        forecast = forecast_run(
            self.traffic,
            settings.slo.targets,
            self.prices,
            settings.run.max_spend,
            streamed=self.endpoint is None or self.endpoint.stream,
            probes=settings.watch.cold_starts or 0,
            hosted=self.costs is not None and self.costs.pay_for == "replicas",
        )
        declared = {declaration.figure for declaration in settings.slo.declared}
        forecast.targets = [
            need for need in forecast.targets if not (need.obstacle and Target.parse(need.target).figure in declared)
        ]
        forecast.traffic = self.workload.describe()
        forecast.segments = {
            segment_settings.name: self.workload.describe_segment(number)
            for number, segment_settings in enumerate(self.per_segment)
            if segment_settings.name
        }
        return forecast

    def describe(self) -> dict[str, Any]:
        """Returns the run's settings, as its manifest stores them."""
        settings = self.settings
        description = self._describe_subject(settings, self.models[0])
        if len(set(self.models)) > 1:
            description["model"] = None
        description |= self.workload.describe()
        description["timeout_s"] = settings.endpoint.timeout_s
        description["max_spend_usd"] = settings.run.max_spend
        watch = settings.watch
        optional = {
            "metrics": str(watch.metrics) if watch.metrics else None,
            "gpus": watch.gpus,
            "cold_starts": watch.cold_starts,
            "idle_s": watch.idle_s,
        }
        return description | {key: value for key, value in optional.items() if value}

    def segment_entries(self) -> list[SegmentEntry]:
        """Returns each named segment's settings and prices, as the manifest stores them."""
        return [
            SegmentEntry(
                name=settings.name,
                raw_settings=self._describe_subject(settings, model) | self.workload.describe_segment(number),
                prices=msgspec.to_builtins(self.prices[settings.name]),
            )
            for number, (settings, model) in enumerate(zip(self.per_segment, self.models, strict=True))
            if settings.name
        ]

    def _describe_subject(self, settings: RunSettings, model: str | None) -> dict[str, Any]:
        if self.endpoint is None:
            return {"model": model, "sends_length": False}
        return self.endpoint.describe(settings, model)

    def _named_model(self, settings: RunSettings, segment: Segment) -> str | None:
        """Returns the model that a setting names, or else the URL, or else the rows of the prompts."""
        model = settings.endpoint.model
        if model is None and self.endpoint:
            model = self.endpoint.address.model
        if segment.prompts is None:
            return model
        other_models = sorted(name for name in segment.prompts.models if name != model)
        if not other_models:
            return model
        source = segment.prompts.source
        names = ", ".join(other_models)[:200]
        if model is not None:
            self.notes.append(f"{source} names {names}; every prompt goes to {model}.")
            return model
        if len(other_models) > 1:
            raise InputError(f"{source} names several models ({names}); pick one with --model, or split it in segments")
        return other_models[0]

    def _raise_output_limits(self, min_tokens: int) -> None:
        """Makes sure that no request has an output limit under the API's minimum, with a note if one may have had."""
        if min_tokens <= 1:
            return
        traffic = self.traffic
        if traffic.trace or any(_may_limit_output_below(segment, min_tokens) for segment in traffic.segments):
            self.notes.append(
                f"This API refuses a limit on output under {min_tokens} tokens, so any lower one is raised to "
                f"{min_tokens}."
            )
        segments = [replace(segment, min_output_tokens=min_tokens) for segment in traffic.segments]
        self.traffic = replace(traffic, segments=segments)

    def _find_prices(self) -> dict[str | None, Prices | None]:
        prices = {}
        for settings, model in zip(self.per_segment, self.models, strict=True):
            url = self.endpoint.request_url(settings, model) if self.endpoint else None
            prices[settings.name] = select_prices(settings, url, model, generates=self._generates)
        return prices

    def _configure_function_worker(
        self, setup: WorkerSetup, function: Callable[..., Any], loop: "AbstractEventLoop"
    ) -> tuple[WorkerConfig, dict[str, str]]:
        from trilemma.loadgen.function_worker import MeasuredFunction, start_worker_thread

        measured = MeasuredFunction(function, self.models)
        prompt_sets = [segment.prompts for segment in self.traffic.segments if segment.prompts]
        if prompt_sets and not measured.takes_prompt:
            raise InputError(f"{measured.name} takes no prompt; give it a parameter called prompt, or messages")
        prompts = (prompt for prompt_set in prompt_sets for prompt in prompt_set.prompts)
        if not measured.takes_messages and any(prompt.message_count > 1 or prompt.has_media for prompt in prompts):
            self.notes.append(
                f"{measured.name} has no parameter called messages, so it gets only each prompt's last text."
            )
        setup.sends_history = measured.takes_messages
        config = WorkerConfig(setup, start=partial(start_worker_thread, measured, loop), workers=1)
        return config, {"function": measured.name}


def build_workload(settings: S, *, generates: bool = True) -> Workload[S]:
    """Returns the workload of a measured or a simulated run, and checks that its targets name segments that it has."""
    workload = Workload(settings, generates=generates, default_window_s=DEFAULT_WINDOW_S, warmup_share=WARMUP_SHARE)
    per_segment = workload.per_segment
    for flag in _find_overridden_flags(settings, per_segment):
        workload.notes.append(f"{flag} has no effect, since each segment has its own.")
    segment_names = [segment.name for segment in per_segment if segment.name]
    tenants = [segment.traffic.tenant for segment in per_segment if segment.traffic.tenant]
    check_segments(settings.slo.targets, segment_names, tenants)
    return workload


def find_time_budget(settings: RunSettings) -> float | None:
    """Returns the longest that a run may send for while it sizes itself, or None if its length is fixed."""
    # The key `budget` in a file is a sweep's. As a flag, it also overrides a length that is only in the file.
    budget_s = settings.run.budget_s if _is_explicit(settings, ExecutionSettings.budget_s) else None
    shapes = (TrafficSettings.stages, TrafficSettings.burst, TraceSettings.file)
    fixed_by: list[Setting] = [shape for shape in shapes if settings.value(shape)]
    for length in (TrafficSettings.duration_s, TrafficSettings.requests):
        if _is_explicit(settings, length) or (settings.value(length) and budget_s is None):
            fixed_by.append(length)
    targets = settings.slo.targets
    total_cost_targets = [target.text for target in targets if target.name == "cost.total"]
    if budget_s is None:
        if fixed_by or total_cost_targets or not targets:
            return None
        return float(settings.run.bench_budget_s or DEFAULT_TIME_BUDGET_S)

    flag = settings.display_name(ExecutionSettings.budget_s)
    if fixed_by:
        length_flag = settings.display_name(fixed_by[0])
        raise InputError(f"{flag} is for a run that sizes itself, and {length_flag} fixes its length")
    if total_cost_targets:
        advice = f"give --duration or --requests in place of {flag}"
        raise InputError(f"{total_cost_targets[0]} depends on the run's length, so {advice}")
    if not targets:
        raise InputError(f"{flag} needs a --target to decide; for a run of a fixed length, give --duration")
    return float(budget_s)


def _is_explicit(settings: AnalysisSettings, setting: Setting) -> bool:
    """Returns whether a flag, a keyword or a variant gave a setting, as opposed to a file that many runs share."""
    return settings.is_argument(setting) or settings.is_set_for(setting, Scope.VARIANT)


def _refuse_http_settings(settings: RunSettings) -> None:
    for setting in _HTTP_ONLY_SETTINGS:
        if _is_explicit(settings, setting):
            name = settings.display_name(setting)
            raise InputError(f"{name} is a setting for a server, and a function is being measured")


def _find_overridden_flags(settings: AnalysisSettings, per_segment: Sequence[AnalysisSettings]) -> list[str]:
    """Returns the flags that have no effect, because every segment replaces their values."""
    if not all(segment_settings.name for segment_settings in per_segment):
        return []

    def is_inherited(settings: AnalysisSettings, setting: Setting) -> bool:
        return settings.is_set(setting) and not settings.is_set_for(setting, Scope.SEGMENT)

    # A segment adds to the run's targets, and its prompts and its golden set replace either of the run's.
    special = select_fields(SloSettings.targets, GoldenSetSettings.file)
    flags = []
    for setting in all_fields(type(settings)):
        if setting.option.cumulative or setting in special:
            continue
        if setting is get_field(TrafficSettings.prompts):
            run_setting = settings.prompt_setting
            is_used = any(is_inherited(segment, segment.prompt_setting) for segment in per_segment)
        else:
            run_setting = setting
            is_used = any(is_inherited(segment, setting) for segment in per_segment)
        if _is_explicit(settings, run_setting) and not is_used:
            flags.append(settings.display_name(run_setting))
    return list(dict.fromkeys(flags))


def _may_limit_output_below(segment: Segment, tokens: int) -> bool:
    if segment.output_tokens:
        return segment.output_tokens.low < tokens
    prompts = segment.prompts.prompts if segment.prompts else []
    return any(prompt.later_turns or (prompt.output_tokens or tokens) < tokens for prompt in prompts)


# Forecasts


class RequestsAndCost(msgspec.Struct):
    """A number of requests and their price."""

    requests: int | None  # null where it depends on the server's speed
    usd: float | None  # null then too, and where no price is known


class TargetRequirement(RequestsAndCost):
    """The fewest requests with which a target can pass, or the obstacle that leaves it undecided."""

    target: str
    obstacle: str | None = None  # why no number of requests can decide it, in words


class RunForecast(msgspec.Struct, kw_only=True):
    """What `bench --dry-run` answers. Prices assume that every reply runs to its limit, and that nothing is cached.

    Where there are tasks, a request here is a whole task. A run with a `budget_s` chooses its own length, so its
    warm-up, its window and `most` are what it sends if it uses the whole budget.
    """

    dry_run: bool = True
    per_request_usd: float | None
    prices: str | None  # where the prices came from
    max_spend_usd: float | None
    warmup: RequestsAndCost
    measured: RequestsAndCost  # the requests in the window
    budget_s: float | None = None  # set if the run chooses its own length; the counts are then for the whole budget
    most: RequestsAndCost | None = None  # the warm-up and the window together, capped by --max-spend
    for_verdict: RequestsAndCost | None  # the fewest requests with which every target can pass
    targets: list[TargetRequirement]
    calls_per_request: float  # above 1 where a request here is a whole task
    window_s: float | None
    traffic: dict[str, Any] = {}  # describes the load, like a run's `settings`
    segments: dict[str, dict[str, Any]] = {}  # the same for each segment


class SweepForecast(msgspec.Struct, kw_only=True):
    """What `sweep --dry-run` answers. Its rates follow from the server's speed, so only its bounds are known."""

    dry_run: bool = True
    budget_s: float  # the longest that it can take
    budget_is_given: bool  # the user set --budget
    replicas: int
    max_concurrency: int
    batches: bool  # it also searches for the best batch size
    fit_lengths: tuple[int, int] | None  # the mean input and output tokens, if a twin is to be fitted
    per_request_usd: float | None
    prices: str | None  # where the prices came from
    max_spend_usd: float | None
    most_requests: int | None  # those that --max-spend pays for
    for_verdict: RequestsAndCost | None  # the fewest requests with which every target can pass
    targets: list[TargetRequirement]


def forecast_run(
    traffic: Traffic,
    targets: Sequence[Target],
    prices: Mapping[str | None, Prices | None],
    max_spend_usd: float | None,
    *,
    streamed: bool,
    probes: int = 0,
    hosted: bool = False,
) -> RunForecast:
    """Returns the forecast of a run. `prices` are by segment, and `probes` is the number of cold starts."""
    known_prices = [segment_prices for segment_prices in prices.values() if segment_prices]
    warmup, measured = traffic.planned_counts()
    per_request_usd = None
    if len(known_prices) == len(prices):
        per_request_usd = _mean_cost(traffic, known_prices, measured)

    most = None
    if traffic.budget_s:
        total = None if warmup is None or measured is None else warmup + measured
        most = _with_cost(total, per_request_usd)
        if max_spend_usd is not None:
            most = _cap_at_max_spend(most, max_spend_usd, per_request_usd)

    requirements = []
    for segment in (None, *(segment for segment in traffic.segments if segment.name)):
        segment_name = segment.name if segment else None
        is_priced = prices[segment_name] is not None if segment else per_request_usd is not None
        for target in select_targets(targets, segment_name):
            obstacle = _find_missing_traffic(target, traffic, segment, probes)
            if obstacle and segment and target.segment is None:
                continue  # the target is the whole run's, and this segment has nothing for it to judge
            if not obstacle and target.name not in ("shed", "degraded"):  # only the replies will show those two
                has_golden = _count_golden_cases(traffic, segment) > 0
                obstacle = why_unmeasurable(target, streamed=streamed, priced=is_priced or hosted, golden=has_golden)
            requests = None if obstacle or target.scope == "cold" else _min_arrivals(target, traffic, segment)
            name = target._replace(segment=segment_name).full_text
            requirements.append(TargetRequirement(requests, _with_cost(requests, per_request_usd).usd, name, obstacle))

    for_verdict = None
    if requirements:
        needed = max((requirement.requests for requirement in requirements if requirement.requests), default=None)
        for_verdict = _with_cost(needed, per_request_usd)
    return RunForecast(
        per_request_usd=per_request_usd,
        prices="; ".join(dict.fromkeys(segment_prices.entry for segment_prices in known_prices)) or None,
        max_spend_usd=max_spend_usd,
        warmup=_with_cost(warmup, per_request_usd),
        measured=_with_cost(measured, per_request_usd),
        budget_s=traffic.budget_s,
        most=most,
        for_verdict=for_verdict,
        targets=requirements,
        calls_per_request=traffic.arrival_means.calls,
        window_s=_window_seconds(traffic, measured),
    )


def find_shortfalls(forecast: RunForecast) -> Iterator[str]:
    """Yields each reason why this run will not give the verdict that its user hopes for."""
    planned = forecast.measured.requests
    for need in forecast.targets:
        if need.obstacle:
            yield f"{need.target} will be undecided: {need.obstacle}."
        elif need.requests and planned is not None and planned < need.requests:
            plans = f"its --budget allows {planned:,}" if forecast.budget_s else f"this run plans {planned:,}"
            yield f"{need.target} can pass only with {counted(need.requests, 'request')}; {plans}."

    max_spend_usd = forecast.max_spend_usd
    if max_spend_usd is None:
        return
    if forecast.budget_s:
        min_usd = forecast.for_verdict.usd if forecast.for_verdict else None
        if min_usd is not None and min_usd > max_spend_usd:
            yield f"The fewest requests for a pass may cost {format_usd(min_usd)}; raise --max-spend."
        return
    warmup_usd = forecast.warmup.usd or 0
    total_usd = warmup_usd + (forecast.measured.usd or 0)
    if total_usd > max_spend_usd:
        other_fix = ", or spend less on --warmup" if warmup_usd > max_spend_usd / 2 else ""
        yield f"The whole run may cost {format_usd(total_usd)}. To see its end, raise --max-spend{other_fix}."


def _with_cost(requests: int | None, per_request_usd: float | None) -> RequestsAndCost:
    if requests is None or per_request_usd is None:
        return RequestsAndCost(requests, None)
    return RequestsAndCost(requests, round(per_request_usd * requests, 12))


def _cap_at_max_spend(planned: RequestsAndCost, max_spend_usd: float, per_request_usd: float | None) -> RequestsAndCost:
    if planned.usd is not None and planned.usd <= max_spend_usd:
        return planned
    requests = int(max_spend_usd / per_request_usd) if per_request_usd else planned.requests
    return RequestsAndCost(requests, max_spend_usd)


def _window_seconds(traffic: Traffic, requests: int | None) -> float | None:
    if traffic.window.duration_s:
        return traffic.window.duration_s
    return float(traffic.trace.times_s[(requests or 1) - 1]) if traffic.trace else None


def _mean_cost(traffic: Traffic, prices: list[Prices], rows: int | None) -> float:
    """Returns the mean price of a request: over the trace's first rows if they have lengths, or else over a sample."""
    trace = traffic.trace
    is_plain = len(prices) == 1 and not traffic.segments[0].prompts
    if trace and is_plain and trace.input_tokens is not None and trace.output_tokens is not None:
        return float(prices[0].cost(time.time(), trace.input_tokens[:rows], trace.output_tokens[:rows]).mean())
    total = 0.0
    for number, segment_prices in enumerate(prices):
        sizes: list[tuple[int, int]] = []
        for request in traffic.sample:
            if request.segment == number:
                sizes += request.sizes()
        if sizes:
            total += float(segment_prices.cost(time.time(), *np.array(sizes).T).sum())
    return total / len(traffic.sample)


def _count_golden_cases(traffic: Traffic, segment: Segment | None) -> int:
    segments = [segment] if segment else traffic.segments
    return sum(len(each.prompts.prompts) for each in segments if each.prompts and each.prompts.is_golden)


def _find_missing_traffic(target: Target, traffic: Traffic, segment: Segment | None, probes: int) -> str | None:
    """Returns what the traffic lacks for a verdict on the target, if anything."""
    if target.name == "quality":
        cases = _count_golden_cases(traffic, segment)
        min_cases = min_requests_to_pass(target, 1)
        if 0 < cases < min_cases:
            return f"it can fail, but a pass needs {min_cases:,} golden cases, and this set has {cases:,}"
    if target.scope == "cold":
        return None if probes else "the run has no cold starts; give --cold-starts"
    segments = [segment] if segment else traffic.segments
    if target.scope and not any(each.has_tasks for each in segments):
        return "the run has no tasks; give --turns or --calls"
    if target.metric == "burst" and not traffic.bursts:
        return "the run has no burst; give --burst"
    return None


def _min_arrivals(target: Target, traffic: Traffic, segment: Segment | None) -> int:
    """Returns the fewest arrivals of the whole run with which the target can pass."""
    sample = [request for request in traffic.sample if segment is None or traffic.segments[request.segment] is segment]
    sample = sample or list(traffic.sample)
    output_tokens = [output for request in sample for _, output in request.sizes()]
    turns = [request.steps[-1].turn for request in sample if request.steps]
    observations = {"task": len(turns), "turn": sum(turns)}.get(target.scope or "", len(output_tokens)) or len(sample)
    min_observations = min_requests_to_pass(target, sum(output_tokens) / len(output_tokens))
    share = segment.share if segment else 1
    return math.ceil(round(min_observations * len(sample) / observations / share, 6))
