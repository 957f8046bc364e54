"""An assistant's section of a run's page: the timeline of its stages, and its savings over the run."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from trilemma.judge.assistance import Assistance, amounts_of
from trilemma.judge.sample import Sample
from trilemma.report import assistance as words
from trilemma.report.pages.charts import Axis, Chart, Rule, Strip, Strips, linear, time_label, usd_label
from trilemma.report.pages.page import Part, Section
from trilemma.report.pages.slices import Slices
from trilemma.units import format_ms, format_usd

_STAGES = {"cache": "cache", "rerank": "reranking", "routing": "routing"}
_MOST_SLICES = 40


def assistant_section(own: Assistance, sample: Sample | None) -> Section:
    parts: list[Part] = [*words.outcome_facts(own), *_timeline(own), *words.effects_table(own)]
    if sample and sample.window_s[1] > sample.window_s[0]:
        parts += _over_time(own, sample, "ms", "Time saved less time added, for each request", time_label)
        parts += _over_time(own, sample, "usd", "Cost saved less cost added, for each request", usd_label)
    return Section("The assistant", parts)


def _timeline(own: Assistance) -> Iterator[Strips]:
    rows = []
    for name, stage in own.stages.items():
        ms, effect = stage.time_ms.p50 or 0.0, own.effects.get(_STAGES.get(name, ""))
        text = f"{format_ms(ms)}, in {(stage.time_ms.count or 0) / own.requests:.0%}"
        if effect and effect.saved_ms is not None and effect.added_ms is not None:
            text += f"; {_net(effect.saved_ms - effect.added_ms, format_ms)}"
        if (
            effect
            and effect.saved_usd is not None
            and effect.added_usd is not None
            and effect.saved_usd != effect.added_usd
        ):
            text += f", {_net(effect.saved_usd - effect.added_usd, format_usd)}"
        style = "model" if name == "synthesis" else "path"
        rows += [Strip(name, text, [(stage.start_ms, stage.start_ms + ms, style)], indent=0)] * (name != "scoring")
    if rows:
        x = linear((row.bars[0][1] for row in rows), time_label, exact=True)
        caption = "Each bar is a median, over the requests that had the stage."
        yield Strips("The stages' timeline", x, rows, caption=caption, tall=True)


def _net(amount: float, show: Callable[[float], str]) -> str:
    return f"{'saved' if amount > 0 else 'added'} {show(abs(amount))}"


def _over_time(
    own: Assistance, sample: Sample, unit: str, title: str, label: Callable[[float], str]
) -> Iterator[Chart]:
    slices, lines = Slices(sample, _MOST_SLICES), []
    rows = sample.ok & ~np.isnan(sample.table["outcome"])
    cuts = np.searchsorted(sample.table["start_s"][rows], slices.edges[1:-1])
    for style, name in enumerate(own.effects):
        net = (amounts_of(sample, name, f"saved_{unit}") - amounts_of(sample, name, f"added_{unit}"))[rows]
        lines.append(
            slices.line(name, [float(part.mean()) if len(part) else math.nan for part in np.split(net, cuts)], style)
        )
    if values := [y for line in lines for _, y in line.points if math.isfinite(y) and y]:
        yield slices.chart(title, _around_zero(values, label), lines, [Rule(0.0, "", style="mark")])


def _around_zero(values: list[float], label: Callable[[float], str]) -> Axis:
    step = linear([max(0.0, *values) - min(0.0, *values)]).ticks[1][0]
    first, last = math.floor(min(0.0, *values) / step), math.ceil(max(0.0, *values) / step)
    return Axis(first * step, last * step, [(n * step, words.signed(n * step, label)) for n in range(first, last + 1)])
