"""Which column of a table of load levels means what: our names, vLLM's and SGLang's, or the user's."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from trilemma.errors import InputError, suggestion
from trilemma.files.tables import normalize_name
from trilemma.twin.settings import METRICS, STATISTICS

LATENCIES = {f"{metric}_{name}_ms": f"{metric}.{name}" for metric in METRICS for name in STATISTICS}
LOADS = ("offered_rps", "sent_rps", "achieved_rps", "client_max_concurrency", "concurrency_mean")
MS_IN = {"s": 1000.0, "ms": 1.0, "us": 1e-3}
_SIZES = [f"{side}_{part}" for side in ("input", "output") for part in ("mean", "min", "max", "std", "total")]
_COUNTS = ("completed", "incomplete", "errored", "requests")
NUMBERS = (*LATENCIES, *_SIZES, *LOADS, *_COUNTS, "duration_s", "cached_mean", "burstiness")
TEXTS = ("arrival", "ramp_up_strategy", "dataset_name", "model")
_SHORT_NAMES = {
    "input_tokens": "input_mean",
    "output_tokens": "output_mean",
    "concurrency": "client_max_concurrency",
    "rate": "offered_rps",
    **{f"{metric}_ms": f"{metric}_mean_ms" for metric in METRICS},
}
OURS = {normalize_name(name): column for name, column in _SHORT_NAMES.items()} | {
    normalize_name(n): n for n in (*NUMBERS, *TEXTS)
}
_THEIR_NAMES = {
    "input_mean": ("isl", "input_len", "input_length", "random_input_len", "prompt_tokens", "prompt_len"),
    "output_mean": ("osl", "output_len", "output_length", "random_output_len", "completion_tokens"),
    "input_total": ("total_input_tokens",),
    "output_total": ("total_output_tokens",),
    "offered_rps": ("request_rate", "qps", "rps"),
    "achieved_rps": ("request_throughput",),
    "client_max_concurrency": ("max_concurrency", "conc", "num_concurrent_requests", "users"),
    "duration_s": ("duration",),
    "errored": ("failed",),
    "requests": ("num_prompts",),
    "model": ("model_id",),
}
THEIRS = {normalize_name(name): column for column, names in _THEIR_NAMES.items() for name in names}
_METRIC_WORDS = {
    "ttft": "ttft|timetofirsttoken",
    "tpot": "tpot|timeperoutputtoken",
    "e2e": "e2elatency|e2el|e2e|endtoendlatency|requestlatency|latency",
}
_STATISTIC = r"mean|avg|average|median|p50|p90|p95|p99"
_SAME_STATISTIC = {"avg": "mean", "average": "mean", "median": "p50", None: "mean"}
_UNIT = r"ms|millis|milliseconds|us|s|sec|secs|seconds"


class TableLayout(NamedTuple):
    """What the user has said about a table. `columns` has the table's name for each of ours."""

    columns: Mapping[str, str] = {}
    time_unit: str | None = None


class Meaning(NamedTuple):
    """`unit` is a latency's, where its name has one."""

    column: str
    unit: str | None = None


def meaning_of(name: str) -> Meaning | None:
    key = normalize_name(name)
    for metric, words in _METRIC_WORDS.items():
        if match := re.fullmatch(rf"({_STATISTIC})?(?:{words})({_UNIT})??({_STATISTIC})?({_UNIT})?", key):
            written = match[1] or match[3]
            return Meaning(f"{metric}_{_SAME_STATISTIC.get(written, written)}_ms", _unit(match[2] or match[4]))
    column = OURS.get(key) or THEIRS.get(key)
    return Meaning(column) if column else None


def unit_in(name: str) -> str | None:
    """The unit that any name ends in, as in `first token (s)`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return _unit(words[-1].lower()) if words and re.fullmatch(_UNIT, words[-1].lower()) else None


def parse_columns(text: str) -> dict[str, str]:
    columns = {}
    for part in text.split(","):
        ours, equals, name = (word.strip() for word in part.partition("="))
        if not equals or not normalize_name(name):
            raise InputError(f"expected pairs such as 'input_mean=prompt,ttft_mean_ms=first', not {part[:60]!r}")
        if (meaning := meaning_of(ours)) is None:
            raise InputError(
                f"{ours[:40]!r} is not a column that is read; {suggestion(ours, [*NUMBERS, *TEXTS])[:300]}"
            )
        columns[meaning.column] = name
    return columns


def _unit(word: str | None) -> str | None:
    if word is None or word in MS_IN:
        return word
    return "ms" if word.startswith("milli") else "s"
