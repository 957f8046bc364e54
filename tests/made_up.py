"""Builds records, manifests, summaries and run folders from plain numbers."""

from pathlib import Path

import msgspec
import numpy as np

from trilemma.analysis.summary import summarize
from trilemma.analysis.targets import Target
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.reading import write_scores
from trilemma.records.record import Record
from trilemma.records.storage import RunWriter
from trilemma.records.table import Table


def record(index, ttft_ms=100.0, gaps_us=(10_000,) * 4, **fields):
    """Returns a successful request's record. Requests start ten a second."""
    defaults = {
        "start_s": index / 10,
        "e2e_ms": (ttft_ms or 0) + sum(gaps_us) / 1000,
        "first_answer_ms": ttft_ms,
        "finish_reason": "length",
        "input_tokens": 100,
        "output_tokens": len(gaps_us) + 1,
    }
    return Record(index=index, ttft_ms=ttft_ms, gaps_us=list(gaps_us), **defaults | fields)


def manifest_of(records, prices=None, window=None, settings=None, **fields):
    """Returns the manifest of a complete run, by default with every record in its window."""
    defaults = {"trilemma_version": "0", "started_unix": 0, "ending": RunEnding.COMPLETE}
    return Manifest(
        window=window or Window(requests=len(records)),
        prices=msgspec.to_builtins(prices),
        raw_settings=settings or {},
        **defaults | fields,
    )


def summary_of(records, *targets, prices=None, window=None, timeline=None, **fields):
    """Summarizes records, and judges them against the targets."""
    manifest = manifest_of(records, prices, window, **fields)
    return summarize(Table.from_records(records), manifest, [Target.parse(text) for text in targets], timeline)


def stored(folder, records, *targets, prices=None, window=None, scores=(), **fields):
    """Writes records as a run's folder, and returns the folder."""
    manifest = manifest_of(records, prices, window, targets=list(targets), **fields)
    writer = RunWriter(Path(folder), manifest)
    writer.append(msgspec.json.Encoder().encode_lines(records))
    writer.close()
    if scores:
        write_scores(Path(folder), scores)
    return folder


def noisy(count=400, seed=0, slower=1.0, **fields):
    """Returns records whose TTFTs and gaps scatter by about a tenth."""
    factors = np.random.default_rng(seed).lognormal(0, 0.1, (count, 2)) * slower
    return [
        record(index, 100 * ttft_factor, (round(10_000 * gap_factor),) * 4, **fields)
        for index, (ttft_factor, gap_factor) in enumerate(factors.tolist())
    ]
