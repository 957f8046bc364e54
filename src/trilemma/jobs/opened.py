"""A result with the records behind it, which its charts and its next steps need."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from trilemma.judge.advice import advise
from trilemma.judge.parts import Part
from trilemma.judge.summary import Summary, part_of, summary_of
from trilemma.judge.targets import Target
from trilemma.records.folder import RECORDS
from trilemma.records.loading import read_table
from trilemma.records.manifest import Manifest
from trilemma.records.scores import with_scores
from trilemma.records.table import Table
from trilemma.records.timeline import Timeline
from trilemma.report.autoscalers import Policy

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Opened(Generic[T_co]):
    """`curve` is a simulated fleet's summary at other rates, `policy` is how a plan scales, and `calls` are
    the workload in traces."""

    result: T_co
    part: Part | None = None
    timeline: Timeline = field(default_factory=Timeline)
    curve: Sequence[tuple[float, Summary]] = ()
    policy: Policy | None = None
    calls: Sequence[dict[str, object]] = ()


def open_folder(folder: Path, manifest: Manifest, table: Table | None = None) -> Opened[Summary]:
    """The manifest is passed in, since it may be restated, or a full disk may have left the stored one behind."""
    targets, timeline = [Target.parse(text) for text in manifest.targets], Timeline.read(folder)
    table = read_table(folder / RECORDS) if table is None else table
    part = part_of(with_scores(table, folder), manifest, targets, timeline)
    summary = summary_of(part, timeline)
    summary.run = str(folder)
    advise(summary.targets, part)
    return Opened(summary, part, timeline)
