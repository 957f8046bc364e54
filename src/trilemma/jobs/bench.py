"""The main job: measure an endpoint at one load, keep the run, and judge it."""

import itertools
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from trilemma import __version__
from trilemma.errors import InputError
from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.pricing import prices_for
from trilemma.jobs.settings import Notify, Settings
from trilemma.load.budget import Budget
from trilemma.load.conductor import Conductor, Pulse
from trilemma.records.folder import RunWriter, check_unused
from trilemma.records.manifest import Manifest
from trilemma.report.forecast import forecast, shortfalls
from trilemma.units import format_usd
from trilemma.workload.traffic import Traffic

if TYPE_CHECKING:
    from trilemma.judge.summary import Summary


class Bench:
    """Building one checks all that can be checked, finds the model, and makes the run folder."""

    def __init__(self, settings: Settings, out: Path | None, notify: Notify, *, simulated: bool = False) -> None:
        self.traffic = traffic = settings.traffic()
        self._endpoint = endpoint = Endpoint(settings)
        if out is not None:
            check_unused(out)
        self._model = model = settings["model"] or endpoint.discover_model()
        prices = prices_for(settings, endpoint, model)
        budget = Budget(prices, settings["max_spend"], time.time())
        if settings["max_spend"] is not None:
            if prices is None:
                raise InputError("--max-spend needs a price, and none is known; give --price-input and --price-output")
            at_once = min(traffic.concurrency or 1, traffic.window.requests or 10**6)
            first = sum(map(budget.worst_case, itertools.islice(traffic.requests(), at_once)))
            if first > settings["max_spend"]:
                what = "one request" if at_once == 1 else f"the first {at_once:,} requests"
                raise InputError(f"--max-spend is less than {what} may cost ({format_usd(first)}); raise it")
        calls = endpoint.calls(model)
        plan = forecast(traffic, settings["targets"], prices, settings["max_spend"], streamed=settings["stream"])
        for shortfall in shortfalls(plan):
            notify(shortfall)
        salt = secrets.token_hex(8)
        manifest = Manifest(
            trilemma_version=__version__,
            source="simulated" if simulated else "measured",
            started_unix=time.time(),
            window=traffic.window,
            settings=endpoint.describe(model)
            | _describe(traffic)
            | {"max_spend_usd": settings["max_spend"], "address": calls.route.address[0]},
            seeds={"seed": traffic.seed, **traffic.seeds(), "salt": salt},
            prices=msgspec.to_builtins(prices),
            targets=[target.text for target in settings["targets"]],
        )
        self._writer = RunWriter(out, manifest)
        self._conductor = Conductor(calls, traffic, salt, budget, self._writer, settings["workers"])
        self.interrupt = self._conductor.interrupt

    def run(self, on_pulse: Callable[[Pulse], None] = lambda _: None) -> None:
        self._conductor.run(on_pulse)

    def summary(self) -> "Summary":
        """From the folder, as `report` computes it. The statistics load only now, to keep the start quick."""
        from trilemma.jobs.report import summarise_run

        summary = summarise_run(self._writer.path, manifest=self._writer.manifest)
        if summary.exit_code == 4:
            self._add_advice(summary)
        return summary

    def _add_advice(self, summary: "Summary") -> None:
        """What only the live server and this environment can tell."""
        for warning in summary.warnings:
            advice = None
            if warning.code == "auth":
                advice = self._endpoint.key_advice()
            elif warning.code in ("not_found", "rejected"):
                advice = self._endpoint.model_advice(self._model)
            if advice:
                warning.advise(advice)


def _describe(traffic: Traffic) -> dict[str, Any]:
    return {
        "rate": traffic.rate and _plain(traffic.rate),
        "arrival": str(traffic.arrival) if traffic.rate else None,
        "concurrency": traffic.concurrency,
        "max_in_flight": traffic.max_in_flight,
        "warmup_s": _plain(traffic.window.warmup_s),
        "duration_s": traffic.window.duration_s and _plain(traffic.window.duration_s),
        "requests": traffic.window.requests,
        "input_tokens": str(traffic.input_tokens),
        "output_tokens": str(traffic.output_tokens),
        "seed": traffic.seed,
    }


def _plain(value: float) -> float:
    return int(value) if value == int(value) else float(f"{value:.10g}")
