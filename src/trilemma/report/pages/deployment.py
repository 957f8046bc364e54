"""A deployment's part of a page: load, replicas and latency on one time axis, and its tables."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trilemma.judge.operation import Operation
from trilemma.judge.parts import Part
from trilemma.judge.targets import Target
from trilemma.plan.prediction import Prediction
from trilemma.records.course import Course
from trilemma.records.table import Floats
from trilemma.report import deployment
from trilemma.report.columns import labelled, listed
from trilemma.report.names import shown
from trilemma.report.pages import run_charts
from trilemma.report.pages.charts import Chart, Line, Rule, whole_numbers
from trilemma.report.pages.page import Section, Tile
from trilemma.report.pages.slices import Slices
from trilemma.report.pages.tiles import plain_tile

_MOST_SLICES, _MOST_CHARTS, _MOST_MARKS = 360, 6, 3


def deployment_sections(prediction: Prediction, part: Part | None) -> Iterator[Section]:
    if (found := prediction.deployment) is None:
        return
    if prediction.drill:
        yield Section("Drill", [*deployment.drill_table(prediction.drill)])
    if part and (course := part.calls.table.course) and part.calls.sent.any():
        yield Section("Load, replicas and latency", list(_course_charts(part, course)), "One time axis for all.")
    facts = labelled(deployment.operation_facts(found, prediction.requests.sent or 0))
    tables = [*deployment.components_table(found.components), *deployment.failovers_table(found.failovers)]
    yield Section("The deployment", [*facts, *tables, *deployment.techniques_list(prediction.techniques)])
    yield Section("What if", [*deployment.what_if_table(prediction.what_if)])


def assumed_section(found: Operation) -> Section:
    return Section("What this rests on", [*listed("Assumed", found.assumed)])


def operation_tiles(found: Operation, sent: int, tiles: list[Tile]) -> Iterator[Tile]:
    """For its figures that no tile has yet."""
    times = {"autoscale.lag": found.lag_s, "missed": found.missed_s}
    figures = {name: None if value is None else value * 1000 for name, value in times.items()}
    figures |= {"cost.month": found.month_usd, "cost.idle": found.idle_month_usd}
    figures |= {name: count / sent for name, count in (("shed", found.shed), ("degraded", found.degraded)) if count}
    taken = {Target.parse(tile.name).figure if tile.judged else tile.name for tile in tiles}
    return (plain_tile(n, shown(n, value)) for n, value in figures.items() if value is not None and n not in taken)


def _course_charts(run: Part, course: Course) -> Iterator[Chart]:
    slices = Slices(run.calls, _MOST_SLICES, without_the_drain=True)
    marks = [Rule(own.at_s - slices.start, "outage", upright=True, style="mark") for own in course.losses]

    def counts(title: str, series: dict[str, Floats]) -> Chart:
        lines = [slices.line(name, _means(slices, own), n) for n, (name, own) in enumerate(series.items())]
        return slices.chart(title, whole_numbers(y for line in lines for _, y in line.points), lines)

    charts = [run_charts.load_chart(run.calls, slices, *_turned_away(run, slices))]
    for own in [own for own in course.components if own.kind != "api" and own.ready.any()][:_MOST_CHARTS]:
        starting = {"starting": own.starting} if own.starting.any() else {}
        noun = "Instances" if own.kind == "serverless" else "Replicas"
        charts.append(counts(f"{noun} of {own.name}", {"ready": own.ready} | starting))
    charts += run_charts.latency_charts(run, slices)
    charts += [counts("Requests that wait for a slot", {"waiting": course.waiting})] if course.waiting.any() else []
    if course.rung.any():
        steps = ", ".join(f"{number} {name}" for number, name in enumerate(course.reliefs, 1))
        charts.append(replace(counts("Step of the ladder", {"step": course.rung}), caption=steps))
    return (replace(own, rules=[*own.rules, *marks[:_MOST_MARKS]], stacked=True) for own in charts)


def _turned_away(run: Part, slices: Slices) -> list[Line]:
    sample = run.calls
    degraded = sample.succeeded & (sample.table["reliefs"] > 0)
    return [slices.line("degraded", slices.rates(sample.table["start_s"][degraded]), 2)] * bool(degraded.any())


def _means(slices: Slices, series: Floats) -> list[float]:
    """Of a value for each second, over each slice."""
    areas = np.interp(slices.edges, np.arange(len(series) + 1), np.concatenate([[0.0], np.cumsum(series)]))
    last = np.minimum(slices.edges, len(series))
    spans = np.diff(last)
    return list(np.divide(np.diff(areas), spans, out=np.full(len(spans), series[-1]), where=spans > 0).tolist())
