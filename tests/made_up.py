"""Records and summaries from plain numbers."""

from pathlib import Path

import msgspec
import numpy as np

from trilemma.analysis.summary import summarise
from trilemma.analysis.targets import Target
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.reading import write_scores
from trilemma.records.record import Record
from trilemma.records.storage import RunWriter
from trilemma.records.table import Table


def record(index, ttft_ms=100.0, gaps_us=(10_000,) * 4, **fields):
    usual = {
        "start_s": index / 10,
        "e2e_ms": (ttft_ms or 0) + sum(gaps_us) / 1000,
        "first_answer_ms": ttft_ms,
        "finish_reason": "length",
        "input_tokens": 100,
        "output_tokens": len(gaps_us) + 1,
    }
    return Record(index=index, ttft_ms=ttft_ms, gaps_us=list(gaps_us), **usual | fields)


def manifest_of(records, prices=None, window=None, **fields):
    usual = {"trilemma_version": "0", "started_unix": 0, "ending": RunEnding.COMPLETE}
    return Manifest(
        window=window or Window(requests=len(records)), prices=msgspec.to_builtins(prices), **usual | fields
    )


def summary_of(records, *targets, prices=None, window=None, timeline=None, **fields):
    manifest = manifest_of(records, prices, window, **fields)
    return summarise(Table.of(records), manifest, [Target.parse(text) for text in targets], timeline)


def stored(folder, records, *targets, prices=None, window=None, scores=(), **fields):
    """A run's folder."""
    manifest = manifest_of(records, prices, window, targets=list(targets), **fields)
    writer = RunWriter(Path(folder), manifest)
    writer.append(msgspec.json.Encoder().encode_lines(records))
    writer.close()
    if scores:
        write_scores(Path(folder), scores)
    return folder


def noisy(count=400, seed=0, slower=1.0, **fields):
    """Requests whose times scatter by a tenth."""
    factors = np.random.default_rng(seed).lognormal(0, 0.1, (count, 2)) * slower
    return [record(n, 100 * a, (round(10_000 * b),) * 4, **fields) for n, (a, b) in enumerate(factors.tolist())]
