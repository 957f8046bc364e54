"""Recomputes everything from a run folder, against its own targets or new ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from trilemma.judge.summary import Summary, summarise
from trilemma.judge.targets import Target
from trilemma.prices.rates import Prices
from trilemma.records.disclosure import combined, refuse_gaps
from trilemma.records.folder import RunReader
from trilemma.records.loading import read_table
from trilemma.records.manifest import Fact, Manifest
from trilemma.records.timeline import Timeline


def summarise_run(
    path: Path,
    targets: Sequence[Target] = (),
    prices: Prices | None = None,
    manifest: Manifest | None = None,
    *,
    stated: Mapping[str, Fact] | None = None,
    strict: bool = False,
) -> Summary:
    """`manifest` stands in for the stored one, which a full disk may have left behind."""
    run = RunReader(path)
    manifest = manifest or run.manifest
    if prices is not None:
        manifest.prices = msgspec.to_builtins(prices)
        for entry in manifest.segments:
            entry.prices = manifest.prices
    manifest.executor = combined(manifest.executor, stated or {})
    if strict:
        models = [entry.settings.get("model") for entry in manifest.segments] or [manifest.settings.get("model")]
        refuse_gaps(manifest.executor, model_known=all(models))
    targets = targets or [Target.parse(text) for text in manifest.targets]
    summary = summarise(read_table(run.records_file), manifest, targets, Timeline.read(run.path))
    summary.run = str(run.path)
    return summary
