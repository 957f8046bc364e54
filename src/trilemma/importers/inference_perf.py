"""inference-perf's summaries of a stage or a run, and its list of requests. Times are in seconds.

Some of its versions time every line of a stream, tokens or not. Its gaps are read only if they add up to the time
that its requests spent writing.
"""

import itertools

from trilemma.errors import InputError
from trilemma.importers.imported import Document, Imported, count, failure, gaps_us, inner, listed, number, text
from trilemma.records.record import Record

_STATISTICS = {name: name for name in ("mean", "p90", "p95", "p99", "max", "min")} | {"p50": "median", "p999": "p99.9"}
_METRICS = {
    "ttft": "time_to_first_token",
    "e2e": "request_latency",
    "tpot": "time_per_output_token",
    "itl": "inter_token_latency",
}
_AGREEMENT, _LATE_S = 0.15, 0.1
_NO_GAPS = "Its gaps count stream lines that are not tokens, so TPOT and ITL are left out."


def is_summary(document: Document) -> bool:
    return "load_summary" in document and "successes" in document


def is_record(document: Document) -> bool:
    return all(key in document for key in ("start_time", "end_time", "info", "error"))


def read_summaries(documents: list[Document]) -> list[Imported]:
    return list(map(_summary, documents))


def _summary(document: Document) -> Imported:
    load, successes = inner(document, "load_summary"), inner(document, "successes")
    run = Imported(
        tool="inference-perf", ok=count(successes, "count"), failed=count(inner(document, "failures"), "count")
    )
    if run.ok is None:
        raise InputError("expected a count under successes")
    run.concurrency = count(load, "concurrency")
    run.rate = None if run.concurrency else number(load, "requested_rate")
    for ours, theirs in _METRICS.items():
        run.state(ours, inner(successes, "latency", theirs), _STATISTICS, 1000)
    for side, names in (("input", ("prompt_len", "prompt_tokens")), ("output", ("output_len", "output_tokens"))):
        run.state(side, inner(successes, names[0]) or inner(successes, names[1]), _STATISTICS)
    rates = inner(successes, "throughput")
    run.per_s = {name: number(rates, f"{name}_per_sec") for name in ("requests", "input_tokens", "output_tokens")}
    run.per_s["sent"] = number(load, "achieved_rate")
    run.duration_s = run.ok / per_s if (per_s := run.per_s["requests"]) else None
    means = {name: figures.get("mean", 0.0) for name, figures in (run.stated | run.lengths).items()}
    writing_ms = means.get("e2e", 0) - means.get("ttft", 0)
    for metric in ("tpot", "itl"):
        if (
            metric in run.stated
            and abs(means[metric] * (means.get("output", 0) - 1) - writing_ms) > _AGREEMENT * writing_ms
        ):
            del run.stated[metric]
            run.notes += [_NO_GAPS] * (_NO_GAPS not in run.notes)
    if (late_s := inner(load, "schedule_delay").get("p99")) and isinstance(late_s, float) and late_s > _LATE_S:
        run.notes.append(f"Its client sent requests up to {late_s:.3g} s late (p99), and latency leaves that wait out.")
    if not run.rate and not run.concurrency:
        run.notes.append("It names no load, so it may blend several stages; a stage's own file has one.")
    return run


def read_records(documents: list[Document]) -> list[Imported]:
    run = Imported(tool="inference-perf", records=sorted(map(_record, documents), key=lambda record: record.start_s))
    for index, record in enumerate(run.records):
        record.index = index
    if sum(len(own.gaps_us) for own in run.records) > (1 + _AGREEMENT) * sum(
        own.output_tokens or 0 for own in run.records
    ):
        run.lacks += ["tpot", "itl"]
        run.notes.append(_NO_GAPS)
    run.anchor(is_unix=False)
    return [run]


def _record(document: Document) -> Record:
    start, end, info = number(document, "start_time"), number(document, "end_time"), inner(document, "info")
    if start is None or end is None or end < start:
        raise InputError("expected a start_time, and an end_time that is no earlier, in each request")
    record = Record(index=0, start_s=start, e2e_ms=(end - start) * 1000)
    if error := inner(document, "error"):
        record.error_message = text(error, "error_msg")
        status = "".join(filter(str.isdecimal, text(error, "error_type") or ""))[:4]
        record.error = failure(int(status or 0), f"{error.get('error_type')} {error.get('error_msg')}")
        return record
    reply = inner(info, "response_metrics") or inner(info, "response_info") or info
    times = [
        number({"time": own}, "time") or 0.0
        for own in listed(reply, "chunk_times") or listed(reply, "output_token_times")
    ]
    if times:
        first, *record.gaps_us = gaps_us(
            [b - a for a, b in itertools.pairwise([start, *times])], "its token times", 1e6
        )
        record.ttft_ms = first / 1000
    record.input_tokens = count(info, "input_tokens") or count(inner(info, "request_metrics", "text"), "input_tokens")
    record.output_tokens = count(reply, "output_tokens")
    return record
