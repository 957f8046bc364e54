"""The pages of a prediction and of a sizing."""

from collections.abc import Sequence

from rich.text import Text

from trilemma.judge.parts import Part
from trilemma.judge.summary import Summary
from trilemma.judge.targets import Target
from trilemma.plan.prediction import Prediction
from trilemma.plan.size_result import Size
from trilemma.records.timeline import Timeline
from trilemma.report import accounts, size, twin
from trilemma.report.names import shown
from trilemma.report.pages.charts import Rule
from trilemma.report.pages.deployment import assumed_section, deployment_sections, operation_tiles
from trilemma.report.pages.page import Page, Section
from trilemma.report.pages.rates import Level, rate_charts
from trilemma.report.pages.run import run_page, subject_of
from trilemma.report.pages.tiles import (
    BANNERS,
    declared_tiles,
    overall_light,
    plain_tile,
    target_tiles,
    verdict_sentence,
)
from trilemma.report.scoreboard import latency_table
from trilemma.units import counted, format_ms, format_usd


def prediction_page(prediction: Prediction, part: Part, curve: Sequence[tuple[float, Summary]]) -> Page:
    page = run_page(prediction, part, Timeline(), predicted=True)
    if prediction.fleet.replicas:
        page.facts.append("up to " * bool(prediction.deployment) + counted(prediction.fleet.replicas, "replica"))
    page.sections[0].parts.extend(twin.range_table(prediction))
    if curve:
        page.sections = [own for own in page.sections if own.title != "Latency against rate"]
        page.sections.insert(1, _curve_section(prediction, curve))
    if found := prediction.deployment:
        page.tiles += operation_tiles(found, prediction.requests.sent or 1, page.tiles)
        *others, disclosure = (own for own in page.sections if own.title not in ("Over time", "Latency against rate"))
        page.sections = [*deployment_sections(prediction, part), *others, assumed_section(found), disclosure]
    if prediction.verification:
        measured = run_page(prediction.verification.measured, None, Timeline())
        page.sections.insert(
            0, Section("Verified", [Text(measured.sentence), *twin.verified_tables(prediction.verification)])
        )
        page.light, page.word, page.broken = measured.light, measured.word, measured.broken
        page.sentence, page.tiles = f"Measured: {measured.sentence}", measured.tiles
        page.banner = (
            f"The scoreboard is of the run that checked the prediction; the charts are simulated. {measured.banner}"
        )
    return page


def size_page(result: Size, part: Part | None, curve: Sequence[tuple[float, Summary]]) -> Page:
    prediction, cost = result.prediction, result.cost_usd
    tiles = target_tiles([*result.targets, *result.others], "Range")
    taken = {Target.parse(tile.name).figure for tile in tiles}
    figures = {"cost.month": cost.month, "cost.mean": cost.per_request}
    figures |= {f"{m}.p95": prediction.latency_ms[m].p95 for m in ("ttft", "e2e") if prediction}
    figures["throughput.requests"] = result.load.requests_per_min / 60 if result.load else None
    tiles += [
        plain_tile(name, shown(name, value))
        for name, value in figures.items()
        if value is not None and name not in taken
    ]
    count = result.replicas.needed if result.replicas else result.units.needed if result.units else None
    if count:
        title = "Replicas needed" if result.replicas else "Provisioned units needed"
        tiles.append(plain_tile("throughput.requests", f"{count:,}", "Found", title=title))
    tiles += declared_tiles(result.declared, tiles)
    light, word = overall_light(result.verdict, tiles)
    sections = [Section("The fleet" if result.replicas else "The quota", [*size.size_tables(result)])]
    if prediction and prediction.requests.ok:
        lead = f"Simulated on {counted(prediction.fleet.replicas, 'replica')}, without the spares."
        lead = "Simulated without the spares." if prediction.deployment else lead
        sections += [
            *deployment_sections(prediction, part),
            _curve_section(prediction, curve),
            Section("Latency", [*latency_table(prediction), *twin.range_table(prediction)], lead),
        ]
    sections.append(Section("What this rests on", [piece for block in size.size_lists(result) for piece in block]))
    sections += [Section("Disclosure", [*accounts.facts_table(prediction.disclosure)])] if prediction else []
    return Page(
        kind="Plan",
        subject=subject_of(prediction) if prediction else "a managed API",
        facts=[],
        light=light,
        word=word,
        sentence=_size_sentence(result),
        banner="Simulated: predicted by a twin, and not measured." if prediction else BANNERS["computed"],
        tiles=tiles,
        warnings=result.warnings,
        sections=sections,
    )


def _size_sentence(result: Size) -> str:
    replicas, month = result.replicas, result.cost_usd.month
    if replicas and replicas.needed is None:
        return f"N{size.size_sentence(result)[1:]}."
    need = counted(replicas.needed or 0, "replica") if replicas and not replicas.pools else size.size_sentence(result)
    text = f"This load needs {need.replace(' needed', '', 1).removesuffix(' is')}"
    text += "." if month is None else f", at {format_usd(month)} a month."
    judged = [*result.targets, *result.others]
    return f"{text} {verdict_sentence('That', judged, result.verdict, would=True)}" if result.verdict else text


def _curve_section(prediction: Prediction, curve: Sequence[tuple[float, Summary]]) -> Section:
    planned = [Rule(rate, "planned", upright=True, style="mark")] if (rate := prediction.settings.get("rate")) else []
    charts = rate_charts([Level(rate, own.targets, own.latency_ms) for rate, own in curve], planned)
    window = format_ms((curve[0][1].throughput.window_s or 0) * 1000) if curve else ""
    lead = f"The same fleet at other rates, simulated for {window} each, without the twin's own error."
    return Section("Latency against rate", list(charts), lead)
