"""Runs a live comparison: the variants alternate in short blocks of one workload, so that drift falls on all alike.

A round is one block of each variant. Each block is an ordinary run in a folder of its own.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from trilemma import __version__
from trilemma.analysis.settings import SloSettings
from trilemma.analysis.stored_runs import MAX_VARIANTS, figures_to_compare, refuse_drift_flag
from trilemma.config.schema import Layer, Overrides
from trilemma.config.values import Origin, Scope, ValueSource
from trilemma.errors import InputError
from trilemma.loadgen.bench import Benchmark, UnaffordableError
from trilemma.loadgen.coordinator import RunStatus
from trilemma.loadgen.credentials import apply_variant
from trilemma.loadgen.grading import build_grader
from trilemma.loadgen.plan import RunForecast, RunPlan
from trilemma.loadgen.settings import IGNORED_BY_COMPARISON, EndpointSettings, ExecutionSettings, Notify, RunSettings
from trilemma.net.url import Url
from trilemma.records.manifest import RunEnding, Window
from trilemma.records.record import Phase, Record
from trilemma.records.storage import ComparisonFile, check_unused, create_output_folder, write_comparison
from trilemma.units import counted, format_ms
from trilemma.workload.settings import TraceSettings, TrafficSettings
from trilemma.workload.traffic import Traffic

_DEFAULT_WARMUP_S = 2.0
_MIN_BLOCK_REQUESTS = 2
_MIN_SPEND_USD = 1e-12  # a block's limit once the money is gone, which no request fits in


def resolve_variants(settings: RunSettings, urls: Sequence[Url], notify: Notify) -> dict[str, RunSettings]:
    """Returns each variant's settings by its name. Several URLs are variants, and one variant gets a baseline."""
    refuse_drift_flag(settings)
    variants = list(settings.variant_overrides)
    if len(urls) > 1:
        if settings.is_argument(RunSettings.variant_overrides):
            raise InputError("give several URLs or --variant, not both; a variant can have a url of its own")
        variants = _variants_from_urls(urls)
    elif len(variants) == 1:
        variants.insert(0, Overrides("baseline", Layer()))
    has_distinct_names = len({variant.name for variant in variants}) == len(variants)
    if not (has_distinct_names and 2 <= len(variants) <= MAX_VARIANTS):
        raise InputError(
            f"name from 2 to {MAX_VARIANTS} runs, URLs or variants, each with a name of its own, as in "
            "`trilemma compare before after`, or `trilemma compare URL --variant 'small model=8b'`"
        )
    for setting in (TrafficSettings.stages, TrafficSettings.burst, TraceSettings.file):
        if settings.value(setting):
            raise settings.error(setting, "blocks need a steady load; give --rate or --concurrency")

    settings = settings.without(*IGNORED_BY_COMPARISON)
    key_url = settings.endpoint.url or variants[0].layer.get(EndpointSettings.url)  # the shared keys are for this one
    if key_url is None:
        raise InputError("name the server, or give each variant a url")
    return {variant.name: apply_variant(settings, variant.layer, key_url.origin, notify) for variant in variants}


def forecast_variant(settings: RunSettings, notify: Notify) -> RunForecast:
    """Returns the forecast of one variant, with the warm-ups of all its blocks. It contacts nobody."""
    plan = RunPlan(settings, discover=False)
    build_grader(plan, notify, contact_judge=False)
    warmup_s = _block_window(settings, plan.traffic).warmup_s * settings.compare.blocks
    traffic = dataclasses.replace(plan.traffic, window=replace(plan.traffic.window, warmup_s=warmup_s))
    return plan.with_traffic(traffic, settings.without(SloSettings.targets), ask_server=False).forecast()


