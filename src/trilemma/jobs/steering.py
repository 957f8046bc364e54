"""Applies the stopping rule to a live run. Each look reads the run's folder on a thread, so the load never waits."""

import contextlib
import copy
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trilemma.analysis.targets import Target
from trilemma.errors import InputError
from trilemma.judge.stopping import Moment, StoppingRule
from trilemma.load.conductor import Conductor, Pulse
from trilemma.records.jsonl import Timeline, read_table
from trilemma.records.manifest import Manifest
from trilemma.records.storage import RECORDS_FILE
from trilemma.units import format_ms


class Steering:
    def __init__(
        self, conductor: Conductor, folder: Path, manifest: Manifest, budget_s: float, warmup_s: float | None
    ) -> None:
        self._conductor = conductor
        self._folder = folder
        self._manifest = manifest
        self._rule = StoppingRule([Target.parse(text) for text in manifest.targets], budget_s, warmup_s)
        self._thread = ThreadPoolExecutor(1, "trilemma-look")
        self._look: Future[bool] | None = None
        self._looked_in_warmup = False
        self._open_tasks: dict[int, float] = {}  # when each began, by its index

    @property
    def open_targets(self) -> Sequence[str]:
        """What the latest look left open, for the progress display."""
        texts = []
        for judgement in self._rule.open_targets:
            text = judgement.full_name
            if judgement.more_seconds:
                text += f" (about {format_ms(judgement.more_seconds * 1000)} more)"
            texts.append(text)
        return texts

    def steer(self, pulse: Pulse) -> None:
        for record in pulse.records:
            if record.continues:
                self._open_tasks.setdefault(record.index, record.start_s)
            else:
                self._open_tasks.pop(record.index, None)
        if self._look is not None and self._look.done():
            self._act_on(self._look.result())
            self._look = None
        finished_until_s = min(pulse.finished_until_s, min(self._open_tasks.values(), default=math.inf))
        moment = Moment(pulse.now_s, finished_until_s, pulse.in_flight)
        if self._look is None and self._rule.is_due(moment, self._manifest.window):
            self._looked_in_warmup = self._rule.is_warming_up(moment, self._manifest.window)
            self._look = self._thread.submit(self._take_a_look, moment, copy.deepcopy(self._manifest))

    def close(self) -> None:
        self._thread.shutdown()

    def _take_a_look(self, moment: Moment, manifest: Manifest) -> bool:
        with contextlib.suppress(InputError):  # a folder that cannot be read is reported when the run ends
            table = read_table(self._folder / RECORDS_FILE)
            return self._rule.look(moment, table, manifest, Timeline.read(self._folder))
        return False

    def _act_on(self, should_end: bool) -> None:
        if should_end and self._looked_in_warmup:
            self._conductor.end_warmup()
        elif should_end and self._rule.decided_window is not None:
            self._conductor.end_with(self._rule.decided_window)
