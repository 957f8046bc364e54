"""Recomputes everything from a run folder, against its own targets or new ones."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from trilemma.judge.summary import Summary, summarise
from trilemma.judge.targets import Target
from trilemma.prices.rates import Prices
from trilemma.records.folder import RunReader
from trilemma.records.loading import read_table
from trilemma.records.manifest import Manifest


def summarise_run(
    path: Path, targets: Sequence[Target] = (), prices: Prices | None = None, manifest: Manifest | None = None
) -> Summary:
    """`manifest` stands in for the stored one, which a full disk may have left behind."""
    run = RunReader(path)
    manifest = manifest or run.manifest
    if prices is not None:
        manifest.prices = msgspec.to_builtins(prices)
    summary = summarise(
        read_table(run.records_file), manifest, targets or [Target.parse(text) for text in manifest.targets]
    )
    summary.run = str(run.path)
    return summary
