"""The settings for judging a run: its SLO targets, its prices, and what is disclosed about the server."""

from collections.abc import Sequence
from typing import Annotated, Self

from trilemma.analysis.targets import PRESETS, Target
from trilemma.analysis.verdict import DeclaredFigure
from trilemma.config import values
from trilemma.config.schema import Layer, Option, Section, Setting, SettingField, Settings, all_fields, select_fields
from trilemma.config.values import Count, Scope, ValueType
from trilemma.pricing.settings import LIST_PRICE_CHOICES, STATED_PRICES, BillSettings, PriceSettings
from trilemma.records.manifest import DisclosedFact, parse_stated_facts
from trilemma.workload.settings import WorkloadSettings

TARGET = ValueType("TARGET", Target.parse)


class SloSettings(Settings, frozen=True):
    """The SLO targets."""

    section = Section(title="SLO targets")

    targets: Annotated[
        tuple[Target, ...],
        Option(
            TARGET,
            "An SLO target, such as 'ttft.p95<1.5s'. 'rag:ttft.p95<3s' is for the segment rag alone.",
            flag="--target",
            example=["ttft.p95<1.5s", "errors<1%"],
            repeated=True,
            scopes=Scope.RUN | Scope.SEGMENT,
            peer_flags=("--goodput", "--slo", "--sla", "--threshold", "--percentile-metrics", "--metric-percentiles"),
        ),
    ] = ()
    preset: Annotated[
        str | None,
        Option(
            values.choice("NAME", *PRESETS),
            f"Start from a set of targets: {', '.join(PRESETS)}. Your own target on the same figure replaces one.",
            example="reference",
        ),
    ] = None
    margin: Annotated[
        float | None,
        Option(values.POSITIVE_SHARE, "Show a pass by less than this share of its limit as close.", example="10%"),
    ] = None
    declared: Annotated[
        tuple[DeclaredFigure, ...],
        Option(
            ValueType("'FIGURE=VALUE from SOURCE'", DeclaredFigure.parse),
            "A figure that was measured elsewhere, for a target that this run cannot measure.",
            flag="--declare",
            example=["autoscale.lag=25s from the drill in May"],
            repeated=True,
        ),
    ] = ()


class ExecutorSettings(Settings, frozen=True):
    """The facts about what served a run, which a report discloses where the server does not publish them."""

    section = Section("executor", "disclosure", prefix="executor_", scopes=Scope.RUN | Scope.VARIANT)

    model_size: Annotated[str | None, Option(values.TEXT, "The model's size.", example="8B parameters")] = None
    precision: Annotated[str | None, Option(values.TEXT, "The precision of its weights.", example="FP8")] = None
    accelerator: Annotated[
        str | None, Option(values.TEXT, "The accelerators and their number, or the CPU.", example="2 x H100 80GB")
    ] = None
    driver: Annotated[str | None, Option(values.TEXT, "The accelerator's driver.", example="NVIDIA 570.86")] = None
    runtime: Annotated[str | None, Option(values.TEXT, "The compute runtime.", example="CUDA 12.8")] = None
    framework: Annotated[str | None, Option(values.TEXT, "The framework.", example="PyTorch 2.7")] = None
    server: Annotated[str | None, Option(values.TEXT, "The model server.", example="vLLM 0.10")] = None
    batch_policy: Annotated[
        str | None, Option(values.TEXT, "How requests are batched.", example="continuous, up to 256 sequences")
    ] = None
    strict: Annotated[
        bool,
        Option(
            values.SWITCH,
            "Refuse a run if a fact about the server, such as its precision or accelerator, is not disclosed.",
            name="strict",
            section="run",
            scopes=Scope.RUN,
        ),
    ] = False

    def facts(self) -> dict[str, DisclosedFact]:
        """Returns the facts that the user stated, by name."""
        fields = [field for field in all_fields(ExecutorSettings) if field.section == "executor"]
        return parse_stated_facts({field.key: getattr(self, field.attribute) for field in fields})


class ComparisonSettings(Settings, frozen=True):
    """How runs are compared."""

    section = Section("compare", "comparing")

    least_change: Annotated[
        float, Option(values.SHARE, "A smaller change than this counts as neither better nor worse.")
    ] = 0.05
    drift: Annotated[
        float,
        Option(
            values.share(0, 0.5, "a share from 0% to 50%"),
            "How much the server's speed varies between stored runs, as a standard deviation.",
        ),
    ] = 0.03
    metrics: Annotated[
        tuple[Target, ...],
        Option(
            ValueType("FIGURE", Target.from_figure),
            "Compare only this figure, such as ttft.p95 or rag:cost.mean.",
            name="compared",
            flag="--metric",
            example=["ttft.p95", "quality"],
            repeated=True,
        ),
    ] = ()
    blocks: Annotated[
        int, Option(Count(4, 1000), "In a live comparison, the turns that each variant gets, from 4 to 1,000.")
    ] = 10


class AnalysisSettings(WorkloadSettings, frozen=True):
    """All that is needed to judge a run, stored or live."""

    slo: SloSettings = SloSettings()
    prices: PriceSettings = PriceSettings()
    bill: BillSettings = BillSettings()
    executor: ExecutorSettings = ExecutorSettings()
    compare: ComparisonSettings = ComparisonSettings()

    @classmethod
    def alternatives(cls) -> list[tuple[Sequence[Setting], Sequence[Setting]]]:
        """Adds that the user's own prices and list prices exclude each other."""
        return [*super().alternatives(), (STATED_PRICES, LIST_PRICE_CHOICES)]

    @classmethod
    def superseded_by(cls, layer: Layer) -> set[SettingField]:
        """Adds that a segment, variant or pool with its own input price inherits none of the run's prices."""
        superseded = super().superseded_by(layer)
        if layer.scope is not Scope.RUN and PriceSettings.input in layer:
            superseded.update(select_fields(*STATED_PRICES))
        return superseded

    def requested_service_tier(self) -> str | None:
        """Returns the service tier that the run's requests ask for. Only the settings of a live run can say."""
        return None

    def with_all_targets(self) -> Self:
        """Returns these settings with the targets of the segments and of the preset among the run's.

        A `--target` flag replaces all of a file's targets, those of its segments too.
        """
        targets = list(self.slo.targets)
        if not self.is_argument(SloSettings.targets) or not self.is_from_file(WorkloadSettings.segment_overrides):
            for segment in self.segment_overrides:
                segment_targets = segment.layer.get(SloSettings.targets) or ()
                targets += [target._replace(segment=segment.name) for target in segment_targets]
        if self.slo.preset:
            targets = PRESETS[self.slo.preset].with_overrides(targets)
        if not targets:
            return self
        return self.with_values({SloSettings.targets: tuple(targets)})


REPORT_FIELDS = select_fields(SloSettings, PriceSettings, BillSettings, ExecutorSettings)
