"""Recomputes everything from a run folder, against its own targets or new ones."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from trilemma.jobs.pricing import own_prices
from trilemma.jobs.settings import Settings
from trilemma.judge.summary import Summary, summarise
from trilemma.judge.targets import Target
from trilemma.records.disclosure import combined, refuse_gaps
from trilemma.records.folder import RECORDS, RunReader
from trilemma.records.loading import read_table
from trilemma.records.manifest import Manifest
from trilemma.records.timeline import Timeline


def recompute(path: Path, settings: Settings) -> Summary:
    """With the targets, prices and facts that the settings give, in place of the run's own."""
    run = RunReader(path)
    return summarise_run(run.path, restated(run.manifest, settings), settings["targets"])


def restated(manifest: Manifest, settings: Settings) -> Manifest:
    if prices := own_prices(settings, generates=manifest.settings.get("api") != "embeddings"):
        manifest.prices = msgspec.to_builtins(prices)
        for entry in manifest.segments:
            entry.prices = manifest.prices
    manifest.executor = combined(manifest.executor, settings.executor())
    if settings["strict"]:
        models = [entry.settings.get("model") for entry in manifest.segments] or [manifest.settings.get("model")]
        refuse_gaps(manifest.executor, model_known=all(models))
    return manifest


def summarise_run(folder: Path, manifest: Manifest, targets: Sequence[Target] = ()) -> Summary:
    """The manifest is passed in, since a full disk may have left the stored one behind."""
    targets = targets or [Target.parse(text) for text in manifest.targets]
    summary = summarise(read_table(folder / RECORDS), manifest, targets, Timeline.read(folder))
    summary.run = str(folder)
    return summary
