"""Records and summaries from plain numbers."""

import msgspec

from trilemma.judge.summary import summarise
from trilemma.judge.targets import Target
from trilemma.records.manifest import Ending, Manifest, Window
from trilemma.records.record import Record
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


def summary_of(records, *targets, prices=None, window=None, ending=Ending.COMPLETE, timeline=None, **fields):
    manifest = Manifest(
        trilemma_version="0",
        started_unix=0,
        window=window or Window(requests=len(records)),
        prices=msgspec.to_builtins(prices),
        ending=ending,
        **fields,
    )
    return summarise(Table.of(records), manifest, [Target.parse(text) for text in targets], timeline)
