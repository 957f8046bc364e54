"""How the conditions of two runs differ."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from trilemma.judge.sides import Side
from trilemma.judge.summary import Summary
from trilemma.records.disclosure import EXECUTOR, NOT_DISCLOSED
from trilemma.text import printable

LOAD = ("rate", "arrival", "concurrency", "max_in_flight", "trace_digest", "speed")
_WORKLOAD = (
    *("input_tokens", "output_tokens", "prompts_digest", "golden_digest", "golden_rules", "share", "salt_prompts"),
    *("shared_prefix", "batch_size", "calls", "turns", "think_time", "tool_time", "tool_tokens", "stream"),
)
_METHOD = ("tool", "warmup_s", "timeout_s", "retries")
_SET_UP = ("function", "api", "model", "body", "template", "proxy")
_LENGTHS_APART, _CACHE_APART, _LONGEST = 0.1, 0.1, 120


class Difference(msgspec.Struct):
    """`kind` is workload, method, set-up, address, or outcome for what the server made of the same requests."""

    name: str
    kind: str
    first: str | None
    second: str | None

    def __str__(self) -> str:
        return f"{self.name} ({self.first or 'none'} against {self.second or 'none'})"


class Condition(NamedTuple):
    kind: str
    text: str | None


def conditions_of(summary: Summary) -> dict[str, Condition]:
    found = {"source": Condition("method", summary.source)}
    for prefix, own in {"": summary, **{f"{name}: ": own for name, own in summary.segments.items()}}.items():
        groups = (
            {"workload": _WORKLOAD, "set-up": _SET_UP}
            if prefix
            else {"workload": (*LOAD, *_WORKLOAD), "method": _METHOD, "set-up": _SET_UP, "address": ("url",)}
        )
        found |= {
            prefix + key: Condition(kind, _text(own.settings.get(key))) for kind in groups for key in groups[kind]
        }
    shape = [(stage.end_s, stage.rate_from, stage.rate_to) for stage in summary.stages]
    facts = {name: fact.value for name in EXECUTOR if (fact := summary.disclosure[name]) != NOT_DISCLOSED}
    found |= {name: Condition("set-up", facts.get(name)) for name in EXECUTOR}
    if summary.routes is not msgspec.UNSET:
        found["traffic"] = Condition("outcome", _traffic(summary))
    return found | {
        "stages": Condition("workload", _text(shape)),
        "prices": Condition("set-up", summary.cost_usd.prices),
    }


def _traffic(summary: Summary) -> str:
    """Nobody sets a gateway's load, so it is described as it came."""
    requests, tokens = summary.requests, summary.tokens
    rate = (requests.sent or 0) / (summary.throughput.window_s or math.inf)
    lengths = ((own or 0) / (requests.ok or 1) for own in (tokens.input, tokens.output))
    return "about {} a second, {} tokens in and {} out".format(
        *(f"{float(f'{own:.2g}'):,g}" for own in (rate, *lengths))
    )


def changed(first: dict[str, Condition], second: dict[str, Condition]) -> list[Difference]:
    found = []
    has_gateway = "traffic" in first | second
    for name, (kind, _) in (first | second).items():
        if has_gateway and kind in ("workload", "method", "address") and name != "source":
            continue  # a gateway does not know how its clients were set
        before, after = (own[name].text if name in own else None for own in (first, second))
        if before != after:
            found.append(Difference(name, kind, *(text and printable(text[:_LONGEST]) for text in (before, after))))
    return found


def differences(first: Side, second: Side) -> list[Difference]:
    return [*changed(conditions_of(first.summary), conditions_of(second.summary)), *_of_outcomes(first, second)]


def _of_outcomes(first: Side, second: Side) -> Iterator[Difference]:
    for side in ("input", "output"):
        one, other = first.mean_tokens(side), second.mean_tokens(side)
        if one and other and abs(other / one - 1) > _LENGTHS_APART:
            yield Difference(f"mean {side} tokens", "outcome", f"{one:,.0f}", f"{other:,.0f}")
    one, other = (
        sum(own.tokens.cached or 0 for own in side.summaries)
        / (sum(own.tokens.input or 0 for own in side.summaries) or 1)
        for side in (first, second)
    )
    if abs(one - other) > _CACHE_APART:
        yield Difference("cached input", "outcome", f"{one:.0%}", f"{other:.0%}")


def _text(value: Any) -> str | None:
    if value is None or (isinstance(value, list | dict) and not value):
        return None
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
