"""The settings of a sweep."""

from typing import Annotated, Self

from trilemma.config.schema import Option, Section, select_fields
from trilemma.config.values import Count
from trilemma.loadgen.settings import BENCH_FIELDS, ExecutionSettings, RunSettings, RunTracingSettings, WatchSettings
from trilemma.pricing.settings import BillSettings
from trilemma.workload.settings import GoldenSetSettings, TraceSettings, TrafficSettings

# A sweep chooses its own loads and has many of them, so it ignores these in a file that it shares with `bench`.
IGNORED_BY_SWEEP = select_fields(
    TrafficSettings.rate,
    TrafficSettings.stages,
    TrafficSettings.burst,
    TrafficSettings.max_in_flight,
    TrafficSettings.concurrency,
    TrafficSettings.duration_s,
    TrafficSettings.requests,
    TrafficSettings.warmup_s,
    TraceSettings,
    BillSettings,
    WatchSettings.cold_starts,
    WatchSettings.idle_s,
    RunTracingSettings.otlp_port,
    RunTracingSettings.otlp_wait_s,
    ExecutionSettings.keep_text,
    without=[BillSettings.replicas],
)


class SweepSettings(RunSettings, frozen=True):
    """All the settings of a sweep. Each stage replaces the load in them."""

    section = Section("sweep", "the sweep")

    max_concurrency: Annotated[
        int | None,
        Option(
            Count(1, 10**6),
            "The highest concurrency that a sweep tries.",
            default="1,024 for each replica",
            example=256,
        ),
    ] = None

    def with_open_loop(self) -> Self:
        """Returns these settings as those of an open-loop run. Its rate is a placeholder, which each stage replaces."""
        return self.with_values({TrafficSettings.rate: 1.0})

    def validate(self) -> None:
        """Validates the settings as those of an open-loop stage, so that `--arrival` needs no `--rate`."""
        if self.traffic.rate is None:
            self.with_open_loop().validate()
        else:
            super().validate()


SWEEP_FIELDS = select_fields(
    SweepSettings.max_concurrency, *BENCH_FIELDS, without=[*IGNORED_BY_SWEEP, GoldenSetSettings]
)