class LiveComparison:
    """Measures variants in alternating blocks. Creating it checks every variant, and asks for any unnamed model."""

    def __init__(self, variants: dict[str, RunSettings], out: Path | None, notify: Notify) -> None:
        if out is not None:
            check_unused(out)
        settings = next(iter(variants.values()))
        figures = figures_to_compare(settings)
        self._max_spend_usd = settings.run.max_spend
        self._plans = [RunPlan(variant, discover=True) for variant in variants.values()]
        self._graders = [build_grader(plan, notify) for plan in self._plans]
        if self._max_spend_usd is not None and any(None in plan.prices.values() for plan in self._plans):
            raise InputError("--max-spend needs a price for every variant; give --price-input and --price-output")
        self._window = _block_window(settings, self._plans[0].traffic)
        self._file = ComparisonFile(
            trilemma_version=__version__,
            variants=list(variants),
            planned_rounds=settings.compare.blocks,
            least_change=settings.compare.least_change,
            figures=[target.figure for target in figures],
        )
        for note in dict.fromkeys(note for plan in self._plans for note in plan.notes):
            notify(note)
        self._prompts_done = [0] * len(self._plans[0].traffic.segments)  # by segment: those that every variant has had
        self._spent_usd = 0.0
        self._benchmark: Benchmark | None = None
        self._interrupted = False
        self.folder = create_output_folder(out)

    @property
    def outline(self) -> str:
        """A sentence that says what will be sent."""
        window = self._window
        block = counted(window.requests, "request") if window.requests else format_ms((window.duration_s or 0) * 1000)
        if window.warmup_s:
            block += f" after a warm-up of {window.warmup_s:g} s"
        return f"{self._file.planned_rounds} blocks of {block} for each variant, into {self.folder}."

    def run(self, on_block: Callable[[str], None]) -> None:
        """Runs the rounds until one does not complete. `on_block` gets a line of progress after each block."""
        try:
            ending = RunEnding.COMPLETE
            for round_number in range(self._file.planned_rounds):
                ending = self._run_round(round_number, on_block)
                if ending is not RunEnding.COMPLETE:
                    break
            self._file.ending = ending
        except UnaffordableError:
            self._file.ending = RunEnding.MAX_SPEND
            if len(self._file.rounds) == 1:  # there is nothing to compare
                raise
        finally:
            write_comparison(self.folder, self._file)

    def interrupt(self) -> None:
        """Stops the comparison. It is safe to call from a signal handler or another thread."""
        self._interrupted = True
        if self._benchmark:
            self._benchmark.interrupt()

    def _run_round(self, round_number: int, on_block: Callable[[str], None]) -> RunEnding:
        """Runs a block of each variant. One that only fails lets the others run, so that the round can be shown."""
        names = self._file.variants
        folders = [_block_folder_name(round_number, variant, name) for variant, name in enumerate(names)]
        self._file.rounds.append(folders)
        write_comparison(self.folder, self._file)
        round_ending = RunEnding.COMPLETE
        tallies = []
        for variant in variant_order(len(names), round_number):
            if self._interrupted:
                return RunEnding.INTERRUPTED
            ending, tally = self._run_block(variant, round_number, self.folder / folders[variant])
            on_block(f"Block {round_number + 1} of {self._file.planned_rounds}, {names[variant]}: {tally}")
            if ending is RunEnding.HOPELESS:
                round_ending = ending
            elif ending is not RunEnding.COMPLETE:
                return ending
            tallies.append(tally)
        used_by_segment = zip(*(tally.prompts_used.values() for tally in tallies), strict=True)
        self._prompts_done = [done + min(used) for done, used in zip(self._prompts_done, used_by_segment, strict=True)]
        return round_ending

    def _run_block(self, variant: int, round_number: int, folder: Path) -> tuple[RunEnding, "_BlockTally"]:
        plan = self._plans[variant]
        left_usd = None
        if self._max_spend_usd is not None:
            left_usd = max(_MIN_SPEND_USD, self._max_spend_usd - self._spent_usd)
        traffic = dataclasses.replace(
            plan.traffic, window=self._window, block=round_number, skipped_prompts=self._prompts_done
        )
        plan = plan.with_traffic(traffic, plan.settings.with_values({ExecutionSettings.max_spend: left_usd}))
        benchmark = Benchmark(plan, folder, notify=lambda _: None, drains=True, grader=self._graders[variant])
        self._benchmark = benchmark
        tally = _BlockTally(traffic)

        def on_status(status: RunStatus) -> None:
            tally.add(status.records)
            if self._interrupted:
                benchmark.interrupt()

        benchmark.run(on_status)
        self._spent_usd += benchmark.committed_usd
        return benchmark.ending, tally


class _BlockTally:
    """Counts a block's measured calls, and how far each segment got in its prompts."""

    def __init__(self, traffic: Traffic) -> None:
        self.prompts_used = {segment.name: 0 for segment in traffic.segments}
        self._ok = 0
        self._failed = 0

    def __str__(self) -> str:
        return f"{self._ok:,} ok, {self._failed:,} failed" if self._failed else f"{self._ok:,} ok"

    def add(self, records: list[Record]) -> None:
        """Counts the measured ones among these records."""
        for record in records:
            if record.phase is not Phase.MEASURE:
                continue
            if record.batch_size:
                self.prompts_used[record.segment] += record.batch_size
            elif not record.continues:
                self.prompts_used[record.segment] += 1
            if record.error:
                self._failed += 1
            else:
                self._ok += 1


def variant_order(variant_count: int, round_number: int) -> list[int]:
    """Returns the order of the variants in a round.

    Every second round is backwards, which cancels a steady drift, and each pair of rounds starts one further on.
    """
    order = [(round_number // 2 + position) % variant_count for position in range(variant_count)]
    return order[::-1] if round_number % 2 else order


def _variants_from_urls(urls: Sequence[Url]) -> list[Overrides]:
    names = [url.host_and_port for url in urls]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    source = ValueSource("URL", Origin.FLAG, Scope.VARIANT)
    return [
        Overrides(name, Layer(scope=Scope.VARIANT).with_value(EndpointSettings.url, url, source))
        for name, url in zip(names, urls, strict=True)
    ]


def _block_window(settings: RunSettings, traffic: Traffic) -> Window:
    """Returns the window of one block. --duration or --requests is each variant's in all, and --warmup each block's."""
    blocks = settings.compare.blocks
    warmup_s = _DEFAULT_WARMUP_S if settings.traffic.warmup_s is None else settings.traffic.warmup_s
    duration_s = traffic.window.duration_s / blocks if traffic.window.duration_s else None
    requests = math.ceil(traffic.window.requests / blocks) if traffic.window.requests else None
    expected_requests = requests or (duration_s or 0) * (traffic.rate or math.inf)
    if expected_requests < _MIN_BLOCK_REQUESTS:
        raise InputError(
            f"each of {blocks} blocks would have under {_MIN_BLOCK_REQUESTS} requests; run longer, or lower --blocks"
        )
    return Window(warmup_s, duration_s, requests)


def _block_folder_name(round_number: int, variant: int, name: str) -> str:
    safe_name = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40]
    return f"{round_number + 1:02}-{variant + 1}-{safe_name}".rstrip("-")
