"""A run's window in equal parts, as the time axis of charts."""

import math
from collections.abc import Sequence

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.statistics import rank
from trilemma.records.table import Floats
from trilemma.report.pages.charts import Axis, Chart, Line, Rule, linear

A_SLICE = 20  # requests, at least


class Slices:
    def __init__(self, sample: Sample, most: int = 100, *, without_the_drain: bool = False) -> None:
        start, end = sample.window_s
        if without_the_drain and sample.manifest.window.duration_s is None:
            end = max(start + 1, float(sample.table["start_s"][sample.sent].max()))
        self.start, count = start, max(4, min(most, int(sample.sent.sum()) // A_SLICE))
        self.edges, self.length = np.linspace(start, end + 1e-9, count + 1), (end - start) / count
        self.middles: list[float] = (self.edges[:-1] + self.length / 2 - start).tolist()
        unit = 3600 if end - start > 4 * 3600 else 60 if end - start > 600 else 1
        ticks = linear([(end - start) / unit], exact=True).ticks
        self.axis = Axis(0.0, end - start, [(value * unit, label) for value, label in ticks])
        self.title = f"{ {1: 'Seconds', 60: 'Minutes', 3600: 'Hours'}[unit] } into the window"
        self.bands = [(own.start_s, own.end_s, f"{own.factor:g}x burst") for own in sample.manifest.bursts]

    def rates(self, moments: Floats) -> list[float]:
        return list((np.histogram(moments, self.edges)[0] / self.length).tolist())

    def percentiles(self, starts: Floats, values: Floats, share: float) -> list[float]:
        parts = np.split(values, np.searchsorted(starts, self.edges[1:-1]))
        return [float(np.partition(p, k := rank(len(p), share) - 1)[k]) if len(p) else math.nan for p in parts]

    def line(self, name: str, values: Sequence[float], style: int | str) -> Line:
        return Line(name, list(zip(self.middles, values, strict=True)), style)

    def chart(self, title: str, y: Axis, lines: list[Line], rules: Sequence[Rule] = ()) -> Chart:
        return Chart(title, self.title, self.axis, y, lines, list(rules), self.bands)
