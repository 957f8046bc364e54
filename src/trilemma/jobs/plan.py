"""All that a run needs and that can be checked without sending a request: its traffic, models, prices and targets."""

import copy
from functools import cached_property
from typing import Any

import msgspec

from trilemma.analysis.targets import Target
from trilemma.errors import InputError
from trilemma.jobs.dialects import check_segment, with_least_output
from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.engine_lookup import ask_server
from trilemma.jobs.options import keys_of
from trilemma.jobs.pricing import costs_for, is_a_providers, prices_for
from trilemma.jobs.run_length import budget_of, sized_by_itself, with_counted_warmup
from trilemma.jobs.settings import Settings
from trilemma.jobs.traffic import Workload
from trilemma.loadgen.forecast import RunForecast, forecast_run
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import SegmentEntry
from trilemma.workload.traffic import Segment, Traffic

_OF_A_SERVER = [
    *keys_of("endpoint", "template", without=("model", "timeout")),
    *("workers", "ray", "timestamps", "traceparent", "otlp_port", "otlp_wait"),
]


class Plan:
    """Without `discover`, it contacts nobody, and a model that was not named stays unknown."""

    def __init__(self, settings: Settings, *, discover: bool, function: bool = False) -> None:
        if function and (key := next((key for key in _OF_A_SERVER if settings.has_own(key)), None)):
            raise InputError(f"{settings.place(key)} is a setting for a server, and a function is being measured")
        self.settings, self.endpoint = settings, None if function else Endpoint(settings)
        generates = self.endpoint is None or self.endpoint.api != "embeddings"
        self.workload = Workload(settings, generates=generates)
        self.traffic, self.parts, self.notes = self.workload.traffic, self.workload.parts, self.workload.notes
        self.models = [self._named_model(*pair) for pair in zip(self.parts, self.traffic.segments, strict=True)]
        if endpoint := self.endpoint:
            for part, segment, model in zip(self.parts, self.traffic.segments, self.models, strict=True):
                check_segment(segment, endpoint.dialect(part, model), part)
            least = endpoint.least_output(asks=discover)
            self.traffic = self.workload.traffic = with_least_output(self.traffic, least, self.notes)
        self.prices = self._prices(generates=generates)
        if discover and self.endpoint and self.endpoint.needs_model and None in self.models:
            found = self.endpoint.discover_model()
            self.models = [model or found for model in self.models]
            self.prices = self._prices(generates=generates)
        url, prices = (
            self.endpoint.url if self.endpoint else None,
            msgspec.to_builtins(next(iter(self.prices.values()))),
        )
        self.costs = costs_for(settings, from_a_provider=is_a_providers(url, prices))

    def choose_length(self) -> None:
        """For a run by itself: it sizes itself if it has targets and no length, and warms up in proportion."""
        if budget_s := budget_of(self.settings):
            self.traffic = sized_by_itself(self.traffic, self.settings, budget_s)
        else:
            self.traffic = with_counted_warmup(self.traffic, self.settings)
        self.workload.traffic = self.traffic

    @cached_property
    def facts(self) -> dict[str, str]:
        """What the server tells of itself."""
        return ask_server(self.settings, self.endpoint, self.models).facts

    def with_traffic(self, traffic: Traffic, settings: Settings, *, asks: bool = True) -> "Plan":
        """For another load on the same server, without reading or asking again. It may have fewer segments."""
        other, count = copy.copy(self), len(traffic.segments)
        other.workload, other.facts = copy.copy(self.workload), self.facts if asks else {}
        other.settings, other.traffic, other.notes = settings, traffic, list(self.notes)
        other.workload.traffic, other.parts, other.models = traffic, self.parts[:count], self.models[:count]
        other.prices = {part.name: self.prices[part.name] for part in other.parts}
        return other

    def forecast(self) -> RunForecast:
        settings, streamed = self.settings, self.endpoint is None or self.endpoint.stream
        plan = forecast_run(
            self.traffic,
            settings["targets"],
            self.prices,
            settings["max_spend"],
            streamed=streamed,
            probes=settings["cold_starts"] or 0,
            hosted=self.costs is not None and self.costs.pay_for == "replicas",
        )
        declared = {own.figure for own in settings["declared"]}
        plan.targets = [n for n in plan.targets if not (n.obstacle and Target.parse(n.target).figure in declared)]
        plan.traffic = self.workload.describe()
        plan.segments = {part.name: self.workload.describe_segment(n) for n, part in enumerate(self.parts) if part.name}
        return plan

    def describe(self) -> dict[str, Any]:
        settings, models = self.settings, set(self.models)
        subject = self._subject(settings, self.models[0]) | ({"model": None} if len(models) > 1 else {})
        watched = {
            "metrics": settings["metrics"] and str(settings["metrics"]),
            "gpus": settings["gpus"],
            "cold_starts": settings["cold_starts"],
            "idle_s": settings["idle"],
        }
        limits = {"timeout_s": settings["timeout"], "max_spend_usd": settings["max_spend"]}
        return subject | self.workload.describe() | limits | {key: value for key, value in watched.items() if value}

    def segment_entries(self) -> list[SegmentEntry]:
        return [
            SegmentEntry(
                name=part.name,
                settings=self._subject(part, model) | self.workload.describe_segment(number),
                prices=msgspec.to_builtins(self.prices[part.name]),
            )
            for number, (part, model) in enumerate(zip(self.parts, self.models, strict=True))
            if part.name
        ]

    def _subject(self, settings: Settings, model: str | None) -> dict[str, Any]:
        return self.endpoint.describe(settings, model) if self.endpoint else {"model": model, "sends_length": False}

    def _prices(self, *, generates: bool) -> dict[str | None, Prices | None]:
        return {
            part.name: prices_for(
                part, self.endpoint.url_for(part, model) if self.endpoint else None, model, generates=generates
            )
            for part, model in zip(self.parts, self.models, strict=True)
        }

    def _named_model(self, settings: Settings, segment: Segment) -> str | None:
        model: str | None = settings["model"] or (self.endpoint.address.model if self.endpoint else None)
        if segment.prompts is None or not (others := sorted(segment.prompts.models - {model})):
            return model
        source, named = segment.prompts.source, ", ".join(others)[:200]
        if model is None and len(others) > 1:
            raise InputError(f"{source} names several models ({named}); pick one with --model, or split it in segments")
        if model is not None:
            self.notes.append(f"{source} names {named}; every prompt goes to {model}.")
        return model or others[0]
