"""The real sweep loop against a twin, on a virtual clock."""

from dataclasses import replace

import numpy as np

from tests.settings import from_keywords
from trilemma.analysis.sample import end_window_at_first_open_reply
from trilemma.capacity.simulation import SimulationOptions, simulate
from trilemma.capacity.spec import DeploymentSpec
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.record import Failure, Phase
from trilemma.records.storage import SweepStageKind
from trilemma.records.table import column_code
from trilemma.sweeps.settings import SweepSettings
from trilemma.sweeps.stages import MIN_STAGE_OVERHEAD_S, StageRun
from trilemma.sweeps.summary import summarize_sweep
from trilemma.sweeps.sweep import SweepLoop, SweepPlan
from trilemma.twin.demand import Demand
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.levels import read_run_levels
from trilemma.twin.settings import ServerProfile

_NOWHERE = {"url": "http://127.0.0.1:1", "model": "twin"}  # nothing is sent


class VirtualRunner:
    """Each stage starts on an empty twin, and takes `start_s` besides its load.

    `stops_at` gives the lengths at which the model ends its replies by itself, one for each request.
    A twin that `keeps_working` finishes the requests that were hung up on before it begins on the next stage's.
    """

    def __init__(self, twin, start_s=MIN_STAGE_OVERHEAD_S, stops_at=None, keeps_working=False):
        self.twin = twin
        self.start_s = start_s
        self.stops_at = stops_at
        self.keeps_working = keeps_working
        self.backlog_s = 0.0
        self.interrupted = False
        self.runs = []
        self.now_s = 0.0

    def elapsed_s(self):
        return self.now_s

    def is_taken(self, name):
        return False

    def advise(self, warnings):
        pass

    def save(self, file):
        pass

    def run(self, entry, plan, deadline_s):
        self.now_s += self.start_s
        limit_s = max(0.0, min(deadline_s - self.now_s, entry.cut_s or np.inf))
        table = self._simulate(plan, limit_s if entry.cut_s else None)
        ends_s = table["start_s"] + table["e2e_ms"] / 1000
        window = plan.traffic.window
        measured_s = ends_s[table.in_phase(Phase.MEASURE)].max(initial=window.warmup_s + (window.duration_s or 0))
        manifest = Manifest(
            trilemma_version="0",
            source="simulated",
            started_unix=0,
            window=window,
            raw_settings=plan.describe(),
            segments=plan.segment_entries(),
            ending=RunEnding.COMPLETE if measured_s <= limit_s else RunEnding.INTERRUPTED,
            stopped_s=min(limit_s, float(measured_s)),
        )
        stop_s = manifest.stopped_s if entry.cut_s else min(limit_s, float(ends_s.max(initial=0.0)))
        self.now_s += stop_s + 1e-6
        if self.keeps_working:
            self.backlog_s = max(0.0, ends_s[table["start_s"] < stop_s].max(initial=0.0) - stop_s - self.start_s)
        self.runs.append(StageRun(entry=entry, table=hung_up(table, stop_s), manifest=manifest))
        return self.runs[-1]

    def _simulate(self, plan, cut_s):
        traffic = plan.traffic
        window = traffic.window
        if cut_s and window.duration_s:
            # Only warm-up, so that the simulation need not keep the load up until the longest reply has ended.
            traffic = replace(traffic, window=Window(cut_s, 1e-6))
        demand = Demand(traffic, ServerProfile())
        asked = {}
        if self.stops_at:
            demand.requests = lambda: self._ending_early(traffic.requests(), asked)
            demand._stream = demand.requests()
        options = SimulationOptions(streamed=plan.endpoint.stream, timeout_s=10**6)
        table, _ = simulate(DeploymentSpec.fixed_fleet(FittedTwin(engine=self.twin)), demand, options)
        if self.stops_at:
            table.columns["asked_output_tokens"] = np.array([asked[index] for index in table["index"]], np.float64)
        if self.backlog_s and traffic.concurrency:
            delay_s = np.where(table["index"] < traffic.concurrency, self.backlog_s, 0.0)
            table.columns["start_s"] = table["start_s"] + self.backlog_s - delay_s
            table.columns["ttft_ms"] = table["ttft_ms"] + 1000 * delay_s
            table.columns["e2e_ms"] = table["e2e_ms"] + 1000 * delay_s
        if traffic.window is not window:
            phases = [window.phase_at(start_s + 1e-9) for start_s in table["start_s"]]
            table.columns["phase"] = np.array([column_code(phase) for phase in phases], np.float64)
        return table

    def _ending_early(self, requests, asked):
        for request, length in zip(requests, self.stops_at, strict=False):
            asked[request.index] = request.output_tokens
            request.output_tokens = min(request.output_tokens, length)
            yield request


def hung_up(table, stop_s):
    """The records that a client would have if it had cancelled everything at this moment."""
    table = table.select(table["start_s"] < stop_s)
    age_ms = (stop_s - table["start_s"]) * 1000
    is_open = table["e2e_ms"] > age_ms + 1e-6
    if not is_open.any():
        return table
    columns = {name: np.array(values) for name, values in table.columns.items()}
    for row in np.flatnonzero(is_open):
        first = int(table["gap_start"][row])
        gaps_ms = table.gaps_us[first : first + int(table["gap_count"][row])] / 1000
        has_begun = table["ttft_ms"][row] <= age_ms[row]
        gaps_ms = gaps_ms[table["ttft_ms"][row] + np.cumsum(gaps_ms, dtype=np.float64) <= age_ms[row]]
        columns["gap_count"][row] = len(gaps_ms)
        columns["gap_sum_ms"][row] = gaps_ms.sum(dtype=np.float64)
        columns["gap_max_ms"][row] = gaps_ms.max() if len(gaps_ms) else np.nan
        columns["output_tokens"][row] = len(gaps_ms) + 1 if has_begun else np.nan
        if not has_begun:
            columns["ttft_ms"][row] = columns["first_answer_ms"][row] = np.nan
    columns["e2e_ms"][is_open] = age_ms[is_open]
    columns["error"][is_open] = column_code(Failure.CANCELLED)
    columns["tokens_estimated"][is_open] = 1
    return replace(table, columns=columns)


def swept(twin, budget_s=None, *, seed=0, for_a_fit=None, found=None, **settings):
    """A sweep's summary. With `for_a_fit`, it has the stages for a twin, and `found` collects each one's evidence."""
    server = {name: settings.pop(name) for name in ("start_s", "stops_at", "keeps_working") if name in settings}
    if budget_s is not None:
        settings["budget"] = budget_s
    loaded = from_keywords(SweepSettings, **(_NOWHERE | settings), seed=seed * 1000)
    plan = SweepPlan(loaded, discover=False, for_a_twin=bool(for_a_fit))
    plan.plan.facts = {}
    runner = VirtualRunner(twin, **server)
    file = plan.new_file()
    stages = []
    SweepLoop(plan, runner, file, stages).run(lambda _: None)
    if found is not None:
        runs = [run for run in runner.runs if run.entry.kind is not SweepStageKind.PROBE and not run.entry.rough]
        found += [
            read_run_levels(end_window_at_first_open_reply(run.table), run.manifest, run.entry.folder, 1, 1000)
            for run in runs
        ]
    return summarize_sweep(file, stages, loaded.slo.targets)
