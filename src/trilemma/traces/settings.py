"""The settings of `explain`."""

from typing import Annotated

from trilemma.analysis.settings import AnalysisSettings
from trilemma.analysis.targets import Target
from trilemma.config import values
from trilemma.config.schema import Option, Section, Settings
from trilemma.config.values import ValueType
from trilemma.pricing.settings import StatedTokenPrices, parse_model_prices
from trilemma.traces.syntax import TRACE_ENDS, FormulaTerm, StageDistribution, expand_stage_target, parse_formula

STAGE_TARGET = ValueType("TARGET", lambda text: Target.parse(expand_stage_target(text)))


class SpanSettings(Settings, frozen=True):
    """How spans are read as the stages of a pipeline."""

    section = Section("explain", "traces and stages")

    until: Annotated[
        str, Option(values.choice("END", *TRACE_ENDS), f"Where a trace ends: {', '.join(TRACE_ENDS)}.")
    ] = "root"
    answer_stage: Annotated[
        str | None,
        Option(
            values.NAME,
            "The spans whose first token the user sees.",
            default="the root, or the last call to a model",
            example="synthesis",
        ),
    ] = None
    group_by: Annotated[
        str | None,
        Option(
            ValueType("ATTRIBUTE", values.parse_name),
            "Tell request types apart by this attribute as well as by the root span's name.",
            example="http.route",
        ),
    ] = None
    ignore: Annotated[
        tuple[str, ...],
        Option(
            values.NAME,
            "Leave out spans of this name, and traces whose root has it. * matches any text.",
            example=["GET /health"],
            repeated=True,
        ),
    ] = ()
    model_stage: Annotated[
        tuple[str, ...],
        Option(
            values.NAME,
            "Count this stage as a model's time, although its spans do not say so.",
            example=["synthesis"],
            repeated=True,
        ),
    ] = ()
    model_price: Annotated[
        tuple[tuple[str, StatedTokenPrices], ...],
        Option(
            ValueType("'MODEL input=USD output=USD'", parse_model_prices),
            "One model's prices for a million tokens.",
            example=["my-8b input=0.1 output=0.4"],
            repeated=True,
        ),
    ] = ()
    stage_targets: Annotated[
        tuple[Target, ...],
        Option(STAGE_TARGET, "Targets for single stages.", example=["rerank.p95<80ms"], repeated=True),
    ] = ()
    formula: Annotated[
        FormulaTerm | None,
        Option(
            ValueType("FORMULA", parse_formula),
            "Explain this formula in place of traces. It joins stages with + and max.",
            example="route + max(search, guard)",
        ),
    ] = None
    stage: Annotated[
        tuple[StageDistribution, ...],
        Option(
            ValueType("NAME=TIMES", StageDistribution.parse),
            "The times of one stage of the formula: 20ms, 10ms..50ms, p50:30ms,p99:200ms or mean:30ms,sd:10ms. "
            "Add ,share:40% if only some requests run it.",
            example=["route=20ms", "search=p50:40ms,p99:200ms", "guard=10ms..50ms"],
            repeated=True,
        ),
    ] = ()


class ExplainSettings(AnalysisSettings, frozen=True):
    """All the settings of `explain`."""

    explain: SpanSettings = SpanSettings()
