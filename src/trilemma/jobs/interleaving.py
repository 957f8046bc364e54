"""A live comparison: variants take turns in short blocks of one workload, so that drift falls on all alike."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from trilemma.config.schema import Layer
from trilemma.config.values import Origin, Scope, ValueSource
from trilemma.errors import InputError
from trilemma.jobs.bench import Bench, UnaffordableError
from trilemma.jobs.compare import MOST_SIDES, chosen_figures, refuse_drift_flag
from trilemma.jobs.plan import Plan
from trilemma.jobs.preparing import grading_for
from trilemma.jobs.settings import Notify, Settings
from trilemma.load.conductor import Pulse
from trilemma.loadgen.forecast import RunForecast
from trilemma.loadgen.key_isolation import apply_variant
from trilemma.loadgen.settings import IGNORED_BY_COMPARISON, EndpointSettings
from trilemma.net.url import Url
from trilemma.records.manifest import RunEnding, Window
from trilemma.records.storage import ComparisonFile, check_unused, create_output_folder, write_comparison
from trilemma.units import counted, format_ms
from trilemma.version import __version__

_WARMUP_S, _FEWEST_IN_A_BLOCK = 2.0, 2


def turns(count: int, number: int) -> list[int]:
    """Every second round is backwards, which cancels a steady drift, and each pair of rounds starts one further on."""
    order = [(number // 2 + place) % count for place in range(count)]
    return order[::-1] if number % 2 else order


def variants_of(settings: Settings, urls: Sequence[Url], notify: Notify) -> dict[str, Settings]:
    refuse_drift_flag(settings)
    named: list[tuple[str, Layer]] = settings["variants"]
    if len(urls) > 1:
        if settings.has_own("variants"):
            raise InputError("give several URLs or --variant, not both; a variant can have a url of its own")
        hosts = [url.host_and_port for url in urls]
        names = hosts if len(set(hosts)) == len(hosts) else [f"{host} ({n})" for n, host in enumerate(hosts, 1)]
        named = [
            (
                name,
                Layer(scope=Scope.VARIANT).with_value(
                    EndpointSettings.url, url, ValueSource("URL", Origin.FLAG, Scope.VARIANT)
                ),
            )
            for name, url in zip(names, urls, strict=True)
        ]
    elif len(named) == 1:
        named = [("baseline", Layer()), *named]
    if not 2 <= len(dict(named)) == len(named) <= MOST_SIDES:
        raise InputError(
            f"name from 2 to {MOST_SIDES} runs, URLs or variants, each with a name of its own, as in "
            "`trilemma compare before after`, or `trilemma compare URL --variant 'small model=8b'`"
        )
    if key := next((key for key in ("stages", "burst", "trace") if settings[key]), None):
        raise InputError(f"{settings.place(key)}: blocks need a steady load; give --rate or --concurrency")
    settings = settings.without(*IGNORED_BY_COMPARISON)
    if (home := settings["url"] or named[0][1].get(EndpointSettings.url)) is None:
        raise InputError("name the server, or give each variant a url")
    return {name: apply_variant(settings, entries, home.origin, notify) for name, entries in named}


class Interleaving:
    """Building one checks every variant, and asks for the models that are not named."""

    def __init__(self, variants: dict[str, Settings], out: Path | None, notify: Notify) -> None:
        if out is not None:
            check_unused(out)
        settings, self._notify = next(iter(variants.values())), notify
        figures, self._limit = chosen_figures(settings), settings["max_spend"]
        self._plans = [Plan(own, discover=True) for own in variants.values()]
        self._gradings = [grading_for(plan, notify) for plan in self._plans]
        if self._limit is not None and any(None in plan.prices.values() for plan in self._plans):
            raise InputError("--max-spend needs a price for every variant; give --price-input and --price-output")
        self._window = block_window(settings, self._plans[0])
        self._file = ComparisonFile(
            trilemma_version=__version__,
            variants=list(variants),
            planned_rounds=settings["blocks"],
            least_change=settings["least_change"],
            figures=[own.figure for own in figures],
        )
        for note in dict.fromkeys(note for plan in self._plans for note in plan.notes):
            notify(note)
        self._skipped, self._spent = [0] * len(self._plans[0].traffic.segments), 0.0
        self._bench: Bench | None = None
        self._interrupted, self.folder = False, create_output_folder(out)

    @property
    def outline(self) -> str:
        window = self._window
        size = counted(window.requests, "request") if window.requests else format_ms((window.duration_s or 0) * 1000)
        warmup = f" after a warm-up of {window.warmup_s:g} s" * bool(window.warmup_s)
        return f"{self._file.planned_rounds} blocks of {size}{warmup} for each variant, into {self.folder}."

    def interrupt(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._interrupted = True
        if self._bench:
            self._bench.interrupt()

    def run(self, on_block: Callable[[str], None]) -> None:
        try:
            for number in range(self._file.planned_rounds):
                if (ending := self._round(number, on_block)) is not RunEnding.COMPLETE:
                    break
            self._file.ending = ending
        except UnaffordableError:
            self._file.ending = RunEnding.MAX_SPEND
            if len(self._file.rounds) == 1:
                raise
        finally:
            write_comparison(self.folder, self._file)

    def _round(self, number: int, on_block: Callable[[str], None]) -> RunEnding:
        """A variant that only fails still lets the others have their turn, so that the round can be shown."""
        names, worst, reached = self._file.variants, RunEnding.COMPLETE, []
        folders = [
            f"{number + 1:02}-{n}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}".rstrip("-")
            for n, name in enumerate(names, 1)
        ]
        self._file.rounds.append(folders)
        write_comparison(self.folder, self._file)
        for variant in turns(len(names), number):
            if self._interrupted:
                return RunEnding.INTERRUPTED
            ending, used, said = self._block(variant, number, self.folder / folders[variant])
            on_block(f"Block {number + 1} of {self._file.planned_rounds}, {names[variant]}: {said}")
            if ending not in (RunEnding.COMPLETE, RunEnding.HOPELESS):
                return ending
            worst = ending if ending is RunEnding.HOPELESS else worst
            reached.append(used)
        self._skipped = [before + min(counts) for before, *counts in zip(self._skipped, *reached, strict=True)]
        return worst

    def _block(self, variant: int, number: int, folder: Path) -> tuple[RunEnding, list[int], str]:
        """Also how far each segment got in its prompts, and a line for progress."""
        plan, left = self._plans[variant], None if self._limit is None else max(1e-12, self._limit - self._spent)
        traffic = replace(plan.traffic, window=self._window, block=number, skipped_prompts=self._skipped)
        plan = plan.with_traffic(traffic, plan.settings.changed(max_spend=left))
        self._bench = bench = Bench(plan, folder, lambda _: None, drains=True, grading=self._gradings[variant])
        used, counts = {own.name: 0 for own in traffic.segments}, {"ok": 0, "failed": 0}

        def watch(pulse: Pulse) -> None:
            for record in (own for own in pulse.records if own.phase == "measure"):
                used[record.segment] += record.batch_size or not record.continues
                counts["failed" if record.error else "ok"] += 1
            if self._interrupted:
                bench.interrupt()

        bench.run(watch)
        self._spent += bench.committed_usd
        return (
            bench.ending,
            list(used.values()),
            f"{counts['ok']:,} ok" + f", {counts['failed']:,} failed" * bool(counts["failed"]),
        )


def block_window(settings: Settings, plan: Plan) -> Window:
    """--duration or --requests is each variant's in all, and --warmup each block's."""
    whole, blocks = plan.traffic.window, settings["blocks"]
    warmup_s = settings["warmup"] if settings.is_given("warmup") else _WARMUP_S
    window = Window(
        warmup_s, whole.duration_s and whole.duration_s / blocks, whole.requests and math.ceil(whole.requests / blocks)
    )
    if (window.requests or (window.duration_s or 0) * (plan.traffic.rate or math.inf)) < _FEWEST_IN_A_BLOCK:
        raise InputError(
            f"each of {blocks} blocks would have under {_FEWEST_IN_A_BLOCK} requests; run longer, or lower --blocks"
        )
    return window


def forecast_of(settings: Settings, notify: Notify) -> RunForecast:
    """Of one variant, with the warm-ups of all its blocks."""
    plan = Plan(settings, discover=False)
    grading_for(plan, notify, contacts=False)
    warmup_s = block_window(settings, plan).warmup_s * settings["blocks"]
    traffic = replace(plan.traffic, window=structs.replace(plan.traffic.window, warmup_s=warmup_s))
    return plan.with_traffic(traffic, settings.changed(targets=None), asks=False).forecast()
